"""A fit that loses a worker is tried again, one that is cancelled is not, and neither leaves anything behind."""

import _thread
import gc
import os
import threading
import time
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace

import pytest

from spark_gbdt import DataError, DeviceError, SettingError, WorkerError, train
from spark_gbdt.collective.background import in_background
from spark_gbdt.collective.base import NCCL_ADVICE
from spark_gbdt.errors import WorkerLost
from spark_gbdt.spark.channel.receiver import ReportReceiver
from spark_gbdt.spark.driver import executors, supervision, training
from spark_gbdt.spark.driver.preflight import Preflight
from spark_gbdt.spark.runtime.session import is_connect
from tests.spark.cluster.faulty import faulty_worker, freeze, is_gone, kill, struck
from tests.spark.editions import RELEASE
from tests.spark.support import FEATURES, configured, regressor

pytestmark = pytest.mark.spark

SILENCE = 3


@pytest.fixture(scope="module")
def undisturbed(table):
    return train(table, "delay", features=FEATURES, max_iter=8, max_depth=3, device="cpu").fingerprint()


@pytest.fixture
def log(tmp_path):
    return tmp_path / "struck"


@pytest.fixture
def fit(frame, monkeypatch, log):
    def fit_with(fault, rank, when, times=1, **params):
        monkeypatch.setattr(training, "Worker", faulty_worker(fault, rank, when, log, times))
        return regressor(**{"maxIter": 8, "workerTimeout": SILENCE} | params).fit(frame)

    return fit_with


@pytest.mark.parametrize(
    ("fault", "workers", "rank", "when", "resumed"),
    [(kill, 3, 1, 5, 4), (kill, 1, 0, 5, 4), (freeze, 2, 1, 5, 4), (freeze, 1, 0, 7, 6), (freeze, 2, 0, "end", 8)],
)
def test_a_lost_worker_costs_one_attempt(fit, undisturbed, log, tmp_path, caplog, fault, workers, rank, when, resumed):
    model = fit(fault, rank, when, numWorkers=workers, checkpointDir=tmp_path / "kept", checkpointInterval=2)
    assert model.booster.fingerprint() == undisturbed
    assert (model.summary.attempts, model.summary.resumed_rounds) == (2, resumed)
    assert "Trying again (1 of 2)" in caplog.text and is_gone(*struck(log))


@pytest.mark.parametrize(
    ("workers", "when", "words"),
    [
        (2, "start", "other workers to start"),
        (1, "before Python", "did not start"),
    ],
)
def test_a_worker_that_freezes_before_it_has_a_pulse(fit, monkeypatch, workers, when, words):
    monkeypatch.setattr("spark_gbdt.spark.driver.supervision.start_seconds", lambda _: 4 if workers == 1 else 60)
    with pytest.raises(WorkerError, match=words):
        fit(freeze, workers - 1, when, numWorkers=workers, maxRetries=0)


@pytest.mark.parametrize(("advice", "transports"), [(NCCL_ADVICE, ["auto", "tcp"]), ("", ["auto", "auto"])])
def test_a_loss_that_nccl_has_caused_is_tried_again_over_tcp(frame, monkeypatch, advice, transports):
    seen, attach = [], training.attach_secrets

    def lose_first(spark, worker, **keys):
        seen.append(worker.cluster_settings.transport)
        if len(seen) == 1:
            raise WorkerLost(f"A reduction failed. {advice}")
        return attach(spark, worker, **keys)

    monkeypatch.setattr(training, "attach_secrets", lose_first)
    assert regressor().fit(frame).summary.attempts == 2
    assert seen == transports


def test_a_python_that_does_not_start_is_named():
    report = (
        "Job aborted due to stage failure: Task 0 in stage 1.0 failed 4 times, most recent failure: Lost task 0.3: "
        "org.apache.spark.SparkException: \nError from python worker:\n  /bin/python: No module named 'pyspark'\n"
    )
    error = supervision._parse_task_failure(report)
    assert str(error) == "Python does not start on an executor: /bin/python: No module named 'pyspark'"
    assert not isinstance(error, WorkerLost)


