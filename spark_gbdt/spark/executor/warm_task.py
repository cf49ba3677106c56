"""The short task that prepares an executor's Python process for a fit, while Spark computes the fit's rows."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module

import pyarrow as pa
from pyspark import TaskContext

from spark_gbdt.backends.devices import is_exclusive_gpu
from spark_gbdt.spark.executor.task_devices import choose_task_device, limit_threads
from spark_gbdt.training.resolve import FitConfig
from spark_gbdt.training.warm_up import start_warm_up


@dataclass(frozen=True)
class WarmUp:
    """Imports the worker's modules, and leaves a thread behind that opens the device and compiles the kernels.

    Spark keeps the process for its next Python task, which is normally the worker. A worker in another process still
    finds the kernels in their cache.
    """

    config: FitConfig
    string_columns: list[str]
    is_local: bool
    local_threads: int | None
    has_several_gpus: bool = False  # on an executor

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = TaskContext.get()
        assert task is not None
        list(batches)  # Spark reuses only a Python process that has taken all its input
        import_module("spark_gbdt.spark.executor.train_task")
        device, gpu = choose_task_device(task, self.config.settings.device, self.is_local)
        schema = pa.schema((name, pa.string()) for name in self.string_columns)
        # This process could lock the worker out of an exclusive GPU, and among several it may later get another one.
        if gpu is None or not (self.has_several_gpus or is_exclusive_gpu(gpu)):
            start_warm_up(self.config, schema, device, self.local_threads or limit_threads(task.cpus()), gpu)
        return iter(())
