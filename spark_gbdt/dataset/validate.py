"""Validates a worker's batches as they arrive, and summarises each for the other workers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from spark_gbdt.dataset.raw_rows import RawRows, rows_of_table
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.features import targets
from spark_gbdt.features.batch_features import MatrixFeatures
from spark_gbdt.features.device.cudf_features import CudfFeatures
from spark_gbdt.features.device.upload import UploadedColumns
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.text_targets import parse_target, summarize_label
from spark_gbdt.features.values.columns import is_text
from spark_gbdt.utils.arrays import Array, is_on_device, to_host
from spark_gbdt.utils.limits import check_feature_count

# By role: the name of the resulting per-row array, and the function that validates and converts the column.
_CHECKS: dict[str, tuple[str, Callable[[str, targets.Target], Array]]] = {
    "weight": ("weights", targets.read_weights),
    "offset": ("offsets", targets.read_offsets),
    "time": ("times", targets.read_times),
    "query": ("queries", partial(targets.read_ids, "query")),
    "group": ("groups", partial(targets.read_ids, "group")),
    "validation": ("flags", targets.read_flags),
}


@dataclass(frozen=True)
class CheckedRows:
    """A validated batch whose features and label are not encoded yet."""

    load: Callable[[], RawRows]
    suits_any_thread: bool  # false if encoding it needs CuPy's current stream, which only the worker's thread has
    counts_on_host: bool  # whether its categories are counted on the host
    needs_no_copy: bool  # whether the input can serve as the matrix, provided that it has no categories
    may_round: bool  # whether float32 may lack some of its numbers
    rows: int  # the number of rows with a positive weight
    by_row: dict[str, Array]  # weights, offsets, times and queries, under their field names in `EncodedRows`
    kept: Array | None  # mask of the training rows with a positive weight; None if that is every row
    held: Array | None  # mask of the validation rows with a positive weight; None without a validation column
    uploaded: UploadedColumns | None  # as in `RawRows`


def validate_batches(
    source: Iterable[RawRows], roles: Roles, spill_store: SpillStore
) -> tuple[list[CheckedRows], list[dict[str, Any]]]:
    """Validate and store each batch.

    Return the batches that have a row of positive weight, and a JSON-serializable summary of each non-empty batch.
    """
    batches, summaries = [], []
    for raw in source:
        if not raw.features.rows:
            continue
        columns = raw.features.describe_columns()
        check_feature_count(len(roles.features) + sum((column.slots or 1) - 1 for column in columns))
        by_row = {
            array: check(roles.by_role[role], parse_target(role, roles.by_role[role], getattr(raw, role)))
            for role, (array, check) in _CHECKS.items()
            if role in roles.by_role
        }
        kept, held = _make_masks(by_row.get("weights"), by_row.pop("flags", None))
        rows, validation = raw.features.rows if kept is None else _count(kept), 0 if held is None else _count(held)
        if rows or validation:
            counts_on_host = not (isinstance(raw.features, MatrixFeatures) and raw.features.is_on_device)
            on_device = map(is_on_device, [raw.label, kept, *by_row.values()])
            batch = CheckedRows(
                load=_store_rows(raw, roles, spill_store),
                suits_any_thread=counts_on_host and not (isinstance(raw.features, CudfFeatures) or any(on_device)),
                counts_on_host=counts_on_host,
                needs_no_copy=raw.features.needs_no_copy and kept is None,
                may_round=raw.features.may_round(),
                rows=rows + validation,
                by_row=by_row,
                kept=kept,
                held=held,
                uploaded=raw.uploaded,
            )
            batches.append(batch)
        summary = {
            "rows": rows,
            "validation_rows": validation,
            "absent": raw.features.count_absent() * rows // raw.features.rows,
            "columns": {column.name: vars(column) for column in columns},
            "strings": _list_plain_strings(raw, roles),
            **summarize_label(roles, raw.label, [kept, held] if validation else [kept]),
        }
        summaries.append(summary)
    return batches, summaries


def _list_plain_strings(raw: RawRows, roles: Roles) -> list[str]:
    """Return the string features that their type does not declare to be categories, as a dictionary's does.

    Spark has no such type. Its strings arrive as dictionaries only to save work.
    """
    strings, is_from_spark = raw.features.find_strings(), roles.zone is not None
    return [name for name, values in strings.items() if is_from_spark or is_text(values.type)]


def _store_rows(raw: RawRows, roles: Roles, spill_store: SpillStore) -> Callable[[], RawRows]:
    """Hand the batch to the spill store if it can spill, and return a function that loads it again."""
    if not raw.is_spillable:
        return lambda: raw
    table, uploaded = spill_store.keep(raw.table), raw.uploaded

    def load() -> RawRows:
        rows = rows_of_table(table.load(), roles)
        return rows.with_upload(uploaded, roles) if uploaded else rows

    return load


def _make_masks(weights: Array | None, flags: Array | None) -> tuple[Array | None, Array | None]:
    """Return the masks `kept` and `held` of `CheckedRows`, from the weights and the validation flags."""
    has_weight = None if weights is None or not _count(weights == 0) else weights > 0
    if flags is None or has_weight is None:
        return (has_weight, None) if flags is None else (~flags, flags)
    if is_on_device(flags) != is_on_device(has_weight):
        flags, has_weight = to_host(flags), to_host(has_weight)
    return has_weight & ~flags, has_weight & flags


def _count(mask: Array) -> int:
    return int(mask.astype(np.int64).sum()) if is_on_device(mask) else int(np.count_nonzero(mask))
