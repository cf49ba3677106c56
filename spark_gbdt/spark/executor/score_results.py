"""Computes the Arrow array that a scoring task returns for a batch. Like the task, this must import little."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from spark_gbdt.predict.scorer import Scorer
from spark_gbdt.predict.thresholds import choose_classes
from spark_gbdt.utils.arrays import to_host


@dataclass(frozen=True)
class ScoredBatch:
    """A batch of rows, with the scorer that predicts them."""

    scorer: Scorer
    rows: pa.Table
    offset: tuple[pa.Array, str] | tuple[()]  # the offset column's values and name, or empty

    def margins_and_responses(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the margins and the responses as host arrays of shape (rows, outputs)."""
        margins = self.scorer.margins(self.rows, *self.offset)
        return to_host(margins), to_host(self.scorer.responses(margins))


@dataclass(frozen=True)
class ClassResults:
    """Turns a classifier's margins and responses into Spark's raw prediction, probability and prediction."""

    thresholds: list[float] | None
    is_average: bool  # a random forest, whose trees are averaged
    is_reversed: bool  # the model predicts label 0, but MLlib's evaluators take a class's index for its label
    has_many_labels: bool

    def raw(self, margins: np.ndarray) -> np.ndarray:
        """Return the raw predictions, (rows, classes): margins, or a random forest's class shares."""
        if self.is_average:
            return self.probabilities(margins.clip(0, 1))
        return self._by_class(margins.astype(np.float64), 0)

    def probabilities(self, responses: np.ndarray) -> np.ndarray:
        """Return the probabilities, with shape (rows, classes)."""
        return self._by_class(responses.astype(np.float64), 1)

    def predicted(self, raw: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return each row's class index: that of the largest raw prediction, or probability / threshold."""
        if self.thresholds is None:
            return raw.argmax(axis=1)
        return choose_classes(probabilities, self.thresholds)

    def scores(self, batch: ScoredBatch) -> pa.Array:
        """Return a struct of `prediction`, `raw` and `probability`.

        With several labels to a row, it also has `all`, a Vector with the predicted 0 or 1 of each.
        """
        margins, responses = batch.margins_and_responses()
        raw, probabilities = self.raw(margins), self.probabilities(responses)
        arrays = {"prediction": _to_arrow(self.predicted(raw, probabilities).astype(np.float64))}
        arrays |= {"raw": _make_dense_vectors(raw), "probability": _make_dense_vectors(probabilities)}
        if self.has_many_labels:
            arrays["all"] = _make_dense_vectors((probabilities > (self.thresholds or 0.5)).astype(np.float64))
        return _make_struct(**arrays)

    def _by_class(self, values: np.ndarray, total: int) -> np.ndarray:
        """Expand a binary model's one column into two that add up to `total`."""
        if values.shape[1] > 1:
            return values
        others = total - values if total else -values
        return np.hstack([values, others] if self.is_reversed else [others, values])


def predict_vectors(batch: ScoredBatch, main_output: int) -> pa.Array:
    """Return a struct of `prediction`, the main output, and `all`, a Vector of every output."""
    responses = batch.margins_and_responses()[1].astype(np.float64)
    return _make_struct(prediction=_to_arrow(responses[:, main_output]), all=_make_dense_vectors(responses))


def predict_leaves(batch: ScoredBatch) -> pa.Array:
    """Return a struct whose field `all` is a Vector of the row's leaf index in each tree."""
    return _make_struct(all=_make_dense_vectors(to_host(batch.scorer.leaves(batch.rows)).astype(np.float64)))


def predict_dense_shap(batch: ScoredBatch) -> pa.Array:
    """Return a struct whose field `all` is a dense Vector of the row's SHAP values."""
    values, indices, size = _compute_shap_entries(batch)
    matrix = np.zeros((len(values), size))
    matrix[:, indices] = values
    return _make_struct(all=_make_dense_vectors(matrix))


def predict_sparse_shap(batch: ScoredBatch) -> pa.Array:
    """Return a sparse Vector of each row's SHAP values."""
    values, indices, size = _compute_shap_entries(batch)
    sizes = _to_arrow(np.full(len(values), size, np.int32))
    return _make_vectors(0, sizes, _make_lists(np.tile(indices, (len(values), 1))), values)


def _compute_shap_entries(batch: ScoredBatch) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the SHAP values that can be nonzero, (rows, entries), their indices in the Vector, and its size.

    The Vector holds all outputs, one after another.
    """
    values, feature_indices = batch.scorer.shap_values(batch.rows, *batch.offset)
    (rows, outputs, _), width = values.shape, feature_indices[-1] + 1
    indices = (np.arange(outputs)[:, None] * width + feature_indices).astype(np.int32).ravel()
    return to_host(values).reshape(rows, len(indices)).astype(np.float64), indices, outputs * width


def _make_dense_vectors(matrix: np.ndarray) -> pa.Array:
    return _make_vectors(1, pa.nulls(len(matrix), pa.int32()), pa.nulls(len(matrix), pa.list_(pa.int32())), matrix)


def _make_vectors(layout: int, sizes: pa.Array, indices: pa.Array, values: np.ndarray) -> pa.Array:
    """Build Vectors in Spark's stored form, so the JVM converts nothing. `layout` is 0 for sparse and 1 for dense."""
    layouts = _to_arrow(np.full(len(values), layout, np.int8))
    return _make_struct(type=layouts, size=sizes, indices=indices, values=_make_lists(values))


def _make_struct(**fields: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), names=list(fields))


def _make_lists(matrix: np.ndarray) -> pa.Array:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * np.int32(matrix.shape[1])
    return pa.ListArray.from_arrays(_to_arrow(offsets), _to_arrow(matrix))


def _to_arrow(values: np.ndarray) -> pa.Array:
    """Return the flattened values as an Arrow array. `pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(values.ravel())])
