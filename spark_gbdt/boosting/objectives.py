"""The losses: their outputs, their defaults, and the margins that a fit starts from."""

from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Literal

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import namespace, to_host
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.fixed_point import integer_weights, shared_scale, to_integers
from spark_gbdt.data.targets import Classes
from spark_gbdt.errors import DataError
from spark_gbdt.state import BinnedRows

_LEAST_SHARE = 1e-12  # stands for the share of a class that has no rows


@dataclass(frozen=True)
class Objective:
    name: str
    task: Literal["classification", "regression"]
    loss: int  # the number by which the kernels know it
    min_child_weight: float
    max_delta_step: float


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
    objective: Objective, classes: Classes | None, blocks: list[BinnedRows], total_rows: int, collective: Collective
) -> np.ndarray:
    """The best constant for each output, as float32."""
    if classes is None:
        return np.array([_mean_label(blocks, total_rows, collective)], np.float32)
    weights = _class_weights(len(classes), blocks, total_rows, collective)
    logs = [_log(max(weight / sum(weights), _LEAST_SHARE)) for weight in weights]
    return np.array([logs[1] - logs[0]] if objective.name == "logistic" else logs, np.float32)


def _mean_label(blocks: list[BinnedRows], total_rows: int, collective: Collective) -> float:
    def total(parts: list) -> float:
        scale = shared_scale(parts, total_rows, collective)
        summed = np.array([sum(int(to_integers(part, scale).sum()) for part in parts)], np.int64)
        collective.sum(summed)
        return int(summed[0]) / scale

    weights = [
        namespace(block.labels).ones_like(block.labels) if block.weights is None else block.weights for block in blocks
    ]
    products = [block.labels.astype(np.float64) * weight for block, weight in zip(blocks, weights, strict=True)]
    return total(products) / total(weights)


def _class_weights(classes: int, blocks: list[BinnedRows], total_rows: int, collective: Collective) -> list[int]:
    scale = shared_scale([block.weights for block in blocks if block.weights is not None], total_rows, collective)
    totals = np.zeros(classes, np.int64)
    for block in blocks:
        xp, indexes = namespace(block.labels), block.labels.astype(np.int32)
        if block.weights is None:
            totals += to_host(xp.bincount(indexes, minlength=classes))
        else:
            sums = xp.zeros(classes, np.uint64)
            xp.add.at(sums, indexes, integer_weights(block.weights, scale).view(np.uint64))
            totals += to_host(sums).view(np.int64)
    collective.sum(totals)
    return totals.tolist()


def _log(value: float) -> float:
    """Correctly rounded, and so the same on every machine, which the C library's is not."""
    return float(Decimal(value).ln(Context(prec=30)))
