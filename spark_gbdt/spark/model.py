"""What the estimators' models have in common."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.param import Param, Params
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import Column, DataFrame, Row

from spark_gbdt.boosting.evaluation import is_by_query
from spark_gbdt.boosting.fit import settled
from spark_gbdt.boosting.objectives import OBJECTIVES
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.data.roles import Task
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.model.booster import Booster, rounds_spec
from spark_gbdt.settings import ClusterSettings, Settings, parse
from spark_gbdt.spark.columns import Columns
from spark_gbdt.spark.names import value_in_row
from spark_gbdt.spark.params import BoostingParams, with_getters, with_setters
from spark_gbdt.spark.persistence import ModelReader, ModelWriter
from spark_gbdt.spark.roles import feature_fields, role_field, roles_of
from spark_gbdt.spark.scoring import Scores, with_scores
from spark_gbdt.spark.training import train_on_cluster

Features = Vector | np.ndarray | list | Row | Mapping[str, Any]

_MLLIB_LOSSES = {"squared": "mse", "absolute": "mae"}


@with_getters("numTreesToUse")
@with_setters("device", "inputCols", "labelCol", "weightCol", "offsetCol", "queryCol", "numTreesToUse")
class BoostingModel(BoostingParams, MLWritable, MLReadable):
    _task: ClassVar[Task]

    numTreesToUse: Param[Any] = Param(
        Params._dummy(),
        "numTreesToUse",
        "Score with only the first rounds. By default all are used.",
        partial(rounds_spec(math.inf).checked, "numTreesToUse"),
    )

    def __init__(self, booster: Booster) -> None:
        super().__init__()
        self._setDefault(numTreesToUse=None)
        self._booster = booster
        self._summary: FitSummary | None = None

    @property
    def booster(self) -> Booster:
        """The trees, which need no Spark."""
        return self._booster

    @property
    def hasSummary(self) -> bool:
        """True after a fit. A summary is not saved with the model."""
        return self._summary is not None

    @property
    def summary(self) -> FitSummary:
        """How the fit went: devices, threads, rows and time."""
        if self._summary is None:
            raise RuntimeError("This model has no summary: only the model that a fit returns has one.")
        return self._summary

    @property
    def numFeatures(self) -> int:
        """The number of features. Each slot of a Vector or array is one."""
        return len(self._booster.feature_names)

    @property
    def featureImportances(self) -> Vector:
        """Each feature's share of the total gain, in the order of `booster.feature_names`."""
        gains = np.array(list(self._booster.feature_importance("gain").values()), dtype=np.float64)
        return DenseVector(gains / (gains.sum() or 1))

    def evaluateEachIteration(self, dataset: DataFrame, loss: str | None = None) -> list[float]:
        """The loss on these rows after each round: "squared", "absolute" or any metric. By default the objective's."""
        contents = self._booster._contents
        metric = OBJECTIVES[contents.objective].metric if loss is None else _MLLIB_LOSSES.get(loss, loss)
        given = {"refit": True, "refit_decay": 1, "metrics": [metric], "device": self.getOrDefault("device")}
        settings = parse(Settings, given | {"boosting_type": "forest" if contents.is_average else "plain"})
        others = (
            ["weight"]
            + ["query"] * (self._task == "ranking" or is_by_query(metric))
            + ["offset"] * (contents.offset is not None)
        )
        fields, roles = roles_of(self, Columns.of(dataset), self._task, self._booster, others)
        roles, settings = settled(roles, settings, contents)
        measured, _ = train_on_cluster(dataset, fields, roles, settings, self._settings(ClusterSettings), self._booster)
        return measured.history[metric]

    def write(self) -> ModelWriter:
        return ModelWriter(self)

    @classmethod
    def read(cls) -> ModelReader:
        return ModelReader(cls)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}: uid={self.uid}, numTrees={self._booster.num_trees}, numFeatures={self.numFeatures}"
        )

    def _predict_one(self, value: Features, output: Literal["response", "margin"]) -> np.ndarray:
        """The booster's output for one row, with shape (1, outputs)."""
        offset, name = None, self._optional("offsetCol") or self._booster._contents.offset
        if isinstance(value, Row | Mapping):
            table, offset = self._one_row_table(value), [value_in_row(value, name)] if name else None
        elif name:
            raise DataError(f"The model needs the offset {name!r}, so pass a Row or dict that has it.")
        else:
            table = np.asarray(value.toArray() if isinstance(value, Vector) else value, dtype=np.float64)[np.newaxis]
        return self._booster.predict(
            table, output=output, offset=offset, num_trees=self._rounds(), device="cpu", num_threads=1
        ).reshape(1, -1)

    def _rounds(self) -> int | None:
        return rounds_spec(self._booster.num_trees).checked("numTreesToUse", self.getOrDefault("numTreesToUse"))

    def _one_row_table(self, row: Row | Mapping[str, Any]) -> pa.Table:
        members = row.asDict() if isinstance(row, Row) else row
        values = {name: value_in_row(members, name) for name in self._booster.input_columns}
        return pa.table({name: [v.toArray() if isinstance(v, Vector) else v] for name, v in values.items()})

    def _with_outputs(
        self, dataset: DataFrame, scores: Scores, outputs: Mapping[str, Callable[[Column, str], Column]]
    ) -> DataFrame:
        """Append a column for each Param in `outputs` that is not empty, built from the scores and its name."""
        columns = Columns.of(dataset)
        features = feature_fields(self, columns, self._booster)
        wanted = {param: name for param in outputs if (name := self.getOrDefault(param))}
        _check_output_names(columns, wanted)
        if not wanted:
            return dataset
        return with_scores(
            dataset,
            features,
            role_field(self, columns, "offset", self._booster._contents.offset),
            self._booster,
            self._rounds(),
            self.getOrDefault("device"),
            scores,
            lambda result: [outputs[param](result, name) for param, name in wanted.items()],
        )


def _check_output_names(columns: Columns, names: Mapping[str, str]) -> None:
    taken: dict[str, str] = {}
    for param, name in names.items():
        if columns.named(name):
            raise DataError(f"The data already has a column {name!r}. Drop it, or set {param} to another name.")
        other = taken.setdefault(columns.fold(name), param)
        if other != param:
            raise SettingError(f"{other} and {param} are both {name!r}.")
