"""Decides what a fit takes over from the model that it continues or refits, and refuses what contradicts that model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from spark_gbdt.convert.refusals import check_exportable
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import SettingError
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.rules import CONSTRAINTS, Spell, check_values, drop_conflicting, implied_defaults
from spark_gbdt.params.settings import Settings, checked_encodings, specs

# These say how long one fit runs and what it measures, or are known from the model's trees and classes.
_NOT_INHERITED = {
    *("max_iter", "validation_fraction", "refit", "refit_decay", "positive_label", "custom_objective"),
    *("derive_features", "quality"),
    *("metrics", "custom_metric", "early_stopping_rounds", "early_stopping_metric", "validation_tol"),
}


def inherit_params(
    given: Mapping[str, Any], initial: ModelContents | None, spell: Spell = str, schema: FeatureSchema | None = None
) -> dict[str, Any]:
    """Return the given values, with the initial model's settings wherever they say nothing else.

    With the `schema` of the new rows, inherited constraints get the names that their features have there.
    """
    given = {name: value for name, value in given.items() if value is not None}
    if initial is None:
        return given
    given |= _read_fixed_settings(initial, given, spell)
    earlier = _read_changed_settings(initial)
    if Settings(**given).only_evaluates:
        earlier.pop("class_weights", None)
    if given.get("refit") and (members := _count_members(initial)) > 1:  # each tree has that share of its rate
        earlier["step_size"] = earlier.get("step_size", Settings().step_size) / members
    if schema is not None:
        earlier |= {name: _rename(earlier[name], initial.schema, schema) for name in CONSTRAINTS if name in earlier}
    return drop_conflicting(earlier, given)


def _count_members(initial: ModelContents) -> int:
    """Return the number of fits in the bag that the model's last fit has merged, or 1."""
    chosen = initial.metadata.get("chosen")
    members = chosen.get("members") if isinstance(chosen, dict) else None
    return len(members) if isinstance(members, list) else 1


def read_encodings(initial: ModelContents) -> dict[int, str]:
    """Return the encodings that the model's last fit chose for particular features, by feature number."""
    stored = checked_encodings("The initial model's column_encodings", initial.metadata.get("column_encodings", {}))
    return initial.schema.by_feature(stored, "The initial model's categorical column")


def inherit_encodings(roles: Roles, initial: ModelContents, schema: FeatureSchema) -> Roles:
    """Return the roles with the initial model's encodings too, under the names that their features have in `schema`."""
    encodings = read_encodings(initial) | schema.by_feature(roles.encodings, "Categorical column")
    return replace(roles, encodings={schema.feature_names[feature]: name for feature, name in encodings.items()})


def _read_fixed_settings(initial: ModelContents, given: Mapping[str, Any], spell: Spell) -> dict[str, Any]:
    """Return the settings that the model's trees determine, and raise if a given value contradicts one."""
    spec, has_vector_leaves = OBJECTIVES[initial.objective], initial.forest.values.shape[1] > 1
    fixed: dict[str, Any] = {"objective": spec.name, "vector_leaves": has_vector_leaves}
    if given.get("objective", "auto") not in ("auto", spec.name):
        raise SettingError(f"The objective is {given['objective']!r}, but the initial model's is {spec.name!r}.")
    if given.get("vector_leaves") and initial.forest.trees_per_round > 1:
        raise SettingError("Vector leaves are asked for, but the initial model has one tree for each output.")
    if spec.setting is not None:
        value = fixed[spec.setting] = list(initial.parameters) if spec.output_per == "levels" else initial.parameters[0]
        if given.get(spec.setting, value) != value:
            raise SettingError(f"{spell(spec.setting)} is {given[spec.setting]}, but the initial model has {value}.")
    function = get_stored_settings(initial).get("custom_objective")
    if function and not (given.keys() & {"custom_objective", "objective"} or Settings(**given).only_evaluates):
        raise SettingError(
            f"The initial model was trained with the function {function!r}, which a model cannot store. Pass it as "
            f"{spell('custom_objective')} again, or set objective={spec.name!r} to go on with that loss."
        )
    if initial.is_average and "boosting_type" not in given:
        fixed["boosting_type"] = "forest"
    return fixed


def get_stored_settings(initial: ModelContents) -> dict[str, Any]:
    """Return the settings of the model's last fit. A checkpoint of format version 1 has none."""
    stored = initial.metadata.get("settings")
    return stored if isinstance(stored, dict) else {}


def _read_changed_settings(initial: ModelContents) -> dict[str, Any]:
    """Return the inheritable settings in which the model's last fit differed from the defaults that it had.

    The others are left to follow the new fit's settings and weights, as defaults do.
    """
    known = {name: spec for name, spec in specs(Settings).items() if spec.affects_model and name not in _NOT_INHERITED}
    try:
        stored = check_values(
            Settings, {name: value for name, value in get_stored_settings(initial).items() if name in known}
        )
    except SettingError as error:
        raise SettingError(f"The initial model's metadata is invalid: {error}") from None
    defaults = {name: spec.default for name, spec in known.items()} | implied_defaults(stored)
    if defaults["reg_lambda"]:
        defaults["reg_lambda"] = initial.metadata.get("typical_weight", defaults["reg_lambda"])
    return {name: value for name, value in stored.items() if value not in (defaults[name], None)}


def _rename(constraint: Any, old: FeatureSchema, new: FeatureSchema) -> Any:
    """Rewrite a mapping by feature name, or lists of names, from the model's names to those of the new rows."""
    if old.columns == new.columns:
        return constraint
    if isinstance(constraint, dict):
        by_feature = old.by_feature(constraint, "The initial model's constrained column")
        return {new.feature_names[feature]: value for feature, value in by_feature.items()}
    return [list(_rename(dict.fromkeys(group), old, new)) for group in constraint]


def check_initial_model(initial: ModelContents, roles: Roles, settings: Settings, spell: Spell) -> None:
    """Raise SettingError if this fit cannot start from the model."""
    if (roles.offset is None) != (initial.offset is None):
        had = "without an offset" if initial.offset is None else f"with the offset {initial.offset!r}"
        raise SettingError(f"The initial model was trained {had}, and this fit must be too.")
    if not settings.refit and (initial.is_average or settings.boosting_type == "forest"):
        raise SettingError("A forest averages a fixed number of trees, so it cannot be continued or continue a model.")
    if initial.is_average != (settings.boosting_type == "forest"):
        raise SettingError("The boosting type must be 'forest' if the initial model is a forest, and only then.")
    check_exportable(initial, settings.exportable_to, "The initial model")
    hashed = [feature for feature, table in initial.schema.categories.items() if table.hashed]
    if settings.exportable_to is not None and hashed:
        raise SettingError(
            f"The initial model keeps rare values of {initial.schema.feature_names[hashed[0]]!r} as hashes, which no "
            f"export can hold. Fit it with {spell('exportable_to')} too, or leave that unset and pass rows to `export`."
        )
