"""Saving and loading stages through DataFrames, so on any file system that Spark can reach.

<path>/metadata   Spark's own JSON line: the class and its Params
<path>/booster    Parquet with the columns `index` and `bytes`: `Booster.to_bytes()` in chunks
"""

import posixpath
from typing import Any

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException
from pyspark.ml.util import DefaultParamsReader, DefaultParamsWriter, MLReader
from pyspark.sql import SparkSession

from spark_gbdt.errors import ModelFileError, SettingError
from spark_gbdt.model.booster import Booster
from spark_gbdt.spark.outcome import chunks

_CHUNKS_AT_ONCE = 8  # the JVM holds several copies of them, and a model with many categories may exceed its heap


class ModelWriter(DefaultParamsWriter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._booster_bytes = model.booster.to_bytes()

    def saveImpl(self, path: str) -> None:
        super().saveImpl(path)
        schema = pa.schema({"index": pa.int32(), "bytes": pa.binary()})
        batches = [
            pa.record_batch([[index], [chunk]], schema) for index, chunk in enumerate(chunks(self._booster_bytes))
        ]
        for first in range(0, len(batches), _CHUNKS_AT_ONCE):
            frame = self.sparkSession.createDataFrame(pa.Table.from_batches(batches[first : first + _CHUNKS_AT_ONCE]))
            # The codec is fixed because PyArrow must read it too.
            frame.write.parquet(posixpath.join(path, "booster"), mode="append", compression="snappy")


class ModelReader(MLReader):
    """Loads a model of one of the given classes."""

    def __init__(self, *model_classes: type) -> None:
        super().__init__()
        self._classes = {f"{cls.__module__}.{cls.__name__}": cls for cls in model_classes}

    def load(self, path: str) -> Any:
        metadata = _read_metadata(path, self.sparkSession)
        if metadata["class"] not in self._classes:
            expected = " or ".join(cls.__name__ for cls in self._classes.values())
            raise ModelFileError(f"{path} holds a {metadata['class']}, not a {expected}.")
        model = self._classes[metadata["class"]](_read_booster(path, self.sparkSession))
        model._resetUid(metadata["uid"])
        try:
            DefaultParamsReader.getAndSetParams(model, metadata)
        except (AttributeError, SettingError) as error:
            raise ModelFileError(f"{path} has Params that this release cannot read: {error}") from None
        return model


def _read_metadata(path: str, spark: SparkSession) -> dict[str, Any]:
    try:
        return DefaultParamsReader.loadMetadata(path, spark)
    except AnalysisException as error:
        raise ModelFileError(f"There is no saved model at {path}: {error.getMessage()}") from None
    except (ValueError, KeyError, TypeError):
        raise ModelFileError(f"The metadata of the model at {path} is damaged.") from None


def _read_booster(path: str, spark: SparkSession) -> Booster:
    try:
        frame = spark.read.schema("`index` int, `bytes` binary").parquet(posixpath.join(path, "booster"))
        rows: list[tuple[int, bytes]] = []
        while len(rows) % _CHUNKS_AT_ONCE == 0:
            found = frame.where(frame["index"].between(len(rows), len(rows) + _CHUNKS_AT_ONCE - 1)).collect()
            if not found:
                break
            rows += sorted(map(tuple, found))
    except AnalysisException as error:
        raise ModelFileError(f"The model at {path} is incomplete: {error.getMessage()}") from None
    except Py4JJavaError as error:
        if "FAILED_READ_FILE" not in str(error):
            raise
        raise ModelFileError(f"A file of the model at {path} is truncated or corrupt, or cannot be read.") from error
    try:
        return Booster.from_bytes(b"".join(chunk for _, chunk in rows))
    except ModelFileError as error:
        raise ModelFileError(f"The model at {path} cannot be loaded. {error}") from None
