"""Restates a model in the terms of other libraries.

Categories get integer codes, trees have one output each and split only on input features, and names are made legal.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.thresholds import iterate_ranked_splits
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.target_statistics import Statistic
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.utils.arrays import flush_subnormals

# Other libraries' SHAP values divide by covers, which are 0 in an oblivious tree's nodes that no row reached.
_MIN_SHARE, _MIN_COVER, _MIN_ROOT_COVER = 2.0**-24, 2.0**-126, 2.0**-40
# Larger integers are not their own codes, since a split takes a bit for every code, and may have to list half of them.
_MAX_OWN_CODE = 4095
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class CodeBook:
    """Maps one categorical feature's codes in the model to its exported codes. Null has no code and stays missing."""

    codes: np.ndarray  # the exported code for each model code; the last is for unseen values
    examples: np.ndarray  # for each exported code, one of the model codes that map to it
    is_needed: bool  # whether the export predicts something else if it gets the values in place of their codes


def find_used_statistics(contents: ModelContents) -> dict[int, tuple[Statistic, np.ndarray]]:
    """Map each target-statistic feature that a tree splits on to its statistic and its row of `statistic.values`."""
    rows = [(statistic, row) for statistic in contents.statistics for row in statistic.values]
    first, used = contents.first_statistic, np.unique(contents.forest.features)
    return {feature: rows[feature - first] for feature in used[used >= first].tolist()}


def make_code_books(contents: ModelContents, keeps_integers: bool, first_code: int) -> dict[int, CodeBook]:
    """Return the code book of each categorical feature.

    With `keeps_integers`, integers are their own codes wherever that is exact. Other codes count from `first_code`, and
    categories of a feature with target statistics share one if no split distinguishes them. That keeps the splits'
    lists short.
    """
    forest, thresholds = contents.forest, contents.forest.strict_thresholds
    category_features = forest.category_features
    cut_rows = defaultdict(list)
    for derived, (statistic, row) in find_used_statistics(contents).items():
        cut_rows[statistic.features[0]].append((np.unique(thresholds[forest.features == derived]), row))

    books = {}
    for feature, table in sorted(contents.schema.categories.items()):
        bins = [(cuts.searchsorted(row, "right"), len(cuts) + 1) for cuts, row in cut_rows[feature]]
        # LightGBM sends null the way of the codes that a split does not list, as it would an unseen integer.
        is_null_like_unseen = all(by_code[-1] == by_code[-2] for by_code, _ in bins)
        if keeps_integers and is_null_like_unseen and (book := _keep_integers(table)):
            books[feature] = book
            continue
        groups, listed = np.arange(len(table) + 1), forest.categories[category_features == feature]
        if bins:
            groups = np.where(np.isin(groups, listed), groups, len(table))
        for by_code, count in bins:
            groups = np.unique(groups * count + by_code[:-1], return_inverse=True)[1]
        examples = np.append(np.full(first_code, len(table)), np.unique(groups, return_index=True)[1])
        books[feature] = CodeBook(groups + first_code, examples, is_needed=bool(bins or len(listed)))
    return books


def _keep_integers(table: CategoryTable) -> CodeBook | None:
    """Return a code book in which each value is its own code, or None if the values are not small integers."""
    if table.is_text or (values := table.values.to_numpy()).min(initial=0) < 0:
        return None
    if (largest := int(values.max(initial=0))) > _MAX_OWN_CODE:
        return None
    examples = np.full(largest + 2, len(table))
    examples[values] = np.arange(len(table))
    return CodeBook(np.append(values, largest + 1), examples, is_needed=False)


@dataclass(frozen=True)
class PlainTree:
    """A single-output tree, as arrays indexed by node.

    A child comes after its parent, and the right child directly after the left.
    """

    features: np.ndarray  # -1 in a leaf
    thresholds: np.ndarray  # a number goes left if it is below this
    missing_goes_left: np.ndarray
    left_children: np.ndarray
    # For each categorical split's node, the ascending codes that go right; other codes go left.
    right_codes: dict[int, np.ndarray]
    values: np.ndarray
    gains: np.ndarray
    covers: np.ndarray  # always positive
    borders: np.ndarray  # float64: the exact border that takes the threshold's place, or NaN


def make_plain_trees(contents: ModelContents, books: Mapping[int, CodeBook]) -> Iterator[PlainTree]:
    """Yield the model's trees, ordered by round and then by output.

    The first round's leaves include the base margins, since XGBoost ignores its base score when it is given offsets.
    They include any origins too, and are then float64.
    """
    forest, derived = contents.forest, find_used_statistics(contents)
    for index, tree in enumerate(forest.trees()):
        plain, source_nodes = _convert_tree(tree, books, derived, contents.schema.borders)
        for output, values in enumerate(tree.values[source_nodes].T):
            if index < forest.trees_per_round:
                values = values + forest.base_margins[index + output]
                values = values.astype(np.float64) + contents.origins[index + output] if contents.origins else values
            yield replace(plain, values=values)


