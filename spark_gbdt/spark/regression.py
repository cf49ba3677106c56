"""The regressor and its model. This module's path is part of the stored format."""

from functools import partial

from pyspark.ml.linalg import DenseVector, Vector
from pyspark.ml.regression import RegressionModel, Regressor

from spark_gbdt.ensemble.links import middle_output
from spark_gbdt.errors import SettingError
from spark_gbdt.model.booster import contents_of
from spark_gbdt.spark.driver.score_columns import Output, Scores
from spark_gbdt.spark.estimator import BoostingEstimator
from spark_gbdt.spark.executor.score_results import predict_vectors
from spark_gbdt.spark.model import REGRESSION_SCORES, BoostingModel
from spark_gbdt.spark.params import HasPredictionsCol, declare_param, with_getters, with_setters
from spark_gbdt.spark.single_rows import Features


@with_getters("quantilesCol")
@with_setters("quantilesCol")
class _RegressorParams(HasPredictionsCol):
    """The Params that the regressor and its model share."""

    quantilesCol = declare_param(
        "quantilesCol", "The output column for a Vector of the quantiles at quantileProbabilities. Empty turns it off."
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(quantilesCol="")

    def _check_quantiles(self, objective: str) -> None:
        if self.getOrDefault("quantilesCol") and objective != "quantile":
            raise SettingError(f"quantilesCol needs objective 'quantile', but the objective is {objective!r}.")


class GBDTRegressionModel(BoostingModel, RegressionModel, _RegressorParams):
    """The model that `GBDTRegressor` fits. Its prediction is the first target, or the quantile nearest the median."""

    _task = "regression"

    def predict(self, value: Features) -> float:
        """Predict one row: a Vector of the features in order, or a Row or dict by column name."""
        return float(self._predict_one(value, "response")[0, self._main_output()])

    def predictQuantiles(self, value: Features) -> Vector:
        """Predict one row's quantiles, in ascending order."""
        if self._booster.objective != "quantile":
            raise SettingError(
                f"Quantiles need objective 'quantile', but the objective is {self._booster.objective!r}."
            )
        return DenseVector(self._predict_one(value, "response")[0])

    def _main_output(self) -> int:
        return middle_output(contents_of(self._booster).parameters) if self._booster.objective == "quantile" else 0

    def _plan_outputs(self) -> tuple[Scores, dict[str, Output]]:
        self._check_quantiles(self._booster.objective)
        size, main = len(contents_of(self._booster).forest.base_margins), self._main_output()
        outputs, is_quantile = {"predictionCol": Output("prediction")}, self._booster.objective == "quantile"
        if is_quantile or size > 1:
            outputs["quantilesCol" if is_quantile else "predictionsCol"] = Output("all", {"num_attrs": size})
        return Scores(REGRESSION_SCORES, partial(predict_vectors, main_output=main), main_output=main), outputs


class GBDTRegressor(BoostingEstimator, Regressor[GBDTRegressionModel], _RegressorParams):
    """Gradient-boosted trees for a numeric label. Takes any Param as a keyword; `explainParams()` lists them.

    >>> model = GBDTRegressor(inputCols=["carrier", "hour"], labelCol="delay").fit(flights)
    """

    _model_class = GBDTRegressionModel

    def _check_outputs(self, objective: str) -> None:
        self._check_quantiles(objective)
