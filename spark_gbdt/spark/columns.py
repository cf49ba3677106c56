"""Finding a DataFrame's columns by name, checking their types, and carrying them to Python as Arrow."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as OldVectorUDT
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.pandas.types import to_arrow_type

from spark_gbdt.data.columns import check_feature_type, has_slots
from spark_gbdt.data.roles import slot_name
from spark_gbdt.errors import DataError, SettingError, suggestion

_VECTOR_TYPES = (VectorUDT, OldVectorUDT)


@dataclass(frozen=True)
class Columns:
    """The top-level columns of a DataFrame, looked up as Spark does."""

    fields: Sequence[types.StructField]
    case_sensitive: bool

    @classmethod
    def of(cls, frame: DataFrame) -> "Columns":
        case_sensitive = str(frame.sparkSession.conf.get("spark.sql.caseSensitive")).lower() == "true"
        return cls(frame.schema.fields, case_sensitive)

    def fold(self, name: str) -> str:
        return name if self.case_sensitive else name.lower()

    def named(self, name: str) -> list[types.StructField]:
        return [field for field in self.fields if self.fold(field.name) == self.fold(name)]

    def matching(self, name: str) -> list[types.StructField]:
        """The columns that a user can mean, by the bare name or the name in backticks."""
        quoted = re.fullmatch(r"`((?:[^`]|``)*)`", name)
        return self.named(name) or (self.named(quoted[1].replace("``", "`")) if quoted else [])

    def find(self, name: str, param: str) -> types.StructField:
        found = self.matching(name)
        if len(found) > 1:
            raise DataError(f"{param} names {name!r}, but the data has {len(found)} columns of that name.")
        if not found:
            hint = suggestion(name, (field.name for field in self.fields))
            if param == "featuresCol" and not hint:
                hint = " Set featuresCol to a Vector or array column, or list the feature columns in inputCols."
            raise DataError(f"{param} names {name!r}, but the data has no such column.{hint}")
        return found[0]

    def features(self, names: Sequence[str], param: str) -> list[types.StructField]:
        fields: dict[str, types.StructField] = {}
        for name in names:
            field = self.find(name, param)
            if field.name in fields:
                raise SettingError(f"{param} names {field.name!r} twice.")
            check_feature_type(field.name, arrow_type(field))
            fields[field.name] = field
        return list(fields.values())

    def typed(self, name: str, param: str, allowed: tuple[type, ...], description: str) -> types.StructField:
        field = self.find(name, param)
        if not isinstance(field.dataType, allowed):
            raise DataError(f"{param} {field.name!r} must be {description}, but is {field.dataType.simpleString()}.")
        return field


def arrow_type(field: types.StructField) -> pa.DataType:
    unsupported = DataError(f"Column {field.name!r} is {field.dataType.simpleString()}, which cannot be a feature.")
    if isinstance(field.dataType, types.UserDefinedType) and not isinstance(field.dataType, _VECTOR_TYPES):
        raise unsupported
    try:
        return to_arrow_type(field.dataType, timezone="UTC")
    except PySparkException:
        raise unsupported from None


def categorical_features(features: Columns, declared: Sequence[str]) -> tuple[str, ...]:
    """The columns and slots that are declared categorical, or that ML metadata marks nominal."""
    names = [_declared_feature(features, name) for name in declared]
    for field in features.fields:
        attribute = _ml_attribute(field)
        if attribute.get("type") == "nominal":
            names.append(field.name)
        names += [slot_name(field.name, slot["idx"]) for slot in attribute.get("attrs", {}).get("nominal", [])]
    return tuple(dict.fromkeys(names))


def _declared_feature(features: Columns, name: str) -> str:
    if found := features.matching(name):
        return found[0].name
    slot = re.fullmatch(r"(.*)\[([0-9]+)\]", name, re.DOTALL)
    if slot and (found := features.matching(slot[1])) and has_slots(arrow_type(found[0])):
        return slot_name(found[0].name, int(slot[2]))
    hint = suggestion(name, (field.name for field in features.fields))
    raise SettingError(f"categoricalCols names {name!r}, which is not a feature column or a slot of one.{hint}")


def declared_classes(label: types.StructField) -> int:
    """The class count in the label's ML metadata, or 0."""
    attribute = _ml_attribute(label)
    if attribute.get("type") != "nominal":
        return 0
    return attribute.get("num_vals", len(attribute.get("vals", [])))


def _ml_attribute(field: types.StructField) -> dict[str, Any]:
    return (field.metadata or {}).get("ml_attr", {})


def reference(name: str) -> Column:
    """The top-level column of exactly this name, whatever characters it has."""
    return functions.col("`" + name.replace("`", "``") + "`")


def for_arrow(field: types.StructField) -> Column:
    """The column in a form that Spark writes to Arrow quickly. No value is converted."""
    column = reference(field.name)
    if not isinstance(field.dataType, _VECTOR_TYPES):
        return column
    # A dense Vector's indices are null, and a column of null lists makes Spark's Arrow writer several times slower.
    vector = functions.unwrap_udt(column)
    return vector.withField("indices", functions.coalesce(vector["indices"], functions.array().cast("array<int>")))
