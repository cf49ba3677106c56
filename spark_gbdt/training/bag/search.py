"""Tries a bag's candidates on folds within a budget of work, and picks the members that do best together.

Work is counted in rows times rounds, never in time, so that every cluster makes the same choice.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from spark_gbdt.params.settings import MAX_CHOSEN_ROUNDS
from spark_gbdt.training.bag.trials import Judge, Run
from spark_gbdt.training.binned_dataset import SketchedDataset, bin_dataset
from spark_gbdt.training.holdout import Fold
from spark_gbdt.training.members import vary_plan
from spark_gbdt.training.progress.callbacks import Trial
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.candidates import Changes
from spark_gbdt.training.search.trials import Trials, count_patience, find_best_round, smooth

MEMBERS = 8
# The work of the trials and the members together, in standard fits. It is under 20, as their trees are often larger.
BUDGET = 16
_SEEDED = 4  # so many of the best candidates start the bag, since a mix that is picked freely fits the held-out rows
_FINALISTS = 6  # the best candidates go on to the next fold, besides those in the best mix
_RATE_PER_STRIDE, _MAX_STRIDE = 0.3, 8  # a trial is measured whenever its rounds' learning rates add up to the first


@dataclass(frozen=True)
class Findings:
    """What the search has found."""

    picks: list[tuple[Changes, int]]  # each member's settings and rounds on a fold. The first make the best small bag
    tried: int  # candidates
    folds: int  # that were used
    spent: int  # work
    budget: int


class BagSearch:
    """Runs the trials for one bag. All workers must do so together."""

    def __init__(self, plan: FitPlan, candidates: Sequence[Changes], trials: Trials, limit: int) -> None:
        """`plan` has the one metric to judge by, and a trial has at most `limit` rounds."""
        self._plan, self._candidates, self._trials, self._limit = plan, candidates, trials, limit
        self._judges: list[Judge] = []
        self._runs: dict[int, list[Run]] = {}  # by candidate that is left, and by fold
        self._spent = 0

    def run(self, folds: Sequence[Fold | None], standard: int, standard_folds: int) -> Findings:
        """Search on the folds, of which None stands for the user's validation rows.

        A standard fit would try the first `standard` candidates, on `standard_folds` folds. That sets the budget, of
        which the trials aim to take half, and never take more than three quarters.
        """
        budget = self._screen(folds, standard, standard_folds)
        tried = len(self._runs)
        for number, fold in enumerate(folds[1:], 1):
            finalists = {*self._rank()[:_FINALISTS], *self._pick()}
            self._runs = {index: runs for index, runs in self._runs.items() if index in finalists}
            rows = self._count_rows(fold)
            work = rows * sum(runs[0].rounds for runs in self._runs.values())
            if not finalists or self._spent + work > budget // 2 or self._spent + 2 * work > budget * 3 // 4:
                break
            try_candidate = self._open(fold, Trial(number + 1, len(folds), 0, 0, len(finalists)))
            for position, (index, runs) in enumerate(self._runs.items(), 1):
                runs.append(try_candidate(index, position, min(2 * runs[0].rounds, self._limit)))
            del try_candidate  # which frees the fold's bins
        picks = [(self._candidates[index], self._count_rounds(index)) for index in self._pick()]
        return Findings(picks, tried, len(self._judges), self._spent, budget)

    def _screen(self, folds: Sequence[Fold | None], standard: int, standard_folds: int) -> int:
        """Try on the first fold as many candidates as the budget allows, and return the budget."""
        try_candidate = self._open(folds[0], Trial(1, len(folds), 0, 0, len(self._candidates)))
        rows = self._count_rows(folds[0])
        for index in range(standard):
            self._runs[index] = [try_candidate(index, index + 1, self._limit)]
        budget = BUDGET * self._estimate_standard_work(rows, standard_folds)
        for index in range(standard, len(self._candidates)):
            limit = min((budget // 2 - self._spent) // rows, self._limit)
            if limit < self._runs[0][0].rounds:
                break
            self._runs[index] = [try_candidate(index, index + 1, limit)]
        return budget

    def _estimate_standard_work(self, fitted_rows: int, folds: int) -> int:
        """Return the work of a standard fit, from the first trials, which are those that it would run."""
        settings, all_rows = self._plan.settings, sum(self._trials.sketched.dataset.rows)
        grown = [min(runs[0].rounds, MAX_CHOSEN_ROUNDS) for runs in self._runs.values()]
        if settings.early_stopping_rounds:
            return all_rows * grown[0]
        if "max_iter" in self._plan.specified:
            return all_rows * settings.max_iter
        final = min(self._runs[0][0].best_round, MAX_CHOSEN_ROUNDS)
        return fitted_rows * (sum(grown) + (folds - 1) * grown[0]) + all_rows * final

    def _count_rows(self, fold: Fold | None) -> int:
        return sum(fold.fitted_rows if fold else self._trials.sketched.dataset.rows)

    def _open(self, fold: Fold | None, progress: Trial) -> Callable[[int, int, int], Run]:
        """Bin a fold, and return a function of a candidate's index, its place in the queue and its most rounds."""
        trials, plan = self._trials, self._plan
        plans = [vary_plan(plan, changes) for changes in self._candidates]
        rows = trials.split(fold) if fold else _copy(trials.sketched)
        binned = bin_dataset(rows, plans, trials.spill_folder, trials.backend, trials.collective)
        self._judges.append(judge := Judge(binned, plan, trials.backend, trials.collective))

        def report(position: int, done: int) -> None:
            trials.report(progress._replace(candidate=position, round=done))

        def try_candidate(index: int, position: int, limit: int) -> Run:
            changes, stride = self._candidates[index] | {"max_iter": limit}, 1
            if fold:
                changes["early_stopping_rounds"] = count_patience(plans[index])
                stride = min(max(int(_RATE_PER_STRIDE / plans[index].settings.step_size), 1), _MAX_STRIDE)
            run = judge.run(binned, changes, stride, partial(report, position))
            self._spent += self._count_rows(fold) * run.rounds
            return run

        return try_candidate

    def _count_rounds(self, index: int) -> int:
        """Return the rounds that a candidate needs on a fold. It is 0 if none improves on the initial model."""
        plan, runs = self._plan, self._runs[index]
        if plan.settings.early_stopping_rounds:
            return runs[0].best_round
        curves = [np.array(list(map(self._judges[0].to_loss, run.values))) for run in runs]
        curves = list(map(smooth, curves)) if plan.objective.task == "ranking" else curves
        curves = [_extend(curve, max(map(len, curves))) for curve in curves]
        may_add_nothing = plan.initial is not None and "max_iter" not in plan.specified
        outcome = find_best_round({}, curves, [judge.rows for judge in self._judges], may_add_nothing)
        return min(outcome.rounds * runs[0].stride, max(run.rounds for run in runs))

    def _measure(self, mix: Sequence[int]) -> float:
        """Return the held-out loss of a bag of these candidates, over all folds so far."""
        total = 0.0
        for fold, judge in enumerate(self._judges):
            total += judge.rows * judge.measure_mix([self._runs[index][fold] for index in mix])
        return total

    def _rank(self) -> list[int]:
        """Return the candidates that gain anything, with the best first."""
        return sorted(filter(self._count_rounds, self._runs), key=lambda index: self._measure([index]))

    def _pick(self) -> list[int]:
        """Return the members, each of which lowers the loss of those before it most. A candidate may be several."""
        ranked, measure = self._rank(), cache(self._measure)
        if not ranked:
            return []

        def extend(mix: list[int], choices: Callable[[list[int]], Iterator[int]], size: int) -> list[int]:
            while len(mix) < size:
                mix = [*mix, min(choices(mix), key=lambda index: measure(tuple(sorted([*mix, index]))))]
            return mix

        seeded = ranked[:_SEEDED]
        start = extend([], lambda mix: (index for index in seeded if index not in mix), len(seeded))
        mix = extend(start, lambda _: iter(ranked), MEMBERS)
        if measure(tuple(sorted(mix))) > measure((ranked[0],)):  # some of those are far worse than the best
            return extend([], lambda _: iter(ranked), MEMBERS)
        return mix


def _extend(losses: np.ndarray, length: int) -> np.ndarray:
    """Go on with a fold's losses at the pace at which they have risen since the best.

    If they stayed as they are, the one fold that overfits last would set the rounds.
    """
    best = int(losses.argmin())
    rise = (losses[-1] - losses[best]) / max(len(losses) - 1 - best, 1)
    return np.append(losses, losses[-1] + rise * np.arange(1, length - len(losses) + 1))


def _copy(sketched: SketchedDataset) -> SketchedDataset:
    """Return rows that can be binned while `sketched` keeps its own."""
    return replace(sketched, dataset=sketched.dataset.copy(), replayed=sketched.replayed.copy())
