"""Each library's Spark estimator at the same setting, with the stages that prepare its features."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from pyspark.ml import Pipeline
from pyspark.ml.feature import SQLTransformer, StringIndexer, VectorAssembler
from pyspark.ml.wrapper import JavaWrapper
from pyspark.sql import SparkSession

from benchmarks.spark_stages import JoinIndexer, JvmEstimator
from benchmarks.workloads import BINS, L2, LEARNING_RATE


class Setting(NamedTuple):
    numbers: Sequence[str]
    objective: str
    trees: int
    depth: int
    device: str
    cores: int
    strings: Sequence[str] = ()
    ids: Sequence[str] = ()  # the other libraries take these as numbers

    @property
    def coded_features(self) -> list[str]:
        """The names of the features once a `StringIndexer` has turned the strings into numbers."""
        return [*self.numbers, *self.ids, *(f"{name}_code" for name in self.strings)]


class Library(NamedTuple):
    estimator: Any
    preparation: Sequence[Any] = ()  # the stages before the estimator, whose work counts in the fit and in transform

    def pipeline(self) -> Pipeline:
        return Pipeline(stages=[*self.preparation, self.estimator])


def spark_gbdt(spark: SparkSession, setting: Setting) -> Library:
    from spark_gbdt import GBDTClassifier, GBDTRegressor

    estimator = (GBDTRegressor if setting.objective == "squared" else GBDTClassifier)(
        inputCols=[*setting.numbers, *setting.strings, *setting.ids],
        categoricalCols=list(setting.ids),
        objective=setting.objective,
        maxIter=setting.trees,
        maxDepth=setting.depth,
        stepSize=LEARNING_RATE,
        maxBins=BINS,
        regLambda=L2,
        minChildWeight=1,
        device=setting.device,
    )
    return Library(estimator)


def xgboost(form: str, spark: SparkSession, setting: Setting) -> Library:
    from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

    # With this on, its transform fails over a Parquet scan.
    spark.conf.set("spark.sql.execution.arrow.pythonUDF.columnarInput.enabled", "false")
    estimator = (SparkXGBRegressor if setting.objective == "squared" else SparkXGBClassifier)(
        features_col=setting.coded_features if form == "columns" else "features",
        n_estimators=setting.trees,
        max_depth=setting.depth,
        learning_rate=LEARNING_RATE,
        max_bin=BINS,
        reg_lambda=L2,
        device=setting.device,
        verbose=False,  # or it would evaluate the training loss after each round
        num_workers=1 if setting.device == "cuda" else setting.cores,  # each of its workers has one thread
    )
    return Library(estimator, _prepare(form, setting))


def xgboost4j(spark: SparkSession, setting: Setting) -> Library:
    """XGBoost4J-Spark, whose jar the session must have. Under the RAPIDS Accelerator the rows stay on the GPU."""
    is_squared = setting.objective == "squared"
    kind, objective = ("Regressor", "reg:squarederror") if is_squared else ("Classifier", "binary:logistic")
    estimator = getattr(spark._jvm, f"ml.dmlc.xgboost4j.scala.spark.XGBoost{kind}")()
    names = JavaWrapper._new_java_array(setting.coded_features, getattr(spark._jvm, "java.lang.String"))
    estimator.setFeaturesCol(names).setNumRound(setting.trees).setMaxDepth(setting.depth).setEta(LEARNING_RATE)
    estimator.setObjective(objective).setMaxBins(BINS).setLambda(float(L2)).setDevice(setting.device).setNumWorkers(1)
    if not is_squared:  # or it would predict each row twice
        estimator.setRawPredictionCol("")
    return Library(JvmEstimator(estimator), [JoinIndexer(setting.strings, setting.numbers)])


def mllib(spark: SparkSession, setting: Setting) -> Library:
    from pyspark.ml.classification import GBTClassifier
    from pyspark.ml.regression import GBTRegressor

    estimator = (GBTRegressor if setting.objective == "squared" else GBTClassifier)(
        maxIter=setting.trees, maxDepth=setting.depth, stepSize=LEARNING_RATE, maxBins=BINS
    )
    return Library(estimator, _prepare("vector", setting))


def _prepare(form: str, setting: Setting) -> list[Any]:
    """Return the stages that index the strings, and then put the features in one column unless `form` is "columns"."""
    names, strings, stages = setting.coded_features, list(setting.strings), []
    if strings:
        stages.append(StringIndexer(inputCols=strings, outputCols=names[-len(strings) :], handleInvalid="keep"))
    if form == "vector":
        stages.append(VectorAssembler(inputCols=names, outputCol="features"))
    elif form == "array":
        values = ", ".join(f"float({name})" for name in names)
        stages.append(SQLTransformer(statement=f"SELECT *, array({values}) AS features FROM __THIS__"))
    return stages


LIBRARIES: dict[str, Callable[[SparkSession, Setting], Library]] = {
    "spark_gbdt": spark_gbdt,
    "xgboost-array": partial(xgboost, "array"),
    "xgboost-vector": partial(xgboost, "vector"),
    "xgboost-columns": partial(xgboost, "columns"),
    "xgboost4j": xgboost4j,
    "mllib": mllib,
}
