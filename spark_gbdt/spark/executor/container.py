"""Keeps a worker within its executor's container on YARN or Kubernetes, so that it spills and is not killed.

YARN has no cgroup for memory by default. It adds up the resident memory of a container's processes every few seconds.
A pod has a cgroup, but that does not show how far the JVM's heap may still grow.
"""

import os
import socket
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from spark_gbdt.collective.base import Collective
from spark_gbdt.spark.runtime.sizes import parse_bytes
from spark_gbdt.utils.memory import PAGE_BYTES, limit_memory, release_mapped_files

_MIB = 1 << 20
_JVM_BESIDE_HEAP = 384 * _MIB  # Spark's smallest overhead, which it meant for the JVM alone
_MIN_FREE = 64 * _MIB  # so that a small fit stays in memory, whatever the overhead
_MAX_MARGIN = 1024 * _MIB
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Container:
    """The memory that Spark asks the cluster manager for, for each executor."""

    jvm_bytes: int  # the heap, and Spark's off-heap memory
    overhead_bytes: int  # with spark.executor.pyspark.memory
    counts_mapped_files: bool  # a cgroup takes their pages back by itself

    def describe_spill(self) -> str:
        """Return the warning for a fit that spills in this container."""
        return (
            f"The rows spill to disk, which is slower, because an executor has only {self.overhead_bytes // _MIB:,} MB "
            "outside its heap. Raise spark.executor.memoryOverhead, or use more executors."
        )


def find_container(setting: Callable[[str, str], str]) -> Container | None:
    """Work out an executor's container as Spark does, or return None if the cluster manager has no containers."""
    master = setting("spark.master", "")
    if master != "yarn" and not master.startswith("k8s:"):
        return None

    def size(key: str, default: str, unit: str = "m") -> int:
        return parse_bytes(setting(f"spark.{key}", default), unit)

    heap = size("executor.memory", "1g")
    factor = "0.1" if master == "yarn" else setting("spark.kubernetes.memoryOverheadFactor", "0.1")
    share = int(float(setting("spark.executor.memoryOverheadFactor", factor)) * heap) // _MIB
    overhead = size("executor.memoryOverhead", str(max(share, size("executor.minMemoryOverhead", "384") // _MIB)))
    has_off_heap = setting("spark.memory.offHeap.enabled", "").strip().lower() == "true"
    off_heap = size("memory.offHeap.size", "0", "b") if has_off_heap else 0
    return Container(heap + off_heap, overhead + size("executor.pyspark.memory", "0"), master == "yarn")


@contextmanager
def stay_within(container: Container | None, collective: Collective) -> Iterator[None]:
    """Limit this worker to its share of what the container has left. All workers of a fit must call this."""
    if container is None:
        yield
        return
    jvm, others = _find_processes()
    executor = f"{socket.gethostname()} {jvm}".encode()
    workers = collective.all_gather(executor).count(executor)
    total, has_ended = container.jvm_bytes + container.overhead_bytes, threading.Event()

    def measure_share() -> int:
        for_jvm = max(_count_resident(jvm), container.jvm_bytes + _JVM_BESIDE_HEAP)
        return max((total - for_jvm - _count_resident(*others)) // workers, _MIN_FREE)

    def release_when_full() -> None:
        # Bins that have spilled to a mapped file become resident again as they are read.
        margin = min(container.overhead_bytes // 4, _MAX_MARGIN)
        while not has_ended.wait(_POLL_SECONDS):
            release_mapped_files(lambda: _count_resident(jvm, *others) > total - margin)

    if container.counts_mapped_files:
        threading.Thread(target=release_when_full, name="spark-gbdt-container", daemon=True).start()
    try:
        with limit_memory(measure_share):
            yield
    finally:
        has_ended.set()


def _find_processes() -> tuple[int, list[int]]:
    """Return the id of the executor's JVM, and those of the processes below it, of which this is one.

    The first is 0 if no JVM is among this process's ancestors, as where Python runs in a container of its own.
    """
    parents, names, children = {}, {}, defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended, or is hidden
            pid, (head, _, tail) = int(path.name), (path / "stat").read_bytes().rpartition(b")")
            names[pid], parents[pid] = head.partition(b"(")[2], int(tail.split()[1])
            children[parents[pid]].append(pid)
    jvm = os.getpid()
    while jvm and names.get(jvm) != b"java":
        jvm = parents.get(jvm, 0)
    below = list(children[jvm]) if jvm else [os.getpid()]
    for pid in below:
        below += children[pid]
    return jvm, below


def _count_resident(*pids: int) -> int:
    """Return the resident bytes of those of the processes that still run."""
    pages = 0
    for pid in pids:
        with suppress(OSError):
            pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * PAGE_BYTES
