"""Checkpoints, models and scores on S3 through S3A, and on HDFS."""

import pytest

from spark_gbdt import GBDTRegressionModel, SettingError
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.storage.hadoop import HadoopFiles
from tests.spark.cluster.faulty import faulty_worker, kill
from tests.spark.support import FEATURES, regressor, train_small


@pytest.fixture(params=["s3", "hdfs"])
def folder(request):
    return request.getfixturevalue(f"{request.param}_folder") + "/a b+é"


def list_names(spark, folder):
    """Only of what holds files, since SeaweedFS takes minutes to forget an empty folder."""
    files = HadoopFiles(spark, folder)
    entries = files.walk(folder) if files.exists(folder) else []
    return sorted({entry.name.partition("/")[0] for entry in entries if entry.kind == "file"})


def test_a_fit_that_loses_a_worker_resumes_from_its_checkpoint(spark, frame, table, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "Worker", faulty_worker(kill, 0, 3, tmp_path / "struck"))
    frame.write.parquet(f"{folder}/rows")
    estimator = regressor(checkpointDir=f"{folder}/kept", checkpointInterval=2, numWorkers=2)
    model = estimator.fit(spark.read.parquet(f"{folder}/rows"))
    assert (model.summary.attempts, model.summary.resumed_rounds, model.summary.warnings) == (2, 2, [])
    assert model.summary.read_way == ("direct" if folder.startswith("s3a:") else "general")
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert list_names(spark, f"{folder}/kept") == []


def test_a_model_is_saved_replaced_and_loaded(spark, frame, table, folder):
    regressor(maxIter=1).fit(frame).save(path := f"{folder}/model")
    model = regressor().fit(frame)
    with pytest.raises(Exception, match="exists"):
        model.save(path)
    model.write().overwrite().save(path)
    model.write().overwrite().save(path)  # over a folder that has itself replaced one
    assert GBDTRegressionModel.load(path).booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert list_names(spark, folder) == ["model"]


def test_a_model_does_not_replace_a_table(spark, frame, folder):
    frame.write.parquet(folder)
    with pytest.raises(SettingError, match="something other than a saved model"):
        regressor().fit(frame).write().overwrite().save(folder)
    assert spark.read.parquet(folder).count() == frame.count()


def test_the_command_trains_and_replaces_its_scores(spark, frame, table, folder, run):
    frame.write.parquet(f"{folder}/rows")
    expected, paths = train_small(table, "delay"), f"'{folder}/rows' --model '{folder}/model'"
    printed = run(f"train {paths} --label delay --features {','.join(FEATURES)} --set maxIter=4 --set maxDepth=3")
    assert printed.out.splitlines()[-1] == expected.fingerprint()
    run(f"score {paths} --output '{folder}/scores' --where 'id < 10'")
    run(f"score {paths} --output '{folder}/scores' --overwrite")
    scores = spark.read.parquet(f"{folder}/scores").orderBy("id").toArrow()
    assert scores["prediction"].to_pylist() == expected.predict(table).tolist()
    assert list_names(spark, folder) == ["model", "rows", "scores"]
