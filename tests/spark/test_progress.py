"""The way of rounds from the first worker to the callbacks. test_grid.py has whole fits through Spark."""

import random
import socket
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from spark_gbdt.boosting.callbacks import Callbacks
from spark_gbdt.boosting.display import Display
from spark_gbdt.boosting.shortening import Course
from spark_gbdt.collective.listening import ANY_PORT, listen
from spark_gbdt.spark.progress import Follower
from spark_gbdt.spark.reports import Inbox, open_inbox
from spark_gbdt.spark.rounds import RoundSender

LOOPBACK = "127.0.0.1"
PLANNED, ENDS = [300, 300, 300, 900], [300, 120, 300, 900]  # the second stops early


def history_of(fit, done):
    return {"loss": [fit - 1e-300 / own for own in range(1, done + 1)], "ndcg@10": [own / 7 for own in range(done)]}


class Network:
    """Loses, doubles and delays messages."""

    def __init__(self, loss, seed):
        self.loss, self.random, self.on_the_way, self.longest = loss, random.Random(seed), [], 0

    def send(self, message):
        self.longest = max(self.longest, len(message))
        self.on_the_way += [message for _ in range(self.random.choice([1, 1, 2])) if self.random.random() >= self.loss]

    def delivered(self):
        self.random.shuffle(self.on_the_way)
        late = len(self.on_the_way) // 4
        self.on_the_way, arrived = self.on_the_way[:late], self.on_the_way[late:]
        return arrived


def attempt(callbacks, up, down, lost_in=None):
    """Plays the first worker and the driver in turn. Returns the rounds that it grew, and those seen by then."""
    inbox, grown = Inbox(), []
    follower = Follower(callbacks, Display(PLANNED), inbox)
    sender = RoundSender(lambda _, message: up.send(message), down.delivered)
    for fit, end in enumerate(ENDS):
        for done in [*range(1, end, 20), end]:
            stop = sender.report(fit, done, history_of(fit, done))
            for message in up.delivered():
                inbox.rounds.take(message)
            follower.show()
            if answer := inbox.rounds.answer():
                down.send(answer)
            if (fit, done) == lost_in:
                return None
            if stop and done >= stop:
                break
        grown.append(done)
    seen_live = [own.seen for own in callbacks]
    contents = (SimpleNamespace(history=history_of(fit, done)) for fit, done in enumerate(grown))
    follower.finish([SimpleNamespace(course=Course(len(own.history["loss"])), contents=own) for own in contents])
    return grown, seen_live


@pytest.mark.parametrize("is_retried", [False, True])
@pytest.mark.parametrize(("loss_up", "loss_down"), [(0, 0), (0.3, 0.3), (0.3, 1), (1, 1)])
@pytest.mark.parametrize("seed", range(3))
def test_callbacks_get_each_round_once_and_in_order(loss_up, loss_down, is_retried, seed):
    seen, networks = [], lambda: (Network(loss_up, seed), Network(loss_down, -seed))
    functions = [seen.append, lambda own: (own.point, own.round) == (2, 30)]
    callbacks = [Callbacks(functions, rounds, fit) for fit, rounds in enumerate(PLANNED)]
    if is_retried:
        attempt(callbacks, *networks(), lost_in=(2, 61))
    grown, seen_live = attempt(callbacks, *(used := networks()))
    expected = [(fit, done) for fit, end in enumerate([300, 120, 30, 900]) for done in range(1, end + 1)]
    assert [(own.point, own.round) for own in seen] == expected
    assert [own.metrics["loss"] for own in seen] == [fit - 1e-300 / done for fit, done in expected]
    assert [own.stop_round for own in callbacks] == [None, None, 30, None] and used[0].longest <= 1200
    if loss_down < 1:
        assert 30 <= grown[2] < 300 and seen_live[:3] == [300, 120, 30] and seen_live[3] > 600


def test_a_stop_reaches_the_worker():
    with open_inbox(LOOPBACK, LOOPBACK, ANY_PORT) as inbox, inbox.reporter.sending_rounds() as sender:
        inbox.rounds.stop_rounds[0] = 2
        report, deadline = partial(sender.report, 0, 500, history_of(0, 500)), time.monotonic() + 60
        while report() != 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert (max(inbox.counts), inbox.rounds.metrics[0, 500]) == (500, {"loss": -1e-300 / 500, "ndcg@10": 499 / 7})


def test_reports_may_overtake_each_other():
    with open_inbox(LOOPBACK, LOOPBACK, ANY_PORT) as inbox:
        for rounds in (0, 7, 5):
            inbox.reporter(rounds)
    assert (inbox.received, inbox.counts) == (3, {5, 7})


def test_reports_of_another_fit_are_ignored_and_silence_is_logged(caplog):
    with open_inbox(LOOPBACK, LOOPBACK, ANY_PORT) as inbox:
        replace(inbox.reporter, token=bytes(16))(5)
    (message,) = caplog.messages
    assert "no worker reached the driver's UDP port 127.0.0.1" in message and not inbox.counts


def test_a_driver_that_cannot_listen_does_without(caplog):
    with (
        listen(LOOPBACK, kind=socket.SOCK_DGRAM) as taken,
        open_inbox(LOOPBACK, LOOPBACK, [taken.getsockname()[1]]) as inbox,
        inbox.reporter.beating(1),
    ):
        assert inbox.reporter.address is None
    assert "every port is taken" in caplog.text
