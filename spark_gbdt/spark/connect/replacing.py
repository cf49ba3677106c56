"""Saves over a folder through a server, which can write and delete for a client, but not rename."""

import logging
import posixpath
import secrets
from collections.abc import Callable
from urllib.parse import unquote

from pyspark.errors import AnalysisException, PySparkException
from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError
from spark_gbdt.model.leftovers import DRAFT, MARK, vouched_suffixes, whereabouts
from spark_gbdt.spark.destinations import glob_escaped
from spark_gbdt.spark.session import first_line

_log = logging.getLogger("spark_gbdt")


def replace(spark: SparkSession, path: str, write: Callable[[str], None]) -> None:
    """Writes twice, so that whenever this stops, the earlier result is whole in `path` or the new one beside it."""
    path = path.rstrip("/")
    earlier, draft = _marked(spark, path), path + DRAFT + secrets.token_hex(4)
    try:
        write(draft)
        spark.sql("SELECT ''").write.text(draft + MARK)  # a client sees only folders that hold a file
    except BaseException:
        _discard(spark, draft + MARK, draft)
        raise
    try:
        _delete(spark, path)
        write(path)
    except PySparkException as error:
        cause = first_line(error).rstrip(".")
        raise GBDTError(
            f"The result could not be written to {path}: {cause}. The new one is whole in {draft}."
        ) from error
    for suffix in earlier:
        _discard(spark, path + suffix + MARK)
    _discard(spark, draft + MARK, draft)


def interruption(spark: SparkSession, path: str) -> str | None:
    """Where the whole result is, if replacing this path was interrupted."""
    path = path.rstrip("/")
    suffixes = _marked(spark, path)
    return whereabouts(path, suffixes) if suffixes else None


def _marked(spark: SparkSession, path: str) -> list[str]:
    pattern = glob_escaped(path) + DRAFT + "*" + MARK
    try:
        files = spark.read.format("binaryFile").load(pattern).inputFiles()
    except AnalysisException:  # nothing matches
        return []
    return vouched_suffixes(posixpath.basename(path), {unquote(file).split("/")[-2] for file in files})


def _delete(spark: SparkSession, path: str) -> None:
    """As Spark's own writers do, but they would ask the thread's active session, which may be another server's."""
    from pyspark.ml.connect.serialize import serialize
    from pyspark.ml.util import ML_CONNECT_HELPER_ID
    from pyspark.sql.connect import proto

    method = proto.Fetch.Method(method="handleOverwrite", args=serialize(spark.client, path, True))
    fetch = proto.Fetch(obj_ref=proto.ObjectRef(id=ML_CONNECT_HELPER_ID), methods=[method])
    spark.client.execute_command(proto.Command(ml_command=proto.MlCommand(fetch=fetch)))


def _discard(spark: SparkSession, *paths: str) -> None:
    """In order, since a mark must not outlast its folder. A failure must neither hide an error nor fail a save."""
    for path in paths:
        try:
            _delete(spark, path)
        except PySparkException:
            _log.warning("%s could not be deleted. It is not needed.", path)
            return
