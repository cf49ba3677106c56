"""The imports follow docs/architecture.md."""

import ast
from functools import cache

import pytest

from tests.manual import ROOT

PACKAGE = ROOT / "spark_gbdt"
LAYERS = [["cli"], ["spark"], ["plot"], ["report"], ["boosting"], ["model"], ["data"], ["cpu", "cuda", "collective"]]


@cache
def imports():
    """Pairs of a file of the package and a module that it imports."""
    return [
        (path.relative_to(PACKAGE).as_posix(), module)
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in (f"{getattr(node, 'module', '')}.{name.name}".lstrip(".") for name in node.names)
    ]


def test_folders_import_only_those_below_them():
    levels = {folder: level for level, folders in enumerate(LAYERS) for folder in folders}
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(levels)
    upward = set()
    for file, module in imports():
        own, (top, other, *_) = file.split("/")[0], [*module.split("."), ""]
        if top == "spark_gbdt" and own != other and {own, other} <= set(levels) and levels[other] <= levels[own]:
            upward.add((file, other))
    assert upward == {("cuda/tables.py", "data")}


def test_the_shared_modules_import_no_folder_but_the_back_ends():
    above = tuple(f"spark_gbdt.{folder}." for folders in LAYERS[:-1] for folder in folders)
    importers = {file for file, module in imports() if "/" not in file and module.startswith(above)}
    assert importers == {"__init__.py", "__main__.py", "mlflow.py"}


@pytest.mark.parametrize(
    ("library", "places"),
    [
        ("pyspark", ("spark/", "cli/")),
        ("cupy", ("cuda/", "collective/nccl.py")),
        ("pylibcudf", ("cuda/",)),
        ("numba", ("cpu/",)),
    ],
)
def test_a_large_library_is_imported_in_its_places(library, places):
    importers = {file for file, module in imports() if module.split(".")[0] == library}
    assert importers and all(file.startswith(places) for file in importers)
