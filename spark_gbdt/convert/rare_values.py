"""Recovers a model's hashed categories from rows that the user passes, since other libraries need the plain values."""

import logging
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.convert.plain_model import find_used_statistics
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.rewriting import recode
from spark_gbdt.ensemble.slot_matching import match_slots
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.features.batch_features import CategoryCounts, MatrixFeatures, TableFeatures
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.formulas.formula import list_tables
from spark_gbdt.features.values.inputs import is_matrix, is_spark_frame, matrix_batches, open_table, table_batches

_log = logging.getLogger("spark_gbdt")


def restore_rare_values(contents: ModelContents, data: Any, format: str) -> ModelContents:
    """Return a model that predicts the same and has no hashed category, or raise if `data` lacks one that it needs.

    A hashed value that the trees treat like an unseen one is left out, so that the export reveals no more than it must.
    """
    names, old_tables = contents.schema.feature_names, contents.schema.categories
    absent = {feature: _find_needed_hashes(contents, feature) for feature, table in old_tables.items() if table.hashed}
    found = {feature: [old_tables[feature].values] for feature in absent}
    wanted = [feature for feature, is_absent in absent.items() if is_absent.any()]
    for feature, values, _ in _count_values(data, contents, wanted) if wanted and data is not None else ():
        if not len(values):  # they may have the wrong type
            continue
        table = old_tables[feature]
        if values.type != table.values.type:
            type_name = "strings" if table.is_text else "integers"
            raise DataError(f"The model's categories of {names[feature]!r} are {type_name}.")
        indices = table.hashed.find(values)
        is_new = np.append(absent[feature], False)[indices]
        found[feature].append(values.filter(is_new).unique())
        absent[feature][indices[is_new]] = False

    if counts := {names[feature]: int(absent[feature].sum()) for feature in wanted if absent[feature].any()}:
        raise _make_missing_values_error(counts, format, data is not None)
    tables = {feature: CategoryTable(pa.concat_arrays(parts).sort()) for feature, parts in found.items()}
    if count := sum(len(table) - len(old_tables[feature].values) for feature, table in tables.items()):
        _log.info("The export lists in clear %s value(s) that one or two training rows held.", f"{count:,}")
    return recode(contents, tables, {feature: old_tables[feature].codes_of(table) for feature, table in tables.items()})


def _find_needed_hashes(contents: ModelContents, feature: int) -> np.ndarray:
    """Return for each of a feature's hashed values whether a split may route it differently from an unseen value."""
    forest, table = contents.forest, contents.schema.categories[feature]
    is_needed, thresholds = np.zeros(len(table), bool), forest.strict_thresholds
    is_needed[forest.categories[forest.category_features == feature]] = True
    for derived, (statistic, row) in find_used_statistics(contents).items():
        if statistic.features == (feature,):
            bins = np.unique(thresholds[forest.features == derived]).searchsorted(row, "right")
            is_needed |= bins[: len(table)] != bins[len(table)]
        elif feature in statistic.features:
            is_needed[:] = True
    for part, references in list_tables(contents.formulas):
        if part.feature == feature:
            is_needed |= references[: len(table)].view(np.uint32) != references.view(np.uint32)[len(table)]
    return is_needed[len(table.values) :]


def _count_values(data: Any, contents: ModelContents, features: Collection[int]) -> Iterator[CategoryCounts]:
    """Yield the values of each of `features`, batch by batch. From a table, only their columns are read."""
    schema = contents.schema
    names = [column.name for column, span in schema.spans() if any(feature in span for feature in features)]
    if is_matrix(data):
        for matrix in map(MatrixFeatures, matrix_batches(data, True)):
            matrix.check_width(schema)
            yield from matrix.count_categories(schema, features, None)
    elif is_spark_frame(data):
        from spark_gbdt.spark.schema.sampling import distinct_values

        for name in names:
            spanned = [feature for feature in features if feature in schema.find_features(name, "The column")]
            for batch in distinct_values(data, name):
                (batch,) = match_slots(contents, batch.schema, iter([batch]))
                yield from TableFeatures(batch, [name]).count_categories(schema, spanned, None)
    else:
        reader = open_table(data, names)
        for batch in match_slots(contents, reader.schema, table_batches(reader)):
            yield from TableFeatures(batch, names).count_categories(schema, features, None)


def _make_missing_values_error(counts: dict[str, int], format: str, has_rows: bool) -> SettingError | DataError:
    values = " and ".join(f"{count:,} value(s) of {name!r}" for name, count in counts.items())
    cause = (
        "One or two training rows held each, so the model keeps only their hashes, and an export needs them in clear"
    )
    alternative = f"fit with exportable_to={format!r} (exportableTo in Spark), which leaves such values out"
    if has_rows:
        return DataError(f"The rows lack {values}. {cause}. Pass all the training rows, or {alternative}.")
    return SettingError(
        f"The model cannot be exported without {values}. {cause}. "
        f"Pass the training rows as `data` (--data in the command), or {alternative}."
    )
