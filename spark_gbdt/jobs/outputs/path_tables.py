"""Writes a job's scores to a Delta or Iceberg table at a path, in one commit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.errors import SettingError
from spark_gbdt.jobs.lake_tables import name_iceberg_path
from spark_gbdt.jobs.outputs.tables import TableWriter, open_table_writer
from spark_gbdt.spark.schema.columns import quoted
from spark_gbdt.spark.storage.destinations import Destination
from spark_gbdt.spark.storage.hadoop import HadoopFiles
from spark_gbdt.spark.storage.table_folders import find_table, has_commits


def open_path_writer(
    spark: SparkSession, path: str, format: str, options: Mapping[str, Any], overwrite: bool, inputs: Iterable[str]
) -> TableWriter:
    """Return a writer for the table at `path`, which is empty or holds a table of this format."""
    destination = Destination(spark, path)
    destination.check_available(overwrite or destination.is_empty(), inputs)
    # The table would take the files that are there for its leftovers, and delete them when it is cleaned up.
    present = find_table(spark, path)
    if not (present or destination.is_empty()):
        raise SettingError(f"{path} holds files, and no {format.title()} table. Move them, or write somewhere else.")
    if format == "iceberg":
        name = str(name_iceberg_path(spark, path))
    elif not (present and has_commits(spark, present)):
        return _NewDeltaTable(path, options)
    else:
        name = quoted("delta", HadoopFiles(spark, path).location)
    return open_table_writer(spark, name, {**options, "provider": format}, overwrite, inputs)


@dataclass(frozen=True)
class _NewDeltaTable:
    """Writes a Delta table's first version. By name that would fail, since Delta has a table for every path."""

    path: str
    options: Mapping[str, Any]

    def write(self, scored: DataFrame) -> None:
        scored.write.format("delta").options(**self.options).save(self.path)
