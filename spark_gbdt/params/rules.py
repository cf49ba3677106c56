"""Checks the values that a user gave, and applies the rules between settings: implied defaults and conflicts."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from spark_gbdt.errors import SettingError
from spark_gbdt.params.aliases import parameter_hint
from spark_gbdt.params.lightgbm_zero import LIGHTGBM_ZERO, is_lost_on_lightgbm
from spark_gbdt.params.objectives import OBJECTIVES, objectives_with
from spark_gbdt.params.settings import Settings, specs
from spark_gbdt.utils.limits import MAX_OBLIVIOUS_DEPTH, MAX_OUTPUTS, check_limit

Spell = Callable[[str], str]  # turns a setting's snake_case name into the name that the user writes

# The settings that name features, and that a model must keep to.
CONSTRAINTS = ("monotone_constraints", "interaction_constraints", "bin_borders")

# For a (setting, value), the defaults that it changes.
_IMPLIED: dict[tuple[str, str], dict[str, Any]] = {
    ("grow_policy", "leafwise"): {"max_depth": 0, "max_leaves": 63},
    ("sampling_method", "mvs"): {"subsampling_rate": 0.8},
    ("sampling_method", "goss"): {"subsampling_rate": 0.3},
    ("boosting_type", "forest"): {"sampling_method": "poisson", "reg_lambda": 0.0, "colsample_by_node": None},
    ("exportable_to", "xgboost"): {"max_combinations": 0},
    ("exportable_to", "lightgbm"): {"max_combinations": 0},
}

# (setting, other setting, values): the first may be active only if the other has one of these values.
_ONLY_FOR: tuple[tuple[str, str, tuple[Any, ...]], ...] = (
    ("max_leaves", "grow_policy", ("leafwise",)),
    ("score_function", "grow_policy", ("oblivious",)),
    ("random_strength", "grow_policy", ("oblivious",)),
    ("goss_top_rate", "sampling_method", ("goss",)),
    ("bagging_temperature", "sampling_method", ("bayesian",)),
    ("refit_decay", "refit", (True,)),
    *((spec.setting, "objective", (name,)) for name, spec in OBJECTIVES.items() if spec.setting),
    ("truncation_level", "objective", ("auto", "lambdarank")),
    ("class_weights", "objective", objectives_with("task", "classification")),
    ("positive_label", "objective", ("auto", "logistic")),
    ("leaf_estimation_iterations", "objective", objectives_with("takes_newton_steps")),
    ("vector_leaves", "objective", objectives_with("takes_vector_leaves")),
)
# The settings that a random forest does not take, and why.
_NOT_IN_FORESTS = {
    "leaf_estimation_iterations": "a forest's leaves are plain means",
    "custom_objective": "a forest's leaves are plain means",
    "early_stopping_rounds": "more trees never make a forest worse",
}


def check_values(group: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Check the keywords that a user gave for `Settings` or `ClusterSettings`, and return the converted values."""
    known, given = specs(group), {}
    for name, value in values.items():
        if name not in known:
            raise SettingError(f"Unknown parameter {name!r}.{parameter_hint(name, known)}")
        if value is not None or name != "colsample_by_node":  # a forest's metadata has None for its default
            given[name] = known[name].checked(name, value)
    return given


def build_settings(values: Mapping[str, Any], spell: Spell = str) -> Settings:
    """Fill in the defaults around checked values, and raise SettingError for the first invalid combination."""
    settings = Settings(**implied_defaults(values) | dict(values))
    if settings.max_leaves == 1:
        raise SettingError(f"{spell('max_leaves')} must be at least 2, or 0 for no limit, but is 1.")
    levels, remedy = len(settings.quantile_probabilities), "Fit them in several models."
    check_limit(f"{spell('quantile_probabilities')} has {{}} levels", levels, MAX_OUTPUTS, remedy, SettingError)
    for one, other, reason in _conflicts(settings):
        named = (f"{spell(name)}={getattr(settings, name)!r}" for name in (one, other))
        raise SettingError(f"{' cannot go with '.join(named)}: {reason}.")
    return settings


