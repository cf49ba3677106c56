"""Computes TreeSHAP values, from a plan of the part that does not depend on the row.

docs/guides/explaining.md has the formula. A "player" of the Shapley game is a feature, or a combination of features,
that some split uses. An edge is identified by its lower node.
"""

from dataclasses import dataclass

import numpy as np

from spark_gbdt.backends.devices import Predictor
from spark_gbdt.backends.records import ACROSS, DOWN, FOLLOWS, HAD_STRAYED, SHAP_POINTS, STRAYS, UP, VISIT
from spark_gbdt.backends.state import ShapWalk
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeTopology
from spark_gbdt.features.target_statistics import list_members
from spark_gbdt.predict.matrix_scoring import MatrixScorer
from spark_gbdt.utils.arrays import Array, flush_subnormals, running_sums


@dataclass(frozen=True)
class ShapPlan:
    """The arrays that the SHAP kernels read, and what is needed to turn their output into values by feature."""

    walk: ShapWalk
    members: list[tuple[int, ...]]  # by player: its feature, or those of a combination
    means: np.ndarray  # (trees, leaf width): each tree's expected value when no feature is known

    @property
    def features(self) -> list[int]:
        """The features that any split depends on, in ascending order."""
        return sorted({feature for members in self.members for feature in members})


