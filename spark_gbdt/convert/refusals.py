"""Checks that an export format can represent a model.

If a fit has `exportable_to`, the rules in params/ keep it from using what that format lacks.
"""

import numpy as np

from spark_gbdt.convert.plain_model import find_used_statistics
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import SettingError
from spark_gbdt.features.formulas.formula import list_tables
from spark_gbdt.params.lightgbm_zero import LIGHTGBM_ZERO, is_lost_on_lightgbm
from spark_gbdt.params.settings import EXPORT_FORMATS
from spark_gbdt.utils.limits import check_limit

_MAX_ONNX_BYTES = 2**31 - 1  # the size limit of a Protocol Buffers message


def check_exportable(contents: ModelContents, format: str | None, which: str = "The model") -> None:
    """Raise SettingError if `format` cannot hold the model exactly. `which` names the model in the message."""
    for encoder in contents.schema.encoders if format else ():
        if encoder.export_type is None:
            raise SettingError(
                f"{which} cannot be exported to {format}: that format cannot compute the features of the "
                f"{encoder.column.kind} column {encoder.column.name!r}. Fit it without that column."
            )
    for feature, borders in contents.schema.borders.items():
        time = contents.schema.find_column(feature).time
        for index in np.flatnonzero(borders.find_unexportable(format, time))[:1].tolist():
            others = [other for other in EXPORT_FORMATS if not borders.find_unexportable(other, time).any()]
            raise SettingError(
                f"{which} cannot be exported to {format} exactly: it splits {contents.schema.feature_names[feature]!r} "
                f"at {borders.format(index, time)}, between values that the format does not tell apart. "
                + (f"Export it to {' or '.join(others)}, or subtract" if others else "Subtract")
                + f" a constant from the column, or fit with exportable_to={format!r} (exportableTo in Spark), which "
                "merges those values."
            )
    if format == "onnx":
        remedy = "Lower max_categories or max_combination_entries, or fit fewer trees."
        what = f"{which} could take {{}} bytes as ONNX"
        check_limit(what, _estimate_onnx_bytes(contents), _MAX_ONNX_BYTES, remedy, SettingError)
    elif format == "xgboost" and contents.origins:
        raise SettingError(
            f"{which} cannot be exported to xgboost exactly: it predicts in float64, because its labels or offsets are "
            "far larger than the labels' spread, and XGBoost predicts in float32. Export it to lightgbm or onnx, or "
            "fit it with exportable_to='xgboost' (exportableTo in Spark), which works if float32 can show that spread."
        )
    elif format is not None and (cause := _find_obstacle(contents, format)):
        raise SettingError(
            f"{which} cannot be exported to {format} exactly: {cause}. "
            f"Fit it with exportable_to={format!r} (exportableTo in Spark), or export it to onnx."
        )


def _find_obstacle(contents: ModelContents, format: str) -> str | None:
    """Return the reason why XGBoost or LightGBM cannot represent the model, or None."""
    forest, names = contents.forest, contents.schema.feature_names
    for feature, formula in enumerate(contents.formulas, len(names)):
        if feature in forest.features:
            return f"it splits on the derived feature {formula.format(names)!r}, which that format cannot compute"
    for statistic, _ in find_used_statistics(contents).values():
        if len(statistic.features) > 1:
            members = " and ".join(repr(names[feature]) for feature in statistic.features)
            return f"it splits on the combination of {members}, and a split there sees one feature"
    if format == "lightgbm":
        is_numeric = (forest.features >= 0) & (forest.features < len(names)) & (forest.category_counts == 0)
        for node in np.flatnonzero(is_numeric & is_lost_on_lightgbm(forest.thresholds))[:1]:
            return (
                f"it splits {names[forest.features[node]]!r} at {forest.thresholds[node]!s}, "
                f"and LightGBM reads every number within {LIGHTGBM_ZERO!s} of 0 as 0"
            )
    return None


def _estimate_onnx_bytes(contents: ModelContents) -> int:
    """Return an upper bound on the ONNX file's size, from the longest encoding of each part.

    Building the graph to measure it would take several times that much memory.
    """
    forest, tables = contents.forest, contents.schema.categories
    # A text may have a second spelling, if it is a whole number.
    size = sum((8 * len(table) + table.values.nbytes) * (1 + table.is_text) for table in tables.values())
    for statistic in contents.statistics:
        size += 4096 + 16 * len(statistic.keys) + statistic.values.nbytes + 8 * sum(map(len, statistic.recodes))
    size += sum(4096 * len(list(formula.walk())) for formula in contents.formulas)
    for _, table in list_tables(contents.formulas):  # each step of the search in a zone's periods has a copy of them
        size += 16_384 + table.nbytes * (table.size.bit_length() if table.ndim > 1 else 1)
    category_features = forest.category_features
    for feature in np.unique(category_features):
        lists = np.count_nonzero(forest.features == feature)
        codes = np.unique(forest.categories[category_features == feature])
        size += int(lists + 16) * (len(codes) + 1)
    size += sum(1024 + 8 * len(borders) for borders in contents.schema.borders.values())
    size += sum(1024 + 8 * len(column.name) for column in contents.schema.columns) + 1024 * len(tables)
    return size + 48 * len(forest.features) + 18 * int(np.count_nonzero(forest.features < 0)) * forest.values.shape[1]
