"""Fits and scores under Apache DataFusion Comet, a plugin that replaces Spark's operators with columnar ones."""

import subprocess
import sys

import pytest

from tests.integration.services import JARS
from tests.manual import ROOT

pytestmark = pytest.mark.since((4, 1), "this build of Comet is for Spark 4.1")

ARTIFACT, VERSION = "comet-spark-spark4.1_2.13", "1.2.0"


def fetch_comet():
    """Only this test needs the jar, which has 100 MB, so it is not among those of pom.xml."""
    jar = JARS.with_name("comet") / f"{ARTIFACT}-{VERSION}.jar"
    if not jar.exists():
        command = ["mvn", "--batch-mode", "--quiet", "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"]
        command += [f"-Dartifact=org.apache.datafusion:{ARTIFACT}:{VERSION}", f"-DoutputDirectory={jar.parent}"]
        subprocess.run(command, check=True)
    return jar


def test_under_comet(tmp_path):
    """In a process of its own, since a JVM takes its plugins when it starts."""
    command = [sys.executable, "-m", "tests.integration.under_comet", fetch_comet(), tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
