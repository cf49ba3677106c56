"""Launches the CPU kernels that list a block's rows by node, and that apply a tree through those lists."""

import numpy as np
from numpy import ndarray

from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool
from spark_gbdt.backends.cpu.tree import partition, update_margins
from spark_gbdt.backends.state import NodeBatch, RowState, TreeWorkspace

_SEGMENT_ROWS = 1 << 16  # few enough for their lists and margins to fit the second-level cache
_MIN_ROWS_PER_LIST = 32  # in one segment and leaf of a full tree; with fewer, the bounds cost more than the rows


class RowLists:
    """The segments of one block's lists of rows, which `partition.py` describes.

    `depth` is the trees' expected depth, or 0 if it has no limit.
    """

    def __init__(self, block: RowState, depth: int, threads: KernelThreadPool) -> None:
        self._block, self._threads, rows = block, threads, block.order.shape[1]
        tasks, most = threads.count_tasks(2 * rows), (rows // _MIN_ROWS_PER_LIST) >> depth if depth else 0
        self._segments = tasks * max(1, min(-(-rows // (tasks * _SEGMENT_ROWS)), most // tasks))
        self._bounds = np.empty((0, self._segments, 2), np.int32)

    def partition(self, workspace: TreeWorkspace, goes_left: ndarray) -> None:
        """List the rows of the current level. Doing so again changes nothing."""
        block, layout = self._block, workspace.layout
        if missing := len(workspace.nodes) - len(self._bounds):
            self._bounds = np.concatenate([self._bounds, np.empty((missing, self._segments, 2), np.int32)])
        lookup = block.bins.lookup(layout) if len(layout.stored.sparse_columns) else None
        splits = (*workspace.tables, block.bins.for_splits, layout.locations, lookup, goes_left)
        self._threads.run(partition.partition, self._segments, *splits, block.ranges, self._bounds, block.order)

    def collect(self, workspace: TreeWorkspace, batch: NodeBatch) -> tuple[ndarray, ndarray]:
        """Return an array with the rows of each of the batch's built nodes in one piece, and their ranges in it."""
        block = self._block
        if not batch.level.depth:
            return block.order[0], block.ranges
        if self._segments == 1:
            return block.order[0], self._bounds[:, 0]
        lists = (*workspace.tables, batch.first_histogram, self._bounds, block.ranges)
        tasks = min(self._threads.count_tasks(partition.plan_collecting(*lists) // 4), self._segments)
        self._threads.run(partition.collect, tasks, *lists, block.order)
        return block.order[1], block.ranges

    def keep(self, kept: ndarray) -> None:
        """Renumber the nodes, after all but those with the indexes `kept` have been dropped."""
        self._bounds[1 : 1 + len(kept)] = self._bounds[kept]

    def apply(self, workspace: TreeWorkspace, margins: ndarray, leaves: ndarray) -> None:
        """Add each row's leaf value to `margins`, or write its leaf to `leaves`. The other is empty."""
        lists = (self._bounds, self._block.order[0])
        self._threads.run(update_margins.apply_lists, self._segments, *workspace.tables, *lists, margins, leaves)
