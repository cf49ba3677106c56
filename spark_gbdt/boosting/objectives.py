"""The losses: their outputs, their defaults, and the margins that a fit starts from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Literal

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import Array, namespace, to_host
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.fixed_point import integer_weights, shared_scale, to_integers
from spark_gbdt.data.targets import Classes
from spark_gbdt.errors import DataError
from spark_gbdt.state import BinnedRows

_LEAST_SHARE = 1e-12  # stands for the share of a class that has no rows
_ROWS_AT_ONCE = 1 << 22
_SUMS_PER_CLASS = 64


@dataclass(frozen=True)
class Objective:
    name: str
    task: Literal["classification", "regression"]
    loss: int  # the number by which the kernels know it
    min_child_weight: float
    max_delta_step: float

    @property
    def forest_loss(self) -> int:
        """A forest's trees each estimate the mean label, or a class's share."""
        return records.INDICATORS if self.name == "softmax" else records.SQUARED


OBJECTIVES = {
    objective.name: objective
    for objective in (
        Objective("squared", "regression", records.SQUARED, min_child_weight=1.0, max_delta_step=0.0),
        Objective("logistic", "classification", records.LOGISTIC, min_child_weight=1.0, max_delta_step=0.0),
        Objective("softmax", "classification", records.SOFTMAX, min_child_weight=1.0, max_delta_step=0.0),
    )
}


def choose_objective(name: str, label: str, classes: Classes | None) -> Objective:
    if name == "auto":
        name = "squared" if classes is None else "logistic" if len(classes) == 2 else "softmax"
    if name == "logistic" and classes is not None and len(classes) > 2:
        raise DataError(
            f"Objective 'logistic' takes two classes, but label column {label!r} has {len(classes)}, "
            f"up to {classes[-1]!r}. Use objective 'softmax'."
        )
    return OBJECTIVES[name]


def base_margins(
    objective: Objective,
    classes: Classes | None,
    is_forest: bool,
    blocks: list[BinnedRows],
    total_rows: int,
    collective: Collective,
) -> np.ndarray:
    """The best constant for each output, as float32."""
    if classes is None:
        return np.array([_mean_label(blocks, total_rows, collective)], np.float32)
    weights = _class_weights(len(classes), blocks, total_rows, collective)
    if is_forest:
        return np.array([weight / sum(weights) for weight in weights][objective.name == "logistic" :], np.float32)
    logs = [_log(max(weight / sum(weights), _LEAST_SHARE)) for weight in weights]
    return np.array([logs[1] - logs[0]] if objective.name == "logistic" else logs, np.float32)


def _slices(blocks: list[BinnedRows]) -> Iterator[tuple[Array, Array | None]]:
    """Labels and weights, few enough at a time that their 64-bit forms take little memory."""
    for block in blocks:
        for first in range(0, block.rows, _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            yield block.labels[rows], None if block.weights is None else block.weights[rows]


def _mean_label(blocks: list[BinnedRows], total_rows: int, collective: Collective) -> float:
    def weighted_total(of_labels: Callable[[Array], Array]) -> float:
        def terms() -> Iterator[Array]:
            for labels, weights in _slices(blocks):
                yield of_labels(labels).astype(np.float64) * (1 if weights is None else weights)

        scale = shared_scale(terms(), total_rows, collective)
        summed = np.array([sum(int(to_integers(part, scale).sum()) for part in terms())], np.int64)
        collective.sum(summed)
        return int(summed[0]) / scale

    return weighted_total(lambda labels: labels) / weighted_total(lambda labels: namespace(labels).ones_like(labels))


def _class_weights(classes: int, blocks: list[BinnedRows], total_rows: int, collective: Collective) -> list[int]:
    scale = shared_scale([block.weights for block in blocks if block.weights is not None], total_rows, collective)
    totals = np.zeros(classes, np.int64)
    for labels, weights in _slices(blocks):
        # Several sums for each class spread a GPU's atomics. CuPy would take seconds to compile `bincount`.
        xp = namespace(labels)
        sums = xp.zeros(classes * _SUMS_PER_CLASS, np.uint64)
        indexes = labels.astype(np.int32) * _SUMS_PER_CLASS + xp.arange(len(labels), dtype=np.int32) % _SUMS_PER_CLASS
        xp.add.at(sums, indexes, np.uint64(1) if weights is None else integer_weights(weights, scale).view(np.uint64))
        totals += to_host(sums).view(np.int64).reshape(classes, -1).sum(axis=1)
    collective.sum(totals)
    return totals.tolist()


def _log(value: float) -> float:
    """Correctly rounded, and so the same on every machine, which the C library's is not."""
    return float(Decimal(value).ln(Context(prec=30)))
