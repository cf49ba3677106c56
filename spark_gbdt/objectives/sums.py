"""Sums real numbers over all workers' rows, with a result that does not depend on the rows' order.

Each term is rounded to `TERM_BITS` bits, and added as an integer to one of `SUM_BUCKETS` buckets by its exponent.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spark_gbdt.backends.bins import BinnedRows
from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.records import SUM_BUCKETS, TERM_BITS
from spark_gbdt.collective.base import Collective
from spark_gbdt.utils.arrays import Array, to_host

_EXPONENTS = [4 * index - 1022 - TERM_BITS for index in range(SUM_BUCKETS)]  # of each bucket's unit


class Targets(NamedTuple):
    """The targets of a slice of a block. Labels have shape (rows, labels), and weights and offsets (rows, 1)."""

    labels: Array
    weights: Array | None
    offsets: Array | None
    exact_offsets: Array | None  # float64, if they have been taken out of `labels`
    true_labels: Array  # as the user gave them: `labels`, or float64 if those have been centred

    def weigh(self, terms: Array) -> Array:
        """Multiply each row's terms by its weight."""
        return terms if self.weights is None else terms * self.weights

    def residuals(self, output: int) -> Array:
        """Return an output's labels minus the offsets, as float64 of shape (rows, 1)."""
        labels = self.labels[:, output if self.labels.shape[1] > 1 else 0, None].astype(np.float64)
        return labels if self.offsets is None else labels - self.offsets


@dataclass(frozen=True)
class Sums:
    """Computes order-independent sums on a back end, and reduces them over the workers."""

    backend: Backend
    collective: Collective

    def slices(self, block: BinnedRows, width: int = 1) -> Iterator[tuple[slice, Targets]]:
        """Yield slices of a block's rows with their targets, sized for work on `width` values of each row."""
        step = max(1, self.backend.traits.values_per_slice // width)
        for rows in (slice(first, first + step) for first in range(0, block.rows, step)):
            arrays = (block.labels, block.weights, block.offsets, block.exact_offsets, block.true_labels)
            yield rows, Targets(*(_slice_as_matrix(array, rows) for array in arrays))

    def targets(self, blocks: list[BinnedRows]) -> Iterator[Targets]:
        """Yield the targets of all blocks, a slice at a time."""
        return (targets for block in blocks for _, targets in self.slices(block))

    def accumulate(self, parts: Iterable[Sequence[Array]], count: int) -> Array:
        """Accumulate `count` sums over all workers.

        Each part has one array of float64 terms for each sum. Returns int64 buckets of shape (count, SUM_BUCKETS) on
        the device, which `totals_of` turns into floats.
        """
        sums = self.backend.xp.zeros((count, SUM_BUCKETS), np.int64)
        for part in parts:
            for terms, buckets in zip(part, sums, strict=True):
                self.backend.losses.add_terms(terms.ravel(), buckets)
        self.collective.sum(sums)
        return sums

    def weighted(
        self, blocks: list[BinnedRows], terms_of: Callable[[Targets], Sequence[Array]], count: int
    ) -> list[float]:
        """Return the weighted sums, over all rows, of the `count` arrays of terms that `terms_of` gives."""
        parts = (list(map(rows.weigh, terms_of(rows))) for rows in self.targets(blocks))
        return totals_of(to_host(self.accumulate(parts, count)))

    def total_weight(self, blocks: list[BinnedRows]) -> float:
        """Return the sum of all rows' weights."""
        return self.weighted(blocks, lambda rows: [self.backend.xp.ones((len(rows.labels), 1))], 1)[0]


def _slice_as_matrix(array: Array | None, rows: slice) -> Array:
    return None if array is None else array[rows] if array.ndim > 1 else array[rows, None]


def totals_of(sums: np.ndarray) -> list[float]:
    """Convert the buckets from `Sums.accumulate`, copied to the host, to one float for each sum."""
    return [math.fsum(math.ldexp(int(row[index]), _EXPONENTS[index]) for index in np.flatnonzero(row)) for row in sums]
