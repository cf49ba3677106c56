"""The task that trains on one partition, together with its peers."""

import json
import os
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import pyarrow as pa
from pyspark import BarrierTaskContext, TaskContext

from spark_gbdt.backends.devices import Backend, open_backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.collective.bootstrap import connect
from spark_gbdt.collective.sockets import Certificate
from spark_gbdt.dataset.raw_rows import RawRows, rows_of_batches
from spark_gbdt.errors import WorkerLost
from spark_gbdt.io.filesystems import Opener
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.params.settings import ClusterSettings
from spark_gbdt.parquet.cudf_reader import read_batches
from spark_gbdt.parquet.decoder import Decoder, import_cudf_early
from spark_gbdt.parquet.reader import Scan, read_share, slice_row_groups
from spark_gbdt.spark.channel.outcome import encode_failure, encode_results, send_rows
from spark_gbdt.spark.channel.worker_link import DriverLink, Reporter, RoundSender
from spark_gbdt.spark.executor.blocks import find_executor, list_blocks, read_blocks, take_share
from spark_gbdt.spark.executor.container import Container, stay_within
from spark_gbdt.spark.executor.rendezvous import DriverRendezvous, Rendezvous, StageRendezvous, join_gathering
from spark_gbdt.spark.executor.shuffled_rows import receive_rows
from spark_gbdt.spark.executor.task_devices import choose_task_device, limit_threads
from spark_gbdt.spark.storage.checkpoints import CheckpointAccess
from spark_gbdt.training.fit import FitContext, fit_rows
from spark_gbdt.training.grid import fit_grid
from spark_gbdt.training.progress.callbacks import OnRounds
from spark_gbdt.training.resolve import FitConfig
from spark_gbdt.training.result import FitResult
from spark_gbdt.utils.memory import SpillFolder


@dataclass
class Worker:
    """The task of the training stage, which `mapInArrow` runs once for each worker, or for each slot in a gathering.

    It reads its rows, connects to its peers and trains. Rank 0 yields the models, and a failed worker its error.
    """

    column_names: list[str]
    configs: list[FitConfig]  # one fit, or those of a grid that share their rows
    device: str
    cluster_settings: ClusterSettings
    is_local: bool
    initial: Booster | None = field(repr=False)
    encrypts_spill: bool
    driver_host: str = "localhost"  # of Spark's driver
    container: Container | None = None
    # The fields below are set for each attempt.
    uses_barrier: bool = False
    is_gathered: bool = False  # whether the driver chooses the workers among the tasks
    local_threads: int | None = None
    secret: bytes = field(default=b"", repr=False)
    certificate: Certificate | None = None  # if the workers' connections are to be encrypted
    reporter: Reporter = Reporter()
    checkpoints: CheckpointAccess | None = None
    scan: Scan | None = field(default=None, repr=False)  # None if Spark computes the rows
    is_shuffled: bool = False  # whether the task's input is those rows, and not a list of their blocks
    credentials: Opener | None = None  # the scan's opener with its keys, which is sent separately
    current: int = field(default=0, init=False)  # the fit that the task is working on

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        task = BarrierTaskContext.get() if self.uses_barrier else TaskContext.get()
        timeout = self.cluster_settings.worker_timeout
        assert task is not None
        with self.reporter.connect(timeout) as link:
            if not self.is_gathered:
                yield from self._work(batches, task, StageRendezvous(task, timeout), link)
            elif seat := join_gathering(task, self.device, link):
                send_rows(self._work(batches, task, DriverRendezvous(seat, link, timeout), link), link)
            else:
                list(batches)  # Spark reuses only a Python process that has taken all its input

    def _work(
        self, batches: Iterable[pa.RecordBatch], task: TaskContext, rendezvous: Rendezvous, link: DriverLink
    ) -> Iterator[pa.RecordBatch]:
        try:
            results = self._train(batches, task, rendezvous, link)
        except WorkerLost:
            raise  # so that the other tasks are killed, since a frozen one would never end
        except Exception as error:
            failure = encode_failure(error, rendezvous.rank, self.current)
            rendezvous.withdraw()
            yield failure
        else:
            if rendezvous.rank == 0:
                yield from encode_results(results, link)

    def _train(
        self, batches: Iterable[pa.RecordBatch], task: TaskContext, rendezvous: Rendezvous, link: DriverLink
    ) -> list[FitResult]:
        self.current = 0
        device, gpu = choose_task_device(task, self.device, self.is_local)
        if gpu is not None and self.scan is not None:
            import_cudf_early()
        decoder, sender = Decoder(), RoundSender(link)

        def warn(text: str) -> None:
            link.report({"kind": "warning", "fit": self.current, "text": text})

        with (
            open_backend(device, self.local_threads or limit_threads(rendezvous.cores), gpu) as backend,
            connect(
                rank=rendezvous.rank,
                size=rendezvous.size,
                exchange=rendezvous.exchange,
                secret=self.secret,
                host=self.cluster_settings.worker_host or rendezvous.find_host(self.driver_host),
                timeout=self.cluster_settings.worker_timeout,
                ports=self.cluster_settings.ports,
                transport=self.cluster_settings.transport,
                gpu=backend.gpu_identity,
                certificate=self.certificate,
                warn=warn,
            ) as collective,
            stay_within(self.container, collective),
            closing(self._read_rows(self._receive(batches, collective), rendezvous, backend, decoder)) as rows,
        ):

            def select_fit(index: int) -> OnRounds | None:
                self.current = index
                return None if rendezvous.rank else partial(sender.report, index)

            initial = contents_of(self.initial) if self.initial else None
            checkpoint_folder = self.checkpoints.open_folder(link, warn) if self.checkpoints else None
            spill = SpillFolder(spill_folder(rendezvous.rank), self.encrypts_spill)
            if self.container:
                spill = replace(spill, on_use=partial(warn, self.container.describe_spill()))
            context = FitContext(backend, collective, checkpoint_folder, spill)
            if not rendezvous.rank:
                context.on_search = lambda news: sender.report_search(self.current, news)
            if len(self.configs) == 1:
                results = [fit_rows(rows, self.configs[0], initial, context, select_fit(0))]
            else:
                results = fit_grid(rows, self.configs, initial, context, select_fit)
            decoder_info = json.dumps([decoder.name, decoder.reason]).encode()
            names, reasons = zip(*map(json.loads, collective.all_gather(decoder_info)), strict=True)
            return [result.with_summary(decoders=list(names), decoder_reasons=list(reasons)) for result in results]

    def _receive(self, batches: Iterable[pa.RecordBatch], collective: Collective) -> Iterable[pa.RecordBatch]:
        if self.scan is not None:
            return batches
        if self.is_shuffled:
            return receive_rows(batches, self.column_names)
        blocks = list_blocks(batches)
        if self.is_gathered:  # each task is given all blocks, since nobody knew which tasks would be workers
            executors = [name.decode() for name in collective.all_gather(find_executor(blocks).encode())]
            blocks = take_share(blocks, executors, collective.rank)
        return read_blocks(blocks)

    def _read_rows(
        self, batches: Iterable[pa.RecordBatch], rendezvous: Rendezvous, backend: Backend, decoder: Decoder
    ) -> Generator[RawRows, None, None]:
        """Yield this worker's rows, from Spark or from its share of the files, on the CPU or the GPU."""
        scan, names, roles = self.scan, self.column_names, self.configs[0].roles
        threads, uses_cudf = backend.threads, backend.traits.takes_cudf_tables
        if not uses_cudf:
            decoder.note_host("the worker computes on the CPU")
        elif roles.slot_orders:
            decoder.note_host("slots must be put in the model's order")
            uses_cudf = False
        if scan is None:
            if uses_cudf:
                decoder.note_host("Spark has decoded the rows")
            yield from rows_of_batches(batches, roles)
            return
        list(batches)  # Spark reuses only a Python process that has taken all its input
        if self.credentials:
            scan = replace(scan, opener=self.credentials)
        if uses_cudf:
            slices = slice_row_groups(scan, rendezvous.rank, rendezvous.size)
            yield from read_batches(scan, names, roles, slices, decoder, threads, backend.free_bytes())
        else:
            with closing(read_share(scan, names, rendezvous.rank, rendezvous.size, threads)) as read:
                yield from rows_of_batches(read, roles)


def split_off_credentials(scan: Scan) -> tuple[Scan, Opener | None]:
    """Return the scan without any keys, and the opener that has them, since PySpark may write a large scan to disk."""
    if scan.opener == scan.opener.without_secrets():
        return scan, None
    return replace(scan, opener=scan.opener.without_secrets()), scan.opener


def spill_folder(rank: int) -> str:
    """Return one of the executor's scratch folders. Workers take them in turn, since each may be a separate disk."""
    folders = [folder for folder in os.environ.get("SPARK_LOCAL_DIRS", "").split(",") if folder]
    return folders[rank % len(folders)] if folders else tempfile.gettempdir()
