"""Grows one sequence of boosting rounds on binned rows, and keeps the margins of those rows up to date."""

from dataclasses import replace
from typing import Protocol

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.state import RowState
from spark_gbdt.collective.base import Collective
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.objectives.base_score import BaseScoreFitter
from spark_gbdt.objectives.gradients import Gradients
from spark_gbdt.objectives.sums import Sums
from spark_gbdt.training.binned_dataset import BinnedDataset
from spark_gbdt.training.initial_model import trees_with_leaves
from spark_gbdt.training.resolve import FitPlan, scale_defaults
from spark_gbdt.training.tree_builder import RoundBuilder
from spark_gbdt.tree.collector import GrownTree
from spark_gbdt.tree.row_states import allocate_margin_state, allocate_row_states
from spark_gbdt.utils.arrays import Array


class RoundSource(Protocol):
    """What gives a model its rounds: one sequence of them, or the members of a bag."""

    evaluated: list[RowState]  # the rows that metrics measure, with the model's margins
    is_resumable: bool  # whether the model's trees so far hold all that is needed to go on

    def replay(self) -> None:
        """Do whatever the initial model needs before the first round."""

    def fit(self, finished_rounds: int) -> list[GrownTree]:
        """Grow the round that follows this many of the model's, and update the margins."""

    def weigh(self, grown: TreeEnsemble) -> TreeEnsemble:
        """Return grown trees as the model holds them."""


def find_start(
    binned: BinnedDataset, plan: FitPlan, backend: Backend, collective: Collective
) -> tuple[FitPlan, np.ndarray]:
    """Return the plan with the defaults that depend on the labels, and the base margins."""
    dataset, initial = binned.dataset, binned.initial
    has_offsets = dataset.empty_batch.offsets is not None
    base_score = BaseScoreFitter(binned.blocks, sum(dataset.rows), has_offsets, Sums(backend, collective))
    plan = scale_defaults(plan, base_score.find_hessian_unit(plan.objective))
    plan = replace(plan, objective=base_score.fill_defaults(plan.objective, plan.settings))
    return plan, initial.forest.base_margins if initial else base_score.base_margins(plan.objective)


class Rounds:
    """The `RoundSource` of a single fit. It changes the margins of the blocks, if they have any, in place."""

    is_resumable = True

    def __init__(
        self, binned: BinnedDataset, plan: FitPlan, base_margins: np.ndarray, backend: Backend, collective: Collective
    ) -> None:
        objective, settings, blocks, dataset = plan.objective, plan.settings, binned.blocks, binned.dataset
        self._binned, self._plan, self._backend = binned, plan, backend
        self._gradients = Gradients(blocks, objective, settings, backend, collective)
        self._states = allocate_row_states(blocks, base_margins, objective, settings, backend)
        # A random forest's training margins stay at the base, so metrics on the training rows need separate ones.
        evaluates_training = bool(plan.metrics) and objective.is_average and not dataset.validation_rows
        evaluated = blocks if evaluates_training else binned.validation
        self.evaluated = [allocate_margin_state(bins, base_margins, backend) for bins in evaluated]
        scale_stats = self._gradients.scale_stats
        self._builder = RoundBuilder(self._states, self.evaluated, binned, scale_stats, plan, backend, collective)
        if not (evaluates_training or dataset.validation_rows):
            self.evaluated = self._builder.first.workspace.in_layer(0)

    @property
    def fold_margins(self) -> list[Array]:
        """The margins that ordered boosting keeps for its folds."""
        return [state.margins for state in self._states if state.layer and state.owns_gradients]

    def replay(self) -> None:
        """Replay the initial model if the boosting is ordered, since a model does not store its folds' leaf values."""
        initial, replayed, tree_builder = self._binned.initial, self._binned.replayed, self._builder.first
        if initial is None or self._plan.settings.boosting_type != "ordered":
            return
        states = tree_builder.workspace.in_layer(0)
        for number, tree in enumerate(trees_with_leaves(initial, replayed, states, self._backend)):
            finished, output = divmod(number, self._plan.objective.trees_per_round)
            if not output:
                self._gradients.compute(self._states, finished)
            tree_builder.replay(finished, output, tree.values.T)
        replayed.clear()

    def fit(self, finished_rounds: int) -> list[GrownTree]:
        """Compute the gradients, and fit a round's trees to them."""
        self._gradients.compute(self._states, finished_rounds)
        return self._builder.fit_round(finished_rounds)

    def weigh(self, grown: TreeEnsemble) -> TreeEnsemble:
        """Return the trees as they are."""
        return grown
