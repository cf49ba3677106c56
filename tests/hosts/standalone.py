"""A standalone Spark cluster on the hosts of `network`, each with a small disk for its scratch folders."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pyspark

from tests.hosts import network
from tests.spark.cluster.faulty import descendants
from tests.spark.support import SPARK_CONF

DYNAMIC = {f"spark.dynamicAllocation.{name}": "true" for name in ("enabled", "shuffleTracking.enabled")}
# By default a standalone master gives up on an application that has lost ten executors.
ENDLESS_RESTARTS = {"spark.deploy.maxExecutorRetries": "-1"}


class Standalone:
    """Runs Spark's workers on the hosts 1 to `count`, and the master on one more. They end with the namespaces."""

    def __init__(self, folder, count, cores, delay=0):
        network.connect_hosts(count + 1, delay)
        self._folder, self.hosts = folder, range(1, count + 1)
        self.master = f"spark://{network.address(count + 1)}:7077"
        self.conf = SPARK_CONF | {
            "spark.executor.cores": str(cores),
            "spark.driver.host": network.address(network.DRIVER),
        }
        self.disks = {host: network.mount_disk(folder / f"scratch-{host}", 32) for host in self.hosts}
        share_python()
        self._start(count + 1, "master.Master")
        sizes = ["--cores", str(cores), "--memory", "1g"]
        self._workers = {
            host: self._start(host, "worker.Worker", *sizes, "--work-dir", folder / f"work-{host}", self.master)
            for host in self.hosts
        }

    def kill_host(self, host):
        """As when a spot machine is taken back: its executors end, and nothing replaces them."""
        for process in [self._workers[host].pid, *descendants(self._workers[host].pid)]:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def _start(self, host, role, *arguments):
        options = [SPARK_CONF["spark.driver.extraJavaOptions"], *(f"-D{k}={v}" for k, v in ENDLESS_RESTARTS.items())]
        environment = {"SPARK_DAEMON_JAVA_OPTS": " ".join(options), "SIMULATED_HOST": str(host)}
        environment |= {"SPARK_LOCAL_DIRS": str(self._folder / f"scratch-{host}")}
        launcher = Path(pyspark.__path__[0], "bin", "spark-class")
        command = [launcher, f"org.apache.spark.deploy.{role}", "--host", network.address(host), *arguments]
        with (self._folder / f"host-{host}.log").open("w") as log:
            return subprocess.Popen(
                [*network.inside(host), *command], env=os.environ | environment, stdout=log, stderr=log
            )


def share_python():
    """Give executors this Python and its path, though they run in other folders."""
    path = os.pathsep.join(map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    os.environ.update(PYSPARK_PYTHON=sys.executable, PYTHONPATH=path)


def find_own_host():
    """In a task."""
    return int(os.environ.get("SIMULATED_HOST", "0"))
