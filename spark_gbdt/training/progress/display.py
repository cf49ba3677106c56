"""Shows the progress of fits: as a bar in a terminal or a notebook, and otherwise in the log."""

import logging
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from spark_gbdt.training.progress.callbacks import Pace, Trial

if TYPE_CHECKING:
    from tqdm import tqdm

logger = logging.getLogger("spark_gbdt")

_BAR_FORMAT = "Training |{bar:20}| {desc}"
_SECONDS_BETWEEN_LINES = 10
_screen = threading.Lock()  # among concurrent fits, the one that holds this draws its bar and the others log


class Display:
    """Shows the progress of fits that run one after another, on `bar` or else in the log.

    `rounds` has the number of rounds of each fit.
    """

    def __init__(self, rounds: Sequence[int], bar: "tqdm | None" = None) -> None:
        self._rounds, self._bar, self._pace = list(rounds), bar, Pace()
        self._done = 0  # rounds, summed over all fits
        self._label = self._metrics = self._logged = ""
        self._next_line = 0.0

    def update(self, fit: int, done: int, metrics: Mapping[str, float]) -> None:
        """Show that the fit with index `fit` has completed `done` rounds, with these metrics."""
        if done:
            self._done = sum(self._rounds[:fit]) + done
            self._pace.note(self._done)
            self._label = f"{self._name(fit)}round {done}/{self._rounds[fit]}"
            self._metrics = "".join(f", {name} {value:.5g}" for name, value in metrics.items())
        self._show(self._pace.seconds_for(sum(self._rounds) - self._done))

    def show_trial(self, fit: int, trial: Trial) -> None:
        """Show a trial of a fit that chooses its rounds. Nobody knows yet how long it will take."""
        place = f"fold {trial.fold}/{trial.folds}" + f", candidate {trial.candidate}/{trial.candidates}" * bool(
            trial.candidate
        )
        self._label = f"{self._name(fit)}choosing settings, {place}, round {trial.round}"
        self._metrics = ""
        self._show(None)

    def plan(self, fit: int, rounds: int) -> None:
        """Note the number of rounds that a fit has chosen."""
        self._rounds[fit] = rounds
        if self._bar is not None:
            self._bar.total = max(sum(self._rounds), 1)

    def make_way(self) -> None:
        """Erase the bar, if there is one, so that a callback can print. The next update draws it again."""
        if self._bar is not None:
            self._bar.clear()

    def finish(self) -> None:
        """Show the last round without a remaining time, even if more rounds were planned."""
        self._next_line = 0.0
        self._show(None)

    def _name(self, fit: int) -> str:
        return f"fit {fit + 1}/{len(self._rounds)}, " if len(self._rounds) > 1 else ""

    def _show(self, seconds_left: float | None) -> None:
        text = self._label + (f", {_format_duration(seconds_left)} left" if seconds_left else "") + self._metrics
        if self._bar is not None:
            self._bar.set_description_str(text or self._bar.desc, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif text != self._logged and time.monotonic() >= self._next_line:
            self._logged, self._next_line = text, time.monotonic() + _SECONDS_BETWEEN_LINES
            logger.info("Training: %s", text)


@contextmanager
def show_progress(rounds: Sequence[int], delay: float = 0) -> Iterator[Display]:
    """Yield a display with a bar if stderr is a terminal or a notebook, and otherwise one that logs.

    Fits that end within `delay` seconds show no bar. Setting the `spark_gbdt` logger's level above INFO turns the
    display off.
    """
    with _open_bar(sum(rounds), delay) as bar:
        display = Display(rounds, bar)
        yield display
        display.finish()


@contextmanager
def _open_bar(total: int, delay: float) -> Iterator["tqdm | None"]:
    """Yield a bar on stderr, or None if nobody would see it or another fit is drawing one."""
    is_wanted = sys.stderr and (sys.stderr.isatty() or _in_notebook()) and logger.level <= logging.INFO
    if is_wanted and not find_spec("tqdm"):  # a zip for --py-files installs no dependencies
        logger.warning("A progress bar needs tqdm: pip install tqdm. Until then, progress is logged at INFO.")
        is_wanted = False
    if not (is_wanted and _screen.acquire(blocking=False)):
        yield None
        return
    try:
        from tqdm import tqdm  # only here, so that executors and batch jobs do not need it

        columns, lines = shutil.get_terminal_size()  # tqdm would hide the bar in a terminal that reports no size
        # Updates come at most ten times a second. Each must be drawn, since `make_way` may have erased the bar.
        with tqdm(
            desc="reading and binning",
            total=total,
            bar_format=_BAR_FORMAT,
            ncols=None if _in_notebook() else columns - 1,
            nrows=lines,
            delay=delay,
            mininterval=0,
            miniters=0,
        ) as bar:
            yield bar
    finally:
        _screen.release()


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
