"""The threads that share a kernel's tasks."""

import gc
import multiprocessing
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from spark_gbdt import train
from spark_gbdt.backends.cpu.runtime import job_queue, thread_pool
from spark_gbdt.backends.cpu.runtime.intrinsics import atomic_add, atomic_read, call_c
from spark_gbdt.backends.cpu.runtime.kernel import parallel
from spark_gbdt.backends.cpu.runtime.thread_pool import KernelThreadPool
from spark_gbdt.backends.devices import usable_cores
from tests.tables import PARITY_CASES

ARRIVED, MAY_LEAVE, LEFT = range(3)


@parallel
def count(task, tasks, counts, amount):
    atomic_add(counts, task, amount * tasks)


@parallel
def meet(task, tasks, state, failing):
    """Ends only if each task has a thread of its own."""
    atomic_add(state, ARRIVED, 1)
    while atomic_read(state, ARRIVED) < tasks or not atomic_read(state, MAY_LEAVE):
        call_c("sched_yield", ())
    if task == failing:
        raise ValueError
    atomic_add(state, LEFT, 1)


def members():
    return {thread for thread in threading.enumerate() if thread.name == "spark-gbdt"}


def all_meet(own, tasks):
    state = np.array([0, 1, 0])
    own.run(meet, tasks, state, -1)
    return state[LEFT] == tasks


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def sleepers(own):
    return own._queue.record[job_queue._UNCLAIMED + job_queue._SLEEPERS]


@pytest.mark.parametrize("threads", [1, 2, 4 * usable_cores() + 1])
def test_each_task_runs_once_with_the_arguments_of_its_job(threads):
    counts, expected = np.zeros((2, 100), np.int64)
    with closing(KernelThreadPool(threads)) as own:
        for job, tasks in enumerate(np.random.default_rng(0).integers(1, 101, 5000).tolist()):
            own.run(count, tasks, counts, job)
            expected[:tasks] += job * tasks
            assert np.array_equal(counts, expected)


def test_idle_members_sleep_and_wake_for_jobs_of_any_size():
    with closing(KernelThreadPool(6)) as own:
        for tasks in (6, 2, 4, 6):
            assert all_meet(own, tasks)
            wait_until(lambda: sleepers(own) == 5)


@pytest.mark.parametrize("failing", range(3))
def test_an_error_in_a_task_is_raised_once_the_others_are_done(failing):
    state = np.array([0, 1, 0])
    with closing(KernelThreadPool(3)) as own:
        with pytest.raises(RuntimeError, match=r"The CPU kernel .*meet failed"):
            own.run(meet, 3, state, failing)
        assert state[LEFT] == 2 and all_meet(own, 3)


def test_ctrl_c_is_raised_once_no_task_uses_the_arguments(heeds_ctrl_c):
    state, before = np.zeros(3, np.int64), members()

    def interrupt():
        wait_until(lambda: state[ARRIVED] == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        state[MAY_LEAVE] = 1

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt), closing(KernelThreadPool(3)) as own:
        pool.submit(interrupt)
        own.run(meet, 3, state, -1)
    assert state[LEFT] == 3 and members() <= before


@pytest.mark.parametrize("are_asleep", [False, True])
def test_closing_ends_the_members(are_asleep):
    before, own = members(), KernelThreadPool(4)
    assert all_meet(own, 4) and len(members() - before) == 3
    wait_until(lambda: not are_asleep or sleepers(own) == 3)
    own.close()
    own.close()
    assert members() <= before
    with pytest.raises(RuntimeError, match="closed"):
        all_meet(own, 1)


def test_a_team_that_is_dropped_ends_its_members():
    before = members()
    assert all_meet(KernelThreadPool(3), 3)
    gc.collect()
    assert members() <= before


def test_closing_waits_for_the_job_of_another_thread():
    own, state = KernelThreadPool(3), np.array([0, 0, 0])
    with ThreadPoolExecutor(2) as pool:
        job = pool.submit(own.run, meet, 3, state, -1)
        wait_until(lambda: state[ARRIVED] == 3)
        closed = pool.submit(own.close)
        time.sleep(0.1)
        posted, state[MAY_LEAVE] = own._queue.record[job_queue._TASKS], 1
        job.result(60), closed.result(60)
    assert posted == state[LEFT] == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_process_gets_members_of_its_own():
    def in_child():
        assert all_meet(own, 3)
        own.close()

    with closing(KernelThreadPool(3)) as own:
        assert all_meet(own, 3)
        child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
        child.start()
        child.join(60)
        child.kill()
        assert child.exitcode == 0 and all_meet(own, 3)


def test_threads_that_share_a_team_take_turns():
    counts = np.zeros((4, 8), np.int64)
    with closing(KernelThreadPool(3)) as own, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda job: own.run(count, 8, counts[job % 4], 1), range(2000)))
    assert (counts == 500 * 8).all()


def test_two_fits_at_once_with_several_tasks_for_each_thread(monkeypatch):
    monkeypatch.setattr(thread_pool, "_MIN_STEPS_PER_TASK", 1)
    monkeypatch.setattr(thread_pool, "_MIN_STEPS_PER_SMALL_TASK", 1)

    def fit(case, threads):
        table, arguments = PARITY_CASES[case]
        return train(table, **arguments, device="cpu", num_threads=threads).to_bytes()

    cases = ["packed and drawn", "counted rows"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(fit, cases, [2 * usable_cores() + 1, 3])) == [fit(case, 1) for case in cases]


def test_threads_with_small_stacks(monkeypatch):
    monkeypatch.setattr(thread_pool, "_MIN_STEPS_PER_TASK", 1)
    table, arguments = PARITY_CASES["packed and drawn"]
    expected, usual = train(table, **arguments, device="cpu", num_threads=1), threading.stack_size(256 << 10)
    try:
        assert train(table, **arguments, device="cpu", num_threads=4).to_bytes() == expected.to_bytes()
    finally:
        threading.stack_size(usual)
