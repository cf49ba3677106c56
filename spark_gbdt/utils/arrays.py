"""Helpers that convert, sort and group both NumPy and CuPy arrays, without importing CuPy."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or CuPy array
_CACHE_LINE_BYTES = 64


def is_on_device(array: Any) -> bool:
    """Return whether this is a CuPy array."""
    # Another thread may be in the middle of importing CuPy.
    return isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def namespace(array: Array) -> Any:
    """Return the module that works on this array: `numpy`, `cupy`, or for an array of a fit its back end's `xp`."""
    return getattr(array, "xp", sys.modules["cupy"]) if is_on_device(array) else np


def to_host(array: Array) -> np.ndarray:
    """Copy a CuPy array to the host, and return anything else unchanged."""
    return array.get() if is_on_device(array) else array


def copy_into(target: Array, source: Array) -> None:
    """Copy `source` into `target`. Each may be on the host or on a GPU."""
    if is_on_device(target) and not is_on_device(source):
        target.set(source)
    else:
        target[...] = source if is_on_device(target) else to_host(source)


def read_records(records: Array, dtype: np.dtype) -> np.ndarray:
    """Return records on the host, as a flat array of the structured `dtype`. A GPU holds them as rows of bytes."""
    return to_host(records).view(dtype).ravel()


def write_records(records: Array, source: np.ndarray) -> None:
    """Copy a structured host array into `records`, which may be rows of bytes on a GPU."""
    copy_into(records, source.view(records.dtype).reshape(records.shape))


def to_float32(array: Array, copy: bool = False) -> Array:
    """Convert to float32.

    Integers go by way of float64, so that they round as in every other input. Overflow gives infinity, which is a valid
    feature value.
    """
    if array.dtype.kind != "f" or array.dtype.itemsize > 8:
        array = array.astype(np.float64)
    with np.errstate(over="ignore"):
        return array.astype(np.float32, order="K", copy=copy)


def flush_subnormals(values: Array) -> Array:
    """Convert to float32 and flush subnormals to 0, as CuPy's kernels would."""
    xp = namespace(values)
    return xp.where(xp.abs(values) < np.finfo(np.float32).tiny, np.float32(0), values.astype(np.float32))


def ordered_bits(values: Array) -> Array:
    """Return uint32 keys that sort in the same order as these contiguous float32 values."""
    bits = values.view(np.int32)
    return (bits ^ ((bits >> np.int32(31)) | np.int32(-(2**31)))).view(np.uint32)


def aligned_bytes(shape: tuple[int, ...], xp: Any) -> Array:
    """Allocate uint8 that start at a cache line, so that no row of 16 or 32 bytes lies across two."""
    if xp is not np:
        return xp.empty(shape, np.uint8)  # a GPU's allocations always do
    size = math.prod(shape)
    padded = np.empty(size + _CACHE_LINE_BYTES, np.uint8)
    return padded[-padded.ctypes.data % _CACHE_LINE_BYTES :][:size].reshape(shape)


def stable_order(keys: Array) -> Array:
    """Return the indices that sort `keys` stably."""
    if keys.dtype == np.int32 and not is_on_device(keys) and len(keys) < 2**32:
        return np.sort((keys.astype(np.int64) << 32) | np.arange(len(keys))) & (2**32 - 1)  # several times as fast
    return keys.argsort() if is_on_device(keys) else keys.argsort(kind="stable")  # CuPy's is always stable


def unsort(values: Array, order: Array) -> Array:
    """Undo a permutation: return the array `restored` for which `restored[order]` equals `values`."""
    restored = namespace(values).empty_like(values)
    restored[order] = values
    return restored


def mark_runs(values: Array) -> Array:
    """Return a mask of the first element of each run of equal values."""
    differs = namespace(values).ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def number_runs(is_first: Array) -> tuple[Array, Array]:
    """Return the index at which each run begins, and the run number of each element, given the mask of `mark_runs`."""
    xp = namespace(is_first)
    return xp.flatnonzero(is_first), xp.cumsum(is_first) - 1


def find_run_starts(is_first: Array) -> Array:
    """Return, for each element, the index at which its run begins."""
    firsts, runs = number_runs(is_first)
    return firsts[runs]


def add_in_order(values: np.ndarray) -> float:
    """Add the values from first to last, since `sum` adds in an order that depends on the machine."""
    return float(values.cumsum()[-1]) if len(values) else 0.0


def running_sums(values: Array) -> Array:
    """Return the exclusive prefix sums of integers as int64, followed by their total."""
    xp = namespace(values)
    return xp.concatenate([xp.zeros(1, np.int64), values.cumsum(dtype=np.int64)])
