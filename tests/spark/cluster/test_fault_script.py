"""`scripts/faults.py` brings real faults on fits in a local cluster, and each fit still gives the undisturbed model."""

import json
import os
import subprocess
import sys

import pytest

from spark_gbdt import train
from tests.manual import ROOT
from tests.tables import FRESH_CASES

pytestmark = [pytest.mark.spark, pytest.mark.classic("it starts a separate classic cluster")]

CASE, ROUNDS = "Newton steps", 80
KINDS = ["freeze", "swallow", "flip", "kill-executor"]


def test_a_few_fits_with_random_faults_on_a_local_cluster(tmp_path):
    command = [sys.executable, "scripts/faults.py", "--local", f"--faults={len(KINDS)}", "--per-fit=1", "--silence=4"]
    command += ["--kinds", *KINDS, "--cases", CASE, "--log", tmp_path / "log"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr

    outcomes = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    table, arguments = FRESH_CASES[CASE]
    undisturbed = train(table, **arguments | {"max_iter": ROUNDS}, device="cpu").fingerprint()
    assert [outcome["fingerprint"] for outcome in outcomes] == [undisturbed] * len(KINDS)
    faults = [outcome["fault"] for outcome in outcomes]
    # A cut that comes after the connections have closed is a kill.
    assert faults in (["freeze", cut, "flip+kill", "kill-executor"] for cut in ("swallow", "kill"))
    # Only a freeze always costs an attempt: a cut may hit an idle connection, and Spark itself retries a single worker.
    assert outcomes[0]["attempts"] > 1
