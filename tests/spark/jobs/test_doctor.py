"""The doctor on a live cluster. tests/integration/test_doctor.py has the clusters that are at fault."""

import subprocess
import sys

import pytest

from tests.manual import ROOT
from tests.spark.support import SPARK_CONF

pytestmark = [pytest.mark.spark, pytest.mark.classic("the command starts its own Spark")]


def doctor(*arguments, conf=None, launcher=(sys.executable, "-m", "spark_gbdt", "doctor"), **options):
    flags = [f"--conf={name}={value}" for name, value in (SPARK_CONF | (conf or {})).items()]
    command = [*launcher, *flags, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600, **options)


def test_a_sound_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("PYSPARK_PYTHON", "no-such-python")  # the property wins, as in Spark
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "kept").touch()
    conf = {"spark.pyspark.python": sys.executable}
    done = doctor("--master=local-cluster[2,1,1024]", "--path", tmp_path, "--set=device=cpu", conf=conf)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in ("Executors   2,", "every executor reaches the driver", "2 workers reach each other", "can be written"):
        assert line in done.stdout
    assert "has the fingerprint and the scores of `train`" in done.stdout and "->" not in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]
