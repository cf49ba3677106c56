"""Pairs up the rows of a sample that are equal in some columns, and compares their labels. There is no CUDA twin."""

from collections.abc import Iterable

import numpy as np
from numpy import int64, ndarray, uint64

from spark_gbdt.backends.cpu.random_bits import mixed
from spark_gbdt.backends.cpu.runtime.intrinsics import flat
from spark_gbdt.backends.cpu.runtime.kernel import kernel


def compare_pairs(columns: Iterable[ndarray], outcomes: ndarray, expected: ndarray, max_rows: int) -> tuple[int, int]:
    """Return the sums of the squared differences of `outcomes`, and of `expected`, over pairs of equal rows.

    The pairs are those of `copies.pairs.pair_rows`, but are not stored. `outcomes` is int64 (outcomes, rows).
    """
    packed, sums = np.zeros(len(expected), uint64), np.zeros(2, int64)
    for column in columns:
        add_to_hashes(column.view(np.uint32), packed)
    bits = len(packed).bit_length()
    append_rows(packed, bits)
    packed.sort()
    add_pairs(packed, bits, max_rows, outcomes, expected, sums)
    return int(sums[0]), int(sums[1])


@kernel
def add_to_hashes(words: ndarray, hashes: ndarray) -> None:
    """Mix a column into the hashes. It has one or two uint32 for each row, so that both widths share one variant."""
    if len(words) == len(hashes):
        for row in range(len(hashes)):
            hashes[row] = mixed(hashes[row] + uint64(words[row]))
    else:
        values = flat(words, uint64)
        for row in range(len(hashes)):
            hashes[row] = mixed(hashes[row] + values[row])


@kernel
def append_rows(hashes: ndarray, bits: int) -> None:
    """Shift each hash, and put its row's number in the lowest bits."""
    for row in range(len(hashes)):
        hashes[row] = (hashes[row] << uint64(bits)) | uint64(row)


@kernel
def add_pairs(packed: ndarray, bits: int, max_rows: int, outcomes: ndarray, expected: ndarray, sums: ndarray) -> None:
    """Add to `sums` the terms of the neighbours in each run of at most `max_rows` equal hashes."""
    row_bits, start = (uint64(1) << uint64(bits)) - uint64(1), 0
    for end in range(1, len(packed) + 1):
        if end == len(packed) or (packed[end] ^ packed[start]) > row_bits:
            if end - start <= max_rows:
                for place in range(start + 1, end):
                    left, right = packed[place - 1] & row_bits, packed[place] & row_bits
                    for outcome in range(len(outcomes)):
                        difference = outcomes[outcome, left] - outcomes[outcome, right]
                        sums[0] += difference * difference
                    sums[1] += expected[left] + expected[right]
            start = end


KERNELS = (add_to_hashes, append_rows, add_pairs)
