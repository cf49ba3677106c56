"""Decides which training rows a trial holds out.

Rows that must stay on one side form a unit: a group that the user has named, a query, a row with its copies, or else a
single row. A unit's side follows from its hash or its time, and so never from the worker that has its rows.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from spark_gbdt.backends.hashing import mixed, seed_of
from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.statistics.copies.groups import Copies, Relatives
from spark_gbdt.utils.arrays import mark_runs, number_runs, to_host, unsort

MAX_TRIAL_ROWS = 4_000_000  # of a larger table, the trials use a random sample of about this many
_LARGE_TABLE_ROWS = 100_000
_SHARE, _SHARE_OF_LARGE_TABLE = 0.2, 0.1
_MAX_FOLDS, _MAX_TRIED_FOLDS = 3, 20
# All folds together should hold out this many rows, and one unusual row for every few of them.
_WANTED_ROWS, _ROWS_PER_UNUSUAL_ROW = 1500, 4
_WANTED_RANKED_ROWS = 30_000  # a ranking metric has one term for each query, and moves in steps
_MIN_ROWS = 50
_SAMPLED_TIMES = 2**16
_HOLDOUT = 4  # the id of the random number stream after those of the trees and the gradients


@dataclass(frozen=True)
class Fold:
    """One split of this worker's training rows, as two masks on the host. A row may be in neither."""

    is_fitted: np.ndarray
    is_held_out: np.ndarray
    fitted_rows: list[int]  # by worker
    held_out_rows: int  # on all workers together
    is_by_time: bool


class Holdout:
    """Makes the folds of a dataset's training rows. All workers must use it together."""

    def __init__(self, dataset: Dataset, relatives: Relatives, seed: int, collective: Collective) -> None:
        """The training batches must have their row keys."""
        copies, self.has_hidden_groups = relatives.copies, relatives.has_hidden_groups
        # Whether held-out rows may have copies on the other side. The user's groups are trusted to prevent that.
        self.leaks = dataset.empty_batch.groups is None and (
            relatives.has_near_copies or self.has_hidden_groups or _may_be_clusters(copies)
        )
        self._collective, self._rows = collective, sum(dataset.rows)
        self._draws = mixed(_find_units(dataset, copies) + np.uint64(seed_of(seed, _HOLDOUT)))
        self._is_used = _draw(mixed(self._draws), MAX_TRIAL_ROWS / self._rows)
        self._is_unusual = _mark_unusual(dataset, collective)
        self._wanted_rows = _WANTED_ROWS if dataset.empty_batch.queries is None else _WANTED_RANKED_ROWS
        self._times = None
        if dataset.empty_batch.times is not None:
            self._times = _find_first_times(self._draws, dataset.join_on_host("times"), collective)

    def make_folds(self, share: float | None, more: int = 1, max_folds: int = _MAX_FOLDS) -> list[Fold]:
        """Return the folds, which hold out different rows, or none if the table cannot be split.

        `share` is the user's `validation_fraction`. The folds aim to hold out `more` times the usual number of rows.
        """
        if self._rows < _MIN_ROWS:
            return []
        share = share or (_SHARE if self._rows < _LARGE_TABLE_ROWS else _SHARE_OF_LARGE_TABLE)
        if self._times is not None and (latest := self._hold_out_latest(self._times, share)):
            return [latest]
        used, unusual = self._count(self._is_used, self._is_used & self._is_unusual).sum(axis=0).tolist()
        wanted = math.ceil(more * self._wanted_rows / (share * max(min(used, _ROWS_PER_UNUSUAL_ROW * unusual), 1)))
        return list(islice(self._hold_out_at_random(share), min(wanted, max_folds)))

    def _hold_out_at_random(self, share: float) -> Iterator[Fold]:
        """Yield the folds of consecutive ranges of hashes, except where a few large units make one very uneven."""
        for number in range(min(int(1 / share), _MAX_TRIED_FOLDS)):
            is_in_range = _draw(self._draws, (number + 1) * share) & ~_draw(self._draws, number * share)
            if fold := self._make_fold(is_in_range, share, is_by_time=False):
                yield fold

    def _hold_out_latest(self, times: np.ndarray, share: float) -> Fold | None:
        """Return the fold of the latest units, unless so many have one time that no border gives about that share."""
        is_sampled = _draw(mixed(~self._draws), _SAMPLED_TIMES / self._rows)
        sample = np.sort(gather_rows(times[is_sampled], self._collective))
        if not len(sample):
            return None
        border = sample[min(int((1 - share) * len(sample)), len(sample) - 1)]
        with_border, without = (
            np.count_nonzero(is_late) / len(sample) for is_late in (sample >= border, sample > border)
        )
        takes_border = with_border < 1 and (not without or with_border - share <= share - without)
        return self._make_fold(times >= border if takes_border else times > border, share, is_by_time=True)

    def _make_fold(self, is_held_out: np.ndarray, share: float, is_by_time: bool) -> Fold | None:
        """Return the fold, or None if either side has no unusual row, or under a quarter of its share of the rows."""
        masks = self._is_used & ~is_held_out, self._is_used & is_held_out
        counts = self._count(*masks, *(mask & self._is_unusual for mask in masks))
        fitted, held_out, *unusual = counts.sum(axis=0).tolist()
        if not all(unusual) or min(held_out / share, fitted / (1 - share)) < (fitted + held_out) / 4:
            return None
        return Fold(*masks, counts[:, 0].tolist(), held_out, is_by_time)

    def _count(self, *masks: np.ndarray) -> np.ndarray:
        """Return the rows in each mask, of shape (workers, masks)."""
        return gather_rows(np.array([list(map(np.count_nonzero, masks))], np.int64), self._collective)


