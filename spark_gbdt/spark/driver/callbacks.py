"""Runs the user's callbacks and the progress display on the driver, as the workers report their rounds."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from spark_gbdt.spark.channel.receiver import ReportReceiver
from spark_gbdt.training.progress.callbacks import Callbacks, metrics_after
from spark_gbdt.training.progress.display import Display
from spark_gbdt.training.result import FitResult

_SECONDS_OF_CALLS = 2  # per poll, so that slow callbacks do not keep the driver from watching the workers


class CallbackFailed(Exception):
    """Wraps a callback's error, so that no handler mistakes it for a worker's."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class CallbackDispatcher:
    """Calls each fit's callbacks once per round, one fit after another, and updates the progress display.

    Metrics come from the workers' reports. Rounds that were not reported come from the finished model's history.
    """

    def __init__(self, callbacks: Sequence[Callbacks], display: Display, receiver: ReportReceiver) -> None:
        self._callbacks, self._display, self._receiver = callbacks, display, receiver

    def show(self) -> None:
        """Call the callbacks for newly reported rounds, and display the latest round or trial."""
        received = self._receiver.rounds
        latest, trial = received.latest, received.trial  # read first, since a fit's plan arrives before its rounds
        for fit, rounds in received.planned.copy().items():
            self._plan(fit, rounds)
        if trial is not None:
            self._display.show_trial(*trial)
        if trial is not None or latest is None:
            return
        fit, done = latest
        self._callbacks[fit].pace.note(done)
        self._call_back(fit)
        done = min(done, self._callbacks[fit].stop_round or done)
        self._display.update(fit, done, received.metrics.get((fit, done), {}))

    def finish(self, results: Sequence[FitResult]) -> None:
        """Call the callbacks for the rounds that they have not seen, and display the final round."""
        for fit, (callbacks, result) in enumerate(zip(self._callbacks, results, strict=True)):
            if result.training_state.planned is not None:
                self._plan(fit, result.training_state.planned)
            if callbacks.wants_more:
                with self._wrap_callback_errors():
                    callbacks.catch_up(result.training_state.rounds, result.contents.history)
        done = min(result.training_state.rounds, callbacks.stop_round or callbacks.rounds)
        self._display.update(len(results) - 1, done, metrics_after(done, result.contents.history))

    def _plan(self, fit: int, rounds: int) -> None:
        self._callbacks[fit].rounds = rounds
        self._display.plan(fit, rounds)

    def _call_back(self, latest_fit: int) -> None:
        """Call the callbacks with the rounds that have arrived. The fits before `latest_fit` are fully reported."""
        received, deadline = self._receiver.rounds, time.monotonic() + _SECONDS_OF_CALLS
        for fit, callbacks in enumerate(self._callbacks[: latest_fit + 1]):
            while callbacks.wants_more and (metrics := received.metrics.get((fit, callbacks.seen + 1))) is not None:
                if time.monotonic() > deadline:
                    return
                with self._wrap_callback_errors():
                    callbacks.call_next(metrics)
            if callbacks.stop_round is not None:
                received.stop_rounds[fit] = callbacks.stop_round

    @contextmanager
    def _wrap_callback_errors(self) -> Iterator[None]:
        self._display.make_way()
        try:
            yield
        except Exception as error:
            raise CallbackFailed(error) from None
