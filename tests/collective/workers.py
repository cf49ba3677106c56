"""Runs one function on several workers that are joined by a real collective."""

import multiprocessing
import os
import queue
import secrets
import threading
import time
import traceback
from functools import partial

from spark_gbdt.collective import bootstrap as connect_module
from spark_gbdt.collective.bootstrap import connect
from spark_gbdt.errors import WorkerLost


def run_in_threads(size, work, timeout=60):
    """Call `work(collective)` on `size` threads joined over TCP. Return the results by rank, or raise the first error.

    `timeout` is the seconds that a worker may be silent. The whole run may take ten times as long.
    """
    errors = []

    def worker(rank, join):
        with join(timeout=timeout, transport="tcp") as collective:
            try:
                return work(collective)
            except BaseException as error:
                errors.append(error)  # before the peers hear of it
                raise

    outcomes = outcomes_in_threads(size, worker, seconds=10 * timeout)
    errors += [outcome for outcome in outcomes if isinstance(outcome, BaseException)]
    if errors:
        raise errors[0]
    return outcomes


def outcomes_in_threads(size, worker, seconds=60):
    """Call `worker(rank, join)` on `size` threads, and return what each returned or raised.

    `join` is `connect` with its arguments filled in, any of which the worker may replace.
    """
    inboxes = [queue.Queue() for _ in range(size)]
    secret = secrets.token_bytes(32)
    outcomes = [TimeoutError(f"Rank {rank} was still running after {seconds} s.") for rank in range(size)]

    def run(rank):
        try:
            outcomes[rank] = worker(rank, _joiner(rank, inboxes, secret, seconds))
        except BaseException as error:
            outcomes[rank] = error

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return list(outcomes)


def run_nccl_ranks(size, work, timeout=120, certificate=None):
    """Call `work(collective)` in `size` processes on GPU 0. Return the results by rank, or raise the first error.

    `work` and its results are pickled. Processes that still run after `timeout` seconds are killed.
    """
    reports = _run_processes(size, work, timeout, certificate=certificate)
    failures = [(when, outcome) for when, outcome in reports if isinstance(outcome, BaseException)]
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    return [outcome for _, outcome in reports]


def outcomes_of_nccl_ranks(size, work, timeout=120, silence=None, prepare=None):
    """Like `run_nccl_ranks`, but return what each rank returned or raised. `silence` is the collective's timeout.

    Each process first calls `prepare(rank)`, which returns further arguments of `connect`.
    """
    return [outcome for _, outcome in _run_processes(size, work, timeout, silence, prepare=prepare)]


def _joiner(rank, inboxes, secret, timeout):
    def exchange(message):
        for inbox in inboxes:
            inbox.put((rank, message))
        return [message for _, message in sorted(inboxes[rank].get(timeout=timeout) for _ in inboxes)]

    return partial(
        connect, rank=rank, size=len(inboxes), exchange=exchange, secret=secret, host="127.0.0.1", timeout=timeout
    )


def _run_processes(size, work, timeout, silence=None, certificate=None, prepare=None):
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    inboxes = [context.Queue() for _ in range(size)]
    secret = secrets.token_bytes(32)
    processes, receivers = [], []
    try:
        for rank in range(size):
            receiver, sender = context.Pipe(duplex=False)
            arguments = rank, inboxes, secret, certificate, timeout, silence, prepare, work, sender
            process = context.Process(target=_nccl_rank, args=arguments)
            with sender:
                process.start()
            processes.append(process)
            receivers.append(receiver)
        deadline = time.monotonic() + timeout
        reports = []
        for rank, receiver in enumerate(receivers):
            reports.append(_read_report(rank, receiver, deadline))
            if isinstance(reports[-1][1], WorkerLost):  # the others may be frozen
                deadline = min(deadline, time.monotonic() + 3)
        return reports
    finally:
        for process, receiver in zip(processes, receivers, strict=True):
            process.join(5)
            process.kill()
            process.join()
            receiver.close()


def _read_report(rank, receiver, deadline):
    if not receiver.poll(max(deadline - time.monotonic(), 0)):
        return time.monotonic(), TimeoutError(f"Rank {rank} did not finish in time.")
    try:
        return receiver.recv()
    except EOFError:
        return time.monotonic(), ChildProcessError(f"Rank {rank} died without a result.")


def _nccl_rank(rank, inboxes, secret, certificate, timeout, silence, prepare, work, sender):
    # NCCL refuses two ranks on one GPU, unless it takes them for separate hosts.
    os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    connect_module._identify_host = lambda: "one host"  # as they really are
    failed_at = None
    try:
        import cupy

        import spark_gbdt.collective.nccl  # noqa: F401, as loading NCCL would stop the beats for a short silence

        cupy.cuda.Device(0).use()
        arguments = {"transport": "nccl", "gpu": "GPU-0", "timeout": silence or timeout, "certificate": certificate}
        with _joiner(rank, inboxes, secret, timeout)(**arguments | (prepare(rank) if prepare else {})) as collective:
            try:
                result = work(collective)
            except BaseException:
                failed_at = time.monotonic()  # before the peers hear of it
                raise
        sender.send((time.monotonic(), result))
    except BaseException as error:
        traceback.print_exc()  # a traceback does not survive pickling
        sender.send((failed_at or time.monotonic(), error))
