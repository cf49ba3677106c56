"""Judges an application's settings. These functions need no running Spark."""

from collections.abc import Iterator

from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.spark.driver.cluster import Cluster, describe_idle_limit
from spark_gbdt.spark.executor.container import find_container
from spark_gbdt.spark.runtime.rapids import describe_full_pool, has_rapids
from spark_gbdt.spark.runtime.session import Setting

_MIN_OVERHEAD_MB = 2048  # Spark's default of a tenth of the heap is meant for the JVM alone


def check_scheduling(cluster: Cluster, setting: Setting) -> Iterator[Finding]:
    """Say how workers will be started: under dynamic allocation, with a task profile, or one for each slot."""
    if cluster.is_local:
        return
    if cluster.dynamic_allocation:
        advice = (
            "Set spark.executor.cores, or else a fit that starts without executors cannot tell how many to ask for."
        )
        found = "dynamic allocation is on, so the driver gathers the workers that come"
        yield Finding("Scheduling", found, "" if setting("spark.executor.cores", "") else advice, is_optional=True)
    elif cluster.takes_profiles:
        yield Finding("Scheduling", "dynamic allocation is off, and a task profile gives each worker its executor")
    else:
        advice = "Fewer and larger workers are faster. For those, set spark.task.cpus to spark.executor.cores."
        is_small = cluster.task_cpus < cluster.executor_cores and not cluster.task_gpus
        found = "this master or release takes no task profile, so a worker has the size of any task"
        yield Finding("Scheduling", found, advice if is_small else "", is_optional=True)


def check_memory(setting: Setting) -> Iterator[Finding]:
    """Check the memory that an executor's container leaves to Python, on YARN and Kubernetes."""
    if container := find_container(setting):
        size = container.overhead_bytes >> 20
        advice = f"The workers hold the rows there. Set spark.executor.memoryOverhead to {_MIN_OVERHEAD_MB}m or more."
        yield Finding("Memory", f"{size:,} MB outside each executor's heap", advice if size < _MIN_OVERHEAD_MB else "")
    if setting("spark.executor.pyspark.memory", "") and float(setting("spark.task.resource.gpu.amount", "0")):
        advice = "CUDA reserves tens of gigabytes. Unset it, and use spark.executor.memoryOverhead."
        yield Finding("Memory", "spark.executor.pyspark.memory limits the addresses of Python", advice)


def check_idle_limit(seconds: float | None) -> Iterator[Finding]:
    """Report a limit that would end every longer fit."""
    if seconds:
        yield Finding("Idle limit", f"{seconds:g} s", describe_idle_limit(seconds))


def check_rapids(setting: Setting, device: str) -> Iterator[Finding]:
    """Check that the RAPIDS Accelerator, if it is there, leaves GPU memory to the workers."""
    if has_rapids(setting):
        yield Finding("RAPIDS", "the Accelerator is a plugin", describe_full_pool(setting, device) or "")
