"""Runs the tasks of scoring on Python's threads, which need no Numba, and prepares arrays for any kernel."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy import ndarray

from spark_gbdt.sparse import SparseMatrix

# Waking a thread costs about as much as this many simple steps.
_LEAST_STEPS_PER_TASK = 100_000


class Threads:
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
