"""Compiles the kernels that a fit will probably use on another thread, while its rows are still being read."""

import threading
from collections.abc import Iterator

from spark_gbdt.backends import records
from spark_gbdt.backends.cpu import binning, combining, objectives, pairing, ranking, sampling
from spark_gbdt.backends.cpu.runtime.kernel import Kernel
from spark_gbdt.backends.cpu.tree import categorical, histograms, nodes, oblivious, partition, splits, update_margins
from spark_gbdt.backends.expected_work import ExpectedWork, start_early
from spark_gbdt.params.objectives import OBJECTIVES

_USUAL_OBJECTIVES = {"classification": "logistic", "regression": "squared", "ranking": "lambdarank"}
# A kernel's usual variant reads the matrix of a table, which is in Fortran order, or lacks an optional array.
_USUAL_ARGUMENTS = ("float32[2F]", "None")


def compile_early(work: ExpectedWork) -> threading.Thread:
    """Start compiling, and return the thread. A failure is only logged, because the fit meets it again."""

    def compile_all() -> None:
        for kernel in _list_kernels(work):
            kernel.load_shipped(_USUAL_ARGUMENTS)

    return start_early("compile", compile_all)


def _list_kernels(work: ExpectedWork) -> Iterator[Kernel]:
    """Yield the kernels in the order in which a fit first calls them."""
    settings = work.settings
    if work.has_categories or work.is_automatic:
        yield from (sampling.hash_values, *pairing.KERNELS, *combining.KERNELS)
    yield from (binning.count_buckets, binning.bin_rows, objectives.add_terms)
    name = _USUAL_OBJECTIVES.get(work.task or "") if settings.objective == "auto" else settings.objective
    if name in OBJECTIVES:
        if loss := OBJECTIVES[name].kernel:
            yield objectives.GRADIENT_KERNELS[getattr(records, loss)]
        else:
            yield from (ranking.rank_rows, ranking.pair_gradients, objectives.add_exponents)
    yield from (sampling.count_sizes, nodes.start_tree, histograms.start_rows)
    yield from (histograms.plan, histograms.build, histograms.add_spares, nodes.sum_root)
    if settings.grow_policy == "oblivious" or work.is_automatic:
        yield from (oblivious.score_level, oblivious.choose_level_split, oblivious.apply_level_split)
    if settings.grow_policy != "oblivious":
        yield from (splits.search, *[categorical.search] * work.has_categories, splits.choose)
    yield from (nodes.split_nodes, partition.tabulate_splits, partition.partition)
    yield from (partition.plan_collecting, partition.collect, update_margins.apply_lists)
    if work.has_validation or work.is_automatic or settings.randomizes_rows:
        yield update_margins.walk
    if settings.grow_policy == "leafwise":
        yield from (nodes.prune, nodes.drop_pruned)
