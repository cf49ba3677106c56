"""Checks and encodes the targets: labels, weights, offsets, times, queries and validation flags."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.category_table import hashes_of
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.inputs import CONVERSION_ERRORS
from spark_gbdt.features.values.text_values import check_text
from spark_gbdt.utils.arrays import Array, flush_subnormals, is_on_device, namespace, to_host
from spark_gbdt.utils.limits import MAX_MAGNITUDE, MAX_OUTPUTS, check_limit

Target: TypeAlias = pa.ChunkedArray | Array  # a column, or a CuPy array that stays on its device
Classes = list[str] | list[int] | list[bool]

_EXACT_AS_DOUBLES = (pa.bool_(), pa.int8(), pa.int16(), pa.int32())


@dataclass(frozen=True)
class LabelSummary:
    """A summary of some rows' labels, from which the classes are determined."""

    kind: Literal["text", "boolean", "number"]
    names: list[str]  # the distinct labels, if they are text
    largest: int  # the largest label, if they are class indexes
    count: int  # the number of labels per row


def read_weights(name: str, weight: Target) -> Array:
    """Check that the weights are in range and not negative, and return them as float32."""
    values = _read_in_range("Weight", name, weight)
    refuse("Weight", name, values, values < 0, "A weight must not be negative.")
    return flush_subnormals(values)


def read_times(name: str, time: Target) -> np.ndarray:
    """Check the times, and return uint64 keys that sort as they do. An instant has one key, whatever its unit."""
    if is_on_device(time):
        values = to_host(time).astype(np.float64)
    elif columns.is_number(columns.decode(time).type) or columns.time_kind(time.type):
        values = columns.read_numbers(name, time).astype(np.float64)
    else:
        raise DataError(f"Time column {name!r} must hold numbers, dates or timestamps, but has type {time.type}.")
    if np.isnan(values).any():
        raise DataError(f"Time column {name!r} holds a null or NaN. Every row needs a time.")
    bits = (values + 0.0).view(np.int64)  # the sum turns -0.0 into 0.0
    return (bits ^ (bits >> 63 | -(2**63))).view(np.uint64)


def read_offsets(name: str, offset: Target) -> Array:
    """Check that the offsets are in range, and return them as float32."""
    return flush_subnormals(_read_in_range("Offset", name, offset))


def read_exact_offsets(name: str, offset: Target) -> Array:
    """Check that the offsets are in range, and return them as float64."""
    return widen(_read_in_range("Offset", name, offset))


def read_ids(role: str, name: str, column: Target) -> np.ndarray:
    """Check the ids of queries or of groups, and return their uint64 hashes."""
    column = pa.chunked_array([to_host(column)]) if is_on_device(column) else column
    checks = (columns.is_text, pa.types.is_dictionary, columns.is_number, pa.types.is_date)
    if not any(check(column.type) for check in checks):
        raise DataError(f"{role.title()} column {name!r} must hold integers or strings, but has type {column.type}.")
    ids = columns.read_categories(name, column)
    if ids.null_count:
        raise DataError(f"{role.title()} column {name!r} holds a null. Every row needs a {role}.")
    return hashes_of(ids.combine_chunks(), reads_all_bytes=True)


def read_flags(name: str, validation: Target) -> Array:
    """Check that the validation flags are booleans, or 0 and 1, and return them as a boolean mask."""
    if is_on_device(validation) and validation.dtype == bool:
        return validation
    values = _read_in_range("Validation flag", name, validation)
    refuse("Validation flag", name, values, (values != 0) & (values != 1), "It must be true or false, or 1 or 0.")
    return values == 1


