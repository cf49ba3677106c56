"""Install the wheel on top of the libraries of managed Spark runtimes, and check that it works and breaks none of them.

From the repository's root, with python3.11 and python3.12 on PATH:
    PYTHONPATH=. python scripts/check_runtimes.py [RUNTIME...]
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow.feather

from tests.fingerprints import stored_fingerprints
from tests.manual import ROOT
from tests.tables import PARITY_CASES


class Runtime(NamedTuple):
    """A runtime's Python, and its versions of this package's dependencies and of libraries that are built for NumPy."""

    python: str
    pins: str
    has_gpus: bool = True


# From the vendors' lists, in their repositories databricks/containers and microsoft/synapse-spark-runtime.
RUNTIMES = {
    "databricks-15.4": Runtime(
        "python3.11",
        "numpy==1.23.5 pandas==1.5.3 pyarrow==14.0.1 scipy==1.11.1 scikit-learn==1.3.0 statsmodels==0.14.0 "
        "matplotlib==3.7.2 contourpy==1.0.5 pillow==9.4.0 cryptography==41.0.3 protobuf==4.24.1",
    ),
    "databricks-16.4": Runtime(
        "python3.11",  # the runtime has 3.12, for which this pandas has no wheel
        "numpy==1.26.4 pandas==1.5.3 pyarrow==15.0.2 scipy==1.13.1 scikit-learn==1.4.2 statsmodels==0.14.2 "
        "matplotlib==3.8.4 contourpy==1.2.0 pillow==10.3.0 cryptography==42.0.5 protobuf==4.24.1",
    ),
    "databricks-17.3": Runtime(
        "python3.12",
        "numpy==2.1.3 pandas==2.2.3 pyarrow==19.0.1 scipy==1.15.1 scikit-learn==1.6.1 statsmodels==0.14.4 "
        "matplotlib==3.10.0 contourpy==1.3.1 pillow==11.1.0 cryptography==43.0.3 jinja2==3.1.5 protobuf==5.29.4",
    ),
    "fabric-1.3": Runtime(
        "python3.11",
        "numpy==1.26.4 pandas==2.1.4 pyarrow==14.0.2 scipy==1.11.4 scikit-learn==1.2.2 statsmodels==0.14.0 "
        "matplotlib==3.8.0 contourpy==1.2.0 pillow==10.2.0 cryptography==42.0.2 jinja2==3.1.3 tqdm==4.65.0 "
        "numba==0.59.0 llvmlite==0.42.0 numexpr==2.8.7 bottleneck==1.3.7 protobuf==3.20.3",
        has_gpus=False,
    ),
}
_CUDA_PACKAGE = re.compile(r"nvidia|cuda|cudf|rmm|nvmath|kvikio|nvtx|rapids")  # gigabytes, which are only resolved
_USE_LIBRARIES = """
import io, numpy, pandas, pyarrow, scipy.stats, sklearn.ensemble, statsmodels.api
from matplotlib.figure import Figure

frame = pandas.DataFrame({"x": [1.0, 2.0, 4.0], "y": [1.0, 3.0, 4.0], "name": ["a", None, "c"]})
assert pyarrow.Table.from_pandas(frame).to_pandas().equals(frame)
assert scipy.stats.norm.cdf(0) == 0.5
sklearn.ensemble.RandomForestRegressor(2).fit(frame[["x"]], frame["y"])
statsmodels.api.OLS(frame["y"], frame["x"]).fit()
(figure := Figure()).add_subplot().contour(numpy.eye(3))
figure.savefig(io.BytesIO())
"""
_CASE = "combinations"
_FIT = """
import json, pyarrow.feather, spark_gbdt

table, (arguments, fingerprint) = pyarrow.feather.read_table("../rows.arrow"), json.load(open("../case.json"))
for rows in (table, table.to_pandas()):
    booster = spark_gbdt.train(rows, **arguments, device="cpu")
    assert booster.fingerprint() == fingerprint, "the fingerprint differs"
