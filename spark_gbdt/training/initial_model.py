"""Runs the rows through the model that a fit continues or refits, to find their margins or their leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.state import RowState
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.packing import pack
from spark_gbdt.predict.matrix_scoring import MatrixScorer, make_leaf_scorer
from spark_gbdt.utils.arrays import Array

_MAX_TREES_AT_ONCE, _MAX_LEAVES_AT_ONCE = 32, 1 << 27


def add_initial_margins(
    batches: list[EncodedRows], scored: list[EncodedRows], models: Sequence[ModelContents], backend: Backend
) -> None:
    """Set the margins of `batches` to the models', side by side. `scored` has the same rows with all its features."""
    if not batches:
        return
    scorers = [MatrixScorer(pack(model), backend) for model in models]

    def score(matrix: Array) -> Array:
        margins = [scorer.margins(matrix) for scorer in scorers]
        return margins[0] if len(margins) == 1 else backend.xp.concatenate(margins, axis=1)

    batches[:] = [
        replace(batch, margins=score(with_features.load_matrix()))
        for batch, with_features in zip(batches, scored, strict=True)
    ]


def trees_with_leaves(
    model: ModelContents, batches: Sequence[EncodedRows], states: Sequence[RowState], backend: Backend
) -> Iterator[TreeEnsemble]:
    """Yield each tree of the model, after writing the leaf that each row reaches in it to the states' `leaves`.

    `states` hold the same rows as `batches`, in the same order.
    """
    forest, xp = model.forest, backend.xp
    rows = sum(batch.rows for batch in batches)
    trees_per_pass = min(max(_MAX_LEAVES_AT_ONCE // max(rows, 1), 1), _MAX_TREES_AT_ONCE)
    node_indexes = np.arange(len(forest.features)) - np.repeat(forest.roots, forest.tree_sizes)
    scorer = make_leaf_scorer(model, pack(model), node_indexes, trees_per_pass, backend)
    for number, tree in enumerate(forest.trees()):
        if batches and not number % trees_per_pass:
            trees = slice(number, number + trees_per_pass)
            batch_leaves = (scorer.margins(batch.load_matrix(), trees) for batch in batches)
            leaves = xp.concatenate([part.T.astype(np.int32) for part in batch_leaves], axis=1)
        first = 0
        for state in states:
            state.leaves[:] = leaves[number % trees_per_pass, first : first + state.bins.rows]
            first += state.bins.rows
        yield tree