def summarize_labels(roles: Roles, label: Target, masks: Sequence[Array | None]) -> list[LabelSummary]:
    """Check every label, and return one summary for the rows of each mask. A mask of None selects all rows."""
    name, task = roles.label, roles.task
    demander = "A fit" if roles.objective == "auto" else f"Objective {roles.objective!r}"
    if not is_on_device(label):
        label = columns.decode(label)
        if columns.is_text(label.type) and task in (None, "classification"):
            if label.null_count:
                raise DataError(f"Label column {name!r} holds a null. {demander} needs a label in every row.")
            distinct = ((label if mask is None else label.filter(to_host(mask))).unique() for mask in masks)
            return [LabelSummary("text", _list_class_names(name, names), 0, 1) for names in distinct]
        if len(masks) == 1 and masks[0] is None and (largest := _find_largest_class(label)) is not None:
            return [LabelSummary("number", [], largest if task == "classification" else 0, 1)]
    flat, count = _flatten_labels(name, label)
    values = _read_in_range("Label", name, flat, demander)
    xp = namespace(values)
    dtype = label.dtype if is_on_device(label) else getattr(label.type, "value_type", label.type)
    if (dtype.kind == "b") if is_on_device(label) else pa.types.is_boolean(dtype):
        return [LabelSummary("boolean", [], 1, count) for _ in masks]
    if task != "classification":
        return [LabelSummary("number", [], 0, count) for _ in masks]
    max_classes = MAX_OUTPUTS if count == 1 else 2
    rule = f"{demander} takes class labels that are whole numbers from 0 to {max_classes - 1}, strings or booleans."
    refuse("Label", name, values, (values < 0) | (values >= max_classes) | (xp.floor(values) < values), rule)
    masked_labels = (
        values if mask is None or count > 1 else values * xp.asarray(to_host(mask) if xp is np else mask)
        for mask in masks
    )
    return [LabelSummary("number", [], int(masked.max()), count) for masked in masked_labels]


def _find_largest_class(label: pa.ChunkedArray) -> int | None:
    """Return the largest label if all could be class indexes, and otherwise None. This is the usual case, made fast."""
    if label.null_count or not (pa.types.is_integer(label.type) or label.type in (pa.float32(), pa.float64())):
        return None
    largest = None
    for chunk in filter(len, label.chunks):
        values = chunk.to_numpy()  # NumPy's extremes use vector instructions, and Arrow's of floats do not
        high = values.max()
        if not 0 <= values.min() <= high < MAX_OUTPUTS or (
            values.dtype.kind == "f" and (np.floor(values) < values).any()
        ):
            return None
        largest = max(int(high), largest or 0)
    return largest


def check_class_count(name: str, count: int, verb: str = "holds at least") -> None:
    """Raise DataError if the label has more classes than a model can have outputs."""
    remedy = "Merge the rare ones, or if they are numbers, fit a regression."
    check_limit(f"Label column {name!r} {verb} {{}} classes", count, MAX_OUTPUTS, remedy)


def _list_class_names(name: str, distinct: pa.Array) -> list[str]:
    check_class_count(name, len(distinct))  # fail before all rows are read and the names go to all workers
    return list(check_text(name, distinct).to_pylist())


def encode_labels(name: str, label: Target, classes: Classes | None) -> Array:
    """Return float32 labels of shape (rows,) or (rows, labels). A class becomes its index in `classes`."""
    if classes and isinstance(classes[0], str):
        indexes = pc.index_in(columns.decode(label), value_set=pa.array(classes, pa.large_string()))
        return flush_subnormals(indexes.to_numpy())
    if not is_on_device(label) and label.type in _EXACT_AS_DOUBLES:  # these round once either way, and are never tiny
        values = label.to_numpy().astype(np.float32)
    else:
        values = flush_subnormals(read_exact_labels(name, label))
    return 1 - values if is_reversed(classes) else values


def read_exact_labels(name: str, label: Target) -> Array:
    """Return numeric labels, of shape (rows,) or (rows, labels), in a type that does not round them to float32."""
    flat, count = _flatten_labels(name, label)
    values = flat if is_on_device(flat) else columns.read_numbers(name, flat)
    return values.reshape(-1, count) if count > 1 else values


