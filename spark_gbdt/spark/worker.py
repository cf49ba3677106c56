"""The task that trains on one partition, together with its peers."""

import json
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace

import pyarrow as pa
from pyspark import BarrierTaskContext, TaskContext

from spark_gbdt.backend import Backend
from spark_gbdt.boosting.fit import fit_rows
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.collective.connect import connect
from spark_gbdt.data.raw import RawRows, rows_of_batches
from spark_gbdt.data.roles import Roles
from spark_gbdt.errors import WorkerError
from spark_gbdt.model.booster import Booster
from spark_gbdt.settings import ClusterSettings, Settings
from spark_gbdt.spark.decoder import Decoder, import_cudf_early
from spark_gbdt.spark.devices import open_task_backend, task_device
from spark_gbdt.spark.direct.gpu_reader import read_runs
from spark_gbdt.spark.direct.reader import pieces_of, read_share
from spark_gbdt.spark.direct.scan import Scan
from spark_gbdt.spark.outcome import failure_row, success_rows
from spark_gbdt.spark.progress import Reporter
from spark_gbdt.spark.receiving import receive_rows
from spark_gbdt.spark.uploading import import_cudf_for, upload_runs


class Rendezvous:
    """A task's place among its peers, and the one `allGather` in which they meet."""

    def __init__(self, task: TaskContext) -> None:
        self._barrier = task if isinstance(task, BarrierTaskContext) else None
        self._has_met = False
        # Spark may run fewer tasks than were asked for, when it can prove that there are few rows.
        addresses = [info.address for info in self._barrier.getTaskInfos()] if self._barrier else ["localhost:0"]
        self.rank = task.partitionId()
        self.size = len(addresses)
        self.host = os.environ.get("SPARK_LOCAL_IP") or addresses[self.rank].rpartition(":")[0].strip("[]")

    def exchange(self, message: str) -> list[str]:
        messages = self._all_gather(message)
        if None in messages:
            raise WorkerError(f"Worker {messages.index(None)} failed before the workers had connected.")
        return messages

    def withdraw(self) -> None:
        """Release the peers of a failed worker, which would wait for it in `allGather` for a year."""
        if self.size > 1 and not self._has_met:
            self._all_gather(None)

    def _all_gather(self, message: str | None) -> list:
        assert self._barrier is not None
        self._has_met = True
        return [json.loads(text) for text in self._barrier.allGather(json.dumps(message))]


@dataclass(frozen=True)
class Worker:
    """The function of the `mapInArrow` stage."""

    column_names: list[str]
    roles: Roles
    settings: Settings
    cluster_settings: ClusterSettings
    uses_barrier: bool
    is_local: bool
    local_threads: int | None
    secret: bytes = field(repr=False)
    reporter: Reporter | None = field(repr=False)
    scan: Scan | None = field(repr=False)  # None if Spark deals the rows
    initial: Booster | None = field(default=None, repr=False)

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = BarrierTaskContext.get() if self.uses_barrier else TaskContext.get()
        assert task is not None
        rendezvous = Rendezvous(task)
        try:
            booster, summary = self._train(batches, task, rendezvous)
        except Exception as error:
            failure = failure_row(error, rendezvous.rank)
            rendezvous.withdraw()
            yield failure
        else:
            if rendezvous.rank == 0:
                yield from success_rows(booster, summary)

    def _train(
        self, batches: Iterable[pa.RecordBatch], task: TaskContext, rendezvous: Rendezvous
    ) -> tuple[Booster, FitSummary]:
        received = receive_rows(batches, self.column_names) if self.scan is None else iter(batches)
        if task_device(task, self.settings.device, self.is_local)[1] is not None:
            if self.scan is None:
                received = import_cudf_for(received, self.roles)
            else:
                import_cudf_early()
        decoder = Decoder()
        with (
            open_task_backend(task, self.settings.device, self.is_local, self.local_threads) as backend,
            connect(
                rank=rendezvous.rank,
                size=rendezvous.size,
                exchange=rendezvous.exchange,
                secret=self.secret,
                host=rendezvous.host,
                timeout=self.cluster_settings.worker_timeout,
                transport=self.cluster_settings.transport,
                gpu=backend.gpu_identity,
            ) as collective,
            closing(self._rows(received, rendezvous, backend, decoder)) as rows,
        ):
            on_round, folder = self.reporter if rendezvous.rank == 0 else None, spill_folder(rendezvous.rank)
            initial = self.initial._contents if self.initial else None
            booster, summary = fit_rows(rows, self.roles, self.settings, backend, collective, on_round, folder, initial)
            own = json.dumps([decoder.name, decoder.reason]).encode()
            names, reasons = zip(*map(json.loads, collective.all_gather(own)), strict=True)
            return booster, replace(summary, decoders=list(names), decoder_reasons=list(reasons))

    def _rows(
        self, batches: Iterable[pa.RecordBatch], rendezvous: Rendezvous, backend: Backend, decoder: Decoder
    ) -> Generator[RawRows, None, None]:
        scan, names, roles = self.scan, self.column_names, self.roles
        if backend.name == "cpu":
            decoder.note_host("the worker computes on the CPU")
        if scan is None:
            if backend.name == "cpu":
                yield from rows_of_batches(batches, roles)
            else:
                yield from upload_runs(batches, roles, decoder, backend.threads, backend.free_bytes())
            return
        list(batches)  # Spark reuses only a Python process that has taken all its input
        if backend.name == "cpu":
            with closing(read_share(scan, names, rendezvous.rank, rendezvous.size, backend.threads)) as read:
                yield from rows_of_batches(read, roles)
        else:
            pieces = pieces_of(scan, rendezvous.rank, rendezvous.size)
            yield from read_runs(scan, names, roles, pieces, decoder, backend.threads, backend.free_bytes())


def spill_folder(rank: int) -> str | None:
    """One of the executor's scratch folders. Workers take them in turn, since each may be a disk of its own."""
    folders = [folder for folder in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if folder]
    return folders[rank % len(folders)] if folders else None
