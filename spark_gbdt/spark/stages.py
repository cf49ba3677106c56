"""What the estimators have in common, and what their models have."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePath
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.param import Param, Params
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable, MLReadable, MLWritable, MLWriter
from pyspark.sql import Column, DataFrame, Row, types

from spark_gbdt.boosting.evaluation import is_by_query
from spark_gbdt.boosting.fit import settled, warn_if_constant
from spark_gbdt.boosting.objectives import OBJECTIVES
from spark_gbdt.boosting.summary import FitSummary
from spark_gbdt.data.roles import Roles, Task
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.model.booster import Booster, rounds_spec
from spark_gbdt.settings import ClusterSettings, Settings, camel_case, parse
from spark_gbdt.spark.columns import Columns, column_of
from spark_gbdt.spark.names import value_in_row
from spark_gbdt.spark.params import SETTING_SPECS, BoostingParams, with_getters, with_setters
from spark_gbdt.spark.persistence import ModelReader, ModelWriter
from spark_gbdt.spark.roles import feature_fields, role_field, roles_of, with_found_names
from spark_gbdt.spark.scoring import Scores, with_scores
from spark_gbdt.spark.training import train_on_cluster

Features = Vector | np.ndarray | list | Row | Mapping[str, Any]

_MLLIB_LOSSES = {"squared": "mse", "absolute": "mae"}
_NOT_SAVED = ("initialModel", "customObjective", "customMetric")


def _to_initial_model(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if not isinstance(value, BoostingModel | Booster | str):
        raise TypeError("It must be a model, its booster, or the path of a saved model")
    return value


def _run(
    stage: BoostingParams,
    dataset: DataFrame,
    fields: list[types.StructField],
    roles: Roles,
    settings: Settings,
    initial: Booster | None,
) -> tuple[Booster, FitSummary]:
    # mapInArrow fails on a name with a dot, so the workers put the names back.
    selected = dataset.select([column_of(field).alias(f"column_{at}") for at, field in enumerate(fields)])
    return train_on_cluster(
        selected, [field.name for field in fields], roles, settings, stage._settings(ClusterSettings), initial
    )


@with_getters("initialModel")
@with_setters(*SETTING_SPECS, "inputCols", "categoricalCols", "columnEncodings", "initialModel")
@with_setters("weightCol", "offsetCol", "queryCol", "timeCol", "validationIndicatorCol")
class BoostingEstimator(BoostingParams, DefaultParamsWritable, DefaultParamsReadable):
    _model_class: ClassVar[type["BoostingModel"]]

    initialModel: Param[Any] = Param(
        Params._dummy(),
        "initialModel",
        "A model to add trees to, or with refit to fit the leaves of anew. Also its booster, or its saved path.",
        _to_initial_model,
    )

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name. None restores a default."""
        return self._set(**params)

    def write(self) -> MLWriter:
        for name in _NOT_SAVED:
            if not isinstance(self._optional(name), str | None):
                remedy = "Set it to the path of the saved model" if name == "initialModel" else "Clear it"
                raise SettingError(f"An estimator cannot be saved with this {name}. {remedy}. Its models can be saved.")
        return super().write()

    def _fit(self, dataset: DataFrame) -> Any:
        settings, task = self._settings(Settings), self._model_class._task
        objectives = ["auto", *(name for name, objective in OBJECTIVES.items() if objective.task == task)]
        if settings.objective not in objectives:
            choices = ", ".join(map(repr, objectives))
            raise SettingError(
                f"objective must be one of {choices} for {type(self).__name__}, but is {settings.objective!r}."
            )
        columns, initial = Columns.of(dataset), self._initial_booster(dataset)
        fields, roles = roles_of(self, columns, task, initial)
        roles, settings = settled(roles, settings, initial._contents if initial else None, camel_case)
        self._check_outputs(settings.objective)
        settings = with_found_names(settings, columns, fields[: len(roles.features)])
        booster, summary = _run(self, dataset, fields, roles, settings, initial)

        warn_if_constant(booster)
        model = self._model_class(booster)
        model._summary = summary
        self._copyValues(model._resetUid(self.uid))
        model._set(customObjective=None, customMetric=None)
        if settings.device == "cuda":  # insisting on a GPU for the fit must not tie the model to GPUs
            model._set(device=None)
        return model

    def _check_outputs(self, objective: str) -> None:
        """Whether the model will have the output columns that are asked for."""

    def _initial_booster(self, dataset: DataFrame) -> Booster | None:
        initial = self._optional("initialModel")
        if isinstance(initial, str):
            initial = self._model_class.read().session(dataset.sparkSession).load(initial)
        return initial.booster if isinstance(initial, BoostingModel) else initial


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
        return _run(self, dataset, fields, *settled(roles, settings, contents), self._booster)[0].history[metric]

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
