"""What a scoring task returns for a batch, from its margins and responses. Like the task, this imports little."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class ClassResults:
    thresholds: list[float] | None
    is_average: bool
    is_reversed: bool  # the model predicts label 0, but MLlib's evaluators take a class's index for its label
    has_many_labels: bool

    def raw(self, margins: np.ndarray) -> np.ndarray:
        if self.is_average:
            return self.probabilities(margins.clip(0, 1))
        return self._by_class(margins.astype(np.float64), 0)

    def probabilities(self, responses: np.ndarray) -> np.ndarray:
        return self._by_class(responses.astype(np.float64), 1)

    def predicted(self, raw: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        if self.thresholds is None:
            return raw.argmax(axis=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.nanargmax(probabilities / self.thresholds, axis=1)  # a class with 0 / 0 is never predicted

    def scores(self, margins: np.ndarray, responses: np.ndarray) -> pa.Array:
        raw, probabilities = self.raw(margins), self.probabilities(responses)
        arrays = {"prediction": _to_arrow(self.predicted(raw, probabilities).astype(np.float64))}
        arrays |= {"raw": _dense_vectors(raw), "probability": _dense_vectors(probabilities)}
        if self.has_many_labels:
            arrays["all"] = _dense_vectors((probabilities > (self.thresholds or 0.5)).astype(np.float64))
        return pa.StructArray.from_arrays(list(arrays.values()), names=list(arrays))

    def _by_class(self, values: np.ndarray, total: int) -> np.ndarray:
        if values.shape[1] > 1:
            return values
        others = total - values if total else -values
        return np.hstack([values, others] if self.is_reversed else [others, values])


def vector_scores(margins: np.ndarray, responses: np.ndarray, main_output: int) -> pa.Array:
    responses = responses.astype(np.float64)
    return pa.StructArray.from_arrays(
        [_to_arrow(responses[:, main_output]), _dense_vectors(responses)], names=["prediction", "all"]
    )


def regression_scores(margins: np.ndarray, responses: np.ndarray) -> pa.Array:
    return _to_arrow(responses.astype(np.float64))


def _dense_vectors(matrix: np.ndarray) -> pa.Array:
    """The rows as Spark stores Vectors, so that the JVM has nothing to convert."""
    rows = len(matrix)
    offsets = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
    parts = {
        "type": _to_arrow(np.ones(rows, np.int8)),
        "size": pa.nulls(rows, pa.int32()),
        "indices": pa.nulls(rows, pa.list_(pa.int32())),
        "values": pa.ListArray.from_arrays(_to_arrow(offsets), _to_arrow(matrix)),
    }
    return pa.StructArray.from_arrays(list(parts.values()), names=list(parts))


def _to_arrow(values: np.ndarray) -> pa.Array:
    """The flattened values. `pa.array` would import pandas."""
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, pa.py_buffer(values.ravel())])
