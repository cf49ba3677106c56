"""The kernel that sorts each query's rows by score."""

import numpy as np

from spark_gbdt.backends.cpu.backend import CpuBackend


def test_the_cpu_sorts_queries_of_every_size_stably_with_nan_last():
    sizes = np.array([*range(1, 70), 255, 256, 257, 1025, 5000])
    ends, queries = np.repeat(sizes.cumsum(), sizes), np.repeat(np.arange(len(sizes)), sizes)
    values = np.array([np.nan, -np.inf, np.inf, -0.0, *range(20)], np.float32)
    scores = np.random.default_rng(0).choice(values, len(ends))
    with CpuBackend(2) as backend:
        order = backend.losses.rank_rows(scores, ends - sizes[queries], ends, sizes.max())
    assert np.array_equal(order, np.lexsort((-scores, queries)))
