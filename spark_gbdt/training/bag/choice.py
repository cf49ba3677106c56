"""Settles the members of a bag, with their rounds and rates, and records them for the model and its checkpoints."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from spark_gbdt.params.settings import Settings
from spark_gbdt.training.bag.portfolio import list_portfolio
from spark_gbdt.training.bag.search import BagSearch, Findings
from spark_gbdt.training.holdout import Fold
from spark_gbdt.training.members import NO_SETTINGS, vary_plan
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.candidates import Changes, apply_changes
from spark_gbdt.training.search.choice import choose_settings, has_wild_labels, limit_for_copies, record_choice
from spark_gbdt.training.search.trials import Trials, name_loss

_MAX_TRIAL_ROUNDS = 2000
_MAX_FOLDS, _MORE_HELD_OUT = 5, 16  # a choice among many mixes wants this many times a standard fit's held-out rows
_MAX_STRETCH = (
    2  # if there is room, a member takes this many times its rounds at a lower rate, which generalises better
)


def choose_bag(plan: FitPlan, trials: Trials) -> FitPlan:
    """Return the plan of the final fit, whose `choice` lists the members and says how they were found."""
    settings, sketched = plan.settings, trials.sketched
    candidates, standard = list_portfolio(plan, sketched.dataset)
    limit = min(plan.rounds, _MAX_TRIAL_ROUNDS)
    if settings.early_stopping_rounds:
        judged = _judge_by(plan, candidates[0], settings.early_stopping_metric or plan.metrics[0])
        findings = BagSearch(judged, candidates, trials, limit).run([None], 1, 1)
        return _record(plan, findings, sum(sketched.dataset.rows), 1.0, "validation rows")
    assert sketched.holdout is not None
    folds = sketched.holdout.make_folds(settings.validation_fraction, _MORE_HELD_OUT, _MAX_FOLDS)
    if not folds or (plan.initial is None and has_wild_labels(plan, trials)):
        return choose_settings(plan, trials)  # a single fit without trials, which says why
    facts = {}
    if sketched.holdout.leaks:  # the trials would pick the candidates that learn rows by heart
        candidates, facts["limit_for_copies"] = limit_for_copies(plan, candidates, sketched.holdout)
        limit, standard = min(limit, facts["limit_for_copies"]), 1
    search = BagSearch(_judge_by(plan, candidates[0], name_loss(plan.objective)), candidates, trials, limit)
    findings = search.run(folds, standard, len(sketched.holdout.make_folds(settings.validation_fraction)))
    folds, rows = folds[: findings.folds], sum(sketched.dataset.rows)
    facts |= {"folds": len(folds), "held_out_rows": sum(fold.held_out_rows for fold in folds)}
    growth = 1.0 if sketched.holdout.leaks else _find_growth(rows, folds)
    return _record(plan, findings, rows, growth, "latest rows" if folds[0].is_by_time else "random rows", **facts)


def _judge_by(plan: FitPlan, candidate: Changes, metric: str) -> FitPlan:
    """Return the plan with this one metric, and with the kind of leaves that all candidates share."""
    plan = apply_changes(plan, {name: value for name, value in candidate.items() if name == "vector_leaves"})
    function = plan.settings.custom_metric if metric == "custom" else None
    return replace(plan, settings=replace(plan.settings, custom_metric=function), metrics=[metric])


def _find_growth(rows: int, folds: Sequence[Fold]) -> float:
    """Return how many times a fold's rounds all rows bear before they are overfitted."""
    return math.sqrt(rows * len(folds) / sum(sum(fold.fitted_rows) for fold in folds))


def _record(plan: FitPlan, findings: Findings, rows: int, growth: float, basis: str, **facts: int) -> FitPlan:
    """Return the plan with the members. Its own settings, which a later fit inherits, are the first member's."""
    if not findings.picks:
        return record_choice(plan, {"max_iter": 0}, basis, **facts)
    is_exact = "max_iter" in plan.specified and not plan.settings.early_stopping_rounds
    room = plan.rounds if is_exact else min(plan.rounds, (findings.budget - findings.spent) // rows)
    picks = [(changes, round(rounds * growth)) for changes, rounds in findings.picks]
    if all(pick == picks[0] for pick in picks) and not _is_random(vary_plan(plan, picks[0][0]).settings):
        picks = picks[:1]
    members = _allot(picks, room, is_exact)
    # Each member names every setting that any of them changes, so that none takes over the first one's.
    names = sorted({name for member in members for name in member if name not in NO_SETTINGS})
    members = [{name: getattr(plan.settings, name) for name in names} | member for member in members]
    total = sum(member["max_iter"] for member in members)
    leading = {name: members[0][name] for name in names} | {"max_iter": total}
    work: dict[str, Any] = {"work": findings.spent + total * rows, "budget": findings.budget}
    return record_choice(plan, leading, basis, **facts, candidates=findings.tried, **work, members=members)


def _is_random(settings: Settings) -> bool:
    """Tell whether another seed gives other trees."""
    shares = settings.colsample_by_tree, settings.colsample_by_level, settings.colsample_by_node
    return settings.randomizes_rows or settings.vector_leaves or settings.random_strength > 0 or shares != (1, 1, 1)


def _allot(picks: list[tuple[Changes, int]], room: int, is_exact: bool) -> list[Changes]:
    """Share at most, or exactly, `room` rounds among the picks. The bag is halved until each gets what it needs.

    A member that gets more has a lower rate, unless the user has set that.
    """
    while len(picks) > 1 and sum(rounds for _, rounds in picks) > room:
        picks = picks[: len(picks) // 2]
    needed = sum(rounds for _, rounds in picks)
    total = room if is_exact else min(room, needed * (_MAX_STRETCH if "step_size" in picks[0][0] else 1))
    ends = [end * total // needed for end in accumulate((rounds for _, rounds in picks), initial=0)]
    members = []
    for (changes, rounds), (first, end) in zip(picks, pairwise(ends), strict=True):
        member = changes | {"max_iter": end - first}
        if "step_size" in changes:
            member["step_size"] = float(f"{changes['step_size'] * min(rounds / (end - first), 1):.3g}")
        members.append(member)
    return members