def drop_conflicting(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given values, and those earlier ones that neither they nor their conflicts replace.

    For example, a given `grow_policy="oblivious"` replaces an earlier "leafwise", and so drops its `max_leaves`.
    """
    values = {**earlier, **given}
    while True:
        conflicts = _conflicts(Settings(**implied_defaults(values) | values))
        named = (name for *names, _ in conflicts for name in names)
        name = next((name for name in named if name in values and name not in (*given, *CONSTRAINTS)), None)
        if name is None:
            return values
        del values[name]


def chooses_rounds(given: Mapping[str, Any]) -> bool:
    """Tell whether a fit with these values chooses its own number of rounds.

    More trees never harm a forest, and no built-in metric is known to measure a custom objective's loss.
    """
    has_no_metric = given.get("custom_objective") and not given.get("early_stopping_rounds")
    return not ("max_iter" in given or given.get("refit") or given.get("boosting_type") == "forest" or has_no_metric)


def implied_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that the given settings imply for other settings."""
    chosen = [defaults for (name, value), defaults in _IMPLIED.items() if given.get(name) == value]
    return {name: value for defaults in chosen for name, value in defaults.items()}


def _conflicts(settings: Settings) -> Iterator[tuple[str, str, str]]:
    """Yield (setting, other setting, reason) for each conflict.

    A setting conflicts only if its value asks for something. Its neutral value, which is the one in its `Spec`, does
    not, even if the user gave it: a grid may set `maxLeaves=0` for every policy, and a model's metadata lists all.
    """
    neutral = Settings()

    def is_active(name: str) -> bool:
        return getattr(settings, name) not in (getattr(neutral, name), None)

    for name, other, needed in _ONLY_FOR:
        if is_active(name) and getattr(settings, other) not in needed:
            yield name, other, f"it is only for {', '.join(repr(value) for value in needed if value != 'auto')}"
    if is_active("leaf_estimation_iterations"):
        for name in filter(is_active, ("custom_objective", "vector_leaves")):
            yield "leaf_estimation_iterations", name, "that takes one Newton step"
    if settings.objective == "softmax" and any((settings.monotone_constraints or {}).values()):
        yield "monotone_constraints", "objective", "the classes' probabilities cannot all move one way"
    if settings.custom_objective and settings.objective in objectives_with("task", "ranking")[1:]:
        yield "custom_objective", "objective", "the function is not told the queries"
    if not settings.early_stopping_rounds:
        for name in filter(is_active, ("early_stopping_metric", "validation_tol")):
            yield name, "early_stopping_rounds", "it is only for early stopping"
    elif settings.refit:
        yield "early_stopping_rounds", "refit", "a refitted model keeps all its trees"
    if settings.quality == "best":
        if settings.boosting_type == "forest":
            yield "quality", "boosting_type", "a forest is a bag already"
        if settings.refit:
            yield "quality", "refit", "a refit grows no trees to choose among"
        if settings.custom_objective and not settings.early_stopping_rounds:
            yield "quality", "custom_objective", "only early stopping on validation rows can judge fits of that loss"
    may_combine = settings.max_combinations and settings.max_combination_size > 1
    if settings.exportable_to in ("xgboost", "lightgbm") and may_combine:
        yield "max_combinations", "exportable_to", "only 'onnx' can hold a combination"
    if settings.derive_features and settings.exportable_to in ("xgboost", "lightgbm"):
        yield "derive_features", "exportable_to", "only 'onnx' can compute a derived feature"
    if settings.derive_features and settings.custom_objective:
        yield "derive_features", "custom_objective", "no built-in metric is known to measure its loss"
    all_borders = (settings.bin_borders or {}).values()
    if settings.exportable_to == "lightgbm" and any(is_lost_on_lightgbm(np.array(cuts)).any() for cuts in all_borders):
        yield "bin_borders", "exportable_to", f"LightGBM reads every number within {LIGHTGBM_ZERO!s} of 0 as 0"
    if settings.grow_policy == "oblivious":
        if not 0 < settings.max_depth <= MAX_OBLIVIOUS_DEPTH:
            yield "max_depth", "grow_policy", f"an oblivious tree has from 1 to {MAX_OBLIVIOUS_DEPTH} levels"
        for name in filter(is_active, ("min_instances_per_node", "colsample_by_node")):
            yield name, "grow_policy", "an oblivious tree splits all nodes of a level alike"
    elif settings.boosting_type == "ordered":
        yield "boosting_type", "grow_policy", "ordered boosting grows 'oblivious' trees"
    if settings.sampling_method == "bayesian" and settings.subsampling_rate < 1:
        yield "subsampling_rate", "sampling_method", "Bayesian sampling weighs every row and drops none"
    if settings.sampling_method == "goss" and settings.goss_top_rate >= settings.subsampling_rate:
        yield "goss_top_rate", "subsampling_rate", "GOSS needs room for other rows besides the top ones"
    if settings.boosting_type == "forest":
        if is_active("step_size") and settings.step_size != 1:
            yield "step_size", "boosting_type", "a forest averages its trees"
        if settings.objective not in objectives_with("takes_forests"):
            yield "objective", "boosting_type", "a forest estimates means or shares"
        for name in filter(is_active, _NOT_IN_FORESTS):
            yield name, "boosting_type", _NOT_IN_FORESTS[name]
        samples_columns = any(map(is_active, ("colsample_by_tree", "colsample_by_level", "colsample_by_node")))
        samples_columns |= settings.colsample_by_node is None and settings.objective != "squared"
        if not (settings.samples_rows or samples_columns or settings.random_strength):
            yield "subsampling_rate", "boosting_type", "a forest's trees need different rows or features"
