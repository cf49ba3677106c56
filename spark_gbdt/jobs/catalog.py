"""Looks up tables and data sources in Spark's JVM, and formats the SQL fragments that describe a table.

The data source behind a format's name decides how its output can be replaced safely.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from pyspark import StorageLevel
from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.jobs.data_source import PLAIN_FILES, to_text
from spark_gbdt.spark.scan.values import iterate_scala
from spark_gbdt.spark.schema.columns import quoted

_SOURCES = "org.apache.spark.sql.execution.datasources."
V1_TABLE = "org.apache.spark.sql.connector.catalog.V1Table"  # Spark reads and writes such a table itself


def find_short_name(spark: SparkSession, format: str) -> str:
    """Return `parquet` for `PARQUET`, `org.apache.spark.sql.parquet` and every other name that Spark has for it."""
    if "." not in format:
        return format.lower()
    source = find_source_class(spark, format)
    is_registered = _implements(spark, source, "org.apache.spark.sql.sources.DataSourceRegister")
    return str(source.newInstance().shortName()).lower() if is_registered else format


def writes_files(spark: SparkSession, format: str) -> bool:
    """Return whether the output is a folder of Spark's part files and nothing else, so that it can be moved."""
    if format.lower() in PLAIN_FILES:
        return True
    source = find_source_class(spark, format)
    return any(_implements(spark, source, _SOURCES + name) for name in ("FileFormat", "v2.FileDataSourceV2"))


@contextmanager
def materialize(frame: DataFrame) -> Iterator[DataFrame]:
    """Compute all rows to disk first, for a connector that may delete the old rows before it reads the new ones."""
    try:
        frame.persist(StorageLevel.DISK_ONLY).count()
        yield frame
    finally:
        frame.unpersist()


@contextmanager
def override_settings(spark: SparkSession, settings: Mapping[str, str]) -> Iterator[None]:
    """Give the session these settings for the block, and then the ones that it had."""
    earlier = {key: spark.conf.get(key, None) for key in settings}
    try:
        for key, value in settings.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, before in earlier.items():
            spark.conf.unset(key) if before is None else spark.conf.set(key, before)


def find_source_class(spark: SparkSession, format: str) -> Any:
    """Return the JVM class that implements the format."""
    sources = spark._jvm.org.apache.spark.sql.execution.datasources  # type: ignore[union-attr]
    return sources.DataSource.lookupDataSource(format, spark._jsparkSession.sessionState().conf())


def _implements(spark: SparkSession, source: Any, interface: str) -> bool:
    return bool(spark._jvm.java.lang.Class.forName(interface).isAssignableFrom(source))  # type: ignore[union-attr]


class TableName(NamedTuple):
    """A fully qualified table name. `str` gives it quoted for SQL."""

    catalog: str
    namespace: tuple[str, ...]
    table: str

    @classmethod
    def of(cls, spark: SparkSession, text: str) -> "TableName":
        """Parse a table name, and complete it with the current catalog and database as Spark does."""
        state = spark._jsparkSession.sessionState()
        catalogs = state.catalogManager()
        *namespace, table = iterate_scala(state.sqlParser().parseMultipartIdentifier(text))
        if namespace and catalogs.isCatalogRegistered(namespace[0]):
            return cls(catalogs.catalog(namespace[0]).name(), tuple(namespace[1:]), table)
        return cls(catalogs.currentCatalog().name(), tuple(namespace or catalogs.currentNamespace()), table)

    def __str__(self) -> str:
        return quoted(self.catalog, *self.namespace, self.table)


def load_table(spark: SparkSession, name: TableName) -> Any:
    """Return the JVM `Table` object from the table's catalog."""
    gateway: Any = spark.sparkContext._gateway
    namespace = gateway.new_array(gateway.jvm.java.lang.String, len(name.namespace))
    for position, part in enumerate(name.namespace):
        namespace[position] = part
    identifier = gateway.jvm.org.apache.spark.sql.connector.catalog.Identifier.of(namespace, name.table)
    return spark._jsparkSession.sessionState().catalogManager().catalog(name.catalog).loadTable(identifier)


def find_provider(spark: SparkSession, text: str) -> str:
    """Return the format of the table named `text`, in lower case, or "" for a view."""
    if spark.catalog.getTable(text).tableType in ("VIEW", "TEMPORARY"):
        return ""
    return str(load_table(spark, TableName.of(spark, text)).properties().get("provider") or "").lower()


def is_same_type(one: Any, other: Any) -> bool:
    """Return whether two fields have the same type, ignoring nullability."""
    return bool(one.dataType.simpleString() == other.dataType.simpleString())


def format_clause(keyword: str, pairs: Mapping[str, Any]) -> str:
    """Format the SQL clause `KEYWORD ('key' = 'value', ...)`, or return "" if there are no pairs."""
    listed = ", ".join(f"{quote_sql(key)} = {quote_sql(to_text(value))}" for key, value in pairs.items())
    return f"{keyword} ({listed})" if pairs else ""


def quote_sql(text: str) -> str:
    """Quote text as a SQL string.

    A dollar sign is escaped too, since Spark would substitute a setting for `${name}`.
    """
    return "'" + re.sub(r"[\\'$]", lambda found: f"\\u{ord(found[0]):04x}", text) + "'"
