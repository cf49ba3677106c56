"""Stores what this release writes, with its predictions: python -m tests.samples.write

Run it once for each new format version. The folder of a released version is never rewritten.
"""

import json
import pickle
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

from spark_gbdt import Booster, GBDTClassifier, GBDTRanker, GBDTRegressor, cli, train
from spark_gbdt.ensemble.file_format import VERSION
from spark_gbdt.mlflow import save_model
from tests.tables import id_table, modelling_table, sparse_table

FOLDER = Path(__file__).with_name(f"version-{VERSION}")
_TRAINING_ROWS, _SCORED = 800, slice(770, 830)  # so that some of the scored ids are unseen, and some are rare
_PLAIN = {"features": ["normal", "skewed", "level", "flag", "city", "slots", "day"], "max_iter": 3, "max_depth": 3}
_IDS = _PLAIN | {
    "features": ["user", "item", "store", "kind", "hour", "normal"],
    "categorical": ["item", "store", "hour"],
    "label": "spend",
    "max_depth": 5,
}
_KINDS = {
    "squared": _PLAIN | {"label": "amount", "objective": "squared", "weight": "weight"},
    "logistic": _PLAIN | {"label": "late", "objective": "logistic", "validation": "held", "metrics": ["auc"]},
    "softmax": _PLAIN | {"label": "grade", "objective": "softmax"},
    "absolute": _PLAIN | {"label": "amount", "objective": "absolute"},
    "huber": _PLAIN | {"label": "amount", "objective": "huber"},
    "quantile": _PLAIN | {"label": "amount", "objective": "quantile", "quantile_probabilities": [0.1, 0.9]},
    "poisson": _PLAIN | {"label": "claims", "objective": "poisson", "offset": "exposure"},
    "gamma": _PLAIN | {"label": "size", "objective": "gamma"},
    "tweedie": _PLAIN | {"label": "cost", "objective": "tweedie"},
    "lambdarank": _PLAIN | {"label": "relevance", "objective": "lambdarank", "query": "query"},
    "pairwise": _PLAIN | {"label": "relevance", "objective": "pairwise", "query": "query"},
    "vector-leaves": _PLAIN | {"label": "targets", "objective": "squared", "vector_leaves": True},
    "many-labels": _PLAIN | {"label": "tags", "objective": "logistic"},
    "forest": _PLAIN | {"label": "grade", "objective": "softmax", "boosting_type": "forest"},
    "leaf-wise": _PLAIN | {"label": "amount", "grow_policy": "leafwise", "max_leaves": 7},
    "oblivious": _PLAIN | {"label": "amount", "grow_policy": "oblivious"},
    "sparse": _PLAIN | {"label": "amount", "features": ["terms", "normal"]},
    "exact-borders": _PLAIN | {"features": ["normal", "serial"], "label": "amount", "max_depth": 5},
    "text": _PLAIN | {"label": "amount", "features": ["normal", "written", "moment", "void"]},
    "formulas": _PLAIN | {"label": "routine", "features": ["level", "size", "day", "city"], "derive_features": True},
    "statistics": _IDS,
    "origins": _PLAIN | {"label": "arrival", "objective": "squared", "offset": "departure"},
    "sets": _IDS | {"column_encodings": {"user": "sets", "item": "one_hot"}},
}


def rows():
    table, ids = modelling_table(_SCORED.stop), id_table(_SCORED.stop)
    for name in ("user", "item", "store", "kind", "hour", "day"):
        table = table.append_column(name, ids[name])
    table = table.append_column("terms", sparse_table(_SCORED.stop, 50)["terms"])
    table = table.append_column("serial", [table["level"].to_numpy().astype(np.int64) + 2**60])
    departure = 86_400.0 * ids["day"].cast("int32").to_numpy()
    table = table.append_column("departure", [departure])
    table = table.append_column("arrival", [departure + 3600 + table["amount"].to_numpy()])
    written = [f"{value:.2f}".replace(".", ",") for value in table["size"].to_numpy()]
    moments = pyarrow.array(table["level"].to_numpy().astype(np.int64) * 3600, pyarrow.timestamp("ms", "Europe/Oslo"))
    table = table.append_column("written", [written]).append_column("moment", moments)
    table = table.append_column("void", pyarrow.nulls(len(table)))
    routine = (ids["day"].cast("int32").to_numpy() % 7 > 4) + np.tanh(
        table["size"].to_numpy() * table["level"].to_numpy()
    )
    table = table.append_column("routine", [routine])
    return table.append_column("spend", ids["amount"])


