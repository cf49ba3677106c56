"""Checks the executors before any row is moved to them: by their settings, and with a short job."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa
from pyspark import TaskContext

from spark_gbdt.backends.devices import check_gpu
from spark_gbdt.errors import WorkerError
from spark_gbdt.params.settings import Settings
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.spark.executor.rendezvous import start_seconds
from spark_gbdt.spark.executor.task_devices import choose_task_device
from spark_gbdt.training.checkpoints.folder import CheckpointFolder
from spark_gbdt.utils.libraries import check_executor


@dataclass(frozen=True)
class Preflight:
    """The task that checks an executor's packages, GPU, checkpoint folder and connection to the driver.

    Unpickling it also checks the packages' versions, and that the modules of the user's functions can be imported.
    """

    settings: Settings
    checkpoint_folder: CheckpointFolder | None  # if the workers write to it themselves
    reporter: Reporter
    is_local: bool = False  # a Connect server may run in local mode

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = TaskContext.get()
        assert task is not None
        list(batches)  # Spark reuses only a Python process that has taken all its input
        with self.reporter.connect(start_seconds(0)) as link:  # a slow check must not be mistaken for a lost worker
            try:
                self._check(task)
            except Exception as error:
                yield outcome.encode_failure(error, task.partitionId())
            link.report({"kind": "checked", "task": task.partitionId()})

    def _check(self, task: TaskContext) -> None:
        try:
            check_executor()
        except ImportError as error:
            raise WorkerError(str(error)) from None
        if (gpu := choose_task_device(task, self.settings.device, self.is_local)[1]) is not None:
            check_gpu(gpu)
        if self.checkpoint_folder is not None:
            self.checkpoint_folder.check_writable()
