"""What a first fit on a GPU compiles, and when."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.first_gpu_fits import list_fits

pytestmark = pytest.mark.gpu
ROOT = Path(__file__).parents[2]

WARMED_FIT = """
from spark_gbdt.backends.cuda import launcher
from spark_gbdt.training.warm_up import start_warm_up
from tests.backends.first_gpu_fits import list_fits
from tests.fitting import point_of

config = point_of({"features": ["x"], "label": "y"})
for thread in [start_warm_up(config, None, "cuda", 1) for _ in range(2)]:
    thread.join()
for thread in launcher._background.values():
    thread.join()
launcher.program = None  # so that compiling fails from here on
dict(list_fits())["logistic with weights"](device="cuda")
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout


def test_default_fits_compile_only_what_the_warm_up_starts():
    """Each kernel of CuPy's would add a tenth of a second to a first fit, and Numba seconds."""
    report = json.loads(run_python("-m", "tests.backends.first_gpu_fits"))
    on_cpu = {name: fit(device="cpu").fingerprint() for name, fit in list_fits()}
    assert report == {name: {"by_cupy": [], "not_warmed": [], "fingerprint": on_cpu[name]} for name in on_cpu}


def test_a_warm_up_leaves_nothing_to_compile():
    run_python("-c", WARMED_FIT)
