"""One function for each subcommand. Each validates what it can before it starts Spark."""

import glob
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spark_gbdt.cli.arguments import build_job, build_params
from spark_gbdt.errors import SettingError
from spark_gbdt.io.uri import local_path
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.job_file import Job

if TYPE_CHECKING:
    from spark_gbdt.model.booster import Booster

_DIFFERS = 3  # the exit status 1 is for failures, and 2 for bad flags


def train(arguments: Namespace) -> None:
    """Train and save a model, and print its summary and fingerprint."""
    job = build_job(arguments)
    job.params |= build_params(arguments)
    job.require_data("train"), job.require_model()
    from spark_gbdt.cli.session import open_session
    from spark_gbdt.jobs import training

    training.build_estimator(job)
    with open_session(arguments) as spark:
        model = training.run_training(spark, job)
    print(training.describe_fit(model), training.describe_features(model), sep="\n")
    print(f"Saved the model to {job.model}. Its fingerprint:\n{model.booster.fingerprint()}")


def score(arguments: Namespace) -> None:
    """Write the input rows with a saved model's predictions."""
    job, params = build_job(arguments), build_params(arguments)
    job.require_data("score"), job.require_model(), job.require_output()
    from spark_gbdt.cli.session import open_session
    from spark_gbdt.jobs import scoring

    scoring.check_params(params, scoring.SCORING_PARAMS, "scoring")
    with open_session(arguments) as spark:
        rows = scoring.run_scoring(spark, job, params)
    if rows:
        print(f"Wrote the scores of {rows:,} row{'s' * (rows > 1)} to {job.output.path}.")
    else:
        print(f"The data has no rows, so {job.output.path} now holds no scores.")


def evaluate(arguments: Namespace) -> None:
    """Print a saved model's metrics on labelled rows."""
    job, params = build_job(arguments), build_params(arguments)
    job.require_data("score"), job.require_model()
    from spark_gbdt.cli.session import open_session
    from spark_gbdt.jobs import scoring

    scoring.check_params(params, scoring.EVALUATION_PARAMS, "evaluation")
    with open_session(arguments) as spark:
        rows, metrics = scoring.run_evaluation(spark, job, params, arguments.metrics)
    print(scoring.describe_metrics(rows, metrics, arguments.json))


def report(arguments: Namespace) -> None:
    """Write an HTML report on a model, which also explains rows if data is given."""
    job = build_job(arguments)
    target = _check_target(arguments.output, job, arguments.source)
    with _open_model(arguments, job, job.score if job.score.path or job.score.format else None) as (booster, rows):
        booster.report(target, rows)
    print(f"Wrote the report to {arguments.output}.")


def export(arguments: Namespace) -> None:
    """Write a model in XGBoost's, LightGBM's or ONNX format."""
    from spark_gbdt.convert import format_for

    job, export_format = build_job(arguments), format_for(arguments.output, arguments.output_format, "--format")
    names = [arguments.output] + [f"{arguments.output}.categories.json"] * (export_format != "onnx")
    targets = [_check_target(name, job, arguments.source) for name in names]
    # Rows are read only with an explicit --data, since the export then lists their rare values.
    with _open_model(arguments, job, job.train if arguments.data else None) as (booster, rows):
        booster.export(targets[0], export_format, rows, sparse=arguments.sparse, manual_steps=arguments.manual_steps)
    print(f"Wrote {' and '.join(names)}.")


def reproduce(arguments: Namespace) -> None:
    """Train a saved model again, and print whether its fingerprint is the same. Exit with status 3 if it differs."""
    params, moved = build_params(arguments), DataSource(arguments.data, arguments.format, dict(arguments.option))
    from spark_gbdt.cli.session import open_session
    from spark_gbdt.jobs import job_record, reproducing, scoring

    scoring.check_params(params, job_record.RUNNING_PARAMS, "reproducing, which takes none that changes the model")
    with open_session(arguments) as spark:
        result = reproducing.run_reproduction(spark, arguments.model, params, moved)
    print(result)
    if not result.is_same:
        raise SystemExit(_DIFFERS)


def doctor(arguments: Namespace) -> None:
    """Check this machine or a live cluster, and print what to install or change."""
    from spark_gbdt.cli.doctor import run_doctor

    run_doctor(arguments)


@contextmanager
def _open_model(arguments: Namespace, job: Job, source: DataSource | None) -> Iterator[tuple["Booster", Any]]:
    """Yield the job's model, and the rows of `source` or None. Spark starts only for rows or a remote model."""
    path = job.require_model()
    if source is None and (file := local_path(path)) is not None:
        from spark_gbdt.model.booster import Booster

        yield Booster.load(file), None
        return
    from spark_gbdt.cli.session import open_session
    from spark_gbdt.jobs.inputs.reading import read_input
    from spark_gbdt.jobs.models import derive_type_hints, load_model

    with open_session(arguments) as spark:
        model = load_model(spark, path)
        yield model.booster, read_input(spark, source, derive_type_hints(spark, model, path)).frame if source else None


def _check_target(text: str, job: Job, source: str | None) -> Path:
    """Return the local path of an output file, after checking that it may be written.

    It must not be an input or lie inside one, and must not exist unless the job overwrites.
    """
    if (path := local_path(text)) is None:
        raise SettingError(f"{text} is not on this machine. Write a local file, and copy it there.")
    target = Path(path)
    for name in filter(None, [job.model, job.train.path, job.score.path, source]):
        input_path = local_path(name)
        for protected in [input_path, *glob.glob(input_path)] if input_path is not None else []:
            if target.resolve().is_relative_to(Path(protected).resolve()):
                raise SettingError(f"Writing to {text} would disturb {name}. Choose another path.")
    if target.is_dir():
        raise SettingError(f"{text} is a folder. Name a file.")
    if target.exists() and not job.overwrite:
        raise SettingError(f"{text} already exists. Pass --overwrite to replace it.")
    if not target.parent.is_dir():
        raise SettingError(f"There is no folder {target.parent} to write {target.name} in.")
    return target
