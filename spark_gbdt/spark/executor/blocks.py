"""The worker's side of the hand-off, which opens the blocks that the Java class `BlockServer` lists for its task.

A plain block on this executor is mapped. The task's JVM fetches or decrypts any other, and sends it over a socket.
"""

import resource
import socket
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace

import pyarrow as pa

from spark_gbdt.errors import WorkerLost

_FETCHES_AT_ONCE = 4  # the JVM holds each in its heap
_MAX_MAPPED_FILES = 20_000  # Linux gives a process 65,530 mappings


@dataclass(frozen=True)
class Block:
    """Some rows of an Arrow stream of one batch. These are the columns of `BlockServer.SCHEMA`."""

    number: int
    executor: str
    is_here: bool
    path: str | None
    offset: int
    size: int
    first_row: int
    rows: int
    host: str
    port: int
    secret: bytes = field(repr=False)

    def decode(self, content: pa.Buffer) -> pa.RecordBatch:
        """Return the rows, without copying."""
        return pa.ipc.open_stream(content).read_next_batch().slice(self.first_row, self.rows)


def list_blocks(listing: Iterable[pa.RecordBatch]) -> list[Block]:
    """Return the blocks that a task's input lists."""
    return [Block(**row) for batch in listing for row in batch.to_pylist()]


def find_executor(blocks: Iterable[Block]) -> str:
    """Return the id of this task's executor, or "" if it holds none of the blocks."""
    return next((block.executor for block in blocks if block.is_here), "")


def take_share(blocks: Sequence[Block], executors: Sequence[str], rank: int) -> list[Block]:
    """Return one worker's rows, given each worker's executor. All get as many, and first those of their executor."""
    each, extra = divmod(sum(block.rows for block in blocks), len(executors))
    missing, share = [each + (worker < extra) for worker in range(len(executors))], []
    held: defaultdict[str, deque[Block]] = defaultdict(deque)
    for block in blocks:
        held[block.executor].append(block)

    def take(worker: int, supply: deque[Block]) -> None:
        while missing[worker] and supply:
            block = supply.popleft()
            rows = min(missing[worker], block.rows)
            missing[worker] -= rows
            if worker == rank:
                share.append(replace(block, rows=rows))
            if rows < block.rows:
                supply.appendleft(replace(block, first_row=block.first_row + rows, rows=block.rows - rows))

    for worker, executor in enumerate(executors):
        take(worker, held[executor])
    left = deque(block for supply in held.values() for block in supply)
    for worker in range(rank + 1):
        take(worker, left)
    return share


def read_blocks(blocks: Sequence[Block]) -> Generator[pa.RecordBatch, None, None]:
    """Yield the rows of the blocks. The mapped ones come first, while the first of the others are fetched."""
    files = _map_files(dict.fromkeys(block.path for block in blocks if block.path))
    mapped = deque(
        (block, files[block.path].slice(block.offset, block.size)) for block in blocks if block.path in files
    )
    unfetched = deque(block for block in blocks if block.path not in files)
    del files  # so that a file is unmapped once its rows are no longer used
    fetches: deque[Future[pa.RecordBatch]] = deque()
    pool = ThreadPoolExecutor(_FETCHES_AT_ONCE, "spark-gbdt")
    try:
        while mapped or unfetched or fetches:
            while unfetched and len(fetches) < _FETCHES_AT_ONCE:
                fetches.append(pool.submit(_fetch, unfetched.popleft()))
            yield Block.decode(*mapped.popleft()) if mapped else fetches.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _map_files(paths: Iterable[str]) -> dict[str | None, pa.Buffer]:
    """Map the files that this process can, and return their contents by path."""
    files: dict[str | None, pa.Buffer] = {}
    # `spark.executor.pyspark.memory` sets this limit. Mappings count towards it, and unlike copies they cannot spill.
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        for path in list(paths)[:_MAX_MAPPED_FILES]:
            with suppress(OSError), pa.memory_map(path) as file:  # Python may run as another user, or in a container
                files[path] = file.read_buffer()
    return files


def _fetch(block: Block) -> pa.RecordBatch:
    content = pa.allocate_buffer(block.size)
    try:
        with (
            socket.create_connection((block.host, block.port), timeout=None) as server,
            server.makefile("rb") as answer,
        ):
            server.sendall(block.secret + block.number.to_bytes(4))
            if answer.read(1) == b"\1":
                raise WorkerLost(f"A worker cannot get its rows from {answer.read().decode()}.")
            if answer.readinto(memoryview(content)) < block.size:
                raise ConnectionError("a block ended early")
    except OSError as error:
        raise WorkerLost(f"A worker cannot get its rows from its executor: {error}.") from None
    return block.decode(content)
