"""Reads the one row that a model's `predict` is given, by the column Params of the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pyspark.ml.linalg import SparseVector, Vector
from pyspark.sql import Row

from spark_gbdt.errors import DataError
from spark_gbdt.features.name_matching import order_like_model
from spark_gbdt.features.single_rows import read_collected_times
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.spark.params import BoostingParams
from spark_gbdt.utils.limits import MAX_MATRIX_COLUMNS

Features = Vector | np.ndarray | list | Row | Mapping[str, Any]


def read_row(stage: BoostingParams, booster: Booster, value: Features) -> dict[str, Any] | np.ndarray:
    """Return one row as the booster takes it: a dict by its input columns, or a matrix of one row.

    A Row or dict has the columns that `transform` reads, or else those of training.
    """
    row = _pick_features(stage, booster, value)
    if isinstance(row, dict):
        return read_collected_times(row, contents_of(booster).schema, isinstance(value, Row))
    return row


def read_offset(stage: BoostingParams, booster: Booster, value: Features) -> list[Any] | None:
    """Return the row's offset as the booster takes it, or None if the model has none."""
    name = stage._optional("offsetCol") or contents_of(booster).offset
    if not name:
        return None
    if not isinstance(value, Row | Mapping):
        raise DataError(f"The model needs the offset {name!r}, so pass a Row or dict that has it.")
    return [value_in_row(_to_dict(value), name, ignores_case=True)]


def _pick_features(stage: BoostingParams, booster: Booster, value: Features) -> dict[str, Any] | np.ndarray:
    known = booster.input_columns
    if isinstance(value, SparseVector) and value.size > MAX_MATRIX_COLUMNS and len(known) == 1:
        return {known[0]: value}  # so that it stays sparse
    if not isinstance(value, Row | Mapping):
        return np.asarray(value.toArray() if isinstance(value, Vector) else value, dtype=np.float64)[np.newaxis]
    members, (param, names) = _to_dict(value), stage._feature_columns()
    has_single_values = len(known) == len(contents_of(booster).schema.feature_names)
    if has_single_values and not stage.isSet("inputCols"):  # one Vector may stand for the columns
        name = stage.getFeaturesCol()
        is_read = param == "featuresCol" or not all(column in members for column in known)
        if is_read and name not in known and isinstance(members.get(name), Vector | np.ndarray | list):
            return read_row(stage, booster, members[name])
    if names != known and len(names) == len(known):
        sources = order_like_model(known, names, param)
        try:
            return _pick_values(members, known, sources)
        except DataError:
            if any(name in members for name in set(names).difference(known)):
                raise
    return _pick_values(members, known, known)


def _to_dict(row: Any) -> Mapping[str, Any]:
    return row.asDict() if isinstance(row, Row) else row


def _pick_values(row: Mapping[str, Any], keys: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    return {key: value_in_row(row, name, ignores_case=True) for key, name in zip(keys, names, strict=True)}
