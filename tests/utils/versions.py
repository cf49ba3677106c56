"""Lets a test pretend that other versions of the libraries are installed."""

from spark_gbdt.utils import libraries


def pretend_versions(monkeypatch, **versions):
    found = {library: versions.get(library.module, real) for library, real in libraries.find_versions().items()}
    monkeypatch.setattr(libraries, "find_versions", lambda: found)
