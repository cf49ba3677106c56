"""The interface of a back end, and the choice between CPU and CUDA. A back end holds kernels, not training logic."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np

from spark_gbdt.backends.bins import BinLayout, BinnedRows, KeyRanges
from spark_gbdt.backends.cpu.scoring.predictor import CpuPredictor, Threads
from spark_gbdt.backends.expected_work import ExpectedWork
from spark_gbdt.backends.protocols import GrowingKernels, LeafKernels, LossKernels, SamplingKernels
from spark_gbdt.backends.state import PackedForest, ShapWalk
from spark_gbdt.backends.traits import DeviceTraits
from spark_gbdt.errors import DataError, DeviceError, SettingError
from spark_gbdt.params.settings import NUM_THREADS
from spark_gbdt.utils import cgroups
from spark_gbdt.utils.arrays import Array, is_on_device
from spark_gbdt.utils.memory import SpillFolder

_log = logging.getLogger("spark_gbdt")


class Predictor(Protocol):
    """The part of a back end that scoring needs."""

    xp: Any  # NumPy or CuPy

    def to_device(self, array: Array) -> Array:
        """Return the array in memory that the kernels can read, copying it only if it is elsewhere."""

    def predict_margins(self, forest: PackedForest, matrix: Array) -> Array:
        """Return margins of shape (rows, outputs), summed in float32 in the order of the trees, as in training."""

    def shap_values(self, forest: PackedForest, walk: ShapWalk, matrix: Array) -> Array:
        """Return SHAP values of shape (rows, outputs, players). `forest` may be truncated to its first trees."""

    def probabilities(self, margins: Array) -> Array:
        """Return the logistic function of one output's margins, or the softmax of several."""


class Backend(Predictor, Protocol):
    """The kernels and memory management that training needs from a device."""

    name: str  # for summaries only; decisions are made from `traits`
    traits: DeviceTraits
    threads: int
    gpu_identity: str | None

    @property
    def losses(self) -> LossKernels: ...

    @property
    def growing(self) -> GrowingKernels: ...

    @property
    def sampling(self) -> SamplingKernels: ...

    @property
    def leaves(self) -> LeafKernels: ...

    def warm_up(self, work: ExpectedWork) -> None:
        """Start compiling the kernels that `work` needs, and return at once. That goes on after the back end closes.

        It is safe to call again, and from any number of back ends at once.
        """

    def records(self, dtype: np.dtype, count: int) -> Array:
        """Allocate `count` zeroed records on the device. `read_records` reads them."""

    def free_bytes(self) -> int:
        """Return how many more bytes of the device's memory can be allocated."""

    def overflow_bytes(self, shape: tuple[int, ...], spill_folder: SpillFolder) -> Array:
        """Allocate a uint8 array that kernels can use in the next slower storage: a GPU's host, or a CPU's disk."""

    def finish_phase(self) -> None:
        """Wait for all work, and give back the memory that is no longer in use."""

    def capture_graph(self, work: Callable[[], None]) -> Callable[[], None]:
        """Return a cheaper way to repeat `work`, such as a CUDA graph.

        `work` must never wait for the device, and must always make the same calls.
        """

    def run_on_streams(self, works: Sequence[Callable[[], None]]) -> None:
        """Call each function. Their device work may overlap, but follows all earlier work and precedes all later."""

    def fetch(self, array: Array) -> Callable[[], np.ndarray]:
        """Start copying an array to the host. The returned function waits for the copy, but not for later work."""

    def count_buckets(
        self, matrix: Array, row_weights: Array | None, ranges: KeyRanges, weights: Array, extremes: Array
    ) -> None:
        """Add each value's weight to its sketch bucket, and update the bucket's key range.

        `extremes` has shape (buckets, 2), and holds the maxima of the key's bitwise complement and of the key.
        """

    def bin_rows(self, matrix: Array, layout: BinLayout, block: BinnedRows, first_row: int) -> None:
        """Write the bins of `matrix` into `block`, from `first_row` on."""


def usable_cores() -> int:
    """Return the number of cores that this process may use.

    It is capped by the container's CPU quota, since idle threads spend that too.
    """
    return min([len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, *_quotas()])


@cache  # even a call that scores one row asks for the quotas
def _quotas() -> tuple[int, ...]:
    return tuple(cgroups.core_quotas())


def gpu_count() -> int:
    """Return the number of visible GPUs, or 0 if CUDA is unavailable."""
    try:
        return _cuda().device_count()
    except DeviceError:
        return 0


def check_gpu(index: int) -> None:
    """Raise the error that opening this GPU would raise, without allocating any of its memory."""
    _cuda().usable_device(index)


def is_exclusive_gpu(index: int) -> bool:
    """Return whether a process that opens this GPU keeps all others from it."""
    return _cuda().is_exclusive(index)


@contextmanager
def open_backend(device: str, threads: int, gpu: int | None = None) -> Iterator[Backend]:
    """Open the back end for `device`. Automatic choice falls back to the CPU, unless a `gpu` is named.

    On a GPU, device `gpu` (by default the current one) and the back end's stream are current while it is open. Release
    its arrays before it closes: the memory of any that remain is freed only when a later back end closes.
    """
    if device != "cpu":
        try:
            gpu_device = _cuda().usable_device(gpu)
        except DeviceError as error:
            if device == "cuda" or gpu is not None:
                raise
            _log.info("Computing on the CPU. %s", error)
        else:
            with _cuda().open_gpu(gpu_device, threads) as backend:
                yield backend
            return
    from spark_gbdt.backends.cpu.backend import CpuBackend

    with CpuBackend(threads) as backend:
        yield backend


def open_backend_for(inputs: Iterable[Any], device: str, num_threads: int | None) -> AbstractContextManager[Backend]:
    """Open the back end for a user's call. If any input is on a GPU, that GPU is used."""
    return open_backend(
        device, NUM_THREADS.checked("num_threads", num_threads) or usable_cores(), _find_input_gpu(inputs, device)
    )


@contextmanager
def open_predictor_for(inputs: Iterable[Any], device: str, num_threads: int | None) -> Iterator[Predictor]:
    """Open a predictor for a user's call. It uses the CPU unless an input is on a GPU or `device` is "cuda"."""
    count, gpu = NUM_THREADS.checked("num_threads", num_threads) or usable_cores(), _find_input_gpu(inputs, device)
    if gpu is not None:
        with _cuda().borrow_gpu(_cuda().usable_device(gpu), count) as backend:
            yield backend
    elif device == "cuda":
        with open_backend(device, count) as backend:
            yield backend
    else:
        with closing(Threads(count)) as threads:
            yield CpuPredictor(threads)


def _find_input_gpu(inputs: Iterable[Any], device: str) -> int | None:
    """Return the index of the GPU that holds the inputs, or None if all are on the host."""
    gpus = {array.device.id for array in inputs if is_on_device(array)}
    if gpus and device == "cpu":
        raise SettingError("device is 'cpu', but the input is on a GPU. Use device 'cuda', or copy it with .get().")
    if len(gpus) > 1:
        raise DataError(f"The inputs are on different GPUs: {sorted(gpus)}.")
    return gpus.pop() if gpus else None


def _cuda() -> Any:
    """Import the CUDA back end, or raise `DeviceError` if CuPy is unavailable."""
    try:
        from spark_gbdt.backends.cuda import device
    except ImportError as error:
        reason = " ".join(str(error).split())
        raise DeviceError(
            f"Device 'cuda' needs a GPU and CuPy, but CuPy cannot be imported ({reason}). "
            "Install spark-gbdt with its cuda12 or cuda13 extra, or use device 'cpu'."
        ) from None
    return device
