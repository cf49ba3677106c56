"""Fits without maxIter through Spark. test_fit.py compares their models with those of `train`."""

import logging

import pytest

from spark_gbdt import GBDTClassificationModel, GBDTClassifier, GBDTRanker, SettingError, train
from tests.spark.support import FEATURES, flights_like, frame_of

pytestmark = pytest.mark.spark

TABLE = flights_like(900)
PARAMS = {"inputCols": FEATURES, "labelCol": "late", "stepSize": 0.3, "device": "cpu", "numWorkers": 2}


def expect(**arguments):
    return train(TABLE, "late", features=FEATURES, objective="logistic", step_size=0.3, device="cpu", **arguments)


def test_the_model_shows_what_was_chosen(spark, tmp_path, caplog):
    seen, expected = [], expect(group="hour")
    estimator = GBDTClassifier(**PARAMS, groupCol="hour", callbacks=[seen.append])
    with caplog.at_level(logging.INFO, "spark_gbdt"):
        model = estimator.fit(frame_of(spark, TABLE))
    rounds = expected.num_trees
    assert model.booster.to_bytes() == expected.to_bytes()
    assert [(call.round, call.rounds) for call in seen] == [(done + 1, rounds) for done in range(rounds)]
    assert model.summary.chosen.startswith(f"{rounds} round(s)") and f"Chosen: {model.summary.chosen}" in caplog.text
    assert f"round {rounds}/{rounds}" in caplog.text
    model.save(str(tmp_path / "model"))
    estimator.save(str(tmp_path / "estimator"))
    loaded = GBDTClassificationModel.load(str(tmp_path / "model"))
    assert (loaded.getMaxIter(), loaded.getSamplingMethod(), loaded.getGroupCol()) == (rounds, "mvs", "hour")
    assert estimator.getMaxIter() is GBDTClassifier.load(str(tmp_path / "estimator")).getMaxIter() is None


def test_a_grid_does_not_cut_one_point_from_another(spark):
    estimator = GBDTClassifier(**PARAMS)
    grid = [{}, {estimator.maxIter: 2}, {estimator.thresholds: [0.3, 0.7]}]
    models = estimator.fit(frame_of(spark, TABLE), grid)
    expected = [expect(), expect(max_iter=2), expect()]
    assert [model.booster.to_bytes() for model in models] == [booster.to_bytes() for booster in expected]


def test_a_group_is_not_taken_for_a_query(spark):
    with pytest.raises(SettingError, match=r"Ranking needs queryCol.*groupCol only says which rows are held out"):
        GBDTRanker(inputCols=FEATURES, labelCol="late", groupCol="id").fit(frame_of(spark, TABLE))