def test_a_slow_worker_is_waited_for(fit, undisturbed):
    model = fit(partial(time.sleep, 2 * SILENCE), 1, 5, numWorkers=2)
    assert (model.booster.fingerprint(), model.summary.attempts) == (undisturbed, 1)


@pytest.mark.skipif(RELEASE < (4, 1), reason="Spark cannot kill an idle Python process")
def test_sparks_limit_on_idle_python_is_named_and_not_tried_again(spark, fit, log):
    limit = {"execution.pyspark.udf.idleTimeoutSeconds": "2", "execution.pyspark.udf.killOnIdleTimeout": "true"}
    with configured(spark, limit), pytest.raises(SettingError, match=r"nothing for 2 s.*killOnIdleTimeout"):
        fit(partial(time.sleep, 600), 0, 1, times=9, numWorkers=1, workerTimeout=60)
    assert len(struck(log)) <= 1


def test_an_executor_that_starts_python_later_than_another_is_waited_for(frame, monkeypatch):
    class Late(Preflight):
        def _check(self, task):
            time.sleep(1.5)
            raise DeviceError("It was heard out.")

    monkeypatch.setattr(executors, "runs_tasks_here", lambda _: False)
    monkeypatch.setattr(executors, "Preflight", Late)
    with pytest.raises(DeviceError, match=r"^It was heard out"):
        regressor(workerTimeout=0.4).fit(frame)


@pytest.mark.parametrize(
    ("rounds", "has_checkpoints", "survives"),
    [([1, 3, 5, 7], True, True), ([3, 4, 7], True, False), ([5, 3, 7], True, False), ([3, 5, 7], False, False)],
)
def test_only_the_losses_since_the_newest_checkpoint_count(
    frame, undisturbed, monkeypatch, tmp_path, rounds, has_checkpoints, survives
):
    """Each attempt is lost after it has reported the next of `rounds`."""
    left = list(rounds)

    def lose(stage):
        if not left:
            return supervision.collect(stage)
        stage.receiver.rounds.latest = (0, left.pop(0))
        raise WorkerLost("Rank 0 was lost.")

    monkeypatch.setattr(training, "collect", lose)
    estimator = regressor(maxIter=8, maxRetries=1, checkpointInterval=2)
    estimator = estimator.setCheckpointDir(str(tmp_path)) if has_checkpoints else estimator
    if survives:
        model = estimator.fit(frame)
        assert (model.summary.attempts, model.booster.fingerprint()) == (5, undisturbed)
    else:
        with pytest.raises(WorkerError, match="All 2 attempts"):
            estimator.fit(frame)
        assert left == [7]


def test_a_lone_worker_that_spark_cannot_start_again_has_a_deadline(monkeypatch):
    monkeypatch.setattr(supervision, "start_seconds", lambda _: 0.1)
    jobs = SimpleNamespace(rows=Future(), is_running=lambda: False, is_stranded=lambda: True)
    watching = in_background(
        lambda: supervision._watch(supervision.SupervisedStage(None, ReportReceiver(received=1), 0.1, True), jobs)
    )
    with pytest.raises(WorkerLost, match="Spark has not started it again"):
        watching.result(20)


@pytest.mark.classic("a client has no JVM to fail")
def test_a_retry_that_cannot_begin_leads_with_the_loss(spark, fit, monkeypatch):
    def describe(spark, workers, device, timeout, is_retry):
        return spark._jvm.java.lang.Integer.parseInt("stopped") if is_retry else executors.describe_cluster(spark)

    monkeypatch.setattr(executors, "await_executors", describe)
    with pytest.raises(WorkerError, match=r"Rank 0 was lost.*\nThe fit cannot be tried again: .*stopped.*$"):
        fit(kill, 0, 5, numWorkers=1)


