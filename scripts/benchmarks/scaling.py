"""How time and memory grow with the rows, and whether a table larger than the process's memory trains.

Each fit runs on the CPU in a process of its own, and reads a stream of float32 columns that is made on the fly.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pyarrow as pa

from spark_gbdt import train

_BATCH_ROWS = 50_000


def batches(rows: int, features: int) -> Iterator[pa.RecordBatch]:
    random = np.random.default_rng(0)
    for first in range(0, rows, _BATCH_ROWS):
        columns = random.random((features, min(_BATCH_ROWS, rows - first)), np.float32)
        label = columns[0] * columns[1] + np.abs(columns[2] - columns[3]) + columns[4]
        yield pa.record_batch([label, *columns], names=["label", *(f"x{number}" for number in range(features))])


def fit_stream(rows: int, features: int, trees: int, cap_bytes: int | None) -> str:
    sample = next(batches(_BATCH_ROWS, features))
    train(sample, max_iter=1, device="cpu")  # loads the kernels
    if cap_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    started = time.perf_counter()
    stream = pa.RecordBatchReader.from_batches(sample.schema, batches(rows, features))
    booster = train(stream, max_iter=trees, device="cpu")
    seconds, peak_bytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"{rows:,} rows ({4 * rows * features / 1e9:.2f} GB): {seconds:.1f} s, peak {peak_bytes / 1e9:.2f} GB, "
        f"fingerprint {booster.fingerprint()[:12]}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--features", type=int, default=28)
    parser.add_argument("--trees", type=int, default=20)
    parser.add_argument("--cap-gb", type=float, help="the most memory that the process may allocate (RLIMIT_DATA)")
    options = parser.parse_args()
    cap_bytes = int(options.cap_gb * 1e9) if options.cap_gb else None
    if cap_bytes:  # Arrow's own allocator reserves a gigabyte that it does not use, which the cap would count
        os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    for rows in options.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(fit_stream, rows, options.features, options.trees, cap_bytes).result(), flush=True)


if __name__ == "__main__":
    main()
