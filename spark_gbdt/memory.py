"""How much more memory this process may take, and room on disk for what does not fit."""

import math
import os
import resource
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from spark_gbdt.errors import WorkerError

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_CGROUP_ROOT, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller's name, which is empty in version 2: the limit, the usage, and the part of it that is page cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


def free_host_bytes() -> int:
    """The least of what the machine, the container and the process's limits leave."""
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    return max(0, min([_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024, *_under_limits()]))


def mapped_file_bytes(shape: tuple[int, ...], folder: str | None) -> np.ndarray:
    """A uint8 array in a nameless file, of which the system caches as much as it can."""
    folder, size = folder or tempfile.gettempdir(), math.prod(shape)
    # Writing to a mapped file on a full disk kills the process.
    if (free := shutil.disk_usage(folder).free) < size:
        raise spill_error(folder, f"the bins need {size:,} bytes, and it has {free:,}")
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.asarray(np.memmap(file, np.uint8, "w+", shape=shape))


def spill_error(folder: str, reason: object) -> WorkerError:
    return WorkerError(
        f"The rows do not fit in memory, and cannot spill to {folder}: {reason}. "
        "Use more workers, or point spark.local.dir or TMPDIR at a larger disk."
    )


def _under_limits() -> Iterator[int]:
    pages = Path("/proc/self/statm").read_text().split()
    # `spark.executor.pyspark.memory` sets the first of these.
    for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - int(used) * _PAGE_BYTES
    for controller, folder in _cgroups():
        limit_name, usage_name, cache_names = _CGROUP_FILES[controller]
        if (folder / limit_name).exists() and (text := (folder / limit_name).read_text().strip()).isdecimal():
            counters = _counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cache = sum(counters.get(name, 0) for name in cache_names)
            yield int(text) - int((folder / usage_name).read_text()) + cache


def _cgroups() -> Iterator[tuple[str, Path]]:
    """The process's own and all above them. YARN's are nested, and a container sees its own as the root."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, place = line.split(":", 2)
        own = Path(place.lstrip("/"))
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            yield from ((controller, _CGROUP_ROOT / controller / folder) for folder in (own, *own.parents))


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
