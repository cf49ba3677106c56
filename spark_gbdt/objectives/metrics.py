"""The pointwise metrics, AUC and average precision. Each is a sum of terms over a fixed denominator."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from spark_gbdt.backends.bins import BinnedRows
from spark_gbdt.backends.records import SUM_BUCKETS
from spark_gbdt.collective.base import agree_on_scale, to_integer_weights, to_integers
from spark_gbdt.ensemble.links import middle_output
from spark_gbdt.errors import DataError
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.objectives.sums import Sums, Targets, totals_of
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import Array, to_host

_MIN_CHANCE = 2.0**-52  # log loss clips probabilities to this, as in scikit-learn
_MIN_LOSS = 1e-150  # a target with less is predicted exactly
_SCORE_BINS = 2**18
_MAX_ERROR_IN_SERIES = 2.0**-14  # at this relative error, a deviance's formula and its series both have eight digits

Scored = list[tuple[Targets, Array]]  # rows with their predictions, of shape (rows, outputs)


class Metric(NamedTuple):
    """A metric in two steps, so that evaluating it need not wait for the device."""

    accumulate: Callable[[Scored], Array]  # returns the buckets of one sum over all workers, as `Sums.accumulate` does
    value: Callable[[float], float]  # turns that sum into the metric's value


class RowMetrics:
    """Builds the metrics that need no queries, for a fixed set of rows. `power` is the Tweedie variance power."""

    def __init__(
        self, blocks: list[BinnedRows], total_rows: int, objective: Objective, power: float, sums: Sums
    ) -> None:
        self._blocks, self._total_rows, self._sums = blocks, total_rows, sums
        self._objective, self._power = objective, power
        self._xp, self._log = sums.backend.xp, sums.backend.losses.logarithms

    def mean(self, name: str) -> Metric:
        """Build a metric that is a weighted mean of pointwise losses, or for RMSE its root.

        WAPE divides by the weighted sum of the absolute labels instead.
        """
        objective, sums = self._objective, self._sums
        takes_middle = objective.name == "quantile" and name != "pinball"
        width = 1 if takes_middle or objective.name == "softmax" else objective.outputs
        denominator = width * sums.total_weight(self._blocks)
        if name == "wape":
            denominator = sums.weighted(self._blocks, lambda rows: [abs(rows.true_labels.astype(np.float64))], 1)[0]
            if not denominator:
                raise DataError("Metric 'wape' is undefined, since every label that it measures is 0.")
        terms_of = self._terms(name)
        outputs = slice(middle := middle_output(objective.parameters), middle + 1) if takes_middle else slice(None)

        def accumulate(scored: Scored) -> Array:
            terms = ([rows.weigh(terms_of(rows.true_labels, predicted[:, outputs]))] for rows, predicted in scored)
            return sums.accumulate(terms, 1)

        return Metric(
            accumulate, lambda total: math.sqrt(total / denominator) if name == "rmse" else total / denominator
        )

    def relative_mean(self, name: str) -> Metric:
        """Build the mean over several targets of each one's loss, as a share of what it was when first measured."""
        sums, outputs, terms_of = self._sums, self._objective.outputs, self._terms(name)
        factors: Array = None

        def accumulate(scored: Scored) -> Array:
            nonlocal factors
            terms = [rows.weigh(terms_of(rows.true_labels, predicted)) for rows, predicted in scored]
            if factors is None:
                by_target = ([part[:, output].copy() for output in range(outputs)] for part in terms)
                totals = totals_of(to_host(sums.accumulate(by_target, outputs)))
                factors = sums.backend.to_device(
                    np.array([1 / total if total > _MIN_LOSS else 0 for total in totals], np.float64)
                )
            return sums.accumulate(([part * factors] for part in terms), 1)

        return Metric(accumulate, lambda total: total / outputs)

    def area(self, name: str) -> Metric:
        """Build AUC or average precision, from a histogram of the log odds. With several outputs it is their mean."""
        xp, sums = self._xp, self._sums
        weights = [np.ones(1) if block.weights is None else block.weights for block in self._blocks]
        scale = agree_on_scale(weights, self._total_rows, sums.collective)
        counts = xp.zeros((self._objective.outputs, 2), np.int64)
        for rows in sums.targets(self._blocks):
            for output, class_counts in enumerate(counts):
                class_counts[1] += self._is_positive(rows, output).sum()
                class_counts[0] += (~self._is_positive(rows, output)).sum()
        sums.collective.sum(counts)
        outputs = np.flatnonzero(to_host(counts).min(axis=1)).tolist()
        if not outputs:
            raise DataError(f"Metric {name!r} is undefined, since the rows that it measures all have one class.")

        def accumulate(scored: Scored) -> Array:
            total = xp.zeros((1, SUM_BUCKETS), np.int64)
            for output in outputs:
                negatives, positives = self._build_histogram(scored, output, scale).astype(np.float64).T.copy()
                negatives_above, positives_above = (self._cumulate(side) for side in (negatives, positives))
                if name == "auc":
                    shares = 1 - (negatives_above - negatives / 2) / negatives_above[-1]
                else:
                    shares = positives_above / xp.maximum(positives_above + negatives_above, 1)
                sums.backend.losses.add_terms(positives / positives_above[-1] * shares, total[0])
            return total

        return Metric(accumulate, lambda total: total / len(outputs))

    def _cumulate(self, counts: Array) -> Array:
        """Return cumulative sums, added as integers because a GPU adds floats in another order."""
        return counts.astype(np.int64).cumsum().astype(np.float64)

    def _is_positive(self, rows: Targets, output: int) -> Array:
        return rows.labels[:, 0] == output if self._objective.name == "softmax" else rows.labels[:, output] > 0

    def _build_histogram(self, scored: Scored, output: int, scale: float) -> Array:
        """Return the negative and positive weights, of shape (bins, 2), in equal bins of descending log odds."""
        xp, collective = self._xp, self._sums.collective
        probabilities = (part[:, output].astype(np.float64) for _, part in scored)
        scores = [to_integers(self._log((part + 1e-40) / (1 - part + 1e-9)), 2.0**48) for part in probabilities]
        extremes = xp.full(2, -(2**62), np.int64)
        for part in scores:
            extremes = xp.maximum(extremes, xp.stack([part.max(), -part.min()]))
        collective.max(extremes)
        width, histogram = (extremes[0] + extremes[1]) // _SCORE_BINS + 1, xp.zeros(2 * _SCORE_BINS, np.int64)
        for (rows, _), part in zip(scored, scores, strict=True):
            amounts = np.int64(1) if rows.weights is None else to_integer_weights(rows.weights[:, 0], scale)
            indexes = (extremes[0] - part) // width * 2 + self._is_positive(rows, output)
            xp.add.at(histogram.view(np.uint64), indexes, amounts.view(np.uint64))
        collective.sum(histogram)
        return histogram.reshape(-1, 2)

    def _terms(self, name: str) -> Callable[[Array, Array], Array]:
        """Return the metric's function from labels and predictions to float64 terms."""
        objective = self._objective
        if name.endswith("_deviance"):
            power = {"poisson_deviance": 1.0, "gamma_deviance": 2.0}.get(name, self._power)
            return partial(self._precise_deviances if objective.origins else self._deviances, power=power)
        if name in ("logloss", "error"):
            return self._log_losses if name == "logloss" else self._errors
        levels = self._xp.asarray(objective.parameters if objective.name == "quantile" else [0.5])
        delta = objective.parameter(0)

        def terms(labels: Array, predictions: Array) -> Array:
            residuals = labels.astype(np.float64) - predictions
            if name == "pinball":
                return self._xp.maximum(levels * residuals, (levels - 1) * residuals)
            if name == "huber":
                near = abs(residuals).clip(0, delta)
                return near * (abs(residuals) - near / 2)
            assert name in ("mse", "rmse", "mae", "wape"), f"metric {name!r} has no formula"
            return residuals * residuals if name in ("mse", "rmse") else abs(residuals)

        return terms

    def _log_losses(self, labels: Array, predictions: Array) -> Array:
        if self._objective.name == "softmax":
            probabilities = self._xp.take_along_axis(predictions, labels.astype(np.int64), axis=1).astype(np.float64)
        else:
            probabilities = abs(predictions.astype(np.float64) - (labels == 0))
        return -self._log(self._xp.maximum(probabilities, _MIN_CHANCE))

    def _errors(self, labels: Array, predictions: Array) -> Array:
        classes = predictions.argmax(axis=1)[:, None] if self._objective.name == "softmax" else predictions > 0.5
        return (classes != labels).astype(np.float64)

    def _precise_deviances(self, labels: Array, means: Array, power: float) -> Array:
        """Return the deviances by their Taylor series where a label is so near its mean that the formula cancels."""
        means = means.astype(np.float64)  # a contiguous copy, for the logarithm
        errors = ((labels - means) / means).clip(-1, 1)
        series = exact_math.exp((2 - power) * self._log(means)) * errors * errors * (1 - power / 3 * errors)
        return self._xp.where(abs(errors) < _MAX_ERROR_IN_SERIES, series, self._deviances(labels, means, power))

    def _deviances(self, labels: Array, means: Array, power: float) -> Array:
        labels, means = labels.astype(np.float64), means.astype(np.float64)
        ratios = labels / means
        logs = self._log(self._xp.maximum(ratios, 1e-300))
        if power == 1:
            return 2 * (labels * logs - labels + means)
        if power == 2:
            return 2 * (ratios - logs - 1)
        powered = exact_math.exp((2 - power) * logs) * (labels > 0)
        scales = exact_math.exp((2 - power) * self._log(means))
        return 2 * scales * (powered / ((1 - power) * (2 - power)) - ratios / (1 - power) + 1 / (2 - power))