def plan_shap(contents: ModelContents) -> ShapPlan:
    """Build the SHAP plan of a model."""
    forest, topology = contents.forest, TreeTopology(contents.forest)
    members, players = _find_players(contents)
    earlier, max_players = _find_earlier_edges(topology, players)
    shares = _compute_shares(topology, forest.covers)
    reach, kept = np.ones(len(shares)), np.ones(len(shares) + 1)  # the last stands for no earlier edge
    for splits in topology.levels:
        edges = topology.children(splits)
        reach[edges] = reach[topology.parents[edges]] * shares[edges]
        kept[edges] = kept[earlier[edges]] * shares[edges]
    means = np.add.reduceat(np.where(topology.is_leaf[:, None], forest.values * reach[:, None], 0), forest.roots)

    first_visits = running_sums(3 * (topology.leaf_counts[forest.roots] - 1))
    # n points integrate a polynomial of degree 2n - 1, and a path of d players has degree d - 1.
    factors = _compute_factors(shares, kept[:-1], kept[earlier], -(-max(max_players, 1) // (2 * SHAP_POINTS)))
    visits = _plan_visits(topology, first_visits, players, earlier)
    return ShapPlan(ShapWalk(visits, first_visits, factors, len(members), len(topology.levels) + 1), members, means)


def _find_players(contents: ModelContents) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """Return each player's features, and each node's player or -1.

    A feature is one player with what is derived from it alone, and so is all that is derived from the same features.
    """
    features, count = contents.forest.features, len(contents.schema.feature_names)
    derived = list_members(contents.formulas, contents.statistics)
    used = np.unique(features[features >= 0])
    by_feature = [(feature,) if feature < count else derived[feature - count] for feature in used.tolist()]
    numbers = {members: number for number, members in enumerate(sorted(set(by_feature)))}
    return list(numbers), np.array([*map(numbers.__getitem__, by_feature), -1])[used.searchsorted(features)]


def _find_earlier_edges(topology: TreeTopology, players: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each edge's nearest ancestor edge of the same player, or -1, and the most players on any path."""
    parents, earlier = topology.parents, np.full(len(players), -1)
    above = splits = np.flatnonzero(~topology.is_leaf)
    while len(splits):
        splits, above = splits[parents[above] >= 0], above[parents[above] >= 0]
        is_found = players[parents[above]] == players[splits]
        earlier[topology.children(splits[is_found])] = np.tile(above[is_found], 2)
        splits, above = splits[~is_found], parents[above[~is_found]]
    distinct = np.zeros(len(players), np.int64)
    for edges in map(topology.children, topology.levels):
        distinct[edges] = distinct[parents[edges]] + (earlier[edges] < 0)
    return earlier, int(distinct.max())


def _compute_shares(topology: TreeTopology, covers: np.ndarray) -> np.ndarray:
    """Return each node's share of its parent's cover.

    An oblivious tree also splits nodes that have no training rows. Their children get a half each.
    """
    covers, shares = np.nan_to_num(covers).clip(0, 1e300), np.ones(len(covers))
    lefts = topology.lefts[~topology.is_leaf]
    totals = covers[lefts] + covers[lefts + 1]
    for side in (lefts, lefts + 1):
        shares[side] = np.divide(covers[side], totals, out=np.full(len(side), 0.5), where=totals > 0)
    return shares


def _compute_factors(shares: np.ndarray, kept: np.ndarray, kept_before: np.ndarray, groups: int) -> np.ndarray:
    """Return `ShapWalk.factors` at `groups * SHAP_POINTS` Gauss-Legendre points.

    `kept` is the product of the shares of an edge's player down to that edge, and `kept_before` excludes that edge.
    """
    factors = np.zeros((groups, len(shares), 3, 2, SHAP_POINTS), np.float32)
    points, weights = np.polynomial.legendre.leggauss(groups * SHAP_POINTS)
    for number, (point, weight) in enumerate(zip((points + 1) / 2, weights / 2, strict=True)):
        ratios, slopes = factors[number // SHAP_POINTS, ..., number % SHAP_POINTS].T
        now, before = (product + point * (1 - product) for product in (kept, kept_before))
        ratios[FOLLOWS], ratios[STRAYS], ratios[HAD_STRAYED] = now / before, kept * (1 - point) / before, shares
        slopes[FOLLOWS] = weight * ((1 - kept) / now - (1 - kept_before) / before)
        slopes[STRAYS] = weight * (-1 / (1 - point) - (1 - kept_before) / before)
    return factors


def _plan_visits(
    topology: TreeTopology, first_visits: np.ndarray, players: np.ndarray, earlier: np.ndarray
) -> np.ndarray:
    """Return the `VISIT` records of a depth-first walk of each tree, which is at each split three times."""
    lengths, splits = 3 * (topology.leaf_counts - 1), np.flatnonzero(~topology.is_leaf)
    firsts = (first_visits[topology.trees] + topology.path_sums(1, lengths, 2))[splits]
    lefts, visits = topology.lefts[splits], np.zeros(first_visits[-1], VISIT)
    visit = np.zeros(len(splits), VISIT)
    visit["node"] = splits
    visit["left"] = lefts
    visit["player"] = players[splits]
    visit["depth"] = topology.depths[lefts]
    visit["earlier"] = np.append(topology.depths, 0)[earlier[lefts]]
    for move, after, meets_leaf in (
        (DOWN, 0, topology.is_leaf[lefts]),
        (ACROSS, 1 + lengths[lefts], topology.is_leaf[lefts + 1]),
        (UP, lengths[splits] - 1, False),
    ):
        visit["move"], visit["meets_leaf"] = move, meets_leaf
        visits[firsts + after] = visit
    return visits


class Explainer:
    """Computes TreeSHAP values for a slice of the trees, on one back end.

    `scale` is the factor that the leaves in `matrices` were multiplied by, which the bias needs too.
    """

    def __init__(self, plan: ShapPlan, matrices: MatrixScorer, trees: slice, scale: float, backend: Predictor) -> None:
        self.features, self._members = plan.features, plan.members
        self._matrices, self._trees, self._backend = matrices, trees, backend
        self._walk, base = plan.walk.moved(backend.to_device), matrices.base_margins
        means = plan.means[trees].reshape(-1, len(base)).sum(axis=0)
        self._bias = backend.to_device(flush_subnormals(base + scale * means))

    def shap_values(self, matrix: Array) -> Array:
        """Return float32 values of shape (rows, outputs, len(features) + 1). The last column is the bias."""
        backend, walk, trees = self._backend, self._walk, self._trees
        by_player = self._matrices.apply(lambda forest, rows: backend.shap_values(forest, walk, rows), matrix, trees)
        values = backend.xp.empty((*by_player.shape[:2], len(self.features) + 1), np.float32)
        values[:, :, :-1], values[:, :, -1] = self._by_feature(flush_subnormals(by_player)), self._bias
        return values

    def _by_feature(self, by_player: Array) -> Array:
        """Turn values by player into values by feature. A combination's value goes to its members in equal parts."""
        if all(len(members) == 1 for members in self._members):
            return by_player
        positions = {feature: position for position, feature in enumerate(self.features)}
        sums = self._backend.xp.zeros((len(positions), *by_player.shape[:2]))
        for player, members in enumerate(self._members):
            part = by_player[:, :, player].astype(np.float64) / len(members)
            for feature in members:
                sums[positions[feature]] += part
        return flush_subnormals(sums).transpose(1, 2, 0)
