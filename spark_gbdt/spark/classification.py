"""The classifier and its model. This module's path is part of the stored format."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseVector, Vector, VectorUDT
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasThresholds
from pyspark.sql import Column, DataFrame, functions, types

from spark_gbdt.errors import SettingError
from spark_gbdt.spark.scoring import Scores
from spark_gbdt.spark.stages import BoostingEstimator, BoostingModel, Features

_SCORES_TYPE = (
    types.StructType().add("prediction", types.DoubleType()).add("raw", VectorUDT()).add("probability", VectorUDT())
)


def _to_thresholds(value: Any) -> list[float]:
    thresholds = TypeConverters.toListFloat(value)
    if len(thresholds) < 2 or thresholds.count(0) > 1 or not all(0 <= number < math.inf for number in thresholds):
        raise SettingError(
            f"thresholds must have a positive number for each class, of which one may be 0, but is {value!r}."
        )
    return thresholds


class _ClassifierParams(HasThresholds):
    thresholds: Param[list[float]] = Param(
        Params._dummy(),
        "thresholds",
        "One number for each class. The class with the largest probability / threshold is predicted.",
        _to_thresholds,
    )
    predictedLabelCol: Param[str] = Param(
        Params._dummy(),
        "predictedLabelCol",
        "The output column for the predicted class as a label value, not an index. Empty turns it off.",
        TypeConverters.toString,
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(predictedLabelCol="")

    def getPredictedLabelCol(self) -> str:
        """The output column for the predicted class as a label value."""
        return self.getOrDefault(self.predictedLabelCol)

    def setPredictedLabelCol(self, value: str) -> Self:
        """The output column for the predicted class as a label value."""
        return self._set(predictedLabelCol=value)


class GBDTClassificationModel(BoostingModel, ProbabilisticClassificationModel, _ClassifierParams):
    """The model that `GBDTClassifier` fits. Class `i` is `booster.classes[i]`."""

    @property
    def numClasses(self) -> int:
        """The number of classes."""
        return len(self.booster.classes or ())

    def predict(self, value: Features) -> float:
        """The class index for one row: a Vector of the features in order, or a Row or dict by column name."""
        raw, probability = self.predictRaw(value).toArray(), self.predictProbability(value).toArray()
        return float(_predicted_classes(raw[np.newaxis], probability[np.newaxis], self._thresholds())[0])

    def predictRaw(self, value: Features) -> Vector:
        """Each class's margin for one row."""
        return DenseVector(_raw_predictions(self._predict_one(value, "margin"))[0])

    def predictProbability(self, value: Features) -> Vector:
        """Each class's probability for one row."""
        return DenseVector(_probabilities(self._predict_one(value, "response"))[0])

    def _thresholds(self) -> list[float] | None:
        thresholds = self._optional("thresholds")
        if thresholds is not None and len(thresholds) != self.numClasses:
            raise SettingError(f"thresholds has {len(thresholds)} values, but the model has {self.numClasses} classes.")
        return thresholds

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scores = Scores(_SCORES_TYPE, partial(_class_scores, thresholds=self._thresholds()))
        return self._with_outputs(
            dataset,
            scores,
            {
                "rawPredictionCol": partial(self._vector_column, "raw"),
                "probabilityCol": partial(self._vector_column, "probability"),
                "predictionCol": self._index_column,
                "predictedLabelCol": self._label_column,
            },
        )

    def _vector_column(self, field: str, scores: Column, name: str) -> Column:
        return scores[field].alias(name, metadata={"ml_attr": {"num_attrs": self.numClasses}})

    def _index_column(self, scores: Column, name: str) -> Column:
        return scores["prediction"].alias(name, metadata={"ml_attr": {"type": "nominal", "num_vals": self.numClasses}})

    def _label_column(self, scores: Column, name: str) -> Column:
        return functions.get(functions.lit(self.booster.classes), scores["prediction"].cast("int")).alias(name)


class GBDTClassifier(BoostingEstimator, ProbabilisticClassifier, _ClassifierParams):
    """Gradient-boosted trees for two or more classes. Takes any Param as a keyword; `explainParams()` lists them.

    >>> model = GBDTClassifier(inputCols=["carrier", "hour"], labelCol="late", maxIter=200).fit(flights)
    """

    _task = "classification"
    _model_class = GBDTClassificationModel


def _raw_predictions(margins: np.ndarray) -> np.ndarray:
    margins = margins.astype(np.float64)
    return np.hstack([-margins, margins]) if margins.shape[1] == 1 else margins


def _probabilities(responses: np.ndarray) -> np.ndarray:
    responses = responses.astype(np.float64)
    return np.hstack([1 - responses, responses]) if responses.shape[1] == 1 else responses


def _predicted_classes(raw: np.ndarray, probabilities: np.ndarray, thresholds: list[float] | None) -> np.ndarray:
    if thresholds is None:
        return raw.argmax(axis=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.nanargmax(probabilities / thresholds, axis=1)  # a class with 0 / 0 is never predicted


def _class_scores(margins: np.ndarray, responses: np.ndarray, thresholds: list[float] | None) -> pa.Array:
    raw, probabilities = _raw_predictions(margins), _probabilities(responses)
    predictions = _predicted_classes(raw, probabilities, thresholds).astype(np.float64)
    arrays = [pa.array(predictions), _dense_vectors(raw), _dense_vectors(probabilities)]
    return pa.StructArray.from_arrays(arrays, names=["prediction", "raw", "probability"])


def _dense_vectors(matrix: np.ndarray) -> pa.Array:
    """The rows as Spark stores Vectors, so that the JVM has nothing to convert."""
    rows = len(matrix)
    offsets = np.arange(0, matrix.size + 1, matrix.shape[1], dtype=np.int32)
    parts = {
        "type": pa.array(np.ones(rows, np.int8)),
        "size": pa.nulls(rows, pa.int32()),
        "indices": pa.nulls(rows, pa.list_(pa.int32())),
        "values": pa.ListArray.from_arrays(offsets, matrix.ravel()),
    }
    return pa.StructArray.from_arrays(list(parts.values()), names=list(parts))
