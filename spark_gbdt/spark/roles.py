"""Resolves a stage's column Params against a DataFrame: which columns are features, label, weight and so on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pyspark.sql import types

from spark_gbdt.ensemble.slot_matching import assemble_columns
from spark_gbdt.errors import SettingError
from spark_gbdt.features.name_matching import match_names
from spark_gbdt.features.roles import Roles, slot_name
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.slot_order import SlotOrders
from spark_gbdt.features.values.columns import has_slots
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.params.objectives import Task
from spark_gbdt.params.settings import camel_case
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.spark.schema import ml_metadata
from spark_gbdt.spark.schema.columns import VECTOR_TYPES, Columns, arrow_type
from spark_gbdt.spark.schema.ml_metadata import declared_features
from spark_gbdt.spark.schema.timestamps import list_instants, list_reclocked

NUMBERED_CLASSES = "spark_gbdt.numbered_classes"  # a key that the command puts in the metadata of a label column

_NUMBER, _TIMES = (types.NumericType,), (types.DateType, types.TimestampType, types.TimestampNTZType)
_SCORE = (*_NUMBER, types.BooleanType)
_SCORE_OR_TEXT, _NUMBER_OR_TEXT = (*_SCORE, types.StringType), (*_NUMBER, types.StringType)  # workers parse the text
_SEVERAL = (types.ArrayType, *VECTOR_TYPES)
# By task: the label's allowed types, and their description in an error.
_LABELS: dict[Task, tuple[tuple[type, ...], str]] = {
    "classification": ((*_SCORE_OR_TEXT, *_SEVERAL), "a number, string or boolean, or an array of 0 and 1"),
    "regression": ((*_SCORE_OR_TEXT, *_SEVERAL), "a number, or an array or Vector of numbers"),
    "ranking": (_SCORE_OR_TEXT, "a number"),
}
# By role: its Param, its allowed types, and their description in an error.
_OTHERS: dict[str, tuple[str, tuple[type, ...], str]] = {
    "weight": ("weightCol", _NUMBER_OR_TEXT, "a number"),
    "offset": ("offsetCol", _NUMBER_OR_TEXT, "a number"),
    "query": ("queryCol", (*_NUMBER_OR_TEXT, types.DateType), "an integer, string or date"),
    "group": ("groupCol", (*_NUMBER_OR_TEXT, types.DateType), "an integer, string or date"),
    "time": ("timeCol", (*_NUMBER_OR_TEXT, *_TIMES), "a number, date or timestamp"),
    "validation": ("validationIndicatorCol", _SCORE_OR_TEXT, "a boolean"),
}


def role_field(
    stage: BoostingParams, columns: Columns, role: str, default: str | None = None
) -> types.StructField | None:
    """Return the type-checked column for a role such as "weight", or None if no Param or default names one."""
    param, allowed_types, description = _OTHERS[role]
    name = stage._optional(param) or default
    return columns.find_typed(name, param, allowed_types, description) if name else None


@dataclass(frozen=True)
class FeatureFields:
    """A stage's feature columns. If there is a model, they are in its order, and so are the slots in their metadata."""

    param: str  # the Param that lists them
    fields: list[types.StructField]
    slot_orders: SlotOrders
    model: Booster | None  # in the form that takes these columns


def find_features(stage: BoostingParams, columns: Columns, model: Booster | None) -> FeatureFields:
    """Return the stage's feature columns, matched with those of the model by name where both have names."""
    param, names = _list_feature_columns(stage, columns, model)
    fields = columns.features(names, param)
    if model is None:
        return FeatureFields(param, fields, {}, None)
    contents = contents_of(model)
    known = contents.schema.columns
    if len(fields) == 1 and has_slots(arrow_type(fields[0])) and all(column.slots is None for column in known):
        model = Booster(assemble_columns(contents, fields[0].name))
    if len(fields) != len(model.input_columns):
        raise SettingError(f"{param} names {len(fields)} column(s), but the model needs {len(model.input_columns)}.")
    fields = [fields[source] for source in match_names(model.input_columns, [field.name for field in fields], param)]
    return FeatureFields(param, *ml_metadata.match_slots(contents_of(model), fields), model)


