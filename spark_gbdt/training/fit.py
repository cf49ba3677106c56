"""One fit on one worker, from top to bottom: load the rows, bin them, boost, and finish the model.

Every worker of a fit runs these functions together, and all get the same model. `grid.py` loops over them.
"""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.agreed_schema import InitialModelSchema
from spark_gbdt.dataset.load import Dataset, read_dataset
from spark_gbdt.dataset.raw_rows import RawRows
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.dataset.text.decision import describe_text_columns
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.indexers import record_indexers
from spark_gbdt.ensemble.inspection import make_metadata, name_formulas
from spark_gbdt.ensemble.packing import check_packable
from spark_gbdt.ensemble.thresholds import find_used_borders
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.objectives.labels import check_domain, with_class_weights
from spark_gbdt.objectives.weights import find_typical_weight
from spark_gbdt.training.bag.choice import choose_bag
from spark_gbdt.training.binned_dataset import BinnedDataset, SketchedDataset, bin_dataset, sketch_dataset
from spark_gbdt.training.boost import boost
from spark_gbdt.training.centering import center_labels, choose_origins
from spark_gbdt.training.checkpoints.description import describe_fit, find_other_fits
from spark_gbdt.training.checkpoints.folder import CheckpointFolder
from spark_gbdt.training.checkpoints.keeper import Checkpoints
from spark_gbdt.training.formulas.search import choose_formulas
from spark_gbdt.training.holdout import Holdout
from spark_gbdt.training.inheritance import read_encodings
from spark_gbdt.training.progress.callbacks import OnRounds, SyncSchedule, Trial
from spark_gbdt.training.progress.summary import FitSummary, Phases
from spark_gbdt.training.refit import refit
from spark_gbdt.training.resolve import FitConfig, FitPlan, plan_fit, scale_defaults
from spark_gbdt.training.result import FitResult, TrainingState
from spark_gbdt.training.search.choice import choose_settings, describe_choice, hide_unchosen, resume_choice
from spark_gbdt.training.search.trials import Trials
from spark_gbdt.training.warm_up import warm_up_while_reading
from spark_gbdt.utils.memory import SpillFolder

_log = logging.getLogger("spark_gbdt")


@dataclass
class FitContext:
    """Where a worker computes and stores. None of it changes the model."""

    backend: Backend
    collective: Collective
    checkpoint_folder: CheckpointFolder | None = None
    spill_folder: SpillFolder = field(default_factory=SpillFolder)  # for the rows that do not fit in memory
    # It is told how the trials of a fit without `max_iter` progress, and then the number of rounds that was chosen.
    on_search: Callable[[Trial | int], None] = lambda _: None

    def __post_init__(self) -> None:
        self.phases = Phases(self.backend)
        self.checkpoint_keys: set[str] = set()  # of the fits that have run here
        folder = self.checkpoint_folder  # the fits of a grid list it only once
        self.find_other_fits = cache(lambda keys: find_other_fits(folder, keys) if folder else {})


def fit_rows(
    source: Iterable[RawRows],
    config: FitConfig,
    initial: ModelContents | None,
    context: FitContext,
    on_rounds: OnRounds | None = None,
) -> FitResult:
    """Train one model on this worker's rows. `initial` is the model that `config` was resolved with."""
    with ExitStack() as raw_rows:
        dataset = load_rows(source, config, initial, raw_rows, context)
        plan = check_rows(dataset, config, initial, context)
        dataset = center_labels(dataset, plan.objective)
        dataset, (plan,) = weigh_rows(dataset, [plan], context)
        if plan.settings.refit:
            return refit_model(dataset, plan, on_rounds, context)
        checkpoints = open_checkpoints(dataset, plan, context)
        plan = resume(plan, checkpoints, context)
        sketched = sketch_rows(dataset, [plan], context)
        plan = settle(sketched, plan, context)
        binned = bin_rows(sketched, [plan], raw_rows, context)
        del sketched  # which has a hash of every row
        return boost_model(binned, plan, checkpoints, on_rounds, context)


def load_rows(
    source: Iterable[RawRows],
    config: FitConfig,
    initial: ModelContents | None,
    raw_rows: ExitStack,
    context: FitContext,
) -> Dataset:
    """Read, validate and encode the rows. Closing `raw_rows` frees them."""
    source = warm_up_while_reading(source, config, context.backend)
    with context.phases.timing("read"):
        known = None
        if initial is not None:
            known = InitialModelSchema(
                initial.schema,
                initial.classes,
                takes_new_values=not config.settings.refit,
                encodings=read_encodings(initial),
                find_borders=partial(find_used_borders, initial),
                has_origins=bool(initial.origins),
                formulas=initial.formulas,
            )
        store = raw_rows.enter_context(SpillStore(context.spill_folder))
        return read_dataset(source, config.roles, config.settings, store, context.backend, context.collective, known)


