"""The result of a fit, and its truncation to fewer rounds after a callback's stop or for a grid's lower max_iter."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.rewriting import trim_derived_features
from spark_gbdt.ensemble.thresholds import trim_borders
from spark_gbdt.params.settings import Settings
from spark_gbdt.training.early_stopping import EarlyStopping
from spark_gbdt.training.progress.summary import FitSummary


@dataclass(frozen=True)
class TrainingState:
    """The state needed to truncate a model to fewer rounds: the round counts, and the initial model's metrics."""

    rounds: int  # the rounds of this fit, including those that early stopping has dropped
    earlier: int = 0  # the rounds of the initial model
    start: dict[str, float] = field(default_factory=dict)  # that model's metrics, for early stopping
    is_custom_a_score: bool = False  # whether early stopping has found that a higher custom metric is better
    # Categorical features that trees use only through target statistics, for `trim_derived_features`.
    only_for_statistics: list[int] = field(default_factory=list)
    planned: int | None = None  # the number of rounds that the fit has chosen, if it has


@dataclass(frozen=True)
class FitResult:
    """A trained model with its training state and the summary of its fit."""

    contents: ModelContents
    training_state: TrainingState
    summary: FitSummary

    def with_summary(self, **facts: Any) -> "FitResult":
        """Return a copy with these fields of the summary replaced."""
        return replace(self, summary=replace(self.summary, **facts))

    def truncate(self, rounds: int, settings: Settings) -> "FitResult":
        """Return the result of the same fit ended after `rounds` rounds, with early stopping applied to those."""
        contents, state = self.contents, self.training_state
        if rounds < state.rounds:
            history = {name: values[:rounds] for name, values in contents.history.items()}
            stops = settings.early_stopping_rounds
            stopping = EarlyStopping(history, settings, state.start, state.is_custom_a_score) if stops else None
            forest = contents.forest.first(state.earlier + (stopping.best_round if stopping else rounds))
            contents = replace(contents, forest=forest, history=history)
        # Trim even if no round was dropped here, since a refit that has stopped by itself has not been trimmed.
        contents = trim_borders(trim_derived_features(contents, state.only_for_statistics))
        if not settings.refit:
            stored_settings = contents.metadata["settings"] | {"max_iter": rounds}
            contents = replace(contents, metadata=contents.metadata | {"settings": stored_settings})
        summary = replace(self.summary, resumed_rounds=min(self.summary.resumed_rounds, rounds))
        return FitResult(contents, replace(state, rounds=min(rounds, state.rounds)), summary)

    def stopped(self, stop_round: int | None, planned: int, settings: Settings) -> "FitResult":
        """Truncate a fit of `planned` rounds to the round at which a callback stopped it. This is idempotent."""
        if stop_round is None or self.summary.stopped_round is not None:
            return self
        truncated = self.truncate(stop_round, settings)
        contents, forest = truncated.contents, truncated.contents.forest
        if contents.is_average:  # a random forest's leaves are stored divided by its planned number of rounds
            values = forest.values * np.float32(planned / stop_round)
            contents = replace(contents, forest=replace(forest, values=values))
        return FitResult(contents, truncated.training_state, replace(truncated.summary, stopped_round=stop_round))
