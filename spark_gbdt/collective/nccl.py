"""The collective over NCCL, for workers that each have a GPU."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import cupy
from cupy.cuda import nccl

from spark_gbdt.collective.background import in_background
from spark_gbdt.collective.base import NCCL_ADVICE, Collective
from spark_gbdt.collective.heartbeat import PeerFailure, Route
from spark_gbdt.collective.nccl_start import MIN_START_SECONDS, end_communicator
from spark_gbdt.collective.tcp import TcpCollective, check_reducible
from spark_gbdt.errors import GBDTError, WorkerLost
from spark_gbdt.utils.arrays import Array, is_on_device
from spark_gbdt.utils.current_gpu import using_gpu

_WATCH_SECONDS = 0.05
_ENQUEUE_SECONDS = 2.0  # an NCCL call that takes longer is stuck on the lost peer, and only an abort ends it
_CAUSE_SECONDS = 1.0  # NCCL may notice that a peer has left before its reason arrives


class NcclCollective(Collective):
    """Reduces GPU arrays with NCCL on the current stream, and sends all else through the TCP collective `host`.

    It is a context manager. An NCCL kernel would wait for ever, so a thread aborts the communicator when a peer is lost
    or a reduction stalls. Reductions in flight then hold garbage, and the next call of any kind, or leaving the
    context, raises.
    """

    name = "nccl"
    waits_for_device = False

    def __init__(self, host: TcpCollective, communicator: nccl.NcclCommunicator) -> None:
        self.rank = host.rank
        self.size = host.size
        self._host, self._mesh, self._communicator = host, host.mesh, communicator
        self._device_id = cupy.cuda.Device().id
        self._begun = self._ended = 0  # the numbers of the last reduction enqueued, and of the last finished
        self._ends: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()  # number, and the event after it
        self._peer_failure: GBDTError | None = None
        self._in_use = threading.Lock()
        self._leaving = threading.Event()
        self._watcher = threading.Thread(target=self._watch_peers, name="spark-gbdt-nccl-watcher", daemon=True)

    def __enter__(self) -> Self:
        self._watcher.start()
        in_background(self._track_completions)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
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
        end_communicator(self._communicator.destroy, self._mesh)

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
                self._begun = self._mesh.heartbeats.enter(Route.NCCL)
                try:
                    reduce(source.data.ptr, target.data.ptr, target.size, nccl.NCCL_INT64, operation, stream.ptr)
                except nccl.NcclError as error:
                    raise WorkerLost(f"An NCCL reduction failed on rank {self.rank}: {error}. {NCCL_ADVICE}") from error
                end = cupy.cuda.Event(block=True, disable_timing=True)
                end.record(stream)
                self._ends.put((self._begun, end))

    def _track_completions(self) -> None:
        """Wait for each reduction's CUDA event, and record that the reduction has finished.

        The watcher thread cannot do this: querying an event holds the GIL, and may wait for a stuck launch.
        """
        with using_gpu(self._device_id):
            for number, end in iter(self._ends.get, None):
                end.synchronize()
                self._ended = number

    def _watch_peers(self) -> None:
        """Abort the communicator as soon as a peer fails or a reduction stalls."""
        with using_gpu(self._device_id):
            failure = self._wait_for_failure()
            if failure is None:
                return
            self._peer_failure = self._mesh.fail(failure)
            # Aborting frees the communicator, so let a call that is under way return first. No later one will start.
            if self._in_use.acquire(timeout=_ENQUEUE_SECONDS):
                self._in_use.release()
            self._communicator.abort()

    def _wait_for_failure(self) -> PeerFailure | None:
        """Wait for a failed peer, an error in NCCL or a stalled reduction, and return it, or None when the fit ends.

        A peer that sends heartbeats may take any time to reach a reduction. Once all have, the timeout applies.
        """
        heartbeats, timeout, ended, idle_steps = self._mesh.heartbeats, self._mesh.timeout, 0, 0
        while not self._leaving.is_set():
            if failure := heartbeats.find_failure(None, _WATCH_SECONDS):
                return failure
            try:
                self._communicator.check_async_error()
            except (nccl.NcclError, KeyError) as error:  # CuPy has no name for the codes of newer releases
                broken = WorkerLost(f"NCCL has failed on rank {self.rank}: {error}. {NCCL_ADVICE}")
                return heartbeats.find_failure(None, _CAUSE_SECONDS) or PeerFailure(broken)
            if ended != self._ended:
                ended, idle_steps = self._ended, 0
            if ended < self._begun and all(
                heartbeats.has_entered(peer, Route.NCCL, ended + 1) for peer in self._mesh.peers
            ):
                idle_steps += 1
            seconds = timeout if ended else max(timeout, MIN_START_SECONDS)  # the first large one opens connections
            if idle_steps * _WATCH_SECONDS > 1.25 * seconds:  # the heartbeat timeout must fire first
                stall = f"An NCCL reduction on rank {self.rank} has not ended for {seconds:g} s (workerTimeout)"
                return PeerFailure(WorkerLost(f"{stall}, though every worker has reached it. {NCCL_ADVICE}"))
        return None

    def _stop_watching(self) -> None:
        self._leaving.set()
        self._ends.put(None)
        self._watcher.join()
