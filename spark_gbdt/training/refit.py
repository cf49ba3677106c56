"""Refits a model's leaf values to new rows, tree by tree. With a `refit_decay` of 1 it only evaluates each round."""

from dataclasses import replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.binning.binner import make_unbinned_block
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import check_bounded
from spark_gbdt.objectives.base_score import BaseScoreFitter
from spark_gbdt.objectives.evaluation import Evaluator
from spark_gbdt.objectives.gradients import Gradients
from spark_gbdt.objectives.sums import Sums
from spark_gbdt.training.binned_dataset import append_refit_features
from spark_gbdt.training.initial_model import trees_with_leaves
from spark_gbdt.training.progress.callbacks import SyncSchedule
from spark_gbdt.training.resolve import FitPlan, scale_defaults
from spark_gbdt.training.result import TrainingState
from spark_gbdt.tree.leaves import LeafValues
from spark_gbdt.tree.row_states import allocate_margin_state
from spark_gbdt.utils.memory import SpillFolder


def refit(
    dataset: Dataset,
    plan: FitPlan,
    schedule: SyncSchedule,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
) -> tuple[ModelContents, TrainingState]:
    """Return the initial model with its splits, and leaf values and base margins blended with those of the new rows.

    A leaf keeps its values if its new rows' Hessians sum to 0 or to less than `min_child_weight`.
    """
    model, objective, settings = plan.initial, plan.objective, plan.settings
    assert model is not None
    total_rows, sums, forest, decay = sum(dataset.rows), Sums(backend, collective), model.forest, settings.refit_decay
    with dataset.open_reader(backend) as reader:
        batches = append_refit_features(dataset, plan, spill_folder, reader, collective)
    all_blocks = [make_unbinned_block(batch, backend) for batch in batches]
    blocks, base = all_blocks[: len(dataset.training)], forest.base_margins
    base_score = BaseScoreFitter(blocks, total_rows, model.offset is not None, sums)
    plan = scale_defaults(plan, base_score.find_hessian_unit(objective))
    objective, settings = plan.objective, plan.settings
    new_base = base_score.base_margins(objective, base) if decay < 1 else base
    base = _blend(base, new_base, decay)
    all_states = [allocate_margin_state(block, base, backend) for block in all_blocks]
    training_states = [
        replace(state, gradients=backend.xp.empty((objective.outputs, state.bins.rows, 2), np.float32))
        for state in all_states[: len(blocks) * (decay < 1)]
    ]
    if objective.is_average:  # every tree starts from the new mean
        training_states = [
            replace(state, margins=allocate_margin_state(state.bins, new_base, backend).margins)
            for state in training_states
        ]
    metric_states = all_states[len(blocks) :] if dataset.validation_rows else all_states
    evaluator = Evaluator(plan.metrics, metric_states, dataset, objective, settings, sums)
    gradients = Gradients(blocks if decay < 1 else [], replace(objective, leaf_width=1), settings, backend, collective)
    leaf_values = LeafValues(blocks, total_rows, objective, settings, backend, collective)
    rounds, width = forest.rounds, objective.leaf_width
    step_size = 1 / rounds if objective.is_average else settings.step_size

    refitted, done = [forest.values[:0]], 0
    schedule.begin(0, evaluator.history)
    for number, tree in enumerate(trees_with_leaves(model, batches, all_states, backend)):
        finished, output = divmod(number, objective.trees_per_round)
        values = tree.values.T
        if decay < 1:
            if not output:
                gradients.compute(training_states, finished)
            gradient_sums, hessian_sums = leaf_values.sum_outputs(
                training_states, slice(output, output + width), len(tree.features), gradients.scale_stats
            )
            covers = hessian_sums.cumsum(axis=0)[-1]
            is_refitted = (covers > 0) & (covers >= objective.min_child_weight)
            steps = leaf_values.take_step(gradient_sums, hessian_sums)
            new_values = leaf_values.estimate(steps, is_refitted, training_states, output) * step_size
            values = np.ascontiguousarray(np.where(is_refitted, _blend(values, new_values, decay), values))
            values = plan.constraints.enforce_monotone(replace(tree, covers=covers), values)
            check_bounded(values, finished + 1)
        refitted.append(values.T)
        leaf_values.add(values, all_states, output)
        if output + width == objective.outputs:
            done += 1
            evaluator.measure(base, done / rounds)
            if done in (schedule.next_read, rounds):
                evaluator.read()
                schedule.report(done, evaluator.history)
                if schedule.has_stopped(done):
                    break
    model = replace(model, had_sparse_rows=dataset.had_sparse_rows)
    forest = replace(forest.first(done), base_margins=base, values=np.concatenate(refitted))
    model = replace(model, forest=forest, parameters=objective.parameters, history=evaluator.history)
    return replace(model, schema=dataset.schema, offset=plan.roles.offset), TrainingState(done)


def _blend(old: np.ndarray, new: np.ndarray, kept: float) -> np.ndarray:
    """Return the weighted mean of old and new values as float32, where `kept` is the weight of the old."""
    return (kept * old.astype(np.float64) + (1 - kept) * new.astype(np.float64) + 0.0).astype(np.float32)
