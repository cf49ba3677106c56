"""The classifier and its model. This module's path is part of the stored format."""

import math
from functools import partial
from typing import Any, Self

import numpy as np
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseVector, Vector, VectorUDT
from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasThresholds
from pyspark.sql import Column, DataFrame, functions, types

from spark_gbdt.errors import SettingError
from spark_gbdt.spark.results import class_probabilities, class_scores, predicted_classes, raw_predictions
from spark_gbdt.spark.scoring import Scores
from spark_gbdt.spark.stages import BoostingEstimator, BoostingModel, Features


class _StoredVector(VectorUDT):
    """A Vector to the JVM, and to a Python worker the struct that stores one, so that it need not import pyspark.ml."""

    def __reduce__(self) -> tuple[Any, ...]:
        return types.StructType, (self.sqlType().fields,)

    def jsonValue(self) -> dict[str, Any]:
        return VectorUDT().jsonValue()


_SCORES_TYPE = types.StructType().add("prediction", types.DoubleType())
_SCORES_TYPE.add("raw", _StoredVector()).add("probability", _StoredVector())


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
        return float(predicted_classes(raw[np.newaxis], probability[np.newaxis], self._thresholds())[0])

    def predictRaw(self, value: Features) -> Vector:
        """Each class's margin for one row, or in a forest its mean share."""
        return DenseVector(raw_predictions(self._predict_one(value, "margin"), self.booster._contents.is_average)[0])

    def predictProbability(self, value: Features) -> Vector:
        """Each class's probability for one row."""
        return DenseVector(class_probabilities(self._predict_one(value, "response"))[0])

    def _thresholds(self) -> list[float] | None:
        thresholds = self._optional("thresholds")
        if thresholds is not None and len(thresholds) != self.numClasses:
            raise SettingError(f"thresholds has {len(thresholds)} values, but the model has {self.numClasses} classes.")
        return thresholds

    def _transform(self, dataset: DataFrame) -> DataFrame:
        scores = Scores(
            _SCORES_TYPE,
            partial(class_scores, thresholds=self._thresholds(), is_average=self.booster._contents.is_average),
        )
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
