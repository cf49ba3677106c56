"""The first fit of a small table on the CPU in a new process, with an empty cache of kernels and with a full one.

python -m benchmarks.first_fit
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

_FIT = """
import numpy as np, spark_gbdt

features = np.random.default_rng(0).standard_normal((10_000, 20), dtype=np.float32)
spark_gbdt.train(features, features[:, 0] > features[:, 1], objective="logistic", max_iter=10, device="cpu")
"""


def _processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _report(label: str, cache: str) -> None:
    """Starting Python and the imports count too."""
    started, used = time.perf_counter(), _processor_seconds()
    subprocess.run([sys.executable, "-c", _FIT], env=os.environ | {"NUMBA_CACHE_DIR": cache}, check=True)
    print(f"{label}: {time.perf_counter() - started:.1f} s, with {_processor_seconds() - used:.1f} s of CPU time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1)
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as cache:
            _report("Compiling", cache)
            _report("Cached", cache)


if __name__ == "__main__":
    main()
