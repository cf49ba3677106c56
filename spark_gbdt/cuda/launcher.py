"""Compiles the kernels for a GPU, and launches them on the current stream. Python integers arrive as int64."""

from functools import cache
from typing import Any

import cupy

from spark_gbdt.cuda.source import OPTIONS, program

THREADS = 256


@cache
def _module(device: int) -> Any:
    return cupy.RawModule(code=program(), options=OPTIONS)


@cache
def _kernel(device: int, name: str) -> Any:
    return _module(device).get_function(name)


@cache
def properties(device: int) -> dict[str, Any]:
    return dict(cupy.cuda.runtime.getDeviceProperties(device))


class Launcher:
    def __init__(self, device: int) -> None:
        self._device = device

    def __call__(
        self, name: str, grid: tuple[int, ...], *arguments: Any, threads: int = THREADS, shared_bytes: int = 0
    ) -> None:
        _kernel(self._device, name)(grid, (threads,), arguments, shared_mem=shared_bytes)

    def resident(self, name: str, threads: int = THREADS, shared_bytes: int = 0) -> int:
        """The blocks of a kernel that the GPU runs at once. It also allows the kernel that much shared memory."""
        kernel = _kernel(self._device, name)
        if shared_bytes:
            kernel.max_dynamic_shared_size_bytes = shared_bytes
        each = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.kernel.ptr, threads, shared_bytes)
        return int(each * properties(self._device)["multiProcessorCount"])


def blocks(items: int, per_block: int = THREADS) -> int:
    return max(1, -(-items // per_block))


def strided(matrix: Any) -> tuple[Any, int, int, int]:
    return matrix, len(matrix), matrix.strides[0] // matrix.itemsize, matrix.strides[1] // matrix.itemsize
