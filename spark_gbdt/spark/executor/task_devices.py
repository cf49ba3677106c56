"""Chooses the device that a Spark task computes with."""

import os

from pyspark import TaskContext

from spark_gbdt.backends.devices import gpu_count, open_backend, usable_cores
from spark_gbdt.errors import DeviceError

_NO_GPU_ASSIGNED = (
    "device is 'cuda', but Spark assigns no GPU to tasks. Set spark.task.resource.gpu.amount and "
    "spark.executor.resource.gpu.amount, or set device to 'auto' or 'cpu'."
)


def check_device(device: str, is_local: bool, task_gpus: float, runs_tasks_here: bool = True) -> None:
    """Raise on the driver, before any job, if `device` is "cuda" but the tasks would have no GPU."""
    if device != "cuda":
        return
    if not is_local and not task_gpus:
        raise DeviceError(_NO_GPU_ASSIGNED)
    if is_local and runs_tasks_here and not gpu_count():
        with open_backend(device, threads=1):  # raises, and knows whether CuPy, the driver or the card is missing
            pass


def choose_task_device(task: TaskContext, device: str, is_local: bool) -> tuple[str, int | None]:
    """Return the device to open, and the CUDA index of the task's GPU, or None if it has none."""
    if device == "cpu":
        return device, None
    assigned = task.resources().get("gpu")
    if assigned and assigned.addresses:
        return device, _cuda_index(assigned.addresses[0])
    if is_local:
        gpus = gpu_count()
        return device, task.partitionId() % gpus if gpus else None
    if device == "cuda":
        raise DeviceError(_NO_GPU_ASSIGNED)
    return "cpu", None  # a GPU on this host may belong to another application


def limit_threads(cores: float) -> int:
    """Return the threads for the cores that Spark has assigned, of which a container's CPU limit may allow fewer."""
    return max(1, min(int(cores), usable_cores()))


def _cuda_index(address: str) -> int:
    """Return the CUDA index for an address, which is a place in CUDA_VISIBLE_DEVICES if that is set.

    An entry of that list counts only where it cannot be taken for another GPU's place: as a UUID, or as the only one.
    """
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if address in visible and (len(visible) == 1 or not address.isdecimal()):
        return visible.index(address)
    if not address.isdecimal() or (visible and int(address) >= len(visible)):
        raise DeviceError(
            f"Spark assigned the GPU {address!r}, which is not an index into the GPUs that CUDA shows "
            f"(CUDA_VISIBLE_DEVICES is {','.join(visible) or 'not set'}). Make "
            "spark.executor.resource.gpu.discoveryScript print indexes from 0, as conf/find-gpus.sh does."
        )
    return int(address)
