"""The rows from which a class was interpolated are told from the new rows, and real rows do not count as either."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from spark_gbdt.statistics.copies.interpolation import find_sources
from spark_gbdt.statistics.copies.pairs import measure_dispersion
from spark_gbdt.utils.arrays import ordered_bits

SOURCES = 400


def draw(rows, features, random, kind):
    points = random.normal(size=(rows, features))
    if kind == "places":  # many rows have the same coordinates, whose offsets are small beside their size
        points[:, :2] = 50 + random.normal(size=(300, 2))[random.integers(0, 300, rows)] / 2
        points[:, 2] = np.minimum(points[:, 2], -0.5)
    if kind == "counts":
        points[:, 0] = (points[:, 0] * 1000).round()
    return points.round(2) if kind == "rounded" else points


def search(rare, common):
    columns = list(ordered_bits(np.vstack([rare, common]).T.astype(np.float32).copy()))
    with ThreadPoolExecutor(1) as pool:
        return find_sources(columns, np.split(np.arange(len(columns[0])), [len(rare)]), pool)


@pytest.mark.parametrize(("features", "kind"), [(2, ""), (8, ""), (2, "rounded"), (3, "counts"), (3, "places")])
def test_many_sources_are_found_and_hardly_any_new_row(features, kind):
    random = np.random.default_rng(0)
    rare = draw(SOURCES, features, random, kind)
    nearest = ((rare[:, None] - rare) ** 2).sum(axis=2).argsort(axis=1)
    starts = np.arange(5 * SOURCES) // 5
    stops = nearest[starts, random.integers(1, 6, len(starts))]
    made = rare[starts] + random.random((len(starts), 1)) * (rare[stops] - rare[starts])
    made[:, 0] = made[:, 0].round() if kind == "counts" else made[:, 0]
    found, other = search(np.vstack([rare, made]), draw(3000, features, random, kind))
    assert other is None and found.are_typical
    assert np.count_nonzero(found.rows < SOURCES) > max(SOURCES / 3, 0.95 * len(found.rows))


@pytest.mark.parametrize("kind", ["plain", "rounded", "places", "multiples", "two rows", "nulls"])
def test_real_rows_have_no_sources(kind):
    points = draw(4000, 3, np.random.default_rng(0), kind)
    if kind == "multiples":  # a price, and the price with one of three rates of tax
        points = np.column_stack([points[:, 0], points[:, 0] * (1.1 + np.arange(4000) % 3 / 10)])
    if kind == "nulls":
        points[:, 1] = np.inf
    assert search(*np.split(points, [2 if kind == "two rows" else 1500])) == [None, None]


@pytest.mark.parametrize("kind", ["equal amounts", "rates", "trends", "curve", "cents"])
def test_real_lines_in_one_class_have_no_sources(kind):
    random = np.random.default_rng(0)
    rare, common = (draw(2000, 2, random, "") for _ in "ab")
    if kind == "equal amounts":  # as when a fraud empties the account
        rare[::2, 1] = rare[::2, 0]
    if kind == "rates":
        rare[:, 1] = rare[:, 0] * random.choice([0.02, 0.03, 0.05], 2000)
    if kind == "trends":  # of 100 customers over 20 months
        rare = np.repeat(rare[:100], 20, axis=0) + np.repeat(rare[-100:], 20, axis=0) * random.random((2000, 1)) / 2
    if kind == "curve":  # which is nearly straight between neighbours
        rare[:, 0] = random.uniform(10, 12, 2000)
        rare[:, 1] = np.log(rare[:, 0])
    if kind == "cents":  # both classes are rounded, but only the denser one lines up by chance
        rare, common = (rare * 1.5).round(2), (common * 50).round(2)
    assert search(rare, common) == [None, None]


@pytest.mark.parametrize("share", [1, 0.1])
def test_the_counts_of_copies_show_how_they_were_made(share):
    random = np.random.default_rng(0)

    def measure(counts):
        rows = np.repeat(np.arange(len(counts)), counts)
        return measure_dispersion([np.arange(1000), rows[random.random(len(rows)) < share]])

    assert measure(np.full(50_000, 5)) < -2.5 < measure(random.poisson(5, 50_000)) < 2.5
    assert measure(random.geometric(0.2, 50_000)) > 2.5


def test_the_dispersion_of_a_very_frequent_row_does_not_overflow():
    assert measure_dispersion([np.append(np.zeros(2_200_000, np.int32), np.arange(2_200_000, dtype=np.int32))]) > 2.5
