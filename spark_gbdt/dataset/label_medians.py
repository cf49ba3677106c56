"""Finds out whether float32 would blur the labels, and if so agrees on the medians from which they are measured.

Margins are float32 sums, in which a step that is small beside the sum is lost. That happens if the labels, or their
offsets, are far from 0 compared with how the labels vary. Every decision here follows from counts of rows, so it does
not depend on their order or their workers, and a few outliers do not change it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.backends.records import MIN_EXPONENT
from spark_gbdt.collective.base import Collective, agree_on_largest
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.errors import DataError
from spark_gbdt.features import targets
from spark_gbdt.features.roles import Roles
from spark_gbdt.params.objectives import OBJECTIVES
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import Array, is_on_device, namespace, to_host

# Labels are blurred if their size is over this many times their spread. float32 has 8,192 steps or more to a spread
# that is within the first, and 512 within the second, which is the price of a model that XGBoost can hold.
_MAX_RATIO, MAX_RATIO_FOR_XGBOOST = 1 << 10, 1 << 14
_MIN_SIZE = 1e-25  # below this, the differences between labels are too small for float32 in any case
_MAX_RATIO_OF_INTEGERS = 2.0**46  # beyond 2^53, this leaves a spread at least 64 steps of float64
_MAX_RATE = 1e37  # keeps a label over a tiny exposure within float32
_MIN_ROWS_FOR_GPU = 1 << 18  # the host counts a smaller batch about as fast, and compiles nothing
_BUCKET_BITS = 16
_BUCKETS = 1 << _BUCKET_BITS
_BUCKET_WIDTH = 2.0**-7  # the largest relative distance between two float32 that share their first 16 bits


@dataclass(frozen=True)
class _Residuals:
    """One batch's training labels without their offsets, with all their digits."""

    values: Array  # (rows, labels)
    offset_sizes: np.ndarray | None  # (rows,): the offsets' absolute values, if they are in the labels' unit
    are_floats: bool  # whether the label column has a floating-point type, and so lost nothing by being read


def agree_on_medians(
    batches: Sequence[CheckedRows],
    roles: Roles,
    settings: Settings,
    labels: int,
    always: bool,
    backend: Backend,
    collective: Collective,
) -> tuple[float, ...]:
    """Return the median of each of the `labels` without the offsets, or () if float32 blurs none and not `always`.

    A ranker's offsets are not in the labels' unit, and are left out.
    """
    is_ranking = roles.task == "ranking"
    offset, is_log = None if is_ranking else roles.offset, has_log_link(settings)
    parts = [_read_residuals(batch, roles.label, offset, is_log) for batch in batches]
    parts = [part for part in parts if len(part.values)]
    offset_sizes = [part.offset_sizes for part in parts if part.offset_sizes is not None]
    largest_offset = agree_on_largest(offset_sizes, collective)
    suspects = (_may_be_blurred(parts, label, largest_offset, backend, collective) for label in range(labels))
    if not (always or any(suspects)):
        return ()

    are_integers = agree_on_largest((np.ones(1) for part in parts if not part.are_floats), collective)
    medians, is_blurred = [], always
    for label in range(labels):
        columns = [targets.widen(to_host(part.values[:, label])) for part in parts]
        median = _find_median(columns, collective)
        distances = [np.abs(column - median) for column in columns]
        if are_integers and abs(median) >= 2**53:
            _check_integers(roles.label, median, distances, collective)
        limits: Sequence[Array] = [max(abs(median), largest_offset) / _MAX_RATIO] * len(parts)
        if settings.exportable_to == "xgboost" and not is_ranking:  # this fit is refused, which takes most of its rows
            sizes = (0 if part.offset_sizes is None else part.offset_sizes for part in parts)
            limits = [np.maximum(size, abs(median)) / MAX_RATIO_FOR_XGBOOST for size in sizes]
        near, different = _count_near(distances, limits, collective)
        if max(abs(median), largest_offset) >= _MIN_SIZE and different:
            is_blurred |= 2 * near >= different
        elif not different:  # a constant has no spread, so it is blurred only if it would be off by 1 or more
            is_blurred |= max(abs(median), largest_offset) >= 2**24
        medians.append(median)
    return tuple(medians) if is_blurred else ()


def has_log_link(settings: Settings) -> bool:
    """Tell whether the settings name an objective whose margins are logarithms."""
    return settings.objective != "auto" and OBJECTIVES[settings.objective].link == "log"


def remove_offsets(labels: Array, offsets: Array, is_log: bool) -> Array:
    """Return float64 labels minus their offsets, or under the log link their rates for one unit of exposure."""
    offsets = offsets if labels.ndim == 1 else offsets[:, None]
    if not is_log:
        return labels - offsets
    # Larger offsets are refused later, and larger rates are far from any median that matters.
    return (labels * exact_math.exp(-offsets.clip(MIN_EXPONENT, -MIN_EXPONENT))).clip(-_MAX_RATE, _MAX_RATE)


def add_exact_targets(batch: CheckedRows, roles: Roles) -> CheckedRows:
    """Return the batch with its labels and offsets as float64 among its per-row arrays."""
    raw = batch.load()
    exact = {"exact_labels": targets.widen(targets.read_exact_labels(roles.label, raw.label))}
    if roles.offset is not None:
        exact["exact_offsets"] = targets.read_exact_offsets(roles.offset, raw.offset)
    return replace(batch, by_row=batch.by_row | exact)


