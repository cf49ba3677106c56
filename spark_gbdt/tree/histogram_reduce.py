"""Sums histograms over the workers, and finds the split candidates that all workers choose from.

A narrow table's histograms are all-reduced. A wide table's are reduce-scattered, which halves the traffic: each worker
gets one range of the bins and searches only the columns there. The workers then combine their candidates.
"""

from dataclasses import replace

import numpy as np

from spark_gbdt.backends import records
from spark_gbdt.backends.bins import ColumnLayout
from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.state import NodeBatch, TreeWorkspace
from spark_gbdt.collective.base import Collective
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.arrays import Array

_MIN_SAVED_BYTES = 1 << 20  # what scattering must save on a batch of nodes to repay a second collective call
_MIN_BINS_BY_COLUMN = 64  # with fewer, sending the candidates uses up much of the saving
_MIN_COLUMNS_BY_WORKER = 4  # since the workers' ranges overlap by one column
_MAX_STAGED_BYTES = 128 << 20


class HistogramReducer:
    """Reduces each batch of histograms by all-reduce or reduce-scatter, and runs the split search to match."""

    def __init__(self, workspace: TreeWorkspace, settings: Settings, backend: Backend, collective: Collective) -> None:
        self._workspace, self._backend, self._collective = workspace, backend, collective
        # An oblivious level needs the chosen column's sums in every node.
        self._may_scatter = collective.size > 1 and settings.grow_policy != "oblivious"
        self._is_scattered = False
        self._selections: tuple[ColumnLayout, ColumnLayout] | None = None  # a tree's, and this worker's part of it

    def sum_histograms(self, batch: NodeBatch) -> None:
        """Sum the new histograms of a batch of nodes over all workers.

        Once a tree's sums are scattered they stay so, since a node's histogram is derived from its parent's.
        """
        if self._collective.size == 1:
            return
        built = self._workspace.histograms[batch.first_histogram : batch.first_histogram + batch.items]
        self._is_scattered = batch.level.depth > 0 and (self._is_scattered or self._should_scatter(built))
        if not self._is_scattered:
            self._collective.sum(built)
            return
        layers = built.reshape(-1, *built.shape[2:])
        layers_per_call = max(_MAX_STAGED_BYTES // layers[0].nbytes, 1)
        for first in range(0, len(layers), layers_per_call):
            self._scatter(layers[first : first + layers_per_call])

    def find_candidates(self, batch: NodeBatch) -> None:
        """Find the best split of each node and column, so that every worker has them all in `workspace.candidates`."""
        workspace, find = self._workspace, self._backend.growing.find_candidates
        if not self._is_scattered:
            find(workspace, batch)
            return
        count = batch.items * batch.members * len(workspace.selection.columns)
        candidates = workspace.candidates[:count].view(np.int64)
        candidates.fill(0)
        find(replace(workspace, selection=self._select_local_columns()), batch)
        self._collective.sum(candidates)

    def _should_scatter(self, built: Array) -> bool:
        selection, workers = self._workspace.selection, self._collective.size
        min_bins = max(_MIN_BINS_BY_COLUMN * len(selection.columns), _MIN_COLUMNS_BY_WORKER * records.BINS * workers)
        return self._may_scatter and selection.total_bins >= min_bins and built.nbytes >= 2 * _MIN_SAVED_BYTES

    def _plan_ranges(self) -> tuple[int, int]:
        """Return the distance between the starts of the workers' bin ranges, and their length.

        The ranges overlap, so that each fully holds every column that begins before the next range.
        """
        bins, workers = self._workspace.selection.total_bins, self._collective.size
        step = (bins - records.BINS) // workers
        return step, bins - (workers - 1) * step

    def _scatter(self, layers: Array) -> None:
        """Reduce-scatter histogram layers of shape (layers, bins, 2). Only this worker's range gets the global sums."""
        xp, (step, length), rank = self._backend.xp, self._plan_ranges(), self._collective.rank
        shape, strides = (self._collective.size, len(layers), length, 2), (step * layers.strides[1], *layers.strides)
        staged = xp.asarray(xp.lib.stride_tricks.as_strided(layers, shape, strides)).copy()
        layers[:, rank * step : rank * step + length] = self._collective.reduce_scatter(staged)

    def _select_local_columns(self) -> ColumnLayout:
        """Return the tree's layout with only this worker's columns enabled, so that the others' candidates stay 0."""
        selection, xp, (step, _) = self._workspace.selection, self._backend.xp, self._plan_ranges()
        if self._selections is None or self._selections[0] is not selection:
            owners = xp.minimum(selection.bin_offsets[selection.columns] // step, self._collective.size - 1)
            positions = xp.where(owners == self._collective.rank, selection.positions, np.int32(-1))
            self._selections = selection, replace(selection, positions=positions)
        return self._selections[1]
