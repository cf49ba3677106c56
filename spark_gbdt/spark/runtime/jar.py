"""Adds the package's jar to a running session, so that users install nothing and pass no `--jars`."""

import io
import re
import tempfile
import threading
import zipfile
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any
from weakref import WeakSet

from pyspark.sql import SparkSession

from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line, is_connect, release

USE_JAR = "spark.gbdt.useJar"

_lock = threading.Lock()
_sessions_with_jar: WeakSet[SparkSession] = WeakSet()


class JarUnavailable(Exception):
    """The session cannot use the jar. The message completes a sentence that ends in "because"."""


def load_jar(spark: SparkSession) -> None:
    """Make the jar's classes available to the session's executors and driver, and to this thread's Py4J calls."""
    try:
        if str(spark.conf.get(USE_JAR, "true")).strip().lower() == "false":
            raise JarUnavailable(f"{USE_JAR} is false")
        with _lock:
            if spark not in _sessions_with_jar:
                (_upload if is_connect(spark) else _add)(spark)
                _sessions_with_jar.add(spark)
        if not is_connect(spark):
            _share_class_loader(spark)
    except SPARK_ERRORS as error:
        raise JarUnavailable(f"the session did not load the package's jar: {first_line(error)}") from None


def java_class(spark: SparkSession, name: str) -> Any:
    """Return the jar's class `sparkgbdt.<name>` in a classic session, for static calls from this thread."""
    load_jar(spark)
    return getattr(spark._jvm, f"sparkgbdt.{name}")


def _upload(spark: SparkSession) -> None:
    with tempfile.TemporaryDirectory() as folder:
        spark.addArtifact(str(_write_jar(folder)))


def _add(spark: SparkSession) -> None:
    """Do what `ADD JAR` does. The command itself would also start Hive's metastore in a session that has Hive."""
    context, jvm = spark.sparkContext, spark._jvm
    assert jvm is not None
    path = _write_jar(context._temp_dir)  # executors fetch it when they start, and Spark deletes it at its end
    _share_class_loader(spark).addURL(jvm.java.io.File(str(path)).toURI().toURL())
    if getattr(jvm, "sparkgbdt.Build").digest() != _read_jar()[1]:
        raise JarUnavailable("the JVM has already loaded the jar of another version of spark-gbdt")
    context._jsc.addJar(path.as_uri())
    if release(spark) >= (4, 0):
        _list_for_session(spark)


def _list_for_session(spark: SparkSession) -> None:
    """Put the application's jars on the session's own list, which is all that its tasks fetch once it has one.

    `addArtifact` would not do. Other sessions see its copy of the jar too, and fail when Spark deletes that copy.
    """
    state = spark._jsparkSession.artifactManager().state()
    if state is not None:  # or else all sessions share their jars
        lists = spark.sparkContext._jsc.sc().addedJars()
        lists.putIfAbsent(state.uuid(), getattr(spark._jvm, "scala.collection.concurrent.TrieMap")())
        lists.apply(state.uuid()).addAll(lists.apply("default"))


def _share_class_loader(spark: SparkSession) -> Any:
    """Give the class loader of added jars to the JVM's thread that serves this one, and return it."""
    loader = spark._jsparkSession.sharedState().jarClassLoader()
    getattr(spark._jvm, "java.lang.Thread").currentThread().setContextClassLoader(loader)
    return loader


def _write_jar(folder: str) -> Path:
    content, digest = _read_jar()
    path = Path(folder, f"spark-gbdt-{digest}.jar")
    if not path.exists():  # another session of the application may be using it
        path.write_bytes(content)
    return path


@cache
def _read_jar() -> tuple[bytes, str]:
    """Return the jar and the digest of its sources. The package may be in a zip, as with --py-files."""
    entry = files("spark_gbdt") / "spark" / "jvm" / "spark-gbdt.jar"
    if not entry.is_file():
        raise JarUnavailable("this copy of spark-gbdt has its Python files only")
    content = entry.read_bytes()
    manifest = zipfile.ZipFile(io.BytesIO(content)).read("META-INF/MANIFEST.MF").decode()
    return content, re.findall(r"Implementation-Version: (\w+)", manifest)[0]
