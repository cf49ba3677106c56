"""Chooses a fit's formulas, or none unless held-out rows show that they lower the loss by more than chance.

On each fold, a pilot ranks the input features, two screenings rank the formulas of the best ones, and a last pilot
measures the best formulas. Only the two pilots see the held-out rows, so their losses compare fairly.
"""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.training.formulas.candidates import Candidates, Inputs
from spark_gbdt.training.formulas.pilots import Pilots, plan_pilot
from spark_gbdt.training.formulas.sample import fit_references, sample_folds
from spark_gbdt.training.holdout import Holdout
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.utils.memory import SpillFolder

MAX_FORMULAS = 12
MAX_SEARCHED_WIDTH = 1024  # a pilot on a sample of more features would cost too much, and have too few rows
_MIN_SHARE_OF_GAINS = 0.002  # that a formula must have in a pilot's trees
# Formulas must lower the loss by this share, since they slow scoring and rule out some exports. They must also lower it
# by more than chance, which is about the second number over the square root of the held-out rows.
_MIN_GAIN, _CHANCE = 0.01, 1.25
_ROWS_PER_NAT, _ROWS_PER_UNUSUAL_ROW = 3, 8  # where a few rows make up a loss, chance follows their number


def choose_formulas(
    dataset: Dataset,
    holdout: Holdout,
    plan: FitPlan,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
) -> tuple[Formula, ...]:
    """Return the formulas with their tables, best first. All workers must call this together."""
    # A sparse fit is so quick that dense pilots would take many times as long.
    if holdout.leaks or dataset.is_sparse or len(dataset.schema.feature_names) > MAX_SEARCHED_WIDTH:
        return ()
    inputs, seed = Inputs(dataset, plan.constraints, collective), plan.settings.seed
    folds = holdout.make_folds(None) if inputs.allow_formulas else []
    gains: Counter[Formula] = Counter()
    plain_loss = derived_loss = evidence = 0.0
    for done, fold in enumerate(sample_folds(dataset, folds, seed, collective), 1):
        if not (_count_unusual(fold.fitted, dataset) and _count_unusual(fold.held_out, dataset)):
            return ()
        pilots = Pilots(dataset, fold, plan_pilot(plan), spill_folder, backend)
        plain = pilots.measure([])
        best = _screen(Candidates(inputs, plain.feature_gains, dataset, fold.fitted, plan.constraints), pilots)
        if not (best and plain.loss > 0):
            return ()
        derived, rows = pilots.measure(best), fold.held_out.rows
        gains.update(derived.formula_gains)
        plain_loss, derived_loss = plain_loss + rows * plain.loss, derived_loss + rows * derived.loss
        if dataset.classes:
            evidence += rows * min(_ROWS_PER_NAT * plain.loss, 1)
        else:
            evidence += min(_ROWS_PER_UNUSUAL_ROW * _count_unusual(fold.held_out, dataset), rows)
        needed = max(_MIN_GAIN, _CHANCE / math.sqrt(evidence * len(folds) / done))
        # Most tables gain nothing, so the search goes on only while half of the needed gain shows.
        if 1 - derived_loss / plain_loss < (needed if done == len(folds) else needed / 2):
            return ()
    return fit_references(_take_best(gains), dataset, seed, collective)


def _screen(candidates: Candidates, pilots: Pilots) -> list[Formula]:
    first = candidates.list_first()
    best = _take_best(pilots.screen(first)) if first else []
    second = candidates.list_second(best)
    return _take_best(pilots.screen(best + second)) if second else best


def _take_best(gains: Mapping[Formula, float]) -> list[Formula]:
    ranked = sorted(gains, key=lambda formula: -gains[formula])[:MAX_FORMULAS]
    return [formula for formula in ranked if gains[formula] > _MIN_SHARE_OF_GAINS]


def _count_unusual(rows: EncodedRows, dataset: Dataset) -> int:
    """Count the rows that are not of the most common class, or without classes those whose labels are not 0."""
    if dataset.classes and dataset.label_count == 1:
        return rows.rows - int(np.bincount(rows.labels.astype(np.int32)).max(initial=0))
    return int((rows.labels != 0).reshape(rows.rows, dataset.label_count).any(axis=1).sum())
