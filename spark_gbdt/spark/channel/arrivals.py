"""The driver's record of a task that has joined a gathering, and the seat that makes such a task a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Seat:
    """A worker's part in a fit."""

    rank: int
    size: int
    threads: int


@dataclass(eq=False)
class Arrival:
    """One attempt of a task, for as long as its first stream lasts. The receiving thread writes the fields."""

    partition: int
    place: str  # the executor, and the GPU if the fit uses one
    answer: Callable[[bytes], None]  # answers the task's latest request, from any thread
    signs: int = 0  # counts its messages and their parts
    endpoint: bytes | None = None  # what it wants to tell the other workers
    rows: list[tuple[str, bytes]] = field(default_factory=list)  # of `outcome.SCHEMA`
    loss: str | None = None  # if it has lost a peer, the message
    has_finished: bool = False
    is_connected: bool = True
