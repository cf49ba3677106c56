"""Computes TreeSHAP values for a tile of rows at once. Its CUDA twin, shap.cu, does the same for one row.

It follows the traversal in a `ShapWalk`, reads a matrix of shape (features, rows), and adds to totals of shape
(outputs, players, rows). Tasks take equal ranges of rows.
"""

from typing import Any

import numpy as np
from numpy import float32, ndarray

from spark_gbdt.backends.cpu.runtime.intrinsics import scratch, share
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import kernel
from spark_gbdt.backends.records import ACROSS, DOWN, FOLLOWS, HAD_STRAYED, SHAP_PARTIAL_SUMS, SHAP_POINTS, STRAYS
from spark_gbdt.backends.state import PackedForest, ShapWalk

_TILE = 64


@inlined
def _select_factor(state: int, follows: float, strays: float, had_strayed: float) -> float:
    """Return the one of three factors that belongs to a row's state."""
    return follows if state == FOLLOWS else strays if state == STRAYS else had_strayed


@inlined
def _decide(node: Any, visit: Any, bits: ndarray, tile: ndarray, states: ndarray, rows: int) -> None:
    """Write each row's state on a split's left edge: FOLLOWS, STRAYS, or HAD_STRAYED at the player's earlier edge."""
    feature, threshold, route, depth, earlier = node.feature, node.threshold, node.route, visit.depth, visit.earlier
    if route > 1:
        for row in range(rows):
            value = tile[feature, row]
            code = int(value) if value == value else 0
            is_listed = value == value and ((bits[(route >> 1) - 1 + (code >> 5)] >> (code & 31)) & 1) == 1
            states[depth, row] = FOLLOWS if is_listed != ((route & 1) == 1) else STRAYS
    else:
        for row in range(rows):
            value = tile[feature, row]
            states[depth, row] = FOLLOWS if (value < threshold) | ((value != value) & (route == 1)) else STRAYS
    for row in range(rows):
        states[depth, row] = states[depth, row] if states[earlier, row] == FOLLOWS else HAD_STRAYED


@inlined
def _enter(factors: ndarray, edge: int, states: ndarray, depth: int, sums: ndarray, value: float, rows: int) -> None:
    """Go down an edge: multiply each row's path products by the edge's factor and by `value`."""
    for point in range(SHAP_POINTS):
        first, second, third = factors[edge, 0, 0, point], factors[edge, 1, 0, point], factors[edge, 2, 0, point]
        for row in range(rows):
            sums[point, row] = sums[point, row] * _select_factor(states[depth, row], first, second, third) * value


@inlined
def _leave(factors: ndarray, edge: int, states: ndarray, depth: int, sums: ndarray, parts: ndarray, rows: int) -> None:
    """Come back up an edge: add to `parts` what the edge's player gets of the subtree's sums."""
    for point in range(SHAP_POINTS):
        first, second, third = factors[edge, 0, 1, point], factors[edge, 1, 1, point], factors[edge, 2, 1, point]
        for row in range(rows):
            parts[depth, row] += sums[point, row] * _select_factor(states[depth, row], first, second, third)


@helper
def _walk(
    visits: ndarray,
    factors: ndarray,
    nodes: ndarray,
    bits: ndarray,
    values: ndarray,
    tile: ndarray,
    rows: int,
    states: ndarray,
    stack: ndarray,
    parts: ndarray,
    partial_sum: ndarray,
) -> None:
    """Traverse one tree for a tile of rows, and add each player's contribution to `partial_sum`.

    On the way down, `sums` holds the path's product. On the way up, it holds the subtree's sum of products times leaf
    values.
    """
    sums = scratch((SHAP_POINTS, _TILE), float32)
    for point in range(SHAP_POINTS):
        for row in range(_TILE):
            sums[point, row] = 1
    for index in range(len(visits)):
        visit = visits[index]
        depth, left, player = visit.depth, visit.left, visit.player
        if visit.move == DOWN:
            _decide(nodes[visit.node], visit, bits, tile, states, rows)
            for point in range(SHAP_POINTS):
                for row in range(rows):
                    stack[depth, point, row], parts[depth, row] = sums[point, row], 0
            _enter(factors, left, states, depth, sums, values[left] if visit.meets_leaf else float32(1), rows)
        elif visit.move == ACROSS:
            _leave(factors, left, states, depth, sums, parts, rows)
            for point in range(SHAP_POINTS):
                for row in range(rows):
                    stack[depth, point, row], sums[point, row] = sums[point, row], stack[depth, point, row]
            for row in range(rows):
                states[depth, row] ^= states[depth, row] != HAD_STRAYED
            _enter(factors, left + 1, states, depth, sums, values[left + 1] if visit.meets_leaf else float32(1), rows)
        else:
            _leave(factors, left + 1, states, depth, sums, parts, rows)
            for point in range(SHAP_POINTS):
                for row in range(rows):
                    sums[point, row] += stack[depth, point, row]
            for row in range(rows):
                partial_sum[player, row] += parts[depth, row]


def add_shap_values(
    task: int, tasks: int, forest: PackedForest, walk: ShapWalk, matrix: ndarray, totals: ndarray
) -> None:
    """Add the SHAP values of this task's rows to `totals`."""
    levels, players = walk.levels, walk.players
    states, parts = np.full((levels, _TILE), FOLLOWS, np.int32), np.empty((levels, _TILE), float32)
    stack, partial_sum = np.empty((levels, SHAP_POINTS, _TILE), float32), np.empty((players, _TILE), float32)
    scratch_arrays = (np.empty((len(matrix), _TILE), float32), states, stack, parts, partial_sum)
    trees = (forest.nodes, forest.category_bits, np.ascontiguousarray(forest.values.T), len(forest.roots))
    _add_tiles(task, tasks, walk.visits, walk.first_visits, walk.factors, *trees, matrix, totals, *scratch_arrays)


@kernel
def _add_tiles(
    task: int,
    tasks: int,
    visits: ndarray,
    first_visits: ndarray,
    factors: ndarray,
    nodes: ndarray,
    bits: ndarray,
    values: ndarray,
    trees: int,
    matrix: ndarray,
    totals: ndarray,
    tile: ndarray,
    states: ndarray,
    stack: ndarray,
    parts: ndarray,
    partial_sum: ndarray,
) -> None:
    """`values` has shape (leaf width, nodes). The arrays after `totals` are scratch, and `states` starts as FOLLOWS."""
    (outputs, players, length), width = totals.shape, len(values)
    per_round = outputs // width
    begin, end = share(task, tasks, length)
    for first in range(begin, end, _TILE):
        rows = min(_TILE, end - first)
        for feature in range(len(matrix)):
            for row in range(rows):
                tile[feature, row] = matrix[feature, first + row]
        for output in range(outputs):
            for partial_index in range(SHAP_PARTIAL_SUMS):
                partial_sum[:] = 0
                for tree in range(partial_index * per_round + output // width, trees, SHAP_PARTIAL_SUMS * per_round):
                    tree_visits, leaves = visits[first_visits[tree] : first_visits[tree + 1]], values[output % width]
                    for group in range(len(factors)):
                        by_edge = factors[group]
                        _walk(tree_visits, by_edge, nodes, bits, leaves, tile, rows, states, stack, parts, partial_sum)
                for player in range(players):
                    for row in range(rows):
                        totals[output, player, first + row] += partial_sum[player, row]
