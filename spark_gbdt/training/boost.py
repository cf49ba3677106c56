"""The boosting step of a fit: the base margins, then in each round the gradients, the trees and the metrics."""

from dataclasses import replace

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble, concatenate_trees
from spark_gbdt.ensemble.rewriting import recode, trim_derived_features
from spark_gbdt.ensemble.thresholds import trim_borders
from spark_gbdt.objectives.evaluation import CUSTOM, Evaluator
from spark_gbdt.objectives.sums import Sums
from spark_gbdt.training.bag_rounds import BagRounds
from spark_gbdt.training.binned_dataset import BinnedDataset
from spark_gbdt.training.checkpoints.keeper import Checkpoints
from spark_gbdt.training.early_stopping import EarlyStopping
from spark_gbdt.training.members import plan_members
from spark_gbdt.training.progress.callbacks import History, SyncSchedule
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.training.result import TrainingState
from spark_gbdt.training.rounds import Rounds, RoundSource, find_start
from spark_gbdt.tree.collector import TreeCollector

_START = "initial "  # prefixes the names of the initial model's metrics in a checkpoint's history


def boost(
    binned: BinnedDataset,
    plan: FitPlan,
    checkpoints: Checkpoints | None,
    schedule: SyncSchedule,
    backend: Backend,
    collective: Collective,
) -> tuple[ModelContents, TrainingState]:
    """Train one model on a binned dataset, and return it with the state needed to truncate it later."""
    contents, state = BoostingLoop(binned, plan, backend, collective).run(schedule, checkpoints)
    categories = binned.dataset.categories
    only_for_statistics = [feature for feature, found in categories.items() if found.encoding == "statistics"]
    contents = trim_derived_features(contents, only_for_statistics)
    return contents, replace(state, only_for_statistics=only_for_statistics)


def measure_rounds(
    binned: BinnedDataset, plan: FitPlan, schedule: SyncSchedule, backend: Backend, collective: Collective
) -> tuple[list[float], TreeEnsemble]:
    """Boost as `boost` does but make no model. Return the first metric after 0, 1, 2... rounds, and the trees."""
    return BoostingLoop(binned, plan, backend, collective).measure(schedule)


