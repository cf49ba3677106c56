"""The exceptions that this library raises on purpose."""

import difflib
from collections.abc import Iterable


class GBDTError(Exception):
    """The base class of this library's exceptions."""


class SettingError(GBDTError, ValueError):
    """A parameter is unknown, out of range, or in conflict with another."""


class DataError(GBDTError, ValueError):
    """The input cannot be trained on or scored."""


class DeviceError(GBDTError, RuntimeError):
    """The GPU that was asked for cannot be used."""


class WorkerError(GBDTError, RuntimeError):
    """A worker failed, stopped responding or could not be reached."""


class WorkerLost(WorkerError):
    """A worker was lost through no fault of the data or the settings, so another attempt may succeed."""


class OutOfMemoryError(WorkerError, MemoryError):
    """A step of a fit, of scoring or of an export needed more memory than there is."""


class OutOfGpuMemoryError(OutOfMemoryError, DeviceError):
    """The memory that ran out was that of a GPU."""


class ModelFileError(GBDTError, ValueError):
    """Stored bytes are not a model that this release can read."""


class UnsupportedScan(Exception):
    """A direct read cannot prove that it returns the same rows as Spark, so Spark computes them instead.

    The message gives the reason as a clause, such as "the input is cached".
    """


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the known name that is nearest to `name`, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
