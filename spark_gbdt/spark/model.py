"""The base class of the fitted Spark models, which wraps a `Booster`."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pyspark.ml.linalg import DenseVector, SparseVector, Vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame, Row, SparkSession, types

from spark_gbdt.ensemble.inspection import sum_importances, tree_lines
from spark_gbdt.ensemble.slot_matching import assemble_columns
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.features.name_matching import order_like_model
from spark_gbdt.features.single_rows import read_collected_times
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.model.booster import Booster, contents_of, rounds_spec, shorten_booster
from spark_gbdt.objectives.evaluation import is_by_query
from spark_gbdt.params.objectives import OBJECTIVES, Task
from spark_gbdt.params.rules import check_values
from spark_gbdt.params.settings import ClusterSettings, Settings, specs
from spark_gbdt.spark.driver.python_scoring import add_python_scores, plan_leaf_column, plan_shap_column
from spark_gbdt.spark.driver.score_columns import Output, Scores, ScoringInput, StoredVector
from spark_gbdt.spark.driver.scoring import add_scores, find_python_reason
from spark_gbdt.spark.driver.training import FitRequest, train_on_cluster
from spark_gbdt.spark.executor.score_results import (
    predict_vectors,
)
from spark_gbdt.spark.params import BoostingParams, declare_param, with_getters, with_setters
from spark_gbdt.spark.persistence import ModelReader, ModelWriter
from spark_gbdt.spark.roles import find_features, role_field, roles_of
from spark_gbdt.spark.schema.columns import Columns
from spark_gbdt.spark.scoring.functions import define_function
from spark_gbdt.spark.scoring.messages import Signature
from spark_gbdt.training.inheritance import get_stored_settings
from spark_gbdt.training.progress.summary import FitSummary
from spark_gbdt.training.resolve import resolve_params
from spark_gbdt.utils.limits import MAX_LISTED_FEATURES, MAX_MATRIX_COLUMNS

Features = Vector | np.ndarray | list | Row | Mapping[str, Any]

REGRESSION_SCORES = types.StructType().add("prediction", types.DoubleType()).add("all", StoredVector())
_MLLIB_LOSSES = {"squared": "mse", "absolute": "mae"}


@with_getters("numTreesToUse")
@with_setters("device", "inputCols", "labelCol", "weightCol", "offsetCol", "queryCol", "numTreesToUse")
class BoostingModel(BoostingParams, MLWritable, MLReadable):
    """The base of the classification, regression and ranking models: scoring, evaluation and persistence."""

    _task: ClassVar[Task]

    numTreesToUse = declare_param(
        "numTreesToUse",
        "Use only the first rounds, in scoring and in `booster`. By default all are used. Saving keeps them all.",
        partial(rounds_spec(math.inf).checked, "numTreesToUse"),
    )

    def __init__(self, booster: Booster) -> None:
        super().__init__()
        _check_booster(booster, type(self))
        self._used_settings = _read_used_settings(booster)
        self._update_implied_defaults()._setDefault(numTreesToUse=None)
        if booster.input_columns != [self.getFeaturesCol()]:
            self._setDefault(inputCols=booster.input_columns)
        self._booster = booster  # with all rounds
        self._shortened: tuple[int | None, Booster] = (None, booster)  # the last result of `booster`, after its rounds
        self._summary: FitSummary | None = None

    @property
    def booster(self) -> Booster:
        """The trees that the model scores with, as a `Booster`, which works without Spark."""
        rounds, (cached_rounds, booster) = self._rounds(), self._shortened
        if rounds != cached_rounds:
            booster = shorten_booster(self._booster, rounds)
            self._shortened = rounds, booster
        return booster

    @property
    def hasSummary(self) -> bool:
        """True after a fit. A summary is not saved with the model."""
        return self._summary is not None

    @property
    def summary(self) -> FitSummary:
        """The summary of the fit: its devices, threads, rows and time."""
        if self._summary is None:
            raise RuntimeError("This model has no summary: only the model that a fit returns has one.")
        return self._summary

    @property
    def numFeatures(self) -> int:
        """The number of features. Each slot of a Vector or array is one."""
        return len(contents_of(self._booster).schema.feature_names)

    @property
    def featureImportances(self) -> Vector:
        """Each feature's share of the total gain, in the order of `booster.feature_names`."""
        gains = sum_importances(contents_of(self.booster), "gain")
        if len(gains) > MAX_LISTED_FEATURES:
            used = np.flatnonzero(gains)
            return SparseVector(len(gains), used, gains[used] / gains.sum())
        return DenseVector(gains / (gains.sum() or 1))

    @property
    def toDebugString(self) -> str:
        """All trees as text."""
        return "\n".join([repr(self), *tree_lines(contents_of(self.booster)), ""])

    @property
    def getNumTrees(self) -> int:
        """The number of trees. A round has one for each class or output, unless its leaves are vectors."""
        rounds = self._rounds()
        forest = contents_of(self._booster).forest
        return (forest.rounds if rounds is None else rounds) * forest.trees_per_round

    @property
    def treeWeights(self) -> list[float]:
        """The weight of each tree. All are 1, since the leaves' values already include the learning rate."""
        return [1.0] * self.getNumTrees

    @property
    def totalNumNodes(self) -> int:
        """The number of splits and leaves in all trees."""
        return int(contents_of(self._booster).forest.tree_sizes[: self.getNumTrees].sum())

    def predictLeaf(self, value: Features) -> Vector:
        """Return the leaf that one row reaches in each tree, counted from the left, as `leafCol` does."""
        leaves = self._booster.leaves(self._read_row(value), num_trees=self._rounds(), device="cpu", num_threads=1)
        return DenseVector(leaves[0].astype(np.float64))

    def evaluateEachIteration(self, dataset: DataFrame, loss: str | None = None) -> list[float]:
        """Return the loss on these rows after each round that the model uses.

        `loss` is "squared", "absolute" or any metric. By default it is the objective's metric.
        """
        metric = OBJECTIVES[self._booster.objective].metric if loss is None else _MLLIB_LOSSES.get(loss, loss)
        return self._evaluate(dataset, [metric])[0][metric] if self.getNumTrees else []

    def register(self, spark: SparkSession, name: str, output: str = "prediction") -> None:
        """Make the model, as it is now, the session's SQL function `name`. This replaces a function of that name.

        The function takes the columns in `booster.input_columns` and then any offset, or one struct that has them.
        `output` is the name of an output column's Param without "Col", such as "probability". A Vector is an array.
        """
        scores, outputs = self._plan_outputs()
        fields = {param.removesuffix("Col"): str(column.field) for param, column in outputs.items()}
        if not (isinstance(name, str) and name):
            raise SettingError(f"name must be the function's name, but is {name!r}.")
        if not isinstance(output, str) or output not in fields:
            raise SettingError(f"output must be one of {list(fields)} for this model, but is {output!r}.")
        if reason := find_python_reason(spark, "cpu"):
            raise SettingError(f"A model cannot be a SQL function in this session, because {reason}. Use transform.")
        contents, known, (param, names) = (
            contents_of(self._booster),
            self._booster.input_columns,
            self._feature_columns(),
        )
        if param == "featuresCol" and len(known) > 1:
            contents = assemble_columns(contents, names[0])
        elif len(names) != len(known):
            raise SettingError(f"{param} names {len(names)} column(s), but the model needs {len(known)}.")
        names, offset = order_like_model(known, names, param), self._optional("offsetCol") or contents.offset
        signature = Signature(names, offset, None, scores.thresholds, scores.main_output)
        field = "label" if output == "predictedLabel" else fields[output]
        define_function(spark, name, contents, self._rounds(), signature, field)

    def explainScoring(self, spark: SparkSession) -> str:
        """Say whether `transform` scores in the JVM or in Python workers in this session, and why."""
        if reason := find_python_reason(spark, self.getOrDefault("device")):
            return f"transform scores in Python workers, because {reason}."
        in_python = " and ".join(param for param in ("leafCol", "shapCol") if self.getOrDefault(param))
        return "transform scores in the JVM." + f" Python workers compute {in_python}." * bool(in_python)

    def write(self) -> ModelWriter:
        return ModelWriter(self)

    @classmethod
    def read(cls) -> ModelReader:
        return ModelReader(cls)

    def __repr__(self) -> str:
        sizes = f"numTrees={self._booster.num_trees}, numFeatures={self.numFeatures}"
        return f"{type(self).__name__}: uid={self.uid}, {sizes}"

    def _evaluate(
        self, dataset: DataFrame, metrics: Sequence[str], workers: int | None = None
    ) -> tuple[dict[str, list[float]], int]:
        """Return each metric's value after each round, and the number of rows.

        This runs a refit that leaves all leaf values unchanged, which takes one pass over the data.
        """
        contents = contents_of(self.booster)
        given = {"refit": True, "refit_decay": 1, "metrics": list(metrics), "device": self.getOrDefault("device")}
        given = check_values(Settings, given)
        has_queries = self._task == "ranking" or any(map(is_by_query, metrics))
        others = ["weight"] + ["query"] * has_queries + ["offset"] * (contents.offset is not None)
        # The trees know their categorical features, which these Params may call by the names of other columns.
        stage, columns = self.copy()._set(categoricalCols=None, columnEncodings=None), Columns.of(dataset)
        stage._set(offsetCol=self._optional("offsetCol") or contents.offset)
        features = find_features(stage, columns, self.booster)
        fields, roles = roles_of(stage, columns, self._task, features, others)
        # The fit's numWorkers and directRead="always" may not suit this cluster or this data.
        cluster = replace(ClusterSettings(**self._given(ClusterSettings)), num_workers=workers)
        cluster = replace(cluster, direct_read="auto") if cluster.direct_read == "always" else cluster
        request = FitRequest(fields, resolve_params(roles, given, contents), cluster, features.model)
        (result,) = train_on_cluster(dataset, [request])
        return result.contents.history, sum(result.summary.rows)

    def _predict_one(self, value: Features, output: Literal["response", "margin"]) -> np.ndarray:
        """Return the booster's output for one row, with shape (1, outputs)."""
        offset, name = None, self._optional("offsetCol") or contents_of(self._booster).offset
        if name and not isinstance(value, Row | Mapping):
            raise DataError(f"The model needs the offset {name!r}, so pass a Row or dict that has it.")
        if name:
            offset = [value_in_row(_to_dict(value), name, ignores_case=True)]
        row = self._read_row(value)
        return self._booster.predict(
            row, output=output, offset=offset, num_trees=self._rounds(), device="cpu", num_threads=1
        ).reshape(1, -1)

    def _read_row(self, value: Features) -> dict[str, Any] | np.ndarray:
        """Return one row as the booster takes it: a dict by its input columns, or a matrix of one row.

        A Row or dict has the columns that `transform` reads, or else those of training.
        """
        row = self._pick_features(value)
        if isinstance(row, dict):
            return read_collected_times(row, contents_of(self._booster).schema, isinstance(value, Row))
        return row

    def _pick_features(self, value: Features) -> dict[str, Any] | np.ndarray:
        if (
            isinstance(value, SparseVector)
            and value.size > MAX_MATRIX_COLUMNS
            and len(self._booster.input_columns) == 1
        ):
            return {self._booster.input_columns[0]: value}  # so that it stays sparse
        if not isinstance(value, Row | Mapping):
            return np.asarray(value.toArray() if isinstance(value, Vector) else value, dtype=np.float64)[np.newaxis]
        members, known, (param, names) = _to_dict(value), self._booster.input_columns, self._feature_columns()
        if len(known) == self.numFeatures and not self.isSet("inputCols"):  # one Vector may stand for the columns
            name = self.getFeaturesCol()
            is_read = param == "featuresCol" or not all(column in members for column in known)
            if is_read and name not in known and isinstance(members.get(name), Vector | np.ndarray | list):
                return self._read_row(members[name])
        if names != known and len(names) == len(known):
            sources = order_like_model(known, names, param)
            try:
                return _pick_values(members, known, sources)
            except DataError:
                if any(name in members for name in set(names).difference(known)):
                    raise
        return _pick_values(members, known, known)

    def _feature_columns(self) -> tuple[str, list[str]]:
        if self.hasDefault("inputCols") and not (self.isSet("inputCols") or self.isSet("featuresCol")):
            return "inputCols", self.getInputCols()
        return super()._feature_columns()

    def _rounds(self) -> int | None:
        return rounds_spec(self._booster.num_trees).checked("numTreesToUse", self.getOrDefault("numTreesToUse"))

    def _plan_outputs(self) -> tuple[Scores, dict[str, Output]]:
        """Return the scores, and the output column of each Param that this model has one for."""
        return Scores(REGRESSION_SCORES, partial(predict_vectors, main_output=0)), {
            "predictionCol": Output("prediction")
        }

    def _transform(self, dataset: DataFrame) -> DataFrame:
        """Append a column for each output whose Param is not empty."""
        (scores, outputs), columns = self._plan_outputs(), Columns.of(dataset)
        features = find_features(self, columns, self._booster)
        names = {param: name for param in (*outputs, "leafCol", "shapCol") if (name := self.getOrDefault(param))}
        _check_output_names(columns, names)
        if not names:
            return dataset
        booster, device = features.model or self._booster, self.getOrDefault("device")
        offset = role_field(self, columns, "offset", contents_of(booster).offset)
        source = ScoringInput(booster, self._rounds(), features.fields, features.slot_orders, offset)
        source.check_types()
        if wanted := {names[param]: output for param, output in outputs.items() if param in names}:
            dataset = add_scores(dataset, source, device, scores, wanted)
        # Leaves and SHAP values have separate UDFs, so Spark skips one whose column a query does not use.
        if "leafCol" in names:
            scores, output = plan_leaf_column(self.getNumTrees)
            dataset = add_python_scores(dataset, source, device, scores, {names["leafCol"]: output})
        if "shapCol" in names:
            scores, output = plan_shap_column(booster)
            dataset = add_python_scores(dataset, source, device, scores, {names["shapCol"]: output})
        return dataset


