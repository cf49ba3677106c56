"""Partial dependence: the mean prediction when every row is given the same value of one feature."""

from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.batch_features import Features, MatrixFeatures, TableFeatures, read_row_value
from spark_gbdt.features.formulas.encoder import read_seconds
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.single_rows import as_dict, is_single_row
from spark_gbdt.features.values.exact_numbers import count_nanoseconds
from spark_gbdt.features.values.inputs import (
    CONVERSION_ERRORS,
    is_matrix,
    iterate_columns,
    matrix_batches,
    table_batches,
)
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.predict.scorer import EncodedBatch, Scorer
from spark_gbdt.utils.arrays import Array, to_host
from spark_gbdt.utils.sparse import SparseMatrix, mask_of

_GRID_POINTS = 20


def partial_dependence(
    scorer: Scorer, schema: FeatureSchema, data: Any, name: str, values: Any, output: str, offset: Any
) -> pa.Table:
    """Return a table of each `value` of the feature `name` and its mean `prediction`.

    See `Booster.partial_dependence`.
    """
    features = schema.find_features(name, "The feature")
    if len(features) > 1:
        raise DataError(f"Column {name!r} has {len(features)} slots. Name one, such as {name + '[0]'!r}.")
    (feature,) = features
    is_read_twice = values is None and feature in schema.borders  # its ranks do not show its values
    if is_read_twice and not (is_matrix(data) or is_single_row(data)):
        data = scorer.read_table(data, offset)
    batches = [
        batch if isinstance(batch.matrix, SparseMatrix) else batch._replace(matrix=batch.matrix.copy())
        for batch in scorer.encode(data, offset)
    ]
    if not sum(len(batch.matrix) for batch in batches):
        raise DataError("Partial dependence is a mean over rows, but the data has none.")
    feature_schema = schema.select(feature, name)
    if is_read_twice:
        values = _make_exact_grid(feature_schema, read_points(schema, data, feature))
    elif values is None and feature in batches[0].seconds:  # as float32, a time could fall into another hour
        values = _make_grid(feature_schema, [batch.seconds[feature] for batch in batches])
    columns = (to_host(next(iterate_columns(batch.matrix, [feature]))) for batch in batches)
    try:
        grid = _make_grid(feature_schema, list(columns)) if values is None else pa.array(values)
    except CONVERSION_ERRORS as error:
        raise DataError(f"The values of {name!r} cannot be read: {error}") from None

    means = []
    tried = TableFeatures(pa.table([grid], [name]), [name])
    encoded: Array = tried.encode(feature_schema)
    seconds = read_seconds(tried, feature_schema, [0])[0] if feature in batches[0].seconds else encoded[:, 0]
    for value, exact in zip(encoded[:, 0], seconds, strict=True):
        changed = (_with_value(batch, feature, value, exact) for batch in batches)
        margins = scorer.margins_of(changed, offset)
        means.append(to_host(scorer.responses(margins) if output == "response" else margins).mean(0, np.float64))
    return pa.table({"value": grid, "prediction": [mean[0] if len(mean) == 1 else mean for mean in means]})


def read_points(schema: FeatureSchema, data: Any, feature: int) -> np.ndarray:
    """Return a numeric feature's value in each row of a table, a matrix or a dict, as in `ExactNumbers.to_points`."""
    name, wanted = schema.find_column(feature).name, mask_of([feature], len(schema.feature_names))
    batches: list[Features]
    if is_matrix(data):
        batches = list(map(MatrixFeatures, matrix_batches(data, False)))
    elif is_single_row(data):
        batches = [read_row_value(schema.find_column(feature), value_in_row(as_dict(data, schema), name))]
    else:
        batches = [TableFeatures(table, [name]) for table in table_batches(data.to_batches())]
    parts = []
    for batch in batches:
        (block,) = batch.read_numbers(schema, wanted, slice(None))
        ((_, rows, numbers),) = block.iterate_columns(wanted)
        parts.append(np.zeros(batch.rows, np.complex128))
        parts[-1][slice(None) if rows is None else rows] = numbers.to_points()
    return np.concatenate(parts)


def _make_exact_grid(alone: FeatureSchema, points: np.ndarray) -> pa.Array:
    """Return quantiles of the values of a feature that has exact borders, in a type that keeps their digits."""
    points = np.sort(points[np.isfinite(points)])
    if not len(points):
        return pa.nulls(1)
    points = np.unique(points[((np.arange(_GRID_POINTS) + 0.5) / _GRID_POINTS * (len(points) - 1)).astype(np.int64)])
    if not alone.borders[0].divides_doubles.any():
        return alone.encoders[0].decode(pa.array(points.real.copy()))
    if alone.columns[0].time:
        dtype = pa.timestamp("ns", None if alone.columns[0].clock == "wall" else "UTC")
        return pa.array(list(map(count_nanoseconds, points.tolist())), dtype)
    integers = [int(point.real) + int(point.imag) for point in points.tolist()]
    return pa.array(integers if max(map(abs, integers)) < 2**63 else list(map(Decimal, integers)))


def _with_value(batch: EncodedBatch, feature: int, value: float, seconds: float) -> EncodedBatch:
    """Set one feature to `value` in every row, and any exact seconds of it too. Dense arrays are changed in place."""
    matrix = batch.matrix
    if feature in batch.seconds:
        batch.seconds[feature].fill(seconds)
    if isinstance(matrix, SparseMatrix):
        return batch._replace(matrix=matrix.with_columns(iter([(feature, np.full(len(matrix), value))])))
    matrix[:, feature] = value
    return batch


def _make_grid(alone: FeatureSchema, parts: list[np.ndarray]) -> pa.Array:
    """Return the default values to try: quantiles, or the most frequent unhashed categories, or else one null.

    `alone` is the schema of only this feature, and `parts` are its encoded values, by batch.
    """
    found, table = np.concatenate(parts), alone.categories.get(0)
    found = found[np.isfinite(found) if table is None else found < len(table.values)]
    if not len(found):
        return pa.nulls(1)
    if table is None:
        grid = pa.array(np.unique(np.quantile(found, (np.arange(_GRID_POINTS) + 0.5) / _GRID_POINTS, method="lower")))
    else:
        codes, counts = np.unique(found.astype(np.int64), return_counts=True)
        grid = table.values.take(codes[np.argsort(-counts, kind="stable")[:_GRID_POINTS]])
    return alone.encoders[0].decode(grid)
