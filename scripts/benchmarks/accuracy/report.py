"""Prints the suite's results by table, and sums them up apart for the tables that were set aside."""

import numpy as np
import pandas as pd

from .libraries import CONSTANT, OURS, PEERS
from .tables import SET_ASIDE, TABLES


def print_report(results: pd.DataFrame) -> None:
    """`results` has a row for each table, split and library. A library's loss is its mean over the splits."""
    names = [name for name in TABLES if name in set(results["table"])]
    losses, seconds = (
        results.pivot_table(value, "table", "library").reindex(index=names, columns=[OURS, *PEERS, CONSTANT])
        for value in ("loss", "cpu_seconds")
    )
    table = losses.assign(
        ratio=losses[OURS] / losses[list(PEERS)].min(axis=1), cpu_time=seconds[OURS] / seconds["catboost"]
    )
    print("ratio is the loss over the best other library's, and cpu_time the CPU time over CatBoost's.")
    for title, is_set_aside in ("Tables for tuning", False), ("Tables set aside", True):
        if len(part := table[table.index.isin(SET_ASIDE) == is_set_aside]):
            print(f"\n{title}\n{part.to_string(float_format='{:.5g}'.format)}\n{_sum_up(part)}")


def _sum_up(table: pd.DataFrame) -> str:
    ratios = table["ratio"].dropna()
    return (
        f"No worse on {(ratios <= 1).sum()} of {len(ratios)}. The ratio has a geometric mean of "
        f"{_geometric_mean(ratios):.3f} and a maximum of {ratios.max():.3f}. Worse than a constant on "
        f"{(table[OURS] > table[CONSTANT]).sum()}. cpu_time has a geometric mean of "
        f"{_geometric_mean(table['cpu_time']):.3f}."
    )


def _geometric_mean(values: pd.Series) -> float:
    return float(np.exp(np.log(values).mean()))
