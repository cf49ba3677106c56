"""A wide sparse table beside LightGBM: seconds from matrix to model, the process's peak memory, and test loss."""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import scipy.sparse

from benchmarks.workloads import BINS, L2, LEARNING_RATE, log_loss

_DEPTH, _INFORMATIVE = 6, 2000


def draw_columns(random: np.random.Generator, rows: int, per_row: int, features: int, spread: str) -> np.ndarray:
    """Ascending features of each row. One that a row drew twice is drawn again, so the density is exact."""
    columns = np.zeros((rows, per_row), np.int32)
    is_open = np.ones((rows, per_row), bool)
    while is_open.any():
        draws = random.random(np.count_nonzero(is_open))
        columns[is_open] = features * draws if spread == "even" else features**draws - 1
        columns.sort()
        is_open[:, 0], is_open[:, 1:] = False, columns[:, 1:] == columns[:, :-1]
    return columns.ravel()


def write_table(folder: Path, rows: int, features: int, density: float, spread: str) -> None:
    """Values are continuous, which gives the most bins. The label is logistic in some of the features."""
    random, rows, per_row = np.random.default_rng(0), rows * 11 // 10, round(density * features)
    columns = draw_columns(random, rows, per_row, features, spread)
    values = random.lognormal(0, 0.5, len(columns)).astype(np.float32)
    matrix = scipy.sparse.csr_array((values, columns, np.arange(rows + 1, dtype=np.int32) * per_row), (rows, features))
    effects = np.zeros(features)
    effects[:_INFORMATIVE] = random.normal(size=_INFORMATIVE) * random.exponential(size=_INFORMATIVE)
    signal = matrix @ effects
    labels = (3 * (signal - signal.mean()) / signal.std() + random.logistic(size=rows) > 0).astype(np.float32)
    for name, part in (("train", slice(rows * 10 // 11)), ("test", slice(rows * 10 // 11, None))):
        scipy.sparse.save_npz(folder / f"{name}.npz", matrix[part], compressed=False)
        np.save(folder / name, labels[part])


def measure(library: str, folder: Path, trees: int, device: str) -> str:
    matrix, labels = scipy.sparse.load_npz(folder / "train.npz"), np.load(folder / "train.npy")
    started = time.perf_counter()
    if library == "lightgbm":
        import lightgbm

        settings = {"objective": "binary", "max_depth": _DEPTH, "num_leaves": 2**_DEPTH, "max_bin": BINS, "verbose": -1}
        settings |= {
            "learning_rate": LEARNING_RATE,
            "lambda_l2": L2,
            "min_data_in_leaf": 1,
            "min_sum_hessian_in_leaf": 1,
        }
        settings["force_row_wise"] = True  # by column, a tree takes it 40 times as long here
        predict, note = (
            lightgbm.train(settings, lightgbm.Dataset(scipy.sparse.csr_matrix(matrix), labels), trees).predict,
            "",
        )
    else:
        from spark_gbdt import train

        settings = {"max_depth": _DEPTH, "max_bins": BINS, "step_size": LEARNING_RATE, "reg_lambda": L2}
        booster = train(matrix, labels, objective="logistic", max_iter=trees, device=device, **settings)
        predict, note = booster.predict, f", fingerprint {booster.fingerprint()[:12]}"
    seconds, peak_bytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    test = scipy.sparse.csr_matrix(scipy.sparse.load_npz(folder / "test.npz"))
    loss = log_loss(np.load(folder / "test.npy"), predict(test))
    return f"{library}: {matrix.nnz:,} entries, {seconds:.1f} s, peak {peak_bytes / 1e9:.2f} GB, loss {loss:.5f}{note}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sparse", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--features", type=int, default=100_000)
    parser.add_argument("--density", type=float, default=0.0005)
    parser.add_argument("--spread", choices=["even", "zipf"], default="even", help="of the entries over the features")
    parser.add_argument("--trees", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="of this library")
    parser.add_argument(
        "--libraries", nargs="+", choices=["spark_gbdt", "lightgbm"], default=["spark_gbdt", "lightgbm"]
    )
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as process:
        table = (options.rows, options.features, options.density, options.spread)
        process.submit(write_table, Path(folder), *table).result()
        for library in options.libraries:
            print(process.submit(measure, library, Path(folder), options.trees, options.device).result(), flush=True)


if __name__ == "__main__":
    main()
