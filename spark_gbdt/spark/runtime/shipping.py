"""Pickles this package along with a task's function, for executors that lack it. That needs no job and no setting."""

import hashlib
import io
import operator
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from pyspark import cloudpickle
from pyspark.serializers import CloudPickleSerializer
from pyspark.sql import SparkSession

import spark_gbdt
from spark_gbdt.spark.runtime import unpacking
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, is_connect
from spark_gbdt.utils.package_files import read_package_files

cloudpickle.register_pickle_by_value(unpacking)

_SPARE_BYTES = 64 * 1024  # for the keys, and for what PySpark pickles along with a function


class Shipped:
    """Wraps a function so that unpickling first makes this package importable, and then gives the bare function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, batches: Any) -> Any:
        return self._function(batches)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Package(), self._function), 1)  # a tuple is unpickled in order


@contextmanager
def attach_secrets(spark: SparkSession, task: Any, **keys: Any) -> Iterator[Callable[..., Any]]:
    """Yield a function that runs the dataclass `task` with the secret fields `keys`, which never reach a file.

    Classic PySpark passes every broadcast through files, and it broadcasts a large function, such as one with an
    initial model. A large task is therefore broadcast without the keys, for as long as this block lasts.
    """
    if is_connect(spark) or len(pickled := CloudPickleSerializer().dumps(task)) <= count_free_bytes(spark):
        yield replace(task, **keys)
        return
    broadcast = spark.sparkContext.broadcast(pickled)
    try:
        yield partial(_run_with_keys, broadcast, keys)
    finally:
        with suppress(*SPARK_ERRORS):  # the application may have ended
            broadcast.destroy()
        Path(broadcast._path).unlink(missing_ok=True)


def count_free_bytes(spark: SparkSession) -> int:
    """Return how large a task may be for classic PySpark to keep it in memory, along with this package and the keys."""
    context = spark.sparkContext
    assert context._jvm is not None
    return int(context._jvm.PythonUtils.getBroadcastThreshold(context._jsc)) - len(_make_archive()[0]) - _SPARE_BYTES


def _run_with_keys(broadcast: Any, keys: dict[str, Any], batches: Any) -> Any:
    return replace(cloudpickle.loads(broadcast.value), **keys)(batches)


class _Package:
    """Calls `unpacking.make_importable` with the package's archive when it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return unpacking.make_importable, (spark_gbdt.__version__, *_make_archive())


@cache
def _make_archive() -> tuple[bytes, str]:
    """Return a zip of this package's files, and a short digest of it.

    The zip is compressed in one piece, which makes it a quarter smaller. Spark warns of any task of over 1,000 KiB.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in read_package_files():
            archive.writestr(name, content)
    return zlib.compress(buffer.getvalue()), hashlib.sha256(buffer.getvalue()).hexdigest()[:16]
