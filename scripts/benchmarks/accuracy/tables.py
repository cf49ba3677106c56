"""The suite's tables, the third of them that is set aside, and their splits into training and test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
from flights import flights_table

from .sources import read_car_choices, read_groceries, read_keel, read_r, read_salaries

Task = Literal["binary", "multiclass", "regression", "counts", "ranking"]
TEST_SHARE = 0.25
_SPLITS, _MAX_ROWS_FOR_SEVERAL_SPLITS = 3, 50_000


@dataclass(frozen=True)
class Rows:
    """Features as a user would pass them: numbers, strings and timestamps. Classes are numbered from 0."""

    features: pd.DataFrame
    labels: np.ndarray
    groups: np.ndarray  # ascending. Rows that share one stay on one side of a split, and in ranking are a query

    def select(self, mask: np.ndarray) -> "Rows":
        return Rows(self.features[mask].reset_index(drop=True), self.labels[mask], self.groups[mask])

    def count_splits(self) -> int:
        """A large table gets one split, since its test rows are many and some libraries take long."""
        return _SPLITS if len(self.labels) <= _MAX_ROWS_FOR_SEVERAL_SPLITS else 1

    def split(self, number: int) -> tuple["Rows", "Rows"]:
        """Return the training rows and the test rows of one split. No two splits share a test row."""
        draws = np.random.RandomState(0).random_sample(self.groups[-1] + 1)[self.groups]
        is_test = draws // TEST_SHARE == number
        return self.select(~is_test), self.select(is_test)


@dataclass(frozen=True)
class Table:
    """How to make a prediction task of a public table. The lists of columns are names with spaces between them."""

    task: Task
    read: Callable[[], pd.DataFrame]
    label: str
    dropped: str = ""  # these give the label away, or are free text
    ids: str = ""  # numbers that are codes, and so are passed as strings
    times: str = ""  # text that is passed as timestamps
    group: str | None = None
    takes_logarithm: bool = False  # of the label

    def load(self) -> Rows:
        table = self.read().dropna(subset=self.label)
        groups = pd.factorize(table.pop(self.group))[0] if self.group else np.arange(len(table))
        order = groups.argsort(kind="stable")
        table = table.iloc[order].drop(columns=self.dropped.split()).reset_index(drop=True)
        labels = table.pop(self.label)
        if self.task in ("binary", "multiclass"):
            labels = pd.factorize(labels, sort=True)[0]
        labels = np.asarray(labels, np.float64)
        labels = labels.round() if self.task == "ranking" else labels  # LightGBM takes only whole grades
        features = pd.DataFrame({name: self._convert(name, column) for name, column in table.items()})
        return Rows(features, np.log(np.maximum(labels, 1)) if self.takes_logarithm else labels, groups[order])

    def _convert(self, name: str, column: pd.Series) -> pd.Series:
        if name in self.times.split():
            return pd.to_datetime(column, utc=True).astype("datetime64[us, UTC]")
        if name in self.ids.split():
            return "id " + column.astype(str)
        if pd.api.types.is_numeric_dtype(column):
            return column.astype(np.float64)
        return column.astype(object).where(column.notna(), None)


def _r(task: Task, name: str, label: str, **options: str | bool) -> Table:
    return Table(task, partial(read_r, name), label, **options)


def _keel(task: Task, name: str) -> Table:
    return Table(task, partial(read_keel, name), "class")


_AFTER_THE_LOAN = (
    "installment grade sub_grade loan_status balance paid_total paid_principal paid_interest paid_late_fees"
)
_DISCOUNTS = "retail_disc coupon_disc coupon_match_disc"

# In the order of their tasks, and then of their sizes.
TABLES = {
    "cells": _r("binary", "modeldata/cells", "class", dropped="case"),
    "credit": _r("binary", "modeldata/credit_data", "Status"),
    "spambase": _keel("binary", "spambase"),
    "remote work": _r("binary", "modeldata/stackoverflow", "Remote"),
    "caravan": _r("binary", "ISLR/Caravan", "Purchase"),
    "lending club": _r("binary", "modeldata/lending_club", "Class"),
    "taxi tips": _r("binary", "modeldata/taxi", "tip"),
    "magic": _keel("binary", "magic"),
    "crashes": _r("binary", "DAAG/nassCDS", "dead", dropped="injSeverity weight", group="caseid"),
    "votes": _r("binary", "stevedata/TV16", "votetrump", dropped="uid"),
    "police stops": _r("binary", "carData/MplsStops", "personSearch", dropped="idNum vehicleSearch", times="date"),
    "flights": Table("binary", flights_table, "late", ids="flight"),
    "groceries": Table(
        "binary",
        read_groceries,
        "discounted",
        dropped=_DISCOUNTS,
        ids="household_id store_id product_id",
        times="transaction_timestamp",
        group="basket_id",
    ),
    "splice": _keel("multiclass", "splice"),
    "job lengths": _r("multiclass", "modeldata/hpc_data", "class"),
    "satimage": _keel("multiclass", "satimage"),
    "pen digits": _keel("multiclass", "penbased"),
    "letter": _keel("multiclass", "letter"),
    "concrete": _r("regression", "modeldata/concrete", "compressive_strength"),
    "ames": _r("regression", "modeldata/ames", "Sale_Price"),
    "texas housing": _r("regression", "ggplot2/txhousing", "median", dropped="volume"),
    "interest rates": _r("regression", "openintro/loans_full_schema", "interest_rate", dropped=_AFTER_THE_LOAN),
    "hotel rates": _r("regression", "modeldata/hotel_rates", "avg_price_per_room", times="arrival_date"),
    "salaries": Table("regression", read_salaries, "salary", takes_logarithm=True),
    "wages": _r("regression", "stevedata/gss_wages", "realrinc", ids="occ10"),
    "diamonds": _r("regression", "ggplot2/diamonds", "price"),
    "films": _r("regression", "ggplot2movies/movies", "rating", dropped="title r1 r2 r3 r4 r5 r6 r7 r8 r9 r10"),
    "lectures": _r("regression", "lme4/InstEval", "y", ids="s d dept"),
    "office visits": _r("counts", "AER/NMES1988", "visits"),
    "doctor contacts": _r("counts", "Ecdat/DoctorContacts", "mdu"),
    "pharmacy visits": _r("counts", "Ecdat/VietNamI", "pharvis", ids="commune"),
    "car choices": Table("ranking", read_car_choices, "chosen", dropped="choice car", group="person"),
    "movielens": _r("ranking", "dslabs/movielens", "rating", dropped="title", ids="movieId", group="userId"),
}
# No default may be chosen by its result on these tables. They show whether a gain on the others is general.
SET_ASIDE = list(TABLES)[2::3]
