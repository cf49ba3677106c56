"""How a fit's tasks are scheduled: with or without a barrier, and on a shared GPU."""

import json
import subprocess
import sys

import pytest
from pyspark import BarrierTaskContext, TaskContext

from tests.manual import ROOT
from tests.spark.support import regressor, train_small

pytestmark = pytest.mark.spark


def ran_in_a_barrier(frame, **params):
    def in_barrier(*_):
        return float(isinstance(TaskContext.get(), BarrierTaskContext))

    return regressor(customMetric=in_barrier, **params).fit(frame).booster.history["custom"][-1] == 1


@pytest.mark.parametrize("workers", [1, 2])
def test_only_several_workers_need_a_barrier(frame, workers):
    assert ran_in_a_barrier(frame, numWorkers=workers) == (workers > 1)


@pytest.mark.gpu
def test_two_tasks_with_half_a_gpu_each_share_it(table, tmp_path):
    command = [sys.executable, "-m", "tests.spark.cluster.on_a_shared_gpu", str(tmp_path)]
    subprocess.run(command, cwd=ROOT, check=True, timeout=400)
    seen, expected = json.loads((tmp_path / "result.json").read_text()), train_small(table, "delay")
    assert seen == {
        "assigned": [["0"], ["0"]],
        "devices": ["cuda", "cuda"],
        "transport": "tcp",  # NCCL refuses two ranks on one GPU
        "fingerprint": expected.fingerprint(),
        "predictions": expected.predict(table).tolist(),
    }
