"""Finds a DataFrame's columns by name, checks their types, and prepares them for transfer to Python as Arrow.

A nested field is named by its path, such as `address.city`, with backticks around a part that has a dot.
"""

import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.ml.linalg import VectorUDT
from pyspark.mllib.linalg import VectorUDT as OldVectorUDT
from pyspark.sql import Column, DataFrame, functions, types
from pyspark.sql.pandas.types import to_arrow_type

from spark_gbdt.errors import DataError, SettingError, suggestion
from spark_gbdt.features.encoders import FEATURE_TYPES, find_kind
from spark_gbdt.features.values.struct_fields import split_path
from spark_gbdt.spark.runtime.session import is_connect
from spark_gbdt.spark.schema.timestamps import find_session_zone

VECTOR_TYPES = (VectorUDT, OldVectorUDT)
_BOUNDED_TEXT = (types.CharType, types.VarcharType)  # seen only with spark.sql.preserveCharVarcharTypeInfo
_IN_UTC: dict[str, Any] = {"timezone": "UTC"} if "timezone" in inspect.signature(to_arrow_type).parameters else {}


class NestedField(types.StructField):
    """A field inside struct columns, under the name that the model knows it by."""

    def __init__(self, name: str, path: Sequence[str], leaf: types.StructField) -> None:
        super().__init__(name, leaf.dataType, metadata=leaf.metadata)
        self.path = tuple(path)


@dataclass(frozen=True)
class Columns:
    """The columns of a DataFrame and the fields of its structs, looked up as Spark does."""

    fields: Sequence[types.StructField]
    case_sensitive: bool
    zone: str = "UTC"  # the session's time zone

    @classmethod
    def of(cls, frame: DataFrame) -> "Columns":
        """Return a DataFrame's columns, with its session's case sensitivity and time zone."""
        case_sensitive = str(frame.sparkSession.conf.get("spark.sql.caseSensitive")).lower() == "true"
        return cls(frame.schema.fields, case_sensitive, find_session_zone(frame))

    def fold(self, name: str) -> str:
        """Normalize a name for comparison: lower-case it unless the session is case-sensitive."""
        return name if self.case_sensitive else name.lower()

    def named(self, name: str) -> list[types.StructField]:
        """Return the top-level columns of this name. A DataFrame may have several."""
        return self._by_name.get(self.fold(name), [])

    def matching(self, name: str) -> list[types.StructField]:
        """Return the top-level columns of exactly this name, or else the fields at the path that it spells."""
        path = split_path(name)
        if self.named(name) or not path:
            return self.named(name)
        if len(path) == 1:
            return self.named(path[0])
        return [NestedField(self._name_of(found), found, leaf) for found, leaf in self._descend(path)]

    @cached_property
    def _by_name(self) -> dict[str, list[types.StructField]]:
        fields: dict[str, list[types.StructField]] = {}
        for field in self.fields:
            fields.setdefault(self.fold(field.name), []).append(field)
        return fields

    def _descend(self, path: Sequence[str]) -> Iterator[tuple[list[str], types.StructField]]:
        for field in self.named(path[0]):
            if len(path) == 1:
                yield [field.name], field
            elif isinstance(field.dataType, types.StructType):
                for rest, leaf in Columns(field.dataType.fields, self.case_sensitive)._descend(path[1:]):
                    yield [field.name, *rest], leaf

    def _name_of(self, path: Sequence[str]) -> str:
        return quoted(*path) if self.named(join_path(path)) else join_path(path)

    def find(self, name: str, param: str, nested: bool = False) -> types.StructField:
        """Return the one column of this name, or raise an error that names `param`. `nested` allows struct fields."""
        found = [field for field in self.matching(name) if nested or not isinstance(field, NestedField)]
        if len(found) > 1:
            raise DataError(f"{param} names {name!r}, but the data has {len(found)} columns of that name.")
        if not found:
            hint = suggestion(name, _all_names(self.fields) if nested else (field.name for field in self.fields))
            if param == "featuresCol" and not hint:
                hint = " Set featuresCol to a Vector or array column, or list the feature columns in inputCols."
            raise DataError(f"{param} names {name!r}, but the data has no such column.{hint}")
        return found[0]

    def features(self, names: Sequence[str], param: str) -> list[types.StructField]:
        """Return the named columns, after checking that each is named once and has a type that a feature can have."""
        fields: dict[str, types.StructField] = {}
        for name in names:
            field = self.find(name, param, nested=True)
            if field.name in fields:
                raise SettingError(f"{param} names {field.name!r} twice.")
            try:
                find_kind(field.name, arrow_type(field))
            except DataError:
                raise _unsupported(field) from None
            fields[field.name] = field
        return list(fields.values())

    def find_typed(self, name: str, param: str, allowed: tuple[type, ...], description: str) -> types.StructField:
        """Return the named column, after checking that its type is one of `allowed`."""
        field = self.find(name, param, nested=True)
        if not isinstance(field.dataType, allowed):
            raise DataError(f"{param} {field.name!r} must be {description}, but is {field.dataType.simpleString()}.")
        return field


