"""Writing a job's scores, in a form that their format can hold."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame, SparkSession, functions, types

from spark_gbdt.data.targets import is_reversed
from spark_gbdt.errors import SettingError
from spark_gbdt.spark.columns import VECTOR_TYPES, Columns, reference
from spark_gbdt.spark.destinations import Destination
from spark_gbdt.spark.jobs.inputs.formats import PLAIN_FILES, TABLE, format_by_name, suffix_of
from spark_gbdt.spark.jobs.job_file import Storage
from spark_gbdt.spark.model import BoostingModel

_TEXT_FORMATS = ("csv", "json")
# Spark's own defaults escape a quote with a backslash, which few other programs read, and trim every value.
_CSV = {"header": "true", "escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}
_NESTED = (types.ArrayType, types.MapType, types.StructType)


class Output:
    """Refuses at once to replace anything that it should not."""

    def __init__(
        self, spark: SparkSession, storage: Storage, path: str, overwrite: bool, inputs: Iterable[str]
    ) -> None:
        self._storage, self._path, self._overwrite = storage, path, overwrite
        self._format = storage.format or format_by_name(path) or "parquet"
        self._kind = self._format.lower()
        self._is_one_file = self._kind in _TEXT_FORMATS and format_by_name(path) == self._kind
        if not storage.format and suffix_of(path) in (".xlsx", ".xls", ".txt"):
            raise SettingError(f"The format of {path} is not clear. End its name in .csv, or pass --output-format.")
        if self._is_one_file and not path.lower().rstrip("/").endswith(suffix_of(path)):
            raise SettingError("For compressed files, name a folder and pass --output-option compression=gzip.")
        if self._kind == TABLE:
            if not overwrite and spark.catalog.tableExists(path):
                raise SettingError(f"The table {path} already exists. Pass --overwrite to replace it.")
            return
        self._destination = Destination(spark, path)
        self._destination.check(overwrite, inputs)
        names = self._destination.present_names()
        is_earlier_file = self._is_one_file and names == {os.path.basename(path)} and not os.path.isdir(path)
        is_sparks = all(name.startswith(("part-", "_", ".")) for name in names) and not os.path.isfile(path)
        if self._kind in PLAIN_FILES and not (is_sparks or is_earlier_file):
            raise SettingError(f"{path} holds something other than Spark's output, so it is not overwritten.")

    def write(self, scored: DataFrame, model: BoostingModel) -> None:
        if self._storage.columns:
            columns = Columns.of(scored)
            scored = scored.select([reference(columns.find(own, "--columns").name) for own in self._storage.columns])
        if self._kind in _TEXT_FORMATS:
            scored = scored.select([own for field in scored.schema.fields for own in self._as_text(field, model)])
        defaults = _CSV | {"sep": "\t" if suffix_of(self._path) == ".tsv" else ","} if self._kind == "csv" else {}
        given = self._storage.spelled_options() if self._kind in _TEXT_FORMATS else self._storage.options
        writer = scored.write.options(**defaults).options(**given)
        mode = "overwrite" if self._overwrite else "errorifexists"
        if self._kind == TABLE:
            writer.mode(mode).saveAsTable(self._path)
        elif self._kind not in PLAIN_FILES:  # such as Delta, which keeps its history and replaces rows safely itself
            writer.format(self._format).mode(mode).save(self._path)
        else:
            with self._destination.draft(self._overwrite) as draft:
                writer.format(self._format).save(draft)
                if self._is_one_file and draft.startswith("file:") and not {"compression", "encoding"} & set(given):
                    has_header = self._kind == "csv" and str(given.get("header", True)).lower() == "true"
                    header_lines = has_header * (1 + sum(name.count("\n") for name in scored.columns))
                    _join_parts(Path(draft.removeprefix("file:")), header_lines)

    def _as_text(self, field: types.StructField, model: BoostingModel) -> list[Column]:
        column, is_vector = reference(field.name), isinstance(field.dataType, VECTOR_TYPES)
        if field.name == _output(model, "rawPredictionCol") and not self._storage.columns:
            return []
        column = vector_to_array(column) if is_vector else column
        if self._kind == "csv" and (names := _slot_names(field, model)):
            return [column[at].alias(f"{field.name}_{name}") for at, name in enumerate(names)]
        is_nested = self._kind == "csv" and (is_vector or isinstance(field.dataType, _NESTED))
        return [(functions.to_json(column) if is_nested else column).alias(field.name)]


def _output(model: BoostingModel, param: str) -> str | None:
    return model.getOrDefault(param) if model.hasParam(param) else None


def _slot_names(field: types.StructField, model: BoostingModel) -> list[object]:
    """Of one of the model's own Vectors."""
    contents = model.booster._contents
    if not isinstance(field.dataType, VECTOR_TYPES):
        return []
    if field.name in (_output(model, "probabilityCol"), _output(model, "rawPredictionCol")):
        classes = contents.classes or []
        return [
            str(own).lower() if isinstance(own, bool) else own for own in classes[:: -1 if is_reversed(classes) else 1]
        ]
    if field.name == _output(model, "shapCol"):  # a very long one has no names
        return [slot["name"] for slot in (field.metadata or {})["ml_attr"].get("attrs", {}).get("numeric", [])]
    if field.name == _output(model, "quantilesCol"):
        return [f"{level:g}" for level in sorted(contents.parameters)]
    return list(range(len(contents.forest.base_margins))) if field.name == _output(model, "predictionsCol") else []


def _join_parts(folder: Path, header_lines: int) -> None:
    """Put one file in the folder's place. The tasks still score in parallel."""
    joined = folder / "joined"
    with open(joined, "xb") as target:
        for part in sorted(folder.glob("part-*"), key=lambda part: int(part.name.split("-")[1])):
            with open(part, "rb") as source:
                for _ in range(header_lines if target.tell() else 0):
                    source.readline()
                shutil.copyfileobj(source, target)
    beside = joined.rename(f"{folder}.joined")
    shutil.rmtree(folder)
    beside.rename(folder)
