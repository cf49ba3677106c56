"""The part of the CPU back end that scores. It imports no Numba, so a process that only scores starts quickly."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy import float32, ndarray

from spark_gbdt.cpu.predict import add_trees
from spark_gbdt.records import LEAST_EXPONENT
from spark_gbdt.state import PackedForest

_LEAST_WALKS_PER_THREAD = 50_000  # of one row through one tree; fewer take less time than starting the thread
_TILE = 1 << 15  # margins whose intermediate arrays stay in the cache


class CpuPredictor:
    xp: Any = np

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def to_device(self, array: ndarray) -> ndarray:
        return array

    def predict_margins(self, forest: PackedForest, matrix: ndarray) -> ndarray:
        margins = np.tile(forest.base_margins, (len(matrix), 1))
        tasks = max(1, min(self._threads, len(matrix) * len(forest.roots) // _LEAST_WALKS_PER_THREAD))
        with ThreadPoolExecutor(tasks, "spark-gbdt") as pool:
            others = [pool.submit(add_trees, task, tasks, forest, matrix, margins) for task in range(1, tasks)]
            add_trees(0, tasks, forest, matrix, margins)
            for other in others:
                other.result()
        return margins

    def probabilities(self, margins: ndarray) -> ndarray:
        link, out = _logistic if margins.shape[1] == 1 else _softmax, np.empty_like(margins)
        step = max(1, _TILE // margins.shape[1])
        for first in range(0, len(margins), step):
            out[first : first + step] = link(margins[first : first + step])
        return out


def _logistic(margins: ndarray) -> ndarray:
    odds = _exponential(-np.abs(margins))
    larger = 1 / (1 + odds)
    return np.where(margins >= 0, larger, odds * larger)


def _softmax(margins: ndarray) -> ndarray:
    with np.errstate(over="ignore"):  # an infinite difference is as good as any below LEAST_EXPONENT
        weights = _exponential(margins - margins.max(axis=1, keepdims=True))
    return weights / np.cumsum(weights, axis=1)[:, -1:]  # `sum` would not add in the GPU's order


def _exponential(x: ndarray) -> ndarray:
    """`objectives.exponential` for an array, with the same float32 operations."""
    x = np.maximum(x, float32(LEAST_EXPONENT))
    twos = np.rint(x * float32(1.44269504))
    rest = (x - twos * float32(0.693359375)) + twos * float32(2.12194440e-4)
    series = np.full_like(x, 1 / 5040)
    for coefficient in (1 / 720, 1 / 120, 1 / 24, 1 / 6, 0.5, 1, 1):
        series *= rest
        series += float32(coefficient)
    return series * ((twos.astype(np.int32) + 127) << 23).view(float32)
