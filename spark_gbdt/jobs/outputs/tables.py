"""Writes a job's scores to a catalog table.

Spark's `saveAsTable` overwrites by dropping the table before it computes a row. Here a table is never dropped: only its
rows and columns change, so its location, format, partitioning, properties and grants stay.
"""

import json
import secrets
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Protocol

from pyspark.sql import DataFrame, SparkSession, functions
from pyspark.sql.types import StructType

from spark_gbdt.errors import SettingError
from spark_gbdt.jobs import catalog
from spark_gbdt.jobs.catalog import TableName
from spark_gbdt.jobs.data_source import LAKE_FORMATS, to_text
from spark_gbdt.jobs.lake_tables import keep_sort_order, require_jars
from spark_gbdt.jobs.outputs.file_table import FileTable
from spark_gbdt.spark.scan.values import get_class_name
from spark_gbdt.spark.schema.columns import quoted, reference
from spark_gbdt.spark.storage.destinations import Destination
from spark_gbdt.spark.storage.replaceable import describe_spark_output
from spark_gbdt.spark.storage.table_folders import find_table

_SESSION_CATALOG = "spark_catalog"
_CLUSTERING = "clusteringColumns"
# These are shown among a table's properties, but they describe its state and cannot be set.
_DERIVED_PROPERTIES = {
    "delta": (
        _CLUSTERING,
        "delta.columnMapping.maxColumnId",
        "delta.feature.clustering",
        "delta.rowTracking.materializedRowCommitVersionColumnName",
        "delta.rowTracking.materializedRowIdColumnName",
    ),
    "iceberg": ("current-snapshot-id", "format", "identifier-fields", "sort-order"),
}


class TableWriter(Protocol):
    """Writes the scores to a table, which has been checked."""

    def write(self, scored: DataFrame) -> None:
        """Make these the table's rows."""


def open_table_writer(
    spark: SparkSession, text: str, options: Mapping[str, Any], overwrite: bool, inputs: Iterable[str]
) -> TableWriter:
    """Return a writer for the table named `text`, after checking that it would replace nothing that it should not."""
    name, location = TableName.of(spark, text), next((options[key] for key in options if key.lower() == "path"), None)
    wanted = next((str(options[key]).lower() for key in options if key.lower() == "provider"), None)
    others = {key: value for key, value in options.items() if key.lower() not in ("path", "provider")}
    if wanted in LAKE_FORMATS:
        require_jars(spark, wanted)
    if not spark.catalog.tableExists(str(name)):
        return NewTable(spark, name, others, wanted, location, overwrite, inputs)
    if not overwrite:
        raise SettingError(f"The table {text} already exists. Pass --overwrite to replace it.")
    if spark.catalog.getTable(str(name)).tableType == "VIEW":
        raise SettingError(f"{text} is a view, so it is not overwritten.")

    table = catalog.load_table(spark, name)
    present = table.properties().get("location")
    if location is not None and not (present and Destination(spark, present).is_at(location)):
        raise SettingError(f"The table {text} lies in {present}, and is not moved. Leave out the option path.")
    provider = table.properties().get("provider") or ""
    if wanted not in (None, provider.lower()):
        raise SettingError(f"The table {text} has the format {provider}, and keeps it. Leave out the option provider.")
    if provider.lower() in LAKE_FORMATS and present and find_table(spark, present):
        Destination(spark, present).check_available(True, inputs)  # the data may be this table, given by its path
    is_plain = name.catalog == _SESSION_CATALOG and get_class_name(table) == catalog.V1_TABLE
    if is_plain and (provider.lower() in ("", "hive") or catalog.writes_files(spark, provider)):
        return FileTable(spark, name, table.v1Table(), others, inputs)
    return ConnectorTable(spark, name, table, others)


