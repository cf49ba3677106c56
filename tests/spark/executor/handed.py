"""Runs a hand-off without a fit, and finds its files."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from spark_gbdt.features.roles import Roles
from spark_gbdt.spark.driver.hand_off import Placement, hand_off
from spark_gbdt.spark.executor.blocks import list_blocks, read_blocks
from tests.spark.cluster.faulty import descendants


def open_hand_off(frame, workers=1, executors=1, start_seconds=60):
    roles = Roles(label="label", features=tuple(frame.columns))
    return hand_off(frame, frame.columns, roles, lambda: Placement(workers, executors, start_seconds))


def read_shards(shards, workers, change_listing=lambda batch: batch):
    """By worker, its batches."""

    def read(listing):
        from pyspark import TaskContext

        for batch in read_blocks(list_blocks(map(change_listing, listing))):
            batch.validate(full=True)
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.record_batch({"rank": [TaskContext.get().partitionId()], "stream": [sink.getvalue().to_pybytes()]})

    rows = shards.mapInArrow(read, "rank long, stream binary").collect()
    return [
        [pa.ipc.open_stream(row.stream).read_next_batch() for row in rows if row.rank == rank]
        for rank in range(workers)
    ]


def received(frame, workers=1, executors=1, **options):
    with open_hand_off(frame, workers, executors) as rows:
        assert rows.shuffle_reason is None
        return read_shards(rows.shards, workers, **options)


def join_batches(by_worker):
    return pa.Table.from_batches([batch for batches in by_worker for batch in batches])


def find_nameless_files():
    """The descriptors of blocks that the processes below this one hold open."""
    found = []
    for process in descendants(os.getpid()):
        with suppress(OSError):
            for descriptor in Path(f"/proc/{process}/fd").iterdir():
                with suppress(OSError):
                    found += [descriptor] * ("/temp_local_" in os.readlink(descriptor))
    return found


def find_named_files(folder):
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return [path for path in paths if "_rows_" in path.name or path.name.startswith("temp_local_")]


def wait_until_none(find, seconds=30):
    """Return what `find` still gives after that time, or else an empty list."""
    deadline = time.monotonic() + seconds
    while find() and time.monotonic() < deadline:
        time.sleep(0.05)
    return find()
