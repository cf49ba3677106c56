"""Chooses a fit's metrics, and evaluates them on the validation or training rows after each round."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from spark_gbdt.backends.state import RowState
from spark_gbdt.collective.base import AllToAllExchange, gather_rows, raise_on_all_ranks
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.links import responses
from spark_gbdt.ensemble.origins import add_origins
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.objectives.metric_direction import is_score
from spark_gbdt.objectives.metrics import Metric, RowMetrics, Scored
from spark_gbdt.objectives.queries import QueryMetrics
from spark_gbdt.objectives.sums import Sums, Targets, totals_of
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.arrays import Array, flush_subnormals, to_host

CUSTOM = "custom"
RELATIVE = "relative "  # before a metric's name, this makes every target count alike, whatever its unit
_AREAS = ("auc", "pr_auc")


def metric_names(objective: Objective, settings: Settings, has_validation: bool, has_queries: bool) -> list[str]:
    """Return the names of a fit's metrics, including that of early stopping. Raise if one does not suit the fit."""
    names = list(settings.metrics or [objective.metric] * has_validation) + [CUSTOM] * bool(settings.custom_metric)
    if settings.early_stopping_metric and settings.early_stopping_metric not in names:
        names.append(settings.early_stopping_metric)
    for name in names:
        if reason := _explain_mismatch(name, objective, settings, has_queries):
            raise SettingError(f"Metric {name!r} cannot go with objective {objective.name!r}: {reason}.")
    return names


def is_by_query(name: str) -> bool:
    """Tell whether a metric is a ranking metric, which is computed for each query."""
    return name == "map" or name.startswith("ndcg")


def is_higher_better(name: str, is_custom_a_score: bool = False) -> bool:
    """Tell whether a higher value of the metric is better."""
    return name in _AREAS or is_by_query(name) or (name == CUSTOM and is_custom_a_score)


def _explain_mismatch(name: str, objective: Objective, settings: Settings, has_queries: bool) -> str | None:
    """Return why a metric cannot be used with this objective, or None if it can."""
    if name == CUSTOM:
        return None if settings.custom_metric else "no custom metric is given"
    if is_by_query(name):
        fits = has_queries and objective.outputs == 1 and objective.output_per in ("labels", "row")
        return None if fits else "it needs a query column and one score for each row"
    if name in ("logloss", "auc", "pr_auc", "error"):
        return None if objective.task == "classification" else "it measures classes"
    if name.endswith("_deviance"):
        return None if objective.link == "log" else "it needs the positive predictions of poisson, gamma or tweedie"
    if name == "huber":
        return None if objective.name == "huber" else "it needs that objective's delta"
    return "it measures numbers" if objective.name == "softmax" else None


class Evaluator:
    """Evaluates metrics after each round, and keeps their values by round in `history`.

    `measure` queues the work without waiting for the device, unless there is a custom metric. `read` fetches the
    results.
    """

    def __init__(
        self,
        names: list[str],
        states: list[RowState],
        dataset: Dataset,
        objective: Objective,
        settings: Settings,
        sums: Sums,
    ) -> None:
        self.history: dict[str, list[float]] = {name: [] for name in names}
        self._states, self._objective, self._sums = states, objective, sums
        self._unread: list[Array] = []
        self._origins = sums.backend.to_device(np.array(objective.origins)) if objective.origins else None
        blocks, total_rows = [state.bins for state in states], dataset.validation_rows or sum(dataset.rows)
        by_row = RowMetrics(blocks, total_rows, objective, settings.variance_power, sums)
        by_query = QueryMetrics(states, sums) if any(map(is_by_query, names)) else None

        def metric(name: str) -> Metric:
            if by_query and is_by_query(name):
                return by_query.metric(name)
            if name.startswith(RELATIVE):
                return by_row.relative_mean(name.removeprefix(RELATIVE))
            return by_row.area(name) if name in _AREAS else by_row.mean(name)

        self._metrics = {name: metric(name) for name in names if name != CUSTOM}
        self._needs_predictions = not all(map(is_by_query, names))
        function = settings.custom_metric
        self._custom = _CustomMetric(function, states, dataset, objective, sums) if function else None

    def measure(self, base_margins: np.ndarray, finished_share: float) -> None:
        """Queue the evaluation of all metrics on the current margins.

        The arguments rescale the margins of an unfinished random forest, whose leaves are stored divided by its planned
        number of rounds.
        """
        scored = [
            (targets, self._predict(state.margins[:, rows], targets, base_margins, finished_share))
            for state in (self._states if self._needs_predictions else ())
            for rows, targets in self._sums.slices(state.bins, self._objective.outputs)
        ]
        self._unread += [metric.accumulate(scored) for metric in self._metrics.values()]
        if self._custom is not None:
            self.history[CUSTOM].append(self._custom.value(scored))

    def is_custom_a_score(self) -> bool:
        """Tell whether higher values of the custom metric are better. All workers must call this together."""
        return self._custom is not None and self._custom.is_score(self._objective)

    def read(self) -> None:
        """Wait for the queued evaluations, and append their values to `history`."""
        totals = totals_of(to_host(self._sums.backend.xp.concatenate(self._unread))) if self._unread else []
        self._unread.clear()
        for first, (name, metric) in enumerate(self._metrics.items()):
            self.history[name] += map(metric.value, totals[first :: len(self._metrics)])

    def _predict(self, margins: Array, rows: Targets, base_margins: np.ndarray, finished_share: float) -> Array:
        """Turn margins of shape (outputs, rows) into predictions of shape (rows, outputs), with the offsets added."""
        objective, backend = self._objective, self._sums.backend
        margins = backend.xp.ascontiguousarray(margins.T)
        if objective.is_average and finished_share < 1:
            base = backend.to_device(base_margins.astype(np.float64))
            margins = flush_subnormals(base + (flush_subnormals(margins) - base) / finished_share)
        elif objective.task != "classification" or objective.is_average or rows.offsets is not None:
            margins = flush_subnormals(margins)
        if rows.offsets is not None:
            margins = flush_subnormals(margins + rows.offsets)
        if self._origins is not None:
            margins = add_origins(margins, self._origins)
            margins = margins if rows.exact_offsets is None else margins + rows.exact_offsets
        return responses(objective.name, objective.is_average, margins, backend)


