"""The Python worker's side of `transform`.

Every worker imports this module before its first row, and compiles PySpark's modules from a zip without bytecode.
So nothing here may import `pyspark.ml` or Numba, which would cost each of them over a second.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import types

from spark_gbdt.backends.cpu.scoring.predictor import CpuPredictor, Threads
from spark_gbdt.backends.devices import Predictor, open_backend
from spark_gbdt.features.slot_order import SlotOrders, reorder_slots
from spark_gbdt.model.booster import Booster, compiled_of
from spark_gbdt.predict.scorer import Scorer
from spark_gbdt.spark.executor.score_results import ScoredBatch
from spark_gbdt.spark.executor.task_devices import choose_task_device, limit_threads
from spark_gbdt.utils.out_of_memory import explain_memory_errors

_PACKED_TYPES = (types.NumericType, types.BooleanType, types.DateType, types.TimestampType, types.TimestampNTZType)
Result = Callable[[ScoredBatch], pa.Array]


@dataclass(frozen=True)
class Packing:
    """Groups the feature columns by type. Each group is sent as one array column, and no value is converted.

    The JVM writes fewer columns to Arrow far faster, because Spark measures every column again after each row.
    """

    groups: list[list[int]]  # the positions of the columns that travel together

    @classmethod
    def of(cls, fields: Sequence[types.StructField]) -> "Packing":
        """Group the numeric, boolean and time columns by type. Every other column is a group by itself."""
        groups: dict[types.DataType | int, list[int]] = {}
        for position, column in enumerate(fields):
            key = column.dataType if isinstance(column.dataType, _PACKED_TYPES) else position
            groups.setdefault(key, []).append(position)
        return cls(list(groups.values()))

    def unpack(self, arrays: Sequence[pa.Array], names: list[str]) -> pa.RecordBatch | np.ndarray:
        """Restore the columns in their original order.

        If all are floats of one type, they already form a (rows, features) matrix, which is returned instead.
        """
        if len(arrays) == 1 and len(names) > 1 and pa.types.is_floating(arrays[0].type.value_type):
            return _to_numpy(arrays[0].flatten()).reshape(-1, len(names))
        rows = len(arrays[0])
        columns: dict[int, pa.Array] = {}
        for group, array in zip(self.groups, arrays, strict=True):
            if len(group) > 1:
                array = array.flatten().take((np.arange(len(group))[:, None] + len(group) * np.arange(rows)).ravel())
            columns |= {position: array.slice(index * rows, rows) for index, position in enumerate(group)}
        return pa.record_batch([columns[position] for position in range(len(columns))], names=names)


def _to_numpy(values: pa.Array) -> np.ndarray:
    """Return floats as a NumPy array, with NaN for null. `to_numpy` imports pandas, so it is avoided if possible."""
    if values.null_count or not len(values):
        return values.to_numpy(zero_copy_only=False)
    dtype = np.dtype(f"f{values.type.byte_width}")
    return np.frombuffer(values.buffers()[1], dtype, len(values), values.offset * dtype.itemsize)


@dataclass(frozen=True)
class StoredBooster:
    """A serialized booster. It is hashed and compared by its digest, which makes it a cheap cache key."""

    digest: bytes
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def of(cls, booster: Booster) -> "StoredBooster":
        """Serialize a booster."""
        data = booster.to_bytes()
        return cls(hashlib.sha256(data).digest(), data)


@lru_cache(maxsize=4)  # Spark reuses a Python process for many tasks
def load_booster(stored: StoredBooster) -> Booster:
    """Deserialize a booster, or return the one that this process has cached."""
    return Booster.from_bytes(stored.data)


@dataclass(frozen=True)
class ScoreTask:
    """The function of a scoring UDF, with the model and all else that it needs on an executor."""

    stored: StoredBooster
    packing: Packing
    slot_orders: SlotOrders  # by the model's names of the columns
    offset: str | None  # the name of a column that follows the features
    rounds: int | None
    device: str
    takes_local_gpu: bool
    result: Result

    def run(self, batches: Iterator[Sequence[pa.Array]]) -> Iterator[pa.Array]:
        """Yield one result array for each batch, which holds the packed features and then any offset."""
        with self._open_predictor() as predictor, explain_memory_errors("score"):
            yield from self._score_batches(batches, predictor)

    def _score_batches(self, batches: Iterator[Sequence[pa.Array]], predictor: Predictor) -> Iterator[pa.Array]:
        """Score the batches. As a separate function, it frees the scorer's arrays before the back end closes."""
        booster = load_booster(self.stored)
        scorer = Scorer(compiled_of(booster), predictor, self.rounds)
        for batch in batches:
            rows = self.packing.unpack(batch[: len(self.packing.groups)], booster.input_columns)
            rows = reorder_slots(pa.table(rows), self.slot_orders) if self.slot_orders else rows
            yield self.result(ScoredBatch(scorer, rows, () if self.offset is None else (batch[-1], self.offset)))

    @contextmanager
    def _open_predictor(self) -> Iterator[Predictor]:
        task = TaskContext.get()
        assert task is not None
        device, gpu = choose_task_device(task, self.device, self.takes_local_gpu)
        if device == "cpu":
            with closing(Threads(limit_threads(task.cpus()))) as threads:
                yield CpuPredictor(threads)
        else:
            with open_backend(device, limit_threads(task.cpus()), gpu) as backend:
                yield backend
