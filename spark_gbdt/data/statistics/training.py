"""Gives a dataset its derived features, and finds room for the work."""

import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np

from spark_gbdt.arrays import Array, copy_into, to_host
from spark_gbdt.backend import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.data.dataset import Dataset, EncodedRows
from spark_gbdt.data.dealing import gathered
from spark_gbdt.data.encodings import MOST_FOR_SETS, Categories
from spark_gbdt.data.statistics.ordered import History, Tally
from spark_gbdt.data.statistics.outcomes import Outcomes, Terms
from spark_gbdt.data.statistics.sample import Sample, draw_sample
from spark_gbdt.data.statistics.tables import Statistic, beside, codes_in, combined_keys
from spark_gbdt.data.statistics.timeline import Timeline
from spark_gbdt.memory import free_host_bytes, mapped_file_bytes
from spark_gbdt.settings import Settings
from spark_gbdt.sparse import starts_of

_MOST_COMBINED = 48  # features, since every pair of them is tried
_SHARE_OF_MEMORY = 0.4  # of what is free: for the codes, for the derived features, and for the tables in hand
_WORK_BYTES, _WORK_BYTES_PER_OUTCOME = 112, 40  # for each row of a table in hand
_RARE_COMBINATION = 0


def may_have_statistics(dataset: Dataset, settings: Settings) -> bool:
    return bool(_singles(dataset.categories) or _combinable(dataset.categories, settings))


def with_statistics(
    dataset: Dataset, settings: Settings, spill_folder: str | None, backend: Backend, collective: Collective
) -> Dataset:
    """The runs need their keys. `backend` is one that reads their matrices."""
    singles, combinable = _singles(dataset.categories), _combinable(dataset.categories, settings)
    spans = [slice(*ends) for ends in pairwise(starts_of(np.array([len(run.labels) for run in dataset.runs], int)))]
    rows = _own_rows(dataset, sorted({*singles, *combinable}), spans, spill_folder, backend)
    sample = draw_sample(rows, sum(dataset.rows), collective)
    outcomes = Outcomes(len(dataset.classes)) if dataset.classes else Outcomes.of_regression(sample.labels)
    wanted: list[tuple[int, ...]] = [(feature,) for feature in singles]
    if combinable:
        from spark_gbdt.data.statistics.search import choose_combinations  # a GPU needs Numba for nothing else

        unseen_codes = {feature: len(dataset.schema.categories[feature]) for feature in combinable}
        # The best come last, and get the entries that the others leave.
        wanted += choose_combinations(sample, unseen_codes, outcomes, settings, backend.threads)[::-1]
    if not wanted:
        return dataset

    derived = _empty((len(wanted), outcomes.derived_features, len(rows.keys)), np.float32, spill_folder, backend)
    statistics = tuple(_find(wanted, dataset, rows, sample, outcomes, settings, derived, backend, collective))
    derived = derived.reshape(len(wanted) * outcomes.derived_features, len(rows.keys))

    def widened(run: EncodedRows, span: slice) -> EncodedRows:
        return replace(run, load_matrix=lambda: beside(run.load_matrix(), [backend.to_device(derived[:, span])]))

    dataset.runs[:] = map(widened, dataset.runs, spans)
    return replace(dataset, statistics=statistics)


def _singles(categories: Mapping[int, Categories]) -> list[int]:
    return [feature for feature, own in categories.items() if own.encoding == "statistics" and len(own.table)]


def _combinable(categories: Mapping[int, Categories], settings: Settings) -> list[int]:
    sizes = {feature: len(own.table) + 1 for feature, own in categories.items() if own.may_combine}
    largest = sorted(sizes, key=lambda feature: -sizes[feature])[:_MOST_COMBINED]
    is_wanted = settings.max_combinations and settings.max_combination_size > 1 and len(largest) > 1
    return largest if is_wanted and sizes[largest[0]] * sizes[largest[1]] > MOST_FOR_SETS else []


def _empty(shape: tuple[int, ...], kind: type, spill_folder: str | None, backend: Backend) -> Array:
    """On the device if it fits there, or else on the host or on disk."""
    size = math.prod(shape) * np.dtype(kind).itemsize
    if size <= _SHARE_OF_MEMORY * backend.free_bytes():
        return backend.xp.empty(shape, kind)
    if size <= _SHARE_OF_MEMORY * free_host_bytes():
        return np.empty(shape, kind)
    return mapped_file_bytes((size,), spill_folder).view(kind).reshape(shape)


