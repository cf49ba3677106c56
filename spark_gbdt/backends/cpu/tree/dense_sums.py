"""Adds a list of rows to the histograms of one group of dense columns. This is where a fit spends most of its time.

The rows' bins and gradients are gathered into a tile, which is added in passes over as many columns as fit the
first-level cache. The additions leave the memory bus idle, so the passes prefetch the next tile.

A tile is narrow if every sum of its gradients, and of its Hessians, fits 32 bits. A bin is then one 64-bit word, in
which one addition updates both sums, and the words are added to the int64 histogram after the pass. That halves the
memory of the bins and the instructions for each. Other tiles are wide, and go straight to the histogram.
"""

from typing import Any

from numpy import int32, int64, ndarray, uint8, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import add_pair, copy_16_bytes, flat, prefetch, scratch, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.records import BINS

_TILE = 2048
_PADDED_TILE = _TILE + 4  # the padding keeps the two halves of a row from sharing a cache set
_TILE_STEP = 256  # a tile grows by this many rows at a time
_MIN_NARROW_ROWS = 512  # fewer rows do not repay clearing the words and adding them to the histogram
_HALF_ROW = 16  # a tile stores this many bytes of a row together, and a narrow pass takes them all
_WORDS = _HALF_ROW * BINS
_PREFETCH_ROWS = 96
_HALF_WORD = uint64(32)


@inlined
def _gather(source: Any, first: int, end: int, halves: ndarray, pairs: ndarray) -> None:
    """Copy the bins of the rows at `first:end` of the list to `halves`, and the gradient and Hessian to `pairs`."""
    bins, width, gradients, rows = source
    ahead, target = rows[min(_PREFETCH_ROWS, len(rows) - end) :], flat(halves, uint8)
    for index in range(uint64(first), uint64(end)):
        stay_scalar()
        row, later = uint32(rows[index]), uint32(ahead[index])
        prefetch(bins, later * width)
        prefetch(gradients, later)
        pairs[index] = gradients[row]
        copy_16_bytes(bins, row * width, target, index * uint64(_HALF_ROW))
        if width > _HALF_ROW:
            second = (index + uint64(_PADDED_TILE)) * uint64(_HALF_ROW)
            copy_16_bytes(bins, row * width + uint64(_HALF_ROW), target, second)


@inlined
def _fill_tile(source: Any, most: int, halves: ndarray, pairs: ndarray) -> tuple[int, bool]:
    """Gather a tile of up to `most` rows. Return its size, and whether it is narrow."""
    count, fitting, magnitudes, total, hessians = 0, 0, int64(0), int64(0), int64(0)
    while count < most:
        step, added = min(_TILE_STEP, most - count), pairs[count:]
        _gather(source, count, count + step, halves, pairs)
        for index in range(step if fitting == count and most >= _MIN_NARROW_ROWS else 0):
            gradient = int64(int32(added[index]))
            magnitudes, total = magnitudes + abs(gradient), total + gradient
            hessians += int64(added[index] >> _HALF_WORD)  # none is negative
        count += step
        # The first term is twice the larger of the sums of the positive and of the negative gradients.
        if max(magnitudes + abs(total), hessians) < 1 << 32:
            fitting = count
        elif fitting >= _MIN_NARROW_ROWS:
            break
    return (fitting, True) if fitting >= _MIN_NARROW_ROWS else (count, False)


@inlined
def _select_for_pass(tile: Any, first: int) -> tuple[Any, ...]:
    """Return the arrays of the pass from column `first` on: the bins and pairs to add, and what to prefetch.

    That is a byte array, the number of its bytes for each row, and the rows.
    """
    halves, pairs, (next_bins, width, gradients, next_rows) = tile
    wanted, stride = (flat(gradients, uint8), uint64(8)) if first >= _HALF_ROW else (next_bins, width)
    return flat(halves[first >> 4], uint8)[first & 15 :], pairs, wanted, stride, next_rows


@inlined
def _add_words(tile: Any, first: int, columns: int, words: ndarray) -> None:
    """Add a narrow tile to the words of `columns` columns from `first` on, and of one more if their number is odd."""
    bins, pairs, wanted, stride, next_rows = _select_for_pass(tile, first)
    for index in range(len(pairs)):
        prefetch(wanted, uint32(next_rows[index]) * stride)
        pair = (pairs[index] << _HALF_WORD) | (pairs[index] >> _HALF_WORD)  # a negative low half would borrow
        for column in range(_HALF_ROW):
            words[uint64(column * BINS) + bins[_HALF_ROW * index + column]] += pair
            if column & 1 and column + 1 >= columns:
                break


