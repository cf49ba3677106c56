"""Compile the Java sources into the jar that the package carries, so that users need no JDK.

The jar is committed. Its manifest holds a digest of the sources, since two releases of javac give different bytes.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pyspark

FOLDER = Path(__file__).parents[1] / "spark_gbdt" / "spark" / "jvm"
JAR, MANIFEST = FOLDER / "spark-gbdt.jar", "META-INF/MANIFEST.MF"
SOURCES = sorted(FOLDER.glob("src/**/*.java"))
# The lints that are off concern the older releases of Java and Spark's own jars, not these sources.
OPTIONS = ["-encoding", "UTF-8", "-proc:none", "-Xlint:all,-options,-path,-classfile"]
# Spark 3.5 runs on Java 8. Only a JVM that has the Vector API loads the sources that use it.
VECTOR_MODULE = "jdk.incubator.vector"
RELEASES = {False: ["--release", "8"], True: ["-source", "17", "-target", "17", "--add-modules", VECTOR_MODULE]}
EXPECTED_OUTPUT = {f"warning: using incubating module(s): {VECTOR_MODULE}", "1 warning"}


def make_manifest() -> bytes:
    digest = hashlib.sha256()
    for source in SOURCES:
        digest.update(source.relative_to(FOLDER).as_posix().encode() + b"\0" + source.read_bytes() + b"\0")
    return f"Manifest-Version: 1.0\r\nImplementation-Version: {digest.hexdigest()[:16]}\r\n\r\n".encode()


def compile_sources() -> dict[str, bytes]:
    """Return each class file by its name in the jar."""
    with tempfile.TemporaryDirectory() as folder:
        class_path = os.pathsep.join([str(Path(pyspark.__file__).with_name("jars") / "*"), folder])
        for uses_vectors, release in RELEASES.items():
            sources = [source for source in SOURCES if (VECTOR_MODULE in source.read_text()) == uses_vectors]
            command = ["javac", *OPTIONS, *release, "-cp", class_path, "-d", folder, *sources]
            result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
            if result.returncode or set(result.stderr.replace("[incubating] ", "").splitlines()) - EXPECTED_OUTPUT:
                sys.exit(result.stderr)
        return {
            path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(Path(folder).rglob("*.class"))
        }


def is_current() -> bool:
    if not JAR.exists():
        return False
    with zipfile.ZipFile(JAR) as jar:
        return jar.read(MANIFEST) == make_manifest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--is-current", action="store_true", help="only check that the jar is of these sources")
    parser.add_argument("--check", action="store_true", help="check that, and that they compile without a warning")
    arguments = parser.parse_args()
    if arguments.check or arguments.is_current:
        if not is_current():
            sys.exit("The Java sources have changed. Run `python scripts/build_jar.py`, and commit the jar.")
        if arguments.check:
            compile_sources()
        return
    entries = {MANIFEST: make_manifest(), **compile_sources()}
    with zipfile.ZipFile(JAR, "w") as jar:
        for name, content in entries.items():
            jar.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # a ZipInfo has a fixed date


if __name__ == "__main__":
    main()
