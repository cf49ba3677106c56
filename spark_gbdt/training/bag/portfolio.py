"""The candidates for a bag. They differ in their trees, their sampling and their penalties, and so in their errors."""

from dataclasses import replace

from spark_gbdt.dataset.load import Dataset
from spark_gbdt.training.members import FACTORS, NO_SETTINGS
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.search.candidates import (
    SHAPE,
    Changes,
    keep_unset,
    list_candidates,
    list_grow_policies,
    size_rate_and_depth,
)

# With `max_iter` set, the rate is raised until that many rounds' rates add up to the first, but not above the second.
_LEAST_TOTAL_RATE, _MAX_RAISED_RATE = 15.0, 0.3
_MAX_DEPTH = 10


def list_portfolio(plan: FitPlan, dataset: Dataset) -> tuple[list[Changes], int]:
    """Return the candidates, likeliest first, and how many of the first are those of a standard fit.

    All have one kind of leaves, since a model does, and either all sample rows or none does.
    """
    standard = list_candidates(replace(plan, initial=None), dataset)
    shared = {name: value for name, value in standard[0].items() if name in ("step_size", "vector_leaves")}
    if "step_size" in shared and "max_iter" in plan.specified:
        shared["step_size"] = max(shared["step_size"], min(_LEAST_TOTAL_RATE / plan.rounds, _MAX_RAISED_RATE))
    policies = list_grow_policies(plan, dataset)
    if not plan.specified & {*SHAPE, "max_leaves"}:
        policies.append("leafwise")
    has_spare_sets = any(column.has_spare_sets for column in dataset.categories.values())
    variants = _list_variants(size_rate_and_depth(plan, dataset)[1], has_spare_sets)
    others = [_keep_unset(variant, plan) for variant in variants if variant["grow_policy"] in policies]
    candidates: list[Changes] = []
    for candidate in standard + others:
        if candidate | shared not in candidates:
            candidates.append(candidate | shared)
    return candidates, 1 if plan.initial else len(standard)


def _list_variants(depth: int, has_spare_sets: bool) -> list[Changes]:
    """`depth` is that of a standard fit's depth-wise trees."""
    leaves = 3 << depth // 2
    oblivious: Changes = {"grow_policy": "oblivious", "sampling_method": "mvs", "random_strength": 1.0}
    oblivious |= {"subsampling_rate": 0.8, "colsample_by_level": 0.5}
    very_random = {"sampling_method": "uniform", "subsampling_rate": 0.6, "colsample_by_level": 0.25}

    def depthwise(levels: int, rows: float, features: float) -> Changes:
        shares = {"subsampling_rate": rows, "colsample_by_node": features}
        return {"grow_policy": "depthwise", "max_depth": min(levels, _MAX_DEPTH)} | shares

    def leafwise(most: int, rows: float, features: float) -> Changes:
        return depthwise(0, rows, features) | {"grow_policy": "leafwise", "max_leaves": most}

    by_rows = {"min_instances_per_node": 10, "min_child_weight_factor": 0.001}
    with_sets = [
        depthwise(depth, 0.8, 0.7) | {"set_splits": True, "min_child_weight_factor": 0.03},
        leafwise(leaves, 0.7, 0.5) | by_rows | {"set_splits": True, "reg_lambda_factor": 10.0},
    ]
    return [
        *with_sets * has_spare_sets,
        leafwise(4 * leaves, 0.8, 0.6) | by_rows,
        oblivious | very_random | {"random_strength": 2.0, "reg_lambda_factor": 10.0},
        depthwise(max(depth + 2, 8), 0.6, 0.25) | {"reg_lambda_factor": 10.0},
        leafwise(leaves, 0.7, 0.3) | {"reg_lambda_factor": 10.0},
        depthwise(max(depth - 1, 5), 0.8, 0.7) | {"reg_lambda_factor": 0.1, "min_child_weight_factor": 0.01},
        oblivious | {"max_depth": 8, "reg_lambda_factor": 5.0},
        depthwise(depth // 2, 0.7, 0.5),
        oblivious | {"max_depth": 4, "reg_lambda_factor": 3.0},
    ]


def _keep_unset(variant: Changes, plan: FitPlan) -> Changes:
    """Leave out the changes and the factors that concern what the user has set."""
    settings = keep_unset({name: value for name, value in variant.items() if name not in NO_SETTINGS}, plan)
    others = (name for name in variant if name in NO_SETTINGS and FACTORS.get(name) not in plan.specified)
    return settings | {name: variant[name] for name in others}
