"""Makes a GPU the current one of a thread, without opening any other."""

from collections.abc import Iterator
from contextlib import contextmanager

import cupy


@contextmanager
def using_gpu(index: int) -> Iterator[None]:
    """Make a GPU current, and afterwards return to the previous one if this thread had used it.

    `with cupy.cuda.Device(index)` always returns, and a new thread's GPU is 0. Since CUDA 12 that opens a context
    there, which takes half a gigabyte of a GPU that may belong to another task or application.
    """
    previous = cupy.cuda.runtime.getDevice() if cupy.cuda.driver.ctxGetCurrent() else index
    cupy.cuda.runtime.setDevice(index)
    try:
        yield
    finally:
        if previous != index:
            cupy.cuda.runtime.setDevice(previous)
