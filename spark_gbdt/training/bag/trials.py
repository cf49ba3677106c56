"""Runs a bag's candidates on one fold, and measures the held-out loss of any mix of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.objectives.evaluation import CUSTOM, Evaluator, is_higher_better
from spark_gbdt.objectives.sums import Sums
from spark_gbdt.training.binned_dataset import BinnedDataset
from spark_gbdt.training.early_stopping import EarlyStopping
from spark_gbdt.training.members import vary_plan
from spark_gbdt.training.progress.callbacks import SyncSchedule
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.rounds import Rounds, find_start
from spark_gbdt.training.search.candidates import Changes
from spark_gbdt.tree.collector import TreeCollector
from spark_gbdt.tree.row_states import allocate_margin_state
from spark_gbdt.utils.arrays import Array, flush_subnormals, to_host


@dataclass(frozen=True)
class Run:
    """The trial of one candidate on one fold."""

    values: list[float]  # of the metric: before the first round, and then after every `stride` rounds
    stride: int
    rounds: int  # that were grown
    best_round: int
    margins: list[np.ndarray]  # after that round, on the host: for each held-out block, of shape (outputs, rows)


class Judge:
    """Measures margins on a fold's held-out rows, by the plan's only metric. All workers must use it together."""

    def __init__(self, binned: BinnedDataset, plan: FitPlan, backend: Backend, collective: Collective) -> None:
        self.rows, (self._name,) = binned.dataset.validation_rows, plan.metrics
        self._backend, self._collective = backend, collective
        plan, self._base_margins = find_start(binned, plan, backend, collective)
        self._plan = plan
        blocks = binned.view_for(plan, False, backend).validation
        self._states = [allocate_margin_state(block, self._base_margins, backend, False) for block in blocks]
        sums = Sums(backend, collective)
        self._evaluator = Evaluator(plan.metrics, self._states, binned.dataset, plan.objective, plan.settings, sums)
        self._is_custom_a_score = self._name == CUSTOM and self._evaluator.is_custom_a_score()
        self._start = self._measure()

    def to_loss(self, value: float) -> float:
        """Turn a value of the metric into a number of which lower is better."""
        return 1 - value if is_higher_better(self._name, self._is_custom_a_score) else value

    def measure_mix(self, runs: Sequence[Run]) -> float:
        """Return the loss of the mean of these runs' margins."""
        by_block = zip(*(run.margins for run in runs), strict=True)
        totals = (sum(parts[1:], parts[0].astype(np.float64)) for parts in by_block)
        self._load([self._backend.to_device(flush_subnormals(total / len(runs))) for total in totals])
        return self.to_loss(self._measure())

    def run(self, binned: BinnedDataset, changes: Changes, stride: int, report: Callable[[int], None]) -> Run:
        """Boost with these settings until early stopping ends it, looking at the metric every `stride` rounds."""
        plan = vary_plan(self._plan, changes)
        backend, collective, settings = self._backend, self._collective, plan.settings
        view = binned.view_for(plan, False, backend)
        rounds = Rounds(view, plan, self._base_margins, backend, collective)
        rounds.replay()
        collector = TreeCollector(binned.layout, self._base_margins, 0, backend)  # it notices a fit that diverges
        schedule = SyncSchedule(lambda done, _: report(done), collective)
        schedule.begin(0, {})
        values: list[float] = []
        in_strides = replace(settings, early_stopping_rounds=-(-settings.early_stopping_rounds // stride))
        start = {self._name: self._start} if binned.initial else {}
        stopping = EarlyStopping({self._name: values}, in_strides, start, self._is_custom_a_score)
        best = [state.margins.copy() for state in rounds.evaluated]
        earlier, done = binned.initial.forest.rounds if binned.initial else 0, 0
        while done < plan.rounds and len(values) < stopping.last_round:
            for _ in range(min(stride, plan.rounds - done)):
                collector.add_round(rounds.fit(earlier + done))
                done += 1
            collector.read()
            collector.forests.clear()
            self._load([state.margins for state in rounds.evaluated])
            values.append(self._measure())
            stopping.update()
            if stopping.best_round == len(values):
                best = [state.margins.copy() for state in rounds.evaluated]
            if done >= schedule.next_read:
                schedule.report(done, {})
        margins = [flush_subnormals(to_host(part)) for part in best]
        return Run([self._start, *values], stride, done, min(stopping.best_round * stride, done), margins)

    def _load(self, margins: Sequence[Array]) -> None:
        for state, part in zip(self._states, margins, strict=True):
            state.margins[:] = part

    def _measure(self) -> float:
        self._evaluator.measure(self._base_margins, 1.0)
        self._evaluator.read()
        return self._evaluator.history[self._name].pop()
