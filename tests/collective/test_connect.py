import errno
import logging
import os
import socket
import subprocess
import sys

import pytest

from spark_gbdt.collective import bootstrap as connect_module
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.collective.bootstrap import connect
from spark_gbdt.collective.sockets import listen
from spark_gbdt.errors import DeviceError, SettingError, WorkerError
from tests.collective.workers import outcomes_in_threads


def transports_of(*options_by_rank):
    def worker(rank, join):
        with join(**options_by_rank[rank]) as collective:
            return collective.name

    return outcomes_in_threads(len(options_by_rank), worker, seconds=20)


def assert_all_raised(outcomes, kind, words):
    for error in outcomes:
        assert isinstance(error, kind)
        assert words in str(error)


@pytest.fixture
def one_worker_lacks_nccl(monkeypatch):
    answers = ["", "NCCL is missing"]
    monkeypatch.setattr(connect_module, "_why_no_nccl", answers.pop)


def test_one_worker_exchanges_nothing():
    messages = []
    with connect(rank=0, size=1, exchange=messages.append, secret=b"s", host="127.0.0.1", timeout=1) as collective:
        assert isinstance(collective, SingleProcess)
    assert messages == []


def test_tcp_needs_no_cupy(pytestconfig):
    program = (
        "import sys; from tests.collective.workers import run_in_threads;"
        "run_in_threads(2, lambda collective: collective.all_gather(b'')); print('cupy' in sys.modules)"
    )

    assert subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath, timeout=60) == b"False\n"


@pytest.mark.parametrize("host", ["localhost", "::1", "[::1]"])
def test_names_and_ipv6_addresses_work(host):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("no IPv6 loopback")
    assert transports_of({"host": host}, {"host": "127.0.0.1"}, {"host": host}) == ["tcp"] * 3


def test_a_timeout_may_be_endless():
    assert transports_of(*[{"timeout": float("inf")}] * 2) == ["tcp"] * 2


def test_every_worker_hears_that_one_cannot_listen():
    outcomes = transports_of({}, {"host": "0.0.0.0"})
    assert_all_raised(outcomes, WorkerError, "Rank 1 cannot listen on host '0.0.0.0': it stands for every interface")


def test_a_network_stands_for_this_machines_address_in_it():
    assert transports_of(*[{"host": "127.0.0.0/8"}] * 2) == ["tcp"] * 2


def test_an_address_that_is_not_this_machines(monkeypatch):
    def bind(*_):
        raise OSError(errno.EADDRNOTAVAIL, os.strerror(errno.EADDRNOTAVAIL))

    monkeypatch.setattr(socket.socket, "bind", bind)
    outcomes = transports_of(*[{"host": "127.0.0.9", "ports": range(7100, 7103)}] * 2)
    assert_all_raised(outcomes, WorkerError, "cannot listen on host '127.0.0.9', ports 7100 to 7102: [Errno")
    assert_all_raised(outcomes, WorkerError, "Check workerHost and workerPorts.")


def test_three_allowed_ports_of_which_one_is_taken():
    def list_local_ports(rank, join):
        with join(ports=ports) as collective:
            return {connection.getsockname()[1] for connection in collective.mesh._data.values()}

    with listen("127.0.0.1", range(21_000, 30_000, 3)) as taken:
        ports = range(first := taken.getsockname()[1], first + 3)
        for _ in range(2):  # the second fit follows at once
            (accepted_on,) = outcomes_in_threads(2, list_local_ports)[0]
            assert accepted_on in ports[1:]
        outcomes = transports_of(*[{"ports": ports}] * 3)
    assert_all_raised(outcomes, WorkerError, f"'127.0.0.1', ports {first} to {first + 2}: every port is taken")


def test_a_rank_given_twice_is_refused():
    assert_all_raised(transports_of({}, {"rank": 0}), WorkerError, "found ranks [0, 0]")


def test_an_empty_secret_is_refused():
    assert_all_raised(transports_of({"secret": b""}, {"secret": b""}), ValueError, "secret")


def test_unknown_and_unequal_transports_are_refused():
    assert_all_raised(transports_of({"transport": "mpi"}), SettingError, "not 'mpi'")
    assert_all_raised(transports_of({"transport": "tcp"}, {"transport": "auto"}), SettingError, "['tcp', 'auto']")


@pytest.mark.usefixtures("one_worker_lacks_nccl")
@pytest.mark.parametrize(
    ("gpus", "reason"),
    [(["a", None], "rank 1 does not train on a GPU"), (["a", "a"], "share a GPU"), (["a", "b"], "NCCL is missing")],
)
def test_auto_says_why_it_takes_tcp(caplog, gpus, reason):
    with caplog.at_level(logging.INFO, logger="spark_gbdt"):
        assert transports_of(*({"gpu": gpu} for gpu in gpus)) == ["tcp"] * 2
    assert [reason in message for message in caplog.messages] == [True] * 2


@pytest.mark.usefixtures("one_worker_lacks_nccl")
@pytest.mark.parametrize(
    ("gpus", "kind", "reason"),
    [(["a", None], SettingError, "rank 1 does not train on a GPU"), (["a", "b"], DeviceError, "NCCL is missing")],
)
def test_nccl_on_demand_fails_on_every_worker(gpus, kind, reason):
    assert_all_raised(transports_of(*({"gpu": gpu, "transport": "nccl"} for gpu in gpus)), kind, reason)


def test_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.delitem(sys.modules, "spark_gbdt.collective.nccl_start", raising=False)
    outcomes = transports_of({"gpu": "a", "transport": "nccl"}, {"gpu": "b", "transport": "nccl"})
    assert_all_raised(outcomes, DeviceError, "on rank 0 CuPy cannot be imported")
