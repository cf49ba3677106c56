"""The CUDA back end's entry point, which manages streams and memory and holds the kernel launchers."""

import math
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np

from spark_gbdt.backends.bins import BinLayout, BinnedRows, KeyRanges
from spark_gbdt.backends.cuda import scoring
from spark_gbdt.backends.cuda.arrays import functions
from spark_gbdt.backends.cuda.arrays.device_array import adopt
from spark_gbdt.backends.cuda.columns import CudaColumns
from spark_gbdt.backends.cuda.growing import CudaGrowing, CudaLeaves
from spark_gbdt.backends.cuda.launcher import Launcher, blocks, properties, strided
from spark_gbdt.backends.cuda.losses import CudaLosses
from spark_gbdt.backends.cuda.sampling import CudaSampling
from spark_gbdt.backends.cuda.warm_up import warm_up
from spark_gbdt.backends.expected_work import ExpectedWork
from spark_gbdt.backends.state import PackedForest, ShapWalk
from spark_gbdt.backends.traits import CUDA_TRAITS
from spark_gbdt.utils.arrays import Array
from spark_gbdt.utils.current_gpu import using_gpu
from spark_gbdt.utils.memory import SpillFolder

_SKETCH_ROWS_PER_BLOCK = 4096
_MAX_GRID_Y = 65_535
_PIECE_BYTES = 4 << 20
_MAX_UPLOAD_THREADS = 12  # enough to fill the bus


def _identify_gpu(device: int) -> str:
    """Return a string that distinguishes this GPU from all others in the cluster."""
    # CuPy truncates the UUID at its first zero byte, so the host name and bus ID are added to make it unique.
    uuid = properties(device)["uuid"][:16].hex()
    return f"{socket.gethostname()}/{cupy.cuda.runtime.deviceGetPCIBusId(device)}/{uuid}"


def _order_streams(leader: Any, followers: list[Any]) -> None:
    """Make the `followers` streams wait for the work that is queued on the `leader` stream so far."""
    if followers:
        reached = leader.record(cupy.cuda.Event(disable_timing=True))
        for follower in followers:
            follower.wait_event(reached)


def upload(array: np.ndarray, threads: int) -> Any:
    """Copy an array to the GPU.

    One thread copies far slower than the bus, so several stage pieces through small pinned buffers. `cupy.asarray`
    would pin a second copy of the entire array, and keep that memory.
    """
    device_array = cupy.empty(array.shape, array.dtype, "F" if np.isfortran(array) else "C")
    threads = min(threads, _MAX_UPLOAD_THREADS, array.nbytes // _PIECE_BYTES)
    if threads < 2:
        device_array.set(array)
        return device_array
    source = (array.T if np.isfortran(array) else array).ravel().view(np.uint8)
    device, stream = cupy.cuda.Device(), cupy.cuda.get_current_stream()

    def send(thread: int) -> None:
        with using_gpu(device.id):
            pinned, sent = cupy.cuda.alloc_pinned_memory(_PIECE_BYTES), cupy.cuda.Event(disable_timing=True)
            staged = np.frombuffer(pinned, np.uint8, _PIECE_BYTES)
            for first in range(thread * _PIECE_BYTES, len(source), threads * _PIECE_BYTES):
                piece = source[first : first + _PIECE_BYTES]
                staged[: len(piece)] = piece
                (device_array.data + first).copy_from_host_async(pinned.ptr, len(piece), stream)
                sent.record(stream)
                sent.synchronize()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(send, range(threads)))
    return device_array


