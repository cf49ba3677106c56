"""The base class of the fitted Spark models, which wraps a `Booster`."""

import math
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pyspark.ml.linalg import DenseVector, SparseVector, Vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql import DataFrame, SparkSession, types

from spark_gbdt.ensemble.inspection import sum_importances, tree_lines
from spark_gbdt.errors import SettingError
from spark_gbdt.model.booster import Booster, contents_of, rounds_spec, shorten_booster
from spark_gbdt.params.objectives import OBJECTIVES, Task
from spark_gbdt.params.settings import Settings, specs
from spark_gbdt.spark.driver.score_columns import Output, Scores, StoredVector
from spark_gbdt.spark.driver.scoring import find_python_reason
from spark_gbdt.spark.evaluation import evaluate
from spark_gbdt.spark.executor.score_results import predict_vectors
from spark_gbdt.spark.outputs import ModelOutputs
from spark_gbdt.spark.params import BoostingParams, declare_param, with_getters, with_setters
from spark_gbdt.spark.persistence import ModelReader, ModelWriter
from spark_gbdt.spark.single_rows import Features, read_offset, read_row
from spark_gbdt.training.inheritance import get_stored_settings
from spark_gbdt.training.progress.summary import FitSummary
from spark_gbdt.utils.limits import MAX_LISTED_FEATURES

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
        self._lineage: dict[str, Any] | None = None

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
    def lineage(self) -> dict[str, Any] | None:
        """The tables, versions and files that the model was trained on. It is saved with the model.

        It is None for a model that was made from a `Booster`, or saved by release 0.1.0.
        """
        return deepcopy(self._lineage)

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
        row = read_row(self, self._booster, value)
        leaves = self._booster.leaves(row, num_trees=self._rounds(), device="cpu", num_threads=1)
        return DenseVector(leaves[0].astype(np.float64))

    def evaluateEachIteration(self, dataset: DataFrame, loss: str | None = None) -> list[float]:
        """Return the loss on these rows after each round that the model uses.

        `loss` is "squared", "absolute" or any metric. By default it is the objective's metric.
        """
        metric = OBJECTIVES[self._booster.objective].metric if loss is None else _MLLIB_LOSSES.get(loss, loss)
        return evaluate(self, self.booster, dataset, [metric])[0][metric] if self.getNumTrees else []

    def register(self, spark: SparkSession, name: str, output: str = "prediction") -> None:
        """Make the model, as it is now, the session's SQL function `name`. This replaces a function of that name.

        The function takes the columns in `booster.input_columns` and then any offset, or one struct that has them.
        `output` is the name of an output column's Param without "Col", such as "probability". A Vector is an array.
        """
        self._outputs().register(spark, name, output)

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

    def _predict_one(self, value: Features, output: Literal["response", "margin"]) -> np.ndarray:
        """Return the booster's output for one row, with shape (1, outputs)."""
        offset, row = read_offset(self, self._booster, value), read_row(self, self._booster, value)
        return self._booster.predict(
            row, output=output, offset=offset, num_trees=self._rounds(), device="cpu", num_threads=1
        ).reshape(1, -1)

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

    def _outputs(self) -> ModelOutputs:
        return ModelOutputs(self, self._booster, self._rounds(), self.getNumTrees, *self._plan_outputs())

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._outputs().append_to(dataset)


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
