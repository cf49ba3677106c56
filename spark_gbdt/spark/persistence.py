"""Saves and loads estimators and models through DataFrames, which works on any file system that Spark can reach.

<path>/metadata   Spark's JSON line: the class, its Params, and a model's lineage
<path>/booster    Parquet with the columns `index` and `bytes`: `Booster.to_bytes()` in chunks
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader
from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.ensemble.file_format import decode
from spark_gbdt.errors import ModelFileError, SettingError
from spark_gbdt.io import uri
from spark_gbdt.model.booster import Booster
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.spark.channel.outcome import chunks
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line, is_connect, release
from spark_gbdt.spark.storage import connect
from spark_gbdt.spark.storage.destinations import Destination
from spark_gbdt.spark.storage.hadoop import FAILURES

# Texts in Spark's error for a corrupt file. Spark 4 has the first, and 3.5 the others.
_UNREADABLE = ("FAILED_READ_FILE", "Encountered error while reading file", "is not a Parquet file")
_LOAD_ERRORS: tuple[type[Exception], ...] = (ModelFileError, *SPARK_ERRORS)
_CHUNKS_AT_ONCE = 8  # the JVM holds several copies of them, and a model with many categories may exceed its heap
_CHUNKS = "`index` int, `bytes` binary"
_METADATA = {"class": str, "uid": str, "sparkVersion": str, "paramMap": dict, "defaultParamMap": dict}


class StageWriter(DefaultParamsWriter):
    """Saves a stage's class and Params. When overwriting, it keeps a complete copy at all times."""

    _extra_metadata: dict[str, Any] | None = None

    def save(self, path: str) -> None:
        """Save the stage. Spark's `save` would delete whatever lies at the path before it writes anything."""
        if not self.shouldOverwrite:
            return self.saveImpl(path)
        if is_connect(self.sparkSession):
            return connect.replace(self.sparkSession, path, self._write)
        destination = Destination(self.sparkSession, path)
        destination.check(overwrite=True, inputs=())
        with destination.draft(overwrite=True) as draft:
            self.saveImpl(draft)

    def saveImpl(self, path: str) -> None:
        self._write(path, "error", {})  # files left by another model would corrupt this one

    def _write(self, path: str, mode: str, options: Mapping[str, str]) -> None:
        spark: Any = self.sparkSession  # Spark 3.5 asks for a SparkContext here, but takes only its version
        metadata = self._get_metadata_to_save(self.instance, spark, self._extra_metadata)
        line = spark.createDataFrame([(metadata,)], "value string")
        line.coalesce(1).write.options(**options).mode(mode).text(uri.join(path, "metadata"))


class ModelWriter(StageWriter):
    """Saves a model: its Params, and its booster as numbered chunks in Parquet."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._booster_bytes = model._booster.to_bytes()  # all rounds, so that numTreesToUse can be raised again
        self._extra_metadata = model._lineage and {"lineage": model._lineage}

    def _write(self, path: str, mode: str, options: Mapping[str, str]) -> None:
        super()._write(path, mode, options)
        numbered = list(enumerate(chunks(self._booster_bytes)))
        for first in range(0, len(numbered), _CHUNKS_AT_ONCE):
            frame = _to_frame(numbered[first : first + _CHUNKS_AT_ONCE], self.sparkSession)
            writer = frame.write.options(**options).mode("append" if first else mode)
            # The codec is fixed because PyArrow must read it too.
            writer.parquet(uri.join(path, "booster"), compression="snappy")


def _to_frame(numbered: list[tuple[int, bytes]], spark: SparkSession) -> DataFrame:
    if release(spark) < (4, 0):
        return spark.createDataFrame(numbered, _CHUNKS).coalesce(1)
    schema = pa.schema({"index": pa.int32(), "bytes": pa.binary()})
    batches = (pa.record_batch([[index], [chunk]], schema) for index, chunk in numbered)
    return spark.createDataFrame(pa.Table.from_batches(batches))


class StageReader(MLReader):
    """Loads a stage of one of the given classes. Spark's reader imports and calls whatever the metadata names."""

    def __init__(self, *classes: Any) -> None:
        super().__init__()
        self._classes = classes

    def load(self, path: str) -> Any:
        try:
            return self._load(path)
        except ModelFileError as error:
            with suppress(*FAILURES):  # a reader may have no right to list the parent
                if interruption := _describe_interruption(path, self.sparkSession):
                    raise ModelFileError(interruption) from error
            raise

    def _load(self, path: str) -> Any:
        metadata = _read_metadata(path, self.sparkSession)
        known = {f"{cls.__module__}.{cls.__name__}": cls for given in self._classes for cls in _walk_subclasses(given)}
        if metadata["class"] not in known:
            expected = " or ".join(cls.__name__ for cls in self._classes)
            raise ModelFileError(f"{path} holds a {metadata['class']}, not a {expected}.")
        stage = self._create(known[metadata["class"]], path, metadata)
        stage._resetUid(metadata["uid"])
        try:
            DefaultParamsReader.getAndSetParams(stage, metadata)
            stage._update_implied_defaults()  # those of the release that saved it no longer apply
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelFileError(f"{path} has Params that this release cannot read: {error}") from None
        return stage

    def _create(self, cls: type, path: str, metadata: Mapping[str, Any]) -> Any:
        """Create the stage, before its Params are set."""
        return cls()


