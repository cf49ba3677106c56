"""Launches the kernels of columns.cu. `backends.columns.ColumnKernels` documents the methods.

Nothing here uses an operation of CuPy's that must be compiled.
"""

import threading
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import cupy
import numpy as np

from spark_gbdt.backends.columns import CountedSlot, DeviceColumn
from spark_gbdt.backends.cuda.launcher import Launcher, blocks
from spark_gbdt.utils.arrays import Array
from spark_gbdt.utils.current_gpu import using_gpu

_PIECE_BYTES = 16 << 20  # large, since each call for a piece must take the GIL back from other threads
_SMALL_BYTES = 1 << 20  # the piece of a small copy, since CuPy keeps the pinned memory of each thread that copies
_MAX_SLOT_BLOCKS = 16

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _on_any_thread(
    method: Callable[Concatenate["CudaColumns", Arguments], Result],
) -> Callable[Concatenate["CudaColumns", Arguments], Result]:
    """Run a method with the back end's device, stream and allocator, which CuPy keeps for each thread separately."""

    @wraps(method)
    def bound(self: "CudaColumns", /, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with using_gpu(self.device), self.stream, cupy.cuda.using_allocator(self.pool.malloc):
            return method(self, *arguments, **keywords)

    return bound


class CudaColumns:
    """The CUDA implementation of `ColumnKernels`. All its work is queued on the back end's stream."""

    def __init__(self, launch: Launcher, device: int, stream: Any, pool: Any) -> None:
        self._launch, self.device, self.stream, self.pool = launch, device, stream, pool
        # By address and length, each table on the host, which keeps others from getting that address, and its copy.
        self._tables: dict[tuple[int, int], tuple[np.ndarray, Array]] = {}
        self._lock = threading.Lock()

    @_on_any_thread
    def free_bytes(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0] + self.pool.free_bytes())

    @_on_any_thread
    def allocate(self, shape: tuple[int, ...], dtype: type) -> Array:
        return cupy.zeros(shape, dtype)

    @_on_any_thread
    def copy_in(self, target: Array, *sources: np.ndarray) -> None:
        total = sum(source.nbytes for source in sources)
        assert total <= target.nbytes
        piece = _SMALL_BYTES if total <= _SMALL_BYTES else _PIECE_BYTES
        pinned, sent = cupy.cuda.alloc_pinned_memory(piece), cupy.cuda.Event(disable_timing=True)
        staged, first, filled = np.frombuffer(pinned, np.uint8, piece), 0, 0
        for source in sources:
            data = source.reshape(-1).view(np.uint8)
            while count := min(len(data), piece - filled):
                staged[filled : filled + count] = data[:count]
                data, filled = data[count:], filled + count
                if filled == piece or first + filled == total:
                    (target.data + first).copy_from_host_async(pinned.ptr, filled, self.stream)
                    sent.record(self.stream)
                    sent.synchronize()
                    first, filled = first + filled, 0

    @_on_any_thread
    def upload(self, array: np.ndarray) -> Array:
        uploaded = cupy.empty(array.shape, array.dtype)
        self.copy_in(uploaded, np.ascontiguousarray(array))
        return uploaded

    @_on_any_thread
    def examine(self, columns: Sequence[DeviceColumn]) -> np.ndarray:
        findings = cupy.zeros((len(columns), 2), bool)
        for index, column in enumerate(columns):
            count = column.rows * column.width
            self._launch("examine_column", (blocks(count),), *_unpack(column), count, findings[index])
        return findings.get()

    @_on_any_thread
    def write_numbers(self, column: DeviceColumn, out: Array) -> None:
        grid = (blocks(column.rows), min(column.width, _MAX_SLOT_BLOCKS))
        self._launch("write_numbers", grid, *_unpack(column), column.rows, out)

    @_on_any_thread
    def write_ranks(self, column: DeviceColumn, slot: int, borders: np.ndarray, below_zero: int, out: Array) -> None:
        arguments = (slot, column.rows, self.upload(borders), len(borders), below_zero, out)
        self._launch("write_ranks", (blocks(column.rows),), *_unpack(column), *arguments)

    @_on_any_thread
    def write_codes(self, column: DeviceColumn, table: np.ndarray, out: Array) -> None:
        key = table.ctypes.data, len(table)
        with self._lock:
            if key not in self._tables:
                self._tables[key] = table, self.upload(table)
        arguments = (column.rows, self._tables[key][1], len(table), out)
        self._launch("write_codes", (blocks(column.rows),), *_unpack(column), *arguments)

    def forget_tables(self) -> None:
        self._tables.clear()

    @_on_any_thread
    def write_entries(self, indices: Array, entries: np.ndarray, out: Array) -> None:
        self._launch("write_entries", (blocks(len(indices)),), indices, len(indices), self.upload(entries), out)

    @_on_any_thread
    def count_indices(self, indices: Array, count: int, kept: np.ndarray | None) -> np.ndarray:
        counts, mask = cupy.zeros(count, np.int64), None if kept is None else self.upload(kept)
        self._launch("count_indices", (blocks(len(indices)),), indices, len(indices), mask, counts)
        return counts.get()

    @_on_any_thread
    def read_doubles(self, columns: Sequence[DeviceColumn], rows: np.ndarray) -> list[np.ndarray]:
        starts = np.cumsum([0, *(len(rows) * column.width for column in columns)]).tolist()
        chosen, doubles = self.upload(rows.astype(np.int64)), cupy.empty(starts[-1], np.float64)
        for column, start in zip(columns, starts, strict=False):
            grid = (blocks(len(rows) * column.width),)
            self._launch("gather_doubles", grid, *_unpack(column), chosen, len(rows), doubles[start:])
        parts = np.split(doubles.get(), starts[1:-1])
        return [part.reshape(len(rows), column.width) for column, part in zip(columns, parts, strict=False)]

    @_on_any_thread
    def count_distinct(self, parts: Sequence[CountedSlot], as_integers: bool) -> tuple[np.ndarray, np.ndarray]:
        masks = [None if part.kept is None else self.upload(part.kept) for part in parts]

        def launch_on(name: str, index: int, *arguments: Any) -> None:
            column, slot, *_ = parts[index]
            rows = (slot, column.rows, masks[index], int(as_integers))
            self._launch(name, (blocks(column.rows),), *_unpack(column), *rows, *arguments)

        keys, used = cupy.empty(sum(part.column.rows for part in parts), np.int64), cupy.zeros(1, np.int64)
        for index in range(len(parts)):
            launch_on("collect_keys", index, keys, used)
        distinct, counts = self._count_keys(keys[: used.get().item()])
        if parts[0].weights is not None:
            counts = cupy.zeros(len(distinct), np.int64)
            for index, part in enumerate(parts):
                launch_on("weigh_keys", index, self.upload(np.asarray(part.weights)), distinct, len(distinct), counts)
        values = distinct.get()
        return values if as_integers else (values ^ (values >> 63 & 2**63 - 1)).view(np.float64), counts.get()

    def _count_keys(self, keys: Array) -> tuple[Array, Array]:
        """Sort the keys in place, and return the distinct ones and how often each occurs."""
        if not len(keys):
            return keys, keys
        keys.sort()
        starts, used = cupy.empty(len(keys), np.int64), cupy.zeros(1, np.int64)
        self._launch("collect_run_starts", (blocks(len(keys)),), keys, len(keys), starts, used)
        starts = starts[: used.get().item()]
        starts.sort()
        distinct, counts = cupy.empty_like(starts), cupy.empty_like(starts)
        self._launch(
            "describe_key_runs", (blocks(len(starts)),), keys, len(keys), starts, len(starts), distinct, counts
        )
        return distinct, counts


def _unpack(column: DeviceColumn) -> tuple[Any, ...]:
    """Return the arguments that the macro COLUMN declares."""
    return column.values, column.valid, *column.type, column.width
