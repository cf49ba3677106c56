"""Recognizes the folders of Delta, Iceberg and Hudi tables, which needs none of their jars.

Such a folder also holds the files of deleted and replaced rows, so it is never read or overwritten as plain files.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from pyspark.sql import SparkSession

from spark_gbdt.errors import DataError
from spark_gbdt.io import uri
from spark_gbdt.spark.storage.hadoop import FAILURES, HadoopFiles

_LOGS = {"delta": "_delta_log", "hudi": ".hoodie", "iceberg": "metadata"}
_FORMATS = tuple(_LOGS)
_COMMITS = {"delta": "[0-9]*.{json,parquet}", "iceberg": "{v[0-9]*,[0-9]*-*,*-*-*-*-*}.metadata.json*"}
_PARTITIONS = re.compile(r"(/[^/]*=[^/]*)+$")
_RANDOM_PREFIX = re.compile(r"/[0-9A-Za-z]{2}$")  # Delta's folders in a table that maps its columns
_MAX_FOLDERS = 16  # each takes a few requests to an object store


class TableFolder(NamedTuple):
    """The folder of a table. `str` gives the words for it in a message."""

    format: str
    location: str

    def __str__(self) -> str:
        return f"the {self.format.title()} table at {self.location}"


def find_table(spark: SparkSession, path: str) -> TableFolder | None:
    """Return the table whose folder is `path`, if there is one."""
    with suppress(*FAILURES):  # a connector's path may name no store
        return _find_first(spark, [HadoopFiles(spark, path).location])
    return None


def find_table_above(spark: SparkSession, path: str) -> TableFolder | None:
    """Return the table in whose folder `path` lies, at any depth, if there is one."""
    folders = []
    with suppress(*FAILURES):
        parent = uri.split_name(HadoopFiles(spark, path).location)[0]
        while parent is not None:
            folders.append(parent)
            parent = uri.split_name(parent.removesuffix("/"))[0]
    return _find_first(spark, folders)


def refuse_table_files(spark: SparkSession, paths: Sequence[str], hadoop_conf: Any, checked: set[str]) -> None:
    """Raise `DataError` if these files, which are about to be read as plain files, are a Delta or Iceberg table's.

    The folders in `checked` are skipped, and the others are added to it. Hudi is left out, since some of its releases
    read a table as plain files, with a filter on their names.
    """
    folders = sorted({_PARTITIONS.sub("", folder) for folder in {path.rpartition("/")[0] for path in paths}})
    roots: dict[str, None] = {}
    for folder in folders[:: len(folders) // _MAX_FOLDERS + 1]:
        above_data = [folder[: found.start()] for found in re.finditer(r"/data(?=/|$)", folder)]
        roots |= dict.fromkeys([folder, _RANDOM_PREFIX.sub("", folder), *above_data])
    unchecked = [root for root in roots if root not in checked]
    checked.update(unchecked)
    for table in _find_tables(spark, unchecked, ("delta", "iceberg"), hadoop_conf):
        with suppress(*FAILURES):  # a log that cannot be listed is taken to have commits
            if not has_commits(spark, table, hadoop_conf):
                continue
        raise DataError(
            f"The input is read as plain files, but they belong to {table}, and may hold rows that it has deleted. "
            f'Read the table itself, with spark.read.format("{table.format}").load(path), or in the command by its '
            "folder and without --format. To take a part of it, filter its rows."
        )


def has_commits(spark: SparkSession, table: TableFolder, hadoop_conf: Any = None) -> bool:
    """Return whether a Delta or Iceberg table has a version. A failed first write leaves a Delta table without one."""
    files, log = _open_log(spark, table, hadoop_conf)
    commits = spark._jvm.org.apache.hadoop.fs.GlobFilter(_COMMITS[table.format])  # type: ignore[union-attr]
    return bool(files.listStatus(log, commits))


def _find_first(spark: SparkSession, folders: Iterable[str]) -> TableFolder | None:
    conf = spark._jsparkSession.sessionState().newHadoopConf()
    return next(_find_tables(spark, folders, _FORMATS, conf), None)


def _find_tables(
    spark: SparkSession, folders: Iterable[str], formats: Sequence[str], hadoop_conf: Any
) -> Iterator[TableFolder]:
    for folder, format in product(folders, formats):
        table, is_there = TableFolder(format, folder), False
        with suppress(*FAILURES):  # a reader's rights may end below this folder
            files, log = _open_log(spark, table, hadoop_conf)
            # Other folders are called `metadata` too, such as that of a saved model.
            is_there = files.exists(log) and (format != "iceberg" or has_commits(spark, table, hadoop_conf))
        if is_there:
            yield table


def _open_log(spark: SparkSession, table: TableFolder, hadoop_conf: Any) -> tuple[Any, Any]:
    """Return Hadoop's file system and path for the folder of a table's log."""
    api = spark._jvm.org.apache.hadoop.fs  # type: ignore[union-attr]
    log = api.Path(f"{table.location.removesuffix('/')}/{_LOGS[table.format]}")
    conf = spark._jsparkSession.sessionState().newHadoopConf() if hadoop_conf is None else hadoop_conf
    return log.getFileSystem(conf), log
