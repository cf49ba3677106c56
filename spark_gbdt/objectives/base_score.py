"""Finds the base margins that a fit starts from: the best constant for each output, given the offsets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Context, Decimal
from functools import cache, partial

import numpy as np

from spark_gbdt.backends import records
from spark_gbdt.backends.bins import BinnedRows
from spark_gbdt.collective.base import agree_on_largest, agree_on_scale
from spark_gbdt.ensemble.links import means
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.objectives.labels import class_totals
from spark_gbdt.objectives.quantiles import Members, quantiles
from spark_gbdt.objectives.sums import Sums, Targets
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import Array, flush_subnormals

_MIN_SHARE = 1e-12  # stands for the share of a class that has no rows, or for a mean count of 0
_MIN_DELTA = 1e-30
_LEAF_ROWS = 20  # with fewer rows, a leaf's quantile is near their extreme, and a skewed label's mean is unreliable
# At most this share of the labels at either end, or that many, are wild if one is so many ranges of the others away.
_WILD_SHARE, _WILD_ROWS, _WILD_RANGES = 0.005, 3, 30
_MAX_STEPS = 100
_LARGEST_LOG_ODDS = 1e4


class BaseScoreFitter:
    """Computes the base margins, and the objective's data-dependent defaults, from all workers' training labels."""

    def __init__(self, blocks: list[BinnedRows], total_rows: int, has_offsets: bool, sums: Sums) -> None:
        self._blocks, self._total_rows, self._has_offsets, self._sums = blocks, total_rows, has_offsets, sums
        self._xp = sums.backend.xp
        self._label_sizes: list[tuple[float, float]] | None = None
        # Not a cached_property: before Python 3.12 all instances share its lock, and workers in threads would hang.
        self._total_weight = cache(lambda: sums.total_weight(blocks))

    def base_margins(self, objective: Objective, earlier: np.ndarray | None = None) -> np.ndarray:
        """Return each output's float32 base margin.

        A class without rows keeps its `earlier` margin, if one is given.
        """
        is_plain_binary = objective.name == "logistic" and objective.outputs == 1 and not self._has_offsets
        if objective.name == "softmax" or is_plain_binary:
            totals = class_totals(max(objective.outputs, 2), self._blocks, self._total_rows, self._sums.collective)
            shares = [total / sum(totals) for total in totals]
            if objective.is_average:
                return np.array(shares[-objective.outputs :], np.float32)
            logs = [_log(max(share, _MIN_SHARE)) for share in shares]
            margins = np.array([logs[1] - logs[0]] if objective.outputs == 1 else logs, np.float32)
            has_rows = [all(totals)] if objective.outputs == 1 else totals
            return margins if earlier is None else np.where(has_rows, margins, earlier)
        return np.array([self._best(objective, output) for output in range(objective.outputs)], np.float32)

    def fill_defaults(self, objective: Objective, settings: Settings) -> Objective:
        """Return the objective with the defaults that depend on the labels: Huber's delta and `min_child_weight`."""
        if objective.name == "huber" and not objective.parameters:
            return replace(objective, parameters=(self._huber_delta(objective.outputs),))
        if objective.loss in (records.QUANTILE, records.TWEEDIE) and settings.min_child_weight is None:
            return replace(objective, min_child_weight=self._min_child_weight(objective) * objective.typical_weight)
        return objective

    def find_hessian_unit(self, objective: Objective) -> float:
        """Return the factor, at most 1, by which labels in a small unit shrink the Hessians of Poisson and Tweedie.

        With several outputs, return the smallest.
        """
        if objective.name not in ("poisson", "tweedie"):
            return 1.0
        unit = min((unit for _, unit in self._measure_labels(objective.outputs)), default=1.0)
        return _raise_to(unit, 2 - objective.parameter(0))

    def has_wild_labels(self, output: int) -> bool:
        """Tell whether a few of an output's labels are very far from all the others."""
        tail = min(max(_WILD_SHARE, _WILD_ROWS / self._total_rows), 0.25)
        low, high = self._quantile(output, tail), self._quantile(output, 1 - tail)
        distances = (rows.residuals(output) - (low + high) / 2 for rows in self._sums.targets(self._blocks))
        return agree_on_largest(distances, self._sums.collective) > _WILD_RANGES * (high - low) > 0

    def _min_child_weight(self, objective: Objective) -> float:
        """Return the default, for weights whose typical value is 1. With several outputs, return the smallest."""
        total_weight = self._total_weight() / objective.typical_weight
        rows = min(max(total_weight / _LEAF_ROWS, 1), _LEAF_ROWS)
        if objective.name not in ("poisson", "tweedie"):
            return rows
        sizes = [(total / objective.typical_weight, unit) for total, unit in self._measure_labels(objective.outputs)]
        if objective.name == "poisson":  # a leaf's Hessian is its expected count, and a few events are mostly noise
            return min((unit * math.sqrt(max(total / unit, 1)) for total, unit in sizes), default=1.0)
        power = 2 - objective.parameter(0)  # a row's Hessian has the label's unit, to this power
        return rows * min((_raise_to(total / total_weight, power) for total, _ in sizes), default=1.0)

    def _measure_labels(self, outputs: int) -> list[tuple[float, float]]:
        """Return the weighted total and the unit of each output's labels, unless they are all 0.

        The unit is the labels' mean when each is weighted by itself too, but at most 1. So for counts it is 1.
        """

        def terms(rows: Targets, output: int) -> list[Array]:
            labels = rows.true_labels[:, output, None].astype(np.float64)
            return [labels, labels * labels]

        if self._label_sizes is None:  # two defaults need them, and each output costs a pass over the rows
            sums = [self._sums.weighted(self._blocks, partial(terms, output=output), 2) for output in range(outputs)]
            self._label_sizes = [(total, min(squares / total, 1.0)) for total, squares in sums if total and squares]
        return self._label_sizes

    def _huber_delta(self, outputs: int) -> float:
        """Return the labels' interquartile range, or if that is 0 their mean distance from the median.

        With several outputs, return the largest.
        """

        def spread(output: int) -> float:
            low, high = self._quantile(output, 0.25), self._quantile(output, 0.75)
            return high - low or self._mean(lambda rows: abs(rows.residuals(output) - low))

        return max(*map(spread, range(outputs)), _MIN_DELTA)

    def _best(self, objective: Objective, output: int) -> float:
        """Return the constant margin that minimises one output's loss."""
        loss, parameter = objective.loss, objective.parameter(output)
        if loss is None:
            return 0.0
        if loss == records.SQUARED or objective.is_average:
            return self._mean(lambda rows: rows.residuals(output))
        if loss == records.QUANTILE:
            return self._quantile(output, parameter)
        if loss == records.TWEEDIE and objective.origins:  # the labels have had the mean at the origin subtracted
            center = float(means(np.array([objective.origins[output]]))[0])
            return _log(max(1 + self._mean_by_exposure(output, parameter) / center, _MIN_SHARE))
        if loss == records.TWEEDIE:
            return self._log_rate(output, parameter)
        if loss == records.HUBER:
            return self._huber_center(output, parameter)
        assert loss == records.LOGISTIC, f"objective {objective.name!r} has no base margin"
        return self._log_odds(output)

    def _total(self, terms_of: Callable[[Targets], Array]) -> float:
        return self._sums.weighted(self._blocks, lambda rows: [terms_of(rows)], 1)[0]

    def _mean(self, terms_of: Callable[[Targets], Array]) -> float:
        return self._total(terms_of) / self._total_weight()

    def _quantile(self, output: int, level: float) -> float:
        backend, collective = self._sums.backend, self._sums.collective
        weights = [block.weights for block in self._blocks if block.weights is not None]
        scale = agree_on_scale(weights, self._total_rows, collective)
        parts = [
            Members.of(self._xp.zeros(len(rows.labels), np.int32), rows.residuals(output), rows.weights, scale)
            for rows in self._sums.targets(self._blocks)
        ]
        return float(quantiles(parts, 1, level, backend, collective)[0])

    def _mean_by_exposure(self, output: int, power: float) -> float:
        """Return the mean of the centred rates, with the weights that their exposures give them in the Tweedie loss."""

        def terms(rows: Targets) -> list[Array]:
            rates = rows.residuals(output)
            factors = self._xp.ones_like(rates) if rows.exact_offsets is None else means(rows.exact_offsets, 2 - power)
            return [rates * factors, factors]

        observed, exposure = self._sums.weighted(self._blocks, terms, 2)
        return observed / exposure

    def _log_rate(self, output: int, power: float) -> float:
        """Return the constant that minimises the Tweedie loss: the log of the observed total over the exposure."""

        def terms(rows: Targets) -> list[Array]:
            labels = rows.labels[:, output, None].astype(np.float64)
            if rows.offsets is None:
                return [labels, self._xp.ones_like(labels)]
            return [labels * means(rows.offsets, 1 - power), means(rows.offsets, 2 - power)]

        observed, exposure = self._sums.weighted(self._blocks, terms, 2)
        return _log(observed / exposure or _MIN_SHARE)

    def _huber_center(self, output: int, delta: float) -> float:
        def derivatives(rows: Targets, center: float) -> list[Array]:
            excess = center - rows.residuals(output)
            return [excess.clip(-delta, delta), (abs(excess) < delta).astype(np.float64)]

        median = self._quantile(output, 0.5)
        return self._root(derivatives, median - delta, median + delta, 1e-7 * delta)

    def _log_odds(self, output: int) -> float:
        if not self._has_offsets:
            share = self._mean(lambda rows: rows.residuals(output))
            return _log(max(share, _MIN_SHARE)) - _log(max(1 - share, _MIN_SHARE))

        def derivatives(rows: Targets, intercept: float) -> list[Array]:
            assert rows.offsets is not None
            margins = flush_subnormals(rows.offsets.astype(np.float64) + intercept)
            probabilities = self._sums.backend.probabilities(margins).astype(np.float64)
            return [probabilities - rows.labels[:, output, None], probabilities * (1 - probabilities)]

        return self._root(derivatives, -_LARGEST_LOG_ODDS, _LARGEST_LOG_ODDS, 1e-6)

    def _root(
        self, derivatives: Callable[[Targets, float], Sequence[Array]], low: float, high: float, tolerance: float
    ) -> float:
        """Find where the loss's slope is 0 by Newton's method, and bisect when a step would leave the bracket."""
        at = (low + high) / 2
        for _ in range(_MAX_STEPS):
            slope, curvature = self._sums.weighted(self._blocks, lambda rows, at=at: derivatives(rows, at), 2)  # type: ignore[misc]
            if slope == 0:
                break
            low, high = (low, at) if slope > 0 else (at, high)
            newton = at - slope / curvature if curvature else math.inf
            at, last = newton if low < newton < high else (low + high) / 2, at
            if abs(at - last) <= tolerance:
                break
        return at


def _raise_to(value: float, power: float) -> float:
    """Return a power of a positive number, with the same rounding on every machine."""
    return float(exact_math.exp(np.array([_log(value) * power]))[0])


def _log(value: float) -> float:
    """Return the correctly rounded logarithm, which unlike the C library's is the same on every machine."""
    return float(Decimal(value).ln(Context(prec=30)))