def add_empty_exact_targets(empty_batch: EncodedRows) -> EncodedRows:
    """Return the empty batch with the arrays that `add_exact_targets` gives to the others."""
    offsets = None if empty_batch.offsets is None else np.empty(0)
    return replace(empty_batch, exact_labels=empty_batch.labels.astype(np.float64), exact_offsets=offsets)


def _read_residuals(batch: CheckedRows, label: str, offset: str | None, is_log: bool) -> _Residuals:
    raw, sizes = batch.load(), None
    values = targets.read_exact_labels(label, raw.label)
    values = values.reshape(len(values), -1)
    values = values if is_on_device(values) else values.copy()  # a view would keep a spilled batch in memory
    if offset is not None:
        offsets = to_host(targets.read_exact_offsets(offset, raw.offset))
        values = remove_offsets(targets.widen(to_host(values)), offsets, is_log)
        sizes = None if is_log else np.abs(offsets)
    if batch.kept is not None:
        values = values[namespace(values).asarray(batch.kept) if is_on_device(values) else to_host(batch.kept)]
        sizes = None if sizes is None else sizes[to_host(batch.kept)]
    return _Residuals(values, sizes, targets.has_float_type(raw.label))


def _may_be_blurred(
    parts: Sequence[_Residuals], label: int, largest_offset: float, backend: Backend, collective: Collective
) -> bool:
    """Return False if one pass proves that a label is not blurred, as it does for most, and otherwise True.

    Half of the rows of a blurred label lie close to its median, which a coarse histogram can rule out.
    """
    counts = np.zeros(_BUCKETS, np.int64)
    for part in parts:
        values = part.values[:, label].astype(np.float32)
        values = backend.to_device(values) if len(values) >= _MIN_ROWS_FOR_GPU else values
        buckets = (values.view(np.uint32) >> np.uint32(_BUCKET_BITS)).view(np.int32)
        if is_on_device(buckets):  # CuPy would take seconds to compile `bincount`
            on_device = namespace(buckets).zeros(_BUCKETS, np.int64)
            namespace(buckets).add.at(on_device.view(np.uint64), buckets, np.uint64(1))
            counts += to_host(on_device)
        else:
            counts += np.bincount(buckets, minlength=_BUCKETS)
    collective.sum(counts)
    used = np.flatnonzero(counts)
    values = (used.astype(np.uint32) << np.uint32(_BUCKET_BITS)).view(np.float32).astype(np.float64)
    values, counts = np.sort(values), counts[used[values.argsort()]]
    median = values[counts.cumsum().searchsorted((counts.sum() + 1) // 2)]
    size = max(abs(median), largest_offset)
    is_near = np.abs(values - median) <= 2 * _BUCKET_WIDTH * abs(median) + 2 * size / _MAX_RATIO
    return bool(2 * size >= _MIN_SIZE and 2 * counts[is_near].sum() >= counts.sum())


def _find_median(columns: Sequence[np.ndarray], collective: Collective) -> float:
    """Return the lower median of all workers' float64 values, by radix selection."""
    all_bits = ((column + 0.0).view(np.int64) for column in columns)  # the sum turns -0.0 into 0.0
    parts = [(bits ^ (bits >> 63 | -(2**63))).view(np.uint64) for bits in all_bits]  # keys that sort as the values do
    key, rank = 0, None
    for shift in range(64 - _BUCKET_BITS, -1, -_BUCKET_BITS):
        digits = [(keys >> np.uint64(shift)).astype(np.uint16) for keys in parts]
        counts = sum((np.bincount(part, minlength=_BUCKETS) for part in digits), np.zeros(_BUCKETS, np.int64))
        collective.sum(counts)
        rank = (int(counts.sum()) + 1) // 2 if rank is None else rank
        digit = int(counts.cumsum().searchsorted(rank))
        key, rank = key << _BUCKET_BITS | digit, rank - int(counts[:digit].sum())
        parts = [keys[part == digit] for keys, part in zip(parts, digits, strict=True)]
    return float(np.uint64(key ^ (2**63 if key >> 63 else 2**64 - 1)).view(np.float64))


def _count_near(distances: Sequence[np.ndarray], limits: Sequence[Array], collective: Collective) -> list[int]:
    """Return how many rows differ from the median by less than their limit, and how many differ from it at all.

    Rows at the median count for neither, or a label that mostly has one value would seem to have no spread.
    """
    counts = np.zeros(2, np.int64)
    for part, limit in zip(distances, limits, strict=True):
        counts += np.count_nonzero((part > 0) & (part < limit)), np.count_nonzero(part)
    collective.sum(counts)
    return counts.tolist()


def _check_integers(name: str, median: float, distances: Sequence[np.ndarray], collective: Collective) -> None:
    """Raise DataError if integers or decimals beyond 2^53 vary so little that even float64 blurs them."""
    near, different = _count_near(distances, [abs(median) / _MAX_RATIO_OF_INTEGERS] * len(distances), collective)
    if 2 * near >= different:
        raise DataError(
            f"Label column {name!r} holds numbers near {median:.0f} that differ only in their last digits, which a "
            "float64 prediction cannot show. Subtract that number from them."
        )
