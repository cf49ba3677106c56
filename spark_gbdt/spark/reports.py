"""Workers tell the driver that they live and how far they are. UDP can neither block nor fail them."""

import hmac
import logging
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from spark_gbdt.collective.listening import listen
from spark_gbdt.collective.pulse import seconds_between_beats
from spark_gbdt.spark.rounds import Arrived, RoundSender

logger = logging.getLogger("spark_gbdt")

_REPORT = struct.Struct("!16sQ")  # token, and a count such as the rounds done. 0 is only a sign of life
_POLL_SECONDS = 0.05
_LONGEST_DATAGRAM = 65_535
_MOST_AT_ONCE = 10_000  # datagrams, so that a flood does not keep their reader for ever


@dataclass(frozen=True)
class Reporter:
    """The worker's end. Without an address it does nothing."""

    family: int = socket.AF_INET
    address: tuple[str, int] | None = None
    token: bytes = field(default=b"", repr=False)

    def __call__(self, count: int) -> None:
        if self.address is not None:
            # The driver logs it if nothing arrives.
            with suppress(OSError), socket.socket(self.family, socket.SOCK_DGRAM) as channel:
                channel.setblocking(False)
                channel.sendto(_REPORT.pack(self.token, count), self.address)

    @contextmanager
    def beating(self, timeout: float) -> Iterator[None]:
        self(0)
        with _repeating(lambda: self(0), seconds_between_beats(timeout), "spark-gbdt-beats"):
            yield

    @contextmanager
    def sending_rounds(self) -> Iterator[RoundSender]:
        """Its reports carry a message after the count, and the driver may answer them."""
        with socket.socket(self.family, socket.SOCK_DGRAM) as channel:
            channel.setblocking(False)

            def send(count: int, message: bytes) -> None:
                if self.address is not None:
                    with suppress(OSError):
                        channel.connect(self.address)  # so that nobody else can answer
                        channel.send(_REPORT.pack(self.token, count) + message)

            yield RoundSender(send, lambda: [answer for _, answer, _ in _waiting(channel, self.token)])


@dataclass
class Inbox:
    """The driver's end."""

    reporter: Reporter = Reporter()
    received: int = 0
    counts: set[int] = field(default_factory=set)
    rounds: Arrived = field(default_factory=Arrived)
    sender: Any = None  # the address that they last came from


@contextmanager
def open_inbox(host: str, bind_address: str, ports: Sequence[int]) -> Iterator[Inbox]:
    """Workers know the driver as `host`."""
    try:
        channel = listen(bind_address, ports, socket.SOCK_DGRAM)
    except OSError as error:
        _warn_of_silence(f"the driver cannot listen on {bind_address}: {error}")
        yield Inbox()
        return
    with channel:
        try:
            # Resolved here, so that a worker never waits for a name server.
            address = str(socket.getaddrinfo(host.strip("[]"), 0, channel.family)[0][4][0]), channel.getsockname()[1]
        except OSError as error:
            _warn_of_silence(f"the driver's name {host} cannot be resolved: {error}")
            address = None
        inbox = Inbox(Reporter(channel.family, address, secrets.token_bytes(16)))
        channel.setblocking(False)
        try:
            with _repeating(lambda: _receive(channel, inbox), _POLL_SECONDS, "spark-gbdt-reports"):
                yield inbox
        finally:
            _receive(channel, inbox)
    if address and not inbox.received:
        _warn_of_silence(f"no worker reached the driver's UDP port {address[0]}:{address[1]} (workerPorts)")


def _receive(channel: socket.socket, inbox: Inbox) -> None:
    token = inbox.reporter.token
    for count, message, sender in _waiting(channel, token):
        inbox.received += 1
        if count:
            inbox.counts.add(count)
        if message:
            inbox.rounds.take(message)
            inbox.sender = sender
    if answer := inbox.rounds.answer():  # at every poll, since it may be lost too
        with suppress(OSError):
            channel.sendto(_REPORT.pack(token, 0) + answer, inbox.sender)


def _waiting(channel: socket.socket, token: bytes) -> Iterator[tuple[int, bytes, Any]]:
    """The count, message and sender of each datagram that has come with the token."""
    for _ in range(_MOST_AT_ONCE):
        try:
            datagram, sender = channel.recvfrom(_LONGEST_DATAGRAM)
        except OSError:  # there are no more, or one that was sent has been refused
            return
        if len(datagram) >= _REPORT.size and hmac.compare_digest(datagram[: len(token)], token):
            yield _REPORT.unpack_from(datagram)[1], datagram[_REPORT.size :], sender


def _warn_of_silence(reason: str) -> None:
    logger.warning(
        "Progress is not shown, callbacks are called only after the last round, "
        "and a lone worker that freezes is not noticed, because %s.",
        reason,
    )


@contextmanager
def _repeating(step: Callable[[], None], seconds: float, name: str) -> Iterator[None]:
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.wait(seconds):
            step()

    thread = threading.Thread(target=repeat, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
