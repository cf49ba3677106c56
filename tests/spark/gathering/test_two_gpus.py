"""Spark 3.5 gives every task of a resource profile the executor's first GPU, if the default task takes a fraction."""

import json
import os
import subprocess
import sys

import pytest

from tests.manual import ROOT
from tests.spark.editions import RELEASE
from tests.spark.support import train_small

pytestmark = [pytest.mark.spark, pytest.mark.classic("it starts a classic cluster of its own")]


@pytest.mark.skipif(RELEASE >= (4, 0), reason="Spark assigns separate GPUs")
def test_each_worker_of_an_executor_has_a_gpu_and_cores_of_its_own(table, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, "-m", "tests.spark.gathering.on_two_gpus", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=400)
    assert sorted(json.loads(path.read_text()) for path in tmp_path.glob("worker-*")) == [[5, 2], [6, 2]]
    assert (tmp_path / "fingerprint").read_text() == train_small(table, "delay").fingerprint()
