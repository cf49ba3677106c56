"""Loads cuDF on a worker, limits the memory that its rows take, and records why any rows fell back to PyArrow."""

import sys
import threading
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from spark_gbdt.backends.cuda.cudf_source import CudfFallback
from spark_gbdt.features.roles import Roles
from spark_gbdt.utils.memory import free_host_bytes

# The fraction of free GPU memory that decoded rows may take. The rest must hold a second form of the same rows, and
# then their bins.
_SHARE_OF_GPU = 0.25
_EXACT_SHARE_OF_GPU = 0.35  # the further fraction for the exact values of rounded columns, which encoding frees
_SHARE_OF_HOST = 0.15  # the fraction of free host memory for those rows' other columns, which cannot spill

_TABLES = "spark_gbdt.backends.cuda.cudf_tables"
_MAX_REASONS = 3


def needs_host(name: str, has_slots: bool, roles: Roles) -> bool:
    """Return whether cuDF must leave a numeric column to the host, as it must any that may hold categories."""
    return (
        name in roles.categorical
        or name in roles.host_columns
        or (has_slots and not set(roles.categorical) <= set(roles.features))
    )


def import_cudf_early() -> None:
    """Start importing cuDF on a thread, so that it overlaps opening the GPU, loading kernels and connecting workers."""

    def load() -> None:
        with suppress(CudfFallback):  # the worker gets the same error later, and reports it
            Decoder().load_cudf()

    if _TABLES not in sys.modules and find_spec("pylibcudf"):
        threading.Thread(target=load, name="import of cuDF").start()


class CudfBudget:
    """The memory that is left for rows that cuDF decodes. Rows beyond it go to PyArrow, since those can spill."""

    def __init__(self, free_gpu_bytes: int) -> None:
        self.gpu_bytes, self.host_bytes = _SHARE_OF_GPU * free_gpu_bytes, _SHARE_OF_HOST * free_host_bytes()
        self.exact_bytes = _EXACT_SHARE_OF_GPU * free_gpu_bytes

    @property
    def shortage(self) -> str | None:
        """The reason to fall back if any budget is overdrawn, and otherwise None."""
        if min(self.gpu_bytes, self.exact_bytes) < 0:
            return "the rows may not fit in the GPU's memory"
        return "the other columns may have to spill" if self.host_bytes < 0 else None


class Decoder:
    """Gives access to cuDF, and records how many feature columns it decoded and why any rows fell back to PyArrow."""

    def __init__(self) -> None:
        self._counts: set[int] = set()  # the distinct numbers of feature columns that cuDF decoded
        self._features = 0
        self._reasons: dict[str, None] = {}  # an ordered set of the reasons for falling back

    def load_cudf(self) -> Any:
        """Import and return the module `backends.cuda.cudf_tables`, or raise `CudfFallback`."""
        if not find_spec("pylibcudf"):
            raise CudfFallback("pylibcudf is not installed")
        try:
            return import_module(_TABLES)
        except Exception as error:  # a library that does not suit the driver fails in many ways
            raise CudfFallback(f"pylibcudf cannot be imported ({' '.join(str(error).split())})") from None

    def note_device(self, columns: int, of_features: int) -> None:
        """Record that cuDF decoded `columns` of the `of_features` feature columns for some rows."""
        self._counts.add(columns)
        self._features = of_features

    def note_host(self, reason: object) -> None:
        """Record why PyArrow decoded all columns of some rows."""
        self._reasons[str(reason)] = None

    @property
    def name(self) -> str:
        """The decoder to report: "cudf" if it decoded any rows, and otherwise "pyarrow"."""
        return "cudf" if self._counts else "pyarrow"

    @property
    def reason(self) -> str:
        """A description of what cuDF decoded, and of why PyArrow decoded the remaining rows."""
        reasons = "; ".join(list(self._reasons)[:_MAX_REASONS])
        if not self._counts:
            return reasons or "the worker has no rows"
        counts = " to ".join(map(str, sorted({min(self._counts), max(self._counts)})))
        taken = f"cuDF takes {counts} of the {self._features} feature column(s)"
        return f"{taken}, but PyArrow took some rows whole: {reasons}" if reasons else taken
