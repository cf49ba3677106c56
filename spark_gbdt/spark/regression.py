"""The regressor and its model. This module's path is part of the stored format."""

from pyspark.ml.regression import RegressionModel, Regressor
from pyspark.sql import Column, DataFrame, types

from spark_gbdt.spark.results import regression_scores
from spark_gbdt.spark.scoring import Scores
from spark_gbdt.spark.stages import BoostingEstimator, BoostingModel, Features


class GBDTRegressionModel(BoostingModel, RegressionModel):
    """The model that `GBDTRegressor` fits."""

    def predict(self, value: Features) -> float:
        """Predict one row: a Vector of the features in order, or a Row or dict by column name."""
        return float(self._predict_one(value, "response")[0, 0])

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._with_outputs(dataset, Scores(types.DoubleType(), regression_scores), {"predictionCol": _named})


class GBDTRegressor(BoostingEstimator, Regressor[GBDTRegressionModel]):
    """Gradient-boosted trees for a numeric label. Takes any Param as a keyword; `explainParams()` lists them.

    >>> model = GBDTRegressor(inputCols=["carrier", "hour"], labelCol="delay").fit(flights)
    """

    _task = "regression"
    _model_class = GBDTRegressionModel


def _named(predictions: Column, name: str) -> Column:
    return predictions.alias(name)
