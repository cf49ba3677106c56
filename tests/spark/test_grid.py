"""`fitMultiple` and callbacks through Spark. tests/training has what they do to the models."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from pyspark.ml.evaluation import RegressionEvaluator
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder

from spark_gbdt import DataError, GBDTRegressor, SettingError, WorkerError, train
from spark_gbdt.errors import WorkerLost
from spark_gbdt.spark.channel.worker_link import Reporter
from spark_gbdt.spark.driver import grid, training
from tests.spark.cluster.faulty import faulty_worker, is_gone, kill, struck
from tests.spark.support import FEATURES, regressor

pytestmark = pytest.mark.spark

ENDLESS = 10**9


def maps_of(estimator, *changes):
    return [{estimator.getParam(name): value for name, value in point.items()} for point in changes]


def alone(table, **arguments):
    return train(table, "delay", **{"features": FEATURES, "max_iter": 4, "max_depth": 3, "device": "cpu"} | arguments)


def assert_same(model, booster):
    assert (model.booster.fingerprint(), model.booster.history) == (booster.fingerprint(), booster.history)


@pytest.fixture
def stages(monkeypatch):
    """For each stage that a grid runs, the points whose trees it grows."""
    stages = []

    def with_summary(dataset, fits):
        stages.append([fit.index for fit in fits])
        return training.train_on_cluster(dataset, fits)

    monkeypatch.setattr(grid, "train_on_cluster", with_summary)
    return stages


@pytest.mark.quick
def test_a_grid_gives_the_models_of_separate_fits(frame, table, device, stages):
    estimator = regressor(device=device, numWorkers=2, validationIndicatorCol="held", metrics=["rmse", "mae"])
    stopping = {"earlyStoppingRounds": 2, "stepSize": 1}
    changes = [{"maxIter": 2, "predictionCol": "guess"}, {"maxBins": 8}, {"inputCols": ["hour"], "numWorkers": 1}, {}]
    maps = maps_of(estimator, *changes, stopping | {"maxIter": 6}, stopping | {"maxIter": 50})
    data, table = (
        frame.withColumn("held", frame["id"] < 99),
        table.append_column("held", [[row < 99 for row in range(600)]]),
    )
    models = estimator.fitMultiple(data, maps)
    estimator.setMaxDepth(1)  # too late
    with ThreadPoolExecutor(6) as pool:
        found = dict(pool.map(lambda _: next(models), maps))
    assert next(models, None) is None and sorted(stages) == [[2], [3, 5, 1]]

    stopping = {"early_stopping_rounds": 2, "step_size": 1}
    arguments = [{"max_iter": 2}, {"max_bins": 8}, {"features": ["hour"]}, {}]
    for index, given in enumerate([*arguments, stopping | {"max_iter": 6}, stopping | {"max_iter": 50}]):
        assert_same(found[index], alone(table, validation="held", metrics=["rmse", "mae"], **given))
    separate = estimator.setMaxDepth(3).fit(data, maps[0])
    assert found[0].booster.to_bytes() == separate.booster.to_bytes()
    assert (found[0].uid, found[0].extractParamMap()) == (separate.uid, separate.extractParamMap())
    untimed = {"seconds": {}, "hand_off_seconds": None}
    assert replace(found[0].summary, **untimed) == replace(separate.summary, **untimed)
    assert f"Workers         2 x {device} with" in str(found[0].summary)


class NoEvaluator(RegressionEvaluator):
    """Scoring 36 times would take longer than all fits."""

    def _evaluate(self, dataset):
        return 0.0


def test_cross_validation_reads_each_folds_rows_once(frame, monkeypatch, stages, counter):
    monkeypatch.setattr("spark_gbdt.spark.regression.GBDTRegressionModel._transform", lambda _, rows: rows)
    hand_off = training.hand_off
    # Above the validator's cache, so that a second reading would count.
    monkeypatch.setattr(training, "hand_off", lambda rows, *others: hand_off(counter.over(rows), *others))
    estimator = regressor(numWorkers=1)
    maps = ParamGridBuilder().addGrid(estimator.maxDepth, [1, 2, 3]).addGrid(estimator.maxBins, [8, 16])
    maps = maps.addGrid(estimator.subsamplingRate, [0.5, 1]).build()
    CrossValidator(estimator=estimator, estimatorParamMaps=maps, evaluator=NoEvaluator(), parallelism=3).fit(frame)
    assert [sorted(stage) for stage in stages] == [list(range(12))] * 3
    assert counter.rows() == 2 * 600 + 600  # each row is in two folds' training rows, and in the winner's refit


def test_a_bad_point_is_named_before_any_job(frame, no_spark_job):
    estimator = regressor()
    with pytest.raises(SettingError, match=r"^Grid point 1 \(maxDepth=2, maxLeaves=9\): maxLeaves=9 cannot go with"):
        estimator.fit(frame, maps_of(estimator, {}, {"maxDepth": 2, "maxLeaves": 9}))
    with pytest.raises(SettingError, match=r"^Grid point 0 \(stepSize=0\): stepSize must be"):
        estimator.fit(frame, maps_of(estimator, {"stepSize": 0}))
    assert estimator.fit(frame, []) == []


def test_a_point_that_fails_on_the_workers_is_named_and_fails_once(frame, stages):
    estimator = regressor(numWorkers=1)
    models = estimator.fitMultiple(frame, maps_of(estimator, {"maxIter": 1}, {}, {"customObjective": lambda *_: None}))
    for _ in range(2):
        with pytest.raises(DataError, match=r"^Grid point 2 \(customObjective=.*\): The custom objective must"):
            next(models)
    assert len(stages) == 1


def test_a_subclass_keeps_its_own_fit(frame):
    class Counting(GBDTRegressor):
        def _fit(self, dataset):
            return self.getMaxIter()

    estimator = Counting()
    assert estimator.fit(frame, maps_of(estimator, {"maxIter": 3}, {"maxIter": 5})) == [3, 5]


def test_callbacks_run_on_the_callers_thread_and_stop_all_workers(frame, table, device, tmp_path):
    seen, unpicklable = [], threading.Lock()

    def note(progress):
        with unpicklable:
            seen.append((threading.current_thread(), progress.round, progress.metrics["mae"]))
        return progress.round == 7

    estimator = regressor(device=device, numWorkers=2, maxIter=ENDLESS, metrics=["mae"], callbacks=[note])
    model, expected = estimator.fit(frame), alone(table, max_iter=7, metrics=["mae"])
    assert_same(model, expected)
    assert seen == [(threading.current_thread(), *pair) for pair in enumerate(expected.history["mae"], 1)]
    assert model.summary.stopped_round == 7 and not model.hasParam("callbacks")
    estimator.save(str(tmp_path / "estimator"))
    assert not GBDTRegressor.load(str(tmp_path / "estimator")).isSet("callbacks") and estimator.getCallbacks() == [note]


def test_a_grid_that_loses_a_worker_resumes_and_repeats_no_callback(frame, table, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "Worker", faulty_worker(kill, 0, 5, tmp_path / "struck"))
    seen = []
    estimator = regressor(numWorkers=1, checkpointDir=tmp_path / "kept", checkpointInterval=2, metrics=["mae"])
    estimator.setCallbacks([seen.append, lambda call: (call.point, call.round) == (2, 3)])
    models = estimator.fit(frame, maps_of(estimator, {"maxIter": 3}, {"maxIter": 6}, {"maxIter": ENDLESS}))
    for model, rounds in zip(models, [3, 6, 3], strict=True):
        assert_same(model, alone(table, max_iter=rounds, metrics=["mae"]))
    assert [(model.summary.attempts, model.summary.resumed_rounds) for model in models] == [(2, 2), (2, 4), (2, 0)]
    assert [(call.point, call.round) for call in seen] == [
        (point, done + 1) for point, rounds in enumerate([3, 6, 3]) for done in range(rounds)
    ]


def test_workers_that_cannot_reach_the_driver_give_the_same_calls_and_model(frame, table, monkeypatch, caplog):
    worker, seen = training.Worker, []

    class Unheard(worker):
        def __call__(self, batches):
            return worker.__call__(replace(self, reporter=Reporter()), batches)

    monkeypatch.setattr(training, "Worker", Unheard)
    model = regressor(numWorkers=1, metrics=["mae"], callbacks=[seen.append, lambda call: call.round == 2]).fit(frame)
    assert_same(model, alone(table, max_iter=2, metrics=["mae"]))
    assert [call.metrics["mae"] for call in seen] == model.booster.history["mae"]
    assert "callbacks are called only after the last round" in caplog.text


def test_a_callbacks_error_ends_the_tasks_and_is_not_taken_for_a_workers(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "Worker", faulty_worker(lambda: None, 0, 1, tmp_path / "struck"))
    error = WorkerLost("The callback's own.")

    def fail(_):
        raise error

    with pytest.raises(WorkerError) as raised:
        regressor(numWorkers=1, maxIter=ENDLESS, callbacks=[fail]).fit(frame)
    assert raised.value is error and is_gone(*struck(tmp_path / "struck"))
