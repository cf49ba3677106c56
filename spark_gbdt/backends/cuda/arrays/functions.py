"""The `xp` of a fit on a GPU: NumPy's functions for `DeviceArray`s. Those that are not defined here are CuPy's."""

import sys
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from spark_gbdt.backends.cuda.array_codes import UFUNCS
from spark_gbdt.backends.cuda.arrays import elementwise, indexing, reductions
from spark_gbdt.backends.cuda.arrays.device_array import DeviceArray, adopt, or_cupy, refuse
from spark_gbdt.utils.arrays import Array, mark_runs, unsort

DeviceArray.xp = sys.modules[__name__]
globals().update({name: getattr(np, name) for name in [*UFUNCS, "abs"]})  # they call `DeviceArray.__array_ufunc__`


def __getattr__(name: str) -> Any:
    return getattr(cupy, name)


def empty(shape: Any, dtype: Any = float, order: str = "C") -> Array:
    return DeviceArray(shape, dtype, order=order)


def empty_like(array: Array, dtype: Any = None) -> Array:
    return adopt(cupy.empty_like(array, dtype))


def zeros(shape: Any, dtype: Any = float) -> Array:
    return full(shape, 0, dtype)


def ones(shape: Any, dtype: Any = float) -> Array:
    return full(shape, 1, dtype)


def ones_like(array: Array) -> Array:
    return ones(array.shape, array.dtype)


def full(shape: Any, value: Any, dtype: Any) -> Array:
    array = empty(shape, dtype)
    array.fill(value)
    return array


def arange(stop: int, dtype: Any = np.int64) -> Array:
    return elementwise.write_indices(empty(stop, dtype))


def asarray(values: Any, dtype: Any = None) -> Array:
    array = adopt(values if isinstance(values, cupy.ndarray) else cupy.asarray(values, dtype))
    return array if dtype is None else array.astype(dtype, copy=False)


def ascontiguousarray(array: Array) -> Array:
    return adopt(array).astype(array.dtype, "C", copy=False)


def asfortranarray(array: Array) -> Array:
    return adopt(array).astype(array.dtype, "F", copy=False)


def copyto(target: Array, source: Array) -> None:
    adopt(target)[...] = source


def concatenate(arrays: Sequence[Array], axis: int = 0, out: Array | None = None) -> Array:
    first = arrays[0].shape
    before, after = first[:axis], first[axis:][1:]
    if any(array.shape[:axis] != before or array.shape[axis:][1:] != after for array in arrays):
        raise ValueError(f"Arrays of the shapes {[array.shape for array in arrays]} cannot be joined.")
    if out is None:
        dtype = np.result_type(*{array.dtype for array in arrays})
        out = empty((*before, sum(array.shape[axis] for array in arrays), *after), dtype)
    out, start = adopt(out), 0
    step = out.strides[0] if not before and out.flags.c_contiguous else None
    for array in arrays:
        end = start + array.shape[axis]
        if step is not None and array.dtype == out.dtype and array.flags.c_contiguous:  # which costs the host less
            (out.data + start * step).copy_from_device_async(array.data, array.nbytes)
        else:
            out[(*[slice(None)] * len(before), slice(start, end))] = array
        start = end
    return out


def stack(arrays: Sequence[Array]) -> Array:
    return concatenate([array[np.newaxis] for array in arrays])


@or_cupy
def where(condition: Array, chosen: Any, other: Any) -> Array:
    return elementwise.select(DeviceArray, condition, chosen, other)


@or_cupy
def flatnonzero(array: Array) -> Array:
    return reductions.flatnonzero(adopt(array).reshape(-1))


def count_nonzero(array: Array, axis: int | None = None) -> Array:
    return adopt(array).astype(bool, copy=False).sum(axis)


def cumsum(array: Array, axis: int | None = None, dtype: Any = None, out: Array | None = None) -> Array:
    return adopt(array).cumsum(axis, dtype, out)


def searchsorted(array: Array, values: Array, side: str = "left") -> Array:
    return adopt(array).searchsorted(values, side)


@or_cupy
def take_along_axis(array: Array, indices: Array, axis: int) -> Array:
    return indexing.take_along_axis(adopt(array), indices, axis)


def sort(array: Array, axis: int = -1) -> Array:
    ordered = adopt(array).copy()
    ordered.sort(axis)
    return ordered


def lexsort(keys: Array) -> Array:
    return adopt(cupy.lexsort(ascontiguousarray(keys)))


@or_cupy
def unique(array: Array, *, return_inverse: bool = False, return_counts: bool = False, **keywords: Any) -> Any:
    refuse(array.ndim != 1, **keywords)
    order = adopt(array).argsort() if return_inverse else None
    ordered = sort(array) if order is None else adopt(array)[order]
    is_first = mark_runs(ordered)
    is_first[1:] &= ordered[:-1] == ordered[:-1]  # NaNs come last, and count as one value
    firsts = flatnonzero(is_first)
    results = [ordered[firsts]]
    if return_inverse:
        results.append(unsort(is_first.cumsum() - 1, order))
    if return_counts:
        results.append(concatenate([firsts, full(1, len(array), np.int64)])[1:] - firsts)
    return tuple(results) if len(results) > 1 else results[0]
