"""Runs HDFS and YARN on the loopback, and submits jobs to them as the manual's recipe does."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.integration.services import JARS, running
from tests.manual import ROOT
from tests.spark.editions import SPARK_HOME
from tests.spark.support import SPARK_CONF

_SETTINGS = {
    # A minicluster would otherwise not hold containers to their memory.
    "yarn.minicluster.control-resource-monitoring": "true",
    "yarn.nodemanager.pmem-check-enabled": "true",
    "yarn.nodemanager.resource.memory.enforced": "false",  # or it leaves the check to a cgroup, and there is none
    "yarn.nodemanager.vmem-check-enabled": "false",
    "yarn.nodemanager.resource-monitor.interval-ms": 200,
    "yarn.minicluster.yarn.nodemanager.resource.memory-mb": 8192,
    "yarn.scheduler.minimum-allocation-mb": 64,  # so that a container gets no more than Spark asks for
    "yarn.scheduler.capacity.root.queues": "default",
    "yarn.scheduler.capacity.root.default.capacity": 100,
    "yarn.scheduler.capacity.maximum-am-resource-percent": 1,
    "yarn.scheduler.capacity.node-locality-delay": -1,
    "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 100,
    "yarn.nodemanager.disk-health-checker.enable": "false",  # it gives up a disk that is 90% full
}
_SCALED_DOWN = {
    "spark.executor.instances": 2,
    "spark.executor.cores": 1,
    "spark.executor.memory": "512m",
    "spark.executor.memoryOverhead": "1536m",
    "spark.driver.memory": "1g",
    "spark.driver.memoryOverhead": "1g",
}


@dataclass(frozen=True)
class Application:
    """A job that has ended. In cluster mode, what it prints is in the logs of the driver's container."""

    has_succeeded: bool
    output: str
    log: str


@dataclass(frozen=True)
class MiniClusters:
    folder: Path

    @property
    def hdfs(self):
        return re.search(r"hdfs://[\w.]+:\d+", (self.folder / "conf" / "core-site.xml").read_text())[0]

    def submit(self, *arguments, conf=(), modules=()):
        """Run spark-submit in cluster mode, with the recipe for a cluster without GPUs. None in `conf` unsets."""
        left_out = ["resource.gpu", *(f"{name} " for name, value in dict(conf).items() if value is None)]
        lines = (ROOT / "conf" / "yarn.properties").read_text().splitlines(keepends=True)
        properties = self.folder / "yarn.properties"
        properties.write_text("".join(line for line in lines if not any(name in line for name in left_out)))
        in_containers = {"SPARK_LOCAL_IP": "127.0.0.1", "NUMBA_CACHE_DIR": self.folder / "kernels", "HOME": self.folder}
        settings = SPARK_CONF | _SCALED_DOWN
        for scope in ("spark.yarn.appMasterEnv", "spark.executorEnv"):
            settings |= {f"{scope}.{name}": value for name, value in in_containers.items()}
        settings |= {
            "spark.pyspark.python": sys.executable,
            "spark.yarn.jars": f"local:{SPARK_HOME}/jars/*",
            "spark.yarn.maxAppAttempts": 1,
            "spark.yarn.report.interval": "200ms",
        }
        command = [SPARK_HOME / "bin" / "spark-submit", "--properties-file", properties, "--deploy-mode", "cluster"]
        command += [f"--conf={name}={value}" for name, value in (settings | dict(conf)).items() if value is not None]
        command += ["--py-files", ",".join(map(str, [self.folder / "spark_gbdt.zip", *modules])), *arguments]
        # Spark would pass these two on to the containers.
        environment = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "SPARK_DIST_CLASSPATH")}
        environment["HADOOP_CONF_DIR"] = str(self.folder / "conf")
        earlier = self._find_drivers()
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
        assert self._find_drivers() - earlier, done.stderr
        (driver,) = self._find_drivers() - earlier
        return Application(done.returncode == 0, (driver / "stdout").read_text(), (driver / "stderr").read_text())

    def _find_drivers(self):
        return set(self.folder.glob("**/*logDir*/application_*/container_*_000001"))


@contextmanager
def mini_clusters(folder):
    shutil.make_archive(folder / "spark_gbdt", "zip", ROOT, "spark_gbdt")
    # Hadoop's servers listen on the address of the machine's name.
    (folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    java = shutil.which("java", path=f"{os.environ['JAVA_HOME']}/bin" if "JAVA_HOME" in os.environ else None)
    command = [java, *SPARK_CONF["spark.driver.extraJavaOptions"].split(), "-Xmx1g", "-Djdk.net.hosts.file=hosts"]
    command += ["--add-opens=java.base/java.lang=ALL-UNNAMED", "-cp", f"{JARS}/test/*:{SPARK_HOME}/jars/*"]
    command += [Path(__file__).with_name("MiniClusters.java"), *(f"{key}={x}" for key, x in _SETTINGS.items())]
    with running(
        command,
        folder / "log",
        (folder / "conf").exists,
        lambda server: server.stdin.close(),  # so that it ends YARN's containers too
        stdin=subprocess.PIPE,
        env=os.environ | {"JAVA_HOME": str(Path(java).resolve().parents[1])},
    ):
        yield MiniClusters(folder)
