"""Measures how much of the residuals the target statistics of a feature combination explain.

The inputs are category codes, (features, rows), and residuals, (outcomes, rows). One thread adds the rows in order, so
every machine gets the same result. There is no CUDA twin.
"""

import numpy as np
from numpy import ndarray, uint64

from spark_gbdt.backends.cpu.random_bits import mixed
from spark_gbdt.backends.cpu.runtime.intrinsics import prefetch, square_root
from spark_gbdt.backends.cpu.runtime.jit import helper
from spark_gbdt.backends.cpu.runtime.kernel import kernel

_PRIOR = 4.0  # the prior's weight, in rows; residuals are noisier than labels
_MIN_SPREAD = 1e-9
_AHEAD = 16  # how many rows ahead the hash table is prefetched


def find_groups(codes: ndarray, members: ndarray) -> tuple[ndarray, int]:
    """Return each row's number among the distinct combinations of `members`, and how many of those there are."""
    rows = codes.shape[1]
    groups, table = np.empty(rows, np.uint32), np.zeros(1 << (2 * rows - 1).bit_length(), uint64)
    return groups, number_groups(codes, members, np.zeros(rows + _AHEAD, uint64), table, groups)


def explain(groups: ndarray, group_count: int, weights: ndarray, residuals: ndarray, subtracts: bool) -> float:
    """Return the mean gain over the outcomes, in units of a row's variance, for the result of `find_groups`.

    The gain is that of regressing the residuals on the ordered target mean, and then on the rarity. If `subtracts` is
    true, that fit is subtracted from `residuals`. `weights` must have a mean of 1.
    """
    by_group, gain = (np.zeros(group_count), np.zeros((group_count, 2))), np.zeros(1)
    add_gains(groups, weights, residuals, *by_group, np.empty(len(groups) if subtracts else 0), gain)
    return float(gain[0] / len(residuals))


@kernel
def number_groups(codes: ndarray, members: ndarray, keys: ndarray, table: ndarray, groups: ndarray) -> int:
    """Number the distinct combinations of `members` by first appearance. Write each row's number, and return the count.

    `keys` and `table` are zeroed scratch. The table's length is a power of two, and at least twice the rows.
    """
    rows, group_count = codes.shape[1], 0
    for member in members:
        for row in range(rows):
            keys[row] = mixed(keys[row] + uint64(codes[member, row]))
    # This hash table uses linear probing from a key's low half. An entry holds the key's high half, and 1 + its group.
    mask, low = uint64(len(table) - 1), uint64(2**32 - 1)
    for row in range(rows):
        prefetch(table, keys[row + _AHEAD] & mask)
        slot = keys[row] & mask
        while table[slot] and (table[slot] ^ keys[row]) > low:
            slot = (slot + uint64(1)) & mask
        if not table[slot]:
            group_count += 1
            table[slot] = (keys[row] & ~low) | uint64(group_count)
        groups[row] = (table[slot] & low) - uint64(1)
    return group_count


@helper
def _compute_rarities(groups: ndarray, weights: ndarray, sums: ndarray, rarities: ndarray) -> float:
    """Write each group's rarity, 1 / sqrt(rows) minus its weighted mean, and return their weighted sum of squares."""
    for row in range(len(groups)):
        sums[groups[row], 0] += 1
        sums[groups[row], 1] += weights[row]
    mean = spread = 0.0
    for group in range(len(sums)):
        rarities[group] = 1 / square_root(sums[group, 0])
        mean += sums[group, 1] * rarities[group] / len(groups)
    for group in range(len(sums)):
        rarities[group] -= mean
        spread += sums[group, 1] * rarities[group] * rarities[group]
    return spread


@kernel
def add_gains(
    groups: ndarray,
    weights: ndarray,
    residuals: ndarray,
    rarities: ndarray,
    sums: ndarray,
    means: ndarray,
    gain: ndarray,
) -> None:
    """Add each outcome's gain to `gain[0]`, and subtract its fit from `residuals` unless `means` is empty.

    `rarities` and `sums` are zeroed scratch for each group, and `means` is scratch for each row.
    """
    spread = _compute_rarities(groups, weights, sums, rarities)
    for outcome in residuals:
        for group in range(len(sums)):
            sums[group, 0] = sums[group, 1] = 0.0
        variance = mean_dot = mean_squares = rarity_dot = overlap = 0.0
        for row in range(len(groups)):
            group, weight = groups[row], weights[row]
            mean, term = sums[group, 0] / (sums[group, 1] + _PRIOR), weight * outcome[row]
            sums[group, 0] += term
            sums[group, 1] += weight
            variance, mean_dot = variance + term * term, mean_dot + term * mean
            mean_squares += weight * mean * mean
            rarity_dot, overlap = rarity_dot + term * rarities[group], overlap + weight * mean * rarities[group]
            if len(means):
                means[row] = mean
        step = mean_dot / mean_squares if mean_dot > 0 and mean_squares > 0 else 0.0
        rarity_dot -= min(step, 1.0) * overlap
        rarity_step = rarity_dot / spread if spread > _MIN_SPREAD * len(groups) else 0.0
        if variance > 0:
            gain[0] += (step * mean_dot + rarity_step * rarity_dot) * len(groups) / variance
        for row in range(len(means)):
            outcome[row] -= min(step, 1.0) * means[row] + rarity_step * rarities[groups[row]]
