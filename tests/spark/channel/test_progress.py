"""The way of rounds from the first worker to the callbacks. test_grid.py has whole fits through Spark."""

import logging
from types import SimpleNamespace

import pytest

from spark_gbdt.spark.channel.receiver import ReportReceiver
from spark_gbdt.spark.channel.worker_link import RoundSender
from spark_gbdt.spark.driver.callbacks import CallbackDispatcher
from spark_gbdt.training.progress.callbacks import Callbacks, Trial
from spark_gbdt.training.progress.display import Display
from spark_gbdt.training.result import TrainingState

PLANNED, ENDS = [300, 300, 300, 900], [300, 120, 300, 900]  # the second stops early


def history_of(fit, done):
    return {"loss": [fit - 1e-300 / step for step in range(1, done + 1)], "ndcg@10": [step / 7 for step in range(done)]}


def attempt(callbacks, heard_until, lost_in=None):
    """Plays the first worker and the driver in turn. Returns the rounds that it grew, and those seen by then."""
    receiver, grown = ReportReceiver(), []
    dispatcher = CallbackDispatcher(callbacks, Display(PLANNED), receiver)

    def report(message):
        if (message["fit"], message["last"]) < heard_until:
            receiver.rounds.record(message)

    sender = RoundSender(SimpleNamespace(report=report, stop_rounds=receiver.rounds.stop_rounds))
    for fit, end in enumerate(ENDS):
        for done in [*range(1, end, 20), end]:
            stop = sender.report(fit, done, history_of(fit, done))
            dispatcher.show()
            if (fit, done) == lost_in:
                return None
            if stop and done >= stop:
                break
        grown.append(done)
    seen_live = [state.seen for state in callbacks]
    contents = (SimpleNamespace(history=history_of(fit, done)) for fit, done in enumerate(grown))
    dispatcher.finish(
        [
            SimpleNamespace(training_state=TrainingState(len(model.history["loss"])), contents=model)
            for model in contents
        ]
    )
    return grown, seen_live


@pytest.mark.parametrize("is_retried", [False, True])
@pytest.mark.parametrize("heard_until", [(0, 0), (1, 50), (4, 0)], ids=["never", "for a while", "always"])
def test_callbacks_get_each_round_once_and_in_order(heard_until, is_retried):
    seen = []
    functions = [seen.append, lambda call: (call.point, call.round) == (2, 30)]
    callbacks = [Callbacks(functions, rounds, fit) for fit, rounds in enumerate(PLANNED)]
    if is_retried:
        attempt(callbacks, heard_until, lost_in=(2, 41))
    grown, seen_live = attempt(callbacks, heard_until)
    expected = [(fit, done) for fit, end in enumerate([300, 120, 30, 900]) for done in range(1, end + 1)]
    assert [(call.point, call.round) for call in seen] == expected
    assert [call.metrics["loss"] for call in seen] == [fit - 1e-300 / done for fit, done in expected]
    assert [state.stop_round for state in callbacks] == [None, None, 30, None]
    if heard_until == (4, 0):
        assert 30 <= grown[2] <= 61 and seen_live == [300, 120, 30, 900]


def test_trials_are_shown_until_the_rounds_are_chosen(caplog):
    caplog.set_level(logging.INFO, "spark_gbdt")
    seen, receiver = [], ReportReceiver()
    display = Display([1000])
    dispatcher = CallbackDispatcher([Callbacks([seen.append], 1000)], display, receiver)
    sender = RoundSender(SimpleNamespace(report=receiver.rounds.record, stop_rounds={}))
    sender.report_search(0, Trial(2, 3, 40))
    dispatcher.show()
    sender.report_search(0, 70)
    sender.report(0, 1, {})
    dispatcher.show()
    display.finish()
    assert caplog.messages == ["Training: choosing settings, fold 2/3, round 40", "Training: round 1/70"]
    assert [(call.round, call.rounds) for call in seen] == [(1, 70)]
