"""Passes a fit's rounds to the user's callbacks, once each and in order, and lets the workers agree on a stop."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.errors import SettingError

# Reading results makes the host wait and the GPU idle, so it is done only about this often.
_SECONDS_BETWEEN_READS = 0.1

History = dict[str, list[float]]  # each metric's values, by round
# A progress listener. It gets the number of completed rounds and the history, and may return the round, past or future,
# with which the fit must end.
OnRounds = Callable[[int, History], int | None]


@dataclass(frozen=True)
class Progress:
    """What a callback is told about one round."""

    round: int  # from 1, without the rounds of an initial model
    rounds: int  # the most that the fit will have
    metrics: dict[str, float]  # after this round
    seconds: float  # since the fit was asked for
    seconds_left: float | None  # until the last round, or None while the pace is unknown
    point: int | None = None  # in a grid, the index of the Param map


class Trial(NamedTuple):
    """How far a fit without `max_iter` has got with the trials by which it chooses its settings."""

    fold: int  # from 1
    folds: int
    round: int  # of the candidate that is being tried
    candidate: int = 0  # from 1, if the fit searches for a bag
    candidates: int = 0  # the most that this fold will have


Callback = Callable[[Progress], Any]


def checked_callbacks(callbacks: Any) -> list[Callback]:
    """Return the callbacks as a list, or raise `SettingError` unless they are a list or tuple of callables."""
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise SettingError(f"callbacks must be a list of functions that take a Progress, but is {callbacks!r}.")
    return list(callbacks)


def metrics_after(done: int, history: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Return each metric's value after round `done`, counted from 1."""
    return {name: values[done - 1] for name, values in history.items()}


class Pace:
    """Estimates the seconds that a round takes.

    It counts from the first report, since reading, compiling and a checkpoint's rounds say nothing about the remaining
    rounds.
    """

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None
        self._done = 0
        self._seconds_per_round: float | None = None

    def note(self, done: int) -> None:
        """Record that `done` rounds are complete. A lower count than before, as after a retry, restarts the timing."""
        now = time.monotonic()
        if self._first is None or done < self._done:
            self._first = now, done
        elif done > self._done:
            self._seconds_per_round = (now - self._first[0]) / (done - self._first[1])
        self._done = done

    def seconds_for(self, rounds: int) -> float | None:
        """Estimate the time for that many rounds, or return None while the pace is unknown."""
        return None if self._seconds_per_round is None else rounds * self._seconds_per_round


class Callbacks:
    """Calls the user's callbacks once for each round of a fit, even if the fit is retried."""

    def __init__(self, functions: Sequence[Callback], rounds: int, point: int | None = None) -> None:
        self.functions, self.rounds, self.point = functions, rounds, point
        self.seen = 0  # the rounds that the callbacks have been called for
        self.stop_round: int | None = None
        self.pace, self._started = Pace(), time.monotonic()

    @property
    def wants_more(self) -> bool:
        """Whether there are callbacks, none has stopped the fit, and rounds remain."""
        return bool(self.functions) and self.stop_round is None and self.seen < self.rounds

    def call_next(self, metrics: Mapping[str, float]) -> None:
        """Call every callback for the next round.

        Only a result of True stops the fit, so that a callback may end with a call whose result it does not care about.
        """
        self.seen += 1
        seconds, left = time.monotonic() - self._started, self.pace.seconds_for(self.rounds - self.seen)
        for function in self.functions:
            answer = function(Progress(self.seen, self.rounds, dict(metrics), seconds, left, self.point))
            if answer is True or answer is np.True_:
                self.stop_round = self.seen

    def catch_up(self, done: int, history: Mapping[str, Sequence[float]]) -> None:
        """Call the callbacks for each round up to `done` that they have not seen, until one stops the fit."""
        while self.wants_more and self.seen < done:
            self.call_next(metrics_after(self.seen + 1, history))


class SyncSchedule:
    """Makes all workers read results after the same rounds, so they can agree to stop without a call in each round.

    `next_read` is the next such round, and `stop_round` the last round of the fit once a listener has asked for one.
    """

    def __init__(self, on_rounds: OnRounds | None, collective: Collective) -> None:
        self._on_rounds, self._collective = on_rounds, collective
        self._resumed, self._started = 0, 0.0
        self.next_read = 1
        self.stop_round: int | None = None

    def begin(self, resumed: int, history: History) -> None:
        """Start the clock, and report a checkpoint's rounds, since a callback may stop at one of them."""
        self._resumed, self._started = resumed, time.perf_counter()
        if resumed:
            self.report(resumed, history)

    def has_stopped(self, done: int) -> bool:
        """Tell whether the fit has reached the round at which a listener asked it to stop."""
        return self.stop_round is not None and done >= self.stop_round

    def report(self, done: int, history: History) -> None:
        """Call the listener, and agree on `stop_round` and `next_read`.

        Every worker calls this after reading metrics.
        """
        # An aborted NCCL reduction leaves garbage, which no callback may see. A worker that aborted one raises here.
        self._collective.all_gather(b"")
        requested_stop = self._on_rounds(done, history) if self._on_rounds else None
        rounds_per_second = (done - self._resumed) / max(time.perf_counter() - self._started, 1e-6)
        # The interval is negated, so that one max-reduction gives the latest stop and the shortest interval.
        proposals = np.array([requested_stop or 0, -max(1, int(rounds_per_second * _SECONDS_BETWEEN_READS))], np.int64)
        self._collective.max(proposals)
        self.stop_round, self.next_read = self.stop_round or int(proposals[0]) or None, done - int(proposals[1])
        if self.stop_round is not None:
            self.next_read = min(self.next_read, self.stop_round)
