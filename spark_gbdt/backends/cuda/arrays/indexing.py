"""Launches the reading and writing of an array's elements by an array of indices, and the search of a sorted one."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from spark_gbdt.backends.cuda.arrays.elementwise import convert, overlap
from spark_gbdt.backends.cuda.arrays.jobs import Operand, Shape, Unsupported, describe, describe_as, launch
from spark_gbdt.backends.cuda.arrays.reductions import flatnonzero
from spark_gbdt.utils.arrays import Array

INDEX_ARRAYS = (cupy.ndarray, np.ndarray, list)


class Selection(NamedTuple):
    """The elements of `array` at `indices` along one axis."""

    array: Array
    indices: Array
    axis: int

    @classmethod
    def of(cls, array: Array, key: Any) -> "Selection":
        """Read a subscript that has one array of integers or booleans, and otherwise slices."""
        if not isinstance(key, tuple):
            axis, indices = 0, key
        else:
            others = [position for position, part in enumerate(key) if not isinstance(part, slice)]
            if len(others) > 1:
                raise Unsupported
            axis, indices = others[0], key[others[0]]
            array = array[(*key[:axis], slice(None), *key[axis + 1 :])]
        indices = (indices if isinstance(indices, cupy.ndarray) else cupy.asarray(indices)).view(type(array))
        if indices.dtype.kind != "b":
            return cls(array, indices, axis)
        if indices.ndim != 1 or indices.shape != array.shape[axis : axis + 1]:
            raise Unsupported
        return cls(array, flatnonzero(indices), axis)

    def read(self) -> Array:
        """Return a copy of the elements."""
        shape, source, indices = self._lay_out()
        return _gather(self.array, self.axis, shape, source, indices)

    def write(self, values: Any, operation: str = "copy") -> None:
        """Set the elements to `values`. With the operation "add", add those atomically to 64-bit integers."""
        dtype = self.array.dtype
        if operation == "add" and dtype not in (np.int64, np.uint64):
            raise Unsupported
        shape, target, indices = self._lay_out()
        if any(overlap(self.array, part) for part in (values, self.indices)):
            raise Unsupported
        if 0 in shape:
            return
        values = convert(values, dtype)
        operands = [target, describe_as(values, dtype), indices]
        launch("scatter_elements", operation, dtype, shape, operands, _measure_axis(self.array, self.axis))

    def _lay_out(self) -> tuple[Shape, Operand, Operand]:
        """Return the shape of the selected elements, and the array and the indices as they are broadcast to it."""
        array, indices, axis = describe(self.array), describe(self.indices), self.axis
        if self.indices.dtype.kind not in "iu" or not 0 <= axis < self.array.ndim:
            raise Unsupported
        before, after, added = array.shape[:axis], array.shape[axis + 1 :], (1,) * self.indices.ndim
        strides = (*array.strides[:axis], *added, *array.strides[axis + 1 :])
        trailing = (1,) * len(after)
        return (
            before + indices.shape + after,
            Operand(*array[:2], before + added + after, strides),
            Operand(*indices[:2], indices.shape + trailing, indices.strides + trailing),
        )


def take_along_axis(array: Array, indices: Array, axis: int) -> Array:
    """Do as `numpy.take_along_axis`, for indices that have the array's shape along the other axes."""
    if indices.dtype.kind not in "iu" or indices.ndim != array.ndim or not 0 <= axis < array.ndim:
        raise Unsupported
    source = describe(array)._replace(shape=(*array.shape[:axis], 1, *array.shape[axis + 1 :]))
    return _gather(array, axis, indices.shape, source, describe(indices))


def searchsorted(array: Array, values: Array, side: str) -> Array:
    """Do as `numpy.searchsorted`."""
    if array.ndim != 1 or not isinstance(values, cupy.ndarray) or side not in ("left", "right"):
        raise Unsupported
    dtype, out = np.result_type(array.dtype, values.dtype), type(array)(values.shape, np.int64)
    array, values = convert(array, dtype), convert(values, dtype)
    operands = [describe(out), Operand(*describe(array)[:2]), describe(values)]
    launch("search_sorted", f"search_{side}", dtype, out.shape, operands, (len(array), array.strides[0]))
    return out


def _gather(array: Array, axis: int, shape: Shape, source: Operand, indices: Operand) -> Array:
    out = type(array)(shape, array.dtype)
    if out.size:
        launch(
            "gather_elements", "copy", out.dtype, shape, [describe(out), source, indices], _measure_axis(array, axis)
        )
    return out


def _measure_axis(array: Array, axis: int) -> tuple[int, int]:
    """Return the length and the stride of an axis that is indexed."""
    if not array.shape[axis]:
        raise Unsupported
    return array.shape[axis], array.strides[axis]
