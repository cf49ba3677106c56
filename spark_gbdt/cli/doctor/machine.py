"""Checks which required and optional dependencies this machine has. It starts no JVM."""

import math
import os
import platform
import re
import sys
from importlib.util import find_spec
from pathlib import Path

from spark_gbdt import __version__
from spark_gbdt.cli.doctor.findings import Finding
from spark_gbdt.cli.doctor.gpus import check_gpus
from spark_gbdt.cli.java import find_java
from spark_gbdt.utils import libraries

# Maps a subject to its module, its pip distribution and its purpose.
_OPTIONAL = {
    "Plots": ("matplotlib", "matplotlib", "plots and reports"),
    "Reports": ("jinja2", "jinja2", "reports"),
    "Progress": ("tqdm", "tqdm", "the progress bar"),
    "ONNX": ("onnx", "onnx", "export to ONNX"),
    "MLflow": ("mlflow", "mlflow-skinny", "logging models"),
}


def diagnose_machine() -> str:
    """Return the findings about this machine, and a verdict on what can run."""
    core, through_spark, gpus = check_python(), _check_spark_and_java(), list(check_gpus())
    optional = [_check_package(subject, *details) for subject, details in _OPTIONAL.items()]
    device = "CPU" if any(finding.advice for finding in gpus if finding.subject in ("GPU", "CuPy")) else "GPU"
    if any(finding.advice for finding in core):
        verdict = "No other command can run yet."
    elif any(finding.advice for finding in through_spark):
        verdict = "train, score and evaluate cannot run yet. export, and report without data, need no Spark."
    else:
        verdict = f"Ready to train on this machine's {device}. To check a cluster, pass --master or --cluster."
    return "\n".join([*map(str, [*core, *through_spark, *gpus, *optional]), "", verdict])


def check_python() -> list[Finding]:
    """Return a finding for this package, and one for each library that a fit needs."""
    findings = [Finding("spark-gbdt", f"{__version__}, on Python {platform.python_version()} ({sys.executable})")]
    versions = libraries.find_versions()
    remedies = libraries.list_remedies(versions)
    for library, version in versions.items():
        advice = f"For everything: pip install {remedies[library]!r}" if library in remedies else ""
        findings.append(Finding(library.title, version or "not installed", advice))
    return findings


def _check_package(subject: str, module: str, distribution: str, purpose: str) -> Finding:
    version = libraries.find_version(module)
    return Finding(subject, version or "not installed", "" if version else f"For {purpose}: pip install {distribution}")


def _check_spark_and_java() -> list[Finding]:
    version = libraries.find_version("pyspark")
    release = libraries.parse_release(version or "")
    if version is None:
        advice = "For train, score and evaluate: pip install pyspark 'pandas<3'"
        spark = Finding("Spark", "PySpark is not installed", advice)
    elif release < (3, 5, 1):
        spark = Finding("Spark", f"PySpark {version}", "3.5.1 or newer is needed: pip install --upgrade pyspark")
    elif find_spec("pandas") is None:
        spark = Finding("Spark", f"PySpark {version}", "It needs pandas to run Python tasks: pip install 'pandas<3'")
    else:
        spark = _check_spark_home(version)
    return [spark, _check_java(8, 17) if release[:2] == (3, 5) else _check_java(17)]


def _check_spark_home(version: str) -> Finding:
    """Check that the Spark in SPARK_HOME, if that is set, matches this PySpark version."""
    home = os.environ.get("SPARK_HOME")
    if not home:
        return Finding("Spark", f"PySpark {version}")
    jars = [jar.stem.split("-", 2)[2] for jar in Path(home, "jars").glob("spark-core_*-*.jar")]
    if not jars:
        found = f"PySpark {version}, but SPARK_HOME ({home}) has no Spark"
        return Finding("Spark", found, "Change or unset SPARK_HOME.")
    agree = jars[0].split(".")[:2] == version.split(".")[:2]
    advice = "" if agree else f"They must be one release. Unset SPARK_HOME, or: pip install pyspark=={jars[0]}"
    return Finding("Spark", f"PySpark {version}, with Spark {jars[0]} in SPARK_HOME ({home})", advice)


def _check_java(oldest: int, newest: int | None = None) -> Finding:
    """Check that Java is installed, with a major version from `oldest` to `newest`."""
    wanted, package = (f"{oldest} to {newest}", f"openjdk-{newest}") if newest else (f"{oldest} or newer", "default")
    advice = f"Spark needs Java {wanted}. On Debian or Ubuntu: sudo apt-get install {package}-jre-headless"
    java, home = find_java(), os.environ.get("JAVA_HOME")
    if java is None:
        if home:
            return Finding("Java", f"JAVA_HOME ({home}) has none", "Change or unset JAVA_HOME.")
        return Finding("Java", "not found", advice)
    for release in (folder / "release" for folder in java.parents[1:3]):  # Java 8 has its program in jre/bin
        if release.is_file() and (found := re.search(r'JAVA_VERSION="((?:1\.)?(\d+)[^"]*)"', release.read_text())):
            suits = oldest <= int(found[2]) <= (newest or math.inf)
            return Finding("Java", f"{found[1]} ({java})", "" if suits else advice)
    return Finding("Java", f"of an unknown version ({java}). Spark needs {wanted}")
