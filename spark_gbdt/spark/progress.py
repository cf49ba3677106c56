"""Progress of a fit on the driver. The first worker sends UDP datagrams, which can neither block nor fail it."""

import hmac
import logging
import secrets
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

logger = logging.getLogger("spark_gbdt")

_REPORT = struct.Struct("!16sQ")  # token, rounds done
_BAR_WIDTH = 30
_SECONDS_BETWEEN_LINES = 10
_POLL_SECONDS = 0.05
_terminal = threading.Lock()  # of several fits at once, one draws and the others log


@dataclass(frozen=True)
class Reporter:
    """The worker's end."""

    family: int
    address: tuple[str, int]
    token: bytes

    def __call__(self, rounds: int) -> None:
        # The driver logs it if nothing arrives.
        with suppress(OSError), socket.socket(self.family, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)
            channel.sendto(_REPORT.pack(self.token, rounds), self.address)


class _Display:
    def __init__(self, total: int, draws_bar: bool) -> None:
        self.total = total
        self.draws_bar = draws_bar
        self.rounds = -1
        self.first_report: tuple[float, int] | None = None
        self.next_line = 0.0

    def update(self, rounds: int) -> None:
        if not self.rounds < rounds <= self.total:  # datagrams may overtake each other
            return
        self.rounds = rounds
        now = time.monotonic()
        text = f"round {rounds}/{self.total}"
        if self.first_report is None:
            self.first_report = now, rounds
        elif rounds < self.total:
            started, rounds_then = self.first_report
            minutes, seconds = divmod(round((now - started) / (rounds - rounds_then) * (self.total - rounds)), 60)
            text += f", {minutes}:{seconds:02} left"
        if self.draws_bar:
            self.draw(text)
        elif now >= self.next_line or rounds == self.total:
            self.next_line = now + _SECONDS_BETWEEN_LINES
            logger.info("Training: %s", text)

    def draw(self, text: str) -> None:
        bar = "#" * (_BAR_WIDTH * max(self.rounds, 0) // self.total)
        print(f"\rTraining [{bar:{_BAR_WIDTH}}] {text}\x1b[K", end="", file=sys.stderr, flush=True)


@contextmanager
def show_progress(total: int, host: str, bind_address: str) -> Iterator[Reporter | None]:
    """Show what is sent through the yielded Reporter. Workers know the driver as `host`."""
    with ExitStack() as stack:
        try:
            family, _, _, _, address = socket.getaddrinfo(bind_address.strip("[]"), 0, type=socket.SOCK_DGRAM)[0]
            channel = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            channel.bind(address)
            # Resolved here, so that a worker never waits for a name server.
            host_address = str(socket.getaddrinfo(host.strip("[]"), 0, family)[0][4][0])
        except OSError as error:
            logger.info("Progress is not shown, because the driver cannot listen on %s: %s", bind_address, error)
            reporter = None
        else:
            reporter = Reporter(family, (host_address, channel.getsockname()[1]), secrets.token_bytes(16))
            display = stack.enter_context(_open_display(total))
            stack.enter_context(_receiving(channel, reporter.token, display))
        yield reporter
    if reporter and display.rounds < 0:
        logger.info("No progress was shown: the first worker could not reach UDP port %s:%d.", *reporter.address)


@contextmanager
def _open_display(total: int) -> Iterator[_Display]:
    if not (sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield _Display(total, draws_bar=False)
        return
    try:
        display = _Display(total, draws_bar=True)
        display.draw("reading and binning")
        yield display
    finally:
        _terminal.release()
        print(file=sys.stderr)


@contextmanager
def _receiving(channel: socket.socket, token: bytes, display: _Display) -> Iterator[None]:
    stopping = threading.Event()

    def receive() -> None:
        while True:
            try:
                report = channel.recv(_REPORT.size + 1)
            except TimeoutError:
                report = b""
            if len(report) == _REPORT.size and hmac.compare_digest(report[: len(token)], token):
                display.update(_REPORT.unpack(report)[1])
            elif stopping.is_set():
                return

    channel.settimeout(_POLL_SECONDS)
    thread = threading.Thread(target=receive, name="spark-gbdt-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
