"""Writes the stored model that shows that saved models still load: python -m tests.spark.sample_model

Once a format is released, keep its sample and add a new one beside it.
"""

from pathlib import Path

from pyspark.sql import SparkSession

from spark_gbdt import GBDTClassifier

SAMPLE_PATH = Path(__file__).parent / "saved_classifier"
SAMPLE_SCHEMA = "hour double, carrier string, gate int, outcome string"
SAMPLE_ROWS = [
    (6.0, "AA", 1, "on time"),
    (7.0, "AA", 2, "on time"),
    (6.0, "B6", 1, "late"),
    (20.0, "AA", 1, "late"),
    (None, "AA", 2, "late"),
]

if __name__ == "__main__":
    estimator = GBDTClassifier(
        inputCols=["hour", "carrier", "gate"],
        categoricalCols=["gate"],
        labelCol="outcome",
        predictedLabelCol="guess",
        thresholds=[0.4, 0.6],
        maxIter=3,
        stepSize=0.5,
    )
    with SparkSession.builder.master("local[1]").getOrCreate() as spark:
        model = estimator.fit(spark.createDataFrame(SAMPLE_ROWS * 200, SAMPLE_SCHEMA))
        model.write().overwrite().save(str(SAMPLE_PATH))
    for by_product in [*SAMPLE_PATH.rglob(".*.crc"), *SAMPLE_PATH.rglob("_SUCCESS")]:
        by_product.unlink()