class CudaBackend:
    """The CUDA implementation of `devices.Backend`, which documents the methods."""

    name = "cuda"
    traits = CUDA_TRAITS
    xp: Any = functions

    def __init__(self, device: Any, stream: Any, pool: Any, threads: int) -> None:
        self.threads = threads
        self._stream, self._pool = stream, pool
        self._side_streams: list[Any] = []
        self.gpu_identity: str | None = _identify_gpu(device.id)
        self._launch = launch = Launcher(device.id)
        self.losses, self.growing = CudaLosses(launch), CudaGrowing(launch)
        self.sampling, self.leaves = CudaSampling(launch), CudaLeaves(launch)
        self.columns = CudaColumns(launch, device.id, stream, pool)

    def warm_up(self, work: ExpectedWork) -> None:
        warm_up(cupy.cuda.Device().id, work)

    def to_device(self, array: Array) -> Array:
        return adopt(self._upload(array))

    def _upload(self, array: Array) -> Array:
        if isinstance(array, cupy.ndarray):
            return array
        if array.dtype.names:
            array = array.view(np.uint8).reshape(len(array), array.itemsize)
        return upload(array, self.threads)

    def records(self, dtype: np.dtype, count: int) -> Array:
        return self.xp.zeros((count, dtype.itemsize), np.uint8)

    def free_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0] + self._pool.free_bytes())

    def overflow_bytes(self, shape: tuple[int, ...], spill_folder: SpillFolder) -> Array:
        # Kernels read and write pinned host memory across the bus.
        size = math.prod(shape)
        pinned = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(size), 0)  # the pool would round the size up
        memory = cupy.cuda.UnownedMemory(pinned.ptr, size, pinned, cupy.cuda.Device().id)
        return adopt(cupy.ndarray(shape, np.uint8, cupy.cuda.MemoryPointer(memory, 0)))

    def finish_phase(self) -> None:
        self._stream.synchronize()
        self._pool.free_all_blocks()

    def capture_graph(self, work: Callable[[], None]) -> Callable[[], None]:
        stream = cupy.cuda.get_current_stream()
        graph = self._launch.capture(stream, work)
        return lambda: graph.launch(stream)

    def run_on_streams(self, works: Sequence[Callable[[], None]]) -> None:
        first, *others = works
        self._side_streams += [cupy.cuda.Stream(non_blocking=True) for _ in others[len(self._side_streams) :]]
        streams = self._side_streams[: len(others)]
        _order_streams(self._stream, streams)
        first()
        for stream, work in zip(streams, others, strict=True):
            with stream:
                work()
            _order_streams(stream, [self._stream])

    def fetch(self, array: Array) -> Callable[[], np.ndarray]:
        # The target is pinned memory, since any other copy would block the host.
        pinned = cupy.cuda.alloc_pinned_memory(array.nbytes)
        copy = array.get(out=np.frombuffer(pinned, array.dtype, array.size).reshape(array.shape), blocking=False)
        arrived = cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))

        def wait() -> np.ndarray:
            arrived.synchronize()
            return copy

        return wait

    def count_buckets(
        self, matrix: Array, row_weights: Array | None, ranges: KeyRanges, weights: Array, extremes: Array
    ) -> None:
        grid = (len(ranges.features), min(blocks(len(matrix), _SKETCH_ROWS_PER_BLOCK), _MAX_GRID_Y))
        self._launch("count_buckets", grid, *strided(matrix), row_weights, *vars(ranges).values(), weights, extremes)

    def bin_rows(self, matrix: Array, layout: BinLayout, block: BinnedRows, first_row: int) -> None:
        stored, by_column = layout.stored, block.by_column if len(block.by_column) else None
        self._launch(
            "bin_rows",
            (blocks(len(matrix)), len(block.by_row)),
            *(*strided(matrix), layout.features, layout.is_categorical, layout.edges, layout.edge_offsets),
            *(layout.bin_counts, stored.slot_columns, stored.slot_bits, stored.byte_slots),
            *(block.by_row, by_column, *block.by_row.shape[1:], first_row),
        )

    def predict_margins(self, forest: PackedForest, matrix: Array) -> Array:
        return scoring.predict_margins(self._launch, forest, matrix)

    def shap_values(self, forest: PackedForest, walk: ShapWalk, matrix: Array) -> Array:
        return scoring.shap_values(self._launch, forest, walk, matrix)

    def probabilities(self, margins: Array) -> Array:
        out = self.xp.empty_like(margins)
        self._launch("probabilities", (blocks(len(margins)),), *margins.shape, margins, out)
        return out
