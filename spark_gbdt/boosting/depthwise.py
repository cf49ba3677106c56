"""Grows one tree level by level."""

from collections.abc import Callable
from functools import partial
from itertools import count

from spark_gbdt import records
from spark_gbdt.arrays import Array, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.state import Batch, Growth, Magnitudes

# To this depth the GPU works on whole levels, so that the host need not wait to learn how many nodes exist.
_BLIND_DEPTH = 8


class DepthwiseGrower:
    def __init__(
        self, growth: Growth, magnitudes: Magnitudes, max_depth: int, backend: Backend, collective: Collective
    ) -> None:
        self._growth, self._magnitudes, self._max_depth = growth, magnitudes, max_depth
        self._backend, self._collective = backend, collective
        # The same on every worker, as the sizes of their reductions must be: only TCP joins CPUs to GPUs.
        never_waits = backend.name == "cuda" and not collective.waits_for_device
        self._blind_depth = min(max_depth or _BLIND_DEPTH, _BLIND_DEPTH) if never_waits else 0
        widest = 2 ** max(self._blind_depth - 2, 0)
        self._reserve(Batch(0, 0, pairs=widest, first_slot=widest, is_last=False))
        outputs = range(len(magnitudes.largest))
        self._grow_output: list[Callable[[], None]] = [partial(self._grow, output) for output in outputs]
        if collective.size == 1 and 0 < max_depth <= self._blind_depth:
            self._grow_output = [backend.replayable(grow) for grow in self._grow_output]

    def grow(self, output: int) -> None:
        """Fit a tree to one output's gradients, and add it to the margins. It stays in `growth` until the next."""
        self._grow_output[output]()

    def _grow(self, output: int) -> None:
        backend, growth = self._backend, self._growth
        backend.start_tree(growth, self._magnitudes, output)
        first_slot, pairs = 0, 1
        for depth in count():
            batch = Batch(output, depth, pairs, first_slot, is_last=depth + 1 == self._max_depth)
            self._reserve(batch)
            if depth:
                backend.partition_rows(growth, batch)
            backend.build_histograms(growth, batch)
            self._collective.sum(growth.histograms[first_slot : first_slot + pairs])
            backend.find_splits(growth, batch)
            first_slot += pairs
            backend.split_nodes(growth, first_slot)
            if batch.is_last:
                break
            pairs = 2**depth if depth + 1 < self._blind_depth else self._counted_pairs()
            if not pairs:
                break
        backend.add_tree(growth, output)

    def _counted_pairs(self) -> int:
        return int(to_host(self._growth.tree).view(records.TREE).ravel()["batch_size"][0]) // 2

    def _reserve(self, batch: Batch) -> None:
        """Make room for a batch's histograms, candidates and children."""
        growth = self._growth
        slots = batch.first_slot + batch.pairs
        growth.histograms = self._at_least(growth.histograms, slots)
        growth.candidates = self._at_least(growth.candidates, 2 * batch.pairs * growth.layout.columns)
        growth.nodes = self._at_least(growth.nodes, 2 * slots + 4 * batch.pairs)
        for block in growth.blocks:
            block.ranges = self._at_least(block.ranges, len(growth.nodes))
            block.work = self._at_least(block.work, batch.pairs + 1)

    def _at_least(self, array: Array, length: int) -> Array:
        if len(array) >= length:
            return array
        longer = self._backend.xp.empty((max(length, len(array) * 5 // 4), *array.shape[1:]), array.dtype)
        longer[: len(array)] = array
        return longer
