"""A `spark.python.daemon.module` whose Python workers start with their imports done, so a killed one costs little."""

from pyspark import daemon, worker  # noqa: F401

import spark_gbdt.backends.cpu.backend  # noqa: F401
import tests.hosts.saboteur  # noqa: F401

if __name__ == "__main__":
    daemon.manager()
