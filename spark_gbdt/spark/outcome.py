"""What the workers send back to the driver, as rows: the model and its summary, or why they failed.

A failure is a row too. A task that raises is tried again, and its message is buried in a JVM trace.
"""

import json
import time
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

import pyarrow as pa

from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.errors import DataError, GBDTError, WorkerError
from spark_gbdt.model.booster import Booster
from spark_gbdt.spark.direct.refusal import Refusal

SCHEMA = "kind string, payload binary"
CHUNK_BYTES = 4 << 20


def chunks(data: bytes) -> Iterator[bytes]:
    return (data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES))


_ERROR_TYPES = {error_type.__name__: error_type for error_type in (*GBDTError.__subclasses__(), Refusal)}


@dataclass(frozen=True, order=True)
class _Failure:
    may_be_consequence: bool  # a worker that has lost a peer knows less than that peer
    time: float
    error_type: str
    message: str


def success_rows(booster: Booster, summary: FitSummary) -> Iterator[pa.RecordBatch]:
    yield _row("summary", json.dumps(asdict(summary)).encode())
    for chunk in chunks(booster.to_bytes()):
        yield _row("booster", chunk)


def failure_row(error: Exception, rank: int) -> pa.RecordBatch:
    error_type = next((cls.__name__ for cls in type(error).__mro__ if cls in _ERROR_TYPES.values()), None)
    if error_type:
        failure = _Failure(isinstance(error, WorkerError), time.time(), error_type, str(error))
    else:
        trace = "".join(traceback.format_tb(error.__traceback__, limit=-3)).rstrip()
        message = f"Worker {rank} failed with {type(error).__name__}: {error}\n{trace}"
        failure = _Failure(False, time.time(), WorkerError.__name__, message)
    return _row("failure", json.dumps(asdict(failure)).encode())


def read_outcome(rows: Iterable[tuple[str, bytes]]) -> tuple[Booster, FitSummary]:
    """Return the model, or raise the first real cause of failure."""
    payloads: dict[str, list[bytes]] = {"summary": [], "booster": [], "failure": []}
    for kind, payload in rows:
        payloads[kind].append(payload)
    if payloads["failure"]:
        cause = min(_Failure(**json.loads(payload)) for payload in payloads["failure"])
        raise _ERROR_TYPES[cause.error_type](cause.message)
    if not payloads["summary"]:  # Spark runs no task on a frame that it knows to be empty
        raise DataError("The training data has no rows.")
    return Booster.from_bytes(b"".join(payloads["booster"])), FitSummary(**json.loads(payloads["summary"][0]))


def _row(kind: str, payload: bytes) -> pa.RecordBatch:
    return pa.record_batch({"kind": [kind], "payload": [payload]})
