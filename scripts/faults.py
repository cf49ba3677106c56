"""Fit again and again on a cluster, each time with faults at random moments, and check how each fit ends.

From the repository's root: PYTHONPATH=. python scripts/faults.py --faults 100 --log faults.jsonl
The cluster is two hosts in namespaces of the script's own, with small disks. `--local` needs no namespaces.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from spark_gbdt import GBDTError, train
from spark_gbdt.collective.background import in_background
from spark_gbdt.spark.driver import training
from tests.hosts import network
from tests.hosts.saboteur import CUTS, DAMAGE, FULL_DISKS, ORDERED, PARTITIONS, Fault, faulty_worker, list_struck
from tests.hosts.standalone import DYNAMIC, ENDLESS_RESTARTS, Standalone, share_python
from tests.spark.support import SPARK_CONF, estimator_for
from tests.tables import FRESH_CASES

LOCAL_KINDS = ["kill", "freeze", "pause", "kill-executor", "freeze-executor", *CUTS, *DAMAGE]
KINDS = [*LOCAL_KINDS, *PARTITIONS, *FULL_DISKS]
_CASES = ["logistic", "Newton steps", "ordered", "forest", "combinations", "poisson", "lambdarank"]
_ROUNDS, _INTERVAL, _DEADLINE_SECONDS = 80, 7, 240
_MOST_FAULTS, _RETRIES = 3, 6  # of one fit. A partition may outlast an attempt, and a loaded machine may cost one
_DISK_ERRORS = ("cannot write its rows to the scratch folders", "cannot spill to")
_CONF = {
    "spark.log.level": "OFF",
    "spark.executor.cores": "2",
    "spark.locality.wait": "0",
    "spark.python.daemon.module": "tests.hosts.daemon",
    "spark.python.task.killTimeout": "100ms",
    "spark.dynamicAllocation.executorIdleTimeout": "600",
}


class Trials:
    def __init__(self, spark: SparkSession, cluster: Standalone | None, folder: Path, options: Any) -> None:
        self._spark, self._cluster, self._folder, self._options = spark, cluster, folder, options
        self._checkpoints = folder / "checkpoints"
        self._frames: dict[str, Any] = {}  # by case
        self._known: dict[str, tuple[str, dict[str, float]]] = {}  # by case: the fingerprint, and seconds by phase

    def run(self, number: int, draws: random.Random) -> list[dict[str, Any]]:
        """Run one fit, print how it ended, and return a record of each fault. A verdict in capitals is a failure."""
        options, folder, checkpoints = self._options, self._folder / str(number), self._checkpoints / str(number)
        kinds = [options.kinds[number % len(options.kinds)], *draws.choices(options.kinds, k=options.per_fit - 1)]
        case, workers = draws.choice(options.cases), draws.choice([2, 3] if kinds[0] in CUTS else [None, 1, 2, 3])
        workers = min(workers, 2) if workers and options.dynamic else workers
        way = "never" if "full-scratch" in kinds else draws.choice(["always", "never"])
        fingerprint, phases = self._undisturbed(case)
        rounds = range(2 * _INTERVAL, _ROUNDS)  # so that there is a checkpoint
        faults = [Fault.drawn(kind, workers or 1, rounds, phases, draws) for kind in kinds]
        params = {"numWorkers": workers, "directRead": way, "checkpointDir": checkpoints}
        folder.mkdir()
        # Only the script can strike before the workers start, while Spark stores their rows.
        (folder / "struck").write_text(f"full-scratch {draws.choice([1, 2])} 0 0\n" * (kinds[0] == "full-scratch"))
        started, attempts, found = time.monotonic(), 0, None
        with patch.object(training, "Worker", faulty_worker(faults, folder, checkpoints)):
            fit = in_background(lambda: self._fit(case, checkpointInterval=_INTERVAL, **params))
            self._carry_out_orders(fit, folder, draws)
        struck, seconds = [line[0] for line in list_struck(folder)], time.monotonic() - started
        if not fit.done():
            verdict, notes = "HANG", ""
        elif error := fit.exception():
            is_full = set(struck) & {"full-scratch", "full-spill"} and any(text in str(error) for text in _DISK_ERRORS)
            verdict = "clear error" if is_full else "NOT RECOVERED" if isinstance(error, GBDTError) else "UNCLEAR ERROR"
            notes = f"{type(error).__name__}: {str(error)[: 300 if is_full else 3000]}"
        else:
            summary, found = fit.result().summary, fit.result().booster.fingerprint()
            verdict, attempts = "recovered" if found == fingerprint else "WRONG MODEL", summary.attempts
            notes = (
                f"{attempts} attempt(s), {summary.resumed_rounds} rounds resumed, {len(summary.warnings)} warning(s)"
            )
        shutil.rmtree(checkpoints, ignore_errors=True)
        print(
            f"{number:3} {verdict} in {seconds:.0f} s: {case}, numWorkers {workers}, directRead {way}; "
            f"{' then '.join(struck) or 'no fault'}; {notes}",
            flush=True,
        )
        shared = {"seed": options.seed, "fit": number, "dynamic": options.dynamic, "case": case, "workers": workers}
        shared |= {"verdict": verdict, "attempts": attempts, "fingerprint": found}
        if verdict.isupper() and not struck:
            struck = ["none"]
        return [{"fault": kind, **shared, "seconds": round(seconds / len(struck), 1)} for kind in struck]

    def _carry_out_orders(self, fit: Future[Any], folder: Path, draws: random.Random) -> None:
        """Until the fit ends or is overdue, begin the faults that tasks order, and end each after a random time."""
        deadline, begun = time.monotonic() + _DEADLINE_SECONDS, 0
        lasting: list[tuple[float, ExitStack]] = []
        while wait([fit], 0.01).not_done and time.monotonic() < deadline:
            for done, *numbers in list_struck(folder)[begun:]:
                if (kind := done.removesuffix("+kill")) in ORDERED:
                    seconds = self._options.silence * draws.uniform(0.2, 0.5 if kind == "pause" else 3)
                    lasting.append((time.monotonic() + seconds, stack := ExitStack()))
                    stack.enter_context(self._begin(kind, *map(int, numbers)))
                (folder / f"begun-{begun}").touch()
                begun += 1
            for end, stack in lasting:
                if time.monotonic() > end:
                    stack.close()
        for number in range(_MOST_FAULTS):  # for a task that outlives the fit
            (folder / f"begun-{number}").touch()
        for _, stack in lasting:
            stack.close()

    def _begin(self, kind: str, host: int, task: int, executor: int) -> AbstractContextManager[None]:
        if kind in ("pause", "freeze-executor"):
            return _stopped([task] if kind == "pause" else [task, executor])
        assert self._cluster is not None
        if kind in FULL_DISKS:
            return network.filled(self._checkpoints if kind == "full-checkpoints" else self._cluster.disks[host])
        peers = list(self._cluster.hosts)
        others = {"partition": [network.DRIVER, *peers], "partition-peers": peers, "partition-driver": [network.DRIVER]}
        return network.partitioned(host, others[kind])

    def _undisturbed(self, case: str) -> tuple[str, dict[str, float]]:
        if case not in self._known:
            table, arguments = FRESH_CASES[case]
            pq.write_table(table, self._folder / f"{case}.parquet", row_group_size=250)
            train(table, **arguments, device="cpu").save(self._folder / "other.gbdt")
            fingerprint = train(table, **arguments | {"max_iter": _ROUNDS}, device="cpu").fingerprint()
            self._fit(case, numWorkers=2, workerTimeout=120)  # which loads the kernels
            self._known[case] = fingerprint, self._fit(case, numWorkers=2).summary.seconds
        return self._known[case]

    def _fit(self, case: str, **params: Any) -> Any:
        usual = {"maxIter": _ROUNDS, "device": "cpu", "workerTimeout": self._options.silence, "maxRetries": _RETRIES}
        if case not in self._frames:
            self._frames[case] = self._spark.read.parquet(str(self._folder / f"{case}.parquet"))
        return estimator_for(FRESH_CASES[case][1], **usual | params).fit(self._frames[case])


@contextmanager
def _stopped(processes: list[int]) -> Iterator[None]:
    def send(number: int) -> None:
        for process in processes:
            with suppress(ProcessLookupError):
                os.kill(process, number)

    send(signal.SIGSTOP)
    try:
        yield
    finally:
        send(signal.SIGCONT)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="stop after the fit that reaches this many")
    parser.add_argument("--per-fit", type=int, choices=range(1, _MOST_FAULTS + 1), default=_MOST_FAULTS, help="at most")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="taken in turn for each fit's first fault")
    parser.add_argument("--cases", nargs="+", choices=_CASES, default=_CASES, help="drawn at random")
    parser.add_argument("--dynamic", action="store_true", help="turn dynamic allocation on")
    parser.add_argument("--local", action="store_true", help="use local-cluster, without partitions and full disks")
    parser.add_argument("--silence", type=float, default=2, help="workerTimeout")
    parser.add_argument("--log", type=Path, required=True, help="gets a line of JSON for each fault, and is summed up")
    options = parser.parse_args()
    options.kinds = options.kinds or (LOCAL_KINDS if options.local else KINDS)
    if options.local and not set(options.kinds) <= set(LOCAL_KINDS):
        parser.error("partitions and full disks cannot be --local")
    return options


def main() -> None:
    options = _parse_arguments()
    if options.local:
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    else:
        network.isolate()
    share_python()
    records: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, cluster = Path(name), None
        if not options.local:
            network.mount_disk(folder, 4096)
            network.mount_disk(folder / "checkpoints", 8)  # a host sees only what was mounted before it started
            cluster = Standalone(folder, count=2, cores=2)
        conf = (
            (cluster.conf if cluster else SPARK_CONF | ENDLESS_RESTARTS) | _CONF | (DYNAMIC if options.dynamic else {})
        )
        builder = SparkSession.builder.master(cluster.master if cluster else "local-cluster[2,2,1024]")
        with builder.config(map=conf).getOrCreate() as spark:
            trials, number = Trials(spark, cluster, folder, options), 0
            while len(records) < options.faults and not any(record["verdict"] == "HANG" for record in records):
                records += (new := trials.run(number, random.Random(f"{options.seed} {number}")))
                with options.log.open("a") as log:
                    log.writelines(json.dumps(record) + "\n" for record in new)
                number += 1
    logged = list(map(json.loads, options.log.read_text().splitlines()))
    seconds = sum(record["seconds"] for record in logged) / len(logged)
    print(f"{options.log} has {len(logged)} faults, of {seconds:.1f} s each.")
    for key in "fault", "verdict":
        print(dict(Counter(record[key] for record in logged)))
    sys.exit(any(record["verdict"].isupper() for record in records))


if __name__ == "__main__":
    main()
