"""Prints the suite's results by table, and sums them up apart for the tables that were set aside."""

import numpy as np
import pandas as pd

from .libraries import BEST, CONSTANT, OURS, PEERS
from .tables import SET_ASIDE, TABLES


def print_report(results: pd.DataFrame) -> None:
    """`results` has a row for each table, split and library. A library's loss is its mean over the splits."""
    _print_library(OURS, results, [name for name in TABLES if name in set(results["table"])])
    if measured := set(results["table"][results["library"] == BEST]):
        _print_library(BEST, results, [name for name in TABLES if name in measured])


def _print_library(ours: str, results: pd.DataFrame, names: list[str]) -> None:
    losses, seconds = (
        results.pivot_table(value, "table", "library").reindex(index=names, columns=[ours, *PEERS, CONSTANT])
        for value in ("loss", "cpu_seconds")
    )
    table = losses.assign(
        ratio=losses[ours] / losses[list(PEERS)].min(axis=1), cpu_time=seconds[ours] / seconds["catboost"]
    )
    print(f"ratio is the loss of {ours} over the best other library's, and cpu_time its CPU time over CatBoost's.")
    for title, is_set_aside in ("Tables for tuning", False), ("Tables set aside", True):
        if len(part := table[table.index.isin(SET_ASIDE) == is_set_aside]):
            print(f"\n{title}\n{part.to_string(float_format='{:.5g}'.format)}\n{_sum_up(part, ours)}\n")


def _sum_up(table: pd.DataFrame, ours: str) -> str:
    ratios = table["ratio"].dropna()
    return (
        f"No worse on {(ratios <= 1).sum()} of {len(ratios)}. The ratio has a geometric mean of "
        f"{_geometric_mean(ratios):.3f} and a maximum of {ratios.max():.3f}. Worse than a constant on "
        f"{(table[ours] > table[CONSTANT]).sum()}. cpu_time has a geometric mean of "
        f"{_geometric_mean(table['cpu_time']):.3f}."
    )


def _geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))
