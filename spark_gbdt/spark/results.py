"""What a scoring task returns for a batch, from its margins and responses. Like the task, this imports little."""

import numpy as np
import pyarrow as pa


def raw_predictions(margins: np.ndarray, is_average: bool) -> np.ndarray:
    if is_average:
        return class_probabilities(margins.clip(0, 1))
    margins = margins.astype(np.float64)
    return np.hstack([-margins, margins]) if margins.shape[1] == 1 else margins


def class_probabilities(responses: np.ndarray) -> np.ndarray:
    responses = responses.astype(np.float64)
    return np.hstack([1 - responses, responses]) if responses.shape[1] == 1 else responses


def predicted_classes(raw: np.ndarray, probabilities: np.ndarray, thresholds: list[float] | None) -> np.ndarray:
    if thresholds is None:
        return raw.argmax(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nanargmax(probabilities / thresholds, axis=1)  # a class with 0 / 0 is never predicted


def class_scores(
    margins: np.ndarray, responses: np.ndarray, thresholds: list[float] | None, is_average: bool
) -> pa.Array:
    raw, probabilities = raw_predictions(margins, is_average), class_probabilities(responses)
    predictions = predicted_classes(raw, probabilities, thresholds).astype(np.float64)
    arrays = [_to_arrow(predictions), _dense_vectors(raw), _dense_vectors(probabilities)]
    return pa.StructArray.from_arrays(arrays, names=["prediction", "raw", "probability"])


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