class ModelReader(StageReader):
    """Loads a model with its booster, or makes one from a file that `Booster.save` wrote."""

    def load(self, path: str | os.PathLike[str]) -> Any:
        path = os.fspath(path)
        if (local := uri.local_path(path)) and os.path.isfile(local):
            return self._wrap(Booster.load(local), path)
        try:
            return super().load(path)
        except _LOAD_ERRORS:
            if (data := _read_file(path, self.sparkSession)) is None:
                raise
        return self._wrap(Booster(decode(data, path)), path)

    def _wrap(self, booster: Booster, path: str) -> Any:
        """Return a model of the class for the booster's task."""
        task = OBJECTIVES[booster.objective].task
        try:
            return next((cls for cls in self._classes if cls._task == task), self._classes[0])(booster)
        except SettingError as error:
            raise ModelFileError(f"The model at {path} cannot be loaded. {error}") from None

    def _create(self, cls: type, path: str, metadata: Mapping[str, Any]) -> Any:
        model = cls(_read_booster(path, self.sparkSession))
        model._lineage = metadata.get("lineage")
        return model


def _describe_interruption(path: str, spark: SparkSession) -> str | None:
    if is_connect(spark):
        return connect.describe_interruption(spark, path)
    return Destination(spark, path).describe_interruption()


def _walk_subclasses(cls: type) -> Iterator[type]:
    yield cls
    subclasses: list[type] = cls.__subclasses__()
    for subclass in subclasses:
        yield from _walk_subclasses(subclass)


def _read_metadata(path: str, spark: SparkSession) -> dict[str, Any]:
    try:
        metadata = json.loads(spark.read.text(uri.join(path, "metadata")).take(1)[0][0])
        if all(isinstance(metadata[key], expected_type) for key, expected_type in _METADATA.items()):
            return metadata
    except AnalysisException as error:
        raise ModelFileError(f"There is no saved model at {path}: {first_line(error)}") from None
    except SPARK_ERRORS as error:
        raise _to_model_file_error(path, error) from error
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    raise ModelFileError(f"The metadata of the model at {path} is damaged.")


def _to_model_file_error(path: str, error: Exception) -> ModelFileError:
    """Return a `ModelFileError` if Spark's error is about an unreadable file. Raise any other error again."""
    if not any(sign in str(error) for sign in _UNREADABLE):
        raise error
    return ModelFileError(f"A file of the model at {path} is truncated or corrupt, or cannot be read.")


def _read_file(path: str, spark: SparkSession) -> bytes | None:
    """Return the content of a single file on any of Spark's file systems, or None if the path is not one."""
    try:
        files = spark.read.format("binaryFile").load(uri.escape_glob(path))
        names = [uri.split_name(uri.decode(file))[1] for file in files.inputFiles()]
    except SPARK_ERRORS:
        return None
    return bytes(files.select("content").collect()[0][0]) if names == [uri.split_name(path)[1]] else None


def _read_booster(path: str, spark: SparkSession) -> Booster:
    try:
        frame = spark.read.schema(_CHUNKS).parquet(uri.join(path, "booster"))
        rows: list[tuple[int, bytes]] = []
        while len(rows) % _CHUNKS_AT_ONCE == 0:
            found = frame.where(frame["index"].between(len(rows), len(rows) + _CHUNKS_AT_ONCE - 1)).collect()
            if not found:
                break
            rows += sorted((index, chunk or b"") for index, chunk in found)
    except AnalysisException as error:
        raise ModelFileError(f"The model at {path} is incomplete: {first_line(error)}") from None
    except SPARK_ERRORS as error:
        raise _to_model_file_error(path, error) from error
    try:
        return Booster.from_bytes(b"".join(chunk for _, chunk in rows))
    except ModelFileError as error:
        raise ModelFileError(f"The model at {path} cannot be loaded. {error}") from None
