"""The driver's end of the workers' streams, which takes their reports and answers their requests."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from spark_gbdt.collective.background import in_background, running_in_background
from spark_gbdt.collective.sockets import Certificate, listen
from spark_gbdt.spark.channel.arrivals import Arrival
from spark_gbdt.spark.channel.messages import CONNECT_SECONDS, STREAM_ERRORS, Message, Stream
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.training.progress.callbacks import Trial

logger = logging.getLogger("spark_gbdt")

_POLL_SECONDS = 0.05

Answerer = Callable[[Message, bytes], bytes]


@dataclass
class ReceivedRounds:
    """The rounds that have reached the driver, and the rounds at which callbacks have stopped fits.

    The receiving thread writes all but `stop_rounds`, which the caller's thread writes.
    """

    metrics: dict[tuple[int, int], dict[str, float]] = field(default_factory=dict)  # by fit and round
    latest: tuple[int, int] | None = None  # the fit and the round. All earlier ones have arrived
    stop_rounds: dict[int, int] = field(default_factory=dict)
    planned: dict[int, int] = field(default_factory=dict)  # the rounds of each fit that has chosen them
    trial: tuple[int, Trial] | None = None  # the fit and the trial, while one runs

    def record(self, message: Message) -> None:
        """Record a report. It may repeat an earlier one, after a worker has connected or started again."""
        if message["kind"] == "trial":
            self.trial = message["fit"], Trial(*message["trial"])
        elif message["kind"] == "plan":
            self.planned[message["fit"]], self.trial = message["rounds"], None
        else:
            self._record_rounds(message)

    def _record_rounds(self, message: Message) -> None:
        fit, first, last = message["fit"], message["first"], message["last"]
        for done in range(first, last + 1):
            self.metrics[fit, done] = {name: values[done - first] for name, values in message["metrics"].items()}
        self.latest = max(self.latest or (0, 0), (fit, last))


@dataclass
class ReportReceiver:
    """The driver's record of what one stage's workers have reported. `reporter` tells them how to connect."""

    reporter: Reporter = Reporter()
    received: int = 0  # counts messages and parts of messages, to show that workers are alive
    checked_tasks: set[int] = field(default_factory=set)  # the tasks of the preflight check that have reported
    rounds: ReceivedRounds = field(default_factory=ReceivedRounds)
    warnings: list[tuple[int, str]] = field(default_factory=list)  # each with the number of its fit
    models: dict[str, dict[int, bytes]] = field(default_factory=dict)  # by name, each file's chunks in order
    arrivals: list[Arrival] = field(default_factory=list)  # the tasks that have joined a gathering, in order
    answer: Answerer | None = None  # serves requests, each on a separate thread


@contextmanager
def open_receiver(
    host: str, bind_address: str, ports: Sequence[int], encrypts: bool = False
) -> Iterator[ReportReceiver]:
    """Listen for the tasks of one stage, which know the driver as `host`."""
    certificate = Certificate.generate() if encrypts else None
    try:
        listener = listen(bind_address, ports, allows_wildcard=True)
    except OSError as error:
        _warn_of_silence(f"the driver cannot listen on {bind_address}: {error}")
        yield ReportReceiver()
        return
    with listener:
        try:
            # The name is resolved here, so that a worker never waits for a name server.
            address = str(socket.getaddrinfo(host.strip("[]"), 0, listener.family)[0][4][0]), listener.getsockname()[1]
        except OSError as error:
            _warn_of_silence(f"the driver's name {host} cannot be resolved: {error}")
            address = None
        receiver = ReportReceiver(Reporter(address, secrets.token_bytes(32), certificate))
        with running_in_background(partial(_Server(receiver).serve, listener), "spark-gbdt-receiver"):
            yield receiver
    if address and not receiver.received:
        _warn_of_silence(f"no worker reached the driver's TCP port {address[0]}:{address[1]} (workerPorts)")


class _Server:
    """Serves all connections on one event loop, so that a client that sends nothing blocks no other."""

    def __init__(self, receiver: ReportReceiver) -> None:
        self._receiver, certificate = receiver, receiver.reporter.certificate
        self._context = certificate.make_context(server_side=True) if certificate else None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stops_sent: dict[Stream, set[int]] = {}  # for each open stream, the fits whose stop has been sent
        self._arrivals: dict[Stream, Arrival] = {}

    async def serve(self, listener: socket.socket) -> None:
        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._keep(asyncio.create_task(self._listen(Stream(reader, writer))))

        server = await asyncio.start_server(accept, sock=listener, ssl=self._context, backlog=socket.SOMAXCONN)
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                self._send_stops()
        finally:
            server.close()

    def _keep(self, task: asyncio.Task[None]) -> None:
        """Hold on to a task until it is done, because the event loop does not."""
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _listen(self, stream: Stream) -> None:
        try:
            with suppress(*STREAM_ERRORS):  # a live worker reconnects, and a lost one times out
                async with asyncio.timeout(CONNECT_SECONDS):
                    await stream.authenticate(self._receiver.reporter.secret, is_driver=True)
                self._stops_sent[stream] = set()
                while True:
                    self._handle(stream, *await stream.receive(partial(self._count_activity, stream)))
        finally:
            self._stops_sent.pop(stream, None)
            if arrival := self._arrivals.pop(stream, None):
                arrival.is_connected = False
            stream.close()

    def _count_activity(self, stream: Stream) -> None:
        self._receiver.received += 1
        if arrival := self._arrivals.get(stream):
            arrival.signs += 1

    def _handle(self, stream: Stream, message: Message, data: bytes) -> None:
        self._count_activity(stream)
        match message["kind"]:
            case "checked":
                self._receiver.checked_tasks.add(message["task"])
            case "rounds" | "trial" | "plan":
                self._receiver.rounds.record(message)
            case "warning":
                self._receiver.warnings.append((message["fit"], message["text"]))
            case "model":
                self._receiver.models.setdefault(message["name"], {})[message["chunk"]] = data
                stream.send({"kind": "answer", "number": message["number"]})
            case "flush":
                stream.send({"kind": "answer", "number": message["number"]})
            case "request":
                self._keep(asyncio.create_task(self._answer(stream, message, data)))
            case "join":
                self._arrivals[stream] = Arrival(message["partition"], message["place"], _answer_later(stream, message))
                self._receiver.arrivals.append(self._arrivals[stream])
            case "exchange" | "row" | "finished":
                self._handle_gathered(stream, message, data)

    def _handle_gathered(self, stream: Stream, message: Message, data: bytes) -> None:
        arrival = self._arrivals.get(stream)
        if arrival is None:  # the worker's first stream broke, which has ended the attempt
            stream.close()
        elif message["kind"] == "exchange":
            arrival.answer = _answer_later(stream, message)
            arrival.endpoint = data
        elif message["kind"] == "row":
            arrival.rows.append((message["type"], data))
            stream.send({"kind": "answer", "number": message["number"]})
        else:
            arrival.loss = message["loss"]
            arrival.has_finished = True
            stream.send({"kind": "answer", "number": message["number"]})

    async def _answer(self, stream: Stream, request: Message, data: bytes) -> None:
        try:
            if self._receiver.answer is None:
                raise PermissionError("the driver serves no requests in this stage")
            call = in_background(partial(self._receiver.answer, request, data))
            result = await asyncio.wrap_future(call)
        except Exception as error:  # whatever it is, the worker waits for it
            details = {"text": str(error), "is_missing": isinstance(error, FileNotFoundError)}
            stream.send({"kind": "error", "number": request["number"]} | details)
        else:
            stream.send({"kind": "answer", "number": request["number"]}, result)

    def _send_stops(self) -> None:
        stop_rounds = self._receiver.rounds.stop_rounds.copy()
        for stream, sent in self._stops_sent.items():
            for fit in stop_rounds.keys() - sent:
                stream.send({"kind": "stop", "fit": fit, "round": stop_rounds[fit]})
                sent.add(fit)


def _answer_later(stream: Stream, request: Message) -> Callable[[bytes], None]:
    """Return a function with which any thread can answer a request."""
    loop = asyncio.get_running_loop()

    def answer(data: bytes) -> None:
        loop.call_soon_threadsafe(stream.send, {"kind": "answer", "number": request["number"]}, data)

    return answer


def _warn_of_silence(reason: str) -> None:
    logger.warning(
        "Progress is not shown, callbacks are called only after the last round, "
        "and a single worker that freezes is not noticed, because %s.",
        reason,
    )
