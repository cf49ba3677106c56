"""Starts NCCL and tries it, so that the workers can still agree on TCP if it does not work."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

import cupy
import numpy as np
from cupy.cuda import nccl

from spark_gbdt.collective.background import in_background
from spark_gbdt.collective.base import NCCL_ADVICE
from spark_gbdt.collective.mesh import Mesh
from spark_gbdt.collective.tcp import TcpCollective
from spark_gbdt.errors import WorkerLost
from spark_gbdt.utils.current_gpu import using_gpu

Result = TypeVar("Result")

MIN_START_SECONDS = 30  # NCCL loads its kernels and searches the topology
_MAX_OPTIONAL_SECONDS = 60  # the longest wait where TCP would do as well
_POLL_SECONDS = 0.05
_TIMEOUT = "did not connect"


class NcclUnusable(Exception):
    """Raised on all workers if NCCL fails on any. The message completes a sentence that ends in "because"."""


def is_available() -> bool:
    """Return whether CuPy can load NCCL."""
    return bool(nccl.available)


def start_communicator(host: TcpCollective, is_required: bool) -> nccl.NcclCommunicator:
    """Return a communicator that has completed a small reduction on every worker. All workers call this together."""
    seconds = max(host.mesh.timeout, MIN_START_SECONDS)
    seconds = seconds if is_required else min(seconds, _MAX_OPTIONAL_SECONDS)
    unique_id, problem = b"", ""
    try:
        unique_id = b"" if host.rank else nccl.get_unique_id()  # each call leaves a thread that listens for the ranks
    except nccl.NcclError as error:
        problem = f"found no usable network interface ({error})"
    _raise_first_problem(host, problem)
    start = _on_this_gpu(partial(nccl.NcclCommunicator, host.size, host.all_gather(unique_id)[0], host.rank))
    try:
        _raise_first_problem(host, _await_step(start, host.mesh, seconds))
        trial = _on_this_gpu(partial(_reduce_one_number, start.result()))  # NCCL connects the GPUs only now
        _raise_first_problem(host, _await_step(trial, host.mesh, seconds))
    except BaseException:
        if start.done() and not start.exception():  # the reduction may still be waiting on the GPU
            end_communicator(start.result().abort, host.mesh)
        raise
    return start.result()


def end_communicator(end: Callable[[], None], mesh: Mesh) -> None:
    """Call a communicator's `destroy` or `abort`, and raise if it hangs."""
    seconds, future = max(mesh.timeout, MIN_START_SECONDS), _on_this_gpu(end)
    if wait([future], seconds).not_done:
        raise WorkerLost(f"NCCL did not end on rank {mesh.rank} in {seconds:g} s (workerTimeout). {NCCL_ADVICE}")
    future.result()


def _reduce_one_number(communicator: nccl.NcclCommunicator) -> None:
    number, stream = cupy.cuda.Memory(np.dtype(np.int64).itemsize), cupy.cuda.Stream(non_blocking=True)
    communicator.allReduce(number.ptr, number.ptr, 1, nccl.NCCL_INT64, nccl.NCCL_SUM, stream.ptr)
    stream.synchronize()


def _await_step(step: Future[Any], mesh: Mesh, seconds: float) -> str:
    """Return how a step of the start has failed, or an empty string. Raise if a peer is lost meanwhile."""
    deadline = time.monotonic() + seconds
    while wait([step], _POLL_SECONDS).not_done:
        if failure := mesh.heartbeats.find_failure(None):
            raise mesh.fail(failure)
        if time.monotonic() > deadline:
            return f"{_TIMEOUT} in {seconds:g} s"
    return f"could not start ({error})" if (error := step.exception()) else ""


def _raise_first_problem(host: TcpCollective, problem: str) -> None:
    """Raise on all workers if any has a problem. A timeout comes last, since it follows from another's error."""
    problems = [(rank, found.decode()) for rank, found in enumerate(host.all_gather(problem.encode())) if found]
    if problems:
        rank, problem = min(problems, key=lambda item: item[1].startswith(_TIMEOUT))
        raise NcclUnusable(f"on rank {rank} NCCL {problem}")


def _on_this_gpu(call: Callable[[], Result]) -> Future[Result]:
    """Run an NCCL call on another thread, since it cannot be interrupted."""
    return in_background(using_gpu(cupy.cuda.runtime.getDevice())(call))
