"""The faults of `scripts/faults.py`. A task decides the moment, and brings the fault on itself or orders it."""

import fcntl
import os
import random
import signal
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from unittest.mock import patch

from pyspark import TaskContext

from spark_gbdt.collective import bootstrap
from spark_gbdt.collective.mesh import Mesh
from spark_gbdt.dataset import spill
from spark_gbdt.objectives.gradients import Gradients
from spark_gbdt.spark.executor.train_task import Worker
from tests.collective.cuts import reset, swallow
from tests.hosts.standalone import find_own_host
from tests.spark.cluster.faulty import find_executor, kill, kill_executor

CUTS = {"reset": reset, "swallow": swallow}
DAMAGE = ("truncate", "flip", "replace")
PARTITIONS = ("partition", "partition-peers", "partition-driver")
FULL_DISKS = ("full-scratch", "full-spill", "full-checkpoints")
ORDERED = ("pause", "freeze-executor", *PARTITIONS, *FULL_DISKS)  # the script brings these about, and ends them


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    after: str  # a task's "start", the worker's "meeting" with the others, or the start of a "round"
    round: int  # if the worker resumes after it, its first
    seconds: float  # after that. If the task ends sooner, the fault comes at its end
    seed: int

    @classmethod
    def drawn(cls, kind, workers, rounds, phases, draws):
        """`rounds` is the range to strike in, and `phases` has an undisturbed fit's seconds."""
        moments = ["start", "meeting", "round", "round"][2 if kind in DAMAGE else 1 if kind in CUTS else 0 :]
        after = "meeting" if kind == "full-spill" else draws.choice(moments)
        whole, boost = sum(phases.values()), phases["boost"]
        seconds = {"start": whole + 0.5, "meeting": whole - boost, "round": boost / rounds.stop}
        longest = phases["read"] / 2 if kind == "full-spill" else seconds[after]
        rank, seed = draws.randrange(workers), draws.getrandbits(32)
        return cls(kind, rank, after, draws.choice(rounds), draws.uniform(0, longest), seed)


def list_struck(folder):
    """For each fault so far: what was done, the host, the task's process and the executor's."""
    return [line.split() for line in (folder / "struck").read_text().splitlines()]


def faulty_worker(faults, folder, checkpoints):
    """Each fault waits for a task that starts after the one before it has struck."""

    def arm(held, is_due):
        number = len(list_struck(folder))
        if number < len(faults) and is_due(faults[number]):
            # A lock, since the task that has it may be killed before it strikes.
            with suppress(BlockingIOError):
                fcntl.flock(held.enter_context((folder / f"armed-{number}").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.callback(Saboteur(faults[number], number, folder, checkpoints, held).finish)

    class Faulty(Worker):
        def __call__(self, batches):
            with ExitStack() as held:  # under dynamic allocation, this task need not become a worker
                arm(held, lambda fault: fault.after == "start" and fault.rank == TaskContext.get().partitionId())
                yield from super().__call__(batches)

        def _work(self, batches, task, rendezvous, link):
            with ExitStack() as held:
                if any(fault.kind == "full-spill" for fault in faults):
                    held.enter_context(patch.object(spill, "free_host_bytes", lambda *_: 0))
                arm(held, lambda fault: fault.after != "start" and fault.rank % rendezvous.size == rendezvous.rank)
                yield from super()._work(batches, task, rendezvous, link)

    return Faulty


class Saboteur:
    """One task's fault."""

    def __init__(self, fault, number, folder, checkpoints, held):
        self._fault, self._number, self._folder, self._checkpoints, self._held = (
            fault,
            number,
            folder,
            checkpoints,
            held,
        )
        self._meshes, self._ended, self._is_due = [], threading.Event(), threading.Event()
        compute = Gradients.compute

        def computing(gradients, states, finished_rounds):
            if finished_rounds >= fault.round:
                self._is_due.set()
                time.sleep(0.002)  # or a quick fit would end before the fault has begun
            compute(gradients, states, finished_rounds)

        if fault.after == "start" or fault.kind == "full-spill":
            self._is_due.set()
        held.enter_context(patch.object(Gradients, "compute", computing))
        held.enter_context(patch.object(bootstrap, "Mesh", self._noted_mesh))
        self._thread = threading.Thread(target=self._lie_in_wait)
        self._thread.start()

    def finish(self):
        self._ended.set()
        self._is_due.set()
        self._thread.join()

    def _noted_mesh(self, *arguments):
        self._meshes.append(Mesh(*arguments))
        if self._fault.after == "meeting":
            self._is_due.set()
        return self._meshes[0]

    def _list_checkpoints(self):
        return sorted(self._checkpoints.glob("*/*.gbdt"))

    def _lie_in_wait(self):
        kind = self._fault.kind
        self._is_due.wait()
        self._ended.wait(self._fault.seconds)
        done = self._cut_or_damage()
        with open(self._folder / "struck", "a") as file:
            print(done, find_own_host(), os.getpid(), find_executor(), file=file)
        while kind in ORDERED and not (self._folder / f"begun-{self._number}").exists():
            time.sleep(0.005)
        if done == "kill-executor":
            kill_executor()
        elif done == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        elif done.endswith("kill"):
            time.sleep(0.3 * (kind == "full-checkpoints"))  # for a write to fail
            kill()

    def _cut_or_damage(self):
        """With nothing to cut it is a kill. Only a retry reads a checkpoint, so faults of those come with one too."""
        kind, draws = self._fault.kind, random.Random(self._fault.seed)
        if kind in CUTS and self._meshes:
            (mesh,) = self._meshes
            with suppress(OSError):
                CUTS[kind](draws.choice([*mesh._data.values(), *mesh.heartbeats._connections.values()]), self._held)
                return kind
        if kind in DAMAGE and (files := self._list_checkpoints()):
            with suppress(OSError):  # the fit may just have deleted it
                _damage(kind, files[-1], self._folder.parent / "other.gbdt", draws)
                return f"{kind}+kill"
        if kind == "full-checkpoints" and draws.random() < 0.5:
            return f"{kind}+kill"
        return "kill" if kind in (*CUTS, *DAMAGE) else kind


def _damage(kind, file, other_model, draws):
    data = bytearray(file.read_bytes())
    at = draws.randrange(max(len(data), 1))
    if kind == "flip" and data:
        data[at] ^= 1 << draws.randrange(8)
    elif kind == "replace":
        data = other_model.read_bytes()
    else:
        del data[at:]
    file.write_bytes(data)
