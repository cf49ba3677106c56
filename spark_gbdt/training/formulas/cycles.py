"""Tells a part of the calendar whose effect recurs from one that only stands in for a trend.

Within one year the month rises with the time, so trees use it to follow growth, and then predict last January's level
for the next one. Rows that are held out at random cannot show that.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spark_gbdt.features.formulas.computing import SECONDS_PER_DAY, ArrayCalculator
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.training.formulas.pilots import Pilots
from spark_gbdt.training.formulas.sample import count_unusual

_CYCLE_DAYS = {"hour": 1.0, "weekday": 7.0, "day": 30.44, "month": 365.25}
_MIN_CYCLES = 1.75  # about one to learn from, and one to test on
_SAFE_CYCLES = 8  # with so many, a trend moves little within each
_MAX_HARM = 1.05  # after one cycle the time itself may serve as well, so a real season can show no gain


def may_recur(formula: Formula, others: Sequence[Formula], pilots: Pilots) -> bool:
    """Tell whether a formula is no part of the calendar, has many cycles, or does no harm in predicting its last."""
    if formula.operation not in _CYCLE_DAYS:
        return True
    rows, cycle = pilots.fold.fitted, _CYCLE_DAYS[formula.operation] * SECONDS_PER_DAY
    times = ArrayCalculator(rows.load_matrix(), pilots.dataset.get_seconds(rows)).compute(formula.operands[0])
    known = np.sort(times[np.isfinite(times)])
    first, last = known[len(known) // 50], known[-1 - len(known) // 50]  # a few placeholders make no cycles
    if not _MIN_CYCLES * cycle <= last - first < _SAFE_CYCLES * cycle:
        return bool(last - first >= _SAFE_CYCLES * cycle)
    is_late = times > last - cycle
    fold = replace(pilots.fold, fitted=rows.select(~is_late), held_out=rows.select(is_late))
    if not (count_unusual(fold.fitted, pilots.dataset) and count_unusual(fold.held_out, pilots.dataset)):
        return False
    forward = replace(pilots, fold=fold)
    return forward.measure([*others, formula]).loss <= _MAX_HARM * forward.measure(others).loss
