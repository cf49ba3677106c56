"""Leaf values that need more than the tree's own sums: several Newton steps, and the folds of ordered boosting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import Array, normal_float32, read_records, to_host, write_records
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.fixed_point import shared_scale
from spark_gbdt.state import Growth, RowState

# In log odds. The first keeps a step from a flat stretch of the loss within a few halvings of a good one.
_LONGEST_STEP, _LARGEST_VALUE = 16.0, 64.0


class LeafFitter:
    def __init__(
        self, growth: Growth, rules: Any, steps: int, total_rows: int, backend: Backend, collective: Collective
    ) -> None:
        """`rules` is a RULES record. Only log loss takes several `steps`."""
        self._growth, self._rules, self._steps = growth, rules, steps
        self._backend, self._collective = backend, collective
        weights = [np.ones(1) if block.bins.weights is None else block.bins.weights for block in growth.in_plane(0)]
        self._scale = shared_scale(weights, total_rows, collective) / _LARGEST_VALUE

    def add_tree(self, output: int) -> None:
        """Fit the tree's leaves for the model and for each fold, and add them to those margins."""
        growth, kernels = self._growth, self._backend.leaves
        tree = read_records(growth.tree, records.TREE)[0]
        nodes = read_records(growth.nodes[: tree["batch_first"] + tree["batch_size"]], records.NODE).copy()
        for block in growth.in_plane(0):
            self._backend.growing.find_leaves(growth, block)
        if self._steps > 1:
            is_free = (nodes["gain"] == 0) & (nodes["sum_hessians"] >= tree["min_hessian"])
            first = nodes["value"].astype(np.float64) / self._rules["step_size"]
            values = self._shrunk(self._refined(first * is_free, is_free, growth.in_plane(0), output))
            nodes["value"][is_free] = values[is_free]
            write_records(growth.nodes[: len(nodes)], nodes)
        self._add(nodes["value"].copy(), growth.in_plane(0), output)
        for plane in range(1, 1 + 2 * tree["folds"], 2):
            bodies = growth.in_plane(plane)
            sums = self._summed(len(nodes), bodies, partial(kernels.sum_gradients, growth, output=output))
            is_free = sums[1] >= tree["min_hessian"]
            first = self._newton_target(0, sums[0] / tree["gradient_scale"], sums[1] / tree["hessian_scale"]) * is_free
            self._add(self._shrunk(self._refined(first, is_free, bodies, output)), bodies, output)

    def _refined(self, first: np.ndarray, is_free: np.ndarray, blocks: list[RowState], output: int) -> np.ndarray:
        """Each leaf on its own takes a step only if its penalised loss does not rise, and else tries half of it."""
        if self._steps == 1:
            return first
        kernels, rules = self._backend.leaves, self._rules
        for block in blocks:
            kernels.write_logits(block, output)
        values, losses, trials = (
            np.zeros(len(first)),
            np.zeros(len(first)),
            np.clip(first, -_LONGEST_STEP, _LONGEST_STEP),
        )
        for _ in range(self._steps):
            rounded = normal_float32(trials)
            tried = partial(
                kernels.sum_trials, output=output, trials=self._backend.to_device(rounded), scale=self._scale
            )
            gradients, hessians, changes = self._summed(len(first), blocks, tried) / self._scale
            trials = rounded.astype(np.float64)
            trial_losses = changes + 0.5 * rules["l2"] * trials * trials + rules["l1"] * np.abs(trials)
            is_taken = trial_losses <= losses
            values, losses = np.where(is_taken, trials, values), np.where(is_taken, trial_losses, losses)
            steps = np.clip(self._newton_target(trials, gradients, hessians) - trials, -_LONGEST_STEP, _LONGEST_STEP)
            trials = (
                np.clip(np.where(is_taken, trials + steps, (trials + values) / 2), -_LARGEST_VALUE, _LARGEST_VALUE)
                * is_free
            )
        return values

    def _newton_target(self, values: Any, gradients: np.ndarray, hessians: np.ndarray) -> np.ndarray:
        rules, pulls = self._rules, hessians * values - gradients
        sizes = np.maximum(np.abs(pulls) - rules["l1"], 0) / np.maximum(hessians + rules["l2"], 1e-100)
        return np.sign(pulls) * np.minimum(sizes, rules["max_step"] or np.inf)

    def _shrunk(self, values: np.ndarray) -> np.ndarray:
        return (values * self._rules["step_size"]).astype(np.float32)

    def _summed(self, nodes: int, blocks: list[RowState], add: Callable[..., None]) -> np.ndarray:
        sums = self._backend.xp.zeros((nodes, 3), np.int64)
        for block in blocks:
            add(block, sums=sums)
        self._collective.sum(sums)
        return to_host(sums).T.astype(np.float64)

    def _add(self, values: np.ndarray, blocks: list[RowState], output: int) -> None:
        placed: Array = self._backend.to_device(values)
        for block in blocks:
            self._backend.leaves.add_values(block, output, placed)
