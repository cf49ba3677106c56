"""The boosting loop: gradients, then one tree for each output, round after round."""

import time
from collections.abc import Callable

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import Array, read_records
from spark_gbdt.backend import Backend
from spark_gbdt.boosting.objectives import Objective
from spark_gbdt.boosting.pool import slot_bytes, slots_for_a_tree
from spark_gbdt.boosting.row_states import bytes_per_row, row_states
from spark_gbdt.boosting.trees import TreeFitter
from spark_gbdt.collective.base import Collective
from spark_gbdt.errors import SettingError
from spark_gbdt.settings import Settings
from spark_gbdt.state import BinLayout, BinnedRows, Magnitudes

# Reading trees makes the host wait and the GPU idle, so they are read in runs of about this long.
_SECONDS_BETWEEN_READS = 0.1
_LARGEST_VALUE = 1e30  # far above any label, and far enough below float32's end for a sum of trees


def boost(
    blocks: list[BinnedRows],
    layout: BinLayout,
    base_margins: np.ndarray,
    total_rows: int,
    objective: Objective,
    settings: Settings,
    backend: Backend,
    collective: Collective,
    on_round: Callable[[int], None] | None,
) -> list[np.ndarray]:
    """The NODE table of each tree, by round and then by output."""
    xp, outputs = backend.xp, len(base_margins)
    magnitudes = Magnitudes(xp.zeros((outputs, 2, 2), np.int64), xp.zeros((outputs, 2), np.int64))
    states = row_states(blocks, base_margins, settings, backend)
    fitter = TreeFitter(states, layout, magnitudes, total_rows, objective, settings, backend, collective)
    growth, loss = fitter.growth, objective.forest_loss if settings.boosting_type == "forest" else objective.loss

    trees: list[np.ndarray] = []
    unread = []
    last_read, read_after, started = 0, 1, time.perf_counter()
    for done in range(1, settings.max_iter + 1):
        magnitudes.totals.fill(0)
        magnitudes.largest.fill(0)
        for block in states:
            if block.owns_gradients:
                backend.compute_gradients(loss, block, magnitudes)
        collective.sum(magnitudes.totals)
        collective.max(magnitudes.largest)
        for output in range(outputs):
            fitter.fit(done - 1, output)
            unread.append((growth.tree.copy(), growth.nodes.copy()))
        if done in (last_read + read_after, settings.max_iter):
            trees += _read_trees(unread, backend)
            unread.clear()
            _check_bounded(trees, last_read * outputs, outputs)
            rounds_per_second = done / (time.perf_counter() - started)
            last_read, read_after = done, max(1, int(rounds_per_second * _SECONDS_BETWEEN_READS))
            if on_round is not None:
                on_round(done)
    return trees


def boosting_bytes(rows: int, outputs: int, layout: BinLayout, settings: Settings) -> int:
    """About what `boost` takes of the device's memory."""
    slots = slots_for_a_tree(layout.stored, settings)
    return rows * bytes_per_row(outputs, settings) + min(slots, max(rows, 128)) * slot_bytes(layout.stored, settings)


def _check_bounded(trees: list[np.ndarray], first: int, outputs: int) -> None:
    if np.abs(np.concatenate([tree["value"] for tree in trees[first:]])).max() < _LARGEST_VALUE:
        return
    number = next(number for number, tree in enumerate(trees) if not np.abs(tree["value"]).max() < _LARGEST_VALUE)
    raise SettingError(
        f"The fit diverged in round {number // outputs + 1}: its leaf values grow without bound. "
        "Lower the step size, or sample more rows."
    )


def _read_trees(unread: list[tuple[Array, Array]], backend: Backend) -> list[np.ndarray]:
    states = read_records(backend.xp.concatenate([tree for tree, _ in unread]), records.TREE)
    sizes = states["batch_first"] + states["batch_size"]
    used = [nodes[:size] for (_, nodes), size in zip(unread, sizes.tolist(), strict=True)]
    return np.split(read_records(backend.xp.concatenate(used), records.NODE), np.cumsum(sizes)[:-1])
