"""Groups rows by combinations of categories, and measures how much of the residuals their target statistics explain.

Sums over rows are added in an order that depends only on the rows' positions. So every machine gets the same result,
and so do two combinations that group the rows alike. There is no CUDA twin.
"""

from typing import NamedTuple

import numpy as np
from numpy import float64, int64, ndarray, uint32, uint64

from spark_gbdt.backends.cpu.runtime.intrinsics import flat, scratch, square_root, stay_scalar
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import kernel

_PRIOR = 4.0  # the prior's weight, in rows; residuals are noisier than labels
_MIN_SPREAD = 1e-9
_TILE = 128
_RARITY_SCALE = 2.0**32
_STARTS_GROUP = 2**31  # marks a row's number in the result of `sort_by_group`
_FIRST_GROUP = 2  # 0 stands for all rows that are alone, and 1 takes what they write, so that no loop needs a branch


class Grouping(NamedTuple):
    """The rows that share their values. A row that is alone has the group 0, which keeps tables by group small."""

    groups: ndarray  # uint32 (rows,)
    sizes: ndarray  # uint32, the rows of each group

    def count_values(self) -> int:
        """Return the number of distinct values."""
        return int(self.sizes[0]) + len(self.sizes) - _FIRST_GROUP


class Workspace:
    """One thread's memory, which serves many combinations because fresh pages cost more than the work on them."""

    def __init__(self, rows: int) -> None:
        most_groups = rows // 2 + _FIRST_GROUP + 1
        self._groups, self._sizes = np.empty(rows, uint32), np.empty(most_groups, uint32)
        self._by_group, self._means = np.empty((most_groups, 3)), np.empty(rows)

    def combine(self, ordered: ndarray, other: Grouping) -> Grouping:
        """Split the groups of `ordered`, from `sort_by_group`, by `other`. The next call overwrites the result."""
        latest, by_place = self._by_group.reshape(-1).view(np.uint32), self._means.view(np.uint32).reshape(2, -1)
        count = split_groups(ordered, other.groups, latest[: len(other.sizes)], by_place, self._groups, self._sizes)
        return Grouping(self._groups, self._sizes[:count])

    def explain(self, grouping: Grouping, weights: ndarray, residuals: ndarray, subtracts: bool) -> float:
        """Return the mean gain over the outcomes, in units of a row's variance. `residuals` is (outcomes, rows).

        The gain is that of regressing the residuals on the ordered target mean, and then on the rarity. If `subtracts`
        is true, that fit is subtracted from `residuals`. `weights` must have a mean of 1.
        """
        gain = np.zeros(1)
        add_gains(*grouping, weights, residuals, self._by_group, self._means[: None if subtracts else 0], gain)
        return float(gain[0] / len(residuals))


