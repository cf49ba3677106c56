"""Fixed-point gradients, and their sums by bin."""

import numpy as np
from numpy import int32, int64, ndarray, uint64

from spark_gbdt.cpu.intrinsics import add_pair, bits_of, borrowed, kernel, prefetch, share

_TILE = 2048
_PREFETCH_ROWS = 24
_CLEARING_COST = 128  # clearing a histogram costs about as much as adding this many rows to it


@kernel
def start_rows(task: int, tasks: int, trees: ndarray, gradients: ndarray, order: ndarray) -> None:
    """List the root's rows, and overwrite float32 gradients with their int32 forms. A positive Hessian stays so."""
    begin, end = share(task, tasks, len(gradients))
    gradient_scale, hessian_scale = np.float32(trees[0].gradient_scale), np.float32(trees[0].hessian_scale)
    pairs, own_order = gradients[begin:end], order[begin:end]
    integers = pairs.view(int32)
    for row in range(len(pairs)):
        gradient, hessian = pairs[row, 0], pairs[row, 1]
        integers[row, 0] = int32(np.rint(gradient * gradient_scale))
        integers[row, 1] = max(int32(np.rint(hessian * hessian_scale)), int32(bits_of(hessian) > 0))
        own_order[row] = begin + row


@kernel
def built_node(trees: ndarray, nodes: ndarray, first_slot: int, pair: int) -> int:
    left = trees[0].batch_first + 2 * pair
    return left + (nodes[left].slot != first_slot + pair)


@kernel
def plan(trees: ndarray, nodes: ndarray, first_slot: int, ranges: ndarray, work: ndarray) -> int:
    """Lay the pairs' work end to end, and return its total."""
    pairs = (trees[0].batch_size + 1) // 2
    work[0] = 0
    for pair in range(pairs):
        node = built_node(trees, nodes, first_slot, pair)
        work[pair + 1] = work[pair] + ranges[node, 1] - ranges[node, 0] + _CLEARING_COST
    return work[pairs]


@kernel
def _gather(words: ndarray, gradients: ndarray, rows: ndarray, count: int, tile: ndarray, pairs: ndarray) -> None:
    """Copy the first `count` of `rows`, with each word of four bins in a run of its own."""
    width = words.shape[1]
    for place in range(count):
        if place + _PREFETCH_ROWS < len(rows):
            ahead = int64(rows[place + _PREFETCH_ROWS])
            prefetch(words, ahead * width)
            prefetch(gradients, ahead * 2)
        row = uint64(rows[place])
        pairs[place, 0], pairs[place, 1] = gradients[row, 0], gradients[row, 1]
        for word in range(4):
            tile[word, place] = words[row, word]
        if width == 8:
            for word in range(4, 8):
                tile[word, place] = words[row, word]


@kernel
def _add_tile(tile: ndarray, pairs: ndarray, count: int, offsets: ndarray, out: ndarray) -> None:
    """Four columns at a time, so that their histograms fit the first-level cache."""
    for first in range(0, len(offsets), 4):
        words = tile[first >> 2]
        if first + 4 <= len(offsets):
            one, two = out[offsets[first] :], out[offsets[first + 1] :]
            three, four = out[offsets[first + 2] :], out[offsets[first + 3] :]
            for place in range(count):
                word, gradient, hessian = int64(words[place]), pairs[place, 0], pairs[place, 1]
                add_pair(one, 2 * (word & 255), gradient, hessian)
                add_pair(two, 2 * (word >> 8 & 255), gradient, hessian)
                add_pair(three, 2 * (word >> 16 & 255), gradient, hessian)
                add_pair(four, 2 * (word >> 24), gradient, hessian)
            continue
        for column in range(first, len(offsets)):
            one, shift = out[offsets[column] :], 8 * (column - first)
            for place in range(count):
                add_pair(one, 2 * (int64(words[place]) >> shift & 255), pairs[place, 0], pairs[place, 1])


@kernel
def build(
    task: int,
    tasks: int,
    words: ndarray,
    gradients: ndarray,
    order: ndarray,
    ranges: ndarray,
    work: ndarray,
    trees: ndarray,
    nodes: ndarray,
    first_slot: int,
    clears: bool,
    dense_offsets: ndarray,
    histograms: ndarray,
    spare: ndarray,
    spare_targets: ndarray,
) -> None:
    """Tasks take equal parts of the work of all pairs and groups.

    A task that joins a histogram midway sums into its `spare` one, and says in `spare_targets` where that belongs:
    the slot, and the first and last bin.
    """
    words, gradients, histograms = borrowed(words), borrowed(gradients), borrowed(histograms)
    groups, width = len(words), 4 * words.shape[2]
    # The padding keeps the runs from sharing cache sets.
    tile, pairs = np.empty((8, _TILE + 16), np.uint32), np.empty((_TILE, 2), int64)
    pair_count = (trees[0].batch_size + 1) // 2
    at, stop = share(task, tasks, work[pair_count] * groups)
    pair = 0
    while at < stop:
        while work[pair + 1] * groups <= at:
            pair += 1
        span = work[pair + 1] - work[pair]
        group, skipped = divmod(at - work[pair] * groups, span)
        taken = min(span - skipped, stop - at)
        at += taken

        bounds = dense_offsets[group * width : (group + 1) * width + 1]
        offsets, first_bin, end_bin = bounds[:-1], bounds[0], bounds[-1]
        out = histograms[first_slot + pair]
        if skipped:
            out = spare[task]
            spare_targets[task, 0], spare_targets[task, 1], spare_targets[task, 2] = (
                first_slot + pair,
                first_bin,
                end_bin,
            )
        if skipped or clears:
            for plane in range(len(out)):
                out[plane, first_bin:end_bin].reshape(-1)[:] = 0

        node = built_node(trees, nodes, first_slot, pair)
        begin = ranges[node, 0] + skipped
        end = min(begin + taken, ranges[node, 1])
        for first in range(begin, end, _TILE):
            count = min(_TILE, end - first)
            _gather(words[group], gradients, order[first:end], count, tile, pairs)
            _add_tile(tile, pairs, count, offsets, out[0])
            if len(out) > 1:
                for place in range(count):
                    pairs[place, 0], pairs[place, 1] = 1, 0
                _add_tile(tile, pairs, count, offsets, out[1])
