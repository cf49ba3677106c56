"""How time and memory grow with the rows, and whether a table larger than the process's memory trains.

Each fit runs in a process of its own. The CPU reads a stream of float32 columns that is made on the fly, and the GPU
one matrix in the host's memory.
"""

import argparse
import multiprocessing
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from benchmarks.phases import Stopwatch
from spark_gbdt import train

_BATCH_ROWS, _FILLED_ROWS = 50_000, 2_000_000


def label_of(columns: np.ndarray) -> np.ndarray:
    return columns[0] * columns[1] + np.abs(columns[2] - columns[3]) + columns[4]


def batches(rows: int, features: int) -> Iterator[pa.RecordBatch]:
    random = np.random.default_rng(0)
    for first in range(0, rows, _BATCH_ROWS):
        columns = random.random((features, min(_BATCH_ROWS, rows - first)), np.float32)
        yield pa.record_batch([label_of(columns), *columns], ["label", *(f"x{number}" for number in range(features))])


def fit_stream(rows: int, features: int, trees: int, depth: int, cap_bytes: int | None) -> str:
    sample = next(batches(_BATCH_ROWS, features))
    train(sample, max_iter=1, device="cpu")  # loads the kernels
    if cap_bytes:
        resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes, cap_bytes))
    started = time.perf_counter()
    stream = pa.RecordBatchReader.from_batches(sample.schema, batches(rows, features))
    booster = train(stream, max_iter=trees, max_depth=depth, device="cpu")
    seconds, peak_bytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"{rows:,} rows ({4 * rows * features / 1e9:.2f} GB): {seconds:.1f} s, peak {peak_bytes / 1e9:.2f} GB, "
        f"fingerprint {booster.fingerprint()[:12]}"
    )


def fit_matrix(rows: int, features: int, trees: int, depth: int, _: None) -> str:
    matrix, labels = np.empty((rows, features), np.float32), np.empty(rows, np.float32)

    def fill(first: int) -> None:
        part = np.random.default_rng([0, first]).random(out=matrix[first : first + _FILLED_ROWS], dtype=np.float32)
        labels[first : first + _FILLED_ROWS] = label_of(part.T)

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, range(0, rows, _FILLED_ROWS)))
    watch = Stopwatch()
    with watch.timing():
        booster = train(matrix, labels, max_iter=trees, max_depth=depth, device="cuda")
    fresh = np.random.default_rng(1).random((_BATCH_ROWS, features), np.float32)
    errors = booster.predict(fresh) - label_of(fresh.T)
    return (
        f"{rows:,} rows ({matrix.nbytes / 1e9:.2f} GB): {watch.phases}; "
        f"RMSE {np.sqrt(np.mean(errors**2)):.4f} on new rows, whose labels spread by {label_of(fresh.T).std():.4f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--features", type=int, default=28)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--trees", type=int, default=20)
    parser.add_argument("--depth", type=int, default=6)
    parser.add_argument("--cap-gb", type=float, help="the most memory that the process may allocate (RLIMIT_DATA)")
    options = parser.parse_args()
    if options.cap_gb and options.device == "cuda":
        parser.error("--cap-gb needs --device cpu")
    fit = fit_matrix if options.device == "cuda" else fit_stream
    cap_bytes = int(options.cap_gb * 1e9) if options.cap_gb else None
    if cap_bytes:  # Arrow's own allocator reserves a gigabyte that it does not use, which the cap would count
        os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    for rows in options.rows:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(fit, rows, options.features, options.trees, options.depth, cap_bytes).result()
        print(result, flush=True)


if __name__ == "__main__":
    main()
