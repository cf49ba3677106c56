import os
import signal
import time
from functools import partial

import numpy as np
import pytest

from spark_gbdt.collective.heartbeat import Route
from spark_gbdt.collective.sockets import Certificate
from spark_gbdt.errors import DataError, DeviceError, WorkerLost
from tests.collective.workers import outcomes_of_nccl_ranks, run_nccl_ranks

pytestmark = pytest.mark.gpu

SHAPE = (2, 100_001)
SILENCE = 4  # seconds


def values_of(rank):
    return np.random.default_rng(rank).integers(-(2**60), 2**60, SHAPE)


def make_every_call(collective):
    import cupy

    results = {"name": collective.name, "waits_for_device": collective.waits_for_device}
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for place, move in ("device", cupy.asarray), ("host", np.asarray):
            total, largest, rows = (move(values_of(collective.rank)) for _ in range(3))
            collective.sum(total)
            collective.max(largest)
            collective.sum(move(np.zeros(0, np.int64)))
            results[place] = [cupy.asnumpy(array) for array in (total, largest, collective.reduce_scatter(rows))]

        # Rank 1 joins this sum only once rank 0 has returned from it.
        late = cupy.asarray(np.ones(SHAPE, np.int64))
        stream.synchronize()
        if collective.rank == 0:
            collective.sum(late)
            results["was_pending"] = not stream.done
        results["gathered"] = collective.all_gather(bytes(collective.rank))
        if collective.rank == 1:
            collective.sum(late)
        results["late"] = late.get()
    results["swapped"] = collective.all_to_all([bytes([collective.rank, peer]) for peer in range(2)])
    return results


def lose_rank_one(collective, leave):
    import cupy

    values = cupy.asarray(values_of(collective.rank))
    collective.sum(values)
    values.get()
    if collective.rank == 1:
        time.sleep(0.5)  # until rank 0 waits on the GPU
        leave()
    collective.sum(values)
    return values.get()


def raise_on_rank_one(collective):
    def leave():
        raise DataError("The label is null.")

    return lose_rank_one(collective, leave)


@pytest.mark.parametrize("encrypts", [False, True])
def test_every_call_gives_the_right_result_and_the_host_does_not_wait(encrypts):
    inputs = [values_of(rank) for rank in range(2)]
    by_rank = run_nccl_ranks(2, make_every_call, certificate=Certificate.generate() if encrypts else None)
    assert by_rank[0]["was_pending"]
    for rank, results in enumerate(by_rank):
        assert (results["name"], results["waits_for_device"]) == ("nccl", False)
        for total, largest, row in results["device"], results["host"]:
            np.testing.assert_array_equal(total, sum(inputs))
            np.testing.assert_array_equal(largest, np.maximum(*inputs))
            np.testing.assert_array_equal(row, sum(inputs)[rank])
        assert (results["late"] == 2).all()
        assert results["gathered"] == [b"", b"\0"]
        assert results["swapped"] == [bytes([0, rank]), bytes([1, rank])]


def test_a_rank_that_waits_on_the_gpu_raises_its_peers_error():
    survivor, _ = outcomes_of_nccl_ranks(2, raise_on_rank_one, timeout=45)
    assert isinstance(survivor, DataError)
    assert str(survivor) == "The label is null. (raised on rank 1)"


def timed_loss(leave, collective):
    """How rank 0's wait ended, and after how long."""
    import cupy

    values = cupy.asarray(values_of(collective.rank))
    collective.sum(values)
    values.get()
    collective.all_gather(b"")
    started = time.monotonic()
    if collective.rank == 1:
        leave(collective)
    try:
        collective.sum(values)
        values.get()
        collective.all_gather(b"")
    except WorkerLost as error:
        error.args += (time.monotonic() - started,)
        raise
    return values.get()


def send_signal(number, _):
    os.kill(os.getpid(), number)


def never_arrive(collective):
    """To its peer, this rank is in the reduction, and NCCL's network is down."""
    collective._mesh.heartbeats.enter(Route.NCCL)
    collective._mesh.heartbeats.find_failure(None, 10 * SILENCE)
    os._exit(0)


