"""The stream between a worker and the driver, with and without TLS. No test here starts Spark."""

import os
import socket
import threading
import time
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from spark_gbdt import Booster, train
from spark_gbdt.collective.sockets import ANY_PORT, Certificate, listen
from spark_gbdt.model.booster import contents_of
from spark_gbdt.spark.channel import outcome
from spark_gbdt.spark.channel.receiver import open_receiver
from spark_gbdt.spark.channel.worker_link import RoundSender
from spark_gbdt.training.progress.summary import FitSummary
from spark_gbdt.training.result import FitResult, TrainingState
from tests.collective.wiretap import Wiretap

LOOPBACK = "127.0.0.1"
HISTORY = {"loss": [-1e-300 / done for done in range(1, 501)]}
STATE, SUMMARY = TrainingState(100), FitSummary(["cpu"], [1], [99], "single", {}, None)


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def encrypts(request):
    return request.param


@pytest.fixture
def receiver(encrypts):
    with open_receiver(LOOPBACK, LOOPBACK, ANY_PORT, encrypts) as opened:
        yield opened


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_rounds_reach_the_driver_and_a_stop_reaches_the_worker(receiver):
    receiver.rounds.stop_rounds[0] = 2
    with receiver.reporter.connect(60) as link:
        sender = RoundSender(link)
        wait_until(lambda: sender.report(0, 500, HISTORY) == 2)
        assert sender.report(1, 3, HISTORY) is None
    assert (receiver.rounds.latest, receiver.rounds.metrics[0, 500]) == ((1, 3), {"loss": -1e-300 / 500})


def test_a_worker_that_is_busy_shows_that_it_is_alive(receiver):
    with receiver.reporter.connect(0.1):
        wait_until(lambda: receiver.received > 3)


def test_requests_are_answered_with_bytes_or_with_the_error(receiver):
    def answer(request, data):
        if request["path"] != "there":
            raise {"missing": FileNotFoundError, "denied": RuntimeError}[request["path"]]("No way.")
        return data[::-1]

    receiver.answer, data = answer, bytes(range(256)) * 20_000
    with receiver.reporter.connect(60) as link:
        answers = [link.request({"kind": "request", "path": path}, data) for path in ("there", "missing", "denied")]
        assert answers[0].result(60) == data[::-1]
        assert [repr(answer.exception(60)) for answer in answers[1:]] == [
            "FileNotFoundError('No way.')",
            "OSError('No way.')",
        ]


def test_what_is_sent_is_readable_only_without_tls_and_the_secret_never_is(receiver, encrypts):
    receiver.answer = lambda *_: b"an earlier checkpoint"
    with Wiretap(receiver.reporter.address) as tap, replace(receiver.reporter, address=tap.address).connect(60) as link:
        RoundSender(link).report(0, 1, {"logloss": [0.5]})
        link.request({"kind": "request"}, b"ada@example.org").result(60)
    texts = b"logloss", b"ada@example.org", b"an earlier checkpoint"
    assert [text in tap.recorded for text in texts] == [
        not encrypts
    ] * 3 and receiver.reporter.secret not in tap.recorded


def test_a_stream_that_breaks_is_opened_again_and_loses_no_round(receiver):
    is_asked, may_answer = threading.Event(), threading.Event()
    receiver.answer = lambda *_: is_asked.set() or may_answer.wait()
    with (
        Wiretap(receiver.reporter.address) as tap,
        replace(receiver.reporter, address=tap.address).connect(0.5) as link,
    ):
        sender, unanswered = RoundSender(link), link.request({"kind": "request"})
        sender.report(0, 100, HISTORY)
        assert is_asked.wait(60)
        tap.cut()
        sender.report(0, 300, HISTORY)
        assert isinstance(unanswered.exception(60), ConnectionError)
        wait_until(lambda: receiver.rounds.latest == (0, 300))
    may_answer.set()
    assert [receiver.rounds.metrics[0, done]["loss"] for done in range(1, 301)] == HISTORY["loss"][:300]


@pytest.mark.parametrize("state", ["open", "absent", "cut", "silent"])
def test_models_take_the_stream_and_otherwise_rows(receiver, monkeypatch, state):
    boosters = [train(np.arange(99.0)[:, None], label=np.arange(99) ** power, device="cpu") for power in (1, 2, 1)]
    results = [FitResult(contents_of(booster), STATE, SUMMARY) for booster in boosters]
    monkeypatch.setattr(outcome, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(outcome, "CONNECT_SECONDS", 0.2 if state == "silent" else 60)
    with (
        Wiretap(receiver.reporter.address) as tap,
        replace(receiver.reporter, address=None if state == "absent" else tap.address).connect(60) as link,
    ):
        request = link.request

        def fail_in_second_chunk(message, data=b""):
            if message.get("chunk") == 1 and state == "cut":
                tap.cut()
            return Future() if message.get("chunk") == 1 and state == "silent" else request(message, data)

        monkeypatch.setattr(link, "request", fail_in_second_chunk)
        rows = [tuple(batch.to_pylist()[0].values()) for batch in outcome.encode_results(results, link)]
    assert {kind.split()[0] for kind, _ in rows} == {"summary", "sent" if state == "open" else "model"}
    found = outcome.read_outcome(rows, receiver.models, str)
    assert [Booster(result.contents).to_bytes() for result in found] == [booster.to_bytes() for booster in boosters]


def test_stray_connections_hold_up_nobody(receiver):
    with (
        socket.create_connection(receiver.reporter.address),
        socket.create_connection(receiver.reporter.address) as noisy,
    ):
        noisy.sendall(b"GET / HTTP/1.1\r\n\r\n" * 20)
        with receiver.reporter.connect(60) as link:
            link.report({"kind": "checked", "task": 5})
    assert receiver.checked_tasks == {5}


@pytest.mark.parametrize("change", [{"secret": bytes(32)}, {"certificate": Certificate.generate()}])
def test_a_worker_of_another_fit_is_not_heard_and_the_silence_is_logged(caplog, change):
    with (
        open_receiver(LOOPBACK, LOOPBACK, ANY_PORT, encrypts=True) as receiver,
        replace(receiver.reporter, **change).connect(60) as link,
    ):
        link.report({"kind": "checked", "task": 5})
        assert isinstance(link.request({"kind": "request"}).exception(60), ConnectionError)
    assert "no worker reached the driver's TCP port 127.0.0.1" in caplog.text and not receiver.checked_tasks


def test_a_driver_that_cannot_listen_does_without(caplog):
    with (
        listen(LOOPBACK) as taken,
        open_receiver(LOOPBACK, LOOPBACK, [taken.getsockname()[1]]) as receiver,
        receiver.reporter.connect(1) as link,
    ):
        assert receiver.reporter.address is None and RoundSender(link).report(0, 1, HISTORY) is None
    assert "every port is taken" in caplog.text


def test_no_descriptor_or_thread_is_left(encrypts):
    descriptors, threads = len(os.listdir("/dev/fd")), set(threading.enumerate())
    with open_receiver(LOOPBACK, LOOPBACK, ANY_PORT, encrypts) as receiver, receiver.reporter.connect(60):
        pass
    assert receiver.received and len(os.listdir("/dev/fd")) <= descriptors and set(threading.enumerate()) <= threads
