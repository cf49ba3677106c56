"""The rules by which installing breaks no managed runtime. scripts/check_runtimes.py does install on them."""

import runpy
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from spark_gbdt.utils.libraries import FIRST_PYARROW_FOR_NUMPY_2_ONLY, LIBRARIES, list_remedies
from tests.manual import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
RUNTIMES = runpy.run_path(ROOT / "scripts" / "check_runtimes.py")["RUNTIMES"]
FIRST_FOR_NUMPY_2 = {
    "pandas": "2.2.2",
    "scipy": "1.13.0",
    "scikit-learn": "1.4.2",
    "statsmodels": "0.14.2",
    "matplotlib": "3.8.4",
    "contourpy": "1.2.1",
}


def allowed(requirements, python="3.11"):
    ranges = {}
    for requirement in map(Requirement, requirements):
        if not requirement.marker or requirement.marker.evaluate({"python_version": python}):
            ranges[requirement.name] = ranges.get(requirement.name, SpecifierSet()) & requirement.specifier
    return ranges


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_installer_and_the_executors_want_the_same_versions(library):
    assert allowed(PROJECT["dependencies"], "3.13")[library.module] == Requirement(library.requirement).specifier
    assert f"`{library.requirement}`" in (ROOT / "docs" / "getting-started" / "installing.md").read_text()


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_only_pyarrow_and_numba_are_replaced_on_a_runtime(runtime):
    ranges, pins = allowed(PROJECT["dependencies"]), dict(pin.split("==") for pin in RUNTIMES[runtime].pins.split())
    assert {name for name in ranges.keys() & pins.keys() if pins[name] not in ranges[name]} <= {"pyarrow", "numba"}


@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_pyarrow_can_be_imported_wherever_numpy_1_exists(python):
    pyarrow = allowed(PROJECT["dependencies"], python)["pyarrow"]
    assert "25.0.1" in pyarrow and FIRST_PYARROW_FOR_NUMPY_2_ONLY not in pyarrow


def test_the_extra_for_onnx_brings_no_numpy_2():
    onnx = allowed(PROJECT["optional-dependencies"]["onnx"], "3.12")["onnx"]
    assert "1.17.0" in onnx and "1.19.0" not in onnx


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_an_extra_that_brings_numpy_2_replaces_what_was_built_for_numpy_1(extra):
    extras = PROJECT["optional-dependencies"]
    assert "spark-gbdt[numpy2]" in extras[extra]
    for name, version in FIRST_FOR_NUMPY_2.items():
        assert SpecifierSet(f">={version}") == SpecifierSet(
            ",".join(str(part) for part in allowed(extras["numpy2"])[name] if part.operator == ">=")
        )


@pytest.mark.parametrize(
    ("versions", "remedies"),
    [
        (("1.26.4", "25.0.1", "0.62.0"), []),
        (("2.4.6", "27.0.0", "0.68.1"), []),
        (("1.26.4", "26.0.0", "0.68.1"), ["pyarrow>=18,<26"]),
        (("1.21.0", None, "0.68.1"), ["numpy>=1.23.5,<2", "pyarrow>=18,<26"]),
        ((None, "17.0.0", "0.69.0rc1"), ["numpy>=1.23.5", "pyarrow>=18", "numba>=0.62,<0.69"]),
    ],
)
def test_a_remedy_keeps_the_generation_of_numpy(versions, remedies):
    assert list(list_remedies(dict(zip(LIBRARIES, versions, strict=True))).values()) == remedies
