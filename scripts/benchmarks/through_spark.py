"""Time fit and transform from Parquet files, for this library and others, each in a new Spark application.

The caches of compiled kernels start empty. Name spark_gbdt twice to see it with full ones too.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyarrow.dataset import dataset
from pyspark.ml import PipelineModel
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.spark_libraries import LIBRARIES, Library, Setting
from benchmarks.spark_tables import TABLES
from benchmarks.workloads import DEPTH, TREES
from spark_gbdt.backends.devices import usable_cores

_OURS = "spark_gbdt"
_DEFAULT = ["default", "default-again"]
_FITS = ["fit", "fit-again", "general", "general-again", "ids", "ids-again", *_DEFAULT]
_ALONE = ["spark-alone", "spark-alone-ids", "spark-alone-ids-new"]
_STEPS = [*_FITS, "transform", "transform-again", *_ALONE]
_STEPS_HELP = """They run in the order given. "general" is a fit with a filter and a derived column, and "ids" one with
the table's id columns. "default" is a fit of this library alone, with nothing set but its columns and device.
"transform" scores with the first model, and of a joined table keeps an id and the score.
"spark-alone" is the second of two runs that compute the training columns and discard them, and
"spark-alone-ids" the same with the id columns, which is the reference for "ids-again". "spark-alone-ids-new" is the
reference for "ids": one run with the columns in another order, so that the JVM has yet to compile the query's code."""
_CACHES = ["NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"]
_COLUMNS = "{:17}{:21}{:>9}{:>8}  {}"
_QUIET_LOG = Path(__file__).parents[2] / "conf/quiet-log4j2.properties"


def main() -> None:
    options = _parse_options()
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ["PYSPARK_PYTHON"] = sys.executable
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options.files = options.files or folder / "table"
        if failure := _in_new_process(_write_table, options):
            sys.exit(f"The table could not be written: {failure}.")
        os.environ.update({cache: str(folder / cache) for cache in _CACHES})
        print(_COLUMNS.format("library", "step", "seconds", "ratio", ""), flush=True)
        failed = False
        for library in options.libraries:
            if failure := _in_new_process(_measure, options, folder, library):
                print(f"{library} stopped: {failure}.", flush=True)
                failed = True
    sys.exit(failed)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark-spark", description=__doc__)
    parser.add_argument("table", help=f"one of {', '.join(TABLES)}; lake:0.1 is a tenth of its rows")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=[_OURS, "xgboost-array"])
    steps = ["fit", "fit-again", "transform", "spark-alone"]
    parser.add_argument("--steps", nargs="+", choices=_STEPS, default=steps, help=_STEPS_HELP)
    parser.add_argument("--peer-steps", nargs="+", choices=_STEPS, help="by default those of --steps that a peer has")
    parser.add_argument("--trees", type=int, default=TREES)
    parser.add_argument("--depth", type=int, default=DEPTH)
    parser.add_argument("--cores", type=int, default=usable_cores())
    parser.add_argument("--driver-memory", help="by default 2g for each core")
    parser.add_argument("--conf", nargs="+", default=[], metavar="KEY=VALUE", help="Spark's settings, as for a plugin")
    parser.add_argument("--files", type=Path, help="a folder that keeps this table's files for later runs")
    parser.add_argument("--limit", type=float, help="seconds after which a library is stopped")
    options = parser.parse_args()
    options.peer_steps = options.peer_steps or [step for step in options.steps if step not in _ALONE + _DEFAULT]
    options.table, _, options.scale = options.table.partition(":")
    if options.table not in TABLES:
        parser.error(f"unknown table {options.table!r}")
    if options.steps[0] not in _FITS or options.peer_steps[0] not in _FITS:
        parser.error("the first step must be a fit, since transform needs a model")
    return options


def _in_new_process(work: Callable[..., None], options: argparse.Namespace, *arguments: Any) -> str | None:
    """Why it failed, if it did. A JVM ends with the Python process that started it."""
    process = multiprocessing.get_context("spawn").Process(target=work, args=(options, *arguments))
    process.start()
    process.join(options.limit)
    if process.is_alive():
        process.kill()
        process.join()
        return f"it reached the limit of {options.limit:g} s"
    return f"exit status {process.exitcode}" if process.exitcode else None


def _start_spark(options: argparse.Namespace) -> SparkSession:
    conf = {
        "spark.driver.memory": options.driver_memory or f"{2 * options.cores}g",
        "spark.driver.extraJavaOptions": f"-Dlog4j2.configurationFile={_QUIET_LOG.as_uri()}",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    } | dict(setting.split("=", 1) for setting in options.conf)
    return SparkSession.builder.master(f"local[{options.cores}]").config(map=conf).getOrCreate()


