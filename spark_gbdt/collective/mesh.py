"""Rounds of messages between all workers, and what happens when one of them fails."""

import contextlib
import select
import socket
import struct
import threading
from collections.abc import Generator, Mapping

from spark_gbdt.collective import notice
from spark_gbdt.collective.handshake import Channel, Connections
from spark_gbdt.errors import GBDTError, WorkerError

_HEADER = struct.Struct("!64sQ")  # the call that the sender is in, and the bytes that follow
_NOTICE_SECONDS = 2.0  # how far a peer's notice may trail the end of its data connection

# Moves one message over a non-blocking socket, and yields whenever it has to wait.
Transfer = Generator[None, None, None]


class Mesh:
    """In a round every worker sends one message to every other, so each sees for itself who disagrees or is gone."""

    def __init__(self, rank: int, connections: Connections, timeout: float) -> None:
        self.rank = rank
        self.peers = sorted({peer for peer, _ in connections})
        self._data = {peer: connections[peer, Channel.DATA] for peer in self.peers}
        self._notices = {peer: connections[peer, Channel.NOTICE] for peer in self.peers}
        self._peer_of_descriptor = {connection.fileno(): peer for (peer, _), connection in connections.items()}
        self._timeout = timeout
        self._failure: GBDTError | None = None
        self._received_notice = b""
        self._notice_lock = threading.Lock()  # `wait_for_failure` may run on another thread

    def round(
        self, call: str, outgoing: Mapping[int, memoryview], incoming: Mapping[int, memoryview] | None = None
    ) -> Mapping[int, memoryview]:
        """Send `outgoing[peer]` to each peer, and return what each sent. All must name the same `call`.

        Messages are received into `incoming`, or without it into new buffers of whatever length was sent.
        """
        if self._failure:
            raise self._failure
        buffers = dict(incoming or {})
        transfers = {}
        for peer in self.peers:
            transfers[peer, select.POLLOUT] = _send(self._data[peer], call, outgoing[peer])
        for peer in self.peers:
            transfers[peer, select.POLLIN] = self._receive(peer, call, buffers)
        try:
            self._run(transfers, call)
        except GBDTError as error:
            self._failure = error  # the streams are now out of step for good
            raise
        return buffers

    def wait_for_failure(self, seconds: float) -> GBDTError | None:
        """Watch, outside a round, for a peer that leaves."""
        poller = select.poll()
        for connection in self._notices.values():
            poller.register(connection, select.POLLIN)
        events = poller.poll(seconds * 1000)
        return self._why_gone(self._peer_of_descriptor[events[0][0]]) if events else None

    def abort(self, error: BaseException) -> None:
        """Tell the peers the first cause, which may itself have come from a peer, and close."""
        message = self._received_notice or notice.encode(error, self.rank)
        for connection in self._notices.values():
            with contextlib.suppress(OSError):
                connection.send(message)
        self._failure = self._failure or WorkerError(f"Rank {self.rank} has left the fit.")
        self.close()

    def close(self) -> None:
        for connection in (*self._notices.values(), *self._data.values()):
            connection.close()

    def _run(self, transfers: dict[tuple[int, int], Transfer], call: str) -> None:
        # Sends and receives advance together, or two large messages would each wait for the other to be read.
        ready = list(transfers)
        while True:
            for peer, event in ready:
                try:
                    next(transfers[peer, event])
                except StopIteration:
                    del transfers[peer, event]
                except OSError:
                    raise self._why_gone(peer) from None
            if not transfers:
                return
            awaited = dict.fromkeys((peer for peer, _ in transfers), 0)
            for peer, event in transfers:
                awaited[peer] |= event
            active = self._wait(awaited, call)
            ready = [(peer, event) for peer, event in transfers if peer in active]

    def _wait(self, events_by_peer: Mapping[int, int], call: str) -> set[int]:
        poller = select.poll()
        for peer, events in events_by_peer.items():
            poller.register(self._data[peer], events)
        active = {self._peer_of_descriptor[descriptor] for descriptor, _ in poller.poll(self._timeout * 1000)}
        if not active:
            silent = " and ".join(f"rank {peer}" for peer in sorted(events_by_peer))
            raise WorkerError(
                f"No answer from {silent} for {self._timeout:g} s while rank {self.rank} was in {call}."
                " If the worker is only slow, raise workerTimeout."
            )
        return active

    def _receive(self, peer: int, call: str, buffers: dict[int, memoryview]) -> Transfer:
        header = memoryview(bytearray(_HEADER.size))
        yield from _fill(self._data[peer], header)
        padded_call, length = _HEADER.unpack(header)
        their_call = padded_call.rstrip(b"\0").decode(errors="replace")
        if their_call != call:
            raise WorkerError(f"The workers disagree: rank {self.rank} is in {call}, but rank {peer} in {their_call}.")
        if peer not in buffers:
            buffers[peer] = memoryview(bytearray(length))
        if length != len(buffers[peer]):
            raise WorkerError(f"The workers disagree: rank {peer} sent {length} bytes, not {len(buffers[peer])}.")
        yield from _fill(self._data[peer], buffers[peer])

    def _why_gone(self, peer: int) -> GBDTError:
        with self._notice_lock:
            if self._failure is None:
                message = _read_notice(self._notices[peer], min(self._timeout, _NOTICE_SECONDS))
                if reported := notice.decode(message):
                    self._received_notice = message
                self._failure = reported or WorkerError(
                    f"Lost the connection to rank {peer}: that worker was killed, or the network failed."
                )
            return self._failure


def _send(connection: socket.socket, call: str, payload: memoryview) -> Transfer:
    header = _HEADER.pack(call.encode(), len(payload))
    sent = 0
    while True:
        with contextlib.suppress(BlockingIOError):
            sent += connection.sendmsg([header[sent:], payload[max(sent - len(header), 0) :]])
        if sent == len(header) + len(payload):
            return
        yield


def _fill(connection: socket.socket, buffer: memoryview) -> Transfer:
    while len(buffer):
        try:
            count = connection.recv_into(buffer)
        except BlockingIOError:
            yield
            continue
        if count == 0:
            raise ConnectionResetError
        buffer = buffer[count:]


def _read_notice(connection: socket.socket, seconds: float) -> bytes:
    message = b""
    with contextlib.suppress(OSError):
        connection.settimeout(seconds)
        while len(message) < notice.MOST_BYTES and (part := connection.recv(notice.MOST_BYTES - len(message))):
            message += part
    return message
