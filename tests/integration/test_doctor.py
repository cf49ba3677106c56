"""The doctor with the real table formats and S3A, and on clusters that are at fault."""

import os
import sys

from tests.spark.jobs.test_doctor import doctor
from tests.spark.support import half_a_gpu_for_each_task

TWO_EXECUTORS = "--master=local-cluster[2,1,1024]"


def assert_says(done, status, *texts):
    assert done.returncode == status and all(text in done.stdout for text in texts), done.stdout + done.stderr[-3000:]


def test_a_lake_under_spark_submit(lake_conf, s3, s3_folder):
    submit = [f"{os.environ['SPARK_HOME']}/bin/spark-submit", "--master=local[2]"]
    paths = ["--path", s3_folder, "--path", "s3a://no-such-bucket/models"]
    done = doctor("jobs/doctor.py", *paths, conf=lake_conf, launcher=submit)
    assert_says(done, 1, "Delta       delta-spark", "Iceberg     iceberg-spark-runtime", "has the fingerprint")
    assert_says(done, 1, f"{s3_folder} can be written and read", "no-such-bucket/models cannot be used")
    assert "Found 1 fault." in done.stdout and "hidden" not in done.stdout and not s3.list_files(s3_folder)


def test_dynamic_allocation_from_no_executor():
    conf = {"spark.dynamicAllocation.enabled": "true", "spark.executor.cores": "1"}
    assert_says(doctor(TWO_EXECUTORS, conf=conf), 0, "driver gathers", "2 workers reach", "has the fingerprint")


def test_no_executor_comes():
    """The workers have no GPU to offer."""
    conf = {"spark.executor.resource.gpu.amount": "1", "spark.task.resource.gpu.amount": "1"}
    done = doctor(TWO_EXECUTORS, "--set=workerTimeout=1", conf=conf)
    assert_says(done, 1, "none has come", "spark.executor.resource.gpu.amount")
    assert "Traceback" not in done.stderr


def test_executors_without_that_python():
    done = doctor(TWO_EXECUTORS, conf={"spark.pyspark.python": "/no/such/python"})
    assert_says(done, 1, "/no/such/python", "Point spark.pyspark.python")


def test_executors_with_an_old_library(tmp_path):
    (tmp_path / "numba-0.59.0.dist-info").mkdir()
    (tmp_path / "numba-0.59.0.dist-info" / "METADATA").write_text("Name: numba\nVersion: 0.59.0\n")
    (tmp_path / "python").write_text(f'#!/bin/sh\nPYTHONPATH={tmp_path}:$PYTHONPATH exec {sys.executable} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    done = doctor(TWO_EXECUTORS, conf={"spark.pyspark.python": tmp_path / "python"})
    assert_says(done, 1, "has Numba 0.59.0", "pip install 'numba>=")


def test_executors_that_share_a_gpu(tmp_path, monkeypatch):
    """With a made-up GPU, which each worker offers."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-1234\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    done = doctor(TWO_EXECUTORS, conf=half_a_gpu_for_each_task(tmp_path, ["0"]))
    assert_says(done, 1, "2 executors share GPU-1234")