def described(booster, scored):
    return {
        "fingerprint": booster.fingerprint(),
        "classes": booster.classes,
        "gains": booster.feature_importance(),
        "history": booster.history,
        "metadata": booster.metadata,
        "predictions": booster.predict(scored).tolist(),
    }


def write_model_files(training, scored):
    boosters = {name: train(training, **arguments) for name, arguments in _KINDS.items()}
    earlier = train(training.slice(0, 600), **_IDS)
    boosters["continued"] = train(training.slice(200), **_IDS, initial_model=earlier)
    (FOLDER / "models").mkdir()
    for name, booster in boosters.items():
        booster.save(FOLDER / "models" / f"{name}.gbdt")
    return {f"models/{name}.gbdt": described(booster, scored) for name, booster in boosters.items()}


def write_checkpoint(training, scored):
    def interrupt(progress):
        if list(FOLDER.glob("checkpoints/*/*.gbdt")):
            raise InterruptedError

    arguments = _IDS | {"max_iter": 5, "checkpoint_dir": FOLDER / "checkpoints", "checkpoint_interval": 3}
    with suppress(InterruptedError):
        train(training, **arguments, callbacks=[interrupt])
    (file,) = FOLDER.glob("checkpoints/*/*.gbdt")
    return {str(file.relative_to(FOLDER)): described(Booster.load(file), scored)}


def write_forest_checkpoint(training, scored):
    """It holds the number of rounds that were planned."""
    with TemporaryDirectory() as scratch:
        train(training, **_KINDS["forest"], checkpoint_dir=scratch, checkpoint_interval=2, keep_checkpoints=True)
        (file,) = Path(scratch).glob("*/*.gbdt")
        stored = shutil.copy(file, FOLDER / "unfinished-forest.gbdt")
    return {"unfinished-forest.gbdt": described(Booster.load(stored), scored)}


def write_mlflow_model():
    """As an archive, since the model holds a copy of the package."""
    with TemporaryDirectory() as scratch:
        save_model(Booster.load(FOLDER / "models/statistics.gbdt"), Path(scratch, "mlflow"))
        shutil.make_archive(FOLDER / "mlflow", "xztar", scratch, "mlflow")


def write_stages(spark, training, scored):
    columns = {"inputCols": ["normal", "city", "user", "item"], "categoricalCols": ["item"], "maxIter": 3}
    assembler = VectorAssembler(inputCols=["level", "flag"], outputCol="pair")
    estimators = {
        "classifier": GBDTClassifier(**columns, labelCol="grade", predictedLabelCol="guess", thresholds=[1, 2, 3, 4]),
        "regressor": GBDTRegressor(**columns, labelCol="spend", stepSize=0.5),
        "ranker": GBDTRanker(**columns, labelCol="relevance", queryCol="query"),
        "pipeline": Pipeline(
            stages=[assembler, GBDTRegressor(inputCols=["pair", "city"], labelCol="amount", maxIter=3)]
        ),
    }
    expected = {}
    for name, estimator in estimators.items():
        model = estimator.fit(spark.createDataFrame(training).coalesce(1))
        estimator.save(str(FOLDER / "estimators" / name))
        model.save(str(FOLDER / "stages" / name))
        expected[name] = [row.prediction for row in model.transform(spark.createDataFrame(scored)).collect()]
    return expected


def write_job_model(training, scored):
    """The command also stores how its CSV file was spelled."""
    with TemporaryDirectory() as scratch:
        table = training.select(["city", "day", "amount"])
        levels = training["level"].to_numpy()
        pyarrow.csv.write_csv(table.append_column("level", [np.where(levels, levels, -999)]), f"{scratch}/rows.csv")
        flags = ["--label", "amount", "--missing=-999", "--set", "maxIter=3", "--model", str(FOLDER / "stages/job")]
        cli.main(["train", f"{scratch}/rows.csv", *flags])
    return {"stages/job": described(Booster.load(FOLDER / "stages/job"), scored)}


def main():
    FOLDER.mkdir()
    table = rows()
    training, scored = table.slice(0, _TRAINING_ROWS), table[_SCORED]
    pq.write_table(scored, FOLDER / "rows.parquet")
    boosters = write_model_files(training, scored) | write_checkpoint(training, scored)
    boosters |= write_forest_checkpoint(training, scored)
    write_mlflow_model()
    (FOLDER / "booster.pickle").write_bytes(pickle.dumps(Booster.load(FOLDER / "models/squared.gbdt")))
    with SparkSession.builder.master("local[1]").getOrCreate() as spark:
        stages = write_stages(spark, training, scored)
        boosters |= write_job_model(training, scored)
    (FOLDER / "expected.json").write_text(json.dumps({"boosters": boosters, "stages": stages}) + "\n", "utf-8")


if __name__ == "__main__":
    main()
