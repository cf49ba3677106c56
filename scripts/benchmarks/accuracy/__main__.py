"""Fit every library with nothing set on real tables, and print its test loss over that of the best other library."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import pandas as pd

from spark_gbdt.backends.devices import usable_cores

from .libraries import BEST, LIBRARIES
from .losses import compute_loss
from .report import print_report
from .tables import SET_ASIDE, TABLES, Rows, Task

_PARTS = {"all": list(TABLES), "tuning": [name for name in TABLES if name not in SET_ASIDE], "set-aside": SET_ASIDE}


def _measure(library: str, task: Task, rows: Rows, split: int, threads: int, device: str) -> dict[str, Any]:
    training, test = rows.split(split)
    started, cpu_started = time.perf_counter(), time.process_time()
    predict = LIBRARIES[library](task, training, threads, device)
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
    return {"loss": compute_loss(task, test, predict(test.features)), "threads": threads, **times}


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark-accuracy", description=__doc__)
    names = [*_PARTS, *TABLES]
    parser.add_argument("tables", nargs="+", choices=names, metavar="TABLE", help=f"of {', '.join(names)}")
    usual = [library for library in LIBRARIES if library != BEST]
    parser.add_argument("--libraries", nargs="*", choices=LIBRARIES, default=usual, help=f"by default all but {BEST}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument(
        "--log",
        type=Path,
        required=True,
        help="gets a line of JSON for each fit. Its latest results stand in for the libraries that are not run",
    )
    options = parser.parse_args()
    tables = [name for part in options.tables for name in _PARTS.get(part, [part])]
    warm_up = TABLES["credit"].load()
    for library in options.libraries:  # so that no time includes imports or compiling
        _measure(library, "binary", warm_up.select(warm_up.groups < 500), 0, options.threads, options.device)
    for name in tables if options.libraries else ():
        rows = TABLES[name].load()
        for split in range(rows.count_splits()):
            for library in options.libraries:
                result = {"table": name, "rows": len(rows.labels), "split": split, "library": library}
                result |= _measure(library, TABLES[name].task, rows, split, options.threads, options.device)
                with options.log.open("a") as log:
                    print(json.dumps(result), file=log)
    results = pd.read_json(options.log, lines=True).drop_duplicates(["table", "split", "library"], keep="last")
    print_report(results[results["table"].isin(tables)])


if __name__ == "__main__":
    main()
