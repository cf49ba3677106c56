"""Reads this package's source files, to ship them where it is not installed.

They may be in a zip, as with --py-files.
"""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable


def read_package_files(folder: Traversable | None = None, name: str = "spark_gbdt") -> Iterator[tuple[str, bytes]]:
    """Yield each source file's path, relative to the package's parent, and its content."""
    for entry in (folder or files("spark_gbdt")).iterdir():
        if entry.name.endswith((".py", ".cu", ".cuh", ".jinja", ".zst")):
            yield f"{name}/{entry.name}", entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from read_package_files(entry, f"{name}/{entry.name}")