class BoostingLoop:
    """Runs the rounds of one fit, with its metrics, checkpoints, progress reports and early stopping."""

    def __init__(self, binned: BinnedDataset, plan: FitPlan, backend: Backend, collective: Collective) -> None:
        plan, base_margins = find_start(binned, plan, backend, collective)
        objective, settings, dataset = plan.objective, plan.settings, binned.dataset
        self._binned, self._base_margins, self._objective = binned, base_margins, objective
        self._plan, self._settings, self._backend = plan, settings, backend
        self._is_bag = bool(plan_members(plan))
        source = BagRounds if self._is_bag else Rounds
        self._rounds: RoundSource = source(binned, plan, base_margins, backend, collective)
        sums = Sums(backend, collective)
        self._evaluator = Evaluator(plan.metrics, self._rounds.evaluated, dataset, objective, settings, sums)

    def run(self, schedule: SyncSchedule, checkpoints: Checkpoints | None) -> tuple[ModelContents, TrainingState]:
        """Boost, and return the model and its state."""
        forest, state = self._grow(schedule, checkpoints)
        return self._build_model(forest, self._evaluator.history), state

    def measure(self, schedule: SyncSchedule) -> tuple[list[float], TreeEnsemble]:
        """Boost, and return the first metric before the first round and after each, and the trees."""
        name = self._plan.metrics[0]
        start = self._measure_start()[name]  # of the base margins, or of the model that is continued
        forest, _ = self._grow(schedule, None)
        return [start, *self._evaluator.history[name]], forest

    def _grow(self, schedule: SyncSchedule, checkpoints: Checkpoints | None) -> tuple[TreeEnsemble, TrainingState]:
        """Boost until `max_iter`, early stopping or a callback ends the fit, and return the trees that it keeps.

        The last rounds of the initial model count as this fit's if they came from a checkpoint.
        """
        settings, history, resumed = self._settings, self._evaluator.history, self._plan.resumed
        collector = TreeCollector(self._binned.layout, self._base_margins, resumed, self._backend)
        self._rounds.replay()
        initial_rounds = self._binned.initial.forest.rounds - resumed if self._binned.initial else 0
        initial_metrics = self._start_history(resumed)
        stops = bool(settings.early_stopping_rounds)
        is_score = stops and settings.early_stopping_metric == CUSTOM and self._evaluator.is_custom_a_score()
        stops &= not self._is_bag  # whose members have each been stopped in their trials
        stopping = EarlyStopping(history, settings, initial_metrics, is_score) if stops else None
        done = resumed
        schedule.begin(resumed, history)
        while done < settings.max_iter and not schedule.has_stopped(done):
            if stopping and done == stopping.last_round:
                break
            collector.add_round(self._rounds.fit(initial_rounds + done))
            done += 1
            self._evaluator.measure(self._base_margins, done / settings.max_iter)
            should_save = checkpoints is not None and checkpoints.is_due(done)
            if should_save or done in (schedule.next_read, settings.max_iter, stopping and stopping.last_round):
                collector.read()
                self._evaluator.read()
                if checkpoints and should_save:
                    initial_history = {_START + name: [value] for name, value in initial_metrics.items()}
                    so_far = self._build_model(self._join_trees(collector), history | initial_history)
                    if self._rounds.is_resumable:
                        checkpoints.save(done, so_far, settings.max_iter)
                    else:
                        checkpoints.leave_out("a bag cannot resume from leaves as tiny as these. Scale the labels up")
                schedule.report(done, history)
                if stopping:
                    stopping.update()
        forest = self._join_trees(collector).first(initial_rounds + (stopping.best_round if stopping else done))
        planned = settings.max_iter if self._plan.choice else None
        return forest, TrainingState(done, initial_rounds, initial_metrics, is_score, planned=planned)

    def _build_model(self, forest: TreeEnsemble, history: History) -> ModelContents:
        """Make a model of these trees, with hashes in place of the category values that only one or two rows hold."""
        dataset, initial, objective = self._binned.dataset, self._binned.initial, self._objective
        contents = ModelContents(
            objective.name,
            dataset.classes,
            dataset.schema,
            forest,
            objective.is_average,
            initial.statistics if initial else dataset.statistics,
            objective.parameters,
            self._plan.roles.offset,
            history,
            had_sparse_rows=dataset.had_sparse_rows,
            origins=objective.origins,
            formulas=dataset.formulas,
        )
        tables = {feature: column.stored().table for feature, column in dataset.categories.items()}
        codes = {feature: column.stored().fit_codes for feature, column in dataset.categories.items()}
        return trim_borders(recode(contents, tables, codes, self._backend.threads))

    def _join_trees(self, grown: TreeCollector) -> TreeEnsemble:
        """Return the initial model's trees, followed by the new ones that have reached the host."""
        initial, forests = self._binned.initial, list(map(self._rounds.weigh, grown.forests))
        return concatenate_trees([initial.forest, *forests] if initial else forests)

    def _start_history(self, resumed: int) -> dict[str, float]:
        """Restore a checkpoint's metric history, and return the metrics of the model that the user continues.

        The result is empty unless early stopping needs it.
        """
        evaluator, initial = self._evaluator, self._binned.initial
        if initial and resumed:
            for name, values in evaluator.history.items():
                values += initial.history[name]
            stored = initial.history
            return {name: stored[_START + name][0] for name in evaluator.history if _START + name in stored}
        return self._measure_start() if initial and self._settings.early_stopping_rounds else {}

    def _measure_start(self) -> dict[str, float]:
        """Return the metrics before the first round, which are no part of the history."""
        evaluator = self._evaluator
        evaluator.measure(self._base_margins, 1.0)
        evaluator.read()
        return {name: values.pop() for name, values in evaluator.history.items()}
