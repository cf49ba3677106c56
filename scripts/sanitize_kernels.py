"""Run every CUDA kernel under compute-sanitizer's memcheck and racecheck, on the cases of the parity tests.

From the repository's root, on a host with a GPU and pylibcudf: PYTHONPATH=. python scripts/sanitize_kernels.py
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spark_gbdt import train
from spark_gbdt.backends.cuda.source import kernel_files
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.backends.traits import CUDA_TRAITS
from tests.dataset.uploads import CATEGORICAL, every_type
from tests.tables import MIXED, PARITY_CASES, heavy_bin_problem, mixed_table

KERNELS = {*kernel_files(), "to_floats"}
_MAX_ROUNDS, _EXPLAINED_ROWS = 2, 70
_RESIDENT_BLOCKS = 3  # so that each block takes several turns of its loop, as on a large table
_WIDE_RESIDENT_BLOCKS = 12  # three teams of four
_PLANTED = "planted_faults"
_PLANTED_SOURCE = f"""extern "C" __global__ void {_PLANTED}(int* values) {{
  __shared__ volatile int raced;
  raced = threadIdx.x;
  values[threadIdx.x] = raced;
}}"""


def run_planted_faults() -> None:
    """A race and a write past the end, to show that the tools see this host's kernels."""
    import cupy

    values = cupy.ndarray(63, np.int32, cupy.cuda.MemoryPointer(cupy.cuda.Memory(4 * 63), 0))
    cupy.RawKernel(_PLANTED_SOURCE, _PLANTED)((1,), (64,), (values,))
    cupy.cuda.Device().synchronize()


def run_cases(share: int, shares: int, wanted: list[str] | None) -> None:
    """After each case, prints the kernels that it launched."""
    import cupy

    from spark_gbdt.backends.cuda.launcher import Launcher

    cases = {"columns": _convert_columns, "long models": _use_long_models, "wide table": _fit_wide_table}
    cases["uploads"] = _fit_every_type
    cases |= {name: partial(_fit_and_score, name) for name in PARITY_CASES}
    launch, resident, using_allocator = Launcher.__call__, Launcher.resident, cupy.cuda.using_allocator
    launched: set[str] = set()

    def with_summary(launcher: Launcher, name: str, *arguments: Any, **keywords: Any) -> None:
        launched.add(name)
        launch(launcher, name, *arguments, **keywords)

    def unpooled(size: int) -> Any:
        return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)

    with (
        # A pool would hide a read past an array's end, and a graph cannot be captured without a pool.
        patch("cupy.cuda.using_allocator", lambda _: using_allocator(unpooled)),
        patch("spark_gbdt.backends.cuda.backend.CudaBackend.capture_graph", lambda _, work: work),
        patch.dict(vars(CUDA_TRAITS), min_bytes_saved_by_packing=0),
        patch("spark_gbdt.backends.cuda.histograms._MIN_INTERLEAVED_CACHEFULS", 0),
        patch.object(Launcher, "__call__", with_summary),
    ):
        for name in (wanted or list(cases))[share::shares]:
            limit = _WIDE_RESIDENT_BLOCKS if name == "wide table" else _RESIDENT_BLOCKS
            with patch.object(Launcher, "resident", lambda *arguments, limit=limit: min(resident(*arguments), limit)):
                cases[name]()
            print(f"case\t{name}\t{' '.join(launched | {'to_floats'} if name == 'columns' else launched)}", flush=True)


def _fit_and_score(case: str) -> None:
    table, arguments = PARITY_CASES[case]
    booster = train(table, **arguments | {"max_iter": min(arguments["max_iter"], _MAX_ROUNDS), "device": "cuda"})
    booster.predict(table, device="cuda")
    booster.shap_values(table.slice(0, _EXPLAINED_ROWS), device="cuda")


def _fit_every_type() -> None:
    table = every_type(1001)
    for weight in ("weight", None):
        train(table, categorical=list(CATEGORICAL), weight=weight, max_iter=1, device="cuda")


