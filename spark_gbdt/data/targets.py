"""Labels, weights and times: their checks, the classes, and their encoding."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.arrays import Array, is_on_device, namespace, normal_float32, to_host
from spark_gbdt.data import columns
from spark_gbdt.data.sources import CONVERSION_ERRORS
from spark_gbdt.errors import DataError

MAX_CLASSES = 10_000
MAX_MAGNITUDE = 1e18  # of a label or a weight, so that their product is a finite float32

Target: TypeAlias = pa.ChunkedArray | Array  # a column, or a CuPy array that stays on its device
Classes = list[str] | list[int] | list[bool]


@dataclass(frozen=True)
class LabelFacts:
    """What some rows' labels show of the classes."""

    kind: Literal["text", "boolean", "number"]
    names: list[str]  # the distinct labels, if they are text
    largest: int  # the largest label, if they are class indexes


def checked_weights(name: str, weight: Target) -> Array:
    values = _checked_numbers("Weight", name, weight)
    _refuse("Weight", name, values, values < 0, "A weight must not be negative.")
    return normal_float32(values)


def checked_times(name: str, time: Target) -> np.ndarray:
    """As uint64 that order as the times do. An instant has one number, whatever its unit."""
    if is_on_device(time):
        values = to_host(time).astype(np.float64)
    elif columns.is_number(columns.plain(time).type) or columns.time_kind(time.type):
        values = columns.numbers(name, time).astype(np.float64)
    else:
        raise DataError(f"Time column {name!r} must hold numbers, dates or timestamps, but has type {time.type}.")
    if np.isnan(values).any():
        raise DataError(f"Time column {name!r} holds a null or NaN. Every row needs a time.")
    bits = (values + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
    return (bits ^ (bits >> 63 | -(2**63))).view(np.uint64)


def survey_labels(name: str, label: Target, kept: Array | None, task: str | None) -> LabelFacts:
    """Check every label, and describe those of the `kept` rows."""
    if not is_on_device(label):
        label = columns.plain(label)
        if columns.is_text(label.type) and task != "regression":
            if label.null_count:
                raise DataError(f"Label column {name!r} holds a null. Every row needs a label.")
            distinct = (label if kept is None else label.filter(to_host(kept))).unique()
            return LabelFacts("text", columns.check_text(name, distinct).to_pylist(), 0)
    values = _checked_numbers("Label", name, label)
    if (label.dtype.kind == "b") if is_on_device(label) else pa.types.is_boolean(label.type):
        return LabelFacts("boolean", [], 1)
    if task != "classification":
        return LabelFacts("number", [], 0)
    xp = namespace(values)
    rule = f"Class labels are whole numbers from 0 to {MAX_CLASSES - 1}, strings or booleans."
    _refuse("Label", name, values, (values < 0) | (values >= MAX_CLASSES) | (xp.floor(values) < values), rule)
    values = values if kept is None else values[xp.asarray(kept)]
    return LabelFacts("number", [], int(values.max()) if len(values) else 0)


def classes_of(name: str, facts: list[LabelFacts], task: str | None, min_classes: int) -> Classes | None:
    """The classes in index order, or None for regression."""
    kind = facts[0].kind
    if task == "regression" or (task is None and kind == "number"):
        return None
    if kind == "boolean":
        return [False, True]
    if kind == "number":
        return list(range(max(2, min_classes, *(part.largest + 1 for part in facts))))
    names = sorted({label for part in facts for label in part.names})  # code point order is UTF-8 byte order
    if len(names) == 1:
        raise DataError(f"Label column {name!r} holds only {names[0]!r}. Classification needs two classes.")
    if len(names) > MAX_CLASSES:
        raise DataError(f"Label column {name!r} holds {len(names)} classes, and the limit is {MAX_CLASSES}.")
    return names


def encode_labels(name: str, label: Target, classes: Classes | None) -> Array:
    if is_on_device(label):
        return normal_float32(label)
    if classes and isinstance(classes[0], str):
        return normal_float32(
            pc.index_in(columns.plain(label), value_set=pa.array(classes, pa.large_string())).to_numpy()
        )
    return normal_float32(columns.numbers(name, label))


def as_target(name: str, values: Any, rows: int) -> Target:
    """A label, weight or time that was given as an array, not as a column's name."""
    shape = getattr(values, "shape", None) or np.shape(values)
    if tuple(shape) != (rows,):
        raise DataError(f"{name} must have one value for each of the {rows} rows, but has shape {tuple(shape)}.")
    if is_on_device(values) or isinstance(values, pa.ChunkedArray):
        return values
    if type(values).__module__.startswith("cudf."):  # it allows no implicit copy to the host
        values = values.to_arrow()
    try:
        return pa.chunked_array([values if isinstance(values, pa.Array) else pa.array(values)])
    except CONVERSION_ERRORS as error:
        raise DataError(f"{name} cannot be read: {error}") from None


def _checked_numbers(role: str, name: str, target: Target) -> Array:
    if is_on_device(target):
        values = target if target.dtype == np.float32 else target.astype(np.float64)
    else:
        target = columns.plain(target)
        if not columns.is_number(target.type):
            raise DataError(f"{role} column {name!r} must hold numbers, but has type {target.type}.")
        if target.null_count:
            raise DataError(f"{role} column {name!r} holds a null. Every row needs a {role.lower()}.")
        values = columns.numbers(name, target)
    rule = f"A {role.lower()} must be a number within +-{MAX_MAGNITUDE:g}."
    _refuse(role, name, values, ~(namespace(values).abs(values) <= MAX_MAGNITUDE), rule)
    return values


def _refuse(role: str, name: str, values: Array, wrong: Array, rule: str) -> None:
    if wrong.size and wrong.view(np.uint8).max():  # on a GPU, `any` would run in one block
        value = float(values[int(wrong.argmax())])
        raise DataError(f"{role} column {name!r} holds {'NaN' if np.isnan(value) else f'{value:.9g}'}. {rule}")
