"""The hand-off counts each row once, and leaves no file, when tasks fail and executors or the driver are killed."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.manual import ROOT
from tests.spark.cluster.faulty import descendants, is_gone
from tests.spark.executor.handed import find_named_files, find_nameless_files
from tests.spark.support import train_small

pytestmark = [pytest.mark.spark, pytest.mark.classic("it starts classic applications of its own")]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    command = [sys.executable, "-m", "tests.spark.cluster.on_failing_executors", str(folder)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}  # its tasks import from `tests`
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=1200)
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize("case", ["skewed", "lost", "drawn", "late"])
def test_the_model_is_that_of_train(seen, table, case):
    assert seen[case]["fingerprint"] == train_small(table, "delay").fingerprint()
    assert seen[case]["attempts"] == (2 if case == "late" else 1)


def test_workers_fetch_equal_shares_from_other_executors(seen):
    assert (seen["skewed"]["rows"], seen["late"]["rows"]) == ([300, 300], [600])


def test_workers_run_where_their_private_files_are(seen):
    assert seen["mapped"] and seen["modes"] == [0o600]


def test_a_failed_task_adds_no_row_and_deletes_its_blocks(seen):
    assert seen["retried"] == [4, 6_000_000, sum(range(6_000_000))]
    assert seen["unlisted"] == 0


def test_only_lost_partitions_are_computed_again(seen):
    assert seen["lost"]["partitions"] in ([0, 0, 1, 2], [0, 1, 1, 2])


def test_all_partitions_of_a_plan_that_may_change_are_computed_again(seen):
    assert seen["drawn"]["partitions"] == [0, 0, 1, 1, 2, 2]


def test_nothing_is_left_on_a_living_executor(seen):
    assert (seen["remains"], seen["cached"], seen["remains of living executors"]) == ([], 0, [])


HOLD_ROWS = """
import sys
from pyspark.sql import SparkSession
from tests.spark.executor.handed import open_hand_off
from tests.spark.support import SPARK_CONF

spark = SparkSession.builder.master("local[1]").config(map=SPARK_CONF).getOrCreate()
with open_hand_off(spark.range(9)):
    print("stored", flush=True)
    sys.stdin.read()
"""


def test_a_local_driver_that_is_killed_with_its_jvm_leaves_no_file(tmp_path):
    environment, pipes = (
        os.environ | {"SPARK_LOCAL_DIRS": str(tmp_path)},
        dict.fromkeys(["stdin", "stdout"], subprocess.PIPE),
    )
    with subprocess.Popen([sys.executable, "-c", HOLD_ROWS], cwd=ROOT, env=environment, text=True, **pipes) as driver:
        assert driver.stdout.readline() == "stored\n"
        assert any(os.readlink(file).startswith(str(tmp_path)) for file in find_nameless_files())
        processes = [*descendants(driver.pid), driver.pid]
        for process in processes:
            os.kill(process, signal.SIGKILL)
    assert all(map(is_gone, processes)) and list(tmp_path.glob("blockmgr-*")) and not find_named_files(tmp_path)
