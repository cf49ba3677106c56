"""The boosting loop: gradients, then one tree for each output, round after round."""

import time
from collections.abc import Callable

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import Array, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.boosting.depthwise import DepthwiseGrower
from spark_gbdt.boosting.objectives import Objective
from spark_gbdt.collective.base import Collective
from spark_gbdt.settings import Settings
from spark_gbdt.state import BinLayout, BinnedRows, Growth, Magnitudes, RowState

# Reading trees makes the host wait and the GPU idle, so they are read in runs of about this long.
_SECONDS_BETWEEN_READS = 0.1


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
    growth = Growth(
        layout=layout,
        blocks=[_row_state(block, base_margins, backend) for block in blocks],
        rules=backend.to_device(_rules(settings, objective, total_rows)),
        tree=backend.records(records.TREE, 1),
        nodes=backend.records(records.NODE, 0),
        candidates=backend.records(records.CANDIDATE, 0),
        histograms=xp.empty((0, _planes(settings), layout.total_bins, 2), np.int64),
    )
    magnitudes = Magnitudes(xp.zeros((outputs, 2, 2), np.int64), xp.zeros((outputs, 2), np.int64))
    grower = DepthwiseGrower(growth, magnitudes, settings.max_depth, backend, collective)

    trees: list[np.ndarray] = []
    unread = []
    last_read, read_after, started = 0, 1, time.perf_counter()
    for done in range(1, settings.max_iter + 1):
        magnitudes.totals.fill(0)
        magnitudes.largest.fill(0)
        for block in growth.blocks:
            backend.compute_gradients(objective.loss, block, magnitudes)
        collective.sum(magnitudes.totals)
        collective.max(magnitudes.largest)
        for output in range(outputs):
            grower.grow(output)
            unread.append((growth.tree.copy(), growth.nodes.copy()))
        if done in (last_read + read_after, settings.max_iter):
            trees += _read_trees(unread, backend)
            unread.clear()
            rounds_per_second = done / (time.perf_counter() - started)
            last_read, read_after = done, max(1, int(rounds_per_second * _SECONDS_BETWEEN_READS))
            if on_round is not None:
                on_round(done)
    return trees


def boosting_bytes(rows: int, outputs: int, layout: BinLayout, settings: Settings) -> int:
    """About what `boost` takes of the device's memory. Past depth 8 its histograms may take more."""
    slots = 2 ** (min(settings.max_depth or 8, 8) - 1)
    return rows * (8 + 12 * outputs) + slots * _planes(settings) * layout.total_bins * 16


def _planes(settings: Settings) -> int:
    return 2 if settings.min_instances_per_node > 1 else 1


def _rules(settings: Settings, objective: Objective, total_rows: int) -> np.ndarray:
    rules = np.zeros(1, records.RULES)
    rules["step_size"], rules["l2"], rules["l1"] = settings.step_size, settings.reg_lambda, settings.reg_alpha
    rules["min_gain"], rules["min_rows"] = settings.min_info_gain, min(settings.min_instances_per_node, total_rows)
    least, largest = settings.min_child_weight, settings.max_delta_step
    rules["min_hessian"] = objective.min_child_weight if least is None else least
    rules["max_step"] = objective.max_delta_step if largest is None else largest
    rules["magnitude_bits"] = min(31, 63 - total_rows.bit_length())
    return rules


def _row_state(block: BinnedRows, base_margins: np.ndarray, backend: Backend) -> RowState:
    xp = backend.xp
    margins = xp.empty((len(base_margins), block.rows), np.float32)
    margins[:] = backend.to_device(base_margins)[:, None]
    return RowState(
        bins=block,
        margins=margins,
        gradients=xp.empty((*margins.shape, 2), np.float32),
        order=xp.empty((2, block.rows), np.int32),
        ranges=backend.to_device(np.array([[0, block.rows]], np.int32)),
        work=xp.empty(0, np.int64),
    )


def _read_trees(unread: list[tuple[Array, Array]], backend: Backend) -> list[np.ndarray]:
    states = to_host(backend.xp.concatenate([tree for tree, _ in unread])).view(records.TREE).ravel()
    sizes = states["batch_first"] + states["batch_size"]
    used = [nodes[:size] for (_, nodes), size in zip(unread, sizes.tolist(), strict=True)]
    return np.split(to_host(backend.xp.concatenate(used)).view(records.NODE).ravel(), np.cumsum(sizes)[:-1])