@inlined
def _add_narrow(tile: Any, offsets: ndarray, out: ndarray) -> None:
    """Add a narrow tile to the histogram `out`."""
    words = scratch((_WORDS,), uint64)
    for first in range(0, len(offsets) - 1, _HALF_ROW):
        columns = min(_HALF_ROW, len(offsets) - 1 - first)
        for index in range(columns * BINS):
            words[index] = 0
        if columns == _HALF_ROW:  # with a constant, the loop over the columns has no tests
            _add_words(tile, first, _HALF_ROW, words)
        else:
            _add_words(tile, first, columns, words)
        for column in range(columns):
            by_bin, sums = words[column * BINS :], flat(out[offsets[first + column] :], int64)
            for index in range(offsets[first + column + 1] - offsets[first + column]):
                sums[2 * index] += int64(by_bin[index]) >> 32
                sums[2 * index + 1] += int64(uint32(by_bin[index]))


@inlined
def _add_columns(tile: Any, first: int, by_column: tuple[ndarray, ...]) -> None:
    """Add a tile to the histograms `by_column` of the columns from `first` on, with one 128-bit addition for each."""
    bins, pairs, wanted, stride, next_rows = _select_for_pass(tile, first)
    values = flat(pairs, int32)
    for index in range(len(pairs)):
        stay_scalar()
        prefetch(wanted, uint32(next_rows[index]) * stride)
        position, gradient, hessian = _HALF_ROW * index, values[2 * index], values[2 * index + 1]
        for sums in by_column:
            add_pair(sums, 2 * int64(bins[uint64(position)]), gradient, hessian)
            position += 1


@inlined
def _add_wide(tile: Any, offsets: ndarray, out: ndarray) -> None:
    """Add any tile to the histogram `out`, up to eight columns in a pass."""
    columns = len(offsets) - 1
    for first in range(0, columns & ~7, 8):
        low = (out[offsets[first]], out[offsets[first + 1]], out[offsets[first + 2]], out[offsets[first + 3]])
        high = (out[offsets[first + 4]], out[offsets[first + 5]], out[offsets[first + 6]], out[offsets[first + 7]])
        _add_columns(tile, first, low + high)
    if columns & 4:
        first = columns & ~7
        four = (out[offsets[first]], out[offsets[first + 1]], out[offsets[first + 2]], out[offsets[first + 3]])
        _add_columns(tile, first, four)
    if columns & 2:
        first = columns & ~3
        _add_columns(tile, first, (out[offsets[first]], out[offsets[first + 1]]))
    if columns & 1:
        _add_columns(tile, columns - 1, (out[offsets[columns - 1]],))


@helper
def add_rows(
    grouped_bins: ndarray,
    group: int,
    gradients: ndarray,
    order: ndarray,
    span: tuple[int, int],
    offsets: ndarray,
    out: ndarray,
    first_bin: int,
) -> None:
    """Add the rows in `span` of `order` to the histogram `out`, (layers, bins, 2), from `first_bin` on.

    `offsets` has the first bin of each of the group's byte slots, and then the end of the last. A second layer counts
    the rows. The rest of `order` is only used to prefetch, and may hold anything.
    """
    halves, pairs = scratch((2, _PADDED_TILE, _HALF_ROW), uint8), scratch((_TILE,), uint64)
    width, words, (position, end) = uint64(grouped_bins.shape[2]), flat(gradients, uint64), span
    while position < end:
        source = (flat(grouped_bins[group], uint8), width, words, order[position:])
        size, is_narrow = _fill_tile(source, min(end - position, _TILE), halves, pairs)
        position += size
        # After these rows come the same ones in the next group, or else those of the next node in the first.
        next_group = group if position < end else (group + 1) % len(grouped_bins)
        next_position = min(span[0] if next_group > group else position, len(order) - size)
        following = (flat(grouped_bins[next_group], uint8), width, words, order[next_position:])
        for layer in range(len(out)):
            for index in range(size * layer):
                pairs[index] = 1
            if is_narrow:
                _add_narrow((halves, pairs[:size], following), offsets, out[layer, first_bin:])
            else:
                _add_wide((halves, pairs[:size], following), offsets, out[layer, first_bin:])