def _all_names(fields: Sequence[types.StructField], parents: Sequence[str] = ()) -> Iterator[str]:
    for field in fields:
        path = [*parents, field.name]
        yield join_path(path) if parents else field.name
        if isinstance(field.dataType, types.StructType):
            yield from _all_names(field.dataType.fields, path)


def _unsupported(field: types.StructField) -> DataError:
    """Build the error for a column that cannot be a feature.

    It names Spark's type, since users would not recognize Arrow's name for a variant or an interval.
    """
    hint = FEATURE_TYPES
    if isinstance(field.dataType, types.StructType) and field.dataType.names:
        path = field.path if isinstance(field, NestedField) else (field.name,)
        hint = f"Name its fields, such as {join_path([*path, field.dataType.names[0]])!r}."
    return DataError(f"Column {field.name!r} is {field.dataType.simpleString()}, which cannot be a feature. {hint}")


def arrow_type(field: types.StructField) -> pa.DataType:
    """Return the Arrow type in which a column reaches Python, or raise a `DataError` if it is unsupported."""
    if isinstance(field.dataType, _BOUNDED_TEXT):
        return pa.string()
    if isinstance(field.dataType, types.UserDefinedType) and not isinstance(field.dataType, VECTOR_TYPES):
        raise _unsupported(field)
    try:
        return to_arrow_type(field.dataType, **_IN_UTC)
    except (PySparkException, ValueError):  # Arrow has no type for the empty `array()`
        raise _unsupported(field) from None


def reference(name: str) -> Column:
    """Return the top-level column of exactly this name, whatever characters it has."""
    return functions.col(quoted(name))


def path_of(field: types.StructField) -> str:
    """Return a field's quoted name, for `select` and the like. A Column takes several times as many JVM calls."""
    return quoted(*field.path) if isinstance(field, NestedField) else quoted(field.name)


def select_fields(frame: DataFrame, fields: Sequence[types.StructField]) -> DataFrame:
    """Return a frame of these fields, of which there is at least one."""
    first, *rest = map(path_of, fields)
    if is_connect(frame.sparkSession):
        return frame.select(first, *rest)
    # PySpark's `select` makes a Column of each name, in several calls to the JVM.
    classic: Any = frame
    return DataFrame(classic._jdf.select(first, classic._jseq(rest)), frame.sparkSession)


def column_of(field: types.StructField) -> Column:
    """Return the Column of a field that `Columns` found."""
    return functions.col(path_of(field))


def suits_arrow(field: types.StructField) -> bool:
    """Return whether `for_arrow` leaves the column unchanged."""
    return not isinstance(field.dataType, (*_BOUNDED_TEXT, *VECTOR_TYPES))


def for_arrow(field: types.StructField) -> Column:
    """Return the column in a form that Spark writes to Arrow quickly. No value is converted."""
    column = column_of(field)
    if suits_arrow(field):
        return column
    if isinstance(field.dataType, _BOUNDED_TEXT):
        return column.cast("string")
    # A dense Vector's indices are null, and a column of null lists makes Spark's Arrow writer several times slower.
    vector = functions.unwrap_udt(column)
    return vector.withField("indices", functions.coalesce(vector["indices"], functions.array().cast("array<int>")))


def join_path(path: Sequence[str]) -> str:
    """Join parts into a dotted name, with backticks only where they are needed."""
    return ".".join(part if re.fullmatch(r"[^.`]+", part) else quoted(part) for part in path)


def quoted(*path: str) -> str:
    """Join parts into a dotted name, with backticks around each."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in path)
