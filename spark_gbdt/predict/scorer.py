"""Scores user input with one model on one back end: it encodes the rows in batches, runs kernels and adds offsets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.devices import Predictor
from spark_gbdt.backends.state import PackedForest
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.links import responses
from spark_gbdt.ensemble.origins import add_origins
from spark_gbdt.ensemble.packing import pack
from spark_gbdt.ensemble.slot_matching import match_slots
from spark_gbdt.errors import DataError
from spark_gbdt.features.batch_features import MatrixFeatures, TableFeatures, column_of, encode_row, read_row_value
from spark_gbdt.features.formulas.encoder import FormulaEncoder, Seconds, read_seconds
from spark_gbdt.features.formulas.formula import find_features
from spark_gbdt.features.single_rows import as_dict, is_single_row
from spark_gbdt.features.target_statistics import TargetStatisticEncoder
from spark_gbdt.features.targets import Target, as_target, read_exact_offsets, read_offsets
from spark_gbdt.features.values.inputs import is_matrix, matrix_batches, open_table, table_batches
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.features.wide_matrices import encode_wide_row
from spark_gbdt.predict.matrix_scoring import LeafFinder, MatrixScorer
from spark_gbdt.predict.shap import Explainer, ShapPlan, plan_shap
from spark_gbdt.utils.arrays import Array, flush_subnormals
from spark_gbdt.utils.limits import MAX_MATRIX_COLUMNS


class EncodedBatch(NamedTuple):
    """Rows as the input's columns give them, without derived features."""

    matrix: Array
    offsets: Target | None  # if they come from a column
    seconds: Seconds  # of the timestamps that formulas read


class CompiledModel:
    """A model with its cached host-side scoring structures, shared by a `Booster` and its scorers on any device."""

    def __init__(self, contents: ModelContents) -> None:
        self.contents = contents

    @cached_property
    def packed(self) -> PackedForest:
        """The trees as the prediction kernels read them."""
        return pack(self.contents)

    @cached_property
    def shap_plan(self) -> ShapPlan:
        """The part of TreeSHAP that does not depend on the rows."""
        return plan_shap(self.contents)


