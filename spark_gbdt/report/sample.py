"""Samples as many of the user's rows as a chart can show, and computes their SHAP values and partial dependence."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.devices import open_predictor_for
from spark_gbdt.ensemble.slot_matching import match_slots
from spark_gbdt.errors import DataError
from spark_gbdt.features.batch_features import MatrixFeatures, TableFeatures
from spark_gbdt.features.values.columns import is_text, read_numbers
from spark_gbdt.features.values.inputs import is_matrix, is_spark_frame, matrix_batches, open_table
from spark_gbdt.predict.partial_dependence import partial_dependence, read_points
from spark_gbdt.predict.scorer import CompiledModel, Scorer
from spark_gbdt.report.labels import find_time_type, format_label
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.sparse import SparseMatrix

_MAX_ROWS, _MIN_ROWS = 1000, 50
_MAX_SHAP_VALUES = 2**25
_GRID_POINTS = 15
_PILES = 80  # the number of stacks of dots across a SHAP summary


@dataclass(frozen=True)
class Swarm:
    """One feature's dots in a SHAP summary (beeswarm) plot. The arrays have an item for each sampled row."""

    name: str
    values: np.ndarray  # SHAP values
    heights: np.ndarray  # vertical offsets from -1 to 1, which stack dots with similar values
    ranks: np.ndarray | None  # feature value ranks from 0 to 1, NaN if missing; None for a categorical feature


@dataclass(frozen=True)
class Dependence:
    """The mean prediction at each of some values of one feature."""

    name: str
    means: np.ndarray  # of shape (values, outputs)
    categories: list[str]  # the values as labels, if they are categories or include a missing value
    values: np.ndarray  # otherwise, the values in ascending order
    time: str | None = None  # "date" or "timestamp", if the values are such

    @property
    def is_bunched(self) -> bool:
        """Whether half of the values lie within a twentieth of their range, as money amounts often do."""
        values, half = self.values, len(self.values) // 2
        return not self.time and half > 1 and bool((values[half:] - values[:-half]).min() < np.ptp(values) / 20)

    def select_outputs(self, outputs: list[int]) -> "Dependence":
        """Keep only these outputs, and put the categories with the highest mean of the first one first."""
        means = self.means[:, outputs]
        if not self.categories:
            return replace(self, means=means)
        order = np.argsort(-means[:, 0], kind="stable")
        return replace(self, means=means[order], categories=[self.categories[index] for index in order])