@pytest.mark.quick
def test_the_last_loss_names_rank_and_round_and_leaves_nothing(spark, fit, frame, undisturbed, log, tmp_path):
    def resources():
        names = {thread.name for thread in threading.enumerate()}
        if is_connect(spark):  # whose client keeps pools of its own
            names = {name for name in names if not name.startswith("ThreadPoolExecutor")}
        return len(os.listdir("/dev/fd")), names

    descriptors, threads = resources()
    # After the first, rounds are reported about ten times a second.
    with pytest.raises(WorkerError, match=r"(?i)^After round [1-4]: .*rank 1.*\nAll 2 attempts") as raised:
        fit(kill, 1, 5, times=2, numWorkers=2, maxRetries=1, checkpointDir=tmp_path / "kept", checkpointInterval=4)
    assert type(raised.value) is WorkerError and len(str(raised.value)) < 700
    # Py4J closes a thread's socket only when the thread has ended and its connection is collected.
    del raised
    deadline = time.monotonic() + 10
    while resources()[0] > descriptors and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.1)
    assert resources()[0] <= descriptors and resources()[1] <= threads
    assert frame.count() == 600
    assert fit(kill, 1, 5, times=2, numWorkers=3).booster.fingerprint() == undisturbed


@pytest.mark.parametrize(("error", "kind"), [(DataError, DataError), (ZeroDivisionError, WorkerError)])
def test_a_fault_of_the_fit_itself_is_not_tried_again(fit, log, error, kind):
    def fail():
        raise error("The first cause.")

    with pytest.raises(kind, match=r"^(Worker 2 failed with ZeroDivisionError: )?The first cause\."):
        fit(fail, 2, 5, times=9, numWorkers=3)
    assert len(struck(log)) == 1


def once_struck(log, act):
    def wait_and_act():
        while not struck(log):
            time.sleep(0.05)
        act()

    in_background(wait_and_act)


@pytest.mark.classic("there are no job groups; test_connect.py interrupts a tag")
def test_cancelling_the_job_group_frees_the_workers(spark, fit, log):
    context = spark.sparkContext
    once_struck(log, lambda: context.cancelJobGroup("to cancel"))
    context.setJobGroup("to cancel", "")
    try:
        with pytest.raises(Exception, match="cancelled"):
            fit(partial(time.sleep, 600), 1, 5, times=9, numWorkers=2)
    finally:
        context.setLocalProperty("spark.jobGroup.id", None)
    assert is_gone(*struck(log))


@pytest.mark.classic("a client has no context")
def test_stopping_the_session_is_not_hidden_by_what_it_removes(spark, fit, log, monkeypatch):
    def stop():
        with monkeypatch.context() as patch:  # for a while only, since PySpark's own `collect` needs it at its end
            patch.setattr(spark.sparkContext, "_jsc", None)
            time.sleep(1.5)
        spark.sparkContext.cancelAllJobs()

    once_struck(log, stop)
    with pytest.raises(Exception, match="cancelled"):
        fit(partial(time.sleep, 600), 0, 1, numWorkers=1)


@pytest.mark.classic("a client cannot list the jobs; test_connect.py has its Ctrl-C")
def test_a_notebooks_interrupt_frees_the_workers(spark, fit, log, heeds_ctrl_c):
    """PySpark's own handler would cancel every job, but a notebook replaces it."""
    once_struck(log, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        fit(partial(time.sleep, 600), 0, 5, numWorkers=1)
    assert is_gone(*struck(log)) and not spark.sparkContext.statusTracker().getActiveJobsIds()


def test_the_users_slow_steps_have_no_deadline(frame, undisturbed, monkeypatch):
    def slowly(batches):
        time.sleep(3)
        yield from batches

    monkeypatch.setattr("spark_gbdt.spark.driver.supervision.start_seconds", lambda _: 1e9)
    watched = []
    monkeypatch.setattr(
        "spark_gbdt.spark.driver.queries.ClassicQuery.cannot_start", lambda _: watched.append(time.time())
    )
    started = time.time()
    model = regressor(maxIter=8, workerTimeout=SILENCE).fit(frame.mapInArrow(slowly, frame.schema))
    assert model.booster.fingerprint() == undisturbed and all(moment > started + 3 for moment in watched)


@pytest.mark.classic("only a task can tell what the server may write")
def test_a_checkpoint_folder_that_cannot_be_written(frame, log, no_spark_job):
    log.write_text("a file")
    with pytest.raises(SettingError, match=r"checkpointDir .*struck/below cannot be written to"):
        regressor(checkpointDir=f"file:{log}/below").fit(frame)
