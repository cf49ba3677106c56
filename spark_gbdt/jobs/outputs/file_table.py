"""Replaces the rows of a table that is a folder of Parquet, ORC, text or other plain files."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from spark_gbdt.errors import SettingError
from spark_gbdt.jobs.catalog import (
    TableName,
    find_short_name,
    format_clause,
    is_same_type,
    override_settings,
    quote_sql,
)
from spark_gbdt.spark.scan.values import iterate_scala
from spark_gbdt.spark.schema.columns import quoted, reference
from spark_gbdt.spark.storage.destinations import Destination
from spark_gbdt.spark.storage.replaceable import describe_spark_output

_ROWS_CHOOSE_PARTITIONS = {"hive.exec.dynamic.partition.mode": "nonstrict"}  # Hive's formats forbid that by default
_WRITER_PROPERTIES = ("avro.", "orc.", "parquet.")  # such as the compression and the encryption keys


class FileTable:
    """Writes to a table of plain files.

    The rows go into a draft folder through a temporary table with the same layout. The draft then replaces the table's
    folder.
    """

    def __init__(
        self, spark: SparkSession, name: TableName, table: Any, options: Mapping[str, Any], inputs: Iterable[str]
    ) -> None:
        self._spark, self._name, self._table, self._options = spark, name, table, options
        self._catalog = spark._jsparkSession.sessionState().catalog().externalCatalog()
        self._database, self._stored_name = table.database(), table.identifier().table()
        self._none = spark._jvm.scala.Option.empty()  # type: ignore[union-attr]
        self._partition_columns = list(iterate_scala(table.partitionColumnNames()))
        self._tracks_partitions = bool(self._partition_columns) and table.tracksPartitionsInCatalog()
        location = self._to_path(table.location())
        format = find_short_name(spark, table.provider().get()) if table.provider().isDefined() else "hive"
        self._destination = Destination(spark, location, describe_spark_output(format, False, self._partition_columns))
        self._destination.check(True, inputs)
        if self._tracks_partitions:
            for partition in self._list_partitions():
                if not (partition_path := self._to_path(partition.location())).startswith(location.rstrip("/") + "/"):
                    raise SettingError(
                        f"{name} has a partition outside its folder, in {partition_path}, so it is not overwritten."
                    )

    def write(self, scored: DataFrame) -> None:
        """Replace the table's files, and update its columns, options, partitions and statistics in the catalog."""
        old_columns, new_columns = _to_schema(self._table.dataSchema()), self._choose_data_columns(scored)
        is_changed = new_columns != old_columns
        with ExitStack() as undo:
            with self._destination.draft(overwrite=True) as draft:
                with self._create_draft_table(draft) as staged:
                    if is_changed:
                        self._set_columns(staged, new_columns)
                    self._set_options(staged)
                    ordered = [*new_columns.fieldNames(), *self._partition_columns]
                    with override_settings(self._spark, _ROWS_CHOOSE_PARTITIONS):
                        scored.select(list(map(reference, ordered))).write.insertInto(str(staged))
                if is_changed:
                    undo.callback(self._set_columns, self._name, old_columns)
                    self._set_columns(self._name, new_columns)
            undo.pop_all()
        self._set_options(self._name)
        if self._tracks_partitions:
            self._register_partitions(is_changed or bool(self._options))
        if self._table.stats().isDefined():  # Spark would plan joins by the old size
            self._catalog.alterTableStats(self._database, self._stored_name, self._none)
        self._spark.catalog.refreshTable(str(self._name))

    def _list_partitions(self) -> list[Any]:
        return list(iterate_scala(self._catalog.listPartitions(self._database, self._stored_name, self._none)))

    def _register_partitions(self, is_changed: bool) -> None:
        """Register the new partition folders in the catalog.

        Hive stores columns and a format for each partition, so outdated entries are dropped first.
        """
        serde = self._table.storage().serde()
        partitions = self._list_partitions()
        outdated = [old.spec() for old in partitions if is_changed or not old.storage().serde().equals(serde)]
        if outdated:
            specs = self._spark._jvm.PythonUtils.toSeq(outdated)  # type: ignore[union-attr]
            if_absent, purge, keep_files = True, False, True
            self._catalog.dropPartitions(self._database, self._stored_name, specs, if_absent, purge, keep_files)
        self._spark.sql(f"MSCK REPAIR TABLE {self._name} SYNC PARTITIONS")

    def _choose_data_columns(self, scored: DataFrame) -> StructType:
        """Return the scores' schema without the partition columns. A column that is unchanged keeps its comment."""
        partition_columns = {name.lower() for name in self._partition_columns}
        for name in sorted(partition_columns - {name.lower() for name in scored.columns}):
            raise SettingError(f"The table {self._name} is partitioned by {name!r}, which the scores lack.")
        old = {field.name: field for field in _to_schema(self._table.dataSchema())}
        fields = [
            old[field.name] if field.name in old and is_same_type(field, old[field.name]) else field
            for field in scored.schema
            if field.name.lower() not in partition_columns
        ]
        return _to_schema(self._spark._jsparkSession.parseDataType(StructType(fields).json()))

    @contextmanager
    def _create_draft_table(self, location: str) -> Iterator[TableName]:
        """Yield an external table with this one's format, partitions and buckets. Dropping it leaves its files."""
        staged = self._name._replace(table=f"spark_gbdt_draft_{secrets.token_hex(4)}")
        pairs = [(pair._1(), pair._2()) for pair in iterate_scala(self._table.properties())]
        for_writer = {key: value for key, value in pairs if key.startswith(_WRITER_PROPERTIES)}
        properties = format_clause("TBLPROPERTIES", for_writer)
        new, old = (quoted(*name.namespace, name.table) for name in (staged, self._name))  # LIKE takes no catalog
        self._spark.sql(f"CREATE TABLE {new} LIKE {old} LOCATION {quote_sql(location)} {properties}")
        try:
            yield staged
        finally:
            self._spark.sql(f"DROP TABLE {staged}")

    def _set_columns(self, name: TableName, columns: StructType) -> None:
        """Set a table's data columns directly in the catalog, since SQL can only add columns to such a table.

        Hive's metastore changes few types in place, so the columns from the first changed type on are dropped first.
        """
        database, table = self._database, self._stored_name if name == self._name else name.table
        present = _to_schema(self._catalog.getTable(database, table).dataSchema())
        pairs = enumerate(zip(present, columns, strict=False))
        changed = next((index for index, pair in pairs if not is_same_type(*pair)), 0)
        for step in [StructType(present.fields[:changed])] * bool(changed) + [columns]:
            self._catalog.alterTableDataSchema(database, table, self._spark._jsparkSession.parseDataType(step.json()))
        self._spark.catalog.refreshTable(str(name))

    def _set_options(self, name: TableName) -> None:
        if self._options:
            self._spark.sql(f"ALTER TABLE {name} SET {format_clause('SERDEPROPERTIES', self._options)}")

    def _to_path(self, uri: Any) -> str:
        return str(self._spark._jvm.org.apache.hadoop.fs.Path(uri).toString())  # type: ignore[union-attr]


def _to_schema(java_schema: Any) -> StructType:
    """Convert a schema from the JVM, with nulls allowed everywhere, as they are in every table of files."""
    return StructType.fromJson(json.loads(java_schema.asNullable().json()))
