"""Compiles and loads in the background what a fit on a GPU will need."""

from importlib.util import find_spec

import cupy
import numpy as np

from spark_gbdt.backends.cuda import cudf_source
from spark_gbdt.backends.cuda.launcher import compile_in_background, run_in_background
from spark_gbdt.backends.cuda.source import EARLY, FILES, OPTIONS
from spark_gbdt.backends.expected_work import ExpectedWork


def warm_up(device: int, work: ExpectedWork) -> None:
    """Start a thread for each piece of work that has not been started in this process."""
    compile_in_background(device, list_files(work))
    run_in_background(device, "sorts", _load_sorts)
    run_in_background(device, "cudf_tables.cu", _compile_for_cudf)
    if work.has_categories:
        run_in_background(device, "searches", _load_searches)


def list_files(work: ExpectedWork) -> list[str]:
    """Return the kernel files that this fit is expected to use."""
    settings = work.settings
    may_fit_leaves = (
        settings.boosting_type == "ordered"
        or settings.leaf_estimation_iterations > 1
        or settings.vector_leaves
        or settings.objective in ("quantile", "absolute")
        or bool(settings.monotone_constraints)
    )
    is_used = {
        "tree/oblivious.cu": settings.grow_policy == "oblivious" or work.is_automatic,
        "tree/leaves.cu": may_fit_leaves or settings.refit,
        "ranking.cu": work.task == "ranking",
        "scoring/predict.cu": settings.refit,
    }
    return [file for file, when in FILES.items() if is_used.get(file, when == EARLY)]


def _load_sorts() -> None:
    """Sort once, which loads CuPy's compiled sorts into the GPU."""
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        cupy.zeros(2, np.int64).sort()
        stream.synchronize()
        pool.free_all_blocks()


def _load_searches() -> None:
    """Load the kernels that search for copies and for combinations, which run on the CPU for both back ends."""
    from spark_gbdt.backends.cpu import combining, pairing

    for kernel in (*pairing.KERNELS, *combining.KERNELS):
        kernel.load_shipped(())


def _compile_for_cudf() -> None:
    """Put the kernel that reads cuDF's columns in CuPy's cache, without the seconds that importing cuDF takes."""
    if find_spec("pylibcudf"):
        cupy.RawModule(code=cudf_source.program(), options=OPTIONS).compile()