def group_by_code(codes: ndarray, unseen_code: int) -> Grouping:
    """Group rows by one feature's int32 codes. Those with `unseen_code` share no category, so each is alone."""
    groups, sizes = np.empty(len(codes), uint32), np.empty(len(codes) // 2 + _FIRST_GROUP, uint32)
    return Grouping(groups, sizes[: number_codes(codes, unseen_code, np.zeros(unseen_code + 2, uint32), groups, sizes)])


def sort_by_group(grouping: Grouping) -> ndarray:
    """Return the rows that are not alone, group by group, with a mark on the first of each."""
    ordered = np.empty(len(grouping.groups) - int(grouping.sizes[0]) + 1, uint32)
    place_rows(*grouping, np.empty(len(grouping.sizes), uint32), ordered)
    return ordered[:-1]


@kernel
def number_codes(codes: ndarray, unseen_code: int, by_code: ndarray, groups: ndarray, sizes: ndarray) -> int:
    """Write the arrays of a `Grouping`, and return the length of `sizes`. `by_code` is zeroed scratch."""
    for row in range(len(codes)):
        by_code[uint32(codes[row])] += 1
    by_code[unseen_code] = 0
    count, alone = _FIRST_GROUP, len(codes)
    for code in range(len(by_code)):
        size, by_code[code] = by_code[code], 0
        if size > 1:
            by_code[code], sizes[count] = count, size
            count, alone = count + 1, alone - size
    sizes[0], sizes[1] = alone, 0
    for row in range(len(codes)):
        stay_scalar()
        groups[row] = by_code[uint32(codes[row])]
    return count


@kernel
def place_rows(groups: ndarray, sizes: ndarray, places: ndarray, ordered: ndarray) -> None:
    """Do the counting sort of `sort_by_group`. The last item of `ordered` takes the rows that are alone."""
    end = 0
    for group in range(_FIRST_GROUP, len(sizes)):
        places[group] = end
        end += sizes[group]
    places[0] = end
    for row in range(len(groups)):
        group = groups[row]
        ordered[places[group]] = row
        places[group] += uint32(group != 0)
    for group in range(_FIRST_GROUP, len(sizes)):
        ordered[places[group] - sizes[group]] |= uint32(_STARTS_GROUP)


@kernel
def split_groups(
    ordered: ndarray, others: ndarray, latest: ndarray, by_place: ndarray, groups: ndarray, sizes: ndarray
) -> int:
    """Write the arrays of a `Grouping`, and return the length of `sizes`. `latest` and `by_place` are scratch.

    A place is a position in `ordered`. The steps have loops of their own and no branches, since the rows are random.
    """
    firsts, numbers, row_bits = by_place[0], by_place[1], uint32(_STARTS_GROUP - 1)
    for place in range(len(ordered)):
        stay_scalar()
        firsts[place], numbers[place] = others[ordered[place] & row_bits], 0
    for other in range(len(latest)):
        latest[other] = 0
    # Find each new group's first place. Places count from 1 here, and `latest` has them by the group of `others`.
    start = uint32(0)
    for place in range(len(ordered)):
        own, other = uint32(place + 1), firsts[place]
        start = max(start, uint32(own * (ordered[place] >> uint32(31))))
        first = uint32(own ^ ((own ^ latest[other]) & (uint32(0) - uint32(latest[other] >= start))))
        latest[max(other, uint32(1))], firsts[place] = first, first - uint32(1)
    for place in range(len(ordered)):
        numbers[firsts[place]] += uint32(1)
    count, shared = uint64(_FIRST_GROUP), uint64(0)
    for place in range(len(ordered)):  # replace each size with the group's number
        size, is_shared = numbers[place], uint64(numbers[place] > uint32(1))
        sizes[count], numbers[place] = size, count * is_shared
        count, shared = count + is_shared, shared + size * is_shared
    sizes[0], sizes[1] = uint64(len(groups)) - shared, 0
    for row in range(len(groups)):
        groups[row] = 0
    for place in range(len(ordered)):
        stay_scalar()
        groups[ordered[place] & row_bits] = numbers[firsts[place]]
    return int(int64(count))


@helper
def _write_rarities(sizes: ndarray, rows: int, by_group: ndarray) -> None:
    """Write each group's rarity, 1 / sqrt(rows), less roughly its mean, so that its squares lose no digits."""
    by_group[0, 2], total = 1.0, int64(sizes[0] * _RARITY_SCALE)
    for group in range(_FIRST_GROUP, len(sizes)):
        by_group[group, 2] = 1 / square_root(float64(sizes[group]))
        total += sizes[group] * int64(by_group[group, 2] * _RARITY_SCALE)
    center = total / _RARITY_SCALE / rows
    by_group[1, 2] = 0.0
    for group in range(len(sizes)):
        by_group[group, 2] -= center


@helper
def _add_rows(
    groups: ndarray, weights: ndarray, outcome: ndarray, by_group: ndarray, means: ndarray, totals: ndarray
) -> None:
    """Write the nine weighted sums that a regression needs, and each row's ordered mean unless `means` is empty.

    Each position in a tile has sums of its own, so that the arithmetic is vectorised alike on every machine.
    """
    tile, sums = scratch((3, _TILE), float64), scratch((9, _TILE), float64)
    items, one = flat(by_group, float64), uint64(1)
    for index in range(9):
        for at in range(_TILE):
            sums[index, at] = 0.0
    for first in range(0, len(groups), _TILE):
        start, rows = uint64(first), uint64(min(_TILE, len(groups) - first))
        for at in range(rows):
            source, weight = uint64(groups[start + at]) * uint64(3), weights[start + at]
            total, weight_sum, target = items[source], items[source + one], max(source, uint64(3))
            tile[0, at], tile[1, at], tile[2, at] = total, weight_sum, items[source + uint64(2)]
            items[target], items[target + one] = total + weight * outcome[start + at], weight_sum + weight
        for at in range(rows):
            weight, mean, rarity = weights[start + at], tile[0, at] / (tile[1, at] + _PRIOR), tile[2, at]
            term = weight * outcome[start + at]
            sums[0, at] += term * term
            sums[1, at] += term * mean
            sums[2, at] += weight * mean * mean
            sums[3, at] += term * rarity
            sums[4, at] += weight * mean * rarity
            sums[5, at] += weight * rarity * rarity
            sums[6, at] += term
            sums[7, at] += weight * mean
            sums[8, at] += weight * rarity
        if len(means):
            for at in range(rows):
                means[start + at] = tile[0, at] / (tile[1, at] + _PRIOR)
    for index in range(9):
        totals[index] = 0.0
        for at in range(_TILE):
            totals[index] += sums[index, at]


@kernel
def add_gains(
    groups: ndarray,
    sizes: ndarray,
    weights: ndarray,
    residuals: ndarray,
    by_group: ndarray,
    means: ndarray,
    gain: ndarray,
) -> None:
    """Add each outcome's gain to `gain[0]`, and subtract its fit from `residuals` unless `means` is empty.

    `by_group` is scratch for each group's sum, weight and rarity, and `means` is scratch for each row.
    """
    rows, totals = len(groups), scratch((9,), float64)
    _write_rarities(sizes, rows, by_group)
    for index in range(len(residuals)):
        outcome = residuals[index]  # unlike an iterator's, this view is known to be contiguous
        for group in range(len(sizes)):
            by_group[group, 0] = by_group[group, 1] = 0.0
        _add_rows(groups, weights, outcome, by_group, means, totals)
        variance, mean_dot, mean_squares, center = totals[0], totals[1], totals[2], totals[8] / rows
        rarity_dot, overlap = totals[3] - center * totals[6], totals[4] - center * totals[7]
        spread = totals[5] - center * totals[8]
        step = mean_dot / mean_squares if mean_dot > 0 and mean_squares > 0 else 0.0
        rarity_dot -= min(step, 1.0) * overlap
        rarity_step = rarity_dot / spread if spread > _MIN_SPREAD * rows else 0.0
        if variance > 0:
            gain[0] += (step * mean_dot + rarity_step * rarity_dot) * rows / variance
        for row in range(len(means)):
            stay_scalar()
            outcome[row] -= min(step, 1.0) * means[row] + rarity_step * (by_group[groups[row], 2] - center)


KERNELS = (number_codes, place_rows, add_gains, split_groups)
