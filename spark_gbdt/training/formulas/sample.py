"""Gathers on every worker the rows on which formulas are judged, and the values from which references are found."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from spark_gbdt.backends.hashing import mixed, seed_of
from spark_gbdt.collective.base import Collective, gather_rows
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.formulas.computing import ArrayCalculator
from spark_gbdt.features.formulas.formula import Formula
from spark_gbdt.features.target_statistics import read_codes
from spark_gbdt.statistics.formula_columns import ReferenceFitter, make_keys
from spark_gbdt.training.holdout import Fold
from spark_gbdt.utils.arrays import namespace, running_sums, to_host

_SAMPLED_ROWS, _SAMPLED_VALUES = 2**18, 2**23
_FITTED_ROWS, _HELD_OUT_ROWS = 2**15, 2**14  # of a pilot. The sample's other rows only serve the references
_REFERENCE_ROWS = 2**22  # from which the model's references are found
_SAMPLING = 5  # the id of the random number stream after that of the holdout


@dataclass(frozen=True)
class SampledFold:
    """The rows of one fold, on the host and alike on all workers, though not in the same order for any partitioning."""

    fitted: EncodedRows
    held_out: EncodedRows
    references: ReferenceFitter  # it knows no held-out row, as a model knows none that it will score


def sample_folds(dataset: Dataset, folds: Sequence[Fold], seed: int, collective: Collective) -> Iterator[SampledFold]:
    """Yield a bounded sample of each fold. A query is sampled whole."""
    draws = _draw(dataset, seed)
    for fold in folds:
        fitted_rows = sum(fold.fitted_rows)
        share = min(min(_SAMPLED_ROWS, _SAMPLED_VALUES // dataset.width) / fitted_rows, 1)
        is_known = fold.is_fitted & (draws < share)
        known = _gather(dataset, is_known, collective)
        fitted = known.select(gather_rows(draws[is_known], collective) < _FITTED_ROWS / fitted_rows)
        held_out_share = min(_HELD_OUT_ROWS, _SAMPLED_VALUES // dataset.width) / fold.held_out_rows
        held_out = _gather(dataset, fold.is_held_out & (draws < held_out_share), collective)
        yield SampledFold(fitted, held_out, _make_fitter(dataset, known))


def fit_references(
    formulas: Sequence[Formula], dataset: Dataset, seed: int, collective: Collective
) -> tuple[Formula, ...]:
    """Return the formulas with the references of all training rows, or of a large sample of them."""

    def list_keys(operand: Formula, feature: int) -> np.ndarray:
        parts = [np.empty(0, np.uint64)]
        for batch in _select(dataset, is_sampled):
            parts.append(_list_keys(dataset, batch, operand, feature))
        return gather_rows(np.concatenate(parts), collective)

    is_sampled = _draw(dataset, seed) < _REFERENCE_ROWS / sum(dataset.rows)
    return tuple(map(ReferenceFitter(dataset, list_keys).fit, formulas))


def _make_fitter(dataset: Dataset, rows: EncodedRows) -> ReferenceFitter:
    return ReferenceFitter(dataset, lambda operand, feature: _list_keys(dataset, rows, operand, feature))


def _list_keys(dataset: Dataset, batch: EncodedRows, operand: Formula, feature: int) -> np.ndarray:
    """Compute the keys of a batch's values on the device of its matrix, and return them on the host."""
    matrix = batch.load_matrix()
    ((_, codes),) = read_codes(matrix, {feature: dataset.schema.categories[feature]})
    seconds = {timestamp: namespace(codes).asarray(part) for timestamp, part in dataset.get_seconds(batch).items()}
    return make_keys(to_host(ArrayCalculator(matrix, seconds).compute_feature(operand)), to_host(codes))


def _draw(dataset: Dataset, seed: int) -> np.ndarray:
    """Return a random number from 0 to 1 for each training row, which the rows of a query share."""
    units = dataset.join_on_host("keys" if dataset.empty_batch.queries is None else "queries")
    return np.asarray((mixed(units + np.uint64(seed_of(seed, _SAMPLING))) >> np.uint64(11)) / 2**53)


def _select(dataset: Dataset, mask: np.ndarray) -> Iterator[EncodedRows]:
    """Yield the rows of a mask over all training batches."""
    masks = np.split(mask, running_sums(np.array([batch.rows for batch in dataset.training], np.int64))[1:])
    for batch, part in zip(dataset.training, masks, strict=False):
        if part.any():
            yield batch if part.all() else batch.view(part)


def _gather(dataset: Dataset, mask: np.ndarray, collective: Collective) -> EncodedRows:
    """Return all workers' rows of a mask as one batch on the host."""
    matrices = [np.empty((0, dataset.width), np.float32)]
    arrays = {name: [array] for name, array in replace(dataset.empty_batch, keys=np.empty(0, np.uint64)).by_row.items()}
    for batch in _select(dataset, mask):
        matrices.append(to_host(batch.load_matrix()))
        for name, parts in arrays.items():
            parts.append(to_host(batch.by_row[name]))
    joined = np.asfortranarray(gather_rows(np.concatenate(matrices), collective))
    by_row = {name: gather_rows(np.concatenate(parts), collective) for name, parts in arrays.items()}
    return EncodedRows(lambda: joined, **by_row)
