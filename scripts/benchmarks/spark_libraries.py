"""Each library's Spark estimator at the same setting, and the form in which it takes its features."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import vector_to_array
from pyspark.sql import DataFrame, SparkSession, functions

from benchmarks.workloads import BINS, L2, LEARNING_RATE


class Setting(NamedTuple):
    features: list[str]
    objective: str
    trees: int
    depth: int
    device: str
    cores: int


class Library(NamedTuple):
    estimator: Any
    prepare: Callable[[DataFrame], DataFrame]  # lazy, so that its work counts in the fit and in transform
    predict: Callable[[Any, np.ndarray], np.ndarray]  # from a model and test rows, for the loss


def spark_gbdt(spark: SparkSession, setting: Setting) -> Library:
    from spark_gbdt import GBDTClassifier, GBDTRegressor

    estimator = (GBDTRegressor if setting.objective == "squared" else GBDTClassifier)(
        inputCols=setting.features,
        objective=setting.objective,
        maxIter=setting.trees,
        maxDepth=setting.depth,
        stepSize=LEARNING_RATE,
        maxBins=BINS,
        regLambda=L2,
        minChildWeight=1,
        device=setting.device,
    )
    return Library(estimator, lambda frame: frame, lambda model, rows: model.booster.predict(rows))


def xgboost(form: str, spark: SparkSession, setting: Setting) -> Library:
    from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

    # With this on, its transform fails over a Parquet scan.
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")
    estimator = (SparkXGBRegressor if setting.objective == "squared" else SparkXGBClassifier)(
        features_col=setting.features if form == "columns" else "features",
        n_estimators=setting.trees,
        max_depth=setting.depth,
        learning_rate=LEARNING_RATE,
        max_bin=BINS,
        reg_lambda=L2,
        device=setting.device,
        verbose=False,  # or it would evaluate the training loss after each round
        num_workers=1 if setting.device == "cuda" else setting.cores,  # each of its workers has one thread
    )

    def prepare(frame: DataFrame) -> DataFrame:
        if form == "vector":
            return _assembler(setting).transform(frame)
        return frame if form == "columns" else frame.withColumn("features", functions.array(*setting.features))

    def predict(model: Any, rows: np.ndarray) -> np.ndarray:
        booster = model.get_booster().copy()
        booster.set_param({"device": "cpu", "nthread": setting.cores})
        return booster.inplace_predict(rows, validate_features=False)

    return Library(estimator, prepare, predict)


def mllib(spark: SparkSession, setting: Setting) -> Library:
    import pyarrow as pa
    from pyspark.ml.classification import GBTClassifier
    from pyspark.ml.regression import GBTRegressor

    is_regression = setting.objective == "squared"
    estimator = (GBTRegressor if is_regression else GBTClassifier)(
        maxIter=setting.trees, maxDepth=setting.depth, stepSize=LEARNING_RATE, maxBins=BINS
    )

    def predict(model: Any, rows: np.ndarray) -> np.ndarray:
        frame = spark.createDataFrame(pa.table(list(rows.T), names=setting.features))
        score = functions.col("prediction") if is_regression else vector_to_array(functions.col("probability"))[1]
        return model.transform(_assembler(setting).transform(frame)).select(score).toArrow()[0].to_numpy()

    return Library(estimator, _assembler(setting).transform, predict)


def _assembler(setting: Setting) -> VectorAssembler:
    return VectorAssembler(inputCols=setting.features, outputCol="features")


LIBRARIES: dict[str, Callable[[SparkSession, Setting], Library]] = {
    "spark_gbdt": spark_gbdt,
    "xgboost-array": partial(xgboost, "array"),
    "xgboost-vector": partial(xgboost, "vector"),
    "xgboost-columns": partial(xgboost, "columns"),
    "mllib": mllib,
}
