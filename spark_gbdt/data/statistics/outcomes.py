"""The numbers whose means the target statistics are, and their fixed-point form."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spark_gbdt.arrays import Array, namespace
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.fixed_point import shared_scale, to_integers

_BASE = 16
_ROWS_PER_CLIPPED_LABEL = 10_000
# In rows of mean weight. Two that differ let a tree tell a mean of many rows from the same mean of few.
_PRIORS, _PRIORS_OF_MANY_CLASSES = (0.5, 5.0), (2.0,)


@dataclass(frozen=True)
class Outcomes:
    classes: int  # 0 for a regression
    bounds: tuple[float, float] = (-np.inf, np.inf)  # of a regression's label

    @classmethod
    def of_regression(cls, sampled_labels: np.ndarray) -> "Outcomes":
        """One wild label would otherwise move the prior, and with it every statistic."""
        ordered = np.sort(sampled_labels)
        clipped = min(1 + len(ordered) // _ROWS_PER_CLIPPED_LABEL, (len(ordered) - 1) // 2)
        low, high = float(ordered[clipped]), float(ordered[-1 - clipped])
        return cls(0, (low, high)) if low < high else cls(0)

    @property
    def count(self) -> int:
        return len(self._digits) or 1

    @property
    def priors(self) -> tuple[float, ...]:
        return _PRIORS if self.count == 1 else _PRIORS_OF_MANY_CLASSES

    @property
    def derived_features(self) -> int:
        """Of one table: a mean for each outcome and prior, and then the counter."""
        return self.count * len(self.priors) + 1

    def of(self, labels: Array) -> Iterator[Array]:
        """As float64."""
        if not self._digits:
            yield labels.astype(np.float64).clip(*self.bounds)
            return
        classes = labels.astype(np.int32)
        for unit, digit in self._digits:
            yield (classes // unit % _BASE == digit).astype(np.float64)

    @property
    def _digits(self) -> list[tuple[int, int]]:
        """Each value of each digit of a class's number is an outcome, so that many classes need few."""
        units = [_BASE**place for place in range(4) if self.classes > max(2, _BASE**place)]
        return [(unit, digit) for unit in units for digit in range(min(_BASE, -(-self.classes // unit)))]


@dataclass(frozen=True)
class Terms:
    """What is summed over rows, as int64: the weight unless all are equal, and weight x (outcome - its mean)."""

    integers: list[Array]
    units: list[float]
    is_weighted: bool

    @classmethod
    def of(
        cls, outcomes: Outcomes, labels: Array, weights: Array | None, total_rows: int, collective: Collective
    ) -> "Terms":
        def fixed(values: Array) -> tuple[Array, float]:
            scale = shared_scale([values] if len(values) else [], total_rows, collective)
            return to_integers(values, scale), 1 / scale

        def mean(values: Array) -> float:
            integers, unit = fixed(values)
            total = np.array([int(integers.sum())], np.int64)
            collective.sum(total)
            return int(total[0]) * unit / total_rows

        relative = namespace(labels).ones(len(labels)) if weights is None else weights.astype(np.float64)
        relative = relative / mean(relative)
        terms = [] if weights is None else [fixed(relative)]
        terms += [fixed(relative * (outcome - mean(relative * outcome))) for outcome in outcomes.of(labels)]
        return cls([integers for integers, _ in terms], [unit for _, unit in terms], weights is not None)