def check_rows(dataset: Dataset, config: FitConfig, initial: ModelContents | None, context: FitContext) -> FitPlan:
    """Plan the fit for these rows, and check their labels against its objective and metrics."""
    plan = plan_fit(config, initial, dataset)
    check_domain(dataset, plan.roles, plan.objective, plan.settings.variance_power, plan.metrics, context.collective)
    return choose_origins(plan, dataset)


def weigh_rows(dataset: Dataset, plans: Sequence[FitPlan], context: FitContext) -> tuple[Dataset, list[FitPlan]]:
    """Apply the class weights, which these fits share, and scale the defaults that depend on the rows' weights."""
    dataset = with_class_weights(dataset, plans[0].settings.class_weights, context.collective)
    if all(plan.settings.only_evaluates for plan in plans):  # any weights allow that
        return dataset, list(plans)
    typical_weight = find_typical_weight(dataset, context.backend, context.collective)

    def weigh(plan: FitPlan) -> FitPlan:
        objective = replace(plan.objective, typical_weight=typical_weight)
        return scale_defaults(replace(plan, objective=objective), typical_weight)

    return dataset, [plan if plan.settings.only_evaluates else weigh(plan) for plan in plans]


def open_checkpoints(dataset: Dataset, plan: FitPlan, context: FitContext) -> Checkpoints | None:
    """Return the checkpoints that belong to these rows and settings, or None if the fit stores none."""
    if context.checkpoint_folder is None:
        return None
    settings, collective = hide_unchosen(plan), context.collective
    # In units of the typical weight, other weights do not look like another default penalty.
    settings = replace(settings, reg_lambda=settings.reg_lambda / plan.objective.typical_weight)
    description = describe_fit(dataset, plan.roles, settings, plan.objective, plan.initial, context.backend, collective)
    checkpoints = Checkpoints(context.checkpoint_folder, description, settings.checkpoint_interval, collective)
    context.checkpoint_keys.add(checkpoints.key)
    return checkpoints


def resume(plan: FitPlan, checkpoints: Checkpoints | None, context: FitContext) -> FitPlan:
    """Make the newest checkpoint, if there is one, the plan's initial model."""
    find_others = partial(context.find_other_fits, frozenset(context.checkpoint_keys))
    stored = checkpoints.load_newest(find_others) if checkpoints else None
    if stored is None:
        return plan
    earlier = plan.initial.forest.rounds if plan.initial else 0
    plan = resume_choice(plan, stored) if plan.is_automatic else plan
    return replace(plan, initial=stored, resumed=stored.forest.rounds - earlier)


def sketch_rows(dataset: Dataset, plans: Sequence[FitPlan], context: FitContext) -> SketchedDataset:
    """Compute the derived features and the bin cuts, for fits that share their bins."""
    where = context.spill_folder, context.backend, context.collective

    def choose(dataset: Dataset, holdout: Holdout) -> tuple[Formula, ...]:
        return choose_formulas(dataset, holdout, plans[0], *where)

    return sketch_dataset(dataset, plans, choose, context.phases, *where)


def settle(sketched: SketchedDataset, plan: FitPlan, context: FitContext) -> FitPlan:
    """Choose an automatic fit's settings, unless a checkpoint has told them, and report its number of rounds."""
    if plan.is_automatic:
        with context.phases.timing("trials"):
            trials = Trials(sketched, context.on_search, context.spill_folder, context.backend, context.collective)
            plan = (choose_bag if plan.settings.quality == "best" else choose_settings)(plan, trials)
    if plan.choice:
        context.on_search(plan.rounds)
    return plan


def bin_rows(
    sketched: SketchedDataset, plans: Sequence[FitPlan], raw_rows: ExitStack, context: FitContext
) -> BinnedDataset:
    """Bin the rows for fits that share their bins, and free the raw rows unless ordered boosting still needs them."""
    with context.phases.timing("bin"):
        binned = bin_dataset(sketched, plans, context.spill_folder, context.backend, context.collective)
    if not binned.replayed:
        raw_rows.close()
    return binned


