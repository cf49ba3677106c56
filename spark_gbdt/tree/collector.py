"""Copies finished trees to the host in batches, and converts their splits from bins to feature values.

Each batch is converted while the device grows the next.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from spark_gbdt.backends import records
from spark_gbdt.backends.bins import BinLayout
from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.records import BINS
from spark_gbdt.ensemble.forest import TreeEnsemble, check_bounded
from spark_gbdt.utils.arrays import Array

_BATCH_BYTES = 1 << 20


class GrownTree(NamedTuple):
    """A finished tree that still splits on bins."""

    nodes: Array  # its NODE table on the device, from `copy_nodes`
    values: np.ndarray | None  # (leaf width, nodes), or None if the node table holds the values


class TreeCollector:
    """Collects a fit's trees from the device. `forests` has those that `read` has checked, in complete rounds."""

    def __init__(self, layout: BinLayout, base_margins: np.ndarray, resumed_rounds: int, backend: Backend) -> None:
        self._layout, self._base_margins, self._backend = layout, base_margins, backend
        self._rounds = resumed_rounds
        self._unsent: list[GrownTree] = []  # still on the device
        self._arriving: list[Callable[[], TreeEnsemble]] = []  # copies in flight: a call waits for one and unbins it
        self._unchecked: list[TreeEnsemble] = []  # on the host, but not yet checked for divergence
        self.forests: list[TreeEnsemble] = []

    def add_round(self, trees: list[GrownTree]) -> None:
        """Queue a round's trees, and start copying the queue to the host once it fills a batch."""
        self._unsent += trees
        if len(self._unsent) * trees[-1].nodes.nbytes >= _BATCH_BYTES:
            self._send()

    def read(self) -> None:
        """Wait for all queued trees, and append them to `forests`.

        Divergence is checked only here, so that all workers raise in the same round.
        """
        if self._unsent:
            self._send()
        self._receive(left=0)
        for forest in self._unchecked:
            largest = np.maximum.reduceat(np.abs(forest.values).max(axis=1), forest.roots)
            for round_maxima in largest.reshape(forest.rounds, -1):
                self._rounds += 1
                check_bounded(round_maxima, self._rounds)
        self.forests += self._unchecked
        self._unchecked = []

    def _send(self) -> None:
        tables, values = zip(*self._unsent, strict=True)
        self._unsent, starts = [], np.cumsum([0, *map(len, tables[:-1])]).tolist()
        xp, layout, base_margins = self._backend.xp, self._layout, self._base_margins
        # NumPy copies bytes much faster than records.
        wait_for_copy = self._backend.fetch(xp.concatenate([table.view(np.uint8) for table in tables]))

        def arrived() -> TreeEnsemble:
            rows = wait_for_copy().reshape(-1, records.NODE.itemsize)
            is_used = rows.view(records.NODE)["left"].ravel() >= 0
            sizes = np.add.reduceat(is_used, starts, dtype=np.int32).tolist()
            forest = unbin_trees(rows.compress(is_used, axis=0).view(records.NODE).ravel(), sizes, layout, base_margins)
            if values[0] is None:
                return forest
            return replace(forest, values=np.concatenate([array.T for array in values]))

        self._arriving.append(arrived)
        self._receive(left=1)

    def _receive(self, left: int) -> None:
        """Wait for the oldest copies until at most `left` are in flight."""
        while len(self._arriving) > left:
            self._unchecked.append(self._arriving.pop(0)())


def unbin_trees(nodes: np.ndarray, tree_sizes: list[int], layout: BinLayout, base_margins: np.ndarray) -> TreeEnsemble:
    """Convert node tables to a `TreeEnsemble` with thresholds and category lists.

    `nodes` has the trees' NODE tables end to end, by round and then by output. `layout` is on the host.
    """
    gains, columns, left_bins = nodes["gain"].copy(), nodes["column"].astype(np.intp), nodes["left_bins"]
    is_split, first_edges = gains > 0, layout.edge_offsets[columns]
    by_category = is_split & layout.is_categorical[columns].astype(bool)
    # Bins up to b hold the values below edge b.
    thresholds = layout.edges[first_edges + np.maximum(nodes["last_left_bin"], 0)]
    missing_goes_left = np.where(layout.missing_as_zero[columns], thresholds > 0, (left_bins[:, 0] & 1) > 0)

    # A categorical split lists the categories that do not go the same way as missing values, which are bin 0.
    goes_left = np.unpackbits(left_bins[by_category].view(np.uint8), axis=1, bitorder="little")
    exists = np.arange(BINS) < layout.bin_counts[columns[by_category], None]
    listed = exists & (goes_left != goes_left[:, :1])
    listing_splits, listed_bins = np.nonzero(listed)
    category_counts = np.zeros(len(gains), np.int32)
    category_counts[by_category] = listed.sum(axis=1)

    return TreeEnsemble(
        base_margins=base_margins,
        tree_sizes=np.array(tree_sizes, np.int32),
        features=np.where(is_split, layout.features[columns], -1),
        thresholds=np.where(is_split & ~by_category, thresholds, 0),
        missing_goes_left=(is_split & missing_goes_left).astype(np.uint8),
        left_children=np.where(is_split, nodes["left"], 0),
        category_counts=category_counts,
        categories=layout.edges[first_edges[by_category][listing_splits] + listed_bins - 1].astype(np.int32),
        values=nodes["value"][:, None].copy(),
        gains=gains,
        covers=nodes["cover"].copy(),
    )