def _list_feature_columns(stage: BoostingParams, columns: Columns, model: Booster | None) -> tuple[str, list[str]]:
    """Return the Param that lists the feature columns, and their names.

    If neither Param is set, a model takes its own columns if the data has them, and otherwise the column `features`.
    """
    if model is None or stage.isSet("inputCols") or stage.isSet("featuresCol"):
        return stage._feature_columns()
    names, default = model.input_columns, stage.getFeaturesCol()
    # An estimator's default comes first if that one column can stand for the model's.
    has_own = all(map(columns.matching, names)) and (stage.hasDefault("inputCols") or len(names) > 1)
    if names == [default] or (columns.named(default) and not has_own):
        return "featuresCol", [default]
    return "inputCols", names


def roles_of(
    stage: BoostingParams, columns: Columns, task: Task, found: FeatureFields, others: Iterable[str] = _OTHERS
) -> tuple[list[types.StructField], Roles]:
    """Return the fields that a fit reads, with the features first, and their `Roles`.

    `others` are the roles to look up besides the features and the label.
    """
    features, initial = found.fields, found.model
    label = columns.find_typed(stage.getLabelCol(), "labelCol", *_LABELS[task])
    if label in features:
        raise SettingError(f"{found.param} includes the label column {label.name!r}.")
    by_role = {role: field for role in others if (field := role_field(stage, columns, role)) is not None}
    if task == "ranking" and "query" not in by_role:
        hint = " groupCol only says which rows are held out together." * ("group" in by_role)
        raise SettingError(f"Ranking needs queryCol, the column whose value the rows of one query share.{hint}")
    declared = declared_features(columns, features, stage.getCategoricalCols(), "categoricalCols")
    encodings = _by_feature(columns, features, stage.getColumnEncodings(), "columnEncodings")
    known = _categorical_in(initial, features) if initial else []
    names: dict[str, Any] = {role: field.name for role, field in by_role.items()}
    roles = Roles(
        label=label.name,
        features=tuple(field.name for field in features),
        categorical=tuple(dict.fromkeys([*declared, *encodings, *ml_metadata.nominal_features(features), *known])),
        encodings=encodings,
        task=task,
        min_classes=ml_metadata.declared_classes(label) if task == "classification" else 0,
        has_numbered_classes=NUMBERED_CLASSES in (label.metadata or {}),
        slot_names=ml_metadata.named_slots(features),
        indicator_slots=ml_metadata.indicator_slots(features),
        indexers=ml_metadata.find_indexers(features, label, contents_of(initial) if initial else None),
        slot_orders=found.slot_orders,
        zone=columns.zone,
        instants=list_instants(features),
        host_columns=_list_host_columns(features, contents_of(initial).schema) if initial else (),
        **names,
    )
    return list({field.name: field for field in (*features, label, *by_role.values())}.values()), roles


def _list_host_columns(features: list[types.StructField], schema: FeatureSchema) -> tuple[str, ...]:
    """Return the features whose type the encoder must see, to convert a timestamp or to refuse lost digits."""
    with_borders = {features[schema.feature_names.find_column(feature)].name for feature in schema.borders}
    return (*list_reclocked(features, schema), *sorted(with_borders))


def resolve_feature_names(given: dict[str, Any], columns: Columns, features: list[types.StructField]) -> dict[str, Any]:
    """Return the given settings, with the feature names in constraints and bin borders spelled as `Roles` does."""
    spelled: dict[str, Any] = {
        name: _by_feature(columns, features, given[name], camel_case(name))
        for name in ("monotone_constraints", "bin_borders")
        if name in given
    }
    if "interaction_constraints" in given:
        groups = given["interaction_constraints"]
        found = [declared_features(columns, features, group, "interactionConstraints") for group in groups]
        spelled["interaction_constraints"] = found
    return given | spelled


def _by_feature(
    columns: Columns, features: list[types.StructField], choices: Mapping[str, Any], param: str
) -> dict[str, Any]:
    return dict(zip(declared_features(columns, features, choices, param), choices.values(), strict=True))


def _categorical_in(model: Booster, features: list[types.StructField]) -> list[str]:
    """Return the names of the columns and slots that the model treats as categorical.

    Workers must know these before they read, or they would round the values to float32.
    """
    schema = contents_of(model).schema
    return [
        field.name if encoder.column.slots is None else slot_name(field.name, slot)
        for field, encoder in zip(features, schema.encoders, strict=True)
        for slot in encoder.tables
    ]