def widen(values: Array) -> Array:
    """Return a float64 copy. Subnormal float32 become 0 first, as they would on a GPU."""
    return (flush_subnormals(values) if values.dtype == np.float32 else values).astype(np.float64)


def has_float_type(label: Target) -> bool:
    """Return whether the labels are floating-point numbers, and not integers, decimals or booleans."""
    if is_on_device(label):
        return bool(label.dtype.kind == "f")
    dtype = getattr(label.type, "value_type", label.type)
    return pa.types.is_floating(dtype) or not columns.is_number(dtype)  # a Vector holds doubles


def is_reversed(classes: Classes | None) -> bool:
    """Return whether 0 or False is the positive class, so that a label is not its class's index."""
    return classes is not None and classes[0] == 1


def as_target(name: str, values: Any, rows: int) -> Target:
    """Check the shape of a target that was given as an array, not by column name, and convert it to a `Target`."""
    is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
    shape = (len(values),) if is_arrow else tuple(getattr(values, "shape", None) or np.shape(values))
    if shape[:1] != (rows,) or len(shape) > 1 + (name == "label") or 0 in shape[1:]:
        raise DataError(f"{name} must have one value for each of the {rows} rows, but has shape {shape}.")
    if is_on_device(values) or isinstance(values, pa.ChunkedArray):
        return values
    if type(values).__module__.startswith("cudf."):  # it allows no implicit copy to the host
        values = values.to_arrow() if len(shape) == 1 else values.to_numpy()
    try:
        if len(shape) > 1:
            values = pa.FixedSizeListArray.from_arrays(pa.array(np.asarray(values).ravel()), shape[1])
        return pa.chunked_array([values if isinstance(values, pa.Array) else pa.array(values)])
    except CONVERSION_ERRORS as error:
        raise DataError(f"{name} cannot be read: {error}") from None


def refuse(role: str, name: str, values: Array, wrong: Array, rule: str) -> None:
    """Raise DataError if the mask `wrong` marks any value. The message quotes the first such value, and `rule`."""
    if wrong.size and wrong.view(np.uint8).max():  # on a GPU, `any` would run in one block
        value = float(values[wrong][0])
        raise DataError(f"{role} column {name!r} holds {'NaN' if np.isnan(value) else f'{value:.9g}'}. {rule}")


def _flatten_labels(name: str, label: Target) -> tuple[Target, int]:
    """Return all labels in one dimension, row by row, and the number of labels in a row."""
    if not (is_on_device(label) or columns.has_slots(label.type)):
        return label, 1
    count = math.prod(label.shape[1:]) if is_on_device(label) else columns.count_slots(name, label)
    if not count:
        raise DataError(f"Label column {name!r} must hold from 1 to {MAX_OUTPUTS} values in every row.")
    check_limit(f"Label column {name!r} holds {{}} values in a row", count, MAX_OUTPUTS, "Fit them in several models.")
    return label.ravel() if is_on_device(label) else columns.flatten_slots(name, label, count), count


def _read_in_range(role: str, name: str, target: Target, demander: str = "This library") -> Array:
    """Return a target as floats within +-`MAX_MAGNITUDE`. `demander` is the subject of the error's sentence."""
    if is_on_device(target):
        values = target if target.dtype == np.float32 else target.astype(np.float64)
    else:
        target = columns.decode(target)
        if not (columns.is_number(target.type) or columns.is_text(target.type)):
            raise DataError(f"{role} column {name!r} must hold numbers, but has type {target.type}.")
        if target.null_count:
            raise DataError(f"{role} column {name!r} holds a null. Every row needs its {role.lower()}.")
        values = columns.read_numbers(name, target)
        if not len(values) or -MAX_MAGNITUDE <= values.min() <= values.max() <= MAX_MAGNITUDE:  # NaN fails this
            return values
    rule = f"{demander} takes only {role.lower()}s within +-{MAX_MAGNITUDE:g}."
    refuse(role, name, values, ~(namespace(values).abs(values) <= MAX_MAGNITUDE), rule)
    return values
