"""How many executors a gathering asks for, when it starts, and how its workers share the blocks."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from spark_gbdt.spark.channel.arrivals import Arrival
from spark_gbdt.spark.driver.cluster import Cluster
from spark_gbdt.spark.driver.gathering import stage
from spark_gbdt.spark.driver.gathering.demand import Demand, plan_sizing
from spark_gbdt.spark.executor.blocks import Block, take_share

MB, GB = 1 << 20, 1 << 30
ONE = Cluster(is_local=False, slots=8, executors=1, executor_cores=8, dynamic_allocation=True)
TEN = replace(ONE, slots=80, executors=10)
GPUS = replace(ONE, executor_gpus=2, task_gpus=0.25)


@pytest.mark.parametrize(
    ("cluster", "requested", "size", "tasks", "workers", "needed"),
    [
        (ONE, None, 0, 8, 1, 1),
        (ONE, None, 900 * MB, 8, 1, 1),
        (ONE, None, 5 * GB, 40, 5, 5),
        (ONE, None, 9000 * GB, 512, 64, 64),
        (replace(ONE, max_executors=3), None, 5 * GB, 24, 3, 3),
        (replace(ONE, slots=0, executors=0), None, 2 * GB, 16, 2, 2),
        (ONE, 4, MB, 32, 4, 4),
        (TEN, None, MB, 80, 1, 1),
        (TEN, None, 900 * MB, 80, 10, 1),
        (TEN, 2, 50 * GB, 80, 2, 2),
        (GPUS, None, 20 * GB, 24, 6, 6),
        (GPUS, 3, MB, 16, 3, 3),
        (replace(GPUS, task_gpus=1, slots=2), None, 20 * GB, 6, 6, 6),
        (replace(GPUS, dynamic_allocation=False), None, 20 * GB, 8, 2, 2),
    ],
)
def test_the_demand_follows_the_input(cluster, requested, size, tasks, workers, needed):
    sizing = plan_sizing(cluster, requested, "auto", 300)
    demand = sizing.make_demand(size, sizing.count_tasks(size))
    assert (demand.tasks, demand.workers, demand.needed) == (tasks, workers, needed)
    assert demand.slots_each * demand.cores_per_slot == (4 if cluster.task_gpus else 8)


@pytest.mark.parametrize(
    ("slots", "seconds"), [([4, 4, 4, 4], 0), ([4, 4, 4], 0.2), ([4, 4], 3), ([1, 2, 1], 3), ([4], 30), ([], None)]
)
def test_how_long_a_gathering_waits(slots, seconds):
    demand = Demand(tasks=16, workers=3, needed=2, slots_each=4, cores_per_slot=1, patience=30)
    for is_starting, expected in (False, seconds), (True, 30 if seconds == 3 else seconds):
        met = (idle for idle in (0, 0.2, 3, 30, 1e9) if demand.is_met(slots, idle, partial(bool, is_starting)))
        assert next(met, None) == expected


def test_copies_of_needed_tasks_wait_and_other_tasks_are_dismissed():
    answers = {}

    def arrive(name, partition, place, is_connected=True):
        return Arrival(partition, place, lambda data: answers.update({name: data}), is_connected=is_connected)

    arrivals = [arrive("killed", 0, "a", False), arrive("first", 0, "b"), arrive("copy", 0, "c")]
    arrivals += [arrive("holder", 1, "b"), arrive("spare", 2, "c")]
    supervised = SimpleNamespace(receiver=SimpleNamespace(arrivals=arrivals), timeout=1)
    gathering = stage._Gathering(supervised, None, Demand(3, 1, 1, 2, 1, 1))
    gathering.seat_workers()
    arrivals += [arrive("late copy", 1, "d"), arrive("late", 3, "b")]
    gathering._dismiss_others()
    assert answers == {"first": b'{"rank": 0, "size": 1, "threads": 2}', "spare": b"", "late": b""}


@pytest.mark.parametrize("executors", [["1"], ["", ""], ["2", "1", ""], ["1", "1", "3", "2"]])
def test_workers_share_the_blocks_evenly_and_take_their_own_first(executors):
    random = np.random.default_rng(0)
    sizes, holders = random.integers(1, 50, 20).tolist(), random.choice(["1", "2", "3"], 20).tolist()
    blocks = [Block(n, holders[n], False, None, 0, 0, 0, sizes[n], "", 0, b"") for n in range(20)]
    shares = [take_share(blocks, executors, rank) for rank in range(len(executors))]
    rows = [[(block.number, block.first_row + row) for block in share for row in range(block.rows)] for share in shares]
    assert sorted(row for own in rows for row in own) == [(n, row) for n in range(20) for row in range(sizes[n])]
    assert max(map(len, rows)) - min(map(len, rows)) <= 1
    held = sum(block.rows for block in blocks if block.executor == executors[0])
    assert sum(block.rows for block in shares[0] if block.executor == executors[0]) == min(held, len(rows[0]))