def _use_long_models() -> None:
    """With many trees on narrow and on wide rows, and with a tree that peels off one row at each of 40 levels."""
    table, rows = mixed_table(301), np.eye(41)
    train(table, **MIXED, label="grade", objective="softmax", max_iter=9, device="cpu").predict(table, device="cuda")
    wide = np.random.default_rng(0).normal(size=(301, 100))
    train(wide, wide[:, 99], max_iter=35, device="cpu").predict(wide, device="cuda")
    deep = {"grow_policy": "leafwise", "max_depth": 0, "max_leaves": 41, "reg_lambda": 0, "min_child_weight": 0}
    train(rows, 1.1 ** np.arange(41), max_iter=1, device="cpu", **deep).shap_values(rows, device="cuda")


def _fit_wide_table() -> None:
    """Blocks write histograms with plain stores, and their counters overflow."""
    for columns in (140, 190, 470):  # in groups of 32, 64 and 128
        matrix, arguments = heavy_bin_problem(400, columns)
        train(matrix, **arguments | {"max_iter": 1, "max_depth": 3}, device="cuda")


def _convert_columns() -> None:
    from spark_gbdt.backends.cuda import cudf_tables
    from spark_gbdt.backends.cuda.cudf_source import CUDF_TYPES

    numbers = pa.array(np.arange(1001, dtype=np.int32), mask=np.arange(1001) % 7 == 0)
    columns = {str(kind): numbers.cast(f"int{max(kind.bit_width, 32)}").cast(kind, safe=False) for kind in CUDF_TYPES}
    columns["arrays"] = pa.array([None if row % 5 == 0 else [row, None, 0.5] for row in range(len(numbers))])
    table = pa.table({f"c{index}": values for index, values in enumerate(columns.values())})
    with tempfile.NamedTemporaryFile() as file, open_backend("cuda", 1):
        pq.write_table(table, file.name)
        placed = list(cudf_tables.read_row_groups([(file.name, [0])], table.schema, len(table)).values())
        for chosen in (None, np.arange(1, len(numbers), 3)):
            cudf_tables.to_floats(placed, chosen)


def is_clean(tool: str, shares: int) -> bool:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--launch-timeout", "0"]
    command += ["--report-api-errors", "no"] * (tool == "memcheck")  # libraries probe the driver with calls that fail
    command += ["--racecheck-num-workers", "2"] * (tool == "racecheck") + ["--max-connections", "64"]
    command += ["--kernel-name", f"regex={'|'.join([*sorted(KERNELS), _PLANTED])}", sys.executable, *sys.argv]
    missing, started = set(KERNELS), time.monotonic()

    def run(share: int) -> int:
        with subprocess.Popen([*command, "--share", str(share)], stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                if line.startswith("case\t"):
                    _, name, kernels = line.split("\t")
                    missing.difference_update(kernels.split())
                    line = f"{name}: done at {time.monotonic() - started:.0f} s, {len(missing)} kernels to go"
                print(f"{tool} {share}: {line.rstrip()}", flush=True)
        return process.returncode

    def finds_planted_fault() -> bool:
        report = subprocess.run([*command, "--planted"], capture_output=True, text=True).stdout
        is_found = _PLANTED in report
        print(f"{tool}: the planted fault was", "found." if is_found else f"NOT found:\n{report}", flush=True)
        return is_found

    with ThreadPoolExecutor(shares + 1) as pool:
        is_working = pool.submit(finds_planted_fault)
        failed = sum(map(bool, pool.map(run, range(shares))))
    print(f"{tool}: {len(KERNELS - missing)} of {len(KERNELS)} kernels ran, and {failed} of {shares} processes failed.")
    if missing:
        print("Never launched:", *sorted(missing))
    return is_working.result() and not failed and not missing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", default=["memcheck", "racecheck"])
    parser.add_argument("--cases", nargs="+", help="of the parity tests, or 'columns', 'long models' and 'wide table'")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--planted", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.planted:
        run_planted_faults()
    elif options.share is not None:
        run_cases(options.share, options.processes, options.cases)
    else:
        results = [is_clean(tool, options.processes) for tool in options.tools]
        sys.exit(not all(results))


if __name__ == "__main__":
    main()
