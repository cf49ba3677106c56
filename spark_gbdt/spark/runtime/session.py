"""Hides the differences between classic and Connect sessions: their versions, settings and errors."""

import re
from collections.abc import Callable

import pyspark
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from spark_gbdt.errors import SettingError

try:
    from py4j.protocol import Py4JError
except ModuleNotFoundError:  # pyspark-client, which speaks Connect only
    SPARK_ERRORS: tuple[type[Exception], ...] = (PySparkException,)
else:
    SPARK_ERRORS = (PySparkException, Py4JError)  # PySpark converts only some of Java's exceptions

_NO_SUCH_SETTING = "CONFIG_NOT_AVAILABLE"


def is_connect(spark: SparkSession) -> bool:
    """Return whether this is a Connect session, which has no SparkContext or JVM and may be outside the cluster."""
    return type(spark).__module__.startswith("pyspark.sql.connect.")


def release(spark: SparkSession) -> tuple[int, ...]:
    """Return Spark's version, such as (3, 5). Over Connect, it is the older of the client's and the server's."""
    versions = [pyspark.__version__, spark.version] if is_connect(spark) else [pyspark.__version__]
    oldest = min(tuple(map(int, re.findall(r"\d+", version)[:2])) for version in versions)
    if is_connect(spark) and oldest < (4, 0):
        raise SettingError(
            f"pyspark.ml works over Spark Connect from Spark 4.0 on, but the client is {versions[0]} and the server "
            f"{versions[1]}. Use a classic session."
        )
    return oldest


Setting = Callable[[str, str], str]  # `cluster_setting` for one session: takes a key and a default


def cluster_setting(spark: SparkSession, key: str, default: str = "", if_hidden: str | None = None) -> str:
    """Return a setting that the application started with. `if_hidden` replaces the default where a server hides it."""
    if not is_connect(spark):
        return spark.sparkContext._conf.get(key, default)  # `getConf` copies every setting from the JVM
    try:
        return spark.conf.get(key, None) or default
    except PySparkException as error:
        if _NO_SUCH_SETTING not in str(error):  # a managed server may hide it
            raise
        return default if if_hidden is None else if_hidden


def first_line(error: Exception) -> str:
    """Return the first line of an error's message, without the JVM's stack trace."""
    java_exception = getattr(error, "java_exception", None)
    return (str(error) if java_exception is None else java_exception.toString()).partition("\n")[0]
