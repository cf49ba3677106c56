"""Fits on a standalone cluster with dynamic allocation, whose executors have two cores each."""

import json
import os
import subprocess
import sys

import pytest

from tests.manual import ROOT
from tests.spark.support import train_small

pytestmark = [pytest.mark.spark, pytest.mark.classic("it starts a classic cluster of its own")]


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    command = [sys.executable, "-m", "tests.spark.gathering.on_dynamic_allocation", str(folder)]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=600)
    return json.loads((folder / "result.json").read_text())


def test_every_model_is_that_of_train(seen, table):
    fits = [seen["large"], seen["small"], *seen["at once"], seen["idle"], seen["lost"]]
    assert {fit["fingerprint"] for fit in fits} == {train_small(table, "delay").fingerprint()}


def test_a_fit_grows_from_no_executor_to_several_workers(seen):
    assert seen["executors at first"] == 0
    assert (seen["large"]["read_way"], len(seen["large"]["rows"]), seen["large"]["attempts"]) == ("direct", 2, 1)


def test_a_small_table_takes_one_worker(seen):
    assert seen["small"]["rows"] == [600]


def test_a_worker_has_all_cores_of_its_executor(seen):
    assert (seen["large"]["threads"], seen["small"]["threads"]) == ([2, 2], [2])


def test_two_fits_at_once_that_each_want_the_whole_cluster(seen):
    assert [(fit["read_way"], fit["attempts"]) for fit in seen["at once"]] == [("direct", 1), ("general", 1)]


def test_an_idle_executor_that_holds_blocks_is_kept(seen):
    assert (seen["computed"], seen["idle"]["rows"], seen["idle"]["attempts"]) == (2, [300, 300], 1)


def test_a_fit_survives_an_executor_and_trains_with_those_that_came(seen):
    assert seen["lost"]["attempts"] == 2 and seen["active jobs"] == []
    assert f"Training on {len(seen['lost']['rows'])} of the " in seen["warnings"][-1]
