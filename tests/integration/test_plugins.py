"""Fits and scores under Comet and the RAPIDS Accelerator, which replace Spark's operators with columnar ones."""

import subprocess
import sys

import pytest

from tests.integration.services import JARS
from tests.manual import ROOT
from tests.spark.editions import RELEASE


def fetch_jar(group, artifact, version):
    """Only one test needs each jar, which has hundreds of MB, so they are not among those of pom.xml."""
    jar = JARS.with_name("plugins") / f"{artifact}-{version}.jar"
    if not jar.exists():
        command = ["mvn", "--batch-mode", "--quiet", "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy"]
        command += [f"-Dartifact={group}:{artifact}:{version}", f"-DoutputDirectory={jar.parent}"]
        subprocess.run(command, check=True)
    return jar


def run_checks(setup, jar, folder):
    """In a process of its own, since a JVM takes its plugins when it starts."""
    command = [sys.executable, "-m", "tests.integration.under_plugins", setup, jar, folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.since((4, 1), "this build of Comet is for Spark 4.1")
def test_under_comet(tmp_path):
    run_checks("comet", fetch_jar("org.apache.datafusion", "comet-spark-spark4.1_2.13", "1.2.0"), tmp_path)


@pytest.mark.gpu
@pytest.mark.skipif(RELEASE >= (4, 0), reason="this build of the Accelerator is for Spark 3.5")
@pytest.mark.parametrize("setup", ["rapids", "rapids-full-pool"])
def test_under_rapids(tmp_path, setup):
    run_checks(setup, fetch_jar("com.nvidia", "rapids-4-spark_2.12", "25.04.0"), tmp_path)
