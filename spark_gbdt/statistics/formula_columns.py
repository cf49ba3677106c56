"""Adds the features of formulas to a dataset's rows, and fits the tables that formulas look values up in."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.categories import MIN_ROWS_IN_CLEAR
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.formulas.encoder import FormulaEncoder, insert_features
from spark_gbdt.features.formulas.formula import REFERENCES, Formula
from spark_gbdt.statistics.training_rows import allocate
from spark_gbdt.utils.arrays import Array, copy_into, mark_runs, ordered_bits
from spark_gbdt.utils.memory import SpillFolder


def insert_formulas(
    batches: Sequence[EncodedRows],
    formulas: Sequence[Formula],
    dataset: Dataset,
    spill_folder: SpillFolder,
    reader: Backend,
) -> list[EncodedRows]:
    """Return batches whose matrices, when loaded, also have the formulas' features. Those are computed only once."""
    if not (formulas and batches):
        return [replace(batch, seconds=None) for batch in batches]
    encoder, first = FormulaEncoder(formulas, dataset.schema, reader.to_device), len(dataset.schema.feature_names)
    stored = allocate((len(formulas) * sum(batch.rows for batch in batches),), np.float32, spill_folder, reader)

    def load(load_matrix: Callable[[], Array], columns: Array) -> Array:
        return insert_features(load_matrix(), first, reader.to_device(columns))

    widened = []
    for batch in batches:
        columns = stored[: len(formulas) * batch.rows].reshape(len(formulas), batch.rows)
        stored = stored[columns.size :]
        copy_into(columns, encoder.compute(batch.load_matrix(), dataset.get_seconds(batch)))
        widened.append(replace(batch, load_matrix=partial(load, batch.load_matrix, columns), seconds=None))
    return widened


class ReferenceFitter:
    """Finds the lowest, the median and the highest value of a formula in each category.

    They are values of the rows themselves, so they do not depend on the rows' order, and a price that equals its
    product's usual one gives a ratio of exactly 1.
    """

    def __init__(self, dataset: Dataset, list_keys: Callable[[Formula, int], np.ndarray]) -> None:
        """`list_keys` returns the `make_keys` of all rows that count, for a formula and a categorical feature."""
        self._tables, self._list_keys = dataset.schema.categories, list_keys
        self._fit = cache(self._fit_all)

    def fit(self, formula: Formula) -> Formula:
        """Return the formula with the tables of its references."""
        return formula.with_tables(self._find_table)

    def _find_table(self, part: Formula) -> np.ndarray:
        if part.operation not in REFERENCES:
            return np.asarray(part.table)
        return np.asarray(self._fit(part.operands[0], part.feature)[REFERENCES.index(part.operation)])

    def _fit_all(self, operand: Formula, feature: int) -> np.ndarray:
        """Return float32 of shape (references, codes). An unseen category gets NaN, as does one of few rows."""
        keys, unseen = np.sort(self._list_keys(operand, feature)), len(self._tables[feature])
        codes = (keys >> np.uint64(32)).astype(np.int64)
        firsts = np.flatnonzero(mark_runs(codes))
        counts = np.diff(firsts, append=len(keys))
        is_kept = (counts >= MIN_ROWS_IN_CLEAR) & (codes[firsts] != unseen)
        firsts, counts = firsts[is_kept], counts[is_kept]
        bits = keys[np.stack([firsts, firsts + counts // 2, firsts + counts - 1])].astype(np.uint32)
        tables = np.full((len(REFERENCES), unseen + 2), np.nan, np.float32)
        tables[:, codes[firsts]] = np.where(bits >> 31, bits ^ np.uint32(2**31), ~bits).view(np.float32)
        return tables


def make_keys(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return for each finite float32 value a uint64 that sorts by the row's code and then by the value."""
    keys = codes.astype(np.uint64) << np.uint64(32) | ordered_bits(values)
    return np.asarray(keys[np.isfinite(values)])
