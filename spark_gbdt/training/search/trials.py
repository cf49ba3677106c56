"""Boosts each candidate on each fold until its held-out loss stops falling, and picks the candidate and its rounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import BatchStore, EncodedRows
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.objectives.evaluation import RELATIVE
from spark_gbdt.training.binned_dataset import SketchedDataset, bin_dataset
from spark_gbdt.training.boost import measure_rounds
from spark_gbdt.training.holdout import Fold
from spark_gbdt.training.progress.callbacks import History, SyncSchedule, Trial
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.candidates import Changes, apply_changes
from spark_gbdt.utils.arrays import running_sums
from spark_gbdt.utils.memory import SpillFolder

_PATIENCE = 3.0  # the learning rates of the rounds that a trial waits for an improvement add up to this
_MIN_PATIENCE, _MAX_PATIENCE = 20, 100
# A difference between losses is noise if it is less than this share of the loss, plus one held-out row's part of it.
_NOISE_SHARE = 2e-4
_MAX_NOISE_IN_GAIN = 0.003  # but at most this share of what boosting has gained, since outliers inflate a loss
_ROWS_TO_GAIN = 4  # a model is continued only if that gains as much as this many held-out rows' loss


@dataclass(frozen=True)
class Outcome:
    """What the trials of one candidate have shown."""

    changes: Changes
    rounds: int  # the fewest whose loss is within noise of the best
    loss: float
    noise: float  # the difference in loss that may well be chance


@dataclass(frozen=True)
class Trials:
    """Runs trials on the rows of one sketched dataset. All workers must do so together."""

    sketched: SketchedDataset
    report: Callable[[Trial], None]
    spill_folder: SpillFolder
    backend: Backend
    collective: Collective

    def run(self, plan: FitPlan, candidates: Sequence[Changes], folds: Sequence[Fold]) -> Outcome:
        """Return the outcome of the best candidate, with its rounds scaled to all rows, up to `plan.rounds`.

        After each fold, the first candidate goes on, and so does any that is ahead of it by more than noise.
        """
        plans = [_plan_trial(plan, changes) for changes in candidates]
        curves: dict[int, list[np.ndarray]] = {index: [] for index in range(len(plans))}  # of those that are left
        for number, fold in enumerate(folds):
            measured = self._measure_fold([plans[index] for index in curves], fold, Trial(number + 1, len(folds), 0))
            for index, curve in zip(curves, measured, strict=True):
                curves[index].append(curve)
            held_out = [fold.held_out_rows for fold in folds[: number + 1]]
            outcomes = {
                index: find_best_round(candidates[index], by_fold, held_out, plan.initial is not None)
                for index, by_fold in curves.items()
            }
            to_beat = outcomes[0].loss - outcomes[0].noise
            curves = {index: curves[index] for index in curves if not index or outcomes[index].loss < to_beat}
        best = min((outcomes[index] for index in curves), key=lambda outcome: outcome.loss)
        # More rows bear more rounds before they are overfitted.
        growth = math.sqrt(sum(self.sketched.dataset.rows) * len(folds) / sum(sum(fold.fitted_rows) for fold in folds))
        return replace(best, rounds=min(round(best.rounds * growth), plan.rounds))

    def _measure_fold(self, plans: Sequence[FitPlan], fold: Fold, trial: Trial) -> list[np.ndarray]:
        """Return for each plan the held-out loss after 0, 1, 2 and so on rounds."""
        binned = bin_dataset(self.split(fold), plans, self.spill_folder, self.backend, self.collective)

        def on_rounds(done: int, _: History) -> None:
            self.report(trial._replace(round=done))

        def measure(plan: FitPlan) -> np.ndarray:
            view = binned.view_for(plan, plan is plans[-1], self.backend)
            schedule = SyncSchedule(on_rounds, self.collective)
            values, _ = measure_rounds(view, plan, schedule, self.backend, self.collective)
            return to_losses(values, plan.objective)

        return list(map(measure, plans))

    def split(self, fold: Fold) -> SketchedDataset:
        """Return the rows of a fold, with those that it holds out as the validation rows."""
        sketched, dataset = self.sketched, self.sketched.dataset
        training, held_out = (_select(dataset.training, mask) for mask in (fold.is_fitted, fold.is_held_out))
        dataset = replace(
            dataset, training=training, validation=held_out, rows=fold.fitted_rows, validation_rows=fold.held_out_rows
        )
        return sketched.with_rows(dataset, self.backend)


def _select(batches: Sequence[EncodedRows], mask: np.ndarray) -> BatchStore:
    """Return the rows of a mask over all batches. Their matrices take no memory until they are binned."""
    masks = np.split(mask, running_sums(np.array([batch.rows for batch in batches], np.int64))[1:])
    return BatchStore(batch.view(part) for batch, part in zip(batches, masks, strict=False) if part.any())


def _plan_trial(plan: FitPlan, changes: Changes) -> FitPlan:
    """Return the plan of a fit with these changes, which stops early on the objective's own metric."""
    plan = apply_changes(plan, changes | {"max_iter": plan.rounds})
    settings = replace(plan.settings, custom_metric=None, early_stopping_rounds=count_patience(plan))
    return replace(plan, settings=settings, metrics=[name_loss(plan.objective)])


def count_patience(plan: FitPlan) -> int:
    """Return the number of rounds that a trial waits for an improvement."""
    patience = min(max(round(_PATIENCE / plan.settings.step_size), _MIN_PATIENCE), _MAX_PATIENCE)
    return _MAX_PATIENCE if plan.objective.task == "ranking" else patience


def name_loss(objective: Objective) -> str:
    """Return the metric that held-out rows are measured by. Several targets count alike in it."""
    has_targets = objective.task == "regression" and objective.output_per == "labels" and objective.outputs > 1
    return RELATIVE * has_targets + objective.metric


def to_losses(values: Sequence[float], objective: Objective) -> np.ndarray:
    """Turn that metric's values by round into losses, of which lower is better."""
    return smooth(1 - np.array(values)) if objective.task == "ranking" else np.array(values)


def smooth(losses: np.ndarray) -> np.ndarray:
    """Average each loss with those of the rounds around it, since a ranking metric has lucky rounds."""
    rounds, sums = np.arange(len(losses)), np.append(0, losses.cumsum())
    firsts, ends = rounds - rounds // 2, np.minimum(rounds + rounds // 2 + 1, len(losses))
    return (sums[ends] - sums[firsts]) / (ends - firsts)


def find_best_round(
    changes: Changes, curves: Sequence[np.ndarray], held_out: Sequence[int], may_add_nothing: bool
) -> Outcome:
    """Average the folds' losses by round. A fold that has stopped sooner than others keeps its last loss."""
    losses = np.zeros(max(map(len, curves)))
    for curve, rows in zip(curves, held_out, strict=True):
        losses += rows / sum(held_out) * np.pad(curve, (0, len(losses) - len(curve)), "edge")
    best = float(losses[1:].min())
    if may_add_nothing and losses[0] - best <= abs(best) * _ROWS_TO_GAIN / sum(held_out):
        return Outcome(changes, 0, float(losses[0]), 0.0)
    noise = min(abs(best) * (_NOISE_SHARE + 1 / sum(held_out)), _MAX_NOISE_IN_GAIN * max(losses[0] - best, 0))
    return Outcome(changes, 1 + int(np.argmax(losses[1:] <= best + noise)), best, noise)
