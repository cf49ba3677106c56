"""Describes the plain files that a plan reads, by their paths and a digest of Spark's listing."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.spark.lineage.record import Source, describe_unknown, remove_credentials
from spark_gbdt.spark.storage.table_folders import refuse_table_files

_PACKAGE = "org.apache.spark.sql.execution."
CATALOG_INDEX = _PACKAGE + "datasources.CatalogFileIndex"  # it lists only the partitions that a query needs
LISTED_INDEXES = (
    _PACKAGE + "datasources.InMemoryFileIndex",
    _PACKAGE + "streaming.MetadataLogFileIndex",
    _PACKAGE + "streaming.runtime.MetadataLogFileIndex",
)

_STATUS = re.compile(r"\{path=(.*); isDirectory=false; length=(\d+); .*?modification_time=(\d+);", re.DOTALL)
_FROM_PARTITION = re.compile(r"/[^/]*=.*", re.DOTALL)
_FILES_AT_ONCE = 10_000
_MAX_PATHS = 100
_TABLE_FILES = ("avro", "orc", "parquet")  # the formats in which Delta and Iceberg store rows


def describe(spark: SparkSession, index: Any, format: str, name: str | None, checked: set[str]) -> Source:
    """Describe the files of a file index. Raise `DataError` if they belong to a Delta or Iceberg table.

    `checked` collects the folders that are known to be no such table's.
    """
    statuses = [_STATUS.search(text) for text in _list_statuses(index)]
    files = sorted((status[1], int(status[2]), int(status[3])) for status in statuses if status)
    if len(files) < len(statuses):
        return describe_unknown("Spark lists the files in a form that is not understood", name)
    if format in _TABLE_FILES:
        refuse_table_files(spark, [path for path, _, _ in files], index.hadoopConf(), checked)
    # The digest leaves out the folder that holds all files, so that it survives a move.
    folder, digest = _find_common_folder([path for path, _, _ in files]), hashlib.sha256()
    for path, size, modified in files:
        digest.update(f"{path.removeprefix(folder)}\0{size}\0{modified}\0".encode())
    return {
        "kind": "files",
        "name": name,
        "format": format,
        "paths": _list_paths(index, is_in_catalog=name is not None),
        "files": len(files),
        "bytes": sum(size for _, size, _ in files),
        "digest": digest.hexdigest(),
    }


def _list_paths(index: Any, is_in_catalog: bool) -> list[str]:
    """Return the paths that were read. Those that a catalog or a pattern may have given hold no partition's value."""
    paths = sorted(map(remove_credentials, filter(None, index.rootPaths().mkString("\0").split("\0"))))
    if is_in_catalog or len(paths) > 1:
        paths = sorted({_FROM_PARTITION.sub("", path) for path in paths})
    return paths if len(paths) <= _MAX_PATHS else [_find_common_folder(paths)]


def _list_statuses(index: Any) -> Iterator[str]:
    """Yield each file's status as text. They come many at a time, since each call to the JVM takes a round trip."""
    groups = index.allFiles().grouped(_FILES_AT_ONCE)
    while groups.hasNext():
        yield from groups.next().mkString("\0").split("\0")


def _find_common_folder(paths: list[str]) -> str:
    """Return the folder that holds all of these sorted paths."""
    folder = paths[0].rpartition("/")[0] if paths else ""
    while folder and not paths[-1].startswith(folder + "/"):
        folder = folder.rpartition("/")[0]
    return folder