def _own_rows(
    dataset: Dataset, features: list[int], spans: list[slice], spill_folder: str | None, backend: Backend
) -> Sample:
    def joined(parts: list[Array], kind: type) -> Array:
        return backend.xp.concatenate([backend.xp.empty(0, kind), *map(backend.to_device, parts)])

    runs, tables = dataset.runs, {feature: dataset.schema.categories[feature] for feature in features}
    keys, labels = joined([run.keys for run in runs], np.uint64), joined([run.labels for run in runs], np.float32)
    moments = joined([run.times for run in runs], np.uint64) if dataset.has_times else keys
    weights = joined([run.weights for run in runs], np.float32) if dataset.has_weights else backend.xp.ones_like(labels)
    codes = dict(zip(features, _empty((len(features), len(keys)), np.int32, spill_folder, backend), strict=True))
    for run, span in zip(runs, spans, strict=True):
        for feature, own in codes_in(run.load_matrix(), tables):
            copy_into(codes[feature][span], own)
    return Sample(keys, moments, labels, weights, codes)


def _find(
    wanted: list[tuple[int, ...]],
    dataset: Dataset,
    rows: Sample,
    sample: Sample,
    outcomes: Outcomes,
    settings: Settings,
    derived: Array,
    backend: Backend,
    collective: Collective,
) -> Iterator[Statistic]:
    """Fills `derived`, by table."""
    total_rows, tables = sum(dataset.rows), dataset.schema.categories
    place, at_once = _workplace(total_rows // collective.size, outcomes, backend, collective)
    timeline = Timeline(rows.moments, sample.moments, place, collective)
    weights = timeline.ordered(rows.weights) if dataset.has_weights else None
    terms = Terms.of(outcomes, timeline.ordered(rows.labels), weights, total_rows, collective)
    history = History(timeline, terms, outcomes.priors, total_rows, dataset.has_times)
    entries_left = settings.max_combination_entries

    def tally(features: tuple[int, ...], codes: list[Array]) -> Tally:
        if len(features) == 1:
            return Tally(codes[0], len(tables[features[0]]), history)
        keys = combined_keys(codes)
        for feature, own in zip(features, codes, strict=True):
            keys *= own != len(tables[feature])
        return Tally(keys, _RARE_COMBINATION, history)

    def settled(number: int, own: Tally) -> Statistic:
        nonlocal entries_left
        features = wanted[number]
        if len(features) == 1:
            codes, values = own.settle(None, collective)
            by_code = np.zeros((values.shape[1], len(tables[features[0]]) + 2), np.float32)
            by_code[:, codes] = values.T
            return Statistic(features, np.empty(0, np.uint64), by_code)
        keys, values = own.settle(entries_left // (len(wanted) - number), collective)
        entries_left -= len(keys)
        return Statistic(features, keys, np.pad(values.T.copy(), [(0, 0), (0, 1)]))

    with ThreadPoolExecutor(at_once) as pool:
        each: Callable[..., Iterator] = pool.map if at_once > 1 and place is to_host else map
        for first in range(0, len(wanted), at_once):
            together = wanted[first : first + at_once]
            codes = [[timeline.ordered(rows.codes[feature]) for feature in features] for features in together]
            tallies = list(each(tally, together, codes))
            yield from (settled(number, own) for number, own in enumerate(tallies, first))
            for number, columns in enumerate(each(Tally.derived, tallies), first):
                for target, column in zip(derived[number], columns, strict=True):
                    copy_into(target, timeline.returned(column))
            del codes, tallies


def _workplace(
    rows: int, outcomes: Outcomes, backend: Backend, collective: Collective
) -> tuple[Callable[[Array], Array], int]:
    """How to move arrays to where there is room for the work, and the tables that all workers take at once."""
    table_bytes = max(rows, 1) * (_WORK_BYTES + _WORK_BYTES_PER_OUTCOME * outcomes.count)
    is_on_gpu = backend.name == "cuda" and table_bytes <= 2 * _SHARE_OF_MEMORY * backend.free_bytes()
    at_once = 1 if is_on_gpu else min(backend.threads, int(_SHARE_OF_MEMORY * free_host_bytes() / table_bytes))
    return backend.to_device if is_on_gpu else to_host, max(1, int(gathered(np.array([at_once]), collective).min()))
