"""The trees of a model as flat arrays, and their structure: each node's parent, depth and leaf number."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from spark_gbdt.errors import SettingError

LARGEST_VALUE = 1e30  # the bound on a leaf: far above any label, yet a sum of trees still fits float32


def _array(dtype: str, dimensions: int = 1) -> Any:
    """Declare a dataclass field, with the dtype and the number of dimensions that it has in a model file."""
    return field(metadata={"dtype": np.dtype(dtype), "dimensions": dimensions})


@dataclass(frozen=True)
class TreeEnsemble:
    """All trees of a model, concatenated into arrays by node.

    Each tree has its root first and every child after its parent. Trees are in round order. A round has one tree per
    output, or a single tree whose leaves hold all outputs.

    A numeric split sends a row left when its value is below the threshold. A categorical split lists the codes that go
    the opposite way to missing values. All other codes, and unseen values, go with the missing values.
    """

    base_margins: np.ndarray = _array("<f4")  # by output
    tree_sizes: np.ndarray = _array("<i4")  # by tree: its number of nodes
    features: np.ndarray = _array("<i4")  # by node, like all arrays down to `covers`; -1 in a leaf
    thresholds: np.ndarray = _array("<f4")
    missing_goes_left: np.ndarray = _array("u1")
    left_children: np.ndarray = _array("<i4")  # counted from the tree's root; the right child is the next node
    category_counts: np.ndarray = _array("<i4")  # how many codes the split lists; 0 unless it is categorical
    values: np.ndarray = _array("<f4", 2)  # (nodes, leaf width), with the learning rate applied
    gains: np.ndarray = _array("<f8")
    covers: np.ndarray = _array("<f8")  # the sum of the training rows' Hessians
    categories: np.ndarray = _array("<i4")  # the splits' lists of codes, concatenated in node order

    @property
    def roots(self) -> np.ndarray:
        """The index of each tree's root among all nodes."""
        return np.cumsum(self.tree_sizes, dtype=np.int64) - self.tree_sizes

    @property
    def trees_per_round(self) -> int:
        """The number of trees in a boosting round: one per output, or 1 with vector leaves."""
        return len(self.base_margins) // int(self.values.shape[1])

    @property
    def rounds(self) -> int:
        """The number of boosting rounds."""
        return len(self.tree_sizes) // self.trees_per_round

    @property
    def category_features(self) -> np.ndarray:
        """For each code in `categories`, the feature of the split that lists it."""
        return np.repeat(self.features, self.category_counts)

    @property
    def strict_thresholds(self) -> np.ndarray:
        """The thresholds, adjusted for comparisons that do not flush subnormals to zero.

        A negative subnormal counts as 0, so it must not compare as below a threshold of 0.
        """
        return np.where(self.thresholds == 0, -np.nextafter(np.finfo(np.float32).tiny, np.float32(0)), self.thresholds)

    def trees(self) -> Iterator["TreeEnsemble"]:
        """Yield each tree as a separate ensemble."""
        first_codes = np.append(0, self.category_counts.cumsum())
        for number, (root, size) in enumerate(zip(self.roots.tolist(), self.tree_sizes.tolist(), strict=True)):
            codes = slice(first_codes[root], first_codes[root + size])
            yield self.select(slice(number, number + 1), slice(root, root + size), codes)

    def first(self, rounds: int) -> "TreeEnsemble":
        """Return the ensemble of only the first `rounds` rounds."""
        trees = slice(rounds * self.trees_per_round)
        nodes = slice(self.tree_sizes[trees].sum())
        return self.select(trees, nodes, slice(self.category_counts[nodes].sum()))

    def select(self, trees: slice | np.ndarray, nodes: slice | np.ndarray, codes: slice | np.ndarray) -> "TreeEnsemble":
        """Return some of the trees, given the slices or masks of them, of their nodes and of their category codes."""
        parts = {"base_margins": slice(None), "tree_sizes": trees, "categories": codes}
        return TreeEnsemble(*(getattr(self, array.name)[parts.get(array.name, nodes)] for array in fields(self)))


def check_bounded(values: np.ndarray, of_round: int) -> None:
    """Raise SettingError if a round's leaf values are NaN or too large, which means that the fit diverged."""
    if not np.abs(values).max() < LARGEST_VALUE:
        raise SettingError(
            f"The fit diverged in round {of_round}: its leaf values grow without bound. "
            "Lower the step size, or sample more rows."
        )


class TreeTopology:
    """Arrays by node that describe the trees' structure. Nodes are numbered across all its trees.

    `trees` is each node's tree, `lefts` a split's left child, and `parents` is -1 at a root.
    """

    def __init__(self, forest: TreeEnsemble) -> None:
        self.is_leaf = forest.features < 0
        self.trees = np.repeat(np.arange(len(forest.tree_sizes)), forest.tree_sizes)
        self.lefts = forest.roots[self.trees] + forest.left_children
        self.parents, self.depths = np.full(len(self.trees), -1), np.zeros(len(self.trees), np.int32)
        self.levels: list[np.ndarray] = []  # the splits of each depth
        level = forest.roots
        while len(splits := level[~self.is_leaf[level]]):
            self.levels.append(splits)
            level = self.children(splits)
            self.parents[level], self.depths[level] = np.tile(splits, 2), len(self.levels)

    def children(self, splits: np.ndarray) -> np.ndarray:
        """Return all left children of these splits, followed by all right children."""
        return np.concatenate([self.lefts[splits], self.lefts[splits] + 1])

    @cached_property
    def leaf_counts(self) -> np.ndarray:
        """The number of leaves in each node's subtree."""
        counts = self.is_leaf.astype(np.int64)
        for splits in reversed(self.levels):
            counts[splits] = counts[self.lefts[splits]] + counts[self.lefts[splits] + 1]
        return counts

    @cached_property
    def leaves_before(self) -> np.ndarray:
        """The number of leaves to the left of each node in its tree. For a leaf, that is its leaf number."""
        return self.path_sums(0, self.leaf_counts, 0)

    def path_sums(self, to_left: int, by_left: np.ndarray, to_right: int) -> np.ndarray:
        """Return a sum along the path from the root to each node, which is 0 at the root.

        A step to a left child adds `to_left`. A step to a right child adds `to_right` and its sibling's `by_left`.
        """
        sums = np.zeros(len(self.trees), np.int64)
        for splits in self.levels:
            lefts = self.lefts[splits]
            sums[lefts], sums[lefts + 1] = sums[splits] + to_left, sums[splits] + by_left[lefts] + to_right
        return sums


def concatenate_trees(forests: Sequence[TreeEnsemble]) -> TreeEnsemble:
    """Join the trees of several ensembles into one, which has the base margins of the first."""
    names = [array.name for array in fields(TreeEnsemble) if array.name != "base_margins"]
    arrays = {name: np.concatenate([getattr(forest, name) for forest in forests]) for name in names}
    return replace(forests[0], **arrays)
