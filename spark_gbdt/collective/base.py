"""The interface of collective operations, its implementation for a single process, and the operations built on it.

Those move array items between workers, raise one worker's error on all, and convert real numbers to integers on a
shared scale, so that their sums do not depend on order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from spark_gbdt.errors import DataError
from spark_gbdt.utils.arrays import Array, namespace, unsort

Result = TypeVar("Result")

# Every loss that NCCL has caused ends with this, by which the driver knows to try again over TCP.
NCCL_ADVICE = "Set NCCL_DEBUG=WARN on the workers for details, and check NCCL_SOCKET_IFNAME, or set transport to 'tcp'."


class Collective(ABC):
    """The collective operations between the workers of one fit.

    Every worker must make the same calls in the same order, even if it has no rows. Arrays are C-contiguous int64, on
    the host or on the GPU, and have the same size on all workers.
    """

    name: str
    is_encrypted = False  # whether all that the workers send each other goes through TLS
    rank: int
    size: int
    waits_for_device: bool  # whether reducing a GPU array makes the host wait for it

    @abstractmethod
    def sum(self, array: Array) -> None:
        """Replace `array` by its sum over the workers."""

    @abstractmethod
    def max(self, array: Array) -> None:
        """Replace `array` by its elementwise maximum over the workers."""

    @abstractmethod
    def reduce_scatter(self, array: Array) -> Array:
        """Return row `rank` of the sum of `array`, which has shape (size, ...) and may be overwritten."""

    @abstractmethod
    def all_gather(self, payload: bytes) -> list[bytes]:
        """Return every worker's payload, by rank. Lengths may differ."""

    @abstractmethod
    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        """Send `payloads[r]` to rank r, and return what each rank sent here. Lengths may differ."""


class SingleProcess(Collective):
    """The collective of a fit with one worker, whose operations need no communication."""

    name = "none"
    rank = 0
    size = 1
    waits_for_device = False

    def sum(self, array: Array) -> None:
        pass

    def max(self, array: Array) -> None:
        pass

    def reduce_scatter(self, array: Array) -> Array:
        return array[0]

    def all_gather(self, payload: bytes) -> list[bytes]:
        return [payload]

    def all_to_all(self, payloads: Sequence[bytes]) -> list[bytes]:
        return list(payloads)


class AllToAllExchange:
    """Sends each array item to a given rank, and returns the answers in the items' original order.

    Items lie along an array's first axis, and `ranks` holds the receiver of each.
    """

    def __init__(self, ranks: np.ndarray, collective: Collective) -> None:
        self._collective, self._order = collective, ranks.astype(np.uint16).argsort(kind="stable")
        self._sent = np.bincount(ranks, minlength=collective.size)
        self._received = _decode_items(collective.all_to_all([count.tobytes() for count in self._sent]), self._sent)

    def send(self, items: np.ndarray) -> np.ndarray:
        """Send the items, and return those that arrive here, ordered by their sender's rank."""
        return self._exchange(items[self._order], self._sent)

    def answer(self, answers: np.ndarray) -> np.ndarray:
        """Send back one answer for each item received, and return the answers to the items that this worker sent."""
        return unsort(self._exchange(answers, self._received), self._order)

    def _exchange(self, items: np.ndarray, counts: np.ndarray) -> np.ndarray:
        parts = self._collective.all_to_all([part.tobytes() for part in np.split(items, counts.cumsum()[:-1])])
        return _decode_items(parts, items)


def gather_rows(items: np.ndarray, collective: Collective) -> np.ndarray:
    """Return all workers' items, concatenated in rank order."""
    return _decode_items(collective.all_gather(items.tobytes()), items) if collective.size > 1 else items


def _decode_items(payloads: list[bytes], like: np.ndarray) -> np.ndarray:
    return np.frombuffer(bytearray().join(payloads), like.dtype).reshape(-1, *like.shape[1:])


def agree_on_largest(parts: Iterable[Array], collective: Collective) -> float:
    """Return the largest absolute value in all workers' arrays, or 0 if there are none."""
    largest = np.array([max((float(abs(part).max()) for part in parts), default=0.0)])
    collective.max(largest.view(np.int64))  # non-negative floats order as their bits do
    return float(largest[0])


def agree_on_scale(parts: Iterable[Array], total_rows: int, collective: Collective) -> float:
    """Return a power-of-two scale, as large as is safe for the values of all workers' rows to sum within an int64."""
    largest = agree_on_largest(parts, collective)
    return math.ldexp(1.0, 62 - total_rows.bit_length() - math.frexp(largest)[1])


def to_integers(values: Array, scale: float) -> Array:
    """Multiply the values by `scale`, and round them to int64."""
    return namespace(values).rint(values.astype(np.float64) * scale).astype(np.int64)


def to_integer_weights(weights: Array, scale: float) -> Array:
    """Convert weights to integers of at least 1, so that every row counts however small its weight."""
    return namespace(weights).maximum(to_integers(weights, scale), 1)


def raise_on_all_ranks(collective: Collective, step: Callable[[], Result]) -> Result:
    """Run `step` and return its result. If it raises DataError on any worker, raise the lowest rank's on all.

    The step must make no collective call.
    """
    fault = ""
    try:
        result = step()
    except DataError as error:
        fault = str(error)
    for message in collective.all_gather(fault.encode()):
        if message:
            raise DataError(message.decode())
    return result
