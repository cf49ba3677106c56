"""The README repeats a few figures of the benchmarks and lists the pages, so it must follow both."""

import re

import pytest

from tests.manual import ROOT


def read_section(page, heading):
    return (ROOT / page).read_text("utf-8").split(f"# {heading}\n")[1].split("\n#")[0]


def read_column(heading, name, row=""):
    """Return a column of the first table under this heading of the benchmarks, for the rows that begin with `row`."""
    table = re.search(r"(?m)(^\|.*\n)+", read_section("docs/reference/benchmarks.md", heading))[0]
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [float(cells[header.index(name)]) for cells in rows if re.match(row, " ".join(cells).strip())]


def test_the_headline_figures_are_those_of_the_benchmarks_to_two_digits():
    oblivious = read_column("On the GPU", "Ratio", r"\w+, oblivious")
    on_cpu = read_column("On the CPU", "Ratio")
    on_lake = [
        ("spark-gbdt", "First fit"),
        ("xgboost.spark", r"First fit \d"),
        ("spark-gbdt", "First `transform`"),
        ("xgboost.spark", r"First `transform` [\d.]+ \d"),
        ("spark-gbdt", "Second fit"),
        ("spark-gbdt", "lake Spark alone"),
    ]
    measured = [
        *(read_column("With a GPU", library, step)[0] for library, step in on_lake),
        *read_column("With a GPU", "Ratio", "Second fit, with direct read"),
        *read_column("On the GPU", "Ratio", "higgs, 9.9M x 28"),
        *read_column("Rows and memory", "Seconds", "A billion x 13"),
        min(oblivious),
        max(oblivious),
        *read_column("Objectives, ranking and validation", "Ratio", "LambdaMART"),
        min(on_cpu),
        max(on_cpu),
    ]
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    quoted = re.findall(r"\d[\d.]*(?= s\b| times\b| to [\d.]+ times\b)", readme)
    assert [float(figure) for figure in quoted] == [float(f"{figure:.2g}") for figure in measured]


@pytest.mark.parametrize("folder", sorted(path.name for path in (ROOT / "docs").iterdir() if path.is_dir()))
def test_each_folder_of_the_manual_has_a_table_of_its_pages(folder):
    title = folder.replace("-", " ").capitalize()
    table = read_section("README.md", "Documentation").split(f"| {title} | Topic |")[1].split("\n\n")[0]
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", table, re.MULTILINE)
    assert sorted(ROOT / page for page in listed) == sorted((ROOT / "docs" / folder).glob("*.md"))
