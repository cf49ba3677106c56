"""A fit on separate executor processes, each with two cores and a made-up GPU address, and without the package."""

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
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment["PYTHONPATH"] = str(ROOT)
    command = [sys.executable, "-m", "tests.spark.cluster.on_local_cluster", str(folder)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=400)
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def test_the_model_is_that_of_train(seen, table):
    expected = train_small(table, "band")
    assert seen["result"]["fingerprint"] == expected.fingerprint()
    assert seen["result"]["predictions"] == expected.predict(table).argmax(axis=1).tolist()
    assert seen["result"]["scoring"] == "transform scores in the JVM."


def test_each_executor_runs_one_worker_with_its_cores_and_its_gpu(seen):
    first, second = seen["task-0"], seen["task-1"]
    assert first["parent"] != second["parent"]
    assert (first["cpus"], second["cpus"]) == (2, 2)
    assert {first["gpu"], second["gpu"]} <= {5, 6}
    assert seen["result"]["summary"]["threads"] == [2, 2]


def test_executors_read_their_halves_of_a_file_directly(seen):
    direct = seen["result"]["direct"]
    assert (direct["read_way"], direct["fingerprint"]) == ("direct", seen["result"]["fingerprint"])
    assert direct["rows"] == pytest.approx([300, 300], abs=1)


def test_workers_encrypt_what_spark_does(seen):
    assert seen["task-0"]["encrypts"] == seen["task-1"]["encrypts"] == [True] * 3


def test_the_blocks_on_disk_are_encrypted(seen):
    assert set(seen["result"]["is plain"]) == {False}


def test_more_workers_than_slots(seen):
    assert "numWorkers is 5, but Spark can run only 4" in seen["result"]["refusal"]


def test_the_package_is_sent_to_executors_that_lack_it(seen):
    assert all("/spark-gbdt-" in seen[task]["package"] for task in ("task-0", "task-1"))


def test_a_gpu_that_executors_cannot_use_is_found_before_rows_move(seen):
    message, jobs = seen["result"]["no GPU"]
    assert "GPU" in message and jobs == 1
