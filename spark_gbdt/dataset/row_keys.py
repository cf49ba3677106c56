"""Computes each row's key, the 64-bit hash from which the row's random numbers are derived.

The key hashes the row's content and its number among identical rows. Identical rows can swap their numbers without
changing the model, so it does not matter which gets which.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.hashing import mixed, seed_of
from spark_gbdt.collective.base import AllToAllExchange, Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.utils.arrays import Array, mark_runs, namespace, number_runs, running_sums, to_host, unsort


def add_keys(batches: list[EncodedRows], seed: int, backend: Backend, collective: Collective) -> None:
    """Replace each batch in `batches` by one that has `keys` and `contents`.

    `backend` must be able to read the matrices.
    """
    xp = backend.xp
    feature_hashes = [backend.sampling.hash_rows(batch.load_matrix()) for batch in batches]
    batches[:] = [replace(batch, contents=feature_hashes[index][:, 0].copy()) for index, batch in enumerate(batches)]
    add_targets = partial(mix_in_targets, backend=backend)
    hashes = xp.concatenate([xp.empty((0, 2), np.uint64), *map(add_targets, batches, feature_hashes)])
    feature_hashes.clear()
    copies = _number_copies(hashes, collective).astype(np.uint64)
    keys = mixed(hashes[:, 0] + mixed(hashes[:, 1] + copies + np.uint64(seed_of(seed))))
    starts = running_sums(np.array([batch.rows for batch in batches], np.int64)).tolist()
    batches[:] = [replace(batch, keys=keys[starts[index] : starts[index + 1]]) for index, batch in enumerate(batches)]


def mix_in_targets(batch: EncodedRows, hashes: Array, backend: Backend) -> Array:
    """Mix each row's labels, weight, offset, time, query and group into its feature hashes, in place, and return them.

    Any exact timestamps are mixed in too, since formulas tell rows apart by them. `hashes` is uint64 (rows, 2).
    """
    xp = backend.xp

    def bits(values: Array) -> Array:
        return xp.ascontiguousarray(values).view(np.uint32).astype(np.uint64)

    labels = batch.labels.reshape(batch.rows, -1).T
    weights = xp.ones(batch.rows, np.float32) if batch.weights is None else batch.weights
    # The targets are mixed twice in total, so that their term differs from any feature's term in the hash.
    targets = mixed(bits(labels[0]) << np.uint64(32) | bits(weights))
    offsets = batch.offsets if batch.exact_offsets is None else batch.exact_offsets.view(np.uint64)
    seconds = () if batch.seconds is None else batch.seconds.T.copy().view(np.uint64)
    for column in (*labels[1:], offsets, batch.times, batch.queries, batch.groups, *seconds):
        if column is not None:
            targets = mixed(targets + (bits(column) if column.dtype == np.float32 else backend.to_device(column)))
    hashes[:, 0] += mixed(targets)
    hashes[:, 1] += mixed(~targets)
    return hashes


def _number_copies(hashes: Array, collective: Collective) -> Array:
    """Number the rows that have equal hashes 0, 1, 2 and so on, across all workers."""
    xp = namespace(hashes)
    order, firsts, groups = _group_hashes(hashes)
    numbers = xp.arange(len(hashes)) - firsts[groups]
    if collective.size > 1:
        counts = np.diff(to_host(firsts), append=len(hashes))
        numbers += xp.asarray(_count_on_lower_ranks(to_host(hashes[order[firsts]]), counts, collective))[groups]
    return unsort(numbers, order)


def _count_on_lower_ranks(distinct: np.ndarray, counts: np.ndarray, collective: Collective) -> np.ndarray:
    """Return for each distinct hash how many rows have it on workers of lower rank.

    Each worker does the counting for a share of the hashes.
    """
    exchange = AllToAllExchange((distinct[:, 0] % np.uint64(collective.size)).view(np.int64), collective)
    order, firsts, groups = _group_hashes(exchange.send(distinct))
    cumulative = running_sums(exchange.send(counts)[order])[:-1]
    return exchange.answer(unsort(cumulative - cumulative[firsts][groups], order))


def _group_hashes(hashes: Array) -> tuple[Array, Array, Array]:
    """Return the order that sorts the hashes, where each group of equal hashes starts, and each sorted row's group."""
    xp = namespace(hashes)
    order = hashes[:, 0].argsort()
    is_first, collides = mark_runs(hashes[:, 0][order]), mark_runs(hashes[:, 1][order])
    if (collides & ~is_first).any():  # collisions in the first word are rare, so one sort is usually enough
        order = xp.lexsort(hashes.T[::-1].copy())
        is_first |= mark_runs(hashes[:, 1][order])
    return order, *number_runs(is_first)
