"""A Spark fit's `checkpointDir`: who writes to it, and how its checkpoints are deleted once the fit has succeeded.

The driver writes for the first worker, since a Python worker has no access to Hadoop. Only where the driver cannot does
that worker write, and then only to a mount.
"""

import json
import logging
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError, SettingError
from spark_gbdt.io import uri
from spark_gbdt.io.stores import LocalStore, Store, limit_mode, name_draft
from spark_gbdt.params.settings import camel_case
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.channel.messages import Message
from spark_gbdt.spark.channel.receiver import ReportReceiver
from spark_gbdt.spark.channel.worker_link import DriverLink
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line, is_connect
from spark_gbdt.spark.storage.hadoop import FAILURES, HadoopFiles
from spark_gbdt.training.checkpoints.folder import CheckpointFolder, belongs_to_layout

logger = logging.getLogger("spark_gbdt")

Task = Callable[[Iterable[pa.RecordBatch]], Iterator[pa.RecordBatch]]

_FAILURES: tuple[type[Exception], ...] = (*FAILURES, GBDTError)
_postponed: ContextVar[list[Callable[[], object]] | None] = ContextVar("postponed_deletions", default=None)


@dataclass(frozen=True)
class CheckpointAccess:
    """Tells the first worker where the checkpoint folder is, and whether to go through the driver to reach it."""

    location: str
    run_id: str
    is_through_driver: bool

    def open_folder(self, link: DriverLink, warn: Callable[[str], None]) -> CheckpointFolder:
        """Open the checkpoint folder on a worker."""
        store = DriverStore(self.location, link) if self.is_through_driver else LocalStore(self.location)
        return CheckpointFolder(store, camel_case, self.run_id, warn)


class CheckpointDir:
    """Manages the checkpoint folder on the driver, through all attempts of one stage."""

    def __init__(self, spark: SparkSession, location: str) -> None:
        self._is_connect = self._workers_write = is_connect(spark)
        store = _open_mount(location) if self._is_connect else _open_as_spark_does(spark, location)
        self._folder = CheckpointFolder(store, camel_case, secrets.token_hex(8))
        if not self._is_connect:
            self._folder.check_writable()

    @property
    def folder_for_workers(self) -> CheckpointFolder | None:
        """The folder if the workers write to it themselves, so that the executors can check it."""
        return self._folder if self._workers_write else None

    def choose_writer(self, is_in_reach: bool, run_on_executors: Callable[[Task], object]) -> None:
        """Leave the checkpoints to the workers if they cannot reach the driver, and check that they can write them."""
        store = self._folder.store
        if not is_in_reach and not self._workers_write:
            if not isinstance(store, LocalStore):
                raise SettingError(
                    f"The driver writes the checkpoints to {store.location}, but the workers cannot reach it. "
                    "Set workerPorts to TCP ports that are open to the executors, with one more than the workers on "
                    "the driver's host need, or set checkpointDir to a file: folder that every executor mounts."
                )
            self._workers_write = True
            run_on_executors(partial(_call_in_task, self._folder.check_writable))

    def grant_access(self, receiver: ReportReceiver) -> CheckpointAccess:
        """Serve one attempt's checkpoints through `receiver`, unless `choose_writer` has left them to the workers."""
        store = self._folder.store
        if not self._workers_write:
            receiver.answer = partial(serve_request, store)
        return CheckpointAccess(store.location, self._folder.run_id, not self._workers_write)

    def delete_fits(
        self, keys: Collection[str], with_earlier_attempts: bool, run_on_executors: Callable[[Task], object]
    ) -> str | None:
        """Delete these fits' checkpoints, now or once that is no longer postponed. Return a warning if it fails."""
        delete_files = partial(self._folder.delete_fits, keys, with_earlier_attempts)

        def delete() -> str | None:
            try:
                if self._workers_write:
                    # The driver and the executors may be different users, who can each delete only what they wrote.
                    if not self._is_connect:
                        with suppress(OSError):
                            delete_files()
                    run_on_executors(partial(_call_in_task, delete_files))
                if not self._is_connect:
                    delete_files()
            except _FAILURES as error:
                logger.warning("%s", warning := self._folder.describe_undeleted(first_line(error)))
                return warning
            return None

        if (postponed := _postponed.get()) is None:
            return delete()
        postponed.append(delete)
        return None


