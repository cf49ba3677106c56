"""Finds out whether assembled rows count as sparse, which decides the rows that an export to XGBoost is for."""

from collections.abc import Sequence

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.sparse import SparseMatrix, is_not_zero

_VALUES_TESTED_AT_ONCE = 1 << 24


def has_compressed_rows(schema: FeatureSchema, batches: Sequence[EncodedRows], collective: Collective) -> bool:
    """Tell whether a VectorAssembler stores any of these rows as a sparse Vector. All workers must call this together.

    A direct read assembles dense rows, and must still give the same record as the rows that Spark assembles. An
    assembler's column is known by its named slots.
    """
    spans = [span for column, span in schema.spans() if column.slot_names]
    if not spans:
        return False
    found = np.array([any(_is_any_compressed(batch, span) for span in spans for batch in batches)], np.int64)
    collective.max(found)
    return bool(found[0])


def _is_any_compressed(batch: EncodedRows, span: range) -> bool:
    matrix, step = batch.load_matrix(), max(1, _VALUES_TESTED_AT_ONCE // len(span))
    assert not isinstance(matrix, SparseMatrix)  # those have absent entries
    parts = (matrix[first : first + step, span.start : span.stop] for first in range(0, len(matrix), step))
    # This is the rule of Spark's `Vector.compressed`.
    return any(1.5 * (to_host(is_not_zero(part).sum(axis=1)).min() + 1) < len(span) for part in parts)
