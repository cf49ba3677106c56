"""Builds a model's lineage: the record of the sources, settings and release that it was trained with."""

import re
from collections.abc import Sequence
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt import __version__
from spark_gbdt.spark.runtime.session import is_connect

Source = dict[str, Any]
Lineage = dict[str, Any]

VERSION = 1
# With these, the same files or table give other rows. A release of Spark may have other defaults for them.
ROW_SETTINGS = (
    "spark.sql.ansi.doubleQuotedIdentifiers",
    "spark.sql.ansi.enabled",
    "spark.sql.avro.datetimeRebaseModeInRead",
    "spark.sql.caseSensitive",
    "spark.sql.decimalOperations.allowPrecisionLoss",
    "spark.sql.files.ignoreCorruptFiles",
    "spark.sql.files.ignoreMissingFiles",
    "spark.sql.legacy.parquet.nanosAsLong",
    "spark.sql.legacy.timeParserPolicy",
    "spark.sql.orc.mergeSchema",
    "spark.sql.parquet.binaryAsString",
    "spark.sql.parquet.datetimeRebaseModeInRead",
    "spark.sql.parquet.inferTimestampNTZ.enabled",
    "spark.sql.parquet.int96RebaseModeInRead",
    "spark.sql.parquet.int96TimestampConversion",
    "spark.sql.parquet.mergeSchema",
    "spark.sql.parser.escapedStringLiterals",
    "spark.sql.session.timeZone",
    "spark.sql.sources.partitionColumnTypeInference.enabled",
    "spark.sql.timestampType",
)

# A user without a password stays, since Azure writes the container there. An old S3 key may have a slash in it.
_PASSWORD = re.compile(r"(?<=://)[^/:@]*:(?!\d+/)[^@]*@(?:[^/?@]*@)*")
_QUERY = re.compile(r"\?[^/]*=.*", re.DOTALL)  # such as a signature


def build_lineage(spark: SparkSession, sources: Sequence[Source]) -> Lineage:
    """Return the lineage of a fit that starts now. A Connect server would be asked for each setting, so it has none."""
    settings = {} if is_connect(spark) else {key: spark.conf.get(key) for key in ROW_SETTINGS}
    return {
        "version": VERSION,
        "release": __version__,
        "spark": spark.version,
        "sources": list(sources),
        "settings": settings,
    }


def describe_unknown(reason: str, name: str | None = None) -> Source:
    """Describe rows whose version cannot be known. `reason` is a clause."""
    return {"kind": "unknown", "name": name and remove_credentials(name), "reason": reason}


def remove_credentials(location: str) -> str:
    """Return a URI without its password and its query. In a local path, `?` is a character like any other."""
    return _QUERY.sub("", _PASSWORD.sub("", location)) if "://" in location.removeprefix("file://") else location


def name_source(source: Source) -> str:
    """Return the words for a source in a message, such as "the Delta table db.sales"."""
    if source["kind"] == "files":
        return f"the files of {source['name'] or ', '.join(source['paths'])}"
    if source["kind"] == "unknown":
        return f"{source['name'] or 'rows'} of no known version ({source['reason']})"
    return f"the {source['kind'].title()} table {source['name'] or source['location']}"


def name_version(source: Source) -> str:
    """Return the words for a table's version, such as "version 3"."""
    return f"{'version' if source['kind'] == 'delta' else 'snapshot'} {source['version']}"


def describe_sources(sources: Sequence[Source]) -> str:
    """List the sources in words, each table with its version."""
    return "; ".join(
        name_source(source) + (f" at {name_version(source)}" if "version" in source else "") for source in sources
    )
