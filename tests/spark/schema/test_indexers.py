"""A model notices indexes that come from another fitted indexer than in training."""

import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import StringIndexerModel, VectorAssembler

from spark_gbdt import Booster, DataError, GBDTClassifier

pytestmark = pytest.mark.spark

CITIES, ANSWERS = ["Oslo", "Lima", "Rome"], ["no", "yes"]
SMALL = {"maxIter": 2, "stepSize": 1.0, "numWorkers": 1, "device": "cpu"}
MESSAGE = "was indexed with another list of values than in training"


def index(spark, cities=CITIES, answers=ANSWERS, slots=("index", "id"), invalid="error"):
    rows = spark.range(60, numPartitions=1).selectExpr(
        "id", "array('Oslo', 'Lima', 'Rome')[id % 3] as city", "if(id % 3 = 0, 'yes', 'no') as answer"
    )
    rows = StringIndexerModel.from_labels(cities, "city", "index", invalid).transform(rows)
    rows = StringIndexerModel.from_labels(answers, "answer", "label").transform(rows)
    return VectorAssembler(inputCols=list(slots), outputCol="features").transform(rows)


def score(model, frame):
    return [row.prediction for row in model.transform(frame).select("prediction").collect()]


@pytest.mark.parametrize("features", [{"inputCols": ["id", "index"]}, {}], ids=["column", "slot"])
def test_another_indexer_is_refused(spark, features, tmp_path):
    model = GBDTClassifier(**features, **SMALL).fit(index(spark))
    assert b"Oslo" not in model.booster.to_bytes()
    longer = index(spark, [*CITIES, "Bern"], slots=("id", "index"), invalid="keep")
    assert score(model, longer) == [1, 0, 0] * 20

    other = index(spark, CITIES[::-1], slots=("id", "index"))
    with pytest.raises(DataError, match=("Column 'index' " if features else "Slot 1 of column 'features' ") + MESSAGE):
        model.transform(other)
    other.write.parquet(str(tmp_path / "rows"))
    with pytest.raises(DataError, match=MESSAGE):
        Booster.from_bytes(model.booster.to_bytes()).predict(pq.read_table(tmp_path / "rows"))

    estimator = GBDTClassifier(initialModel=model, **features, **SMALL)
    with pytest.raises(DataError, match=MESSAGE):
        estimator.fit(other)
    with pytest.raises(DataError, match="Label column 'label' " + MESSAGE):
        estimator.fit(index(spark, answers=ANSWERS[::-1]))
    with pytest.raises(DataError, match=MESSAGE):
        estimator.fit(longer).transform(index(spark, [*CITIES, "Kyiv"]))
