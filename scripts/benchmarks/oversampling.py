"""Tables with copied rows or real clusters beside LightGBM: the test score with and without ids and categories."""

import argparse
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt import train

from .copied_rows import (
    CATEGORIES,
    NUMBERS,
    Columns,
    Copier,
    add_items,
    add_row_ids,
    balance,
    copy_at_random,
    copy_exactly,
    copy_with_row_ids,
    double_whole_numbers,
    draw_rows,
    interpolate,
    interpolate_on_grid,
    interpolate_rounded,
    jitter,
    join,
    list_numbers,
    to_whole_numbers,
    with_one_number,
)

_ALL = ["id", *CATEGORIES]
# Each table has a task, a way to copy rows, and its meaningless columns.
TABLES: dict[str, tuple[str, Copier, list[str]]] = {
    "exact copies": ("binary", copy_exactly, _ALL),
    "copies with row ids": ("binary", copy_with_row_ids, [*_ALL, "row", "uuid"]),
    "copies, no id": ("binary", copy_exactly, list(CATEGORIES)),
    "jitter": ("binary", jitter, _ALL),
    "jitter, uneven": ("binary", partial(jitter, is_even=False), _ALL),
    "jitter, one category": ("binary", jitter, ["shop"]),
    "jitter, one number": ("binary", with_one_number(jitter), ["town"]),
    "jitter, one number, 40 values": ("binary", with_one_number(jitter), ["device"]),
    "SMOTE": ("binary", interpolate, _ALL),
    "SMOTE-NC": ("binary", partial(interpolate, borrows=True), _ALL),
    "SMOTE-NC, no id": ("binary", partial(interpolate, borrows=True), list(CATEGORIES)),
    "SMOTE-NC, one category": ("binary", partial(interpolate, borrows=True), ["town"]),
    "SMOTE-NC, small categories": ("binary", partial(interpolate, borrows=True), ["branch", "device"]),
    "SMOTE-NC, rounded again": ("binary", interpolate_on_grid, list(CATEGORIES)),
    "SMOTE-NC, rounded": ("binary", interpolate_rounded, list(CATEGORIES)),
    "SMOTE-NC, one number": ("binary", with_one_number(partial(interpolate, borrows=True)), list(CATEGORIES)),
    "SMOTE-NC, doubled": ("binary", double_whole_numbers, list(CATEGORIES)),
    "SMOTE-NC, three integers": ("binary", partial(balance, categories=["town", "shop"]), ["town", "shop"]),
    "SMOTE-NC, two integers": ("binary", partial(balance, categories=["branch", "town"]), ["branch", "town"]),
    "SMOTE-NC, one integer": ("binary", partial(balance, categories=["town"]), ["town"]),
    "copies, one integer": ("binary", partial(balance, categories=["town"], mixes=False), ["town"]),
    "join": ("binary", join, [*_ALL, "product", "price"]),
    "three classes": ("multiclass", copy_exactly, _ALL),
    "regression": ("regression", jitter, _ALL),
}
_INTEGERS = {"three integers": 3, "two integers": 2, "one integer": 1}  # the ends of names, and their numeric features


@dataclass(frozen=True)
class RealClusters:
    """A table whose rows with label 1 come in clusters, which have their own numbers and categories, and new rows."""

    categories: tuple[str, ...]
    numbers: int = len(NUMBERS)
    spread: float = 0.1  # the standard deviation of a number in a cluster
    share: float = 1.0  # of the rows with label 1, which are in clusters
    loyalty: float = 1.0  # the share of a cluster's rows that have one of its values in a category
    favourites: int = 1  # the number of those values
    is_undersampled: bool = True  # to as many rows with label 0 as with label 1
    copy: Copier | None = None  # how the rows with label 1 are oversampled instead
    has_integers: bool = False

    def draw(self, rows: int, test_rows: int, random: np.random.Generator) -> tuple[pa.Table, pa.Table]:
        """Return training rows and new rows from the same clusters, which have about eight training rows each."""
        columns, clusters = draw_rows(rows + test_rows, "binary", random), int(self.share * rows / 80)
        centres, numbers = draw_rows(clusters * self.favourites, "binary", random), NUMBERS[: self.numbers]
        members = np.flatnonzero(columns["is_rare"] & (random.random(rows + test_rows) < self.share))
        owners = random.integers(0, clusters, len(members))
        for name in numbers:
            columns[name][members] = centres[name][owners] + random.normal(0, self.spread, len(members))
        for name in self.categories:
            values = centres[name][owners + clusters * random.integers(0, self.favourites, len(members))]
            columns[name][members] = np.where(
                random.random(len(members)) < self.loyalty, values, columns[name][members]
            )
        columns = to_whole_numbers(columns, self.numbers) if self.has_integers else columns
        names = [*numbers, *self.categories, "label"]
        table = pa.table({name: columns[name] for name in names})
        if self.copy:
            copied = self.copy({name: columns[name][:rows] for name in [*names, *_ALL, "is_rare"]}, random)
            return pa.table({name: copied[name] for name in names}), table[rows:]
        rare, common = (np.flatnonzero(columns["label"][:rows] == label) for label in (1, 0))
        return table.take(np.append(rare, common[: len(rare)] if self.is_undersampled else common)), table[rows:]


