"""Builds the trees of a round: samples each tree's rows and columns, grows it, fits its leaves and updates the margins.

On a small table one tree leaves most of a GPU idle, so the trees of several outputs grow at once, each on a separate
CUDA stream.
"""

import sys
from decimal import Decimal
from functools import partial

import numpy as np

from spark_gbdt.backends import records
from spark_gbdt.backends.bins import row_bytes
from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.hashing import seed_of
from spark_gbdt.backends.state import GradientScaleStats, RowState, TreeWorkspace
from spark_gbdt.collective.base import Collective
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.params.settings import Settings
from spark_gbdt.training.binned_dataset import BinnedDataset
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.tree.collector import GrownTree, unbin_trees
from spark_gbdt.tree.grower import SYNC_FREE_DEPTH, TreeGrower, count_max_splits
from spark_gbdt.tree.histogram_pool import count_tree_histograms, histogram_bytes
from spark_gbdt.tree.leaves import LeafFitter, LeafValues
from spark_gbdt.tree.row_states import fits_leaves, with_new_row_lists
from spark_gbdt.tree.sampling import (
    BUCKET_SIZES,
    EXACT,
    RowSampler,
    count_sampled_features,
    count_sizes,
    sample_columns,
)
from spark_gbdt.tree.spare_sets import rule_out_one_encoding
from spark_gbdt.utils.arrays import Array, copy_into, write_records

_ROWS, _TREE_COLUMNS, _SPLITS = range(3)  # the ids of independent random number streams
# The gain penalty for a split on a target statistic, since those are noisy and a node has many to pick from. Chance
# alone gains this much at two standard deviations.
_STATISTIC_COST = 4.0
_MAX_STREAM_BYTES = 512 << 20  # limits the size of the bins, and the working memory of all streams together


