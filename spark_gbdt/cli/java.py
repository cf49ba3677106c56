"""Finds Java without importing PySpark, which `doctor` must not need."""

import os
import shutil
from pathlib import Path


def find_java() -> Path | None:
    """Return the Java executable that Spark will start: that in JAVA_HOME if it is set, else that on PATH."""
    home = os.environ.get("JAVA_HOME")
    found = shutil.which("java", path=os.path.join(home, "bin") if home else None)
    return Path(found).resolve() if found else None