def _write_table(options: argparse.Namespace) -> None:
    table = TABLES[options.table]
    if not options.files.exists():
        options.files.mkdir(parents=True)
        with _start_spark(options) as spark:
            table.write(spark, options.files, float(options.scale or 1), options.device)
    rows, columns = dataset(options.files / "train").count_rows(), len(table.numbers) + len(table.strings)
    print(f"{options.table}: {rows:,} x {columns}, {options.trees} trees of depth {options.depth}, ", end="")
    print(f"{options.device}, local[{options.cores}]. A ratio is the time over that of {_OURS}.", flush=True)


def _measure(options: argparse.Namespace, folder: Path, name: str) -> None:
    with _start_spark(options) as spark:
        job, failed = _Job(spark, options, name), False
        for step in options.steps if name == _OURS else options.peer_steps:
            try:
                seconds = job.time_step(step)
            except Exception:
                print(f"{name} failed in {step}:\n{traceback.format_exc()[-3000:]}", flush=True)
                failed = True
            else:
                notes = _describe(job.models[step].stages[-1].summary) if name == _OURS and step in _FITS else ""
                _report(folder / "ours.json", name, step, seconds, notes)
        for step in job.models.keys() & {"fit", "ids", "default"}:  # last, since scoring would warm up a later step
            print(f"{name}: the test loss of {step} is {job.measure_loss(step):.5f}.", flush=True)
    sys.exit(failed)


class _Job:
    """One library's steps in one Spark application."""

    def __init__(self, spark: SparkSession, options: argparse.Namespace, name: str) -> None:
        self._spark, self._folder, self._name, self._table = spark, options.files, name, TABLES[options.table]
        table = self._table
        self._setting = Setting(
            table.numbers, table.objective, options.trees, options.depth, options.device, options.cores, table.strings
        )
        self.models: dict[str, PipelineModel] = {}

    def time_step(self, step: str) -> float:
        """Return a step's seconds, from the finished DataFrame on."""
        ids = self._table.ids if "ids" in step else ()
        if step in _ALONE:
            names = [*self._table.numbers, *self._table.strings, *ids, "label"]
            if step.endswith("new"):
                return _time(_discard, self._read("train").select(names[::-1]))
            return [_time(_discard, self._read("train").select(names)) for _ in range(2)][-1]
        if step not in _FITS:
            model, ids = next(iter(self.models.values())), self._table.ids
            kept = [ids[0], "probability"] if ids else ["*"]
            return _time(lambda frame: _discard(model.transform(frame).select(kept)), self._read("train"))
        frame, setting = self._read("train"), self._setting._replace(ids=ids)
        library = LIBRARIES[self._name](self._spark, setting)
        if step.startswith("general"):
            first, second, third = setting.numbers[:3]
            frame = frame.where(frame[first] > -4).withColumn(second, frame[second] + frame[third])
            if self._name == _OURS:
                library.estimator.setParams(directRead="never")
        if step in _DEFAULT:
            given = library.estimator
            library = Library(type(given)(inputCols=given.getInputCols(), device=setting.device))
        seconds = _time(lambda frame: self.models.update({step: library.pipeline().fit(frame)}), frame)
        if self._name.startswith("xgboost-"):
            self.models[step].stages[-1].set_device("cpu")  # where the other libraries score
        return seconds

    def measure_loss(self, step: str) -> float:
        """Return the RMSE or the log loss of a step's model on the test rows."""
        scored, label = self.models[step].transform(self._read("test")), functions.col("label")
        if self._table.objective == "squared":
            return scored.agg(functions.sqrt(functions.mean((scored.prediction - label) ** 2))).collect()[0][0]
        chance = functions.get(vector_to_array(scored.probability), label.cast("int"))
        return -scored.agg(functions.mean(functions.log(functions.greatest(chance, functions.lit(1e-12))))).head()[0]

    def _read(self, part: str) -> DataFrame:
        return self._table.read(self._spark, self._folder, part)


def _time(work: Callable[[DataFrame], None], frame: DataFrame) -> float:
    start = time.perf_counter()
    work(frame)
    return time.perf_counter() - start


def _discard(frame: DataFrame) -> None:
    frame.write.format("noop").mode("overwrite").save()


def _describe(summary: Any) -> str:
    phases = {"hand-off": summary.hand_off_seconds, **summary.seconds}
    times = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in phases.items() if seconds is not None)
    return f"{summary.read_way}: {times}" + f"; shuffled because {summary.shuffle_reason}" * bool(
        summary.shuffle_reason
    )


def _report(record: Path, name: str, step: str, seconds: float, notes: str) -> None:
    """Print a step's line. The ratios are to this library's first application, whose times `record` keeps."""
    ours = json.loads(record.read_text()) if record.exists() else {}
    if name == _OURS:
        record.write_text(json.dumps({step: seconds} | ours))
    ratio = f"{seconds / ours[step]:.2f}" if name != _OURS and step in ours else ""
    print(_COLUMNS.format(name, step, f"{seconds:.2f}", ratio, notes), flush=True)


if __name__ == "__main__":
    main()