@contextmanager
def postpone_checkpoint_deletion() -> Iterator[None]:
    """Keep the checkpoints of the fits in this block until all of it has succeeded, such as the saving of a model."""
    deletions: list[Callable[[], object]] = []
    token = _postponed.set(deletions)
    try:
        yield
    finally:
        _postponed.reset(token)
    for delete in deletions:
        delete()


def _call_in_task(action: Callable[[], None], batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    list(batches)  # Spark reuses only a Python process that has taken all its input
    try:
        action()
    except (OSError, SettingError) as error:
        yield outcome.encode_failure(error, 0)


def _open_as_spark_does(spark: SparkSession, location: str) -> Store:
    """Resolve the location with the session's Hadoop configuration, and open a store for it."""
    try:
        with _convert_to_os_errors():
            files = HadoopFiles(spark, location)
    except OSError as error:
        raise SettingError(f"checkpointDir cannot be opened: {error}") from None
    # Hadoop's local file system ignores the process's umask, and puts a checksum file beside each file.
    local = uri.local_path(files.location)
    return LocalStore(local) if local else HadoopStore(files)


def _open_mount(location: str) -> Store:
    """Open a folder that every executor mounts, as Spark Connect requires.

    A Connect client can write through Hadoop only with tasks, and those cannot start while workers hold the cores.
    """
    path = uri.local_path(location)
    if not path or not path.startswith("/"):
        raise SettingError(
            "Over Spark Connect, checkpointDir must be the absolute path of a folder that every executor mounts, "
            f"but it is {location!r}. Name the path at which that store is mounted, or use a classic session."
        )
    return LocalStore(path)


@dataclass(frozen=True)
class DriverStore:
    """A worker's `Store`, whose every call is a request that `serve_request` carries out on the driver."""

    location: str
    link: DriverLink

    def list_names(self, folder: str) -> list[str]:
        return list(json.loads(self._ask("list", folder)))

    def read(self, path: str) -> bytes:
        return self._ask("read", path)

    def write(self, path: str, data: bytes) -> None:
        self._ask("write", path, data)

    def delete(self, path: str) -> None:
        self._ask("delete", path)

    def _ask(self, operation: str, path: str, data: bytes = b"") -> bytes:
        return self.link.request({"kind": "request", "operation": operation, "path": path}, data).result()


def serve_request(store: Store, request: Message, data: bytes) -> bytes:
    """Carry out a worker's request on the driver. Only the paths of checkpoints are allowed."""
    path = request["path"]
    if not belongs_to_layout(path):
        raise PermissionError(f"{path!r} is not the path of a checkpoint")
    match request["operation"]:
        case "list":
            return json.dumps(store.list_names(path)).encode()
        case "read":
            return store.read(path)
        case "write":
            store.write(path, data)
        case "delete":
            store.delete(path)
    return b""


@contextmanager
def _convert_to_os_errors() -> Iterator[None]:
    """Raise the JVM's exceptions as Python's, without their stacks."""
    try:
        yield
    except SPARK_ERRORS as error:
        text = first_line(error)
        raise (FileNotFoundError if text.startswith("java.io.FileNotFoundException") else OSError)(text) from None


class HadoopStore:
    """The driver's `Store` on any of Hadoop's file systems."""

    def __init__(self, files: HadoopFiles) -> None:
        self._files, self.location = files, files.location

    def list_names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), _convert_to_os_errors():
            return self._files.list_names(uri.join(self.location, folder))
        return []

    def read(self, path: str) -> bytes:
        with _convert_to_os_errors():
            return self._files.read(uri.join(self.location, path))

    def write(self, path: str, data: bytes) -> None:
        """Write a draft, with no more permissions than the folder has, and rename it."""
        draft, folder_mode = name_draft(path), 0o777
        with suppress(FileNotFoundError), _convert_to_os_errors():
            folder_mode = self._files.get_mode(self.location)
        try:
            with _convert_to_os_errors():
                self._files.write(uri.join(self.location, draft), outcome.chunks(data), limit_mode(0o666, folder_mode))
                self._files.replace_file(uri.join(self.location, draft), uri.join(self.location, path))
        except OSError:
            with suppress(OSError):
                self.delete(draft)
            raise

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError), _convert_to_os_errors():
            self._files.delete(uri.join(self.location, path))