class _CustomMetric:
    """Evaluates the user's metric.

    The first worker gathers all rows, and calls it on them in the order of their keys.
    """

    def __init__(
        self, function: Callable[..., Any], states: list[RowState], dataset: Dataset, objective: Objective, sums: Sums
    ) -> None:
        self._function, self._backend, self._collective = function, sums.backend, sums.collective
        self._no_predictions = np.empty((0, objective.outputs), np.float64 if objective.origins else np.float32)
        blocks, empty_batch = [state.bins for state in states], dataset.empty_batch
        self._exchange = AllToAllExchange(np.zeros(sum(block.rows for block in blocks), np.int64), sums.collective)
        self._order = self._gather([block.keys for block in blocks], np.empty(0, np.uint64)).argsort()
        no_labels = empty_batch.labels if empty_batch.exact_labels is None else empty_batch.exact_labels
        self._labels = self._gather([block.true_labels for block in blocks], no_labels)[self._order]
        xp = self._backend.xp
        weights = [xp.ones(block.rows, np.float32) if block.weights is None else block.weights for block in blocks]
        self._weights = self._gather(weights, np.empty(0, np.float32))[self._order]

    def value(self, scored: Scored) -> float:
        """Return the metric's value on every worker. If the function fails, all workers raise."""
        predictions = self._gather([part for _, part in scored], self._no_predictions)[self._order]
        step: Callable[[], list[float]] = list if self._collective.rank else partial(self._call_function, predictions)
        result = raise_on_all_ranks(self._collective, step)
        return float(gather_rows(np.array(result, np.float64), self._collective)[0])

    def is_score(self, objective: Objective) -> bool:
        """Try the function on made-up predictions, and tell every worker whether it is higher for better ones."""

        def measure(predictions: np.ndarray) -> float:
            return self._call_function(self._backend.to_device(predictions.astype(self._labels.dtype)))[0]

        def step() -> list[bool]:
            return [] if self._collective.rank else [is_score(measure, to_host(self._labels), objective)]

        result = raise_on_all_ranks(self._collective, step)
        return bool(gather_rows(np.array(result, np.float64), self._collective)[0])

    def _call_function(self, predictions: Array) -> list[float]:
        predictions = predictions if predictions.shape[1] > 1 else predictions[:, 0]
        value = self._function(self._labels.copy(), predictions, self._weights.copy())
        if getattr(value, "shape", ()) != () or not hasattr(value, "__float__") or not math.isfinite(value):
            raise DataError(f"The custom metric must return one finite number, but gave {value!r}.")
        return [float(value)]

    def _gather(self, parts: list[Array], nothing: np.ndarray) -> Array:
        """Concatenate all workers' arrays on the first worker.

        `nothing` is the empty array for a worker without rows.
        """
        joined = self._backend.xp.concatenate(parts) if parts else nothing
        return self._backend.to_device(self._exchange.send(to_host(joined)) if self._collective.size > 1 else joined)
