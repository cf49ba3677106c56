"""Settles an automatic fit's settings, by trials or otherwise, and records them for the model and its checkpoints."""

from collections import Counter
from dataclasses import replace
from typing import Any

from spark_gbdt.binning.binner import make_unbinned_block
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.objectives.base_score import BaseScoreFitter
from spark_gbdt.objectives.sums import Sums
from spark_gbdt.params.settings import MAX_CHOSEN_ROUNDS, Settings
from spark_gbdt.training.holdout import Holdout
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.candidates import CHOOSABLE, Changes, apply_changes, keep_unset, list_candidates
from spark_gbdt.training.search.trials import Trials

_SHORT_FIT = 5  # a fit that needs at most one in this many of the rounds that it may have can afford twice as many
_SAFE_OBLIVIOUS_ROUNDS = 200  # these overfit less than a fit with the fixed defaults does


def choose_settings(plan: FitPlan, trials: Trials) -> FitPlan:
    """Return the plan of the final fit, whose `choice` says what was chosen and how."""
    sketched = trials.sketched
    candidates = list_candidates(plan, sketched.dataset)
    if plan.settings.early_stopping_rounds:
        return record_choice(plan, candidates[0] | {"max_iter": MAX_CHOSEN_ROUNDS}, "validation rows")
    assert sketched.holdout is not None
    folds = sketched.holdout.make_folds(plan.settings.validation_fraction)
    if not folds:  # nothing can then show that more rounds would improve an initial model
        return record_choice(
            plan, keep_unset({"max_iter": 0 if plan.initial else Settings().max_iter}, plan), "nothing"
        )
    if plan.initial is None and has_wild_labels(plan, trials):
        return record_choice(plan, keep_unset({"max_iter": Settings().max_iter}, plan), "wild labels")
    facts = {"folds": len(folds), "held_out_rows": sum(fold.held_out_rows for fold in folds)}
    if sketched.holdout.leaks:  # the trials then reward a model for learning rows by heart
        candidates, limit = limit_for_copies(plan, candidates, sketched.holdout)
        plan, facts["limit_for_copies"] = replace(plan, rounds=limit), limit
    outcome = trials.run(plan, candidates, folds)
    basis = "latest rows" if folds[0].is_by_time else "random rows"
    changes = outcome.changes | {"max_iter": outcome.rounds}
    if "step_size" in changes and outcome.rounds <= plan.rounds // _SHORT_FIT:
        # Smaller steps generalise a little better.
        changes |= {"step_size": changes["step_size"] / 2, "max_iter": 2 * outcome.rounds}
    return record_choice(plan, changes, basis, **facts)


def limit_for_copies(plan: FitPlan, candidates: list[Changes], holdout: Holdout) -> tuple[list[Changes], int]:
    """Return the one candidate, and the most rounds, that are safe if held-out rows cannot show overfitting."""
    is_oblivious = apply_changes(plan, candidates[0]).settings.grow_policy == "oblivious"
    # Hidden groups may recur, as towns do, and so few oblivious trees would learn less of them than plain ones.
    is_safe = is_oblivious and not holdout.has_hidden_groups
    return (candidates[:1], _SAFE_OBLIVIOUS_ROUNDS) if is_safe else ([{}], Settings().max_iter)


def resume_choice(plan: FitPlan, checkpoint: ModelContents) -> FitPlan:
    """Return the plan with the settings that the fit had chosen before it stored this checkpoint."""
    choice, settings = checkpoint.metadata["chosen"], checkpoint.metadata["settings"]
    return replace(apply_changes(plan, {name: settings[name] for name in choice["settings"]}), choice=choice)


def hide_unchosen(plan: FitPlan) -> Settings:
    """Return the settings with None for those that are yet to be chosen, which tells them from any that is set."""
    unset: dict[str, Any] = dict.fromkeys(name for name in CHOOSABLE if name not in plan.specified)
    return replace(plan.settings, **unset) if plan.is_automatic else plan.settings


def describe_choice(contents: ModelContents) -> str | None:
    """Say in words which settings the model's fit has chosen, or return None if it has chosen none."""
    if "chosen" not in contents.metadata:
        return None
    choice, settings = contents.metadata["chosen"], contents.metadata["settings"]
    trees = f"{settings['grow_policy']} trees at a learning rate of {settings['step_size']:g}"
    if members := choice.get("members"):
        kinds = Counter(member.get("grow_policy", settings["grow_policy"]) for member in members)
        listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
        trees = f"a bag of {len(members)} fit(s) ({listed}) out of {choice['candidates']} candidate(s)"
    if choice["by"] == "validation rows":
        return f"{trees}, until early stopping"
    rounds = f"{settings['max_iter']:,} round(s) of {trees}"
    if choice["by"] == "nothing":
        return f"{rounds}, without trials, since no rows could be held out"
    if choice["by"] == "wild labels":
        return (
            f"{rounds}, without trials, since a few labels are very far from the rest. Consider the objective 'huber'"
        )
    which = "the latest" if choice["by"] == "latest rows" else f"{choice['folds']} fold(s) with"
    limit = choice.get("limit_for_copies")
    caveat = f", up to {limit} rounds since some rows may be near copies of others" if limit else ""
    return f"{rounds}, by trials on {which} {choice['held_out_rows']:,} held-out rows{caveat}"


def has_wild_labels(plan: FitPlan, trials: Trials) -> bool:
    """Tell whether a few labels would decide a trial's squared loss, which would stop it before it learns the others.

    The candidates' sampling would also spread those labels over many leaves, where plain trees isolate them.
    """
    if plan.objective.name != "squared":
        return False
    dataset, backend = trials.sketched.dataset, trials.backend
    blocks = [make_unbinned_block(batch, backend) for batch in dataset.training]
    has_offsets = dataset.empty_batch.offsets is not None
    labels = BaseScoreFitter(blocks, sum(dataset.rows), has_offsets, Sums(backend, trials.collective))
    return any(map(labels.has_wild_labels, range(plan.objective.outputs)))


def record_choice(plan: FitPlan, changes: Changes, basis: str, **facts: Any) -> FitPlan:
    """Return the plan with these settings, and with the record of the rows and facts by which they were chosen."""
    if plan.settings.derive_features and "derive_features" not in plan.specified:
        changes = changes | {"derive_features": True}
    return replace(apply_changes(plan, changes), choice={"settings": sorted(changes), "by": basis, **facts})
