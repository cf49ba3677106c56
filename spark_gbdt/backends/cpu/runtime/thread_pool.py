"""Runs the tasks of `parallel` kernels on a back end's threads, and converts arrays to the forms that they take."""

import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.cpu.runtime.job_queue import JobQueue
from spark_gbdt.backends.cpu.runtime.kernel import Kernel
from spark_gbdt.backends.state import GradientScaleStats
from spark_gbdt.utils.sparse import SparseMatrix

# Sharing a job costs about as much as this many simple steps, such as adding one row to one column's histogram.
_MIN_STEPS_PER_TASK = 20_000
_MIN_STEPS_PER_SMALL_TASK = 400_000
_MAX_TASKS_PER_THREAD = 4


class KernelThreadPool:
    """A pool that runs kernels without the GIL, on `count` threads including the caller's.

    Threads start on demand. Numba's threads are not used, because the whole process shares them, and they survive
    neither a fork nor two fits at once.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._open()

    def _open(self) -> None:
        self._process, self._queue, self._lock = os.getpid(), JobQueue(), threading.Lock()
        self._threads: list[threading.Thread] = []
        self._shut_down = weakref.finalize(self, _shut_down, self._process, self._queue, self._threads, self._lock)

    def close(self) -> None:
        """Stop the threads and wait for them to exit."""
        self._shut_down()

    def count_tasks(self, steps: int) -> int:
        """Return how many tasks to divide `steps` simple steps into, at most one for each thread."""
        return max(1, min(self._count, int(steps) // _MIN_STEPS_PER_TASK))

    def count_small_tasks(self, steps: int) -> int:
        """Like `count_tasks`, but give a large job several for each thread, so that a slow task delays no other."""
        per_thread = min(int(steps) // (self._count * _MIN_STEPS_PER_SMALL_TASK), _MAX_TASKS_PER_THREAD)
        return self._count * per_thread if per_thread and self._count > 1 else self.count_tasks(steps)

    def run(self, kernel: Kernel, tasks: int, *arguments: Any) -> None:
        """Call `kernel(task, tasks, *arguments)` for every task, and wait for all. Jobs run one at a time."""
        if self._process != os.getpid():  # a fork copies no threads, and may copy their locks while they are held
            self._open()
        with self._lock:
            if not self._shut_down.alive:
                raise RuntimeError("The back end is closed.")
            while len(self._threads) + 1 < min(tasks, self._count):
                thread = threading.Thread(target=self._queue.serve, name="spark-gbdt", daemon=True)
                thread.start()
                self._threads.append(thread)
            self._queue.run(kernel, tasks, arguments)

    def run_and_sum(self, kernel: Kernel, steps: int, total: ndarray, *arguments: Any) -> None:
        """Run a kernel whose last argument has a zeroed copy of `total` for each task, and add those to `total`."""
        parts = np.zeros((self.count_tasks(steps), *total.shape), total.dtype)
        self.run(kernel, len(parts), *arguments, parts)
        total += parts.sum(axis=0)

    def run_and_tally(self, kernel: Kernel, steps: int, scale_stats: GradientScaleStats, *arguments: Any) -> None:
        """Run a kernel whose last two arguments have zeroed `totals` and `largest` by task, and merge them in."""
        tasks = self.count_small_tasks(steps)
        totals, largest = (np.zeros((tasks, *array.shape), np.int64) for array in vars(scale_stats).values())
        self.run(kernel, tasks, *arguments, totals, largest)
        scale_stats.totals[:] += totals.sum(axis=0)
        np.maximum(scale_stats.largest, largest.max(axis=0), out=scale_stats.largest)


def _shut_down(process: int, queue: JobQueue, threads: list[threading.Thread], lock: threading.Lock) -> None:
    """Stop and join the pool's threads, unless this is a forked child, which does not have them."""
    if process == os.getpid():
        with lock:  # at exit a daemon thread may still be posting jobs
            queue.shut_down()
        for thread in threads:
            # Garbage collection may call this in a thread that is starting.
            if thread is not threading.current_thread():
                thread.join()


def csr_arrays(matrix: SparseMatrix) -> tuple[ndarray, ndarray, ndarray]:
    """Return a sparse matrix's CSR arrays: the row starts, the features and the values."""
    return matrix.starts, matrix.features, matrix.values


def or_empty(by_row: ndarray | None) -> ndarray:
    """Replace None by an empty array. Kernels treat empty weights as 1, and empty offsets as 0."""
    return np.empty(0, np.float32) if by_row is None else by_row
