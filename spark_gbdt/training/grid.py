"""Trains the fits of a parameter grid, which share rows, bins or trees wherever that changes none of their models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeVar

from spark_gbdt.dataset.label_medians import has_log_link
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.dataset.raw_rows import RawRows
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.params.settings import Settings, specs
from spark_gbdt.training import fit
from spark_gbdt.training.binned_dataset import keeps_keys, seeks_formulas
from spark_gbdt.training.centering import center_labels, find_centers
from spark_gbdt.training.formulas.pilots import plan_pilot
from spark_gbdt.training.progress.callbacks import OnRounds
from spark_gbdt.training.resolve import FitConfig, FitPlan
from spark_gbdt.training.result import FitResult

Member = TypeVar("Member")


def fit_grid(
    source: Iterable[RawRows],
    configs: Sequence[FitConfig],
    initial: ModelContents | None,
    context: fit.FitContext,
    select_fit: Callable[[int], OnRounds | None],
) -> list[FitResult]:
    """Train several configs with the same `rows_key`, with the steps of `fit.fit_rows` and on rows that are read once.

    Consecutive fits share their bins where they can. `select_fit` is called with a config's index before each step for
    it, so that an error can name it, and returns that config's progress listener.
    """
    plans, checkpoints, results = {}, {}, []
    with ExitStack() as all_rows:
        dataset = fit.load_rows(source, configs[0], initial, all_rows, context)
        for index, config in enumerate(configs):  # no fit starts before all are known to suit the labels
            select_fit(index)
            plans[index] = fit.check_rows(dataset, config, initial, context)

        target_keys = {
            index: (plan.settings.class_weights, find_centers(plan.objective, dataset)) for index, plan in plans.items()
        }
        for group, weighted, raw_rows in _group_fits(target_keys, dataset, all_rows):
            select_fit(group[0])
            weighted = center_labels(weighted, plans[group[0]].objective)
            weighted, scaled = fit.weigh_rows(weighted, [plans[index] for index in group], context)
            plans.update(zip(group, scaled, strict=True))
            if configs[0].settings.refit:
                for (index,), rows, _ in _group_fits({index: index for index in group}, weighted, raw_rows):
                    results.append(fit.refit_model(rows, plans[index], select_fit(index), context))
                continue
            for index in group:  # all are opened first, so that no fit warns of another one's checkpoints
                select_fit(index)
                checkpoints[index] = fit.open_checkpoints(weighted, plans[index], context)
            for index in group:
                select_fit(index)
                plans[index] = fit.resume(plans[index], checkpoints[index], context)

            has_keys = any(keeps_keys(plans[index]) for index in group)
            bin_keys = {index: _bins_key_of(plans[index], bool(dataset.categories), has_keys) for index in group}
            for sharing, rows, to_free in _group_fits(bin_keys, weighted, raw_rows):
                select_fit(sharing[0])
                sketched = fit.sketch_rows(rows, [plans[index] for index in sharing], context)
                for index in sharing:
                    select_fit(index)
                    plans[index] = fit.settle(sketched, plans[index], context)
                select_fit(sharing[0])
                binned = fit.bin_rows(sketched, [plans[index] for index in sharing], to_free, context)
                del sketched
                for index in sharing:
                    view = binned.view_for(plans[index], index == sharing[-1], context.backend)
                    results.append(fit.boost_model(view, plans[index], checkpoints[index], select_fit(index), context))
                    del view
                del binned  # frees these bins before the next are made
    return results


def _group_fits(
    keys: dict[int, Any], dataset: Dataset, raw_rows: ExitStack
) -> Iterator[tuple[list[int], Dataset, ExitStack]]:
    """Group consecutive fits that have the same key, and yield each group with a dataset and the rows that it may free.

    Binning empties a dataset's batch lists, so every group but the last gets a copy of the lists, and frees nothing.
    """
    *groups, last = [list(group) for _, group in groupby(keys, keys.get)]
    for group in groups:
        yield group, dataset.copy(), ExitStack()
    yield last, dataset, raw_rows


def _bins_key_of(plan: FitPlan, has_categories: bool, has_keys: bool) -> Any:
    """Add to `bins_key` all that decides the formulas, and the initial model.

    The rows get that model's margins before binning, unless boosting is ordered.
    """
    margins = plan.initial and (id(plan.initial), plan.settings.boosting_type == "ordered")
    has_formulas = seeks_formulas(plan) or bool(plan.initial and plan.initial.formulas)
    formulas = has_formulas and (plan_pilot(plan).settings, plan_pilot(plan).objective)
    return bins_key(plan.settings, has_categories, has_keys), margins, formulas


def _values_for(settings: Settings, step: str) -> list[Any]:
    return [getattr(settings, name) for name, spec in specs(Settings).items() if spec.step == step]


def rows_key(config: FitConfig) -> Any:
    """Return a key that is equal for fits that can share one reading of the same input, with one initial model."""
    has_exposures = config.roles.offset is not None and has_log_link(config.settings)  # they change the labels' medians
    return replace(config.roles, objective="auto"), has_exposures, _values_for(config.settings, "load")


def bins_key(settings: Settings, has_categories: bool, has_keys: bool) -> Any:
    """Return a key that is equal for fits that can share bins, given that they share rows.

    `has_keys` is whether any of the fits needs row keys, which depend on the seed.
    """
    statistics = _values_for(settings, "statistics") if has_categories else [settings.seed] * has_keys
    return _values_for(settings, "bin") + statistics


def trees_key(config: FitConfig) -> Any:
    """Return a key that is equal for fits that differ only in `max_iter`, so that one is a prefix of the other.

    Random forests are excepted, since their leaf values depend on the number of trees, and so are automatic fits.
    """
    settings = config.settings
    trees = settings if settings.boosting_type == "forest" or config.is_automatic else replace(settings, max_iter=1)
    specified = config.specified - {"max_iter"}  # a default may yet depend on the rows
    return config.roles, trees, config.is_automatic, specified


def group_by_key(members: Iterable[Member], key: Callable[[Member], Any]) -> list[list[Member]]:
    """Group members with equal keys, in order of first appearance. The keys need not be hashable."""
    keys: list[Any] = []
    groups: list[list[Member]] = []
    for member in members:
        if (member_key := key(member)) not in keys:
            keys.append(member_key)
            groups.append([])
        groups[keys.index(member_key)].append(member)
    return groups


def fitting_order(configs: Sequence[FitConfig]) -> list[int]:
    """Return the configs' indexes in an order that makes fits consecutive if they may share bins, for any data."""
    keys: list[Callable[[int], Any]] = [
        lambda index: configs[index].settings.class_weights,
        lambda index: bins_key(configs[index].settings, has_categories=False, has_keys=False),
        lambda index: bins_key(configs[index].settings, has_categories=False, has_keys=True),
        lambda index: bins_key(configs[index].settings, has_categories=True, has_keys=True),
    ]
    groups = [list(range(len(configs)))]
    for key in keys:
        groups = [part for group in groups for part in group_by_key(group, key)]
    return [index for group in groups for index in group]
