"""The part of the CPU back end that scores. Only SHAP values need Numba, so other processes start quickly."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy import float32, ndarray

from spark_gbdt.backends.cpu.scoring.predict import add_trees
from spark_gbdt.backends.records import MIN_EXPONENT
from spark_gbdt.backends.state import PackedForest, ShapWalk

_MIN_STEPS_PER_TASK = 100_000  # waking a thread costs about as much as this many simple steps
_STEPS_PER_ITEM = 2  # the cost in simple steps of one margin, or of one row's descent through one tree
_TILE = 1 << 15  # margins whose intermediate arrays stay in the cache
_SERIES = [float32(1 / math.factorial(order)) for order in range(7, -1, -1)]


class Threads:
    """A pool of `count` Python threads, including the caller's, for functions that release the GIL."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._pool = ThreadPoolExecutor(max(count - 1, 1), "spark-gbdt")

    def close(self) -> None:
        """Stop the threads and wait for them to exit."""
        self._pool.shutdown()

    def count_tasks(self, steps: int) -> int:
        """Return how many tasks to divide `steps` simple steps into, at most one for each thread."""
        return max(1, min(self._count, int(steps) // _MIN_STEPS_PER_TASK))

    def run(self, kernel: Callable[..., None], tasks: int, *arguments: Any) -> None:
        """Call `kernel(task, tasks, *arguments)` for every task, and wait for all. The caller runs task 0."""
        futures = [self._pool.submit(kernel, task, tasks, *arguments) for task in range(1, tasks)]
        kernel(0, tasks, *arguments)
        for future in futures:
            future.result()


class CpuPredictor:
    """Implements `devices.Predictor` on the CPU."""

    xp: Any = np

    def __init__(self, threads: Threads) -> None:
        self._run, self._count_tasks = threads.run, threads.count_tasks

    def to_device(self, array: ndarray) -> ndarray:
        return array

    def predict_margins(self, forest: PackedForest, matrix: ndarray) -> ndarray:
        margins = np.tile(forest.base_margins, (len(matrix), 1))
        self._run(
            add_trees, self._count_tasks(_STEPS_PER_ITEM * len(matrix) * len(forest.roots)), forest, matrix, margins
        )
        return margins

    def shap_values(self, forest: PackedForest, walk: ShapWalk, matrix: ndarray) -> ndarray:
        from spark_gbdt.backends.cpu.scoring.shap import add_shap_values

        totals = np.zeros((len(forest.base_margins), walk.players, len(matrix)), float32)
        tasks = min(self._count_tasks(len(matrix) * len(walk.visits)), max(len(matrix), 1))
        self._run(add_shap_values, tasks, forest, walk, matrix.T, totals)
        return totals.transpose(2, 0, 1)

    def probabilities(self, margins: ndarray) -> ndarray:
        if margins.size == 1:  # NumPy's scalars are several times faster than its arrays
            return _logistic(margins[0, 0]).reshape(1, 1)
        out = np.empty_like(margins)
        self._run(_write_probabilities, self._count_tasks(_STEPS_PER_ITEM * margins.size), margins, out)
        return out


def _write_probabilities(task: int, tasks: int, margins: ndarray, out: ndarray) -> None:
    link, step = _logistic if margins.shape[1] == 1 else _softmax, max(1, _TILE // margins.shape[1])
    for first in range(task * step, len(margins), tasks * step):
        out[first : first + step] = link(margins[first : first + step])


def _logistic(margins: ndarray) -> ndarray:
    odds = _exponential(-np.abs(margins))
    larger = float32(1) / (float32(1) + odds)
    return np.where(margins >= 0, larger, odds * larger)


def _softmax(margins: ndarray) -> ndarray:
    with np.errstate(over="ignore"):  # an infinite difference is as good as any below MIN_EXPONENT
        weights = _exponential(margins - margins.max(axis=1, keepdims=True))
    return weights / np.cumsum(weights, axis=1)[:, -1:]  # `sum` would not add in the GPU's order


def _exponential(x: ndarray) -> ndarray:
    """Compute `objectives.exponential` for an array, with the same float32 operations."""
    x = np.maximum(x, float32(MIN_EXPONENT))
    twos = np.rint(x * float32(1.44269504))
    rest = (x - twos * float32(0.693359375)) + twos * float32(2.12194440e-4)
    series = rest * _SERIES[0] + _SERIES[1]
    for coefficient in _SERIES[2:]:
        series *= rest
        series += coefficient
    return series * ((twos.astype(np.int32) + np.int32(127)) << np.int32(23)).view(float32)
