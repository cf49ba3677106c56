"""The native half of `KernelThreadPool`: a shared job record, and the loop in which threads claim its tasks.

The record, called `queue` in the code, is an int64 array that holds one job at a time. No thread holds the GIL in that
loop, so a job's cost in Python does not depend on how many threads share it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy import ndarray

from spark_gbdt.backends.cpu.runtime.arguments import MAX_WORDS
from spark_gbdt.backends.cpu.runtime.intrinsics import address_of, atomic_add, atomic_read, atomic_write, call_c
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import Kernel, kernel

# Offsets into the job record, in words. It begins with two semaphores: one for unclaimed tasks and one for
# the job's completion. A semaphore is open while its first word is positive. Its other words count the sleeping
# threads, and hold a mutex and a condition variable, for each of which 128 bytes are enough on Linux and macOS.
_SLEEPERS, _MUTEX, _CONDITION, _SEMAPHORE_WORDS = 1, 16, 32, 48
_UNCLAIMED, _FINISHED = 0, _SEMAPHORE_WORDS
_ENTRY, _TASKS, _ERROR, _ARGUMENTS = range(2 * _SEMAPHORE_WORDS, 2 * _SEMAPHORE_WORDS + 4)

# This takes a few tenths of a millisecond: longer than Python takes between two jobs, and less than a network wait.
_YIELDS_BEFORE_SLEEP = 1000
_LEAVE, _SERVE, _OPEN = 0, -1, -2  # commands that `_act` takes instead of a number of tasks

_INT64 = ir.IntType(64)
_ENTRY_TYPE = ir.FunctionType(_INT64, [_INT64.as_pointer(), _INT64, _INT64])  # that of `run` in portable_ir.py


@intrinsic
def _call_entry(typing_context: Any, entry: Any, address: Any, task: Any, tasks: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = builder.inttoptr(values[1], _INT64.as_pointer())
        return builder.call(builder.inttoptr(values[0], _ENTRY_TYPE.as_pointer()), [words, *values[2:]])

    return types.int64(*[types.int64] * 4), generate


@helper
def _wait(queue: ndarray, semaphore: int) -> None:
    """Wait for a semaphore to open, first by yielding and then by sleeping. It may return early.

    Yielding lets threads that have work run when threads outnumber cores.
    """
    for _ in range(_YIELDS_BEFORE_SLEEP):
        if atomic_read(queue, semaphore) > 0:
            return
        call_c("sched_yield", ())
    mutex = address_of(queue, semaphore + _MUTEX)
    call_c("pthread_mutex_lock", (mutex,))
    atomic_add(queue, semaphore + _SLEEPERS, 1)
    if atomic_read(queue, semaphore) <= 0:
        call_c("pthread_cond_wait", (address_of(queue, semaphore + _CONDITION), mutex))
    atomic_add(queue, semaphore + _SLEEPERS, -1)
    call_c("pthread_mutex_unlock", (mutex,))


@helper
def _wake(queue: ndarray, semaphore: int, count: int) -> None:
    """Wake up to `count` sleepers of a semaphore that has opened. A thread not yet counted will see that it is open."""
    sleepers = atomic_read(queue, semaphore + _SLEEPERS)
    if sleepers and count:
        call_c("pthread_mutex_lock", (address_of(queue, semaphore + _MUTEX),))
        call_c("pthread_mutex_unlock", (address_of(queue, semaphore + _MUTEX),))
        if count >= sleepers:
            call_c("pthread_cond_broadcast", (address_of(queue, semaphore + _CONDITION),))
        for _ in range(count if count < sleepers else 0):
            call_c("pthread_cond_signal", (address_of(queue, semaphore + _CONDITION),))


@helper
def _take_tasks(queue: ndarray) -> bool:
    """Claim and run tasks until none is left. Return False if the thread should exit.

    The job is read only after a claim, since it cannot change until that task is done.
    """
    while True:
        unclaimed = atomic_add(queue, _UNCLAIMED, -1)
        if unclaimed <= 0:
            return True
        tasks = queue[_TASKS]
        if tasks == _LEAVE:
            return False
        error = _call_entry(queue[_ENTRY], address_of(queue, _ARGUMENTS), tasks - unclaimed, tasks)
        if error:
            atomic_write(queue, _ERROR, error)
        if atomic_add(queue, _FINISHED, 1) == 0:
            _wake(queue, _FINISHED, 1)


@kernel
def _act(queue: ndarray, tasks: int) -> None:
    """Initialise the record, serve jobs, shut down, or run the posted job, depending on `tasks`.

    These share one kernel, since each would take as long to compile as all do together.
    """
    if tasks == _OPEN:
        for semaphore in range(_UNCLAIMED, _FINISHED + 1, _SEMAPHORE_WORDS):
            call_c("pthread_mutex_init", (address_of(queue, semaphore + _MUTEX), 0))
            call_c("pthread_cond_init", (address_of(queue, semaphore + _CONDITION), 0))
    elif tasks == _SERVE:
        while atomic_read(queue, _UNCLAIMED) <= 0 or _take_tasks(queue):
            _wait(queue, _UNCLAIMED)
    else:
        queue[_TASKS], queue[_FINISHED], queue[_ERROR] = tasks, 1 - tasks, 0
        claims = tasks if tasks != _LEAVE else 1 << 62
        atomic_write(queue, _UNCLAIMED, claims)
        _wake(queue, _UNCLAIMED, claims - 1)
        _take_tasks(queue)
        while atomic_read(queue, _FINISHED) <= 0:
            _wait(queue, _FINISHED)


class JobQueue:
    """A job record, with its mutexes and condition variables initialised."""

    def __init__(self) -> None:
        self.record = np.zeros(_ARGUMENTS + MAX_WORDS, np.int64)
        self._words = self.record[_ARGUMENTS:].ctypes.data
        _act(self.record, _OPEN)

    def run(self, job: Kernel, tasks: int, arguments: tuple) -> None:
        """Post a job and help to run its tasks. Return or raise only when all are done.

        The record borrows the arguments until then, without holding references to them.
        """
        if tasks < 1:
            raise ValueError(f"A job needs a task, but has {tasks}.")
        self.record[_ENTRY] = job.bind(arguments, self._words)
        _act(self.record, int(tasks))
        job.check(self.record[_ERROR])

    def serve(self) -> None:
        """Run tasks on this thread until `shut_down` is called."""
        _act(self.record, _SERVE)

    def shut_down(self) -> None:
        """Make every thread return from `serve`."""
        _act(self.record, _LEAVE)