class NewTable:
    """Writes a table that is not in the catalog yet.

    Its folder may still hold earlier scores, since an in-memory catalog forgets its tables between sessions.
    """

    def __init__(
        self,
        spark: SparkSession,
        name: TableName,
        options: Mapping[str, Any],
        format: str | None,
        location: str | None,
        overwrite: bool,
        inputs: Iterable[str],
    ) -> None:
        self._spark, self._name, self._options, self._location = spark, name, options, location
        self._format = format or str(spark.conf.get("spark.sql.sources.default"))
        self._earlier: Destination | None = None
        if location is not None and name.catalog == _SESSION_CATALOG and catalog.writes_files(spark, self._format):
            replaceable = describe_spark_output(catalog.find_short_name(spark, self._format))
            destination = Destination(spark, location, replaceable)
            if not destination.is_empty():
                destination.check(overwrite, inputs)
                self._earlier = destination
            destination.check_available(True, inputs)

    def write(self, scored: DataFrame) -> None:
        """Create the table with these rows, replacing any earlier scores in its folder."""
        writer = scored.write.format(self._format).options(**self._options)
        if self._earlier is None:
            (writer if self._location is None else writer.option("path", self._location)).saveAsTable(str(self._name))
            return
        with self._earlier.draft(overwrite=True) as draft:
            writer.save(draft)
            options = {key: to_text(value) for key, value in self._options.items()}
            self._spark.catalog.createTable(str(self._name), self._location, self._format, scored.schema, **options)
        self._spark.catalog.refreshTable(str(self._name))


class ConnectorTable:
    """Writes to a table of Delta, Iceberg, a database or another connector, which replaces the rows itself."""

    def __init__(self, spark: SparkSession, name: TableName, table: Any, options: Mapping[str, Any]) -> None:
        self._spark, self._name, self._table, self._options = spark, name, table, options
        self._provider = table.properties().get("provider") or ""

    def write(self, scored: DataFrame) -> None:
        """Overwrite the table's rows. Only a transactional table may change its column names."""
        # In the dynamic mode, a partition that gets no scores would keep its old rows.
        with catalog.override_settings(self._spark, {"spark.sql.sources.partitionOverwriteMode": "static"}):
            self._overwrite(scored)

    def _overwrite(self, scored: DataFrame) -> None:
        old = self._spark.table(str(self._name)).schema
        by_name = {field.name.lower(): field for field in scored.schema}
        has_same_names = sorted(by_name) == sorted(name.lower() for name in old.names)
        if self._provider.lower() in LAKE_FORMATS and get_class_name(self._table) != catalog.V1_TABLE:
            if has_same_names and all(catalog.is_same_type(field, by_name[field.name.lower()]) for field in old):
                scored.writeTo(str(self._name)).options(**self._options).overwrite(functions.lit(True))
            else:
                self._replace(scored, old)
        elif has_same_names:
            with catalog.materialize(scored.select(list(map(reference, old.names)))) as rows:
                rows.write.options(**self._options).insertInto(str(self._name), overwrite=True)
        else:
            raise SettingError(
                f"The table {self._name} has the columns {', '.join(old.names)}, and its connector cannot change them "
                "safely. Pass those as --columns, or write to another table."
            )

    def _replace(self, scored: DataFrame, old: StructType) -> None:
        """Replace the columns and rows in one commit, restating the partitioning, comments and properties."""
        clauses = [f"USING {self._provider}", catalog.format_clause("OPTIONS", self._options)]
        stored = dict(self._table.properties())
        if clustering := json.loads(stored.get(_CLUSTERING, "[]")):
            clauses.append(f"CLUSTER BY ({', '.join(quoted(*column) for column in clustering)})")
        elif partitioning := [transform.describe() for transform in self._table.partitioning()]:
            clauses.append(f"PARTITIONED BY ({', '.join(partitioning)})")
        if comment := stored.get("comment"):
            clauses.append(f"COMMENT {catalog.quote_sql(comment)}")
        # SHOW leaves out the keys that Spark reserves, but it redacts a value such as a URL or a token.
        shown = {key for key, _ in self._spark.sql(f"SHOW TBLPROPERTIES {self._name}").collect()}
        settable = shown.difference(_DERIVED_PROPERTIES[self._provider.lower()])
        properties = {key: value for key, value in stored.items() if key in settable}
        clauses.append(catalog.format_clause("TBLPROPERTIES", properties))
        view = f"spark_gbdt_scores_{secrets.token_hex(4)}"
        names = {field.name for field in scored.schema}
        for field in old:
            if field.name in names and "comment" in field.metadata:
                scored = scored.withMetadata(field.name, {"comment": field.metadata["comment"]})
        is_sorted = self._provider.lower() == "iceberg" and "sort-order" in stored
        scored.createTempView(view)
        try:
            with keep_sort_order(self._spark, self._name) if is_sorted else nullcontext():
                self._spark.sql(f"REPLACE TABLE {self._name} {' '.join(clauses)} AS SELECT * FROM {view}")
        finally:
            self._spark.catalog.dropTempView(view)