booster.report("report.html", table.slice(0, 100))
"""
_EXPORT = 'booster.export("model.onnx", data=table)'


class Environment:
    """A virtual environment, which this Python's pip manages."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._python = folder, folder / "bin" / "python"

    def copy(self, name: str) -> "Environment":
        """Return a copy that shares this one's files. pip replaces files, and never changes one."""
        target = self._folder.with_name(f"{self._folder.name}-{name}")
        return Environment(shutil.copytree(self._folder, target, symlinks=True, copy_function=os.link))

    def install(self, *arguments: str | Path) -> str:
        return self._pip("install", "--quiet", "--no-compile", "--only-binary=:all:", *arguments)

    def list_versions(self) -> dict[str, str]:
        return {
            package["name"].lower(): package["version"] for package in json.loads(self._pip("list", "--format=json"))
        }

    def check(self, *programs: str) -> None:
        """Raise unless every installed package has what it requires, and the programs run."""
        self._pip("check")
        for program in programs:
            _run(self._python, "-I", "-c", program, cwd=self._folder)

    def _pip(self, *arguments: str | Path) -> str:
        return _run(sys.executable, "-m", "pip", "--python", self._python, *arguments)


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    variables = {
        name: value for name, value in os.environ.items() if name != "PYTHONPATH"
    }  # pip would see the checkout
    return subprocess.run(command, cwd=cwd, env=variables, check=True, capture_output=True, text=True).stdout


def try_installing(environment: Environment, wheel: Path, extra: str, options: Sequence[str | Path]) -> str:
    """Install the wheel, check the result, and say what changed. Raise if anything is broken."""
    before = environment.list_versions()
    try:
        plan = environment.install("--dry-run", "--report=-", f"{wheel}[{extra}]" if extra else wheel, *options)
    except subprocess.CalledProcessError as error:
        if options and "ResolutionImpossible" in error.stderr:
            return "refused by pip"
        raise
    chosen = {item["metadata"]["name"].lower(): item["metadata"]["version"] for item in json.loads(plan)["install"]}
    small = [f"{name}=={chosen[name]}" for name in chosen if name != "spark-gbdt" and not _CUDA_PACKAGE.search(name)]
    environment.install("--no-deps", wheel, *small)
    environment.check(_USE_LIBRARIES, _FIT + _EXPORT * (extra == "onnx"))
    assert extra == "cuda12" or "numpy" not in chosen, f"NumPy became {chosen['numpy']}"
    replaced = [f"{name} {before[name]} with {chosen[name]}" for name in sorted(chosen.keys() & before.keys())]
    return f"works, and replaces {', '.join(replaced) or 'nothing'}"


def check_runtime(name: str, wheel: Path, folder: Path) -> bool:
    """Print the result of each way to install on a runtime, and return whether all are good."""
    runtime, pins, is_good = RUNTIMES[name], folder / f"{name}.txt", True
    pins.write_text(runtime.pins.replace(" ", "\n"))
    _run(runtime.python, "-m", "venv", "--without-pip", folder / name)
    base = Environment(folder / name)
    base.install("--requirement", pins)
    base.check(_USE_LIBRARIES)
    for extra in ["", "onnx"] + ["cuda12"] * runtime.has_gpus:
        for way, options in {"plain": [], "pinned": ["--constraint", pins]}.items():
            try:
                result = try_installing(base.copy(way + extra), wheel, extra, options)
            except (subprocess.CalledProcessError, AssertionError) as error:
                details = error.stdout + error.stderr if isinstance(error, subprocess.CalledProcessError) else error
                result, is_good = f"FAILED\n{details}", False
            print(f"{name}, {extra or 'no extra'}, {way}: {result}", flush=True)
    return is_good


def main(names: Sequence[str]) -> None:
    if unknown := set(names) - RUNTIMES.keys():
        sys.exit(f"{', '.join(unknown)} is not among the runtimes: {', '.join(RUNTIMES)}.")
    with tempfile.TemporaryDirectory() as text:
        folder = Path(text)
        source = folder / "source"  # so that the build leaves nothing in the checkout
        shutil.copytree(ROOT / "spark_gbdt", source / "spark_gbdt", ignore=shutil.ignore_patterns("__pycache__"))
        for file in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / file, source)
        _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, source)
        [wheel] = folder.glob("*.whl")
        table, arguments = PARITY_CASES[_CASE]  # made here, because another NumPy draws other numbers from a seed
        pyarrow.feather.write_feather(table, folder / "rows.arrow")
        (folder / "case.json").write_text(json.dumps([arguments, stored_fingerprints()[_CASE]]))
        results = [check_runtime(name, wheel, folder) for name in names or RUNTIMES]
    sys.exit(not all(results))


if __name__ == "__main__":
    main(sys.argv[1:])
