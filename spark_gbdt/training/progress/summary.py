"""Times the phases of a fit, and summarises how it ran. The summary is not part of the model."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from spark_gbdt.backends.devices import Backend
from spark_gbdt.utils.out_of_memory import explain_memory_errors

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("phase listener", default=None)


@dataclass(frozen=True)
class FitSummary:
    """Describes how a fit ran: its workers, timings, checkpoints and way of reading. `str` formats it as a table."""

    devices: list[str]  # by worker: "cpu" or "cuda"
    threads: list[int]  # by worker
    rows: list[int]  # by worker, without rows of zero weight
    transport: str  # "none", "tcp" or "nccl"
    seconds: dict[str, float]  # on the first worker, by phase: read, statistics, features, sketch, trials, bin, boost
    positive_class: str | int | bool | None  # the class whose probability a logistic model predicts
    encrypted: bool = False  # whether the transport used TLS
    resumed_rounds: int = 0  # the rounds that came from a checkpoint
    checkpoint_key: str | None = None  # the name of the fit's subfolder in the checkpoint folder
    warnings: list[str] = field(default_factory=list)  # about checkpoints, or digits that an export would lose
    stopped_round: int | None = None  # the round at which a callback stopped the fit
    attempts: int = 1  # through Spark: one more for each time that the driver found a worker lost
    read_way: str | None = None  # through Spark: "direct", or "general" if Spark computed the rows
    read_reason: str | None = None  # why that way was taken
    decoders: list[str] | None = None  # through Spark, by worker: "cudf" or "pyarrow"
    decoder_reasons: list[str] | None = None  # by worker: how much cuDF took, or why it was not used
    text_columns: list[str] = field(default_factory=list)  # the strings that were read as numbers or dates
    hand_off_seconds: float | None = None  # in which Spark computed the rows and stored them for the workers
    shuffle_reason: str | None = None  # if the rows were shuffled to the workers instead, why
    chosen: str | None = None  # the rounds and trees that a fit without `max_iter` has chosen, and by which rows
    derived_features: list[str] = field(default_factory=list)  # the names of those that the model computes

    def __str__(self) -> str:
        decoders = zip(self.decoders or (), self.decoder_reasons or (), strict=True)
        workers = [f"{device} with {count} thread(s)" for device, count in zip(self.devices, self.threads, strict=True)]
        by_worker = "; ".join(f"{count:,}" for count in self.rows)
        path = "the direct path" if self.read_way == "direct" else "through Spark"
        lines = [
            ("Workers", _format_counts(workers)),
            ("Rows", f"{sum(self.rows):,}" + f" ({by_worker})" * (len(self.rows) > 1)),
            ("Transport", self.transport + ", encrypted with TLS" * self.encrypted),
            ("Seconds", ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in self.seconds.items())),
            ("Read", self.read_way and f"{path}, because {self.read_reason}"),
            ("Hand-off", self.hand_off_seconds and f"column blocks on the executors, in {self.hand_off_seconds:.2f} s"),
            ("Hand-off", self.shuffle_reason and f"a shuffle, because {self.shuffle_reason}"),
            ("Decoders", _format_counts([f"{name} ({reason})" for name, reason in decoders])),
            ("Chosen", self.chosen),
            ("Derived", "; ".join(self.derived_features)),
            ("Read from text", "; ".join(self.text_columns)),
            ("Positive class", self.positive_class is not None and repr(self.positive_class)),
            ("Attempts", self.attempts > 1 and self.attempts),
            ("Resumed", self.resumed_rounds and f"after round {self.resumed_rounds}, from a checkpoint"),
            ("Stopped", self.stopped_round and f"at round {self.stopped_round}, by a callback"),
            *(("Warning", warning) for warning in self.warnings),
        ]
        return "\n".join(f"{name:16}{text}" for name, text in lines if text)


def _format_counts(texts: list[str]) -> str:
    return "; ".join(f"{count} x {text}" for text, count in Counter(texts).items())


class Phases:
    """Records the wall-clock seconds of each phase, by name, in `seconds`."""

    def __init__(self, backend: Backend) -> None:
        self.seconds: dict[str, float] = {}
        self._backend = backend

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Time the enclosed block as `phase`, including the device work that it has queued."""
        started = time.perf_counter()
        with explain_memory_errors(phase):
            yield
            self._backend.finish_phase()
        self.seconds[phase] = time.perf_counter() - started
        if listener := _listener.get():
            listener(phase)


@contextmanager
def phase_listener(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell `listener` when each phase of this thread's fits ends, so that a benchmark can measure from outside."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
