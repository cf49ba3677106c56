"""Launches ufuncs, copies and selections. A result is a new array of the class `kind`, in C order."""

from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from spark_gbdt.backends.cuda.array_codes import TYPES, UFUNCS
from spark_gbdt.backends.cuda.arrays.jobs import SCALARS, Unsupported, broadcast_shape, describe, describe_as, launch
from spark_gbdt.utils.arrays import Array


def apply_ufunc(kind: type, ufunc: np.ufunc, inputs: tuple[Any, ...], out: Array | None) -> Array:
    """Apply a ufunc to arrays and scalars, with NumPy's rules for types and shapes."""
    dtype, result_dtype = _resolve_types(ufunc, *map(_find_type, inputs))
    if out is None:
        operands = [describe_as(value, dtype) for value in inputs]
        out = kind(broadcast_shape(operands), result_dtype)
    elif not (isinstance(out, cupy.ndarray) and np.can_cast(result_dtype, out.dtype, "same_kind")):
        raise Unsupported
    elif out.dtype != result_dtype:
        return copy_into(out, apply_ufunc(kind, ufunc, inputs, None))
    else:
        inputs = tuple(_apart_from(out, value) for value in inputs)
        operands = [describe_as(value, dtype) for value in inputs]
    launch("compute_elements", ufunc.__name__, dtype, out.shape, [describe(out), *operands])
    return out


def clip(kind: type, array: Array, low: Any, high: Any) -> Array:
    """Clip an array to scalar bounds, of which either may be None."""
    bounds = [bound for bound in (low, high) if bound is not None]
    if array.dtype.kind == "b" or not all(isinstance(bound, SCALARS) for bound in bounds):
        raise Unsupported
    dtype = np.result_type(array.dtype, *bounds)
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    limits = (lowest if low is None else low, highest if high is None else high)
    out = kind(array.shape, dtype)
    launch("compute_elements", "clip", dtype, out.shape, [describe_as(value, dtype) for value in (out, array, *limits)])
    return out


def mix(bits: Array) -> Array:
    """Do as `hashing.mixed`, in one pass over a uint64 array."""
    out = type(bits)(bits.shape, np.uint64)
    launch("compute_elements", "mix", out.dtype, out.shape, [describe(out), describe(bits)])
    return out


def select(kind: type, condition: Array, chosen: Any, other: Any) -> Array:
    """Return `chosen` where `condition` is true, and elsewhere `other`."""
    if not all(isinstance(value, (cupy.ndarray, *SCALARS)) for value in (condition, chosen, other)):
        raise Unsupported
    dtype = np.result_type(*(getattr(value, "dtype", value) for value in (chosen, other)))
    dtypes = (dtype, dtype, np.dtype(bool))
    inputs = list(map(convert, (chosen, other, condition), dtypes))
    operands = list(map(describe_as, inputs, dtypes))
    out = kind(broadcast_shape(operands), dtype)
    launch("select_elements", "where", dtype, out.shape, [describe(out), *operands])
    return out


def write_indices(out: Array) -> Array:
    """Set each element of a flat array to its index, and return the array."""
    launch("copy_elements", "arange", out.dtype, out.shape, [describe(out)])
    return out


def copy_into(out: Array, value: Any) -> Array:
    """Broadcast an array or a scalar into `out`, convert it to that type, and return `out`."""
    value = _apart_from(out, value)
    target, source = describe(out), describe_as(value, out.dtype)
    if source != target:  # they are equal in the assignment that ends `array[index] += value`
        launch("copy_elements", "copy", out.dtype, out.shape, [target, source])
    return out


def convert(value: Any, dtype: np.dtype) -> Any:
    """Return an array as one of this type, and anything else unchanged."""
    is_other = isinstance(value, cupy.ndarray) and value.dtype != dtype
    return copy_into(cupy.ndarray(value.shape, dtype), value) if is_other else value


def overlap(array: Array, value: Any) -> bool:
    """Return whether `value` is an array that may share memory with `array`."""
    return isinstance(value, cupy.ndarray) and cupy.may_share_memory(array, value)


def _apart_from(out: Array, value: Any) -> Any:
    """Return `value`, or a copy of it if writing an element of `out` could change another element of it."""
    if value is not out and overlap(out, value) and describe(value) != describe(out):
        return copy_into(cupy.ndarray(value.shape, value.dtype), value)
    return value


def _find_type(value: Any) -> Any:
    """Return a value's dtype, or the class of a Python number, which adapts to the other operand."""
    if isinstance(value, cupy.ndarray | np.generic):
        return value.dtype
    if type(value) not in (bool, int, float):
        raise Unsupported
    return np.dtype(bool) if type(value) is bool else type(value)


@lru_cache(maxsize=None, typed=True)  # a dtype equals the Python class that it is named after
def _resolve_types(ufunc: np.ufunc, *types: Any) -> tuple[np.dtype, np.dtype]:
    """Return the type in which a ufunc computes, and that of its result."""
    if ufunc.__name__ not in UFUNCS:
        raise Unsupported
    dtype, *others, result = ufunc.resolve_dtypes((*types, None))
    if dtype not in TYPES or dtype.kind not in UFUNCS[ufunc.__name__] or any(other != dtype for other in others):
        raise Unsupported
    return dtype, result
