"""Converts gradients to fixed point, and sums them into histograms. The CUDA twin is histograms.cu.

The inputs are bins of shape (groups, rows, group width), int32 gradients and Hessians of shape (rows, 2), and each
node's list of rows. The output is the int64 histogram pool, (histograms, layers, bins, 2). The work is ordered by node,
column group and row, and each task takes an equal range of it.
"""

import numpy as np
from numpy import int32, int64, ndarray

from spark_gbdt.backends.cpu.runtime.intrinsics import add_pair, bits_of, flat, scratch, share, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import kernel, parallel
from spark_gbdt.backends.cpu.tree.dense_sums import add_rows
from spark_gbdt.backends.records import BINS, COLUMNS_PER_SLOT

GROUP_BINS = 32 * BINS  # the maximum number of bins in one group of byte slots
_HALF_BINS = 16  # the number of values that half a byte can take
_CLEARING_COST = 128  # clearing a histogram costs about as much as adding this many rows to it


@parallel
def start_rows(task: int, tasks: int, trees: ndarray, gradients: ndarray, order: ndarray) -> None:
    """Overwrite float32 gradients with fixed-point int32, and list every row in `order` unless that is empty."""
    begin, end = share(task, tasks, len(gradients))
    gradient_scale, hessian_scale = np.float32(trees[0].gradient_scale), np.float32(trees[0].hessian_scale)
    pairs, task_order = gradients[begin:end], order[begin:end]
    integers = flat(pairs, int32)
    for row in range(len(pairs)):
        gradient, hessian = pairs[row, 0], pairs[row, 1]
        integers[2 * row] = int32(np.rint(gradient * gradient_scale))
        min_hessian = int32(bits_of(hessian) > 0)  # a positive Hessian must not round to 0
        integers[2 * row + 1] = max(int32(np.rint(hessian * hessian_scale)), min_hessian)
    for row in range(len(task_order)):
        task_order[row] = begin + row


@helper
def clear(sums: ndarray) -> None:
    """Set a contiguous int64 array to zero."""
    counters = flat(sums, int64)
    for index in range(len(counters)):
        counters[index] = 0


@helper
def totals_of(sums: ndarray) -> tuple[int, int]:
    """Return the gradient and Hessian totals of a histogram of shape (bins, 2)."""
    gradients = hessians = 0
    for bin_index in range(len(sums)):
        gradients, hessians = gradients + sums[bin_index, 0], hessians + sums[bin_index, 1]
    return gradients, hessians


@helper
def batch_items(trees: ndarray) -> int:
    """Return the number of items (sibling pairs or single nodes) in the current node batch."""
    return trees[0].batch_size // trees[0].members


@helper
def built_node(trees: ndarray, nodes: ndarray, first_histogram: int, item: int) -> int:
    """Return the index of the item's node whose histogram is built from rows, rather than by subtraction."""
    first = trees[0].batch_first + trees[0].members * item
    return first + (nodes[first].histogram != first_histogram + item)


@kernel
def plan(trees: ndarray, nodes: ndarray, first_histogram: int, ranges: ndarray, work: ndarray) -> int:
    """Write the cumulative work of the items to `work`, in rows, and return the total."""
    work[0] = 0
    for item in range(batch_items(trees)):
        node = built_node(trees, nodes, first_histogram, item)
        work[item + 1] = work[item] + ranges[node, 1] - ranges[node, 0] + _CLEARING_COST
    return work[batch_items(trees)]


@helper
def _add_sums(source: ndarray, target: ndarray) -> None:
    """Add the start of `source` to all of `target`."""
    added, counters = flat(source, int64), flat(target, int64)
    for index in range(len(counters)):
        counters[index] += added[index]


@helper
def _fold(sums: ndarray, lows: ndarray, highs: ndarray) -> None:
    """Reduce sums by byte value to sums by its low and its high half, which are far fewer to divide among columns."""
    clear(lows)
    for high in range(_HALF_BINS):
        sums_with_high = sums[_HALF_BINS * high :][:_HALF_BINS]
        _add_sums(sums_with_high, lows)
        highs[high, 0], highs[high, 1] = totals_of(sums_with_high)


