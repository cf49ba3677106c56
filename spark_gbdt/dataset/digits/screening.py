"""Rules out, at little cost, the features for which `quantiles.py` would find that float32 is fine enough.

Each function takes and returns masks over all features, and all workers must call it together. A cell is the set of
values that round to one float32.
"""

from collections import defaultdict

import numpy as np

from spark_gbdt.collective.base import AllToAllExchange, Collective, gather_rows
from spark_gbdt.dataset.digits.quantiles import BINS, NOISE_BITS, measure_noise
from spark_gbdt.dataset.digits.reader import NumberReader, count_distinct
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.features.borders import round_to_cells
from spark_gbdt.features.values.exact_numbers import WHOLE_IN_FLOAT32, ExactNumbers, NumberBlock
from spark_gbdt.utils.arrays import is_on_device, mark_runs, namespace, to_host
from spark_gbdt.utils.sparse import mask_of

_FIRST_ROWS = 256
_SAMPLE_ROWS = 64 * BINS
_MIN_EXPECTED = 32  # a count with this expectation falls below an eighth of it less than once in a billion times
_MIN_ROWS_TO_DRAW = 8 * BINS  # with fewer weighted rows, a sample costs more than it saves
_SAMPLED_VALUES_AT_ONCE = 1 << 24


def find_rounded(reader: NumberReader, collective: Collective) -> np.ndarray:
    """Return the numeric features that may have a value which float32 lacks."""
    schema = reader.schema
    is_numeric = ~mask_of(list(schema.categories), len(schema.feature_names))
    rounded, has_text = np.zeros(len(is_numeric), bool), any(column.text for column in schema.columns)

    def examine(batch: CheckedRows) -> None:
        if (batch.may_round or has_text) and (is_numeric & ~rounded).any():
            features = batch.load().features
            for rows in (slice(_FIRST_ROWS), slice(None)):  # most measurements show in the first rows
                for block in features.read_numbers(schema, is_numeric & ~rounded, rows, only_rounded=True):
                    rounded[block.span][block.find_rounded()] = True

    reader.map(examine, collective)
    return _find_any(rounded & is_numeric, collective)


def screen_sample(reader: NumberReader, wanted: np.ndarray, collective: Collective) -> tuple[np.ndarray, np.ndarray]:
    """Return the features that a sample clears, and those in which it shows two values in one cell.

    A feature needs borders only if a cell has a `BINS`th of its lighter values' weight on each side of some point.
    The rows are drawn by weight, so such a cell shows if the sample has enough lighter values. No other clears.
    """
    cleared, merged = np.zeros(len(wanted), bool), np.zeros(len(wanted), bool)
    if not wanted.any() or (drawn := _draw_rows(reader, collective)) is None:
        return cleared, merged
    chosen, is_whole = drawn
    features, step = np.flatnonzero(wanted), _SAMPLED_VALUES_AT_ONCE // min(reader.total_rows, _SAMPLE_ROWS)
    for first in range(0, len(features), step):
        group = features[first : first + step]
        samples, has_remainders = _collect_samples(reader, group, chosen, collective)
        own = group[collective.rank :: collective.size]
        verdicts = reader.pool.map(_judge_sample, samples, has_remainders[own], [is_whole] * len(own))
        cleared[own], merged[own] = np.array(list(verdicts), bool).reshape(-1, 2).T
    return _find_any(cleared, collective), _find_any(merged, collective)


def _draw_rows(reader: NumberReader, collective: Collective) -> tuple[dict[int, np.ndarray], bool] | None:
    """Return the sampled rows by the id of their batch, and whether they are simply all the training rows."""
    weights = []
    for batch in reader.batches:
        part, kept = batch.by_row.get("weights"), batch.kept
        if part is not None and kept is not None:
            part = part * namespace(part).asarray(kept) if is_on_device(part) else part * to_host(kept)
        part = kept if part is None else part
        weights.append(None if part is None else part.astype(np.float64))
    totals = [
        batch.rows if part is None else float(part.sum()) for batch, part in zip(reader.batches, weights, strict=True)
    ]
    is_weighted = any("weights" in batch.by_row for batch in reader.batches)
    total, weighted = gather_rows(np.array([[sum(totals), is_weighted]], np.float64), collective).sum(axis=0)
    if weighted and reader.total_rows < _MIN_ROWS_TO_DRAW:
        return None
    is_whole, random = not weighted and total <= _SAMPLE_ROWS, np.random.default_rng(collective.rank)
    chosen = {}
    for batch, part, batch_total in zip(reader.batches, weights, totals, strict=True):
        if is_whole:
            rows = np.arange(batch.rows) if part is None else np.flatnonzero(to_host(part))
        else:
            positions = np.sort(random.random(random.poisson(_SAMPLE_ROWS * batch_total / total))) * batch_total
            rows = positions.astype(np.int64)
            if part is not None:
                xp = namespace(part)
                rows = to_host(xp.searchsorted(part.cumsum(), xp.asarray(positions), "right")).clip(0, batch.rows - 1)
        chosen[id(batch)] = rows
    return chosen, bool(is_whole)


