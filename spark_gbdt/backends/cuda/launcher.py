"""Compiles the kernels for a GPU, and launches them on the current stream. Python integers arrive as int64."""

import threading
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import cupy

from spark_gbdt.backends.cuda.source import FILES, OPTIONS, kernel_files, program
from spark_gbdt.backends.expected_work import start_early
from spark_gbdt.utils.current_gpu import using_gpu

THREADS = 256

_modules: dict[tuple[int, str], Any] = {}  # by device and file
_compiling = {file: threading.Lock() for file in FILES}
_background: dict[tuple[int, str], threading.Thread] = {}  # by device and name
_starting = threading.Lock()
_capturing: set[int] = set()  # the threads that are capturing a graph


class _NotCompiled(Exception):
    """Raised when a graph capture needs a file that is not compiled yet. The argument is the file's name."""


def _module(device: int, file: str) -> Any:
    """Return a file's compiled module, and compile it on first use."""
    with _compiling[file]:
        if (device, file) not in _modules:
            with using_gpu(device):
                module = cupy.RawModule(code=program(file), options=OPTIONS)
                module.compile()
            _modules[device, file] = module
    return _modules[device, file]


def run_in_background(device: int, name: str, work: Callable[[], object]) -> None:
    """Start `work` on a thread, unless work of this name has been started for the device before."""

    def run() -> None:
        with using_gpu(device):
            work()

    with _starting:
        if (device, name) not in _background:
            _background[device, name] = start_early(f"warm-up of {name}", run)


def compile_in_background(device: int, files: Iterable[str]) -> None:
    """Compile each file on a thread. NVRTC releases the GIL, so they run in parallel, and while rows are read."""
    for file in files:
        run_in_background(device, file, partial(_module, device, file))


@cache
def properties(device: int) -> dict[str, Any]:
    """Return the CUDA properties of a device."""
    return dict(cupy.cuda.runtime.getDeviceProperties(device))


@cache
def _kernel(device: int, name: str) -> Any:
    return _module(device, kernel_files()[name]).get_function(name)


@cache
def _resident(device: int, name: str, threads: int, shared_bytes: int) -> int:
    kernel = _kernel(device, name)
    if shared_bytes:
        kernel.max_dynamic_shared_size_bytes = shared_bytes
    per_multiprocessor = cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
        kernel.kernel.ptr, threads, shared_bytes
    )
    return int(per_multiprocessor * properties(device)["multiProcessorCount"])


class Launcher:
    """Launches kernels by name on one GPU, and compiles their files as needed."""

    def __init__(self, device: int) -> None:
        self._device = device

    def __call__(
        self, name: str, grid: tuple[int, ...], *arguments: Any, threads: int = THREADS, shared_bytes: int = 0
    ) -> None:
        self._check_compiled(name)
        _kernel(self._device, name)(grid, (threads,), arguments, shared_mem=shared_bytes)

    def resident(self, name: str, threads: int = THREADS, shared_bytes: int = 0) -> int:
        """Return how many blocks of a kernel the GPU runs at once, and allow the kernel that much shared memory."""
        self._check_compiled(name)
        return _resident(self._device, name, threads, shared_bytes)

    def capture(self, stream: Any, work: Callable[[], None]) -> Any:
        """Capture `work` as a CUDA graph.

        If it needs a file that is not compiled, the capture is discarded, and repeated after compiling. That is safe
        because no kernel runs during a capture.
        """
        with _starting:
            background = list(_background.values())
        for thread in background:
            thread.join()
        while True:
            stream.begin_capture()
            _capturing.add(threading.get_ident())
            missing = None
            try:
                work()
            except _NotCompiled as error:
                (missing,) = error.args
            finally:
                _capturing.remove(threading.get_ident())
                graph = stream.end_capture()
            if missing is None:
                return graph
            _module(self._device, missing)

    def _check_compiled(self, name: str) -> None:
        if threading.get_ident() in _capturing and (self._device, file := kernel_files()[name]) not in _modules:
            raise _NotCompiled(file)


def blocks(items: int, per_block: int = THREADS) -> int:
    """Return the number of blocks that cover `items`, which is at least 1."""
    return max(1, -(-items // per_block))


def strided(matrix: Any) -> tuple[Any, int, int, int]:
    """Return a matrix as kernel arguments: (matrix, rows, row stride, column stride), with strides in elements."""
    return matrix, len(matrix), matrix.strides[0] // matrix.itemsize, matrix.strides[1] // matrix.itemsize
