"""Puts the rows of all workers in one global order, and takes a sample of them that every worker shares.

Each worker then holds a contiguous range of that order.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from spark_gbdt.backends.hashing import mixed
from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.utils.arrays import (
    Array,
    find_run_starts,
    is_on_device,
    mark_runs,
    namespace,
    stable_order,
    to_host,
    unsort,
)

SAMPLE_ROWS = 2**19


class RowOrder:
    """Moves per-row arrays into the global order and back.

    Rows are sorted by their order key (`order_keys`): the time, or else a hash of the query or the row. Rows with equal
    order keys stay on one worker, and none of them counts as earlier than another. Copies of a row have one order key,
    and follow each other in the order of their row keys, or of their contents if the rows have those.
    """

    def __init__(
        self, rows: "RowSample", sampled: np.ndarray, move: Callable[[Array], Array], collective: Collective
    ) -> None:
        """Divide the order among the workers at quantiles of `sampled`, ascending order keys that all share.

        `move` moves an array to the device on which the work is done.
        """
        self._move, self._exchange, order_keys = move, None, rows.order_keys
        if collective.size > 1:
            bounds = sampled[np.arange(1, collective.size) * len(sampled) // collective.size]
            self._exchange = AllToAllExchange(bounds.searchsorted(to_host(order_keys), "right"), collective)
        order_keys = self._distribute(order_keys)
        self.groups = None  # each sorted row's group, if the table has copies
        if rows.groups is None:
            self._order = order_keys.argsort()
        else:
            groups = self._distribute(rows.groups)
            by_key = self._distribute(rows.keys if rows.contents is None else rows.contents).argsort()
            by_group = by_key[stable_order(groups[by_key])]
            self._order = by_group[stable_order(order_keys[by_group])]
            self.groups = groups[self._order]
        self.rows = len(order_keys)
        # For each sorted row, the index of the first row with the same order key, or None if no two have the same.
        is_first = mark_runs(order_keys[self._order])
        self.tie_starts = None if self.rows < 2 or is_first.all() else find_run_starts(is_first)
        self.first_row = int(gather_rows(np.array([self.rows]), collective)[: collective.rank].sum())

    def sort(self, by_input_row: Array) -> Array:
        """Exchange an array over this worker's input rows for the array over its range of the global order."""
        return self._distribute(by_input_row)[self._order]

    def unsort(self, columns: Iterable[Array], sorted_rows: Array) -> list[Array]:
        """Return columns whose items belong to `sorted_rows` in the order that `send_back` takes."""
        places = self._order[sorted_rows]
        return [unsort(column, places) for column in columns]

    def send_back(self, unsorted: Array) -> Array:
        """Send each value back to the worker and position that its row came from."""
        return unsorted if self._exchange is None else self._exchange.answer(to_host(unsorted))

    def _distribute(self, values: Array) -> Array:
        return self._move(values if self._exchange is None else self._exchange.send(to_host(values)))


@dataclass(frozen=True)
class RowSample:
    """The per-row arrays that target statistics need, for either the shared sample or all of a worker's rows."""

    keys: Array
    order_keys: Array  # see `RowOrder`
    labels: Array
    weights: Array
    codes: Mapping[int, Array]  # category codes, by feature index
    groups: Array = None  # the lowest key among each row and its copies, or None if the table has no copies
    contents: Array = None  # a hash of the features, if identical rows within a group must not see each other

    @property
    def by_row(self) -> dict[str, Array]:
        """Return the per-row arrays that are present, other than the codes, by field name."""
        return {name: array for name, array in vars(self).items() if name != "codes" and array is not None}

    def drop_copies(self) -> "RowSample":
        """Return one row of each group of copies."""
        return self if self.groups is None else self.take(np.flatnonzero(self.keys == self.groups))

    def take(self, rows: np.ndarray) -> "RowSample":
        """Return the rows with these indexes."""
        arrays = {name: array[rows] for name, array in self.by_row.items()}
        return RowSample(**arrays, codes={feature: codes[rows] for feature, codes in self.codes.items()})


def take_row_sample(rows: RowSample, total_rows: int, collective: Collective) -> RowSample:
    """Select about SAMPLE_ROWS rows by a hash of their keys, and gather them on every worker, sorted by order key."""
    limit = np.uint64(min(2**64 * SAMPLE_ROWS // total_rows, 2**64 - 1))
    sampled = namespace(rows.keys).flatnonzero(mixed(rows.keys) <= limit)
    if collective.size == 1:  # the device can then gather the rows in their final order
        sampled = sampled[_sort_rows(rows.keys[sampled], rows.order_keys[sampled])]
    sampled_on_host = to_host(sampled)

    def gather(values: Array) -> np.ndarray:
        return gather_rows(to_host(values[sampled if is_on_device(values) else sampled_on_host]), collective)

    arrays = {name: gather(array) for name, array in rows.by_row.items()}
    sample = RowSample(**arrays, codes={feature: gather(codes) for feature, codes in rows.codes.items()})
    return sample if collective.size == 1 else sample.take(_sort_rows(sample.keys, sample.order_keys))


def _sort_rows(keys: Array, order_keys: Array) -> Array:
    """Return the order of the rows by their order keys and then their keys. One sort is enough if there are no ties."""
    order = order_keys.argsort()
    if len(order) < 2 or mark_runs(order_keys[order]).all():
        return order
    by_key = stable_order(keys)
    return by_key[stable_order(order_keys[by_key])]
