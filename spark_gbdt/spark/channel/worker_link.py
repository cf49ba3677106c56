"""A worker's connection to the driver, which carries its heartbeats, progress reports and requests."""

import asyncio
import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from spark_gbdt.collective.background import running_in_background
from spark_gbdt.collective.heartbeat import heartbeat_interval
from spark_gbdt.collective.sockets import Certificate
from spark_gbdt.spark.channel.messages import CONNECT_SECONDS, STREAM_ERRORS, Message, Stream
from spark_gbdt.training.progress.callbacks import History, Trial

_HEARTBEAT = {"kind": "beat"}


@dataclass(frozen=True)
class Reporter:
    """The address and keys with which a task connects to the driver. Without an address, reports are dropped."""

    address: tuple[str, int] | None = None
    secret: bytes = field(default=b"", repr=False)
    certificate: Certificate | None = None

    @contextmanager
    def connect(self, timeout: float) -> Iterator["DriverLink"]:
        """Yield the link once it has connected or failed to. `timeout` is the seconds that a worker may be silent."""
        link = DriverLink(self, heartbeat_interval(timeout))
        if self.address is None:
            yield link
            return
        with running_in_background(link.keep_connected, "spark-gbdt-reports"):
            link.has_tried.wait(2 * CONNECT_SECONDS)
            yield link
            wait([link.request({"kind": "flush"})], CONNECT_SECONDS)


class DriverLink:
    """A worker's connection to the driver. A background thread runs it, so a slow driver never blocks the fit."""

    def __init__(self, reporter: Reporter, heartbeat_seconds: float) -> None:
        self._reporter, self._heartbeat_seconds = reporter, heartbeat_seconds
        self.has_tried = threading.Event()
        self.stop_rounds: dict[int, int] = {}  # by fit: the round at which the driver's callbacks have stopped it
        self._loop: asyncio.AbstractEventLoop | None = None
        # Only the loop's thread touches these.
        self._stream: Stream | None = None
        self._reports: list[Message] = []
        self._answers: dict[int, Future[bytes]] = {}
        self._numbers = itertools.count()

    def report(self, message: Message) -> None:
        """Send a message without waiting. If the stream breaks, the message is sent again on the next one."""

        def send() -> None:
            self._reports.append(message)
            if self._stream:
                self._stream.send(message)

        if self._loop:
            self._loop.call_soon_threadsafe(send)

    def request(self, message: Message, data: bytes = b"") -> Future[bytes]:
        """Send a request, and return a future of the answer.

        The future raises an `OSError` if the driver failed, or cannot be reached.
        """
        answer: Future[bytes] = Future()

        def send() -> None:
            if self._stream is None:
                answer.set_exception(ConnectionError("the worker has no connection to the driver"))
            else:
                self._answers[number := next(self._numbers)] = answer
                self._stream.send(message | {"number": number}, data)

        if self._loop:
            self._loop.call_soon_threadsafe(send)
        else:
            send()
        return answer

    async def keep_connected(self) -> None:
        """Connect to the driver, and reconnect after every failure, until cancelled."""
        self._loop = asyncio.get_running_loop()
        while True:
            with suppress(*STREAM_ERRORS):  # the driver logs it if no worker arrives
                await self._connect_and_listen()
            self.has_tried.set()
            await asyncio.sleep(self._heartbeat_seconds)

    async def _connect_and_listen(self) -> None:
        address, certificate = self._reporter.address, self._reporter.certificate
        assert address is not None
        context = certificate.make_context(server_side=False) if certificate else None
        async with asyncio.timeout(CONNECT_SECONDS):
            stream = Stream(*await asyncio.open_connection(*address, ssl=context))
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await stream.authenticate(self._reporter.secret, is_driver=False)
            self._stream = stream
            for message in (_HEARTBEAT, *self._reports):
                stream.send(message)
            self.has_tried.set()
            while True:
                self._handle(*await stream.receive())
        finally:
            heartbeats.cancel()
            stream.close()
            self._stream = None
            while self._answers:
                self._answers.popitem()[1].set_exception(ConnectionError("the connection to the driver was lost"))

    async def _send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(self._heartbeat_seconds)
            if self._stream:
                self._stream.send(_HEARTBEAT)

    def _handle(self, message: Message, data: bytes) -> None:
        if message["kind"] == "stop":
            self.stop_rounds[message["fit"]] = message["round"]
        elif message["kind"] == "error":
            error_type = FileNotFoundError if message["is_missing"] else OSError
            self._answers.pop(message["number"]).set_exception(error_type(message["text"]))
        else:
            self._answers.pop(message["number"]).set_result(data)


class RoundSender:
    """Sends each round's metrics to the driver, and never waits for it."""

    def __init__(self, link: DriverLink) -> None:
        self._link = link
        self._sent: dict[int, int] = {}  # the number of rounds already sent, by fit

    def report(self, fit: int, done: int, history: History) -> int | None:
        """Send the new rounds, and return the round at which callbacks have stopped the fit, as an `OnRounds` does."""
        sent, self._sent[fit] = self._sent.get(fit, 0), done
        metrics = {name: values[sent:done] for name, values in history.items()}
        self._link.report({"kind": "rounds", "fit": fit, "first": sent + 1, "last": done, "metrics": metrics})
        return self._link.stop_rounds.get(fit)

    def report_search(self, fit: int, news: Trial | int) -> None:
        """Send how far a fit's trials have got, or the number of rounds that it has chosen."""
        fields = {"kind": "trial", "trial": list(news)} if isinstance(news, Trial) else {"kind": "plan", "rounds": news}
        self._link.report(fields | {"fit": fit})
