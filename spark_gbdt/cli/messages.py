"""Formats the command's standard error: log messages as plain lines, and a failure as a few lines."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from spark_gbdt.errors import GBDTError

_PACKAGE_ERROR = re.compile(r"\bspark_gbdt\.errors\.\w+: (.*?)(?: SQLSTATE: \w+)?$", re.MULTILINE)
_PYTHON_ERROR = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+(\w.*)")
_CAUSE = re.compile(r"^(?:: |Caused by: )(.*)", re.MULTILINE)
_CLUTTER = re.compile(
    r"\b(?:org|java|com)\.(?:[a-z]\w*\.)+(?=[A-Z])(?:Spark\w*: )?| ?SQLSTATE: \w+;?|Job aborted .*? executor \w+\): "
)
_MAX_LINE_LENGTH = 400
# Maps a regular expression for one of Spark's errors to the advice that is printed with it.
_ADVICE = {
    "Invalid UTF-8": "The file is not UTF-8. Pass its encoding, such as --encoding windows-1252.",
    r"CTRL-CHAR, code 0\)|code 65279|in the denyList": "Spark reads no JSON lines in UTF-16. Save the file as UTF-8.",
    r"JsonParse|JsonEOF|JSON arrays": "Each line must be one JSON object. If one value spans several lines, "
    "pass --option multiLine=true.",
    'input string: "qid"': "Spark's LIBSVM reader takes no qid. To rank, use a format with a column for --query.",
    "INVALID_PARAMETER_VALUE.CHARSET": "Only a single local file, such as --output scores.csv, takes any encoding.",
    "empty collection": "The LIBSVM file has no rows.",
    "data source: delta": "Pass Delta's package in spark.jars.packages, its extension in spark.sql.extensions, and its "
    "catalog as spark.sql.catalog.spark_catalog, each with --conf.",
    "REQUIRES_SINGLE_PART_NAMESPACE": "The name's first part is no catalog of this session. For Iceberg, pass its "
    "package in spark.jars.packages and the settings spark.sql.catalog.NAME, each with --conf.",
    "DATA_SOURCE_NOT_FOUND": "Spark needs that format's package: pass --conf spark.jars.packages=ITS_COORDINATES.",
    "OutOfMemoryError": "Give the JVM more memory, such as with --conf spark.driver.memory=8g.",
    "not a Parquet file": "If the data has another format, pass --format.",
}
# PySpark 4 logs each failed query as a page of JSON.
_QUERY_LOGGERS = ("DataFrameQueryContextLogger", "SQLQueryContextLogger")


@contextmanager
def plain_messages(verbose: bool) -> Iterator[None]:
    """Print log messages as plain lines, and turn an error into a short `SystemExit` unless `verbose` is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a character of a column name
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("spark_gbdt"), logging.StreamHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            if not verbose:
                warnings.filterwarnings("ignore", module="pyspark")
            yield
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise SystemExit(130) from None
    except Exception as error:
        if verbose:
            raise
        raise SystemExit(f"Error: {explain_error(error)}") from None
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def silence_query_logs() -> None:
    """Disable PySpark's logs of failed queries. Call it after importing PySpark, which must create these loggers."""
    with suppress(ImportError):
        from pyspark.logger import PySparkLogger

        for name in _QUERY_LOGGERS:
            PySparkLogger.getLogger(name).disabled = True


def explain_error(error: Exception) -> str:
    """Return a short message for an error. For one from Spark, give its causes and any known advice."""
    if isinstance(error, GBDTError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, ModuleNotFoundError):
        return f"This needs the package {error.name}, which is not installed. `spark-gbdt doctor` says what to install."
    if not type(error).__module__.startswith(("pyspark", "py4j")):
        return f"{type(error).__name__}: {_shorten(str(error))}\n--verbose shows where that happened."
    report = str(error)
    if gbdt_error := _PACKAGE_ERROR.search(report):  # scoring is lazy, so Spark wraps its errors
        return gbdt_error[1]
    causes = _PYTHON_ERROR.findall(report)[-1:] or _CAUSE.findall(report) or [report]
    lines = list(dict.fromkeys(_shorten(cause) for cause in (causes[0], *causes[1:][-2:])))
    advice = [text for pattern, text in _ADVICE.items() if re.search(pattern, report)]
    return "\n".join(["\n  caused by ".join(lines), *advice[:1]])


def _shorten(message: str) -> str:
    """Return the message's first line, without Java package names and Spark's boilerplate, and truncated."""
    line = _CLUTTER.sub("", message.strip().partition("\n")[0])
    return line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "..."
