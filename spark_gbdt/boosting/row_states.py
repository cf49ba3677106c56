"""What boosting keeps for each row: for the model, and in ordered boosting for each fold.

The rows' keys order them. A fold's body is a first part of that order and its tail the equally long part after it.
The fold has margins of its own, from leaves fitted on its body, so no gradient in its tail has seen its own label.
"""

from dataclasses import replace

import numpy as np

from spark_gbdt.backend import Backend
from spark_gbdt.records import FOLDS, KEY_RANGE
from spark_gbdt.settings import Settings
from spark_gbdt.state import BinnedRows, RowState


def row_states(
    blocks: list[BinnedRows], base_margins: np.ndarray, settings: Settings, backend: Backend
) -> list[RowState]:
    """Plane 0 has the model's, and then each fold has a plane for its body and one for its tail."""
    xp, states = backend.xp, []
    needs_leaves = settings.boosting_type == "ordered" or settings.leaf_estimation_iterations > 1
    for bins in blocks:
        margins = xp.empty((len(base_margins), bins.rows), np.float32)
        margins[:] = backend.to_device(base_margins)[:, None]
        whole = RowState(
            bins=bins,
            margins=margins,
            gradients=xp.empty((*margins.shape, 2), np.float32),
            leaves=xp.empty(bins.rows * needs_leaves, np.int32),
            **_lists(bins.rows, backend),
        )
        states.append(whole)
        for fold in range(FOLDS if settings.boosting_type == "ordered" else 0):
            own, end = (
                replace(whole, margins=margins.copy(), gradients=xp.empty_like(whole.gradients)),
                KEY_RANGE >> fold,
            )
            for plane, (low, high) in enumerate([(0, end // 2), (end // 2, end)], 1 + 2 * fold):
                places = bins.keys >> np.uint64(32)
                rows = int(xp.count_nonzero((places >= low) & (places < high)))
                states.append(replace(own, plane=plane, key_range=(low, high), **_lists(rows, backend)))
    return states


def bytes_per_row(outputs: int, settings: Settings) -> int:
    own = 8 + 12 * outputs + 8 * settings.draws_rows + 4 * (settings.leaf_estimation_iterations > 1)
    return own + (20 + 12 * outputs * FOLDS if settings.boosting_type == "ordered" else 0)


def _lists(rows: int, backend: Backend) -> dict:
    return {
        "order": backend.xp.empty((2, rows), np.int32),
        "ranges": backend.to_device(np.array([[0, rows]], np.int32)),
        "work": backend.xp.empty(0, np.int64),
    }
