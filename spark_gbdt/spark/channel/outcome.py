"""What the workers send back to the driver, as rows: the models and their summaries, or why they failed.

A failure is a row too, unless it is the loss of a peer. Spark retries a task that raises, and buries its message.
A model goes over the worker's own connection where there is one, since Spark copies and compresses a row many times.
"""

import json
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from spark_gbdt.ensemble import file_format
from spark_gbdt.errors import (
    DataError,
    GBDTError,
    OutOfGpuMemoryError,
    OutOfMemoryError,
    UnsupportedScan,
    WorkerError,
    WorkerLost,
)
from spark_gbdt.spark.channel.messages import CONNECT_SECONDS
from spark_gbdt.spark.channel.worker_link import DriverLink
from spark_gbdt.training.progress.summary import FitSummary
from spark_gbdt.training.result import FitResult, TrainingState
from spark_gbdt.utils.out_of_memory import make_memory_error

# The binary column also keeps the RAPIDS Accelerator from replacing these stages, which would drop a task's profile.
SCHEMA = "kind string, payload binary"
CHUNK_BYTES = 4 << 20

_ERROR_TYPES = {
    error_type.__name__: error_type
    for error_type in (*GBDTError.__subclasses__(), OutOfMemoryError, OutOfGpuMemoryError, UnsupportedScan)
}


@dataclass(frozen=True, order=True)
class _Failure:
    """A worker's error. The fields are ordered so that the smallest failure is the likeliest root cause."""

    may_be_consequence: bool  # a worker that has lost a peer knows less than that peer
    time: float
    error_type: str
    message: str
    fit: int  # the index of the failed fit among the stage's fits


def chunks(data: bytes) -> Iterator[bytes]:
    """Split bytes into chunks of at most `CHUNK_BYTES`."""
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


def encode_results(results: Sequence[FitResult], link: DriverLink) -> Iterator[pa.RecordBatch]:
    """Yield, for each fit, a row with its training state and summary, and then its model.

    That is the name under which the driver has received the file, or else the file in chunks.
    """
    is_connected = True
    for fit, result in enumerate(results):
        yield _make_row("summary", json.dumps([asdict(result.training_state), asdict(result.summary)]).encode())
        file = file_format.encode(result.contents)
        name = file[-file_format.CHECKSUM_BYTES :].hex()  # so that the chunks of different attempts never mix
        if is_connected := is_connected and _send_file(name, file, link):
            yield _make_row(f"sent {fit}", name.encode())
        else:
            yield from (_make_row(f"model {fit}", chunk) for chunk in chunks(file))


def _send_file(name: str, file: bytes, link: DriverLink) -> bool:
    """Send a model file to the driver, and return whether all of it has arrived."""
    try:
        for number, chunk in enumerate(chunks(file)):
            link.request({"kind": "model", "name": name, "chunk": number}, chunk).result(CONNECT_SECONDS)
    except OSError:  # which includes a timeout
        return False
    return True


def send_rows(rows: Iterable[pa.RecordBatch], link: DriverLink) -> None:
    """Send a gathered worker's rows over its stream, and then that it has finished or has lost a peer."""
    loss = None
    with suppress(ConnectionError):  # the driver takes a broken stream for a lost worker
        try:
            for row in (row for batch in rows for row in batch.to_pylist()):
                link.request({"kind": "row", "type": row["kind"]}, row["payload"]).result()
        except WorkerLost as error:
            loss = str(error)
        link.request({"kind": "finished", "loss": loss}).result()


def encode_failure(error: Exception, rank: int, fit: int = 0) -> pa.RecordBatch:
    """Encode an error as a row. One that is not of this package's types becomes a `WorkerError`."""
    if isinstance(error, MemoryError) and not isinstance(error, GBDTError):
        error = make_memory_error(error, "fit")
    error_type = next((cls.__name__ for cls in type(error).__mro__ if cls in _ERROR_TYPES.values()), None)
    if error_type:
        may_be_consequence = isinstance(error, WorkerError) and not isinstance(error, MemoryError)
        failure = _Failure(may_be_consequence, time.time(), error_type, str(error), fit)
    else:
        advice = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
        message = f"Worker {rank} failed with {type(error).__name__}: {error}\n{advice}"
        failure = _Failure(False, time.time(), WorkerError.__name__, message, fit)
    return _make_row("failure", json.dumps(asdict(failure)).encode())


def raise_failure(rows: Sequence[tuple[Any, ...]], prefix_of: Callable[[int], str] = lambda _: "") -> None:
    """Raise the root cause among the failure rows, if there are any. `prefix_of` names a fit in the message."""
    if failures := [_Failure(**json.loads(payload)) for row_type, payload in rows if row_type == "failure"]:
        first = min(failures)
        error_type = _ERROR_TYPES[first.error_type]
        raise error_type(first.message if error_type is UnsupportedScan else prefix_of(first.fit) + first.message)


def read_outcome(
    rows: Sequence[tuple[Any, ...]], received: Mapping[str, Mapping[int, bytes]], prefix_of: Callable[[int], str]
) -> list[FitResult]:
    """Decode the fits' results from the rows and from the chunks of the `received` models, or raise their failure.

    `prefix_of` names a fit in the message.
    """
    raise_failure(rows, prefix_of)
    summaries = [json.loads(payload) for row_type, payload in rows if row_type == "summary"]
    if not summaries:  # Spark runs no task on a frame that it knows to be empty
        raise DataError("The training data has no rows.")
    results = []
    for fit, (state, summary) in enumerate(summaries):
        sent = [received[payload.decode()] for row_type, payload in rows if row_type == f"sent {fit}"]
        parts = sent[0].values() if sent else (payload for row_type, payload in rows if row_type == f"model {fit}")
        contents = file_format.decode(b"".join(parts), "The fitted model")
        results.append(FitResult(contents, TrainingState(**state), FitSummary(**summary)))
    return results


def _make_row(kind: str, payload: bytes) -> pa.RecordBatch:
    return pa.record_batch({"kind": [kind], "payload": [payload]})