def _draw(hashes: np.ndarray, share: float) -> np.ndarray:
    """Return a mask of the lowest share of all possible hashes."""
    return hashes >> np.uint64(32) < np.uint64(min(share, 1) * 2**32)


def _may_be_clusters(copies: Copies | None) -> bool:
    """Tell whether the groups may be one class's real clusters, such as the frauds on a card, which will recur."""
    return copies is not None and copies.may_recur and copies.rule.is_one_sided


def _find_units(dataset: Dataset, copies: Copies | None) -> np.ndarray:
    """Return the id of each row's unit. What may be a real cluster is split, or no trial could learn from it."""
    for name in "groups", "queries":
        if name in dataset.empty_batch.by_row:
            return dataset.join_on_host(name)
    if copies is not None and not _may_be_clusters(copies):
        return copies.groups
    return dataset.join_on_host("keys") if copies is None or copies.contents is None else copies.contents


def _find_first_times(units: np.ndarray, times: np.ndarray, collective: Collective) -> np.ndarray:
    """Return for each row the earliest time of its unit, over all workers."""
    exchange = AllToAllExchange((units % np.uint64(collective.size)).view(np.int64), collective)
    units, times = exchange.send(units), exchange.send(times)
    if len(units):
        order = units.argsort()
        firsts, numbers = number_runs(mark_runs(units[order]))
        times = np.minimum.reduceat(times[order], firsts)[unsort(numbers, order)]
    return exchange.answer(times)


def _mark_unusual(dataset: Dataset, collective: Collective) -> np.ndarray:
    """Return a mask of the rows that are not of the most common class, or without classes whose labels are not 0.

    Where those are few, a loss is mostly theirs.
    """
    labels = np.concatenate([dataset.empty_batch.labels, *(to_host(batch.labels) for batch in dataset.training)])
    if not dataset.classes or dataset.label_count > 1:
        return (labels != 0).reshape(len(labels), dataset.label_count).any(axis=1)
    counts = np.bincount(labels.astype(np.int32), minlength=len(dataset.classes))
    collective.sum(counts)
    return labels != counts.argmax()
