"""Workers that meet a fault in a chosen round."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from spark_gbdt.objectives.gradients import Gradients
from spark_gbdt.spark.executor.train_task import Worker


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def find_parent(process):
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2].split()[1])


def find_executor():
    """In a task: the JVM, which is the parent of the daemon that forked this process.

    If the JVM or the daemon has died, another process has taken its place as a parent. That one must get no signal,
    so the task then ends.
    """
    with suppress(OSError):
        process = find_parent(os.getppid())
        if b"CoarseGrainedExecutorBackend" in Path(f"/proc/{process}/cmdline").read_bytes():
            return process
    kill()


def kill_executor():
    os.kill(find_executor(), signal.SIGKILL)
    kill()


def faulty_worker(fault, rank, when, log, times=1):
    """`when` is a round, "before Python", "start" or "end". The file `log` gets the process ids."""

    def strike(own_rank, now):
        if (own_rank, now) == (rank, when) and len(struck(log)) < times:
            with open(log, "a") as file:
                print(os.getpid(), file=file)
            fault()

    class Faulty(Worker):
        def __call__(self, batches):
            strike(rank if not self.uses_barrier else None, "before Python")
            return super().__call__(batches)

        def _train(self, batches, task, rendezvous, link):
            compute = Gradients.compute

            def computing(gradients, states, finished_rounds):
                strike(rendezvous.rank, finished_rounds + 1)
                compute(gradients, states, finished_rounds)

            rendezvous._seconds = 6 if when == "start" else rendezvous._seconds
            strike(rendezvous.rank, "start")
            with patch.object(Gradients, "compute", computing):
                result = super()._train(batches, task, rendezvous, link)
            strike(rendezvous.rank, "end")
            return result

    return Faulty


def struck(log):
    return list(map(int, log.read_text().split())) if log.exists() else []


def is_gone(process, seconds=20):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            with open(f"/proc/{process}/stat") as status:
                if status.read().rpartition(") ")[2].startswith("Z"):
                    return True
        except (FileNotFoundError, ProcessLookupError):
            return True
        time.sleep(0.05)
    return False


def descendants(process):
    children = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(status.read_text().rpartition(") ")[2].split()[1]) == process:
                children.append(int(status.parent.name))
    return [member for child in children for member in (child, *descendants(child))]
