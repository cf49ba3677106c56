"""The boosting loop: gradients, then one tree for each output, round after round."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spark_gbdt import records
from spark_gbdt.arrays import Array, read_records
from spark_gbdt.backend import Backend
from spark_gbdt.boosting.evaluation import Evaluator
from spark_gbdt.boosting.gradients import Gradients
from spark_gbdt.boosting.plan import Plan
from spark_gbdt.boosting.preparing import Prepared
from spark_gbdt.boosting.replay import trees_with_leaves
from spark_gbdt.boosting.row_states import margin_state, row_states
from spark_gbdt.boosting.stopping import Stopping
from spark_gbdt.boosting.sums import Sums
from spark_gbdt.boosting.trees import TreeFitter
from spark_gbdt.boosting.unbinning import to_forest
from spark_gbdt.collective.base import Collective
from spark_gbdt.model.forest import Forest, check_bounded

# Reading trees makes the host wait and the GPU idle, so they are read in runs of about this long.
_SECONDS_BETWEEN_READS = 0.1


class Loop:
    def __init__(
        self,
        prepared: Prepared,
        base_margins: np.ndarray,
        plan: Plan,
        backend: Backend,
        collective: Collective,
    ) -> None:
        objective, settings, metrics = plan.objective, plan.settings, plan.metrics
        self._prepared, self._base_margins, self._objective = prepared, base_margins, objective
        self._settings, self._backend = settings, backend
        self._gradients = Gradients(prepared.blocks, objective, settings, backend, collective)
        self._states = row_states(prepared.blocks, base_margins, objective, settings, backend)
        # A forest's own margins stay at the base.
        watches_training = bool(metrics) and objective.is_average and not prepared.dataset.total_held_out
        watched = [
            margin_state(bins, base_margins, backend)
            for bins in (prepared.blocks if watches_training else prepared.held_out)
        ]
        self._fitter = TreeFitter(
            self._states,
            watched,
            prepared,
            self._gradients.magnitudes,
            plan,
            backend,
            collective,
        )
        measured = watched if watches_training or prepared.dataset.total_held_out else self._fitter.growth.in_plane(0)
        self._evaluator = Evaluator(metrics, measured, prepared.dataset, objective, settings, Sums(backend, collective))
        self._trees: list[np.ndarray] = []  # NODE tables, by round and then by output
        self._values: list[np.ndarray] = []  # by tree, of shape (nodes, leaf width)
        self._unread: list[tuple[Array, Array, np.ndarray | None]] = []

    def run(self, on_round: Callable[[int], None] | None) -> tuple[Forest | None, dict[str, list[float]]]:
        """The new trees, if any are kept, and the history."""
        settings, growth, per_round = self._settings, self._fitter.growth, self._objective.trees_per_round
        earlier, stopping = self._catch_up(), self._stopping()
        last_read, read_after, started = 0, 1, time.perf_counter()
        for done in range(1, settings.max_iter + 1):
            self._gradients.compute(self._states, earlier + done - 1)
            for output in range(per_round):
                values = self._fitter.fit(earlier + done - 1, output)
                self._unread.append((growth.tree.copy(), growth.nodes.copy(), values))
            self._evaluator.measure(self._base_margins, done / settings.max_iter)
            if done in (last_read + read_after, settings.max_iter, stopping and stopping.last_round):
                self._read()
                rounds_per_second = done / (time.perf_counter() - started)
                last_read, read_after = done, max(1, int(rounds_per_second * _SECONDS_BETWEEN_READS))
                if on_round is not None:
                    on_round(done)
                if stopping:
                    stopping.update()
                    if done == stopping.last_round:
                        break
        kept = per_round * (stopping.best_round if stopping else done)
        if not kept:
            return None, self._evaluator.history
        forest = to_forest(self._trees[:kept], self._prepared.layout, self._base_margins)
        return replace(forest, values=np.concatenate(self._values[:kept])), self._evaluator.history

    def _catch_up(self) -> int:
        """The rounds of the initial model. Folds have no stored leaves, so ordered boosting goes through them again."""
        initial, per_round = self._prepared.initial, self._objective.trees_per_round
        if initial is None:
            return 0
        if self._settings.boosting_type == "ordered":
            trees = trees_with_leaves(initial, self._prepared.replayed, self._fitter.growth.in_plane(0), self._backend)
            for number, tree in enumerate(trees):
                finished, output = divmod(number, per_round)
                if not output:
                    self._gradients.compute(self._states, finished)
                self._fitter.replay(finished, output, tree.values.T)
            self._prepared.replayed.clear()
        return initial.forest.rounds

    def _stopping(self) -> Stopping | None:
        if not self._settings.early_stopping_rounds:
            return None
        evaluator, start = self._evaluator, None
        if self._prepared.initial is not None:
            evaluator.measure(self._base_margins, 1.0)
            evaluator.read()
            start = {name: values.pop() for name, values in evaluator.history.items()}
        return Stopping(evaluator.history, self._settings, start)

    def _read(self) -> None:
        xp, unread = self._backend.xp, self._unread
        states = read_records(xp.concatenate([tree for tree, _, _ in unread]), records.TREE)
        sizes = states["batch_first"] + states["batch_size"]
        used = [nodes[:size] for (_, nodes, _), size in zip(unread, sizes.tolist(), strict=True)]
        tables = np.split(read_records(xp.concatenate(used), records.NODE), np.cumsum(sizes)[:-1])
        for table, (_, _, values) in zip(tables, unread, strict=True):
            self._values.append(table["value"][:, None] if values is None else values.T)
            check_bounded(self._values[-1], len(self._trees) // self._objective.trees_per_round + 1)
            self._trees.append(table)
        unread.clear()
        self._evaluator.read()
