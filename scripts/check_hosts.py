"""Fit on three hosts with a slow network: behind NAT, through a partition, and under dynamic allocation.

From the repository's root: PYTHONPATH=. python scripts/check_hosts.py
The hosts are namespaces of the script's own, which needs `unshare`, `ip`, `nft` and user namespaces.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

from spark_gbdt.collective.background import in_background
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.driver.cluster import list_executors
from spark_gbdt.spark.driver.gathering import demand
from tests.hosts import network
from tests.hosts.standalone import DYNAMIC, Standalone
from tests.spark.cluster.faulty import faulty_worker, struck
from tests.spark.executor.handed import wait_until_none
from tests.spark.support import flights_like, regressor, train_small

_NAMES = ["nat", "partition", "dynamic"]
_DELAY_SECONDS = 0.005  # four times on a round trip
_OPEN_PORTS, _WORKER_PORTS = "7078-7110", "7100-7110"
_CONF = {"spark.log.level": "OFF", "spark.python.daemon.module": "tests.hosts.daemon"}


class Checks:
    def __init__(self, folder: Path) -> None:
        self._folder, self._cluster = folder, Standalone(folder, count=3, cores=1, delay=_DELAY_SECONDS)
        pq.write_table(flights_like(), folder / "table.parquet", row_group_size=100)
        self._expected = train_small(flights_like(), "delay").fingerprint()

    def nat(self) -> None:
        network.publish_driver(_OPEN_PORTS)
        conf = {"spark.driver.host": network.PUBLISHED, "spark.driver.bindAddress": network.address(network.DRIVER)}
        with self._start(conf | {"spark.driver.port": "7078", "spark.driver.blockManager.port": "7079"}) as spark:
            self._fit(spark, "A driver behind NAT", 3, 1, workerPorts=_WORKER_PORTS)
            self._fit(spark, "The same, with no port for the fit", 3, 1, directRead="never")

    def partition(self) -> None:
        """As with the defaults, Spark gives up on the executor before the fit gives up on the worker."""
        conf = {"spark.network.timeout": "20s", "spark.network.timeoutInterval": "2s"}
        with self._start(conf | {"spark.executor.heartbeatInterval": "2s"}) as spark, ExitStack() as stack:
            cut = partial(stack.enter_context, network.partitioned(3, range(5)))
            with self._in_round_3(cut, "partition"):
                self._fit(spark, "A host is cut off for good", 2, 2, workerTimeout=30, directRead="never")

    def dynamic(self) -> None:
        conf = DYNAMIC | {"spark.speculation": "true", "spark.speculation.quantile": "0.5"}
        conf |= {"spark.speculation.efficiency.enabled": "false", "spark.locality.wait": "0"}
        with self._start(conf) as spark, patch.object(demand, "_NEW_EXECUTOR_SECONDS", 120):
            with patch.object(demand, "BYTES_PER_CORE", (self._folder / "table.parquet").stat().st_size // 3 + 1):
                self._fit(spark, "Dynamic allocation, from no executor", 3, 1)
            with (
                self._in_round_3(lambda: None, "slow", seconds=15),
                patch.object(training, "gather", wraps=training.gather) as gather,
            ):
                self._fit(spark, "Spark speculates on a slow worker", 1, 1)
            partitions = [task.partition for task in gather.call_args.args[0].receiver.arrivals]
            assert len(partitions) > len(set(partitions)), "No speculative task came."
            with (
                self._in_round_3(partial(self._cluster.kill_host, 3), "spot"),
                patch.object(demand, "_NEW_EXECUTOR_SECONDS", 5),
                patch.object(demand, "BYTES_PER_CORE", 5000),
            ):
                self._fit(spark, "A host is taken back", 2, 2, directRead="never")

    def _start(self, conf: dict[str, str]) -> SparkSession:
        builder = SparkSession.builder.master(self._cluster.master)
        spark = builder.config(map=self._cluster.conf | _CONF | conf).getOrCreate()
        if not conf.keys() & DYNAMIC.keys():
            assert not wait_until_none(lambda: len(list_executors(spark)) < 3, 180), "The executors did not come."
        return spark

    def _in_round_3(self, act: Callable[[], object], name: str, seconds: float = 3) -> Any:
        """Have the first worker pause in that round, and call `act` on the driver meanwhile."""
        log = self._folder / name
        in_background(lambda: wait_until_none(lambda: not struck(log), 600) or act())
        return patch.object(training, "Worker", faulty_worker(partial(time.sleep, seconds), 0, 3, log))

    def _fit(self, spark: SparkSession, title: str, workers: int, attempts: int, **params: Any) -> None:
        started, frame = time.monotonic(), spark.read.parquet(str(self._folder / "table.parquet"))
        model = regressor(**params).fit(frame)
        assert model.booster.fingerprint() == self._expected, f"{title}: the model is wrong."
        assert (len(model.summary.rows), model.summary.attempts) == (workers, attempts), f"{title}:\n{model.summary}"
        seconds = time.monotonic() - started
        print(
            f"{title}: the model is right, on {workers} worker(s) in attempt {attempts}, after {seconds:.0f} s.",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", nargs="?", choices=_NAMES, help="by default all, each on a new cluster")
    check = parser.parse_args().check
    if check is None:
        sys.exit(any([subprocess.run([sys.executable, __file__, name], check=False).returncode for name in _NAMES]))
    network.isolate()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        getattr(Checks(network.mount_disk(Path(folder), 4096)), check)()


if __name__ == "__main__":
    main()
