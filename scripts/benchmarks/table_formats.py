"""Time a fit from a Delta and an Iceberg table, beside Spark's own scan and a direct read of the same files.

The direct read takes links to the table's files as plain Parquet. It resolves no snapshot and applies no deletes, so no
direct read of the table itself could be faster. That would also need "planning alone", in which the format selects the
files. Each figure is the median of the runs after a first one.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from pyspark.sql import DataFrame, SparkSession

from benchmarks.spark_tables import TABLES
from benchmarks.workloads import DEPTH, TREES
from spark_gbdt import GBDTClassifier, GBDTRegressor
from spark_gbdt.backends.devices import usable_cores
from spark_gbdt.spark.lineage.delta import prepare_scans
from spark_gbdt.spark.runtime.jar import java_class

_PROPERTIES = {"delta": "'delta.enableDeletionVectors' = 'true'", "iceberg": "'write.delete.mode' = 'merge-on-read'"}
_NAMES = {"delta": "default.facts", "iceberg": "lake.db.facts"}
_COLUMNS = "{:9}{:24}{:>9}{:>13}{:>10}  {}"
_QUIET_LOG = Path(__file__).parents[2] / "conf/quiet-log4j2.properties"


class _Time(NamedTuple):
    seconds: float
    cpu_seconds: float  # of Spark's JVM and all Python processes
    boosting: float


def main() -> None:
    options = _parse_options()
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ["PYSPARK_PYTHON"] = sys.executable
    name, _, scale = options.table.partition(":")
    table = TABLES[name]
    with tempfile.TemporaryDirectory() as temporary, _start_spark(options, folder := Path(temporary)) as spark:
        table.write(spark, folder, float(scale or 1), options.device)
        features = [*table.numbers, *table.strings]
        rows = table.read(spark, folder, "train").select(*features, "label")
        rows.createTempView("new_rows")
        estimator = (GBDTRegressor if table.objective == "squared" else GBDTClassifier)(
            inputCols=features, maxIter=options.trees, maxDepth=options.depth, device=options.device
        )
        print(f"{name}: {rows.count():,} x {len(features)}, {options.trees} trees, local[{options.cores}].")
        print(_COLUMNS.format("format", "step", "seconds", "CPU seconds", "boosting", ""), flush=True)
        for format in options.formats:
            _measure_format(spark, format, folder, estimator, options.runs)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/benchmark-tables", description=__doc__)
    parser.add_argument("table", help=f"one of {', '.join(TABLES)}; lake:0.1 is a tenth of its rows")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--formats", nargs="+", choices=_NAMES, default=list(_NAMES))
    parser.add_argument("--trees", type=int, default=TREES)
    parser.add_argument("--depth", type=int, default=DEPTH)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cores", type=int, default=usable_cores())
    options = parser.parse_args()
    if options.table.partition(":")[0] not in TABLES:
        parser.error(f"unknown table {options.table!r}")
    return options


def _start_spark(options: argparse.Namespace, folder: Path) -> SparkSession:
    conf = {
        "spark.driver.memory": f"{2 * options.cores}g",
        "spark.driver.extraJavaOptions": f"-Dlog4j2.configurationFile={_QUIET_LOG.as_uri()}",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": str(folder / "delta"),
        "spark.sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.lake.type": "hadoop",
        "spark.sql.catalog.lake.warehouse": str(folder / "iceberg"),
    }
    return SparkSession.builder.master(f"local[{options.cores}]").config(map=conf).getOrCreate()


def _measure_format(spark: SparkSession, format: str, folder: Path, estimator: Any, runs: int) -> None:
    name, links = _NAMES[format], folder / f"{format}-files"
    spark.sql(f"CREATE TABLE {name} USING {format} TBLPROPERTIES ({_PROPERTIES[format]}) AS SELECT * FROM new_rows")
    links.mkdir()
    for file in (folder / format).rglob("*.parquet"):
        (links / file.name).hardlink_to(file)
    schema, fingerprints = spark.table("new_rows").schema, []

    def scan(frame: DataFrame) -> float:
        prepare_scans(frame).write.format("noop").mode("overwrite").save()
        return 0

    def list_files(frame: DataFrame) -> float:
        frame._jdf.queryExecution().toRdd().partitions()
        return 0

    def fit(frame: DataFrame, direct_read: str = "never") -> float:
        model = estimator.fit(frame, {estimator.directRead: direct_read})
        fingerprints.append(model.booster.fingerprint())
        return float(model.summary.seconds["boost"])

    def report(step: str, work: Callable[[], float], note: str = "") -> None:
        times = [_time(work) for _ in range(runs + 1)][1:]
        print(_COLUMNS.format(format, step, *(f"{median(part):.2f}" for part in zip(*times, strict=True)), note))

    def report_table(suffix: str) -> None:
        report(f"scan{suffix}", lambda: scan(spark.table(name)))
        plan = spark.table(name)._jdf.queryExecution().executedPlan()
        form = "rows" if java_class(spark, "handoff.plan.ColumnarPlan").find(plan) is None else "column vectors"
        report(f"hand-off{suffix}", lambda: fit(spark.table(name)), f"from {form}")

    report_table("")
    report("planning alone", lambda: list_files(spark.table(name)))
    report("direct read", lambda: fit(spark.read.schema(schema).parquet(str(links)), "always"))
    if len(set(fingerprints)) > 1:
        sys.exit("The hand-off and the direct read gave different models.")
    spark.sql(f"DELETE FROM {name} WHERE pmod(hash({schema.names[0]}), 100) = 0")
    report_table(", 1% deleted")


def _time(work: Callable[[], float]) -> _Time:
    start, cpu = time.perf_counter(), _sum_cpu_seconds(os.getpid())
    boosting = work()
    return _Time(time.perf_counter() - start, _sum_cpu_seconds(os.getpid()) - cpu, boosting)


def _sum_cpu_seconds(root: int) -> float:
    """Return the CPU time of a process and of its descendants, whether they have ended or not."""
    processes = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = file.read_text().rpartition(")")[2].split()
        except OSError:  # it has just ended
            continue
        processes[int(file.parent.name)] = int(fields[1]), sum(map(int, fields[11:15]))

    def sum_ticks(process: int) -> int:
        return processes[process][1] + sum(sum_ticks(id) for id, (parent, _) in processes.items() if parent == process)

    return sum_ticks(root) / os.sysconf("SC_CLK_TCK")


if __name__ == "__main__":
    main()
