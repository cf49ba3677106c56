"""Checks the jars of Delta and Iceberg against Spark's release, the session's extensions and its catalogs."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pyspark.sql import SparkSession

from spark_gbdt.cli.doctor.findings import Finding

_BUILT_FOR = re.compile(r"(?:[-_](?P<spark>\d\.\d))?_(?P<scala>2\.1\d)-")  # as in iceberg-spark-runtime-4.1_2.13-1.12.0


class _Format(NamedTuple):
    title: str
    artifact: str
    extension: str
    catalog_package: str
    catalog_advice: str
    needs_extension: bool  # Iceberg's adds only statements that spark-gbdt does not use


_FORMATS = (
    _Format(
        "Delta",
        "delta-spark",
        "io.delta.sql.DeltaSparkSessionExtension",
        "org.apache.spark.sql.delta.",
        "Set spark.sql.catalog.spark_catalog to org.apache.spark.sql.delta.catalog.DeltaCatalog.",
        needs_extension=True,
    ),
    _Format(
        "Iceberg",
        "iceberg-spark-runtime",
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "org.apache.iceberg.",
        "To use its tables by name, set spark.sql.catalog.NAME to org.apache.iceberg.spark.SparkCatalog.",
        needs_extension=False,
    ),
)


def find_jar(spark: SparkSession, class_name: str) -> str | None:
    """Return the name of the driver's jar that has a class. This does not load the class, which may not suit Spark."""
    url = spark._jsparkSession.sharedState().jarClassLoader().getResource(class_name.replace(".", "/") + ".class")
    return None if url is None else url.toString().partition("!")[0].rpartition("/")[2]


def check_table_formats(
    locate: Callable[[str], str | None], extensions: str, catalogs: dict[str, str], spark: str, scala: str
) -> Iterator[Finding]:
    """Yield the findings for each format that has a jar or a setting. `spark` and `scala` are versions."""
    wanted = {"spark": ".".join(spark.split(".")[:2]), "scala": ".".join(scala.split(".")[:2])}
    for table_format in _FORMATS:
        title, jar = table_format.title, locate(table_format.extension)
        has_extension = table_format.extension in map(str.strip, extensions.split(","))
        has_catalog = any(value.startswith(table_format.catalog_package) for value in catalogs.values())
        build = f"the {table_format.artifact} for Spark {wanted['spark']} and Scala {wanted['scala']}"
        if jar is None:
            if has_extension or has_catalog:
                yield Finding(title, "is in the settings, but has no jar", f"Add {build} to spark.jars.packages.")
            continue
        built_for = found.groupdict() if (found := _BUILT_FOR.search(jar)) else {}
        if any(version and version != wanted[name] for name, version in built_for.items()):
            yield Finding(title, f"{jar} is for another release", f"Put {build} in spark.jars.packages instead.")
            continue
        advice = [f"Add {table_format.extension} to spark.sql.extensions."] * (
            table_format.needs_extension and not has_extension
        )
        advice += [table_format.catalog_advice] * (not has_catalog)
        # A vendor's image has jars that its users never asked for, and catalogs of its own.
        yield Finding(title, jar, " ".join(advice), is_optional=has_extension or not has_catalog)
