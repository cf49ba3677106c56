"""Launches reductions and running sums. Floats are not summed here, since their sum depends on the order."""

from typing import Any

import cupy
import numpy as np

from spark_gbdt.backends.cuda.arrays.elementwise import convert, overlap
from spark_gbdt.backends.cuda.arrays.jobs import TILE, Operand, Unsupported, describe, launch
from spark_gbdt.backends.cuda.launcher import blocks
from spark_gbdt.utils.arrays import Array

_REDUCING_BLOCKS = 1024  # enough to fill any GPU
_BOOL, _INT64, _UINT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.uint64)


def reduce(array: Array, operation: str, axis: int | None) -> Array:
    """Reduce a whole array, or one axis of a matrix, by "add", "maximum" or "minimum"."""
    dtype = _find_sum_type(array) if operation == "add" else array.dtype
    if axis is None or (array.ndim == 1 and axis in (0, -1)):
        rows, shape = (array.T if array.flags.f_contiguous else array).reshape(1, array.size), []
    elif array.ndim == 2 and axis in (0, 1, -1):
        rows = array if axis else array.T
        shape = [len(rows)]
    else:
        raise Unsupported
    if not array.size:
        if operation != "add":
            raise Unsupported
        zeros = type(array)(shape, dtype)
        zeros.fill(0)
        return zeros
    parts = min(blocks(rows.shape[1], TILE), blocks(_REDUCING_BLOCKS, len(rows)))
    if parts > 1:
        rows = _reduce_parts(rows, operation, parts, cupy.ndarray((len(rows), parts), dtype))
    return _reduce_parts(rows, operation, 1, type(array)(shape, dtype))


def cumsum(array: Array, dtype: Any = None, out: Array | None = None) -> Array:
    """Return the running sums of a flat array of integers or booleans, in 64 bits."""
    sum_type = _find_sum_type(array)
    dtype = sum_type if dtype is None else np.dtype(dtype)
    out = type(array)(array.shape, dtype) if out is None else out
    is_usual = dtype in (_INT64, _UINT64) and (out.shape, out.dtype) == (array.shape, dtype)
    if not (is_usual and out.flags.c_contiguous) or overlap(out, array):
        raise Unsupported
    return _scan("add", array, _sum_tiles(array) if len(array) > TILE else out, out)


def flatnonzero(array: Array) -> Array:
    """Return the indices of a flat array's elements that are not 0. The host waits for their number."""
    if not len(array):
        return type(array)(0, _INT64)
    mask = convert(array, _BOOL)
    tile_sums = _sum_tiles(mask)
    return _scan("nonzero", mask, tile_sums, type(array)(int(tile_sums[-1]), _INT64))


def _find_sum_type(array: Array) -> np.dtype:
    if array.dtype.kind not in "biu":
        raise Unsupported
    return _UINT64 if array.dtype.kind == "u" else _INT64


def _reduce_parts(rows: Array, operation: str, parts: int, out: Array) -> Array:
    """Reduce each of the `parts` of each row of a matrix into the contiguous `out`, and return that."""
    (count, length), (row_stride, stride) = rows.shape, rows.strides
    target, source = describe(out), describe(rows)
    # The job has an axis of two rows at least, since one of length 1 would lose its strides.
    shape = (max(count, 2),)
    operands = [Operand(*target[:2], shape, (out.itemsize,)), Operand(*source[:2], shape, (row_stride,))]
    launch("reduce_rows", operation, out.dtype, shape, operands, (length, stride), (count, parts))
    return out


def _sum_tiles(array: Array) -> Array:
    """Return the running sums of the tiles' totals."""
    totals = cupy.ndarray(blocks(len(array), TILE), _INT64)
    launch("sum_tiles", "add", _INT64, array.shape, [_address_of(totals), describe(array)])
    return cumsum(totals) if len(totals) > 1 else totals


def _scan(operation: str, array: Array, tile_sums: Array, out: Array) -> Array:
    launch("scan_tiles", operation, _INT64, array.shape, [_address_of(out), describe(array), _address_of(tile_sums)])
    return out


def _address_of(array: Array) -> Operand:
    """Describe a contiguous array that the kernel indexes itself."""
    return Operand(*describe(array)[:2])
