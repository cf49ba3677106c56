"""Launches the CPU kernels that compute gradients, rank rows and sum the terms of losses."""

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.cpu import objectives, ranking
from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool, or_empty
from spark_gbdt.backends.state import GradientScaleStats, RankedRows, RowState
from spark_gbdt.utils import exact_math


class CpuLosses:
    """Implements `protocols.LossKernels` on the CPU."""

    def __init__(self, threads: KernelThreadPool) -> None:
        self._threads = threads

    def compute_gradients(self, loss: int, parameter: float, block: RowState, scale_stats: GradientScaleStats) -> None:
        kernel, bins = objectives.GRADIENT_KERNELS[loss], block.bins
        arrays = (block.margins, bins.labels, or_empty(bins.weights), or_empty(bins.offsets), block.gradients)
        self._threads.run_and_tally(kernel, 4 * block.margins.size, scale_stats, np.float32(parameter), *arrays)

    def add_exponents(self, gradients: ndarray, scale_stats: GradientScaleStats) -> None:
        self._threads.run_and_tally(objectives.add_exponents, gradients.size, scale_stats, gradients)

    def sketch_gradients(self, block: RowState, seed: int) -> None:
        tasks = self._threads.count_tasks(block.margins.size)
        self._threads.run(objectives.sketch_gradients, tasks, block.gradients, seed)

    def add_terms(self, terms: ndarray, buckets: ndarray) -> None:
        self._threads.run_and_sum(objectives.add_terms, len(terms), buckets, terms.view(np.int64))

    def logarithms(self, values: ndarray) -> ndarray:
        return exact_math.log(values)

    def rank_rows(self, scores: ndarray, firsts: ndarray, ends: ndarray, longest: int) -> ndarray:
        order, tasks = np.empty(len(scores), np.int64), self._threads.count_small_tasks(20 * len(scores))
        self._threads.run(ranking.rank_rows, tasks, scores, firsts, ends, order, np.empty_like(order))
        return order

    def pair_gradients(self, rows: RankedRows, discounts: ndarray, truncation: int) -> ndarray:
        sums = np.empty((3, len(rows.scores)))
        tasks = self._threads.count_small_tasks(100 * sums.size)
        self._threads.run(ranking.pair_gradients, tasks, *rows, discounts, truncation, sums)
        return sums