REAL_TABLES = {
    "real cards": RealClusters(("shop", "device"), spread=0.3, is_undersampled=False),
    "real cards with an id": RealClusters(("id", "town"), numbers=2, spread=0.3, loyalty=0.8),
    "real rings": RealClusters(("shop", "town", "device"), spread=0.3, favourites=3),
    "real rings, one category": RealClusters(("shop",), numbers=1, spread=0.05, share=0.85),
    "real bursts, one number": RealClusters(("town",), numbers=1, spread=0.02),
    "real repeated amounts": RealClusters(("town",), numbers=1, spread=0, share=0.85, is_undersampled=False),
    "real bursts, integers": RealClusters(("town",), numbers=2, has_integers=True),
    "real bursts, SMOTE-NC": RealClusters(("town",), numbers=3, copy=partial(interpolate, borrows=True)),
    "real bursts, integers, SMOTE-NC": RealClusters(
        ("town",), 3, copy=partial(balance, categories=["town"]), has_integers=True
    ),
    "real rings, copied": RealClusters(("id", "town", "device"), 2, 0.03, 0.85, favourites=3, copy=copy_at_random),
}


def make_tables(name: str, rows: int, seed: int, test_rows: int = 20_000) -> tuple[pa.Table, pa.Table]:
    """Return the training rows with their copies, and new rows that have none. Real tables have four times the rows."""
    if name in REAL_TABLES:
        return REAL_TABLES[name].draw(4 * rows, test_rows, np.random.default_rng(seed))
    (task, copy, meaningless), random = TABLES[name], np.random.default_rng(seed)
    integers = _INTEGERS.get(name.rpartition(", ")[2])

    def draw(count: int) -> Columns:
        columns = draw_rows(count, task, random)
        return to_whole_numbers(columns, integers) if integers else columns

    training = copy(draw(rows), random)
    test = add_items(add_row_ids(draw(test_rows), random), random)
    names = [*list_numbers(training), *meaningless, "label"]
    return pa.table({name: training[name] for name in names}), pa.table({name: test[name] for name in names})


def drop_meaningless(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if name in (*NUMBERS, "label")])


def score(task: str, labels: np.ndarray, predictions: np.ndarray) -> float:
    """Return the AUC, which for several classes is the mean of each against the rest, or for regression R squared."""
    from sklearn.metrics import r2_score, roc_auc_score

    if task == "regression":
        return float(r2_score(labels, predictions))
    return float(roc_auc_score(labels, predictions, multi_class="ovr"))


def fit_spark_gbdt(task: str, table: pa.Table, test: pa.Table, **settings: Any) -> np.ndarray:
    objective = {"binary": "logistic", "multiclass": "softmax", "regression": "squared"}[task]
    return train(table, "label", objective=objective, **settings).predict(test)


def fit_lightgbm(task: str, table: pa.Table, test: pa.Table, num_threads: int) -> np.ndarray:
    import lightgbm

    frames = [part.drop_columns("label").to_pandas(strings_to_categorical=True) for part in (table, test)]
    settings = {"objective": task, "num_class": 3 if task == "multiclass" else 1, "num_threads": num_threads}
    model = lightgbm.train(settings | {"verbose": -1}, lightgbm.Dataset(frames[0], table["label"].to_numpy()))
    return np.asarray(model.predict(frames[1], num_threads=num_threads))


def main() -> None:
    libraries = {"spark_gbdt": fit_spark_gbdt, "lightgbm": fit_lightgbm}
    parser = argparse.ArgumentParser("python -m benchmarks.oversampling", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=[*TABLES, *REAL_TABLES], default=[*TABLES, *REAL_TABLES])
    parser.add_argument("--libraries", nargs="+", choices=list(libraries), default=list(libraries))
    parser.add_argument("--rows", type=int, default=5000, help="before they are copied")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for name in options.tables:
        task = TABLES[name][0] if name in TABLES else "binary"
        tables = [make_tables(name, options.rows, seed) for seed in range(options.seeds)]
        print(f"{name:30}", end="")
        for library in options.libraries:
            scores = []
            for table, test in tables:
                for parts in ((drop_meaningless(table), drop_meaningless(test)), (table, test)):
                    predictions = libraries[library](task, *parts, num_threads=options.threads)
                    scores.append(score(task, test["label"].to_numpy(), predictions))
            print(f"  {library} {np.mean(scores[::2]):.3f} without, {np.mean(scores[1::2]):.3f} with", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
