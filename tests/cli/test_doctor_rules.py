"""How the doctor judges a cluster's settings and its executors' answers, without Spark."""

import time
from dataclasses import replace

import pytest

from spark_gbdt.cli import main
from spark_gbdt.cli.doctor import settings
from spark_gbdt.cli.doctor.executors import summarize
from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.inspection import Inspection
from spark_gbdt.cli.doctor.table_formats import check_table_formats
from spark_gbdt.cli.doctor.time_limit import time_limit
from spark_gbdt.spark.driver.cluster import Cluster
from tests.manual import read_properties

CPUS = Cluster(is_local=False, slots=24, executors=3, executor_cores=8)
GPUS = replace(CPUS, executor_gpus=1, task_gpus=0.125)
PLUGIN = {"spark.plugins": "com.example.Other, com.nvidia.spark.SQLPlugin"}
DELTA = "io.delta.sql.DeltaSparkSessionExtension"
DELTA_CATALOG = {"spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog"}
ICEBERG_CATALOG = {"spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog"}


def faults(findings):
    return " ".join(str(finding) for finding in findings if finding.is_fault)


def assert_names(findings, fault):
    said = faults(findings)
    assert fault in said if fault else not said


@pytest.mark.parametrize(
    ("conf", "fault"),
    [
        ({"spark.master": "yarn", "spark.executor.memory": "8g"}, "spark.executor.memoryOverhead"),
        ({"spark.master": "k8s://https://host"}, "384 MB"),
        ({"spark.master": "spark://host"}, ""),
        ({"spark.executor.pyspark.memory": "8g", "spark.task.resource.gpu.amount": "1"}, "pyspark.memory"),
        (read_properties("yarn"), ""),
        (read_properties("kubernetes") | {"spark.master": "k8s://https://host"}, ""),
    ],
)
def test_memory(conf, fault):
    assert_names(settings.check_memory(conf.get), fault)


@pytest.mark.parametrize(
    ("conf", "device", "fault"),
    [
        (PLUGIN, "auto", "computes on the CPU"),
        (PLUGIN | {"spark.rapids.memory.gpu.pool": "NONE"}, "auto", ""),
        (PLUGIN | {"spark.rapids.memory.gpu.allocFraction": "0.95"}, "cuda", "allocFraction to 0.5"),
        (PLUGIN | {"spark.rapids.memory.gpu.allocFraction": "0.5"}, "auto", ""),
        (PLUGIN | {"spark.rapids.memory.gpu.reserve": "20g"}, "auto", ""),
        (PLUGIN | {"spark.rapids.memory.gpu.reserve": "640m"}, "auto", "computes on the CPU"),
        (PLUGIN | {"spark.rapids.sql.mode": "explainOnly"}, "auto", ""),
        (PLUGIN, "cpu", ""),
        ({}, "auto", ""),
        (read_properties("rapids"), "auto", ""),
    ],
)
def test_the_pool_of_rapids(conf, device, fault):
    assert_names(settings.check_rapids(conf.get, device), fault)


def test_the_idle_limit():
    assert "killOnIdleTimeout" in faults(settings.check_idle_limit(60)) and not list(settings.check_idle_limit(None))


@pytest.mark.parametrize(
    ("changes", "conf", "advice"),
    [
        ({}, {}, ""),
        ({"dynamic_allocation": True}, {}, "spark.executor.cores"),
        ({"dynamic_allocation": True}, {"spark.executor.cores": "8"}, ""),
        ({"takes_profiles": False}, {}, "spark.task.cpus"),
        ({"takes_profiles": False, "task_cpus": 8}, {}, ""),
    ],
)
def test_no_way_of_scheduling_is_a_fault(changes, conf, advice):
    [finding] = settings.check_scheduling(replace(CPUS, **changes), conf.get)
    assert not finding.is_fault and (advice in finding.advice if advice else not finding.advice)


@pytest.mark.parametrize(
    ("jar", "extensions", "catalogs", "fault"),
    [
        (None, "", {}, ""),
        (None, DELTA, {}, "delta-spark for Spark 4.1 and Scala 2.13 to spark.jars.packages"),
        (None, "", ICEBERG_CATALOG, "iceberg-spark-runtime for Spark 4.1"),
        ("io.delta_delta-spark_4.1_2.13-4.4.1.jar", f"other, {DELTA}", DELTA_CATALOG, ""),
        ("delta-spark_4.1_2.13-4.4.1.jar", "", DELTA_CATALOG, f"Add {DELTA} to spark.sql.extensions"),
        ("delta-spark_2.12-3.3.3.jar", DELTA, DELTA_CATALOG, "for another release"),
        ("iceberg-spark-runtime-4.0_2.13-1.12.0.jar", "", ICEBERG_CATALOG, "for another release"),
        ("iceberg-spark-runtime-4.1_2.13-1.12.0.jar", "", ICEBERG_CATALOG, ""),
    ],
)
def test_table_formats(jar, extensions, catalogs, fault):
    def locate(name):
        return jar if jar and ("delta" in name) == ("delta" in jar) else None

    assert_names(check_table_formats(locate, extensions, catalogs, "4.1.4", "2.13.17"), fault)


def test_executors_that_differ_are_named():
    good = Inspection((Finding("Python", "3.12.1"),))
    answers = [("a", 1, good), ("b", 1, "No module named 'pandas'"), ("a", 1, good)]
    count, python, broken = summarize(answers, CPUS)
    assert "1 ran no task" in count.found and python.found == "on a: 3.12.1"
    assert broken.is_fault and "on b:" in broken.found and "'pandas'. Point spark.pyspark.python" in broken.advice


def test_executors_that_share_a_gpu_are_named():
    answers = [("a", 1, Inspection((), "GPU-1")), ("a", 2, Inspection((), "GPU-1")), ("b", 1, Inspection((), "GPU-2"))]
    said = faults(summarize(answers, GPUS))
    assert "on a: 2 executors share GPU-1" in said and "discoveryScript" in said and "GPU-2" not in said


def test_a_step_that_hangs_is_ended():
    with pytest.raises(TimeoutError, match=r"0\.01 s"), time_limit(0.01):
        time.sleep(600)


def test_a_param_of_the_model_is_refused_before_spark_starts():
    with pytest.raises(SystemExit, match=r"only device, .* not maxIter"):
        main(["doctor", "--set", "maxIter=5"])
