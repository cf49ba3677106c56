"""Run this library and its peers on the same workloads, and print time by phase, peak memory and test loss."""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.libraries import LIBRARIES
from benchmarks.measure import measure, write_problem
from benchmarks.workloads import TREES, WORKLOADS
from spark_gbdt.backend import usable_cores

_DEFAULT_PEERS = {"cpu": ["xgboost", "lightgbm"], "cuda": ["xgboost"]}
_COLUMNS = "{:14}{:20}{:>7}{:>8}{:>8}{:>8}{:>8}{:>9}{:>9}{:>9}{:>10}{:>10}"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument("workloads", nargs="+", help=f"of {', '.join(WORKLOADS)}; higgs:0.1 is a tenth of its rows")
    parser.add_argument("--device", choices=_DEFAULT_PEERS, required=True)
    parser.add_argument("--peers", nargs="*", choices=list(LIBRARIES)[1:])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--trees", type=int, default=TREES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file to add one line to for each result")
    options = parser.parse_args()
    for workload in options.workloads:
        if workload.partition(":")[0] not in WORKLOADS:
            parser.error(f"unknown workload {workload!r}")

    heads = "read sketch bin boost total boost_x total_x peak_GB boost_GB loss"
    print(_COLUMNS.format("workload", "library", *heads.split()))
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            objective = _in_new_process(write_problem, workload, options.device, Path(folder))
            setting = (Path(folder), objective, options.trees, options.device, options.threads, options.repeats)
            results = []
            for library in [
                "spark_gbdt",
                *(_DEFAULT_PEERS[options.device] if options.peers is None else options.peers),
            ]:
                results.append(_in_new_process(measure, library, *setting))
                print(_row(workload, results[-1], results[0]), flush=True)
                if options.json:
                    with options.json.open("a") as lines:
                        print(json.dumps({"workload": workload, "device": options.device} | results[-1]), file=lines)


def _in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def _row(workload: str, result: dict, ours: dict) -> str:
    """Seconds by phase, then how many times as long as this library, then memory and loss."""
    seconds, total = result["seconds"], sum(result["seconds"].values())
    return _COLUMNS.format(
        workload,
        f"{result['library']} {result['version']}",
        *(f"{seconds[phase]:.3f}" if phase in seconds else "" for phase in ("read", "sketch", "bin", "boost")),
        f"{total:.3f}",
        f"{seconds['boost'] / ours['seconds']['boost']:.2f}",
        f"{total / sum(ours['seconds'].values()):.2f}",
        f"{max(result['peak_bytes'].values()) / 1e9:.2f}",
        f"{result['peak_bytes']['boost'] / 1e9:.2f}",
        f"{result['loss']:.5f}",
    )


if __name__ == "__main__":
    main()
