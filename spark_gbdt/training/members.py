"""The members of a bag: their plans, the turns in which they grow, and their trees in the merged model.

The merged model's margin is the mean of the members' margins. Their number is a power of two, so that dividing the
leaves by it is exact, and a checkpoint gives each member back bit for bit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from spark_gbdt.backends.hashing import seed_of
from spark_gbdt.backends.records import FOLDS
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble, concatenate_trees
from spark_gbdt.ensemble.rewriting import keep_first_rounds
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.utils.arrays import flush_subnormals

# Each turn sets up its member's working memory anew, so a member has at most this many, of at least that many rounds.
_MAX_TURNS, _MIN_ROUNDS_PER_TURN = 16, 4
_MEMBERS = 6  # the id of the random number stream of the members' seeds
# The defaults of these settings depend on the weights and the labels, so a member has factors for them and not values.
FACTORS = {"reg_lambda_factor": "reg_lambda", "min_child_weight_factor": "min_child_weight"}
NO_SETTINGS = {*FACTORS, "set_splits"}  # the last tells whether a member takes the spare sets


def plan_members(plan: FitPlan) -> list[FitPlan]:
    """Return the plan of each member of the fit's bag, or none if it has no bag."""
    members = plan.choice.get("members", ()) if plan.choice else ()
    return [
        vary_plan(plan, {**member, "seed": seed_of(plan.settings.seed, _MEMBERS, number)})
        for number, member in enumerate(members)
    ]


def vary_plan(plan: FitPlan, changes: Mapping[str, Any]) -> FitPlan:
    """Return the plan of a single fit with these settings, and with the `NO_SETTINGS` among them applied."""
    values = {name: value for name, value in changes.items() if name not in NO_SETTINGS}
    penalty = plan.settings.reg_lambda * changes.get("reg_lambda_factor", 1)
    settings = replace(plan.settings, **values, reg_lambda=penalty)
    least = plan.objective.min_child_weight * changes.get("min_child_weight_factor", 1)
    objective = replace(plan.objective, min_child_weight=least)
    plan = replace(plan, settings=settings, objective=objective, rounds=settings.max_iter, choice=None)
    return replace(plan, takes_spare_sets=changes.get("set_splits", False))


def take_turns(members: Sequence[FitPlan]) -> np.ndarray:
    """Return the member that grows each round of the merged model.

    All members advance at the same pace, so the first rounds of the model are a bag of shorter fits.
    """
    rounds = np.array([member.rounds for member in members])
    turns = int(np.clip(rounds.min() // _MIN_ROUNDS_PER_TURN, 1, _MAX_TURNS))
    lengths = np.diff(np.arange(turns + 1)[:, None] * rounds // turns, axis=0)
    return np.repeat(np.tile(np.arange(len(members)), turns), lengths.ravel())


def estimate_waiting_bytes(rows: int, members: Sequence[FitPlan]) -> int:
    """Estimate the memory for the margins of all members, and for their sum and their mean if there are metrics."""
    copies = sum(1 + FOLDS * (member.settings.boosting_type == "ordered") for member in members)
    return 4 * rows * members[0].objective.outputs * (copies + 5 * bool(members[0].metrics)) if members else 0


def scale_leaves(forest: TreeEnsemble, factor: float) -> TreeEnsemble:
    """Return the trees with their values multiplied by a power of two."""
    return replace(forest, values=flush_subnormals(forest.values.astype(np.float64) * factor))


def split_checkpoint(initial: ModelContents, plan: FitPlan) -> list[ModelContents | None]:
    """Return the model that each member goes on from, or None for one that has no trees yet.

    Each has the rounds of the model that the user continues, and then its own from the checkpoint.
    """
    members, forest = plan_members(plan), initial.forest
    earlier = forest.rounds - plan.resumed
    owners = np.append(np.full(earlier, -1), take_turns(members)[: plan.resumed])
    own = [scale_leaves(_select_rounds(forest, owners == number), len(members)) for number in range(len(members))]
    forests = [concatenate_trees([forest.first(earlier), trees]) for trees in own]
    return [replace(initial, forest=trees) if trees.rounds else None for trees in forests]


def list_starts(initial: ModelContents | None, plan: FitPlan) -> list[ModelContents]:
    """Return the models whose margins the rows start with: the initial one, or each member's if a bag resumes."""
    if initial is None or not (plan.resumed and plan_members(plan)):
        return [initial] if initial else []
    return [model or keep_first_rounds(initial, 0) for model in split_checkpoint(initial, plan)]


def _select_rounds(forest: TreeEnsemble, is_kept: np.ndarray) -> TreeEnsemble:
    trees = np.repeat(is_kept, forest.trees_per_round)
    nodes = np.repeat(trees, forest.tree_sizes)
    return forest.select(trees, nodes, np.repeat(nodes, forest.category_counts))