def _check_booster(booster: Any, model_class: type[BoostingModel]) -> None:
    """Raise SettingError unless this is a `Booster` for the task of the Spark model."""
    name = model_class.__name__
    if not isinstance(booster, Booster):
        raise SettingError(f"{name} takes a Booster, but got a {type(booster).__name__}. For a path, use {name}.load.")
    if (task := OBJECTIVES[booster.objective].task) != model_class._task:
        raise SettingError(
            f"The booster has the objective {booster.objective!r}, which is for {task}, not for {model_class._task}. "
            f"Use GBDT{task.title()}Model, or train with another objective."
        )


def _read_used_settings(booster: Booster) -> dict[str, Any]:
    """Return the settings in the booster's metadata that Params can hold, which a function's name is not."""
    known, used = specs(Settings), {}
    for name, value in get_stored_settings(contents_of(booster)).items():
        with suppress(KeyError, SettingError):
            used[name] = known[name].checked(name, value)
    return used


def _to_dict(row: Any) -> Mapping[str, Any]:
    return row.asDict() if isinstance(row, Row) else row


def _pick_values(row: Mapping[str, Any], keys: Sequence[str], names: Sequence[str]) -> dict[str, Any]:
    return {key: value_in_row(row, name, ignores_case=True) for key, name in zip(keys, names, strict=True)}


def _check_output_names(columns: Columns, names: Mapping[str, str]) -> None:
    taken: dict[str, str] = {}
    for param, name in names.items():
        if columns.named(name):
            raise DataError(f"The data already has a column {name!r}. Drop it, or set {param} to another name.")
        other = taken.setdefault(columns.fold(name), param)
        if other != param:
            raise SettingError(f"{other} and {param} are both {name!r}.")
