"""The versions of the libraries that a fit needs, for machines on which no installer has checked them.

That is so wherever the package was shipped with a task or with --py-files. This module imports none of the libraries.
"""

import re
import socket
import sys
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import NamedTuple


class Library(NamedTuple):
    """A library, its oldest release that works, and the first that may not. A test holds pyproject.toml to these."""

    title: str
    oldest: str
    too_new: str | None = None

    @property
    def module(self) -> str:
        return self.title.lower()

    @property
    def requirement(self) -> str:
        """Return the requirement as pip takes it."""
        return f"{self.module}>={self.oldest}" + (f",<{self.too_new}" if self.too_new else "")

    def accepts(self, version: str) -> bool:
        """Return whether this version is in the range."""
        release = parse_release(version)
        return parse_release(self.oldest) <= release and (not self.too_new or release < parse_release(self.too_new))


NUMPY = Library("NumPy", "1.23.5")
PYARROW = Library("PyArrow", "18")
LIBRARIES = (NUMPY, PYARROW, Library("Numba", "0.62", "0.69"))
FIRST_PYARROW_FOR_NUMPY_2_ONLY = "26"


def parse_release(version: str) -> tuple[int, ...]:
    """Return the first three numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def find_version(module: str) -> str | None:
    """Return the version of a module's distribution, or None if the module is not installed."""
    if find_spec(module) is None:
        return None
    for name in (module, f"{module}-skinny", f"{module}-client"):
        for found in metadata.distributions(name=name):
            return found.version
    return str(getattr(import_module(module), "__version__", "of an unknown version"))  # as in Spark's download


@cache
def find_versions() -> dict[Library, str | None]:
    """Return this Python's version of each library."""
    return {library: find_version(library.module) for library in LIBRARIES}


def list_remedies(versions: dict[Library, str | None]) -> dict[Library, str]:
    """Return, for each library that is missing or does not suit, the requirement that pip should install."""
    requirements = {library: library.requirement for library in LIBRARIES}
    unsuited = [library for library, version in versions.items() if not (version and library.accepts(version))]
    if parse_release(versions[NUMPY] or "2") < (2,):
        requirements[NUMPY] += ",<2"  # or else pip would break the libraries that are built for NumPy 1
        requirements[PYARROW] += f",<{FIRST_PYARROW_FOR_NUMPY_2_ONLY}"
        if parse_release(versions[PYARROW] or "") >= parse_release(FIRST_PYARROW_FOR_NUMPY_2_ONLY):
            unsuited.append(PYARROW)
    return {library: requirements[library] for library in unsuited}


def check_executor(allows_missing: bool = False) -> None:
    """Raise an `ImportError` that names this host, each library that does not suit, and the remedy."""
    versions = find_versions()
    remedies = list_remedies(versions)
    if any(versions[library] or not allows_missing for library in remedies):
        found = [f"{item.title} {versions[item]}" if versions[item] else f"no {item.title}" for item in remedies]
        raise ImportError(
            f"The executor on {socket.gethostname()} has {' and '.join(found)} in {sys.executable}. "
            f"Run pip install {' '.join(map(repr, remedies.values()))} there, "
            "or point spark.pyspark.python at an environment that has spark-gbdt."
        )
