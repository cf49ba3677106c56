"""Finds a GPU, and holds it for one fit or one scoring job."""

import gc
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import cupy

from spark_gbdt.backends.cuda.backend import CudaBackend
from spark_gbdt.backends.cuda.launcher import properties
from spark_gbdt.errors import DeviceError
from spark_gbdt.utils.arrays import Array
from spark_gbdt.utils.current_gpu import using_gpu
from spark_gbdt.utils.out_of_memory import make_memory_error

_MIN_CAPABILITY = 7.5


class _PlainReductions:
    """A context manager that turns off the CuPy reductions that compile from CUB's headers.

    Each takes seconds to compile, and a fit's reductions are few and small. The setting is process-wide, so the first
    back end to open changes it and the last to close restores it. Sums and maxima still use the precompiled CUB
    routines.
    """

    def __init__(self) -> None:
        self._lock, self._open = threading.Lock(), 0
        self._previous: list[int] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._open:
                self._previous = cupy._core.get_reduction_accelerators()
                cupy._core.set_reduction_accelerators([])
            self._open += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open -= 1
            if not self._open:
                cupy._core.set_reduction_accelerators(self._previous)


_plain_reductions = _PlainReductions()
_retired: dict[int, list[cupy.cuda.MemoryPool]] = {}  # by device, closed back ends' pools that still hold memory
_retiring = threading.Lock()


def device_count() -> int:
    """Return the number of GPUs, or raise DeviceError with the reason if there is none."""
    try:
        count = int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError as error:
        raise DeviceError(f"Device 'cuda' needs a GPU, but CUDA finds none: {error}") from None
    if not count:
        raise DeviceError("Device 'cuda' needs a GPU, but CUDA finds none.")
    return count


def usable_device(index: int | None) -> cupy.cuda.Device:
    """Return GPU `index`, by default the current one, or raise DeviceError with the reason that it is unusable."""
    count = device_count()
    if index is not None and not 0 <= index < count:
        raise DeviceError(f"GPU {index} was asked for, but this process sees {count}. Check CUDA_VISIBLE_DEVICES.")
    device = cupy.cuda.Device(index)
    found = properties(device.id)  # `device.compute_capability` would open this GPU and the current one
    if (capability := found["major"] + found["minor"] / 10) < _MIN_CAPABILITY:
        raise DeviceError(f"GPU {device.id} has compute capability {capability}, and the kernels need 7.5 or more.")
    return device


def is_exclusive(index: int) -> bool:
    """Return whether the GPU's compute mode admits only one process."""
    return bool(cupy.cuda.runtime.deviceGetAttribute(cupy.cuda.runtime.cudaDevAttrComputeMode, index))


@contextmanager
def open_gpu(device: cupy.cuda.Device, threads: int) -> Iterator[CudaBackend]:
    """Yield a back end with a separate stream and memory pool.

    The separate pool lets it free all its memory at the end, and leaves the user's pool alone.
    """
    with using_gpu(device.id), _plain_reductions:
        cupy.cuda.get_current_stream().synchronize()  # a CuPy input may still be being written
        pool = cupy.cuda.MemoryPool()
        with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
            try:
                yield CudaBackend(device, stream, pool, threads)
                stream.synchronize()
            except BaseException as error:
                _drop_arrays_of(error)
                if not isinstance(error, cupy.cuda.memory.OutOfMemoryError):
                    raise
                raise make_memory_error(error, "fit") from None
            finally:
                _retire(device.id, pool)


class _BorrowedBackend(CudaBackend):
    """A back end that runs on the user's stream, gives plain CuPy arrays, and waits for each upload to finish."""

    xp = cupy

    def to_device(self, array: Array) -> Array:
        device_array = self._upload(array)
        cupy.cuda.get_current_stream().synchronize()  # it may be kept, and used on another thread's stream
        return device_array


@contextmanager
def borrow_gpu(device: cupy.cuda.Device, threads: int) -> Iterator[CudaBackend]:
    """Yield a back end that scores CuPy arrays with the user's stream and allocator.

    Creating a new pool would cost more than scoring most batches.
    """
    with using_gpu(device.id), _plain_reductions:
        stream = cupy.cuda.get_current_stream()
        try:
            yield _BorrowedBackend(device, stream, cupy.get_default_memory_pool(), threads)
        except cupy.cuda.memory.OutOfMemoryError as error:
            raise make_memory_error(error, "score") from None
        stream.synchronize()


def _drop_arrays_of(error: BaseException) -> None:
    """Clear the frames of an error's tracebacks, which hold the fit's arrays. A notebook keeps the last traceback."""
    cause: BaseException | None = error
    while cause is not None:
        traceback.clear_frames(cause.__traceback__)
        cause = cause.__context__
    gc.collect()


def _retire(device: int, pool: cupy.cuda.MemoryPool) -> None:
    """Free the unused memory of this pool and of earlier ones, and keep each pool until it is empty.

    CuPy never frees a block that is returned after its pool was last cleared.
    """
    with _retiring:
        pools = [*_retired.pop(device, []), pool]
        for retired in pools:
            retired.free_all_blocks()
        _retired[device] = [retired for retired in pools if retired.total_bytes()]
