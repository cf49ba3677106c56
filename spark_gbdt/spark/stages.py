"""What the estimators have in common, and what their models have."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable, MLReadable, MLWritable
from pyspark.sql import Column, DataFrame, Row, types

from spark_gbdt.boosting.fit import warn_if_constant
from spark_gbdt.boosting.objectives import OBJECTIVES
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.data.roles import Roles
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.model.booster import Booster
from spark_gbdt.settings import ClusterSettings, Settings
from spark_gbdt.spark.columns import Columns, column_of
from spark_gbdt.spark.ml_metadata import declared_classes, declared_features, named_slots, nominal_features
from spark_gbdt.spark.names import value_in_row
from spark_gbdt.spark.params import SETTING_SPECS, BoostingParams, with_setters
from spark_gbdt.spark.persistence import ModelReader, ModelWriter
from spark_gbdt.spark.scoring import Scores, with_scores
from spark_gbdt.spark.training import train_on_cluster

Features = Vector | np.ndarray | list | Row | Mapping[str, Any]

_TIME_TYPES = (types.NumericType, types.DateType, types.TimestampType, types.TimestampNTZType)


@with_setters(*SETTING_SPECS, "inputCols", "categoricalCols", "columnEncodings", "weightCol", "timeCol")
class BoostingEstimator(BoostingParams, DefaultParamsWritable, DefaultParamsReadable):
    _task: ClassVar[Literal["classification", "regression"]]
    _model_class: ClassVar[type["BoostingModel"]]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name. None restores a default."""
        return self._set(**params)

    def _fit(self, dataset: DataFrame) -> Any:
        settings = self._settings(Settings)
        objectives = ["auto", *(name for name, objective in OBJECTIVES.items() if objective.task == self._task)]
        if settings.objective not in objectives:
            choices = ", ".join(map(repr, objectives))
            raise SettingError(
                f"objective must be one of {choices} for {type(self).__name__}, but is {settings.objective!r}."
            )
        columns = Columns.of(dataset)
        fields, roles = self._roles(columns)
        # mapInArrow fails on a name with a dot, so the workers put the names back.
        selected = dataset.select([column_of(field).alias(f"column_{at}") for at, field in enumerate(fields)])
        names = [field.name for field in fields]
        booster, summary = train_on_cluster(selected, names, roles, settings, self._settings(ClusterSettings))

        warn_if_constant(booster)
        model = self._model_class(booster)
        model._summary = summary
        self._copyValues(model._resetUid(self.uid))
        if settings.device == "cuda":  # insisting on a GPU for the fit must not tie the model to GPUs
            model._set(device=None)
        return model

    def _roles(self, columns: Columns) -> tuple[list[types.StructField], Roles]:
        param, names = self._feature_columns()
        features = columns.features(names, param)
        label = self._label(columns)
        if label in features:
            raise SettingError(f"{param} includes the label column {label.name!r}.")
        weight = self._role(columns, "weightCol", (types.NumericType,), "a number")
        time = self._role(columns, "timeCol", _TIME_TYPES, "a number, date or timestamp")
        declared = declared_features(columns, features, self.getCategoricalCols(), "categoricalCols")
        chosen = self.getColumnEncodings()
        encodings = dict(
            zip(declared_features(columns, features, chosen, "columnEncodings"), chosen.values(), strict=True)
        )
        roles = Roles(
            label=label.name,
            features=tuple(field.name for field in features),
            categorical=tuple(dict.fromkeys([*declared, *encodings, *nominal_features(features)])),
            weight=weight.name if weight else None,
            time=time.name if time else None,
            encodings=encodings,
            task=self._task,
            min_classes=declared_classes(label) if self._task == "classification" else 0,
            slot_names=named_slots(features),
        )
        fields = {field.name: field for field in (*features, label, weight, time) if field is not None}
        return list(fields.values()), roles

    def _role(self, columns: Columns, param: str, kinds: tuple[type, ...], noun: str) -> types.StructField | None:
        name = self._optional(param)
        return columns.typed(name, param, kinds, noun) if name else None

    def _label(self, columns: Columns) -> types.StructField:
        numbers = (types.NumericType, types.BooleanType)
        if self._task == "regression":
            return columns.typed(self.getLabelCol(), "labelCol", numbers, "a number")
        return columns.typed(
            self.getLabelCol(), "labelCol", (*numbers, types.StringType), "a number, string or boolean"
        )


@with_setters("device", "inputCols")
class BoostingModel(BoostingParams, MLWritable, MLReadable):
    def __init__(self, booster: Booster) -> None:
        super().__init__()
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
        if isinstance(value, Row | Mapping):
            table = self._one_row_table(value)
        else:
            table = np.asarray(value.toArray() if isinstance(value, Vector) else value, dtype=np.float64)[np.newaxis]
        return self._booster.predict(table, output=output, device="cpu", num_threads=1).reshape(1, -1)

    def _one_row_table(self, row: Row | Mapping[str, Any]) -> pa.Table:
        members = row.asDict() if isinstance(row, Row) else row
        values = {name: value_in_row(members, name) for name in self._booster.input_columns}
        return pa.table({name: [v.toArray() if isinstance(v, Vector) else v] for name, v in values.items()})

    def _with_outputs(
        self, dataset: DataFrame, scores: Scores, outputs: Mapping[str, Callable[[Column, str], Column]]
    ) -> DataFrame:
        """Append a column for each Param in `outputs` that is not empty, built from the scores and its name."""
        columns = Columns.of(dataset)
        param, names = self._feature_columns()
        trained_on = self._booster.input_columns
        if len(names) != len(trained_on):
            raise SettingError(f"{param} names {len(names)} column(s), but the model needs {len(trained_on)}.")
        features = columns.features(names, param)
        wanted = {param: name for param in outputs if (name := self.getOrDefault(param))}
        _check_output_names(columns, wanted)
        if not wanted:
            return dataset
        return with_scores(
            dataset,
            features,
            self._booster,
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