def boost_model(
    binned: BinnedDataset,
    plan: FitPlan,
    checkpoints: Checkpoints | None,
    on_rounds: OnRounds | None,
    context: FitContext,
) -> FitResult:
    """Grow the trees on the binned rows, and finish the model."""
    schedule = SyncSchedule(on_rounds, context.collective)
    if checkpoints:
        checkpoints.metadata = _record_fit(binned.dataset, plan)
    with context.phases.timing("boost"):
        contents, state = boost(binned, plan, checkpoints, schedule, context.backend, context.collective)
    result = _finish(contents, state, binned.dataset, plan, context)
    if checkpoints:
        result = result.with_summary(
            checkpoint_key=checkpoints.key, warnings=[*result.summary.warnings, *checkpoints.warnings]
        )
    return result.stopped(schedule.stop_round, plan.rounds, plan.settings)


def refit_model(dataset: Dataset, plan: FitPlan, on_rounds: OnRounds | None, context: FitContext) -> FitResult:
    """Fit the leaves of the initial model anew, which needs no bins, and finish the model."""
    schedule = SyncSchedule(on_rounds, context.collective)
    with context.phases.timing("boost"):
        contents, state = refit(dataset, plan, schedule, context.spill_folder, context.backend, context.collective)
    return _finish(contents, state, dataset, plan, context).stopped(schedule.stop_round, plan.rounds, plan.settings)


def _record_fit(dataset: Dataset, plan: FitPlan) -> dict[str, Any]:
    """Return the metadata of the fit's model and of its checkpoints."""
    metadata = make_metadata(plan.settings, sum(dataset.rows), dataset.validation_rows)
    if plan.objective.typical_weight != 1:
        metadata["typical_weight"] = plan.objective.typical_weight
    if plan.choice:
        metadata["chosen"] = dict(plan.choice)
    if plan.roles.encodings:
        metadata["column_encodings"] = dict(sorted(plan.roles.encodings.items()))
    if indexers := record_indexers(plan.roles, dataset.schema, plan.initial):
        metadata["indexers"] = indexers
    return metadata


def _finish(
    contents: ModelContents, state: TrainingState, dataset: Dataset, plan: FitPlan, context: FitContext
) -> FitResult:
    """Add the model's metadata, and gather the summary from all workers."""
    check_packable(contents)
    backend, collective = context.backend, context.collective
    contents = replace(contents, metadata=_record_fit(dataset, plan))
    if state.is_custom_a_score:
        contents = replace(contents, metadata=contents.metadata | {"custom_metric_is_score": True})
    worker_info = json.dumps([backend.name, backend.threads, context.phases.seconds]).encode()
    devices, threads, timings = zip(*map(json.loads, collective.all_gather(worker_info)), strict=True)
    is_binary = plan.objective.link == "logistic" and plan.objective.outputs == 1
    summary = FitSummary(
        list(devices),
        list(threads),
        dataset.rows,
        collective.name,
        timings[0],
        positive_class=dataset.classes[1] if dataset.classes and is_binary else None,
        encrypted=collective.is_encrypted,
        resumed_rounds=plan.resumed,
        warnings=list(dataset.warnings),
        text_columns=describe_text_columns(dataset.schema),
        chosen=describe_choice(contents),
        derived_features=name_formulas(contents),
    )
    return FitResult(contents, state, summary)


def log_findings(booster: Booster) -> None:
    """Log what the fit chose and derived, and the strings that it read as numbers or dates, in the user's process."""
    contents = contents_of(booster)
    if chosen := describe_choice(contents):
        _log.info("Chosen: %s.", chosen)
        if not contents.metadata["settings"]["max_iter"]:
            _log.warning(
                "No round was added, since no held-out rows show a gain. To add some anyway, set their number."
            )
    if contents.formulas:
        _log.info("Derived features: %s.", "; ".join(name_formulas(contents)))
    if parsed := describe_text_columns(contents.schema):
        _log.info("Read from text: %s.", "; ".join(parsed))


def warn_if_constant(booster: Booster) -> None:
    """Log a warning if no tree has a split. Call it in the user's process, since nobody watches a worker's log."""
    forest = contents_of(booster).forest
    if np.all(forest.features < 0):
        _log.warning(
            "No tree has a split, so the model is a constant. The rows' Hessians sum to %.3g; if that is small, "
            "lower the minimum child weight and the L2 penalty.",
            forest.covers[0],
        )
