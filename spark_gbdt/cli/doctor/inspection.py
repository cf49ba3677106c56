"""The doctor's task, which looks at the Python and the GPU of the executor that runs it."""

import platform
import sys
from importlib import import_module
from typing import NamedTuple

from pyspark import TaskContext

from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.gpus import check_gpus, has_gpus, identify_gpu
from spark_gbdt.errors import DeviceError
from spark_gbdt.utils.libraries import LIBRARIES, check_executor

_UNASSIGNED = (
    "To train on it, set spark.executor.resource.gpu.amount, spark.executor.resource.gpu.discoveryScript and "
    "spark.task.resource.gpu.amount."
)


class Inspection(NamedTuple):
    """What one executor has. `gpu` identifies the GPU that the task was given, if that is known."""

    findings: tuple[Finding, ...]
    gpu: str = ""


def inspect_executor(device: str, is_local: bool) -> Inspection:
    """Import what a worker needs, and check the task's GPU. Raise if a library is missing or broken."""
    check_executor()
    titles = [library.title for library in LIBRARIES] + ["pandas"]
    versions = ", ".join(f"{title} {import_module(title.lower()).__version__}" for title in titles)
    python = Finding("Python", f"{platform.python_version()} ({sys.executable}), with {versions}")
    if device == "cpu":
        return Inspection((python,))
    findings, gpu = _inspect_gpu(device, is_local)
    return Inspection((python, *findings), gpu)


def _inspect_gpu(device: str, is_local: bool) -> Inspection:
    # These import the libraries, so they come after the check of those.
    from spark_gbdt.backends.devices import check_gpu
    from spark_gbdt.spark.executor.task_devices import choose_task_device

    task, identity = TaskContext.get(), ""
    assert task is not None
    findings = [finding._replace(is_optional=True) for finding in check_gpus()] if has_gpus() else []
    try:
        index = choose_task_device(task, device, is_local)[1]
        if index is not None:
            identity = identify_gpu(index)
            check_gpu(index)
        else:
            advice = _UNASSIGNED if findings and not is_local else ""
            findings.append(Finding("GPU", "tasks get none, so fits run on the CPU", advice, is_optional=True))
    except DeviceError as error:
        findings.append(Finding("GPU", "tasks cannot use one", str(error)))
    return Inspection(tuple(findings), identity)
