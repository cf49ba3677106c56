"""Time a grid of 12 points under CrossValidator, for this library and xgboost.spark, each in a new Spark application.

The grid has three depths, two learning rates and two L2 penalties, so no two points can share their trees.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import DataFrame, SparkSession

from benchmarks.spark_libraries import LIBRARIES, Setting
from benchmarks.workloads import DEPTH, WORKLOADS, make
from spark_gbdt.backends.devices import usable_cores

_OURS = "spark_gbdt"
_WORKLOAD = "higgs"
_FEATURES = [f"f{index}" for index in range(WORKLOADS[_WORKLOAD].features)]
_GRID = {
    ("maxDepth", "max_depth"): [4, 6, 8],
    ("stepSize", "learning_rate"): [0.1, 0.3],
    ("regLambda", "reg_lambda"): [1.0, 10.0],
}
_COLUMNS = "{:17}{:>9}{:>9}{:>8}{:>10}  {}"
_QUIET_LOG = Path(__file__).parents[2] / "conf/quiet-log4j2.properties"


class Result(NamedTuple):
    seconds: float
    scoring_seconds: float
    area: float
    best: str


class TimedEvaluator(BinaryClassificationEvaluator):
    """`transform` is lazy, so its work counts here."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []

    def _evaluate(self, dataset: DataFrame) -> float:
        start = time.perf_counter()
        area = super()._evaluate(dataset)
        self.seconds.append(time.perf_counter() - start)
        return area


def main() -> None:
    options = _parse_options()
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ["PYSPARK_PYTHON"] = sys.executable
    print(
        f"{options.rows:,} x {len(_FEATURES)}, {options.trees} trees, {options.folds} folds, {options.device}, ", end=""
    )
    print(f"local[{options.cores}], parallelism {options.parallelism}. A ratio is the time over that of {_OURS}.")
    print("Scoring is the part in transforms and evaluations, summed over the threads.")
    print(_COLUMNS.format("library", "seconds", "scoring", "ratio", "AUC", "best point"), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        _write_rows(options.rows, options.cores, Path(folder))
        ours = None
        for library in options.libraries:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, scoring, area, best = process.submit(_measure, options, folder, library).result()
            ours = seconds if library == _OURS else ours
            ratio = f"{seconds / ours:.2f}" if ours and library != _OURS else ""
            print(_COLUMNS.format(library, f"{seconds:.1f}", f"{scoring:.1f}", ratio, f"{area:.5f}", best), flush=True)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning", description=__doc__)
    choices = [name for name in LIBRARIES if name == _OURS or name.startswith("xgboost")]
    parser.add_argument("--libraries", nargs="+", choices=choices, default=[_OURS, "xgboost-array"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--trees", type=int, default=50)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=usable_cores())
    parser.add_argument("--parallelism", type=int, default=1, help="XGBoost's fits then share the cores out")
    return parser.parse_args()


def _write_rows(rows: int, files: int, folder: Path) -> None:
    problem = make(_WORKLOAD, np, 1.2 * rows / WORKLOADS[_WORKLOAD].rows)  # a tenth of them are test rows
    for index, item in enumerate(np.array_split(np.arange(rows), files)):
        table = pa.table([*np.ascontiguousarray(problem.features[item].T), problem.labels[item]], [*_FEATURES, "label"])
        pq.write_table(table, folder / f"part-{index:02}.parquet", use_dictionary=False)


def _measure(options: argparse.Namespace, folder: str, name: str) -> Result:
    conf = {
        "spark.driver.memory": f"{2 * options.cores}g",
        "spark.driver.extraJavaOptions": f"-Dlog4j2.configurationFile={_QUIET_LOG.as_uri()}",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    with SparkSession.builder.master(f"local[{options.cores}]").config(map=conf).getOrCreate() as spark:
        cores = max(1, options.cores // options.parallelism)
        library = LIBRARIES[name](spark, Setting(_FEATURES, "logistic", options.trees, DEPTH, options.device, cores))
        builder, evaluator = ParamGridBuilder(), TimedEvaluator()
        for (ours, theirs), values in _GRID.items():
            builder.addGrid(library.estimator.getParam(ours if name == _OURS else theirs), values)
        grid, frame = builder.build(), spark.read.parquet(folder)
        for stage in library.preparation:
            frame = stage.transform(frame)
        if name != _OURS:  # or the validator would cache each feature twice
            frame = frame.select("label", *(["features"] if "features" in frame.columns else _FEATURES))
        validator = CrossValidator(
            estimator=library.estimator,
            estimatorParamMaps=grid,
            evaluator=evaluator,
            numFolds=options.folds,
            parallelism=options.parallelism,
            seed=0,
        )
        start = time.perf_counter()
        areas = validator.fit(frame).avgMetrics
        seconds, best = time.perf_counter() - start, grid[int(np.argmax(areas))]
    return Result(seconds, sum(evaluator.seconds), max(areas), ", ".join(f"{item.name}={best[item]}" for item in best))


if __name__ == "__main__":
    main()
