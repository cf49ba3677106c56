"""The command lines of the training and scoring jobs."""

import argparse
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException, PythonException
from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError
from spark_gbdt.spark.job_file import Job, parse_assignment, read_job_file
from spark_gbdt.spark.jobs import build_estimator, run_scoring, run_training
from spark_gbdt.spark.model import BoostingModel


def train_command(argv: Sequence[str] | None = None) -> None:
    arguments = _parser("Train a model and save it.", "the rows to train on", "the model").parse_args(argv)
    with _plain_errors():
        job = _read_job(arguments)
        job.train.path = arguments.data or job.train.path
        job.params |= dict(map(parse_assignment, arguments.set))
        build_estimator(job)  # a misspelled parameter should not wait for a cluster
        with _spark_session() as spark:
            model = run_training(spark, job)
    print(describe_fit(model))
    print(f"Saved the model to {job.model}. Its fingerprint:\n{model.booster.fingerprint()}")


def score_command(argv: Sequence[str] | None = None) -> None:
    parser = _parser("Score rows with a saved model.", "the rows to score", "the output")
    parser.add_argument("--output", metavar="PATH", help="where to write the scored rows")
    arguments = parser.parse_args(argv)
    with _plain_errors():
        job = _read_job(arguments)
        job.score.path = arguments.data or job.score.path
        job.output.path = arguments.output or job.output.path
        params = dict(map(parse_assignment, arguments.set))
        with _spark_session() as spark:
            run_scoring(spark, job, params)
    print(f"Wrote the scores to {job.output.path}.")


def describe_fit(model: BoostingModel) -> str:
    summary, booster = model.summary, model.booster
    lines = [
        f"Trained {booster.num_trees:,} rounds ({booster.objective}) "
        f"on {sum(summary.rows):,} rows of {model.numFeatures:,} features."
    ]
    if summary.positive_class is not None:
        lines.append(f"  positive class: {summary.positive_class!r}")
    for name, values in booster.history.items():
        lines.append(f"  {name}: {values[0]:.6g} after the first round, {values[-1]:.6g} after round {len(values):,}")
    lines.append(f"  read: the {summary.read_way} way, because {summary.read_reason}")
    for name, why in dict.fromkeys(zip(summary.decoders or (), summary.decoder_reasons or (), strict=True)):
        lines.append(f"  decoder: {name}; {why}")
    for rank, (device, threads, rows) in enumerate(zip(summary.devices, summary.threads, summary.rows, strict=True)):
        lines.append(f"  worker {rank}: {device}, {threads} thread(s), {rows:,} rows")
    if len(summary.rows) > 1:
        lines.append(f"  transport: {summary.transport}")
    lines.append("  seconds: " + ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in summary.seconds.items()))
    return "\n".join(lines)


def _parser(description: str, data: str, result: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("job_file", help="the TOML job file; the options below override it")
    parser.add_argument("--data", metavar="PATH", help=data)
    parser.add_argument("--model", metavar="PATH", help="the model's folder")
    parser.add_argument(
        "--set", metavar="NAME=VALUE", action="append", default=[], help="set a Param, such as device=cuda; repeatable"
    )
    parser.add_argument("--overwrite", action="store_true", help=f"replace {result} if it exists")
    return parser


def _read_job(arguments: argparse.Namespace) -> Job:
    job = read_job_file(arguments.job_file)
    job.model = arguments.model or job.model
    job.overwrite |= arguments.overwrite
    return job


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except GBDTError as error:
        sys.exit(f"Error: {error}")
    except PythonException as error:  # scoring is lazy, so Spark wraps its errors
        own = re.search(r"^spark_gbdt\.errors\.\w+: (.*)", str(error), re.MULTILINE)
        sys.exit(f"Error: {own[1] if own else error}")
    except PySparkException as error:  # a missing path, a bad option or schema
        sys.exit(f"Error: {error.getMessage() or error}")
    except Py4JJavaError as error:  # an unknown format, or files of another one
        sys.exit(f"Error: {_java_causes(error.java_exception)}")


def _java_causes(exception: Any) -> str:
    lines = []
    while exception is not None:
        lines.append(exception.toString().partition("\n")[0])
        exception = exception.getCause()
    return "\n  caused by ".join(lines)


@contextmanager
def _spark_session() -> Iterator[SparkSession]:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("spark_gbdt").setLevel(logging.INFO)
    with SparkSession.builder.getOrCreate() as spark:
        yield spark
