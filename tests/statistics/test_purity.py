"""SMOTE-NC on integer columns leaves no lines, and must still be told from real clusters."""

import numpy as np
import pyarrow as pa
import pytest

from scripts.benchmarks.copied_rows import balance, draw_rows, to_whole_numbers
from scripts.benchmarks.oversampling import RealClusters
from spark_gbdt import train
from spark_gbdt.statistics.copies import groups, whole_table
from tests.tables import balanced_table


@pytest.fixture
def examine(monkeypatch):
    """Return a function that fits a table, and returns the rule of its copies and its clustered features."""
    results, examine = [], groups.examine
    monkeypatch.setattr(groups, "examine", lambda *args: results.append(examine(*args)) or results[-1])
    return lambda table: train(table, "label", max_iter=1) and results[-1]


def oversample(rows=4000, numbers=2, task="binary", mixes=True):
    random = np.random.default_rng(0)
    return pa.table(balance(to_whole_numbers(draw_rows(rows, task, random), numbers), random, ["town"], mixes))


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table,
        lambda table: table.filter(np.random.default_rng(0).random(len(table)) < 0.8),
        lambda table: table.append_column(
            "gaps", pa.array(np.arange(len(table)) % 20, mask=table["x0"].to_numpy() > 0)
        ),
        lambda table: table.append_column("mostly 0", [np.maximum(table["x1"].to_numpy() - 25, 0)]),
    ],
    ids=["plain", "split afterwards", "with nulls", "with a feature that is mostly 0"],
)
def test_mixed_whole_numbers_are_found(change, examine):
    rule, clustered = examine(change(oversample()))
    assert rule.mixed_class.share == pytest.approx(0.5, abs=0.02)
    assert 4 < rule.mixed_class.relatives < 16  # each row with label 1 has become about ten
    assert not clustered


def test_they_are_found_among_three_classes(examine):
    assert examine(oversample(task="multiclass"))[0].mixed_class


def test_they_are_found_in_a_part_of_a_large_class(examine, monkeypatch):
    monkeypatch.setattr(groups, "_SAMPLE_FACTOR", 48)
    monkeypatch.setattr(whole_table, "_MAX_GATHERED_ROWS", 2000)
    assert examine(oversample(8000))[0].mixed_class


def test_the_table_of_the_parity_tests_is_of_this_kind(examine):
    assert examine(balanced_table())[0].mixed_class
    rule, _ = examine(balanced_table()[437:])  # whose classes have no round ratio
    assert not (rule and rule.mixed_class)


def test_duplicates_are_not_taken_for_mixed_rows(examine):
    rule, clustered = examine(oversample(numbers=3, mixes=False))
    assert rule.is_proven and not rule.mixed_class and not clustered


@pytest.mark.parametrize("share", [0.85, 1.0])
@pytest.mark.parametrize(("numbers", "has_integers"), [(1, False), (1, True), (2, True)])
def test_real_clusters_in_equal_classes_are_not_taken_for_mixed_rows(numbers, has_integers, share, examine):
    clusters = RealClusters(("town",), numbers, spread=0.05, share=share, has_integers=has_integers)
    rule, _ = examine(clusters.draw(10_000, 0, np.random.default_rng(0))[0])
    assert not (rule and rule.mixed_class)


@pytest.mark.parametrize("is_undersampled", [True, False])
def test_rows_of_real_clusters_that_coincide_do_not_hide_the_clusters(is_undersampled, examine):
    clusters = RealClusters(("town",), 2, is_undersampled=is_undersampled, has_integers=True)
    table, _ = clusters.draw(10_000, 0, np.random.default_rng(0))
    assert examine(table)[1] == [table.column_names.index("town")]
