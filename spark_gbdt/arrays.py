"""Code that serves NumPy and CuPy arrays alike, without importing CuPy."""

import sys
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or CuPy array


def is_on_device(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def namespace(array: Array) -> Any:
    """The module, `numpy` or `cupy`, that works on this array."""
    return sys.modules["cupy"] if is_on_device(array) else np


def to_host(array: Array) -> np.ndarray:
    return array.get() if is_on_device(array) else array
