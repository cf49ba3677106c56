"""Turns a failed allocation into an error that says which step ran out of memory, and what to do about it."""

from collections.abc import Iterator
from contextlib import contextmanager

from spark_gbdt.errors import GBDTError, OutOfGpuMemoryError, OutOfMemoryError

_FEWER_VALUES = "Use fewer rows or features"
# By step: what it does, and what makes it need less.
_STEPS = {
    "fit": ("training", _FEWER_VALUES),
    "read": ("reading the rows", _FEWER_VALUES),
    "statistics": ("computing the target statistics", "Lower max_combinations or max_categories"),
    "features": ("looking for derived features", "Set derive_features to False"),
    "sketch": ("finding the bins' cuts", "Use fewer features or bins"),
    "trials": ("running the trials", "Set max_iter"),
    "bin": ("binning the rows", _FEWER_VALUES),
    "boost": ("growing the trees", "Use fewer rows, outputs or bins, less depth, or a lower max_memory_in_mb"),
    "score": ("scoring", "Score fewer rows at a time"),
    "export": ("exporting the model", "Export a model with fewer features, categories or trees"),
}


def make_memory_error(error: MemoryError, step: str) -> OutOfMemoryError:
    """Return this library's error for one that Python, NumPy, Arrow or CuPy raised in a step of `_STEPS`."""
    (doing, remedy), detail = _STEPS[step], f" ({str(error).rstrip('.')})" if str(error) else ""
    in_spark = "lower spark.sql.execution.arrow.maxRecordsPerBatch" if step == "score" else "raise numWorkers"
    if type(error).__module__.startswith("cupy"):
        return OutOfGpuMemoryError(
            f"The GPU ran out of memory while {doing}{detail}. {remedy}, or use device 'cpu'. In Spark, {in_spark}."
        )
    return OutOfMemoryError(
        f"The process ran out of memory while {doing}{detail}. {remedy}, or give it more memory. "
        f"In Spark, {in_spark}, or give the executors more memory outside the heap."
    )


@contextmanager
def explain_memory_errors(step: str) -> Iterator[None]:
    """Replace a MemoryError in the enclosed block by that of `make_memory_error`."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, GBDTError):
            raise
        raise make_memory_error(error, step) from error
