"""The ranker and its model. This module's path is part of the stored format."""

from pyspark.ml import PredictionModel, Predictor

from spark_gbdt.spark.estimator import BoostingEstimator
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.single_rows import Features


class GBDTRankingModel(BoostingModel, PredictionModel):
    """The model that `GBDTRanker` fits. A higher prediction ranks first, and scoring needs no query."""

    _task = "ranking"

    def predict(self, value: Features) -> float:
        """Score one row: a Vector of the features in order, or a Row or dict by column name."""
        return float(self._predict_one(value, "response")[0, 0])


class GBDTRanker(BoostingEstimator, Predictor[GBDTRankingModel]):
    """Gradient-boosted trees that order the rows of each query. Takes any Param as a keyword.

    >>> model = GBDTRanker(inputCols=["price", "brand"], labelCol="clicks", queryCol="search").fit(results)
    """

    _model_class = GBDTRankingModel
