"""Measures the host memory that is left to this process, and allocates on disk what does not fit."""

import math
import mmap
import os
import resource
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from spark_gbdt.errors import OutOfMemoryError
from spark_gbdt.utils import cgroups

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

_limits: list[Callable[[], int]] = []
_mapped_files: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class SpillFolder:
    """The folder for rows that do not fit in memory, and whether its files must be encrypted."""

    path: str = field(default_factory=tempfile.gettempdir)
    is_encrypted: bool = False
    on_use: Callable[[], None] = lambda: None  # called whenever a file is made there


def free_host_bytes() -> int:
    """Return the bytes that this process can still allocate, under all limits on it and on its machine."""
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES
    words = Path("/proc/meminfo").read_text().split()
    return max(0, min([int(words[words.index("MemAvailable:") + 1]) * 1024, *_under_limits()]))


@contextmanager
def limit_memory(measure_free_bytes: Callable[[], int]) -> Iterator[None]:
    """Make `free_host_bytes` heed a limit that the system does not show, for as long as the block lasts."""
    _limits.append(measure_free_bytes)
    try:
        yield
    finally:
        _limits.remove(measure_free_bytes)


def mapped_file_bytes(shape: tuple[int, ...], folder: SpillFolder) -> np.ndarray:
    """Return a uint8 array in a nameless file, of which the system caches as much as it can.

    The system writes such a file unencrypted. So where spill files must be encrypted, this is an error.
    """
    size = math.prod(shape)
    if folder.is_encrypted:
        raise OutOfMemoryError(
            f"A worker has no memory for {size:,} more bytes of its rows' bins or category statistics. They cannot "
            "go to disk while spark.io.encryption.enabled is on, because a memory-mapped file is not encrypted. "
            "Use more workers, or give the executors more memory outside the heap."
        )
    # Writing to a mapped file on a full disk kills the process.
    if (free := shutil.disk_usage(folder.path).free) < size:
        raise spill_error(folder.path, f"the bins need {size:,} bytes, and it has {free:,}")
    folder.on_use()
    with tempfile.TemporaryFile(dir=folder.path) as file:
        file.truncate(max(size, 1))
        mapping = mmap.mmap(file.fileno(), 0)
    _mapped_files[id(mapping)] = mapping
    return np.frombuffer(mapping, np.uint8, size).reshape(shape)


def release_mapped_files(is_needed: Callable[[], bool]) -> None:
    """Take the pages of `mapped_file_bytes` out of this process's resident memory. Their content stays as it is."""
    # `valuerefs` copies in one step, while another thread may be adding a file.
    mappings = [mapping for reference in _mapped_files.valuerefs() if (mapping := reference()) is not None]
    if mappings and is_needed():
        for mapping in mappings:
            mapping.madvise(mmap.MADV_DONTNEED)


def spill_error(folder: str, reason: object) -> OutOfMemoryError:
    """Return the error for rows that fit neither in memory nor in the spill folder."""
    return OutOfMemoryError(
        f"The rows do not fit in memory, and cannot spill to {folder}: {reason}. "
        "Use more workers, or point spark.local.dir or TMPDIR at a larger disk."
    )


def _under_limits() -> Iterator[int]:
    """Yield the bytes that are left under each resource limit, each cgroup limit and each `limit_memory`."""
    pages = Path("/proc/self/statm").read_text().split()
    # `spark.executor.pyspark.memory` sets the first of these.
    for rlimit, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        limit = resource.getrlimit(rlimit)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - int(used) * PAGE_BYTES
    yield from cgroups.free_bytes()
    yield from (measure() for measure in _limits)


def count_bytes(value: Any) -> int:
    """Return the size of an array, a batch or a table."""
    try:
        return int(value.nbytes)
    except TypeError:  # PyArrow 18 cannot measure the string views that Polars gives, but only their whole buffers
        return int(value.get_total_buffer_size())
