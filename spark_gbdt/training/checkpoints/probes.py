"""Tries a user's objective and metric on made-up rows, so that a fit's key shows what they read from files.

The key gets the contents of the local files that a function opens or names. It also gets the results, which are the
only sign of what a function takes from a service.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.hashing import mixed
from spark_gbdt.collective.base import Collective, gather_rows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.links import responses
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.params.settings import Settings
from spark_gbdt.training.checkpoints.functions import list_possible_paths, may_read_data
from spark_gbdt.training.checkpoints.read_files import digest_files, record_opened_files
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import to_host

_ROWS = 4096
_LARGEST_MARGIN = 4.0


def probe_functions(
    dataset: Dataset, objective: Objective, settings: Settings, backend: Backend, collective: Collective
) -> dict[str, np.ndarray]:
    """Return the bytes of the results and of the files' digests, for each custom function that may read data.

    The others are not called, since a function may count its calls. All workers must call this, and only the first
    one's findings count.
    """
    functions = {name: getattr(settings, name) for name in ("custom_objective", "custom_metric")}
    functions = {name: function for name, function in functions.items() if function and may_read_data(function)}
    if not functions:
        return {}
    labels = _sample_labels(dataset, collective)
    labels = labels[np.arange(_ROWS) % len(labels)]
    margins = backend.to_device(_make_margins(labels, objective))
    scores = {
        "custom_objective": margins,
        "custom_metric": responses(objective.name, objective.is_average, margins, backend),
    }
    results = {}
    for name, function in functions.items():
        predictions = scores[name] if objective.outputs > 1 else scores[name][:, 0]
        arguments = [backend.to_device(labels.copy()), predictions.copy()]
        arguments += [backend.xp.ones(_ROWS, np.float32)] * (name == "custom_metric")
        found = b"" if collective.rank else _probe(function, arguments, backend)
        results[name] = np.frombuffer(collective.all_gather(found)[0], np.uint8)
    return results


def _probe(function: Callable[..., Any], arguments: list[Any], backend: Backend) -> bytes:
    named = list_possible_paths(function)
    with record_opened_files() as opened:
        returned = _call(function, arguments, backend)
    return returned.tobytes() + "".join(digest_files(named, opened)).encode()


def _sample_labels(dataset: Dataset, collective: Collective) -> np.ndarray:
    """Return up to `_ROWS` distinct training labels, whatever the order of the rows. So rare classes count too."""

    def choose(labels: np.ndarray) -> np.ndarray:
        hashes = np.zeros(len(labels), np.uint64)
        for column in labels.T if labels.ndim > 1 else [labels]:
            hashes = mixed(hashes + column.astype(np.float64).view(np.uint64))
        return labels[np.unique(hashes, return_index=True)[1][:_ROWS]]

    batches = [dataset.empty_batch, *dataset.training]
    parts = [choose(to_host(batch.labels if batch.exact_labels is None else batch.exact_labels)) for batch in batches]
    return choose(gather_rows(choose(np.concatenate(parts)), collective))


def _make_margins(labels: np.ndarray, objective: Objective) -> np.ndarray:
    """Return margins of shape (rows, outputs) and of the labels' type. A regression's lie around other rows' labels."""
    random = np.random.default_rng(0)
    margins = random.uniform(-_LARGEST_MARGIN, _LARGEST_MARGIN, (len(labels), objective.outputs))
    if objective.task == "regression":
        others = random.permutation(labels).reshape(len(labels), -1).astype(np.float64)
        if objective.link == "log":
            margins += exact_math.log(np.where(others > 0, others, 1.0))
        else:
            margins = others + margins * np.ptp(others, axis=0) / _LARGEST_MARGIN**2
    return margins.astype(labels.dtype)


def _call(function: Callable[..., Any], arguments: list[Any], backend: Backend) -> np.ndarray:
    """Return the function's results as one flat array, which is empty if it cannot work on made-up rows.

    A function may expect the fit's own rows. If it fails for another reason, the fit reports that when it calls it.
    """
    try:
        returned = function(*arguments)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        return np.concatenate([to_host(backend.xp.asarray(part)).astype(np.float64).ravel() for part in parts])
    except Exception:
        return np.empty(0)