class TreeBuilder:
    """Builds trees one after another, all in `workspace`.

    Trees grow on `blocks`. The evaluation rows in `evaluation_blocks` only have their margins updated. `streams` is the
    number of builders that run at the same time.
    """

    def __init__(
        self,
        blocks: list[RowState],
        evaluation_blocks: list[RowState],
        binned: BinnedDataset,
        scale_stats: GradientScaleStats,
        plan: FitPlan,
        streams: int,
        backend: Backend,
        collective: Collective,
    ) -> None:
        objective, constraints, settings = plan.objective, plan.constraints, plan.settings
        layout, total_rows = binned.device_layout, sum(binned.dataset.rows)
        self._scale_stats, self._total_rows, self._settings = scale_stats, total_rows, settings
        self._sketch_index = objective.outputs if objective.leaf_width > 1 else None
        table = constraints.table(binned.dataset, binned.layout.features, enforces_monotone=objective.leaf_width == 1)
        table = rule_out_one_encoding(table, binned.dataset, binned.layout.features, plan.takes_spare_sets)
        self._backend, self._collective, xp = backend, collective, backend.xp
        self._params = _build_split_params(settings, objective, layout.facts.feature_count, total_rows)
        self._params["first_statistic"] = first_statistic = layout.facts.first_statistic
        self._params["group_words"] = table.shape[1] - 1
        # Target statistics get no penalty in a random forest, which averages their noise away, or in an oblivious tree,
        # whose splits must suit an entire level.
        resists_noise = settings.boosting_type == "forest" or settings.grow_policy == "oblivious"
        self._charges_statistics = first_statistic < len(layout.facts.positions) and not resists_noise
        self.workspace = workspace = TreeWorkspace(
            layout=layout,
            selection=layout.stored,
            blocks=blocks,
            evaluation_blocks=evaluation_blocks,
            counts_rows=settings.min_instances_per_node > 1,
            lists_root=settings.randomizes_rows,
            constraints=backend.to_device(table),
            split_params=backend.to_device(self._params.copy()),
            tree=backend.records(records.TREE, 1),
            nodes=backend.records(records.NODE, 0),
            candidates=backend.records(records.CANDIDATE, 0),
            histograms=xp.empty(0, np.int64),
            level_scores=xp.empty((0, 2, 3), np.float64),
            ranked_bins=xp.empty(0, np.uint8),
        )
        depth = settings.max_depth or settings.max_leaves.bit_length()
        pool_bytes = count_tree_histograms(layout.stored, settings) * histogram_bytes(layout.stored, settings)
        spare_bytes = (backend.free_bytes() - pool_bytes) // 4
        workspace.scratch = backend.growing.allocate_scratch(workspace, streams, depth, spare_bytes)
        self._selection_buffer = xp.empty(layout.stored.max_table_length * (settings.colsample_by_tree < 1), np.int32)
        self._sampler = RowSampler(workspace, settings, backend, collective) if settings.randomizes_rows else None
        self._leaves, added_to = None, evaluation_blocks + ([] if objective.is_average else blocks)
        if fits_leaves(objective, settings):

            def project(nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
                tree = unbin_trees(nodes, [len(nodes)], binned.layout, np.empty(0))
                return constraints.enforce_monotone(tree, values)

            values = LeafValues(binned.blocks, total_rows, objective, settings, backend, collective)
            step_size, projection = float(self._params["step_size"][0]), project if constraints.is_monotone else None
            self._leaves = LeafFitter(workspace, values, projection, step_size, scale_stats, objective, backend)
            added_to = []
        self._grower = TreeGrower(workspace, scale_stats, settings, backend, collective, added_to)

    def fit(self, finished_rounds: int, output: int) -> np.ndarray | None:
        """Fit one tree to an output's gradients and update the margins. It stays in `workspace` until the next call.

        Returns its values, of shape (leaf width, nodes), or None if the node table already holds them.
        """
        gradient_index = self._sketch_index or output
        self._sample(finished_rounds, gradient_index)
        self._grower.grow(gradient_index)
        return None if self._leaves is None else self._leaves.add_tree(gradient_index)

    def replay(self, finished_rounds: int, output: int, values: np.ndarray) -> None:
        """Add a stored tree to the margins as `fit` did, with the same samples and fixed-point scales.

        The row states' `leaves` must already hold the leaf that each row reaches.
        """
        assert self._leaves is not None
        gradient_index = self._sketch_index or output
        self._sample(finished_rounds, gradient_index)
        self._grower.set_scales(gradient_index)
        self._leaves.add(values, self.workspace.in_layer(0), gradient_index)
        self._leaves.add_folds(values.shape[1], gradient_index)

    def _sample(self, finished_rounds: int, output: int) -> None:
        """Sample the next tree's rows and columns, and set the seed, noise and penalty of its split search."""
        settings, workspace, params = self._settings, self.workspace, self._params
        tree_number = finished_rounds * len(self._scale_stats.largest) + output
        if self._sampler is not None:
            self._sampler.sample(output, seed_of(settings.seed, _ROWS, tree_number), self._scale_stats)
        if settings.colsample_by_tree < 1:
            count, seed = int(params["tree_features"][0]), seed_of(settings.seed, _TREE_COLUMNS, tree_number)
            workspace.selection = sample_columns(workspace.layout.facts, count, seed).moved(self._copy_to_fixed_buffer)
            for block in workspace.in_layer(0):
                self._backend.sampling.select_bins(workspace.layout, workspace.selection, block.bins)
        is_noisy = settings.grow_policy == "oblivious" and settings.random_strength > 0
        if self._charges_statistics:
            params["statistic_cost"] = _STATISTIC_COST * self._sum_squared_gradients(output)
        if is_noisy or self._charges_statistics or params["node_features"][0] < params["tree_features"][0]:
            params["seed"] = seed_of(settings.seed, _SPLITS, tree_number)
            params["noise"] = self._compute_noise(finished_rounds, output) if is_noisy else 0
            write_records(workspace.split_params, params)

    def _copy_to_fixed_buffer(self, table: np.ndarray) -> Array:
        """Copy a tree's column table to a fixed device address, which captured CUDA graphs rely on."""
        on_device = self._selection_buffer[: len(table)]
        copy_into(on_device, table)
        return on_device

    def _compute_noise(self, finished_rounds: int, output: int) -> float:
        """Return the variance of the split scores' noise, times the root's Hessian sum. It fades as the model grows."""
        rest = self._total_rows * float(EXACT.exp(Decimal(-finished_rounds * float(self._params["step_size"][0]))))
        strength = self._settings.random_strength * rest / (1 + rest)
        return strength * strength * self._sum_squared_gradients(output)

    def _sum_squared_gradients(self, output: int) -> float:
        """Estimate the sum of the squared gradients over all workers, from a histogram of their magnitudes."""
        counts = count_sizes(self.workspace, output, 0.0, self._backend, self._collective)
        return float((counts * BUCKET_SIZES * BUCKET_SIZES).cumsum()[-1])


def _build_split_params(settings: Settings, objective: Objective, features: int, total_rows: int) -> np.ndarray:
    """Return the split parameters as the one SPLIT_PARAMS record that the kernels read."""
    params = np.zeros(1, records.SPLIT_PARAMS)
    params["step_size"] = 1 / settings.max_iter if settings.boosting_type == "forest" else settings.step_size
    params["l2"], params["l1"] = settings.reg_lambda, settings.reg_alpha
    params["min_gain"], params["min_rows"] = settings.min_info_gain, min(settings.min_instances_per_node, total_rows)
    params["min_hessian"], params["max_step"] = objective.min_child_weight, objective.max_delta_step
    params["magnitude_bits"] = min(31, 63 - total_rows.bit_length())
    counts = count_sampled_features(features, settings, objective)
    params["tree_features"], params["level_features"], params["node_features"] = counts
    params["max_splits"] = count_max_splits(settings)
    params["is_cosine"] = settings.score_function == "cosine"
    params["folds"] = records.FOLDS if settings.boosting_type == "ordered" else 0
    return params


def count_streams(binned: BinnedDataset, plan: FitPlan, backend: Backend, collective: Collective) -> int:
    """Return how many of a round's trees to grow at once, each on a separate CUDA stream.

    It is 1 on a CPU, with several workers, for a large table, or if a tree needs a host sync or writes a shared buffer.
    """
    settings, columns, rows = plan.settings, binned.layout.stored, sum(binned.dataset.rows)
    is_sync_free = 0 < settings.max_depth <= SYNC_FREE_DEPTH and not fits_leaves(plan.objective, settings)
    max_streams = backend.traits.max_streams
    if max_streams == 1 or collective.size > 1 or not is_sync_free or settings.colsample_by_tree < 1:
        return 1
    if rows * row_bytes(columns.byte_slots) > _MAX_STREAM_BYTES:
        return 1
    bytes_per_stream = 8 * rows + count_tree_histograms(columns, settings) * histogram_bytes(columns, settings)
    budget = min(_MAX_STREAM_BYTES, settings.max_memory_in_mb << 20, backend.free_bytes() // 4)
    trees = plan.objective.trees_per_round
    trees_per_stream = -(-trees // min(max(budget // bytes_per_stream, 1), max_streams))
    return -(-trees // trees_per_stream)


class RoundBuilder:
    """Builds all trees of a round, with one `TreeBuilder` for each stream. `first` is the first stream's."""

    def __init__(
        self,
        states: list[RowState],
        evaluation_blocks: list[RowState],
        binned: BinnedDataset,
        scale_stats: GradientScaleStats,
        plan: FitPlan,
        backend: Backend,
        collective: Collective,
    ) -> None:
        count = count_streams(binned, plan, backend, collective)
        copies = [[with_new_row_lists(state, backend) for state in states] for _ in range(count - 1)]
        self._builders = [
            TreeBuilder(stream_states, evaluation_blocks, binned, scale_stats, plan, count, backend, collective)
            for stream_states in [states, *copies]
        ]
        self._trees, self._backend = plan.objective.trees_per_round, backend
        self._max_nodes = 2 * plan.settings.max_leaves or sys.maxsize  # the node table also held pruned nodes
        self.first = self._builders[0]

    def fit_round(self, finished_rounds: int) -> list[GrownTree]:
        """Fit the round's trees to the current gradients, and return them in the order of their outputs."""
        grown: dict[int, GrownTree] = {}

        def fit(stream: int, builder: TreeBuilder) -> None:
            for output in range(stream, self._trees, len(self._builders)):
                values = builder.fit(finished_rounds, output)
                count = min(len(builder.workspace.nodes), self._max_nodes)
                grown[output] = GrownTree(self._backend.growing.copy_nodes(builder.workspace, count), values)

        self._backend.run_on_streams([partial(fit, *pair) for pair in enumerate(self._builders)])
        return [grown[output] for output in range(self._trees)]
