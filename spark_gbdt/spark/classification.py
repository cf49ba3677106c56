"""The classifier and its model. This module's path is part of the stored format."""

import math
from typing import Any

import numpy as np
from pyspark.ml.classification import ProbabilisticClassificationModel, ProbabilisticClassifier
from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.param import TypeConverters
from pyspark.ml.param.shared import HasThresholds
from pyspark.sql import Column, functions, types

from spark_gbdt.errors import SettingError
from spark_gbdt.features.targets import is_reversed
from spark_gbdt.model.booster import contents_of
from spark_gbdt.spark.driver.score_columns import Output, Scores, StoredVector
from spark_gbdt.spark.estimator import BoostingEstimator
from spark_gbdt.spark.executor.score_results import ClassResults
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.params import HasPredictionsCol, declare_param, with_getters, with_setters
from spark_gbdt.spark.single_rows import Features

_SCORES_TYPE = types.StructType().add("prediction", types.DoubleType())
_SCORES_TYPE.add("raw", StoredVector()).add("probability", StoredVector())


def _to_thresholds(value: Any) -> list[float]:
    thresholds = TypeConverters.toListFloat(value)
    if len(thresholds) < 2 or thresholds.count(0) > 1 or not all(0 <= number < math.inf for number in thresholds):
        raise SettingError(
            f"thresholds must have a positive number for each class, of which one may be 0, but is {value!r}."
        )
    return thresholds


@with_getters("predictedLabelCol")
@with_setters("predictedLabelCol")
class _ClassifierParams(HasThresholds, HasPredictionsCol):
    """The Params that the classifier and its model share."""

    thresholds = declare_param(
        "thresholds",
        "One number for each class. The class with the largest probability / threshold is predicted.",
        _to_thresholds,
    )
    predictedLabelCol = declare_param(
        "predictedLabelCol",
        "The output column for the predicted class as a label value, not an index. Empty turns it off.",
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(predictedLabelCol="")


class GBDTClassificationModel(BoostingModel, ProbabilisticClassificationModel, _ClassifierParams):
    """The model that `GBDTClassifier` fits. Class `i` is `booster.classes[i]`, or the number or boolean `i`."""

    _task = "classification"

    @property
    def numClasses(self) -> int:
        """The number of classes."""
        return len(self._booster.classes or ())

    def predict(self, value: Features) -> float:
        """Predict one row's class index from a Vector of the features in order, or a Row or dict by column name."""
        raw, probability = self.predictRaw(value).toArray(), self.predictProbability(value).toArray()
        return float(self._classes().predicted(raw[np.newaxis], probability[np.newaxis])[0])

    def predictRaw(self, value: Features) -> Vector:
        """Return each class's margin for one row. A random forest returns the class's mean share over its trees."""
        return DenseVector(self._classes().raw(self._predict_one(value, "margin"))[0])

    def predictProbability(self, value: Features) -> Vector:
        """Return each class's probability for one row."""
        return DenseVector(self._classes().probabilities(self._predict_one(value, "response"))[0])

    def _classes(self) -> ClassResults:
        contents = contents_of(self._booster)
        has_many_labels = contents.objective == "logistic" and len(contents.forest.base_margins) > 1
        thresholds = self._optional("thresholds")
        if thresholds is not None and len(thresholds) != self.numClasses:
            raise SettingError(f"thresholds has {len(thresholds)} values, but the model has {self.numClasses} classes.")
        return ClassResults(thresholds, contents.is_average, is_reversed(contents.classes), has_many_labels)

    def _plan_outputs(self) -> tuple[Scores, dict[str, Output]]:
        classes, vector, spark_type = self._classes(), {"num_attrs": self.numClasses}, _SCORES_TYPE
        outputs = {
            "rawPredictionCol": Output("raw", vector),
            "probabilityCol": Output("probability", vector),
            "predictionCol": Output("prediction", {"type": "nominal", "num_vals": self.numClasses}),
            "predictedLabelCol": Output("prediction", finish=self._find_label),
        }
        if classes.has_many_labels:
            spark_type = types.StructType([*_SCORES_TYPE, types.StructField("all", StoredVector())])
            outputs["predictionsCol"] = Output("all", vector)
        return Scores(spark_type, classes.scores, classes.thresholds), outputs

    def _find_label(self, index: Column) -> Column:
        classes = self._booster.classes or []
        return functions.get(functions.lit(classes[::-1] if is_reversed(classes) else classes), index.cast("int"))


class GBDTClassifier(BoostingEstimator, ProbabilisticClassifier, _ClassifierParams):
    """Gradient-boosted trees for two or more classes. Takes any Param as a keyword; `explainParams()` lists them.

    >>> model = GBDTClassifier(inputCols=["carrier", "hour"], labelCol="late", maxIter=200).fit(flights)
    """

    _model_class = GBDTClassificationModel
