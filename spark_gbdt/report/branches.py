"""Describes the top levels of one tree as text, for the report and the tree plot."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeTopology
from spark_gbdt.ensemble.inspection import split_categories, trees_table
from spark_gbdt.report.labels import (
    find_time_type,
    format_count,
    format_exact,
    format_label,
    format_list,
    format_number,
    format_value,
    name_outputs,
)

_MAX_VALUES = 3  # the maximum number of values shown for a multi-output leaf


@dataclass(frozen=True)
class Branch:
    """A node as it is displayed: a split, a leaf, or a subtree that is cut off."""

    answer: str  # the outcome of the parent's test that leads here, such as "yes or missing"
    share: float  # the node's share of the root's cover
    subject: str  # a split's feature, a leaf's value, or the leaf count of a cut-off subtree
    test: str = ""
    children: tuple["Branch", ...] = ()  # the "yes" child, and then the "no" child
    sign: int | None = None  # the sign of a leaf's value; 0 if it has several, and None if this is not a leaf

    def walk_ends(self) -> Iterator["Branch"]:
        """Yield the nodes of this subtree that have no children, in display order."""
        for child in self.children:
            yield from child.walk_ends()
        if not self.children:
            yield self

    @property
    def depth(self) -> int:
        """The number of levels below this node."""
        return max((child.depth + 1 for child in self.children), default=0)

    @property
    def percentage(self) -> str:
        """`share` as text."""
        return f"{self.share:.0%}" if self.share >= 0.095 else f"{self.share:.1%}" if self.share >= 0.001 else "<0.1%"


def describe_tree(
    contents: ModelContents, index: int, max_depth: int, *, name_width: int, categories: int, category_width: int
) -> Branch:
    """Describe tree `index` down to `max_depth`. A split lists up to `categories` values, and counts the others."""
    tree = next(islice(contents.forest.trees(), index, None))
    nodes, leaf_counts = trees_table(replace(contents, forest=tree)), TreeTopology(tree).leaf_counts

    def describe(node_index: int, answer: str) -> Branch:
        (node,) = nodes.slice(node_index, 1).to_pylist()
        share = node["cover"] / tree.covers[0] if tree.covers[0] else 0.0
        if node["leaf"] is not None:
            values = tree.values[node_index]
            texts = ["+" * (value > 0) + format_number(value) for value in values[:_MAX_VALUES].tolist()]
            text = ", ".join(texts + ["…"] * (len(values) > _MAX_VALUES))
            return Branch(answer, share, text, sign=int(np.sign(values[0])) if len(values) == 1 else 0)
        if node["depth"] == max_depth:
            return Branch(answer, share, format_count(int(leaf_counts[node_index]), "leaf", "leaves") + " below")
        if node["categories"] is None:
            time, exact = find_time_type(contents, int(tree.features[node_index])), node.get("exact_threshold")
            test = f"< {format_exact(exact, time) if exact else format_value(node['threshold'], time)}"
            yes, no, missing_is_yes = node["left"], node["right"], node["missing_goes_left"]
        else:
            unhashed, hashed = split_categories(node)
            parts = [format_list(unhashed, categories, category_width)] * bool(unhashed) + hashed
            test, missing_is_yes = f"in {{{' and '.join(parts)}}}", False
            yes, no = (node["right"], node["left"]) if node["missing_goes_left"] else (node["left"], node["right"])
        answers = ("yes or missing", "no") if missing_is_yes else ("yes", "no or missing")
        if missing_is_yes and node["threshold"] == -np.inf:
            test, answers = "is missing", ("yes", "no")
        if tree.features[node_index] >= contents.first_statistic:  # a statistic is never missing
            answers = ("yes", "no")
        children = tuple(map(describe, (yes, no), answers))
        return Branch(answer, share, format_label(node["feature"], name_width), test, children)

    return describe(0, "")


def name_tree(contents: ModelContents, index: int) -> str:
    """Return a title with the tree's number, and with the class or output that it serves where that matters."""
    forest = contents.forest
    title = f"Tree {index:,} of {len(forest.tree_sizes):,}"
    if forest.trees_per_round > 1 or (contents.classes is not None and len(forest.base_margins) == 1):
        return f"{title}, for {name_outputs(contents)[index % forest.trees_per_round]}"
    return title
