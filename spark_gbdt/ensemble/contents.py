"""The complete data of a trained model, and its fingerprint."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.features.formulas.formula import Formula, list_tables
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic, count_derived_features
from spark_gbdt.features.targets import Classes

_OTHER_FORMATS = ("comma", "day first", "month first")  # of text, which then reads otherwise than Python's and ISO's


@dataclass(frozen=True)
class ModelContents:
    """Everything that a model file stores: the objective, the schema, the trees and the record of the fit."""

    objective: str
    classes: Classes | None
    schema: FeatureSchema
    forest: TreeEnsemble
    is_average: bool = False  # a random forest: margins are means, or classes' shares, with no link
    statistics: tuple[Statistic, ...] = ()  # their features are numbered last
    parameters: tuple[float, ...] = ()  # of the objective: the quantiles' levels, Huber's delta or the variance power
    offset: str | None = None  # the name of the offset column that the model was trained with
    history: dict[str, list[float]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # of the last fit, as JSON
    had_sparse_rows: bool = False  # whether the last fit's rows were sparse. No prediction depends on it
    origins: tuple[float, ...] = ()  # by output: a float64 term of the margin. A model with origins predicts float64
    formulas: tuple[Formula, ...] = ()  # each gives one feature. Those are numbered after the schema's

    @property
    def dtype(self) -> type:
        """The type of the model's margins, predictions and SHAP values."""
        return np.float64 if self.origins else np.float32

    @property
    def width(self) -> int:
        """The number of features that the trees see: the schema's, plus the derived ones."""
        return self.first_statistic + count_derived_features(self.statistics)

    @property
    def first_statistic(self) -> int:
        """The number of the first target-statistic feature."""
        return len(self.schema.feature_names) + len(self.formulas)

    def fingerprint(self) -> str:
        """Return the SHA-256, in hex, of everything that affects predictions.

        Features count by position, so the same values under other names, or in a Vector, give the same result.
        So do the same rows in a session of another time zone, unless a formula reads the calendar there.
        """
        forest, tables = self.forest, self.schema.categories
        hashed = {feature: tables[feature].hashed for feature in sorted(tables) if tables[feature].hashed}
        arrays = [
            forest.base_margins,
            forest.tree_sizes,
            forest.features,
            forest.thresholds,
            forest.missing_goes_left,
            forest.left_children,
            forest.category_counts,
            forest.categories,
            forest.values[forest.features < 0],
            *(array for feature in sorted(tables) for array in tables[feature].arrays),
            *(table.hashes for table in hashed.values()),
        ]
        for statistic in self.statistics:
            arrays += [statistic.keys, statistic.values, *statistic.recodes]
        arrays += [borders.points for _, borders in sorted(self.schema.borders.items())]
        arrays += [table for _, table in list_tables(self.formulas)]
        header: list[object] = [
            self.objective,
            self.classes,
            len(self.schema.feature_names),
            [[feature, tables[feature].is_text] for feature in sorted(tables)],
            [statistic.features for statistic in self.statistics],
            [array.shape for array in arrays],
        ]
        header += ["average"] * self.is_average + ["offset"] * (self.offset is not None)
        header += self.parameters if self.objective == "quantile" else ()
        header += [[feature, table.salt.hex()] for feature, table in hashed.items()]
        header += [["borders", feature] for feature in sorted(self.schema.borders)]
        header += [{"origins": self.origins}] * bool(self.origins)
        header += [[span.start, column.text] for column, span in self.schema.spans() if column.text in _OTHER_FORMATS]
        header += [formula.describe() for formula in self.formulas]
        digest = hashlib.sha256(json.dumps(header).encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).reshape(-1).data)
        return digest.hexdigest()
