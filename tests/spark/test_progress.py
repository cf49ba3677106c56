import logging
import sys
from dataclasses import replace

import pytest

from spark_gbdt.spark.progress import show_progress

LOOPBACK = "127.0.0.1"


@pytest.fixture(autouse=True)
def _log_progress(caplog):
    caplog.set_level(logging.INFO, "spark_gbdt")


def test_logs_a_few_lines_without_a_terminal(caplog):
    with show_progress(20, LOOPBACK, LOOPBACK) as report:
        for rounds in range(1, 21):
            report(rounds)
    assert caplog.messages == ["Training: round 1/20", "Training: round 20/20"]


def test_draws_a_bar_on_a_terminal(capsys, monkeypatch, caplog):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with show_progress(20, LOOPBACK, LOOPBACK) as report:
        for rounds in (1, 10, 5, 20):
            report(rounds)
    *_, halfway, done = capsys.readouterr().err.split("\r")
    assert f"[{'#' * 15:30}] round 10/20, 0:00 left" in halfway
    assert "round 20/20" in done and done.endswith("\n")
    assert not caplog.messages


def test_reports_of_another_fit_are_ignored_and_silence_is_logged(caplog):
    with show_progress(20, LOOPBACK, LOOPBACK) as report:
        replace(report, token=bytes(16))(5)
    (message,) = caplog.messages
    assert "could not reach UDP port 127.0.0.1" in message


def test_a_driver_that_cannot_listen_does_without(caplog, monkeypatch):
    def refuse(*arguments):
        raise OSError("not permitted")

    monkeypatch.setattr("socket.socket.bind", refuse)
    with show_progress(20, LOOPBACK, LOOPBACK) as report:
        assert report is None
    assert "not permitted" in caplog.text
