"""Describes arrays and scalars to the array kernels, as the `Job` of operands.cuh, and launches those."""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from spark_gbdt.backends.cuda.array_codes import CONSTANT, ITEMS, OPERATIONS, TYPES
from spark_gbdt.backends.cuda.launcher import THREADS, Launcher, blocks
from spark_gbdt.utils.arrays import Array

TILE = ITEMS * THREADS
SCALARS = (int, float, np.generic)
_AXES, _OPERANDS = 3, 4
_JOB = struct.Struct("7q" + f"Qq{_AXES}q" * _OPERANDS)
_UNUSED = [0, CONSTANT, *[0] * _AXES]  # the words of an operand that an operation lacks
_JOB_TYPE = np.dtype(f"V{_JOB.size}")

Shape = tuple[int, ...]


class Unsupported(Exception):
    """Raised, before anything is written, for arguments that the kernels cannot take. CuPy then does the operation."""


class Operand(NamedTuple):
    """An array in a GPU's memory, or a constant. Its strides are in bytes."""

    address: int  # or a constant's value, as a word
    type: int
    shape: Shape = ()
    strides: Shape = ()


def type_code(dtype: np.dtype) -> int:
    """Return the kernels' number for a type."""
    if (code := TYPES.get(dtype)) is None:
        raise Unsupported
    return code


def describe(array: Array) -> Operand:
    """Describe a CuPy array."""
    return Operand(array.data.ptr, type_code(array.dtype), array.shape, array.strides)


def describe_as(value: Any, dtype: np.dtype) -> Operand:
    """Describe a CuPy array as it is, or a scalar as a constant of this type."""
    if isinstance(value, cupy.ndarray):
        return describe(value)
    if not isinstance(value, SCALARS):
        raise Unsupported
    try:
        scalar = dtype.type(value)
    except OverflowError:  # such as -1 in a comparison with unsigned integers
        raise Unsupported from None
    return Operand(int.from_bytes(scalar.tobytes(), "little") if dtype.kind == "f" else int(scalar) % 2**64, CONSTANT)


def broadcast_shape(operands: Sequence[Operand]) -> Shape:
    """Return the shape to which these operands are broadcast."""
    shapes = {operand.shape for operand in operands} - {()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def launch(
    kernel: str,
    operation: str,
    dtype: np.dtype,
    shape: Shape,
    operands: Sequence[Operand],
    indexed_axis: tuple[int, int] = (0, 0),
    grid: Shape | None = None,
) -> None:
    """Launch a kernel over `shape`, by default with a block for each tile.

    `operands` are the output and then the inputs, and `indexed_axis` is a length and a stride.
    """
    extents, strides = _merge_axes(shape, *[operand[2:] for operand in operands])
    words = [OPERATIONS[operation], type_code(dtype), *extents, *indexed_axis]
    for operand, operand_strides in zip(operands, strides, strict=True):
        words += operand[:2] + operand_strides
    words += _UNUSED * (_OPERANDS - len(operands))
    if size := extents[0]:
        job = np.frombuffer(_JOB.pack(*words), _JOB_TYPE)
        Launcher(cupy.cuda.runtime.getDevice())(kernel, grid or (blocks(size, TILE),), job)


@lru_cache(maxsize=1024)
def _merge_axes(shape: Shape, *layouts: tuple[Shape, Shape]) -> tuple[Shape, list[Shape]]:
    """Broadcast each (shape, strides) to `shape`, and reduce the axes to three.

    Return the size with the two inner extents, and the strides of each layout. The axes are in the order of the first
    layout's strides, so that neighbouring threads write neighbouring elements.
    """
    broadcast = [_broadcast_strides(shape, *layout) for layout in layouts]
    axes = [(extent, strides) for extent, *strides in zip(shape, *broadcast, strict=True) if extent != 1]
    merged: list[tuple[int, list[int]]] = []
    for extent, strides in sorted(axes, key=lambda axis: -abs(axis[1][0])):
        if merged and merged[-1][1] == [stride * extent for stride in strides]:
            extent *= merged.pop()[0]
        merged.append((extent, strides))
    if len(merged) > _AXES:
        raise Unsupported
    extents, by_axis = zip(*[(1, [0] * len(layouts))] * (_AXES - len(merged)), *merged, strict=True)
    return (math.prod(shape), *extents[1:]), list(zip(*by_axis, strict=True))


def _broadcast_strides(target: Shape, shape: Shape, strides: Shape) -> list[int]:
    added = len(target) - len(shape)
    if added < 0 or any(extent not in (1, wanted) for extent, wanted in zip(shape, target[added:], strict=True)):
        raise Unsupported
    return [0] * added + [0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True)]
