"""Runs pilots: short fits on a sampled fold, which every worker repeats by itself so that they need no network."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.batches import BatchStore, EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.formulas.encoder import FormulaEncoder
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.target_statistics import list_members
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.rules import CONSTRAINTS
from spark_gbdt.params.settings import Settings
from spark_gbdt.training.binned_dataset import SketchedDataset, bin_dataset, find_layout
from spark_gbdt.training.boost import measure_rounds
from spark_gbdt.training.formulas.sample import SampledFold
from spark_gbdt.training.progress.callbacks import SyncSchedule
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.trials import name_loss, to_losses
from spark_gbdt.utils.arrays import add_in_order
from spark_gbdt.utils.memory import SpillFolder

# The user's settings that say what is to be learned. A pilot ignores those that say how.
_KEPT = ("objective", "seed", "truncation_level", *CONSTRAINTS)
_TREES: dict[str, Any] = {"max_iter": 300, "early_stopping_rounds": 15, "step_size": 0.2, "max_bins": 128}
_TREES |= {"grow_policy": "oblivious", "max_depth": 5, "colsample_by_level": 0.5}
_SCREENING: dict[str, Any] = {"max_iter": 25, "early_stopping_rounds": 0, "step_size": 0.3, "max_bins": 32}


class Result(NamedTuple):
    """What a pilot has shown."""

    loss: float  # the lowest on the held-out rows
    feature_gains: np.ndarray  # by input feature, with its part of those of target statistics
    formula_gains: dict[Formula, float]  # as shares of all gains


def plan_pilot(plan: FitPlan) -> FitPlan:
    """Return the plan of a pilot, which is the same whatever trees the fit itself will grow."""
    objective, spec = plan.objective, OBJECTIVES[plan.objective.name]
    kept = {name: getattr(plan.settings, name) for name in (*_KEPT, spec.setting) if name}
    settings = Settings(**kept | _TREES, reg_lambda=3 * objective.typical_weight, vector_leaves=spec.name == "softmax")
    objective = replace(
        objective,
        leaf_width=objective.outputs if settings.vector_leaves else 1,
        is_average=False,
        min_child_weight=spec.min_child_weight * objective.typical_weight,
        max_delta_step=spec.max_delta_step,
    )
    metrics = [name_loss(objective)]
    return FitPlan(plan.roles, settings, frozenset(), settings.max_iter, objective, plan.constraints, metrics, None)


@dataclass(frozen=True)
class Pilots:
    """Runs the pilots of one fold."""

    dataset: Dataset
    fold: SampledFold
    plan: FitPlan  # from `plan_pilot`
    spill_folder: SpillFolder
    backend: Backend

    def measure(self, formulas: Sequence[Formula]) -> Result:
        """Boost with these formulas beside the dataset's features, until the held-out loss stops falling."""
        return self._run(formulas, self.plan, self.fold.held_out)

    def screen(self, formulas: Sequence[Formula]) -> dict[Formula, float]:
        """Return the gains of many formulas in a few coarse trees, which never see the held-out rows."""
        plan = replace(self.plan, settings=replace(self.plan.settings, **_SCREENING))
        return self._run(formulas, plan, None).formula_gains

    def _run(self, formulas: Sequence[Formula], plan: FitPlan, held_out: EncodedRows | None) -> Result:
        backend, alone, schema = self.backend, SingleProcess(), self.dataset.schema
        formulas = tuple(map(self.fold.references.fit, formulas))
        encoder = FormulaEncoder(formulas, schema, np.asarray)

        def place(rows: EncodedRows) -> BatchStore:
            matrix = backend.to_device(encoder.transform(rows.load_matrix(), self.dataset.get_seconds(rows)))
            return BatchStore([rows.moved(backend.to_device, lambda: matrix)])

        dataset = replace(
            self.dataset,
            training=place(self.fold.fitted),
            validation=place(held_out) if held_out else BatchStore(),
            rows=[self.fold.fitted.rows],
            validation_rows=held_out.rows if held_out else 0,
            formulas=formulas,
        )
        sketched = SketchedDataset(dataset, find_layout(dataset, plan, backend, backend, alone), None, [], False, None)
        binned = bin_dataset(sketched, [plan], self.spill_folder, backend, alone)
        values, forest = measure_rounds(binned, plan, SyncSchedule(None, alone), backend, alone)

        is_split, first = forest.features >= 0, len(schema.feature_names)
        totals = np.bincount(forest.features[is_split], forest.gains[is_split], dataset.width)
        gains = totals / (add_in_order(totals) or 1.0)
        for members, gain in zip(list_members((), dataset.statistics), gains[dataset.first_statistic :], strict=True):
            gains[list(members)] += gain / len(members)
        by_formula = dict(zip(formulas, gains[first:].tolist(), strict=False))
        return Result(float(to_losses(values, plan.objective).min()), gains[:first], by_formula)