def _collect_samples(
    reader: NumberReader, features: np.ndarray, chosen: dict[int, np.ndarray], collective: Collective
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return all workers' sampled doubles of this worker's share of `features`, and a mask of those with remainders."""
    wanted = mask_of(features, len(reader.schema.feature_names))
    parts, has_remainders = defaultdict(list), np.zeros(len(wanted), bool)

    def read(batch: CheckedRows) -> list[tuple[int, np.ndarray]]:
        rows, columns = chosen[id(batch)], []
        for block in batch.load().features.read_numbers(reader.schema, wanted, rows) if len(rows) else ():
            for feature, stored, numbers in block.iterate_columns(wanted):
                zeros = 0 if stored is None else len(rows) - len(stored)
                columns.append((feature, np.append(numbers.doubles, np.zeros(zeros)) if zeros else numbers.doubles))
                if numbers.remainders is not None:
                    has_remainders[feature] = True
        return columns

    for columns in reader.map(read, collective):
        for feature, doubles in columns:
            parts[feature].append(doubles)
    samples = [np.concatenate([np.empty(0), *parts.pop(feature, [])]) for feature in features.tolist()]
    if (size := collective.size) > 1:
        received = collective.all_to_all([b"".join(part.data for part in samples[rank::size]) for rank in range(size)])
        own = len(samples[collective.rank :: size])
        samples = list(np.hstack([np.frombuffer(payload).reshape(own, -1) for payload in received])) if own else []
    return samples, _find_any(has_remainders, collective)


def _judge_sample(doubles: np.ndarray, has_remainders: bool, is_whole: bool) -> tuple[bool, bool]:
    """Return whether one feature's sample clears it, and whether it has two values in one cell."""
    doubles.sort()
    doubles = doubles[: doubles.searchsorted(np.nan)]
    cells, is_first = round_to_cells(doubles), mark_runs(doubles)
    # The values before and at these indices share a cell. Equal doubles may differ in their remainders.
    seconds = np.flatnonzero((cells[1:] == cells[:-1]) & (is_first[1:] | has_remainders)) + 1
    runs = np.diff(np.flatnonzero(is_first), append=len(doubles))
    repeats = np.sort(runs[runs > 1])[-BINS:]
    light = len(doubles) - int(repeats.sum()) - (BINS - len(repeats))  # fewer than `BINS` values can be heavy
    side = max(light // (8 * BINS), 1)
    middles = seconds[(seconds >= side) & (seconds + side <= len(doubles))]
    is_clear = (is_whole or light >= _MIN_EXPECTED * BINS) and not (
        cells[middles - side] == cells[middles + side - 1]
    ).any()
    return is_clear, bool((doubles[seconds - 1] < doubles[seconds] - measure_noise(doubles[seconds])).any())


def find_merged(reader: NumberReader, wanted: np.ndarray, collective: Collective) -> np.ndarray:
    """Return the features that have two values in one cell, in any rows.

    It sorts one key for each value, so it suits a sparse table with a million features too. A key holds the feature,
    the cell, and in the remaining bits a checksum of the value.
    """
    merged, checksum_bits = np.zeros(len(wanted), bool), np.uint64(32 - len(wanted).bit_length())
    if not wanted.any():
        return merged

    def make_keys(features: np.ndarray, numbers: ExactNumbers) -> np.ndarray:
        doubles, cells = numbers.doubles, round_to_cells(numbers.doubles)
        merged[features[(cells == 0) & (doubles != 0)]] = True  # with the zeros that sparse rows do not store
        dropped = np.where(abs(doubles) < WHOLE_IN_FLOAT32, np.uint64(51 - NOISE_BITS), np.uint64(0))
        digits = (doubles.view(np.uint64) + ((np.uint64(1) << dropped) >> np.uint64(1))) >> dropped
        if numbers.remainders is not None:
            digits += (numbers.remainders + 0.0).view(np.uint64)
        places = (features.astype(np.uint64) << np.uint64(32) | cells.view(np.uint32)) << checksum_bits
        return _drop_repeats((places | digits % ((np.uint64(1) << checksum_bits) - np.uint64(1)))[doubles == doubles])

    def list_keys(block: NumberBlock, wanted: np.ndarray) -> list[np.ndarray]:
        if block.is_sparse:
            is_wanted = wanted[block.span][block.values.features]
            numbers = ExactNumbers.of_array(block.values.values[is_wanted])
            return [make_keys(block.values.features[is_wanted] + block.first, numbers)]
        distinct = (
            (feature, count_distinct(numbers, None)[0]) for feature, _, numbers in block.iterate_columns(wanted)
        )
        return [
            make_keys(np.full(len(points), feature), ExactNumbers(points.real.copy(), points.imag))
            for feature, points in distinct
        ]

    def read(batch: CheckedRows) -> list[np.ndarray]:
        if not (others := reader.mask_others(features, on_device, batch)).any():
            return []
        blocks = batch.load().features.read_numbers(reader.schema, others, slice(None))
        return [keys for block in blocks for keys in list_keys(block, others)]

    features = np.flatnonzero(wanted).tolist()
    on_device = reader.find_on_device(features, collective)
    parts = [keys for of_batch in reader.map(read, collective) for keys in of_batch]
    for feature, doubles, _ in on_device.count(lambda _: (None, None)):
        parts.append(make_keys(np.full(len(doubles), feature), ExactNumbers(doubles)))
    keys = parts[0] if len(parts) == 1 else _drop_repeats(np.concatenate([np.empty(0, np.uint64), *parts]))
    if collective.size > 1:
        ranks = ((keys >> (checksum_bits + np.uint64(32))) % np.uint64(collective.size)).view(np.int64)
        keys = _drop_repeats(AllToAllExchange(ranks, collective).send(keys))
    places = keys >> checksum_bits
    merged[places[~mark_runs(places)] >> np.uint64(32)] = True
    return _find_any(merged, collective)


def _drop_repeats(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[mark_runs(keys)]


def _find_any(mask: np.ndarray, collective: Collective) -> np.ndarray:
    """Return the mask of the features that any worker marks."""
    return mask_of(gather_rows(np.flatnonzero(mask), collective), len(mask))
