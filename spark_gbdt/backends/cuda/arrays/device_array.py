"""A CuPy array whose common operations run on the project's array kernels, so that CuPy compiles none for them."""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, ClassVar

import cupy
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from spark_gbdt.backends.cuda.arrays import elementwise, indexing, reductions
from spark_gbdt.backends.cuda.arrays.indexing import INDEX_ARRAYS, Selection
from spark_gbdt.backends.cuda.arrays.jobs import Unsupported
from spark_gbdt.utils.arrays import Array


def adopt(result: Any) -> Any:
    """Return a plain CuPy array as a `DeviceArray` of the same memory, and anything else unchanged."""
    return result.view(DeviceArray) if type(result) is cupy.ndarray else result


def or_cupy(own: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a call to CuPy's method or function of the same name if it raises `Unsupported`."""
    cupys = getattr(cupy.ndarray if "." in own.__qualname__ else cupy, own.__name__)

    @wraps(own)
    def call(*arguments: Any, **keywords: Any) -> Any:
        try:
            return own(*arguments, **keywords)
        except Unsupported:
            pass
        result = cupys(*arguments, **keywords)
        return tuple(map(adopt, result)) if isinstance(result, tuple) else adopt(result)

    return call


def refuse(*others: Any, **keywords: Any) -> None:
    """Raise `Unsupported` if any of these arguments is set."""
    if any(value is not None and value is not False for value in (*others, *keywords.values())):
        raise Unsupported


class DeviceArray(NDArrayOperatorsMixin, cupy.ndarray):
    """The arrays of a fit on a GPU. Results have the values, types and shapes that CuPy's would have.

    The mixin sends every operator to `__array_ufunc__`. What is not defined here is CuPy's, and is compiled on use.
    """

    __slots__ = ()
    xp: ClassVar[ModuleType]  # the module `functions`, which sets this
    __pow__ = cupy.ndarray.__pow__  # which squares exactly

    @or_cupy
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        (out, *_) = keywords.pop("out", (None,))
        if method == "__call__" and not keywords:
            # A NumPy scalar on the left of a comparison arrives as an array.
            inputs = tuple(value[()] if type(value) is np.ndarray else value for value in inputs)
            return elementwise.apply_ufunc(DeviceArray, ufunc, inputs, out)
        if ufunc is np.add and method == "at" and inputs[0] is self and isinstance(inputs[1], INDEX_ARRAYS):
            return Selection.of(self, inputs[1]).write(inputs[2], "add")
        raise Unsupported

    def __getitem__(self, key: Any) -> Array:
        if _has_array(key):
            try:
                return Selection.of(self, key).read()
            except Unsupported:
                pass
        return adopt(cupy.ndarray.__getitem__(self, key))

    @or_cupy
    def __setitem__(self, key: Any, value: Any) -> None:
        if _has_array(key):
            Selection.of(self, key).write(value)
        else:
            self[key]._assign(value)

    @or_cupy
    def fill(self, value: Any) -> None:
        self._assign(value)

    @or_cupy
    def astype(self, dtype: Any, order: str = "K", casting: Any = None, subok: Any = None, copy: bool = True) -> Array:
        refuse(casting, subok)
        is_in_order = order in "KA" or (self.flags.f_contiguous if order == "F" else self.flags.c_contiguous)
        if not copy and self.dtype == dtype and is_in_order:
            return self
        is_c = order == "C" or (order != "F" and self.flags.c_contiguous)
        out = DeviceArray(self.shape, dtype) if is_c else adopt(cupy.empty_like(self, dtype, order))
        return elementwise.copy_into(out, self)

    def copy(self, order: str = "C") -> Array:
        return self.astype(self.dtype, order)

    def ravel(self, order: str = "C") -> Array:
        return self.astype(self.dtype, "C", copy=False).reshape(-1) if order == "C" else adopt(super().ravel(order))

    def get(self, stream: Any = None, order: str = "C", out: Any = None, blocking: bool = True) -> np.ndarray:
        source = self.astype(self.dtype, "C", copy=False) if order == "C" and stream is None else self
        return cupy.ndarray.get(source, stream, order, out, blocking)

    @or_cupy
    def take(self, indices: Any, axis: int | None = None, out: Any = None) -> Array:
        refuse(out, axis is None and self.ndim != 1, not isinstance(indices, cupy.ndarray))
        return Selection(self, indices, axis or 0).read()

    @or_cupy
    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Array:
        refuse(out)
        return elementwise.clip(DeviceArray, self, min, max)

    @or_cupy
    def sum(self, axis: int | None = None, *others: Any, **keywords: Any) -> Array:
        refuse(*others, **keywords)
        return reductions.reduce(self, "add", axis)

    @or_cupy
    def max(self, axis: int | None = None, *others: Any, **keywords: Any) -> Array:
        refuse(*others, **keywords)
        return reductions.reduce(self, "maximum", axis)

    @or_cupy
    def min(self, axis: int | None = None, *others: Any, **keywords: Any) -> Array:
        refuse(*others, **keywords)
        return reductions.reduce(self, "minimum", axis)

    def any(self, *arguments: Any, **keywords: Any) -> Array:
        return self.astype(bool, copy=False).sum(*arguments, **keywords) > 0

    def all(self, *arguments: Any, **keywords: Any) -> Array:
        return ~(self == 0).any(*arguments, **keywords)

    @or_cupy
    def cumsum(self, axis: int | None = None, dtype: Any = None, out: Any = None) -> Array:
        refuse(self.ndim != 1, axis not in (None, 0))
        return reductions.cumsum(self, dtype, out)

    def argsort(self, axis: int | None = -1, kind: str | None = None) -> Array:
        return adopt(super().argsort(axis, kind))  # CuPy carries its sorts compiled

    @or_cupy
    def searchsorted(self, v: Any, side: str = "left", sorter: Any = None) -> Array:
        refuse(sorter)
        return indexing.searchsorted(self, v, side)

    def mixed(self) -> Array:
        """Return `hashing.mixed` of these uint64 values."""
        return elementwise.mix(self)

    def _assign(self, value: Any) -> None:
        if type(value) is int and not value and self.flags.c_contiguous:
            self.data.memset_async(0, self.nbytes)
        else:
            elementwise.copy_into(self, value)


def _has_array(key: Any) -> bool:
    """Return whether a subscript has an array of indices, and so selects a copy and not a view."""
    if type(key) is not tuple:
        return isinstance(key, INDEX_ARRAYS)
    return any(isinstance(part, (*INDEX_ARRAYS, tuple)) for part in key)
