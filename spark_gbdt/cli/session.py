"""Provides the command's Spark session, by reusing a running one or launching a new one."""

import argparse
import os
import re
import shlex
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from spark_gbdt.cli.java import find_java
from spark_gbdt.cli.messages import silence_query_logs
from spark_gbdt.errors import SettingError

# The JVM log lines that are still shown. Without them, a job that gets no executor would wait in silence.
_WORTH_SHOWING = re.compile(r" (?:WARN|ERROR) (\w*(?:Scheduler|AppClient|ExecutorPods|YarnAllocator)\w*: .*)")
_CAUSE = re.compile(r"(?:Exception|Error)\b.*|Invalid .*")


@contextmanager
def open_session(arguments: argparse.Namespace) -> Iterator[SparkSession]:
    """Yield a Spark session, and stop it on exit unless it was already active."""
    options = _build_submit_options(arguments)
    if not arguments.verbose:
        silence_query_logs()
    running = SparkSession.getActiveSession()
    if running is None and not {"PYSPARK_GATEWAY_PORT", "SPARK_REMOTE"} & set(os.environ):
        spark = _launch(options, arguments.verbose)
    elif options:
        raise SettingError(f"Spark is running already, so {options[0]} comes too late. Pass it to spark-submit.")
    else:
        spark = running or SparkSession.builder.getOrCreate()
    with nullcontext(spark) if running else spark:
        yield spark


def _build_submit_options(arguments: argparse.Namespace) -> list[str]:
    """Convert the Spark flags to spark-submit options. Fail early if the properties file cannot be read."""
    options = ["--master", arguments.master] if arguments.master else []
    if arguments.properties_file:
        open(arguments.properties_file, "rb").close()
        options += ["--properties-file", arguments.properties_file]
    return options + [word for name, value in arguments.conf for word in ("--conf", f"{name}={value}")]


def _launch(options: list[str], verbose: bool) -> SparkSession:
    """Start a JVM and a session with these spark-submit options. The JVM's log is hidden unless `verbose` is set."""
    if find_java() is None:
        raise SettingError("Spark needs Java, and there is none. `spark-gbdt doctor` says what to install.")
    earlier = os.environ.get("PYSPARK_SUBMIT_ARGS", "pyspark-shell")
    fixed = ["--name", "spark-gbdt", "--conf", "spark.ui.showConsoleProgress=false"]
    os.environ["PYSPARK_SUBMIT_ARGS"] = f"{shlex.join(fixed + options)} {earlier}"
    log = _JavaLog()
    try:
        with nullcontext() if verbose else log.capture():
            spark = SparkSession.builder.getOrCreate()
    except PySparkRuntimeError:
        if verbose:
            raise
        cause = log.find_cause()
        raise SettingError(f"Spark did not start. {cause}\n`spark-gbdt doctor` checks Java and Spark.") from None
    # Only spark-submit applies that property, and the python3 on PATH need not be the one with this command.
    python = spark.conf.get("spark.pyspark.python", None) or os.environ.get("PYSPARK_PYTHON")
    spark.sparkContext.pythonExec = python or sys.executable
    return spark


class _JavaLog:
    """Captures what the JVM and its Python workers write to standard error, and shows only scheduling problems."""

    def __init__(self) -> None:
        self._last_lines: deque[str] = deque(maxlen=200)

    @contextmanager
    def capture(self) -> Iterator[None]:
        """Redirect standard error to this log. A process that starts in the block keeps writing here afterwards."""
        source, target = os.pipe()
        terminal = os.dup(2)
        self._reader = threading.Thread(target=self._read, args=(source, os.dup(2)), daemon=True)
        self._reader.start()
        os.dup2(target, 2)
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            os.close(target)

    def find_cause(self) -> str:
        """Return the last captured line that looks like an error, or else the last line."""
        self._reader.join(timeout=2)
        causes = [found[0] for line in self._last_lines if line[0].strip() and (found := _CAUSE.search(line))]
        return (causes or list(self._last_lines) or [""])[-1].strip()

    def _read(self, source: int, terminal: int) -> None:
        with open(source, errors="replace") as lines:
            for line in lines:
                self._last_lines.append(line)
                if found := _WORTH_SHOWING.search(line):
                    os.write(terminal, f"Spark: {found[1]}\n".encode())
