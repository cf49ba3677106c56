"""Computes the ordered target statistics of one categorical feature or combination.

A training row gets the statistics of the earlier rows in its category, and the model gets those of all rows. Each
worker holds one range of the global row order. Every sum is an integer, so the result is the same wherever it is
computed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.dataset.category_frequencies import count_frequencies
from spark_gbdt.statistics.outcomes import Terms
from spark_gbdt.statistics.rows import RowOrder
from spark_gbdt.utils.arrays import (
    Array,
    find_run_starts,
    flush_subnormals,
    mark_runs,
    namespace,
    number_runs,
    running_sums,
    stable_order,
    to_host,
    unsort,
)

_TWO_LEADING_BITS = np.uint32(0xFFC00000)  # keeps a float32's sign, exponent and two most significant bits


@dataclass(frozen=True)
class OrderedRows:
    """The row order, the per-row terms and the priors, which the statistics of all tables share."""

    row_order: RowOrder
    terms: Terms
    priors: tuple[float, ...]
    total_rows: int
    has_times: bool
    # If the groups may be real clusters, every row counts, and this marks those that see their group's earlier rows.
    sees_group: Array = None
    contents: Array = None  # if given, those rows still do not see the rows that have the same hash here

    def means(self, rows: Array, sums: Sequence[Array]) -> Iterator[Array]:
        """Yield, for each outcome and then each prior, the category mean minus the global mean, shrunk by the prior.

        `rows` has the row counts, and `sums` has one array of integer sums for each term.
        """
        units, is_weighted = self.terms.units, self.terms.is_weighted
        weight = sums[0] * units[0] if is_weighted else rows
        for term_sum, unit in zip(sums[is_weighted:], units[is_weighted:], strict=True):
            total = term_sum * unit
            yield from (flush_subnormals(total / (weight + prior)) for prior in self.priors)


class CategorySums:
    """Prefix sums of the terms over this worker's rows, grouped by category and in row order within each group.

    Call `merge_workers` before `compute_features`. Only `merge_workers` communicates with the other workers.
    """

    def __init__(self, keys: Array, rare_key: int, ordered_rows: OrderedRows) -> None:
        """Group the rows by `keys`. Rows with `rare_key` have no category, so they neither get nor inform a mean."""
        xp = self._xp = namespace(keys)
        self._ordered_rows, self._rare_key, self._order = ordered_rows, keys.dtype.type(rare_key), stable_order(keys)
        keys = keys[self._order]
        self._is_first = mark_runs(keys)
        self._firsts, self._groups = number_runs(self._is_first)
        term_sums = [running_sums(term[self._order]) for term in ordered_rows.terms.integers]
        copy_groups = ordered_rows.row_order.groups
        self._starts_group = None if copy_groups is None else self._is_first | mark_runs(copy_groups[self._order])
        if self._starts_group is None or ordered_rows.sees_group is not None:
            counts = xp.arange(len(keys) + 1)
        else:  # a row and its copies count once
            counts = running_sums(self._starts_group.astype(np.int64))
        self._prefix_sums = [counts, *term_sums]
        self._keys = keys[self._firsts]

    def merge_workers(
        self, max_values: int | None, min_rows: int, collective: Collective
    ) -> tuple[np.ndarray, np.ndarray]:
        """Merge the sums of all workers, and choose the categories that the model keeps.

        Return their ascending keys, and their statistics as float32 (features per table, categories).
        """
        keys, ends = self._keys, self._find_ends(self._firsts)
        self._starts = [cumulative[self._firsts] for cumulative in self._prefix_sums]
        totals = [cumulative[ends] - start for cumulative, start in zip(self._prefix_sums, self._starts, strict=True)]
        self._rows = totals[0]
        if collective.size > 1:
            keys, totals = self._exchange_totals(to_host(keys), np.column_stack(list(map(to_host, totals))), collective)
        kept = keys != self._rare_key
        if max_values is not None:
            min_rows = max(min_rows, count_frequencies([totals[0][kept]], collective)[0].min_rows(max_values))
        self._min_rows, self._is_kept = min_rows, (self._keys != self._rare_key) & (self._rows >= min_rows)
        kept = namespace(keys).flatnonzero(kept & (totals[0] >= min_rows))
        rows, *sums = (column[kept] for column in totals)
        values = to_host(namespace(rows).stack([*self._ordered_rows.means(rows, sums), _round_counts(rows)]))
        if collective.size == 1:
            return to_host(keys[kept]), values
        keys, values = gather_rows(to_host(keys[kept]), collective), gather_rows(values.T, collective)
        order = keys.argsort()
        return keys[order], values[order].T.copy()

    def compute_features(self) -> list[Array]:
        """Return the training rows' values of each target-statistic feature, for `RowOrder.send_back`."""
        ordered_rows, groups = self._ordered_rows, self._groups
        row_order, tie_starts, earlier = ordered_rows.row_order, self._order, slice(-1)
        if row_order.tie_starts is not None:
            tie_starts = row_order.tie_starts[self._order]
            earlier = find_run_starts(self._is_first | mark_runs(tie_starts))
        sums = [total[earlier] - start[groups] for total, start in zip(self._prefix_sums, self._starts, strict=True)]
        others = self._rows[groups] - 1  # leave out the row itself, as when a new row is scored
        is_kept = self._is_kept[groups]
        if ordered_rows.sees_group is not None:
            # A row is blind to its run of rows, which is its group, or else only itself and its duplicates.
            sees_group, starts = ordered_rows.sees_group[self._order], self._xp.ones(len(groups), bool)
            if ordered_rows.contents is not None:
                starts = self._starts_group | mark_runs(ordered_rows.contents[self._order])
            (group_firsts, group_ends), (firsts, ends) = map(self._find_runs, (self._starts_group, starts))
            for item, total in zip(sums, self._prefix_sums, strict=True):
                item += (total[firsts] - total[group_firsts]) * sees_group
            others -= self._xp.where(sees_group, ends - firsts, group_ends - group_firsts) - 1
            is_kept &= others >= self._min_rows - 1  # a value that only the group has saved would give the group away
        for item in (*sums, others):
            item *= is_kept
        rows, *sums = sums
        if ordered_rows.has_times:  # extrapolate the category's share of the earlier rows to all rows
            earlier_rows = (tie_starts + row_order.first_row).clip(1, None)
            others = rows * float(ordered_rows.total_rows) / earlier_rows
        return row_order.unsort([*ordered_rows.means(rows, sums), _round_counts(others)], self._order)

    def _find_runs(self, is_first: Array) -> tuple[Array, Array]:
        """Return for each row where its run starts and ends."""
        firsts, runs = number_runs(is_first)
        return firsts[runs], self._find_ends(firsts)[runs]

    def _find_ends(self, firsts: Array) -> Array:
        return self._xp.concatenate([firsts, self._xp.full(1, len(self._order), np.int64)])[1:]

    def _exchange_totals(
        self, keys: np.ndarray, totals: np.ndarray, collective: Collective
    ) -> tuple[np.ndarray, list[Array]]:
        """Add the sums of earlier workers' ranges to this worker's prefix sums, and fetch the global row counts.

        Return the keys and the global totals of the share of the categories that this worker has summed.
        """
        exchange = AllToAllExchange((keys % keys.dtype.type(collective.size)).astype(np.int64), collective)
        keys, totals = exchange.send(keys), exchange.send(totals)
        order = stable_order(keys)
        firsts, groups = number_runs(mark_runs(keys[order]))
        cumulative = np.column_stack([running_sums(column) for column in totals[order].T])
        merged = np.diff(cumulative[np.append(firsts, len(keys))], axis=0)
        answers = np.column_stack([merged[groups, 0], cumulative[:-1] - cumulative[firsts[groups]]])
        self._rows, *before = map(self._xp.asarray, exchange.answer(unsort(answers, order)).T.copy())
        self._starts = [start - earlier for start, earlier in zip(self._starts, before, strict=True)]
        return keys[order[firsts]], list(merged.T)


def _round_counts(rows: Array) -> Array:
    """Round row counts down to 1, 2, 3, 4, 6, 8, 12 and so on, as float32.

    An exact count would identify the category, and would be off by one at scoring time.
    """
    return (rows.astype(np.float64).astype(np.float32).view(np.uint32) & _TWO_LEADING_BITS).view(np.float32)
