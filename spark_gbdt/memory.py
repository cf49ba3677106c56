"""How much more memory this process may take."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# For each version of cgroups: the folder, the limit, the usage, and the part of it that is page cache.
_CGROUPS = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        Path("/sys/fs/cgroup/memory"),
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)


def free_host_bytes() -> int:
    """The least of what the machine, the container and the process's limits leave."""
    if not Path("/proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
    return max(0, min(_counters(Path("/proc/meminfo"))["MemAvailable:"] * 1024, *_under_limits(), 2**62))


def _under_limits() -> Iterator[int]:
    pages = Path("/proc/self/statm").read_text().split()
    # `spark.executor.pyspark.memory` sets the first of these.
    for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - int(used) * _PAGE_BYTES
    for folder, limit_name, usage_name, cache_names in _CGROUPS:
        if (folder / limit_name).exists() and (text := (folder / limit_name).read_text().strip()).isdecimal():
            counters = _counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cache = sum(counters.get(name, 0) for name in cache_names)
            yield int(text) - int((folder / usage_name).read_text()) + cache


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