@helper
def _unpack(joint: ndarray, slot_bits: ndarray, bounds: ndarray, out: ndarray) -> None:
    """Add sums by byte value to the bins of the columns that share each byte. `out` starts at the first column."""
    halves = scratch((2, _HALF_BINS, 2), int64)
    for byte_slot in range(len(slot_bits)):
        bits, sums = slot_bits[byte_slot], joint[byte_slot * BINS :]
        member_bounds = bounds[COLUMNS_PER_SLOT * byte_slot :]
        if bits == 8:
            _add_sums(sums, out[member_bounds[0] - bounds[0] : member_bounds[1] - bounds[0]])
            continue
        _fold(sums, halves[0], halves[1])
        for member in range(8 // bits):
            half, shift = halves[(member * bits) >> 2], (member * bits) & 3
            first, count = member_bounds[member] - bounds[0], member_bounds[member + 1] - member_bounds[member]
            for value in range(_HALF_BINS):
                bin_index = (value >> shift) & ((1 << bits) - 1)
                if bin_index < count:
                    add_pair(out, 2 * (first + bin_index), half[value, 0], half[value, 1])


@parallel
def build(
    task: int,
    tasks: int,
    grouped_bins: ndarray,
    work: ndarray,
    gradients: ndarray,
    order: ndarray,
    ranges: ndarray,
    trees: ndarray,
    nodes: ndarray,
    first_histogram: int,
    first_layer: int,
    counts_rows: bool,
    clears: bool,
    dense_offsets: ndarray,
    slot_bits: ndarray | None,
    histograms: ndarray,
    spare: ndarray,
    spare_targets: ndarray,
    joints: ndarray,
) -> None:
    """Build the dense columns' histograms for the node batch. Tasks take equal ranges of all items and groups.

    A task that starts partway through a node's rows sums into its `spare` histogram, and records in `spare_targets`
    where that belongs: the pool index, the first bin and the number of bins. Columns that share a byte are summed as
    one, by that byte's value, in the task's part of `joints`. `slot_bits` is None if there are no such columns.
    """
    groups, width, layers = len(grouped_bins), grouped_bins.shape[2], 1 + counts_rows
    joint, offsets = joints[task], scratch((33,), int64)
    spare_targets[task, 2] = 0
    position, stop = share(task, tasks, work[batch_items(trees)] * groups)
    item = 0
    while position < stop:
        while work[item + 1] * groups <= position:
            item += 1
        span = work[item + 1] - work[item]
        group = (position - work[item] * groups) // span
        skipped = position - work[item] * groups - group * span
        taken = min(span - skipped, stop - position)
        position += taken

        first_byte = group * width
        byte_slots = min(width, len(dense_offsets) // COLUMNS_PER_SLOT - first_byte)
        bounds, is_packed = dense_offsets[COLUMNS_PER_SLOT * first_byte :], False
        if slot_bits is not None:
            is_packed = slot_bits[first_byte + byte_slots - 1] < 8
        first_bin, bins = bounds[0], bounds[COLUMNS_PER_SLOT * byte_slots] - bounds[0]
        if skipped:
            spare_targets[task, 0], spare_targets[task, 1], spare_targets[task, 2] = (
                first_histogram + item,
                first_bin,
                bins,
            )
        for index in range(byte_slots + 1):
            stay_scalar()
            offsets[index] = index * BINS if is_packed else bounds[COLUMNS_PER_SLOT * index] - first_bin
        node = built_node(trees, nodes, first_histogram, item)
        begin = ranges[node, 0] + skipped
        end = min(begin + taken, ranges[node, 1])
        out, out_bin = (
            (spare[task], int32(0)) if skipped else (histograms[first_histogram + item, first_layer:], first_bin)
        )
        for layer in range(layers):
            if skipped or clears:
                clear(out[layer, out_bin : out_bin + bins])
            if is_packed:
                clear(joint[layer, : byte_slots * BINS])
        sums, sums_bin = (joint, int32(0)) if is_packed else (out, out_bin)
        rows = (grouped_bins, group, gradients, order, (begin, end))
        add_rows(*rows, offsets[: byte_slots + 1], sums[:layers], sums_bin)
        if slot_bits is not None:
            for layer in range(layers * is_packed):
                _unpack(joint[layer], slot_bits[first_byte:][:byte_slots], bounds, out[layer, out_bin:])


@parallel
def add_spares(
    task: int, tasks: int, spare: ndarray, spare_targets: ndarray, first_layer: int, histograms: ndarray
) -> None:
    """Add the spare histograms of `build` to the pool.

    Spares of one group cover the same bins, and a task takes the same range of each, so no two tasks write one bin.
    """
    for index in range(len(spare_targets)):
        histogram, first_bin = spare_targets[index, 0], spare_targets[index, 1]
        begin, end = share(task, tasks, spare_targets[index, 2])
        for layer in range(spare.shape[1] if begin < end else 0):
            _add_sums(
                spare[index, layer, begin:],
                histograms[histogram, first_layer + layer, first_bin + begin : first_bin + end],
            )
