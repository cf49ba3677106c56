"""Each row's key, from which its random draws come: a hash of its content and of its number among identical rows.

Identical rows can swap their numbers without changing the model, so it does not matter which gets which.
"""

from dataclasses import replace

import numpy as np

from spark_gbdt.arrays import Array, namespace, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.dataset import Dataset, EncodedRows
from spark_gbdt.hashing import mixed, seed_of
from spark_gbdt.sparse import starts_of


def add_keys(dataset: Dataset, seed: int, backend: Backend, collective: Collective) -> None:
    """Gives every run its keys. `backend` is one that reads the dataset's matrices."""
    xp, runs = backend.xp, dataset.runs
    parts = [_hashes(run, backend) for run in runs]
    hashes = xp.concatenate([xp.empty((0, 2), np.uint64), *parts])
    del parts
    copies = _copy_numbers(hashes, collective).astype(np.uint64)
    keys = mixed(hashes[:, 0] + mixed(hashes[:, 1] + copies + np.uint64(seed_of(seed))))
    starts = starts_of(np.array([len(run.labels) for run in runs], np.int64)).tolist()
    runs[:] = [replace(run, keys=keys[first:end]) for run, first, end in zip(runs, starts, starts[1:], strict=False)]


def _hashes(run: EncodedRows, backend: Backend) -> Array:
    hashes, xp = backend.sampling.hash_rows(run.load_matrix()), backend.xp
    labels, weights = (
        xp.ascontiguousarray(array).view(np.uint32).astype(np.uint64)
        for array in (run.labels, xp.ones_like(run.labels) if run.weights is None else run.weights)
    )
    targets = mixed(labels << np.uint64(32) | weights)  # mixed twice in all, so that it is no feature's item
    hashes[:, 0] += mixed(targets)
    hashes[:, 1] += mixed(~targets)
    return hashes


def _copy_numbers(hashes: Array, collective: Collective) -> Array:
    xp = namespace(hashes)
    order, firsts, groups = _grouped(hashes)
    numbers = xp.arange(len(hashes)) - firsts[groups]
    if collective.size > 1:
        counts = np.diff(to_host(firsts), append=len(hashes))
        numbers += xp.asarray(_copies_on_lower_ranks(to_host(hashes[order[firsts]]), counts, collective))[groups]
    unsorted = xp.empty_like(numbers)
    unsorted[order] = numbers
    return unsorted


def _copies_on_lower_ranks(distinct: np.ndarray, counts: np.ndarray, collective: Collective) -> np.ndarray:
    """Each worker tallies one range of hashes for all. `distinct` ascends."""
    bounds = np.array([2**64 * rank // collective.size for rank in range(1, collective.size)], np.uint64)
    asked = np.split(np.column_stack([distinct, counts.astype(np.uint64)]), distinct[:, 0].searchsorted(bounds))
    received = [np.frombuffer(part, np.uint64) for part in collective.all_to_all([part.tobytes() for part in asked])]
    entries = np.concatenate(received).reshape(-1, 3)
    order, firsts, groups = _grouped(entries[:, :2])
    passed = starts_of(entries[order, 2].astype(np.int64))[:-1]
    answers = np.empty_like(passed)
    answers[order] = passed - passed[firsts][groups]
    replies = np.split(answers, np.cumsum([len(part) // 3 for part in received])[:-1])
    return np.frombuffer(b"".join(collective.all_to_all([reply.tobytes() for reply in replies])), np.int64)


def _grouped(hashes: Array) -> tuple[Array, Array, Array]:
    """An order that sorts the hashes, where in it each distinct one begins, and which of those each place has."""
    xp = namespace(hashes)
    order = hashes[:, 0].argsort()
    is_first, collides = _changes(hashes[:, 0][order]), _changes(hashes[:, 1][order])
    if (collides & ~is_first).any():  # rare enough that one sort usually does
        order = xp.lexsort(hashes.T[::-1].copy())
        is_first |= _changes(hashes[:, 1][order])
    return order, xp.flatnonzero(is_first), xp.cumsum(is_first) - 1


def _changes(values: Array) -> Array:
    differs = namespace(values).ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs
