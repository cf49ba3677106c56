"""The settings that a fit tries, as changes to those that the user has left at their defaults."""

import math
from dataclasses import replace
from typing import Any

from spark_gbdt.dataset.categories import MAX_FOR_SETS
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.params.rules import drop_conflicting
from spark_gbdt.training.resolve import FitPlan

Changes = dict[str, Any]

_OBLIVIOUS = {"grow_policy": "oblivious", "random_strength": 1.0, "colsample_by_level": 0.5, "sampling_method": "mvs"}
_DEPTHWISE = {"colsample_by_node": 0.5, "sampling_method": "mvs"}
_SAMPLED_SHARE = 0.8
# By the fewest training rows to which they apply: the learning rate, and the depth of depth-wise trees.
_BY_SIZE = {0: (0.06, 4), 12_000: (0.1, 6), 100_000: (0.1, 8), 500_000: (0.2, 8)}
_MAX_RATE = 0.4
_MANY_CLASSES = 8
_MANY_ROWS = 100_000  # from here, depth-wise trees are likelier to win than oblivious ones
# A user who sets one of these has a kind of tree in mind, and one who sets a part of a sampling has chosen it whole.
SHAPE = {
    "grow_policy",
    "max_depth",
    "min_instances_per_node",
    "min_child_weight",
    "min_info_gain",
    "colsample_by_node",
}
_SAMPLINGS = (
    {"sampling_method", "subsampling_rate"},
    {"colsample_by_tree", "colsample_by_level", "colsample_by_node"},
)
CHOOSABLE = {"max_iter", "step_size", "vector_leaves", *_OBLIVIOUS, *_DEPTHWISE}.union(SHAPE, *_SAMPLINGS)


def list_candidates(plan: FitPlan, dataset: Dataset) -> list[Changes]:
    """Return the candidates for these rows, with the likeliest first. A continued fit keeps its model's settings."""
    if plan.initial is not None:
        return [{}]
    rate, depth = size_rate_and_depth(plan, dataset)
    shared = {"subsampling_rate": _SAMPLED_SHARE, "step_size": rate} | _choose_leaves(plan)
    kinds = {"oblivious": _OBLIVIOUS, "depthwise": _DEPTHWISE | {"max_depth": depth}, "leafwise": _DEPTHWISE}
    return [keep_unset(shared | kinds[policy], plan) for policy in list_grow_policies(plan, dataset)]


def size_rate_and_depth(plan: FitPlan, dataset: Dataset) -> tuple[float, int]:
    """Return the learning rate, and the depth of depth-wise trees, that suit these rows."""
    rate, depth = _BY_SIZE[max(rows for rows in _BY_SIZE if rows <= sum(dataset.rows))]
    if plan.objective.name == "softmax" and _choose_leaves(plan).get("vector_leaves", plan.settings.vector_leaves):
        # One tree then has the work of a tree for each class.
        classes = plan.objective.outputs
        rate, depth = min(round(rate * math.sqrt(classes / 2), 2), _MAX_RATE), depth + 2 * (classes >= _MANY_CLASSES)
    return rate, depth


def list_grow_policies(plan: FitPlan, dataset: Dataset) -> list[str]:
    """Return the kinds of trees to try, with the likeliest first."""
    if plan.settings.grow_policy != "depthwise":
        return [plan.settings.grow_policy]
    if plan.specified & SHAPE or dataset.is_sparse:  # an oblivious tree reads few of many sparse features
        return ["depthwise"]
    is_large = sum(dataset.rows) >= _MANY_ROWS or _has_large_sets(dataset)
    return ["depthwise", "oblivious"] if is_large else ["oblivious", "depthwise"]


def _choose_leaves(plan: FitPlan) -> Changes:
    return keep_unset({"vector_leaves": True}, plan) if plan.objective.name == "softmax" else {}


def apply_changes(plan: FitPlan, changes: Changes) -> FitPlan:
    """Return the plan with these settings, which is then no longer automatic."""
    settings = replace(plan.settings, **changes)
    objective = replace(plan.objective, leaf_width=plan.objective.outputs if settings.vector_leaves else 1)
    return replace(plan, settings=settings, objective=objective, rounds=settings.max_iter, is_automatic=False)


def _has_large_sets(dataset: Dataset) -> bool:
    """Tell whether trees split on sets of many values, which an oblivious tree ranks only at its root."""
    sets = (column for column in dataset.categories.values() if column.encoding == "sets")
    return any(len(column.table) > MAX_FOR_SETS for column in sets)


def keep_unset(changes: Changes, plan: FitPlan) -> Changes:
    """Leave out the changes that would replace, reinterpret or conflict with what the user has set."""
    fixed = plan.specified.union({"objective"}, *(names for names in _SAMPLINGS if names & plan.specified))
    merged = drop_conflicting(changes, {name: getattr(plan.settings, name) for name in fixed})
    return {name: value for name, value in merged.items() if name not in fixed}
