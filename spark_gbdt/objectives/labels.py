"""Validates labels and offsets for an objective, and applies class weights and offsets to the rows."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from spark_gbdt.backends.records import MIN_EXPONENT
from spark_gbdt.collective.base import Collective, agree_on_scale, raise_on_all_ranks, to_integer_weights
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.errors import DataError, suggestion
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.targets import Classes, refuse
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.params.objectives import OBJECTIVES, LabelRange
from spark_gbdt.params.specs import label_text
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import Array, flush_subnormals, namespace, to_host

_HIGHEST_GRADE = 31
_ROWS_AT_ONCE = 1 << 22
_SUMS_PER_CLASS = 64
_LARGEST_LOG_EXPOSURE = 40  # keeps a label's rate, and a weight times the exposure, within float32

# For each range of labels but "any": a test for labels outside it, and the range in words.
_RANGES: dict[LabelRange, tuple[Callable[[Array], Array], str]] = {
    "not_negative": (lambda labels: labels < 0, "of at least 0"),
    "positive": (lambda labels: labels <= 0, "above 0"),
    "grades": (lambda labels: (labels < 0) | (labels > _HIGHEST_GRADE), f"from 0 to {_HIGHEST_GRADE}"),
}


def check_domain(
    dataset: Dataset, roles: Roles, objective: Objective, power: float, metrics: list[str], collective: Collective
) -> None:
    """Raise on all workers if a label or an offset is outside the range that the objective or a metric accepts.

    `power` is the Tweedie variance power. A metric takes the labels of the objective that it belongs to.
    """
    ranges = {name: spec.label_range for name, spec in OBJECTIVES.items()}
    ranges |= {"ndcg": "grades", "tweedie": "positive" if power == 2 else "not_negative"}
    all_rows = dataset.training + dataset.validation
    requirements = [(f"Objective {objective.name!r}", ranges[objective.name], all_rows)]
    evaluated = dataset.validation if dataset.validation_rows else dataset.training
    for name in metrics:
        label_range = ranges.get(name.removesuffix("_deviance").partition("@")[0], "any")
        requirements.append((f"Metric {name!r}", label_range, evaluated))

    def check() -> None:
        for subject, label_range, batches in requirements:
            for batch in batches if label_range in _RANGES else ():
                is_outside, words = _RANGES[label_range]
                refuse("Label", roles.label, batch.labels, is_outside(batch.labels), f"{subject} takes labels {words}.")
        for batch in all_rows if objective.link == "log" else ():
            if roles.offset is not None and batch.offsets is not None:
                rule = f"Objective {objective.name!r} takes the logarithm of an exposure, within +-{-MIN_EXPONENT:g}."
                refuse("Offset", roles.offset, batch.offsets, abs(batch.offsets) > -MIN_EXPONENT, rule)

    raise_on_all_ranks(collective, check)


def class_totals(classes: int, parts: Iterable[Any], total_rows: int, collective: Collective) -> list[int]:
    """Return integers in proportion to each class's weight over all workers. Each part has `labels` and `weights`."""
    parts = list(parts)
    scale = agree_on_scale([part.weights for part in parts if part.weights is not None], total_rows, collective)
    totals = np.zeros(classes, np.int64)
    for part in parts:
        for rows in (slice(first, first + _ROWS_AT_ONCE) for first in range(0, part.rows, _ROWS_AT_ONCE)):
            # Several sums for each class spread a GPU's atomics. CuPy would take seconds to compile `bincount`.
            labels, xp = part.labels[rows], namespace(part.labels)
            sums = xp.zeros(classes * _SUMS_PER_CLASS, np.uint64)
            spread = xp.arange(len(labels), dtype=np.int32) % _SUMS_PER_CLASS
            amounts = np.int64(1) if part.weights is None else to_integer_weights(part.weights[rows], scale)
            xp.add.at(sums, labels.astype(np.int32) * _SUMS_PER_CLASS + spread, amounts.view(np.uint64))
            totals += to_host(sums).view(np.int64).reshape(classes, -1).sum(axis=1)
    collective.sum(totals)
    return totals.tolist()


def with_class_weights(dataset: Dataset, class_weights: Any, collective: Collective) -> Dataset:
    """Multiply each training row's weight by its class's weight, if any. Validation rows keep their weights."""
    if class_weights is None:
        return dataset
    classes = dataset.classes or []
    if dataset.label_count > 1:
        raise DataError(f"Class weights need one label for each row, but the rows have {dataset.label_count}.")
    if class_weights == "balanced":
        totals = class_totals(len(classes), dataset.training, sum(dataset.rows), collective)
        present = len(totals) - totals.count(0)
        factors = [min(sum(totals) / (present * max(total, 1)), 1e18) for total in totals]
    else:
        factors = _order_class_weights(class_weights, classes)

    def weigh(batch: EncodedRows) -> EncodedRows:
        weights = namespace(batch.labels).asarray(factors, np.float64)[batch.labels.astype(np.int32)]
        weights = weights if batch.weights is None else weights * batch.weights
        return replace(batch, weights=flush_subnormals(weights.clip(float(np.finfo(np.float32).tiny), None)))

    return dataset.map_training(weigh)


def without_offset(objective: Objective, batch: EncodedRows) -> EncodedRows:
    """Remove the offset from a batch's labels, so that target statistics capture only what it does not explain.

    Labels become residuals, or under a log link rates that are weighted by exposure. Logistic and ranking labels stay
    as they are.
    """
    is_centered = batch.offsets is None and objective.link == "log"  # its labels are rates already
    given = batch.exact_offsets if is_centered else batch.offsets
    if given is None or objective.task != "regression":
        return batch
    offsets = given.astype(np.float64).reshape(-1, *[1] * (batch.labels.ndim - 1))
    if objective.link != "log":
        return replace(batch, labels=flush_subnormals(batch.labels - offsets))
    exposures = exact_math.exp(offsets.clip(-_LARGEST_LOG_EXPOSURE, _LARGEST_LOG_EXPOSURE))
    weights = exposures.ravel() if batch.weights is None else exposures.ravel() * batch.weights
    rates = batch.labels if is_centered else flush_subnormals(batch.labels / exposures)
    return replace(batch, labels=rates, weights=flush_subnormals(weights))


def _order_class_weights(class_weights: list[float] | dict[str, float], classes: Classes) -> list[float]:
    """Return the user's weights in the order of `classes`.

    A list follows the sorted classes, and a dict defaults to 1.
    """
    names = [label_text(label) for label in classes]
    if isinstance(class_weights, list):
        if len(class_weights) != len(classes):
            raise DataError(f"There are {len(class_weights)} class weights, but the label has {len(classes)} classes.")
        class_weights = dict(zip(map(label_text, sorted(classes)), class_weights, strict=True))
    for name in class_weights:
        if name not in names:
            hint = suggestion(name, names) or f" The classes begin with {classes[:5]}."
            raise DataError(f"There is a class weight for {name!r}, which is no class of the label.{hint}")
    return [class_weights.get(name, 1.0) for name in names]