class ExplainedSample:
    """A random sample of up to 1,000 rows, with their SHAP values."""

    def __init__(self, model: CompiledModel, data: Any) -> None:
        self._model, self._schema = model, model.contents.schema
        self._columns = [column.name for column in self._schema.columns]
        self.outputs, width = len(model.contents.forest.base_margins), len(self._schema.feature_names)
        max_rows = min(max(_MAX_SHAP_VALUES // (self.outputs * width), _MIN_ROWS), _MAX_ROWS)
        self._rows = _sample_rows(data, self._columns, self._schema.zones, max_rows)
        if isinstance(self._rows, pa.Table):
            (self._rows,) = match_slots(model.contents, self._rows.schema, iter([self._rows]))
        self.size: int = self._rows.shape[0]
        if not self.size:
            raise DataError("The data has no rows to explain.")
        # An offset does not change any SHAP value, and with an offset of 0 a prediction is a rate.
        self._offset = None if model.contents.offset is None else np.zeros(self.size)
        with open_predictor_for([], "cpu", None) as backend:
            values, features = Scorer(model, backend).shap_values(self._rows, self._offset)
        self._shap, self._explained = values[..., :-1], np.array(features[:-1], np.int64)  # the last is the bias
        # Mean absolute SHAP values, of shape (outputs, features).
        self.effects = np.zeros((self.outputs, width))
        self.effects[:, self._explained] = np.abs(self._shap).mean(axis=0, dtype=np.float64)

    def compute_swarms(self, output: int, top: int) -> list[Swarm]:
        """Return the swarms of the `top` features with the largest effects on `output`, largest first."""
        names, features = self._schema.feature_names, select_top(self.effects[output], top)
        values = self._shap[:, output, self._explained.searchsorted(features)].astype(np.float64)
        pile_width = np.ptp(values) / _PILES if values.size else 0
        return [
            Swarm(names[feature], shap_values, _stack_dots(shap_values, pile_width or 1), self._rank_values(feature))
            for feature, shap_values in zip(features, values.T, strict=True)
        ]

    def compute_dependence(self, feature: int) -> Dependence:
        """Return the partial dependence of all outputs on a feature."""
        name, time = self._schema.feature_names[feature], find_time_type(self._model.contents, feature)
        has_own_grid = not (time or feature in self._schema.categories or feature in self._schema.borders)
        grid = self._choose_grid(feature) if has_own_grid else None
        with open_predictor_for([], "cpu", None) as backend:
            scorer = Scorer(self._model, backend)
            table = partial_dependence(scorer, self._schema, self._rows, name, grid, "response", self._offset)
        values, means = table["value"], np.array(table["prediction"].to_pylist()).reshape(len(table), self.outputs)
        if feature in self._schema.categories or values.null_count:
            labels = ["missing" if value is None else format_label(value, 60) for value in values.to_pylist()]
            return Dependence(name, means, labels, np.empty(0))
        return Dependence(name, means, [], read_numbers("value", values).astype(np.float64), time)

    def _choose_grid(self, feature: int) -> np.ndarray | None:
        """Return the values at which to compute partial dependence, or None for the default grid.

        Quantiles of the distinct values are included, since those of the rows give a mostly-zero feature two points.
        """
        values = self._read_values(feature)
        values, levels = values[np.isfinite(values)], np.linspace(0.02, 0.98, _GRID_POINTS)
        if not len(values):
            return None
        distinct = np.unique(values)
        if len(distinct) <= 2 * _GRID_POINTS:
            return distinct
        return np.unique([np.quantile(points, levels, method="nearest") for points in (values, distinct)])

    def _read_values(self, feature: int) -> np.ndarray:
        if feature in self._schema.borders:
            return read_points(self._schema, self._rows, feature).real
        matrix = self._matrix
        return next(matrix.dense_columns([feature])) if isinstance(matrix, SparseMatrix) else matrix[:, feature]

    def _rank_values(self, feature: int) -> np.ndarray | None:
        if feature in self._schema.categories:
            return None
        values = self._read_values(feature)
        present = np.sort(values[~np.isnan(values)])
        ranks = (present.searchsorted(values, "left") + present.searchsorted(values, "right")).astype(np.float64)
        ranks[np.isnan(values)] = np.nan
        if not len(present) or present[0] == present[-1]:
            return ranks * 0 + 0.5
        return (ranks - np.nanmin(ranks)) / (np.nanmax(ranks) - np.nanmin(ranks))

    @cached_property
    def _matrix(self) -> np.ndarray | SparseMatrix:
        if isinstance(self._rows, pa.Table):
            return TableFeatures(self._rows, self._columns).encode(self._schema)
        return MatrixFeatures(next(matrix_batches(self._rows, False))).encode(self._schema)


def select_top(amounts: np.ndarray, top: int) -> list[int]:
    """Return the indices of up to `top` positive amounts, largest first."""
    positive = np.flatnonzero(amounts > 0)
    return list(positive[np.argsort(-amounts[positive], kind="stable")[:top]].tolist())


def _sample_rows(data: Any, columns: list[str], zones: dict[str, str], max_rows: int) -> Any:
    """Sample up to `max_rows` rows, as an Arrow table or a host matrix.

    They are in random order, so that no group of dots is always drawn on top.
    """
    if is_spark_frame(data):
        from spark_gbdt.spark.schema.sampling import sample_features

        return sample_features(data, columns, max_rows)
    random = np.random.default_rng(0)
    if is_matrix(data):
        rows = data.tocsr() if hasattr(data, "tocsr") else data
        return to_host(rows[random.choice(rows.shape[0], min(max_rows, rows.shape[0]), replace=False)])
    # A stream may not fit in memory, so only the rows with the smallest random numbers so far are kept.
    reader = open_table(data, columns, zones)
    fields = [field for field in reader.schema if field.name in columns]
    plain = pa.schema([field.with_type(_choose_plain_type(field.type)) for field in fields], reader.schema.metadata)
    kept, priorities = plain.empty_table(), np.empty(0)
    TableFeatures(reader.schema.empty_table(), columns)  # raises an error that names any missing column
    for batch in reader:
        priorities = np.append(priorities, random.random(batch.num_rows))
        lowest = priorities.argsort()[:max_rows]
        both = pa.concat_tables([kept, pa.table(batch.select(plain.names)).cast(plain)])
        kept, priorities = both.take(lowest), priorities[lowest]
    return kept


def _choose_plain_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type in which to hold a column so that batches can be concatenated and indexed."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    return pa.large_string() if is_text(dtype) else dtype


def _stack_dots(values: np.ndarray, pile_width: float) -> np.ndarray:
    """Return vertical offsets from -1 to 1 that stack similar values alternately above and below the centre line."""
    piles = np.rint(values / pile_width)
    order = piles.argsort(kind="stable")
    positions = np.empty(len(values))
    positions[order] = np.arange(len(values)) - piles[order].searchsorted(piles[order])
    levels = np.ceil(positions / 2) * np.where(positions % 2, 1, -1)
    return levels / max(np.abs(levels).max(), 4)