class Scorer:
    """A model, or its first `rounds` rounds, loaded onto a back end and ready to score many batches.

    Results are on the back end's device. An `offset` is an array or a column's name, and `offset_name` names an array
    in error messages.
    """

    def __init__(self, model: CompiledModel, backend: Predictor, rounds: int | None = None) -> None:
        contents = self._contents = model.contents
        self._model, self._backend, packed = model, backend, model.packed
        self._trees = slice(len(packed.roots) if rounds is None else rounds * contents.forest.trees_per_round)
        # A random forest's leaves are stored divided by its number of rounds, so using fewer needs a rescaling.
        self._scale = np.float32(contents.forest.rounds / rounds if contents.is_average and rounds else 1)
        if self._scale != 1:
            packed = replace(packed, values=packed.values * self._scale)
        self._matrices = MatrixScorer(packed, backend)
        self._encode_row = encode_wide_row if contents.width > MAX_MATRIX_COLUMNS else encode_row
        self._origins = backend.to_device(np.array(contents.origins)) if contents.origins else None
        self._formulas = FormulaEncoder(contents.formulas, contents.schema, backend.to_device)
        self._timestamps = find_features(contents.formulas, "seconds")
        self._statistics = TargetStatisticEncoder(contents.statistics, contents.schema.categories, backend.to_device)

    def margins(self, data: Any, offset: Any = None, offset_name: str = "<offset>") -> Array:
        """Return margins of shape (rows, outputs), which are float32 unless the model has origins."""
        return self.margins_of(self.encode(data, offset), offset, offset_name)

    def margins_of(self, batches: Iterable[EncodedBatch], offset: Any, offset_name: str = "<offset>") -> Array:
        """Return the margins of batches that are already encoded."""
        return self._score(lambda matrix: self._matrices.margins(matrix, self._trees), batches, offset, offset_name)

    def responses(self, margins: Array) -> Array:
        """Turn margins into predictions by the model's inverse link."""
        return responses(self._contents.objective, self._contents.is_average, margins, self._backend)

    def shap_values(self, data: Any, offset: Any = None, offset_name: str = "<offset>") -> tuple[Array, list[int]]:
        """Return SHAP values of shape (rows, outputs, columns), and the feature number of each column.

        The last column is the bias, numbered after all features. Features without a column have SHAP values of 0.
        """
        explainer = self._explainer
        features = [*explainer.features, len(self._contents.schema.feature_names)]
        return self._score(explainer.shap_values, self.encode(data, offset), offset, offset_name), features

    def leaves(self, data: Any) -> Array:
        """Return int32 leaf numbers of shape (rows, trees)."""
        matrices = map(self._derive, self._encode_batches(data, None))
        return self._backend.xp.concatenate([self._leaf_finder.leaves(matrix) for matrix in matrices])

    def encode(self, data: Any, offset: Any) -> Iterator[EncodedBatch]:
        """Yield the input as encoded batches, without their derived features."""
        return self._encode_batches(data, self._offset_column(offset))

    def read_table(self, data: Any, offset: Any) -> pa.Table:
        """Read a table or a stream whole, with its slots in the model's order, so that it can be read again."""
        names = [*(column.name for column in self._contents.schema.columns), self._offset_column(offset)]
        table = open_table(data, [name for name in names if name is not None], self._contents.schema.zones).read_all()
        return next(match_slots(self._contents, table.schema, iter([table])))

    @cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._model.shap_plan, self._matrices, self._trees, float(self._scale), self._backend)

    @cached_property
    def _leaf_finder(self) -> LeafFinder:
        return LeafFinder(self._contents, self._model.packed, self._trees.stop, self._backend)

    def _derive(self, batch: EncodedBatch) -> Array:
        """Return the batch's matrix with all the features that the trees see."""
        return self._statistics.transform(self._formulas.transform(batch.matrix, batch.seconds))

    def _offset_column(self, offset: Any) -> str | None:
        return self._contents.offset if offset is None else offset if isinstance(offset, str) else None

    def _score(
        self, compute: Callable[[Array], Array], batches: Iterable[EncodedBatch], offset: Any, offset_name: str
    ) -> Array:
        """Derive the features of each batch, apply `compute`, add origins and offsets, and join the results."""
        parts, column = [], self._offset_column(offset)
        for batch in batches:
            parts.append(self._add_origins(compute(self._derive(batch))))
            if column is not None and batch.offsets is not None:
                self._shift(parts[-1], column, batch.offsets)
        scores = parts[0] if len(parts) == 1 else self._backend.xp.concatenate(parts)
        if offset is not None and column is None:
            offset = [offset] if isinstance(offset, Real) and len(scores) == 1 else offset
            self._shift(scores, offset_name, as_target("offset", offset, len(scores)))
        return scores

    def _add_origins(self, scores: Array) -> Array:
        """Return margins or SHAP values as float64, with the origins added to the margins or the bias, if any."""
        if self._origins is None:
            return scores
        if scores.ndim == 2:
            return add_origins(scores, self._origins)
        values = scores.astype(np.float64)
        values[:, :, -1] = add_origins(scores[:, :, -1], self._origins)
        return values

    def _shift(self, scores: Array, name: str, offsets: Target) -> None:
        """Add offsets in place to margins, or to the bias of SHAP values."""
        margins = scores if scores.ndim == 2 else scores[:, :, -1]
        if self._origins is not None:
            margins[:] = margins + self._backend.to_device(read_exact_offsets(name, offsets))[:, None]
            return
        shifts = self._backend.to_device(read_offsets(name, offsets))[:, None]
        margins[:] = flush_subnormals(flush_subnormals(margins) + shifts)

    def _encode_batches(self, data: Any, offset: str | None) -> Iterator[EncodedBatch]:
        """Yield at least one encoded batch, even for an empty input."""
        if is_single_row(data):
            data = as_dict(data, self._contents.schema)
            offsets = None if offset is None else as_target("offset", [value_in_row(data, offset)], 1)
            yield EncodedBatch(self._encode_row(data, self._contents.schema), offsets, self._read_row_seconds(data))
            return
        schema, is_empty = self._contents.schema, True
        names = [column.name for column in schema.columns]
        wanted = names if offset is None else [*names, offset]
        reader = None if is_matrix(data) else open_table(data, wanted, schema.zones)
        if offset is not None and (reader is None or offset not in reader.schema.names):
            raise DataError(
                f"Scoring needs the offset, but the input has no column {offset!r}. "
                "Pass `offset` as an array or as a column's name."
            )
        if reader is None:
            batches = matrix_batches(data, bool(self._contents.formulas or self._contents.statistics))
        else:
            batches = match_slots(self._contents, reader.schema, table_batches(reader))
        for batch in batches:
            features, is_empty = MatrixFeatures(batch) if reader is None else TableFeatures(batch, names), False
            matrix, offsets = features.encode(schema), None if offset is None else column_of(batch, offset)
            yield EncodedBatch(matrix, offsets, read_seconds(features, schema, self._timestamps))
        if is_empty:
            matrix = np.empty((0, len(schema.feature_names)), np.float32)
            yield EncodedBatch(matrix, None, dict.fromkeys(self._timestamps, np.empty(0)))

    def _read_row_seconds(self, row: Mapping[str, Any]) -> Seconds:
        schema, seconds = self._contents.schema, {}
        for feature in self._timestamps:
            column = schema.find_column(feature)
            value = read_row_value(column, value_in_row(row, column.name))
            seconds[feature] = read_seconds(value, schema, [feature])[feature]
        return seconds
