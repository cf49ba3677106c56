"""One worker's whole fit, from its rows to the model that every worker ends with."""

import json
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from spark_gbdt.backend import Backend, open_backend
from spark_gbdt.boosting.column_sampling import selected_row_bytes
from spark_gbdt.boosting.loop import boost, boosting_bytes
from spark_gbdt.boosting.objectives import OBJECTIVES, base_margins, choose_objective
from spark_gbdt.boosting.phases import Phases
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.boosting.unbinning import to_forest
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.binning import Room, bin_dataset, bin_sparse_dataset
from spark_gbdt.data.dataset import Dataset, read_dataset
from spark_gbdt.data.keys import add_keys
from spark_gbdt.data.layout import lay_out
from spark_gbdt.data.rare import count_values
from spark_gbdt.data.raw import RawRows
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.shelf import Shelf
from spark_gbdt.data.sketch import find_cuts
from spark_gbdt.data.statistics.training import may_have_statistics, with_statistics
from spark_gbdt.errors import SettingError
from spark_gbdt.model.booster import Booster
from spark_gbdt.model.contents import ModelContents
from spark_gbdt.model.trimming import trimmed
from spark_gbdt.settings import Settings

_log = logging.getLogger("spark_gbdt")


def fit_rows(
    source: Iterable[RawRows],
    roles: Roles,
    settings: Settings,
    backend: Backend,
    collective: Collective,
    on_round: Callable[[int], None] | None = None,
    spill_folder: str | None = None,
) -> tuple[Booster, FitSummary]:
    """`on_round` is told now and then how many rounds are done. Rows that do not fit in memory go to `spill_folder`."""
    phases = Phases(backend)
    with Shelf(spill_folder) as shelf:
        with phases.timing("read"):
            dataset = read_dataset(source, _with_task(roles, settings.objective), settings, shelf, backend, collective)
            objective = choose_objective(settings.objective, roles.label, dataset.classes)
            own_rows, total_rows = dataset.rows[collective.rank], sum(dataset.rows)
        with open_backend("cpu", backend.threads) if dataset.is_sparse else nullcontext(backend) as reader:
            with phases.timing("statistics"):
                dataset = _with_keys_and_statistics(dataset, settings, spill_folder, reader, collective)
            with phases.timing("sketch"):
                value_counts = count_values(dataset, collective)
                cuts = find_cuts(dataset, value_counts, settings.max_bins, reader, collective)
                layout = lay_out(dataset, cuts, value_counts, own_rows if backend.name == "cuda" else None)
            with phases.timing("bin"):
                outputs = len(dataset.classes) if dataset.classes and objective.name == "softmax" else 1
                reserved = boosting_bytes(own_rows, outputs, layout, settings)
                room = Room(reserved, selected_row_bytes(layout.facts, layout.stored, settings), spill_folder)
                placed_layout = layout.moved(backend.to_device)
                if dataset.is_sparse:
                    blocks = bin_sparse_dataset(dataset, layout, room, backend)
                else:
                    blocks = bin_dataset(dataset, placed_layout, room, backend)
    with phases.timing("boost"):
        is_forest = settings.boosting_type == "forest"
        start = base_margins(objective, dataset.classes, is_forest, blocks, total_rows, collective)
        trees = boost(blocks, placed_layout, start, total_rows, objective, settings, backend, collective, on_round)
        forest = to_forest(trees, layout, start)
        contents = ModelContents(objective.name, dataset.classes, dataset.schema, forest, is_forest, dataset.statistics)
        unsplit = [feature for feature, own in dataset.categories.items() if own.encoding == "statistics"]
        booster = Booster(trimmed(contents, unsplit))

    own = json.dumps([backend.name, backend.threads, phases.seconds]).encode()
    devices, threads, timings = zip(*map(json.loads, collective.all_gather(own)), strict=True)
    positive_class = dataset.classes[1] if dataset.classes and objective.name == "logistic" else None
    return booster, FitSummary(list(devices), list(threads), dataset.rows, collective.name, timings[0], positive_class)


def warn_if_constant(booster: Booster) -> None:
    """For the process that the user watches, which a worker is not."""
    forest = booster._contents.forest
    if np.all(forest.features < 0):
        _log.warning(
            "No tree has a split, so the model is a constant. The rows' Hessians sum to %.3g; if that is small, "
            "lower the least child weight and the L2 penalty, or scale the weights up.",
            forest.covers[0],
        )


def _with_keys_and_statistics(
    dataset: Dataset, settings: Settings, spill_folder: str | None, backend: Backend, collective: Collective
) -> Dataset:
    needs_order = may_have_statistics(dataset, settings)
    if needs_order or settings.draws_rows:
        add_keys(dataset, settings.seed, backend, collective)
    if needs_order:
        dataset = with_statistics(dataset, settings, spill_folder, backend, collective)
    if not settings.draws_rows:
        dataset.runs[:] = [replace(run, keys=None) for run in dataset.runs]
    return dataset


def _with_task(roles: Roles, objective: str) -> Roles:
    if objective == "auto":
        return roles
    task = OBJECTIVES[objective].task
    if roles.task not in (None, task):
        raise SettingError(f"Objective {objective!r} is for {task}, not for {roles.task}.")
    return replace(roles, task=task)
