"""Training without Spark. It runs the same code as a Spark worker, with a collective of one process."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from spark_gbdt.backends.devices import Backend, open_backend_for
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.local_rows import open_matrix_rows, open_table_rows
from spark_gbdt.errors import SettingError
from spark_gbdt.features.values.inputs import is_matrix
from spark_gbdt.io.stores import open_store
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.params.rules import build_settings, check_values
from spark_gbdt.params.settings import Settings, checked_encodings
from spark_gbdt.training.checkpoints.folder import CheckpointFolder
from spark_gbdt.training.fit import FitContext, fit_rows, log_findings, warn_if_constant
from spark_gbdt.training.inheritance import inherit_params
from spark_gbdt.training.progress.callbacks import Callback, Callbacks, History, Trial, checked_callbacks, metrics_after
from spark_gbdt.training.progress.display import Display, show_progress
from spark_gbdt.training.resolve import resolve_params
from spark_gbdt.training.result import FitResult
from spark_gbdt.utils.arrays import is_on_device
from spark_gbdt.utils.out_of_memory import explain_memory_errors

_SECONDS_WITHOUT_BAR = 0.5


@explain_memory_errors("fit")
def train(
    data: Any,
    label: Any = "label",
    *,
    features: Sequence[str] | None = None,
    categorical: Sequence[str | int] | None = None,
    column_encodings: Mapping[str, str] | None = None,
    weight: Any = None,
    offset: Any = None,
    query: Any = None,
    time: Any = None,
    group: Any = None,
    validation: Any = None,
    initial_model: Booster | None = None,
    callbacks: Sequence[Callback] | None = None,
    num_threads: int | None = None,
    **settings: Any,
) -> Booster:
    """Train gradient-boosted trees in this process.

    Args:
        data: an Arrow table or stream, a pandas, Polars or cuDF frame, or a NumPy, CuPy or SciPy matrix.
        label: a column's name, or an array with one value for each row. For several, a list of names or a matrix.
        features: a table's feature columns; by default all that have no other role, and are not the source of
            an array that is given as `label`, `weight` or `validation`. For a matrix, the names to give its
            columns; by default f0, f1, ..., and then no tree uses a column that holds the label.
        categorical: the features to treat as categories besides strings, by name or by position in `features`.
        column_encodings: a `category_encoding` for some features, by name. They are then categorical.
        weight: a column's name, or an array with one value for each row.
        offset: likewise. It is added to the margin, and the model then needs one to score.
        query: likewise. The rows that share its value are ranked against each other.
        time: likewise. A row's statistics then come from the rows of earlier times, not from a random order, and
            the rows that are held out to choose the rounds are the latest.
        group: likewise. Rows that share its value, such as one customer's, are held out together.
        validation: likewise. Rows where it is true are used only for metrics.
        initial_model: a model to add trees to, or whose leaves to refit if `refit=True`.
        callbacks: functions that get a `Progress` for each round. One that returns True stops the fit there.
        num_threads: CPU threads; by default one for each core. It does not change the model.
        **settings: `objective`, `max_iter`, `step_size`, `max_depth`, and the others in docs/reference/settings.md.
    """
    given = check_values(Settings, settings)
    if label is None:
        raise SettingError("label must be a column's name or an array, but is None.")
    names = None if features is None else [str(name) for name in _to_list("features", features)]
    declared = [] if categorical is None else _to_list("categorical", categorical)
    encodings = checked_encodings("column_encodings", {} if column_encodings is None else column_encodings)
    declared += encodings
    if initial_model is not None and not isinstance(initial_model, Booster):
        raise SettingError(
            f"initial_model must be a Booster, but is a {type(initial_model).__name__}. Use Booster.load."
        )
    initial = contents_of(initial_model) if initial_model else None
    build_settings(inherit_params(given, initial))  # refuses conflicting settings before the data is opened
    checked_functions = checked_callbacks([] if callbacks is None else callbacks)
    by_role = dict(label=label, weight=weight, offset=offset, query=query, time=time, validation=validation)
    by_role["group"] = group
    targets = {role: target for role, target in by_role.items() if target is not None}
    folder = CheckpointFolder(open_store(given["checkpoint_dir"])) if given.get("checkpoint_dir") else None
    if folder is not None:
        folder.check_writable()

    if not is_matrix(data):  # a pandas frame's columns may be named by integers
        targets = {role: str(target) if isinstance(target, Integral) else target for role, target in targets.items()}

    def fit(backend: Backend) -> FitResult:
        """Run the fit. It is a function so that the device's arrays are freed before the back end closes."""
        if not is_matrix(data):
            roles, source = open_table_rows(data, names, declared, targets, initial)
        else:
            # Categories are encoded by the host's threads, so with any of those the targets stay on the host.
            uploads = not (declared or (initial and initial.schema.categories))
            placed = {role: _place_target(role, part, uploads, backend) for role, part in targets.items()}
            matrix = backend.to_device(data) if is_on_device(data) else data  # a view, for the back end's kernels
            roles, source = open_matrix_rows(matrix, names, declared, placed, initial)
        chosen = {name: encoding for name, encoding in encodings.items() if name in roles.categorical}
        config = resolve_params(replace(roles, encodings=chosen), given, initial)
        with show_progress([config.rounds], _SECONDS_WITHOUT_BAR) as display:
            listeners = Callbacks(checked_functions, config.rounds)
            context = FitContext(
                backend, SingleProcess(), folder, on_search=partial(_report_search, listeners, display)
            )
            return fit_rows(source, config, initial, context, partial(_report_progress, listeners, display))

    with open_backend_for([data, *targets.values()], given.get("device", "auto"), num_threads) as backend:
        result = fit(backend)
    if folder and result.summary.checkpoint_key and not given.get("keep_checkpoints"):
        try:
            folder.delete_fits([result.summary.checkpoint_key])
        except OSError as error:
            folder.warn(folder.describe_undeleted(error))
    booster = Booster(result.contents)
    log_findings(booster)
    warn_if_constant(booster)
    return booster


def _report_search(callbacks: Callbacks, display: Display, news: Trial | int) -> None:
    """Show a trial's progress, or pass on the number of rounds that has been chosen."""
    if isinstance(news, Trial):
        display.show_trial(0, news)
    else:
        callbacks.rounds = news
        display.plan(0, news)


def _report_progress(callbacks: Callbacks, display: Display, done: int, history: History) -> int | None:
    """Run the callbacks and update the progress bar after `done` rounds. Return the round to stop at, if any."""
    callbacks.pace.note(done)
    if callbacks.wants_more:
        display.make_way()
        callbacks.catch_up(done, history)
    done = callbacks.stop_round or done
    display.update(0, done, metrics_after(done, history))
    return callbacks.stop_round


def _place_target(role: str, target: Any, uploads: bool, backend: Backend) -> Any:
    """Return a CuPy target as the back end's array, and if `uploads` a plain one-dimensional NumPy target too.

    Checking a long array of numbers takes the host longer than it takes the GPU to bin the rows.
    """
    if is_on_device(target):
        return backend.to_device(target)
    if not uploads or role in ("time", "query", "group"):  # those are needed exactly, on the host
        return target
    is_plain = type(target) is np.ndarray and target.ndim == 1 and target.dtype.kind in "biuf" and target.dtype.isnative
    return backend.to_device(target) if is_plain and target.itemsize <= 8 else target


def _to_list(argument: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SettingError(f"{argument} must be a list, such as [{values!r}].")
    return list(values)