def be_slow(_):
    time.sleep(2.5 * SILENCE)


@pytest.mark.parametrize(
    ("leave", "message"),
    [
        (partial(send_signal, signal.SIGKILL), "Lost the connection to rank 1"),
        (partial(send_signal, signal.SIGSTOP), f"No answer from rank 1 for {SILENCE} s"),
        (never_arrive, f"An NCCL reduction on rank 0 has not ended for {SILENCE} s"),
    ],
    ids=["killed", "frozen", "stalled"],
)
def test_a_wait_on_the_gpu_has_a_deadline(leave, message):
    survivor, _ = outcomes_of_nccl_ranks(2, partial(timed_loss, leave), timeout=90, silence=SILENCE)
    assert isinstance(survivor, WorkerLost) and survivor.args[0].startswith(message)
    print(f"Rank 0 raised after {survivor.args[1]:.2f} s.")
    assert survivor.args[1] < 4 * SILENCE


def test_a_slow_rank_is_waited_for():
    for total in outcomes_of_nccl_ranks(2, partial(timed_loss, be_slow), timeout=90, silence=SILENCE):
        np.testing.assert_array_equal(total, 2 * (values_of(0) + values_of(1)))


WARNINGS = []  # of this process


def break_nccl(fault, transport, rank):
    from spark_gbdt.collective import nccl_start

    nccl_start._MAX_OPTIONAL_SECONDS = 10
    if fault == "one card":  # as with two MIG slices, whose identities differ
        del os.environ["NCCL_HOSTID"]
    elif fault == f"no interface on {rank}":
        os.environ["NCCL_SOCKET_IFNAME"] = "absent"
    elif fault == "no start" and rank:
        nccl_start.nccl.NcclCommunicator = lambda *_: time.sleep(1000)
    elif fault == "no reduction" and rank:
        nccl_start._reduce_one_number = lambda _: time.sleep(1000)
    return {"transport": transport, "gpu": f"GPU-{rank}", "warn": WARNINGS.append}


def sum_and_free(collective):
    """Freeing waits for the whole GPU, and so for any reduction that was left behind."""
    import cupy

    values = cupy.asarray(values_of(collective.rank))
    collective.sum(values)
    total = values.get()
    del values
    cupy.get_default_memory_pool().free_all_blocks()
    return collective.name, total, WARNINGS


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (None, None),
        ("one card", "could not start"),
        ("no interface on 0", "on rank 0 NCCL found no usable network interface"),
        ("no interface on 1", "on rank 1 NCCL could not start"),
        ("no start", "did not connect in 10 s"),
        ("no reduction", "did not connect in 10 s"),
    ],
)
def test_auto_falls_back_to_tcp_where_nccl_does_not_work(fault, reason):
    outcomes = outcomes_of_nccl_ranks(2, sum_and_free, timeout=90, prepare=partial(break_nccl, fault, "auto"))
    for rank, (name, total, warnings) in enumerate(outcomes):
        assert name == ("tcp" if fault else "nccl")
        np.testing.assert_array_equal(total, values_of(0) + values_of(1))
        assert [reason in text for text in warnings] == [True] * bool(fault and not rank)


def test_nccl_on_demand_does_not_fall_back():
    for error in outcomes_of_nccl_ranks(2, sum_and_free, prepare=partial(break_nccl, "one card", "nccl")):
        assert isinstance(error, DeviceError) and "NCCL could not start" in str(error)


def have_network_error(collective):
    from cupy.cuda import nccl

    class Broken:
        abort = collective._communicator.abort

        def check_async_error(self):
            raise nccl.NcclError(2)

    if collective.rank == 0:
        collective._communicator = Broken()
    time.sleep(3)
    collective.all_gather(b"")


def test_an_error_that_nccl_reports_later_ends_the_attempt():
    for error in outcomes_of_nccl_ranks(2, have_network_error, timeout=60):
        assert isinstance(error, WorkerLost) and "NCCL has failed on rank 0" in str(error)
