"""Runs a kernel's tasks on threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy import ndarray

from spark_gbdt.sparse import SparseMatrix
from spark_gbdt.state import Magnitudes

# Waking a thread costs about as much as this many simple steps, such as adding one row to one column's histogram.
_LEAST_STEPS_PER_TASK = 100_000


class Threads:
    """Its own, not Numba's: those are shared by the whole process, and survive neither fork nor two fits."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "spark-gbdt")

    def close(self) -> None:
        self._pool.shutdown()

    def tasks(self, steps: int) -> int:
        return max(1, min(self._count, int(steps) // _LEAST_STEPS_PER_TASK))

    def run(self, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        others = [self._pool.submit(kernel, task, tasks, *arguments) for task in range(1, tasks)]
        kernel(0, tasks, *arguments)
        for other in others:
            other.result()

    def summed(self, kernel: Callable[..., None], steps: int, total: ndarray, *arguments: Any) -> None:
        """For a kernel whose last argument is its task's own zeroed copy of `total`."""
        parts = np.zeros((self.tasks(steps), *total.shape), total.dtype)
        self.run(kernel, len(parts), *arguments, parts)
        total += parts.sum(axis=0)

    def tallied(self, kernel: Callable[..., None], steps: int, magnitudes: Magnitudes, *arguments: Any) -> None:
        """For a kernel whose last two arguments hold its task's own zeroed `magnitudes`."""
        tasks = self.tasks(steps)
        totals, largest = (np.zeros((tasks, *array.shape), np.int64) for array in vars(magnitudes).values())
        self.run(kernel, tasks, *arguments, totals, largest)
        magnitudes.totals[:] += totals.sum(axis=0)
        np.maximum(magnitudes.largest, largest.max(axis=0), out=magnitudes.largest)


def read_only(matrix: ndarray) -> ndarray:
    """Numba compiles a kernel anew for read-only arrays. Making every matrix one halves the variants."""
    view = matrix.view()
    view.flags.writeable = False
    return view


def compressed(matrix: SparseMatrix) -> Iterator[ndarray]:
    return map(read_only, (matrix.starts, matrix.features, matrix.values))


def or_empty(by_row: ndarray | None) -> ndarray:
    """Kernels take no weights as weights of 1, and no offsets as offsets of 0."""
    return np.empty(0, np.float32) if by_row is None else by_row
