"""Decides the settings that a fit uses, from what the user gave, the initial model and the data.

`resolve_params` is the one place that does so. It runs before any row is read, so that mistakes are reported at once,
and `plan_fit` runs it again when the labels are known. Both times it starts from the values that the user gave.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.features.roles import Roles
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.objectives.evaluation import metric_names
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.rules import Spell, build_settings, chooses_rounds
from spark_gbdt.params.settings import MAX_BAG_ROUNDS, MAX_CHOSEN_ROUNDS, Settings
from spark_gbdt.training.checkpoints.functions import describe_function
from spark_gbdt.training.inheritance import check_initial_model, inherit_encodings, inherit_params
from spark_gbdt.tree.constraints import Constraints


@dataclass(frozen=True)
class FitConfig:
    """The column roles and settings of one fit, as far as they are known."""

    roles: Roles
    settings: Settings
    given: Mapping[str, Any]  # the checked values that the user gave, by snake_case name
    specified: frozenset[str]  # the settings that are given or inherited. The others have their defaults
    spell: Spell  # gives a setting's name as the user writes it
    rounds: int  # that the fit runs unless it is stopped: `max_iter`, or for a refit the initial model's
    is_automatic: bool  # whether the fit chooses its rounds or a bag. `rounds` and `max_iter` are then the most


@dataclass(frozen=True)
class FitPlan:
    """All that is decided about a fit once its rows have been read. Its objective is never "auto"."""

    roles: Roles
    settings: Settings
    specified: frozenset[str]
    rounds: int
    objective: Objective
    constraints: Constraints
    metrics: list[str]
    initial: ModelContents | None  # the model to continue or to refit
    is_automatic: bool = False  # whether the rounds, and other settings that are not specified, are yet to be chosen
    choice: Mapping[str, Any] | None = None  # once they have been, the record of that for the model's metadata
    resumed: int = 0  # how many of the last rounds of `initial` came from a checkpoint of this fit
    takes_spare_sets: bool = False  # whether this member of a bag splits on those, in place of their statistics


def resolve_params(
    roles: Roles,
    given: Mapping[str, Any],
    initial: ModelContents | None = None,
    spell: Spell = str,
    dataset: Dataset | None = None,
) -> FitConfig:
    """Decide every setting that can be decided, or raise an error that names the contradiction.

    A value that the user gave comes first, then that of the initial model, then one that follows from the columns and
    the labels, and last the default. A given objective or loss parameter that is not the initial model's is an error.
    """
    values = inherit_params(given, initial, spell, dataset.schema if dataset else None)
    roles = _choose_objective(roles, values, dataset)
    is_best = values.get("quality") == "best"
    is_automatic = is_best or chooses_rounds(values)
    most_rounds = {"max_iter": MAX_BAG_ROUNDS if is_best else MAX_CHOSEN_ROUNDS} if is_automatic else {}
    settings = build_settings(most_rounds | values | {"objective": roles.objective}, spell)
    if is_automatic and initial is None and "derive_features" not in values and not settings.early_stopping_rounds:
        settings = replace(settings, derive_features=settings.exportable_to in (None, "onnx"))
    if settings.validation_fraction and (settings.early_stopping_rounds or not is_automatic):
        raise SettingError(
            f"{spell('validation_fraction')} holds out rows to choose the rounds, which this fit does not do. "
            f"It cannot go with {spell('max_iter')}, {spell('early_stopping_rounds')}, a custom objective, a forest or "
            "a refit."
        )
    if initial is not None:
        check_initial_model(initial, roles, settings, spell)
        roles = inherit_encodings(roles, initial, dataset.schema) if dataset else roles
    elif settings.refit:
        raise SettingError(f"refit needs the model whose leaves it fits, in {spell('initial_model')}.")
    if settings.early_stopping_rounds and roles.validation is None:
        raise SettingError(f"{spell('early_stopping_rounds')} needs validation rows, but no column marks any.")
    if settings.refit and settings.checkpoint_dir:
        raise SettingError(f"{spell('checkpoint_dir')} cannot go with refit, which grows no trees to store.")
    if settings.checkpoint_dir:
        describe_function([settings.custom_objective, settings.custom_metric])
    if settings.boosting_type == "forest" and roles.offset is not None:
        raise SettingError("A forest estimates plain means, and takes no offset.")
    if settings.objective != "auto":
        metric_names(Objective.of(settings, 1, 1), settings, False, roles.query is not None)
    rounds = initial.forest.rounds if initial and settings.refit else settings.max_iter
    return FitConfig(roles, settings, given, frozenset(values), spell, rounds, is_automatic)


def plan_fit(config: FitConfig, initial: ModelContents | None, dataset: Dataset) -> FitPlan:
    """Resolve the settings against the rows, and derive the objective, the constraints and the metrics."""
    config = resolve_params(config.roles, config.given, initial, config.spell, dataset)
    roles, settings = config.roles, config.settings
    objective = Objective.of(settings, len(dataset.classes or ()), dataset.label_count)
    metrics = metric_names(objective, settings, roles.validation is not None, roles.query is not None)
    if initial is not None and objective.outputs != (outputs := len(initial.forest.base_margins)):
        raise DataError(
            f"Label column {roles.label!r} holds {dataset.label_count} value(s) in a row, but the model has {outputs}."
        )
    constraints = Constraints(dataset, settings)
    if initial is not None and settings.refit and not settings.only_evaluates:
        constraints.check_refit(initial)
    specified, rounds = config.specified, config.rounds
    return FitPlan(roles, settings, specified, rounds, objective, constraints, metrics, initial, config.is_automatic)


def scale_defaults(plan: FitPlan, factor: float) -> FitPlan:
    """Multiply the default L2 penalty and minimum child weight by a factor of the Hessians. Set values stay.

    The factors are the rows' typical weight, and the unit of tiny labels, whose Hessians the defaults would swamp.
    """
    settings, objective = plan.settings, plan.objective
    if "reg_lambda" not in plan.specified:
        settings = replace(settings, reg_lambda=settings.reg_lambda * factor)
    if settings.min_child_weight is None:
        objective = replace(objective, min_child_weight=objective.min_child_weight * factor)
    return replace(plan, settings=settings, objective=objective)


def _choose_objective(roles: Roles, values: Mapping[str, Any], dataset: Dataset | None) -> Roles:
    """Return the roles with the task and the objective, as far as the settings, the columns and the labels show."""
    name = values.get("objective", "auto")
    if name == "auto" and roles.query is not None and roles.task in (None, "ranking"):
        name = "lambdarank"
    if name == "auto" and roles.task == "regression":
        name = "squared"
    if name == "auto" and dataset is not None:
        classes, has_many_labels = dataset.classes, dataset.label_count > 1
        name = "squared" if classes is None else "logistic" if len(classes) == 2 or has_many_labels else "softmax"
    if name == "auto":
        classifies = values.get("class_weights") is not None or values.get("positive_label") is not None
        classifies |= roles.has_categorical_label and not values.get("custom_objective")
        return replace(roles, task="classification") if classifies else roles
    task = OBJECTIVES[name].task
    if roles.task not in (None, task):
        raise SettingError(f"Objective {name!r} is for {task}, not for {roles.task}.")
    if task == "ranking" and roles.query is None:
        raise SettingError(f"Objective {name!r} needs a query column.")
    if dataset is not None:
        _check_labels(name, roles, dataset)
    return replace(roles, task=task, objective=name)


def _check_labels(name: str, roles: Roles, dataset: Dataset) -> None:
    """Raise unless the objective suits the number of labels and of classes."""
    classes, labels = dataset.classes, dataset.label_count
    if labels > 1 and OBJECTIVES[name].output_per != "labels":
        raise DataError(f"Objective {name!r} takes one label for each row, but {roles.label!r} holds {labels}.")
    if name == "logistic" and labels == 1 and classes is not None and len(classes) > 2:
        raise DataError(
            f"Objective 'logistic' takes two classes, but label column {roles.label!r} has {len(classes)}, "
            f"up to {classes[-1]!r}. Use objective 'softmax'."
        )
    if name == "softmax" and roles.offset is not None:
        raise SettingError("Objective 'softmax' takes no offset: one that is added to every class changes nothing.")