def _convert_tree(
    tree: TreeEnsemble,
    books: Mapping[int, CodeBook],
    derived: Mapping[int, tuple[Statistic, np.ndarray]],
    ranked: Mapping[int, Borders],
) -> tuple[PlainTree, np.ndarray]:
    """Convert one tree, turning each split on a target statistic into a split on a set of categories.

    Return the tree with its first output's values, and for each of its nodes the index in `tree`.
    """
    features, goes_left = tree.features.copy(), tree.missing_goes_left.astype(bool)
    thresholds, ends, right_codes = tree.strict_thresholds, tree.category_counts.cumsum(), {}
    for node, feature in enumerate(tree.features.tolist()):
        if feature in books:
            listed = tree.categories[ends[node] - tree.category_counts[node] : ends[node]]
            right_codes[node] = np.unique(books[feature].codes[listed])
        elif feature in derived:
            statistic, row = derived[feature]
            features[node], goes_left[node] = statistic.features[0], row[-1] < thresholds[node]
            is_listed = (row[books[statistic.features[0]].examples] < thresholds[node]) != goes_left[node]
            if is_listed.any():
                right_codes[node] = np.flatnonzero(is_listed)
            else:  # a list cannot be empty, so a threshold sends every row the same way
                thresholds[node] = np.inf if goes_left[node] else -np.inf

    borders = np.full(len(features), np.nan)
    for feature, nodes, indices in iterate_ranked_splits(tree, ranked):
        borders[nodes] = ranked[feature].doubles[indices]

    categorical_nodes, source_nodes = list(right_codes), np.arange(len(features))
    swapped = tree.left_children[categorical_nodes][~goes_left[categorical_nodes]]
    source_nodes[swapped], source_nodes[swapped + 1] = swapped + 1, swapped
    goes_left[categorical_nodes], thresholds[categorical_nodes] = True, 0
    return PlainTree(
        features[source_nodes],
        thresholds[source_nodes],
        goes_left[source_nodes],
        tree.left_children[source_nodes],
        dict(sorted((int(source_nodes[node]), codes) for node, codes in right_codes.items())),
        tree.values[source_nodes, 0],
        flush_subnormals(tree.gains.clip(0, _LARGEST))[source_nodes],  # Treelite refuses what float32 cannot hold
        _make_covers_positive(tree)[source_nodes],
        borders[source_nodes],
    ), source_nodes


def _make_covers_positive(tree: TreeEnsemble) -> np.ndarray:
    """Return covers above 0. Each child keeps its share of its parent, or gets half if the parent is empty."""
    original, covers = tree.covers.tolist(), [0.0] * len(tree.covers)
    covers[0] = min(max(_MIN_ROOT_COVER, original[0]), _LARGEST)
    for node in np.flatnonzero(tree.features >= 0).tolist():
        left = int(tree.left_children[node])
        total = original[left] + original[left + 1]
        for child in (left, left + 1):
            share = min(max(_MIN_SHARE, original[child] / total), 1) if total > 0 else 0.5
            covers[child] = max(_MIN_COVER, covers[node] * share)
    return np.array(covers)


def make_distinct(wanted: Sequence[str], given: Sequence[str]) -> list[str]:
    """Return `wanted`, the sanitized forms of the `given` names, with a numeric suffix added to duplicates.

    A name that needed no sanitizing takes priority over one that was changed into it.
    """
    unchanged = {name for name, original in zip(wanted, given, strict=True) if name == original}
    taken, names, copies = set(unchanged), [], dict.fromkeys(wanted, 1)
    for stem, original in zip(wanted, given, strict=True):
        name = stem
        if stem == original and stem in unchanged:
            unchanged.remove(stem)
        else:
            while name in taken:
                copies[stem] += 1
                name = f"{stem}_{copies[stem]}"
        taken.add(name)
        names.append(name)
    return names


def name_link(contents: ModelContents) -> str | None:
    """Return the link's name, or None if the margins are the predictions.

    A random forest's probabilities count as such, although predictions clip them to 2^-20 from 0 and 1.
    """
    link = OBJECTIVES[contents.objective].link
    if contents.is_average:
        return "normalize" if link == "softmax" else None
    if link == "sorted":
        return "sort" if len(contents.forest.base_margins) > 1 else None
    return {"identity": None, "log": "exp"}.get(link, link)
