"""The collective over NCCL, for workers that each have a GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import Self

import cupy
from cupy.cuda import nccl

from spark_gbdt.arrays import Array, is_on_device
from spark_gbdt.collective.base import Collective
from spark_gbdt.collective.tcp import TcpCollective, check_reducible
from spark_gbdt.errors import DeviceError, GBDTError

_WATCH_SECONDS = 0.05
_ENQUEUE_SECONDS = 2.0  # an NCCL call that takes longer is stuck on the lost peer, and only an abort ends it


def is_available() -> bool:
    return bool(nccl.available)


class NcclCollective(Collective):
    """GPU arrays are reduced on the current stream; all else goes through `host`. A context manager.

    An NCCL kernel waits for a lost peer for ever, so a thread watches the TCP connections and aborts the
    communicator. Reductions in flight then hold garbage, and the next call, or leaving the context, raises.
    """

    name = "nccl"
    waits_for_device = False

    def __init__(self, host: TcpCollective) -> None:
        self.rank = host.rank
        self.size = host.size
        self._host = host
        self._device_id = cupy.cuda.Device().id
        try:
            unique_id = host.all_gather(nccl.get_unique_id() if self.rank == 0 else b"")[0]
            self._communicator = nccl.NcclCommunicator(self.size, unique_id, self.rank)
        except nccl.NcclError as error:
            raise DeviceError(
                f"NCCL could not start: {error}. Set NCCL_DEBUG=WARN on the workers for details, or transport='tcp'."
            ) from error
        self._peer_failure: GBDTError | None = None
        self._in_use = threading.Lock()
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch_peers, name="spark-gbdt-nccl-watcher", daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            self.abort(error)
            return
        try:
            cupy.cuda.Device(self._device_id).synchronize()  # reductions may be queued on any stream
            self._stop_watching()
            self._host.barrier("the end of the GPU reductions")
        except BaseException as late_error:
            self.abort(late_error)
            raise
        self._communicator.destroy()

    def abort(self, error: BaseException) -> None:
        """Leave the fit, and have the other workers raise `error`'s cause. A peer's earlier failure is raised here."""
        self._stop_watching()
        self._host.abort(error)
        self._communicator.abort()
        if self._peer_failure and self._peer_failure is not error and isinstance(error, Exception):
            raise self._peer_failure from error

    def sum(self, array: Array) -> None:
        if is_on_device(array):
            self._all_reduce(array, nccl.NCCL_SUM)
        else:
            self._host.sum(array)

    def max(self, array: Array) -> None:
        if is_on_device(array):
            self._all_reduce(array, nccl.NCCL_MAX)
        else:
            self._host.max(array)

    def reduce_scatter(self, array: Array) -> Array:
        if not is_on_device(array):
            return self._host.reduce_scatter(array)
        check_reducible(array, rows=self.size)
        row = array[self.rank]
        self._enqueue(self._communicator.reduceScatter, array, row, nccl.NCCL_SUM)
        return row

    def all_gather(self, payload: bytes) -> list[bytes]:
        return self._host.all_gather(payload)

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        return self._host.all_to_all(payloads)

    def _all_reduce(self, array: Array, operation: int) -> None:
        check_reducible(array)
        self._enqueue(self._communicator.allReduce, array, array, operation)

    def _enqueue(self, reduce: Callable[..., None], source: Array, target: Array, operation: int) -> None:
        stream = cupy.cuda.get_current_stream()
        with self._in_use:
            if self._peer_failure:
                raise self._peer_failure
            if target.size:
                try:
                    reduce(source.data.ptr, target.data.ptr, target.size, nccl.NCCL_INT64, operation, stream.ptr)
                except nccl.NcclError as error:
                    raise DeviceError(f"An NCCL reduction failed: {error}.") from error

    def _watch_peers(self) -> None:
        while self._peer_failure is None:
            if self._leaving.is_set():
                return
            self._peer_failure = self._host.wait_for_failure(_WATCH_SECONDS)
        # Aborting frees the communicator, so let a call that is under way return first. No later one will start.
        if self._in_use.acquire(timeout=_ENQUEUE_SECONDS):
            self._in_use.release()
        with cupy.cuda.Device(self._device_id):
            self._communicator.abort()

    def _stop_watching(self) -> None:
        self._leaving.set()
        self._watcher.join()
