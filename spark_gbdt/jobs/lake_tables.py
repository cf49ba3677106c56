"""What the jobs need to know of Delta and Iceberg: their jars, their time travel, and Iceberg's tables at a path."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession, functions

from spark_gbdt.errors import SettingError
from spark_gbdt.io import uri
from spark_gbdt.jobs.catalog import TableName, find_source_class, load_table
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.spark.lineage.plans import list_leaves
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, release
from spark_gbdt.spark.schema.columns import reference
from spark_gbdt.spark.storage.hadoop import HadoopFiles

TIME_TRAVEL = ("versionasof", "timestampasof")  # Spark's options for it, in lower case


def require_jars(spark: SparkSession, format: str) -> None:
    """Raise `SettingError`, with the settings to add, unless the session has the jars of this table format."""
    try:
        find_source_class(spark, format)
    except SPARK_ERRORS:
        flags = " ".join(f"--conf {key}={value}" for key, value in _list_needed_settings(spark, format).items())
        raise SettingError(
            f"Spark needs the jars of {format.title()} for this table. Pass {flags}, "
            f"with a VERSION of {format.title()} that supports Spark {spark.version}."
        ) from None


def _list_needed_settings(spark: SparkSession, format: str) -> dict[str, str]:
    version = release(spark)
    suffix = f"{version[0]}.{version[1]}_{'2.13' if version >= (4, 0) else '2.12'}"
    if format == "iceberg":
        return {"spark.jars.packages": f"org.apache.iceberg:iceberg-spark-runtime-{suffix}:VERSION"}
    return {
        "spark.jars.packages": f"io.delta:delta-spark_{suffix if version >= (4, 0) else '2.12'}:VERSION",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
    }


def asks_for_time_travel(source: DataSource) -> bool:
    """Return whether the options name a version or a time."""
    return any(name in TIME_TRAVEL for name in source.normalize_options())


def locate_iceberg(spark: SparkSession, path: str) -> str:
    """Return the complete URI of an Iceberg table's folder, since Iceberg takes a path without a slash for a name."""
    files = HadoopFiles(spark, path)
    metadata = uri.join(files.location, "metadata")
    # Only a table without a catalog numbers its metadata files as v1, v2 and so on.
    if files.exists(metadata) and not files.list_names(metadata, "{version-hint.text,v[0-9]*.metadata.json*}"):
        raise SettingError(
            f"The Iceberg table at {path} belongs to a catalog, which alone knows its current version. "
            "Give the table's name instead, with the format table."
        )
    return files.location


def name_iceberg_path(spark: SparkSession, path: str) -> TableName:
    """Return a name for the Iceberg table at a path, in a new catalog of the session for its parent folder.

    Spark can create a table, or change its columns in one commit, only by name.
    """
    parent, table = uri.split_name(locate_iceberg(spark, path))
    if parent is None:
        raise SettingError(f"{path} is the root of a file system. Name a path inside it.")
    catalog = f"spark_gbdt_{hashlib.sha256(parent.encode()).hexdigest()[:8]}"
    for key, value in {".type": "hadoop", ".warehouse": parent, ".cache-enabled": "false"}.items():
        spark.conf.set(f"spark.sql.catalog.{catalog}{key}", value)
    spark.conf.set(f"spark.sql.catalog.{catalog}", "org.apache.iceberg.spark.SparkCatalog")
    return TableName(catalog, (), table)


@contextmanager
def keep_sort_order(spark: SparkSession, name: TableName) -> Iterator[None]:
    """Give an Iceberg table its sort order back after the block has replaced it, as far as its columns remain."""
    expressions = spark._jvm.org.apache.iceberg.expressions.Expressions  # type: ignore[union-attr]
    order = load_table(spark, name).table().sortOrder()
    yield
    table = load_table(spark, name).table()
    table.refresh()
    update = table.replaceSortOrder()
    for field in order.fields():
        column = order.schema().findColumnName(field.sourceId())
        if (kind := table.schema().findType(column)) is not None and field.transform().canTransform(kind):
            sort = update.asc if field.direction().name() == "ASC" else update.desc
            sort(expressions.transform(column, field.transform()), field.nullOrder())
    update.commit()


def apply_iceberg_schema(frame: DataFrame, schema_id: int) -> DataFrame:
    """Give the rows of an Iceberg snapshot the columns of another of its table's schemas.

    Time travel shows the columns as they were at the snapshot. Renaming, widening or adding one makes no new snapshot.
    """
    (leaf,) = list_leaves(frame._jdf.queryExecution().analyzed())
    table, jvm = leaf.table().table(), frame.sparkSession._jvm
    stored = table.schemas().get(table.snapshot(leaf.table().snapshotId()).schemaId())
    if (wanted := table.schemas().get(schema_id)) is None:
        raise SettingError("The table's columns have changed, and its schema of that time has expired.")
    if stored.schemaId() == schema_id:
        return frame
    return frame.select(*_match_fields(jvm, None, stored.asStruct(), wanted.asStruct()))


def _match_fields(jvm: Any, parent: Column | None, stored: Any, wanted: Any) -> list[Column]:
    """Return a column for each field of the struct type `wanted`, from the field of `stored` that has its id."""
    columns = []
    for field in wanted.fields():
        column, earlier = functions.lit(None), stored.field(field.fieldId())
        if earlier is not None:
            column = reference(earlier.name()) if parent is None else parent.getField(earlier.name())
        if earlier is not None and field.type().isStructType():
            members = _match_fields(jvm, column, earlier.type(), field.type())
            column = functions.when(column.isNotNull(), functions.struct(*members))
        else:
            column = column.cast(jvm.org.apache.iceberg.spark.SparkSchemaUtil.convert(field.type()).sql())
        columns.append(column.alias(field.name()))
    return columns
