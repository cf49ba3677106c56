"""Files with a right checksum and wrong contents."""

import tracemalloc
from random import Random

import numpy as np
import pytest
import scipy.sparse

from spark_gbdt import Booster, ModelFileError
from spark_gbdt.utils.limits import MAX_FEATURES, MAX_OUTPUTS
from tests.ensemble.mutations import body_of, check_file, joined, mutated, parts_of, sealed, seed_models

_BY_NODE = [
    "features",
    "thresholds",
    "missing_goes_left",
    "left_children",
    "category_counts",
    "values",
    "gains",
    "covers",
]


@pytest.fixture(scope="module")
def models():
    return seed_models()


def changed(booster, header=None, **arrays):
    """Each of `arrays` is a function of the old one."""
    original, named = parts_of(body_of(booster))
    named = [(name, np.asarray(arrays.get(name, np.asarray)(array), array.dtype)) for name, array in named]
    return sealed(joined(original | (header or {}), named))


def column(name, slots=None, slot_names=None):
    return {"name": name, "slots": slots, "time": None, "slot_names": slot_names}


def test_the_seeds_are_of_the_kinds_that_they_claim(models):
    assert all(check_file(booster.to_bytes(), trains=True) for booster in models.values())
    assert (
        models["categories"]._compiled.packed.category_bits.any() and models["oblivious"]._compiled.packed.is_oblivious
    )
    assert any(len(statistic.keys) for statistic in models["combinations"]._contents.statistics)
    assert any(statistic.recodes for statistic in models["recoded"]._contents.statistics)
    for name, key in [("borders", "borders"), ("origins", "origins"), ("sparse", "sparse_rows")]:
        assert parts_of(body_of(models[name]))[0][key]
    columns = [*models["borders"]._contents.schema.columns, *models["text"]._contents.schema.columns]
    assert {key for column in columns for key in column.reading} >= {"clock", "text", "empty"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sampled(3)
def test_a_changed_file_is_refused_or_safe_to_use(models, seed):
    random, bodies = Random(seed), list(map(body_of, models.values()))
    loaded = [check_file(sealed(mutated(body, random)), trains=not turn) for turn in range(60) for body in bodies]
    assert 0.05 < np.mean(loaded) < 0.5


def test_every_truncation_and_every_flipped_byte_is_refused(models):
    data = models["combinations"].to_bytes()
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            with pytest.raises(ModelFileError):
                Booster.from_bytes(damaged)


@pytest.mark.parametrize(
    ("model", "header", "arrays", "rule"),
    [
        ("leafwise", {"classes": [0, 1, 7]}, {}, "count from 0"),
        ("leafwise", {"classes": [1, 0, 2]}, {}, "count from 0"),
        ("vector leaves", {"classes": ["a", "a", "b", "c"]}, {}, "classes differ"),
        ("vector leaves", {"classes": ["a", "\ud800", "b", "c"]}, {}, "surrogate"),
        ("several labels", {"classes": ["a", "b"]}, {}, "numbered"),
        ("vector leaves", {}, {"values": lambda array: array[:, :2]}, "one output or all"),
        ("huber", {"parameters": []}, {}, "has its parameters"),
        ("huber", {"parameters": [float("nan")]}, {}, "delta"),
        ("huber", {"average": True}, {}, "forests"),
        ("tweedie", {"parameters": [3.0]}, {}, "variance_power"),
        ("quantiles", {"parameters": [0.1, 1.5]}, {}, "levels ascend"),
        ("ranking", {}, {"base_margins": lambda _: [0, 0]}, "one output"),
        ("huber", {}, {"base_margins": lambda _: np.zeros(MAX_OUTPUTS + 1)}, "10,000 outputs"),
        ("huber", {}, {"values": lambda array: array * 0 + 3e38}, "finite sum"),
        ("huber", {}, {"gains": lambda array: array * np.nan}, "finite sums"),
        (
            "huber",
            {},
            dict.fromkeys([*_BY_NODE, "tree_sizes", "categories"], lambda array: array[:0]),
            "there are trees",
        ),
        ("huber", {"columns": [column("x"), column("x")]}, {}, "differ"),
        ("huber", {"columns": [column("x", 2, "ab")]}, {}, "slots have names"),
        ("huber", {"columns": [column("x", MAX_FEATURES + 1)]}, {}, "16,777,217 features"),
        ("huber", {"columns": [column("x" * 9999, MAX_FEATURES)]}, {}, "characters"),
    ],
)
def test_what_would_mislead_scoring_or_a_later_fit_is_refused(models, model, header, arrays, rule):
    with pytest.raises(ModelFileError, match=rule):
        Booster.from_bytes(changed(models[model], header, **arrays))


def test_there_is_no_version_0(models):
    body = body_of(models["huber"])
    with pytest.raises(ModelFileError, match="version 0"):
        Booster.from_bytes(sealed(body[:8] + b"\0" + body[9:]))


def test_category_bits_past_32_bit_indices_are_refused(models):
    """A file of 10 MB, whose splits would take 4 GB."""
    values, trees = 2**20, 2**15

    def each(*nodes):
        return lambda _: np.tile(nodes, trees)

    header, arrays = parts_of(body_of(models["huber"]))
    header |= {
        "columns": [column("id")],
        "categories": [{"feature": 0, "type": "integer", "salt": "", "screened": True}],
    }
    new = dict.fromkeys(_BY_NODE, each(0, 0, 0)) | {
        "base_margins": np.asarray,
        "tree_sizes": each(3),
        "features": each(0, -1, -1),
        "left_children": each(1, 0, 0),
        "category_counts": each(1, 0, 0),
        "values": lambda _: np.zeros((3 * trees, 1)),
        "categories": each(5),
    }
    arrays = [(name, new[name](array).astype(array.dtype)) for name, array in arrays if name in new]
    arrays += [("integers", np.arange(values, dtype="<i8")), ("hashes", np.empty(0, "<u8"))]
    with pytest.raises(ModelFileError, match=r"categorical splits take 4,295,098,368 bytes"):
        Booster.from_bytes(sealed(joined(header, arrays)))


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_the_slots_that_a_small_file_declares_take_no_memory_to_load(models, peak_bytes):
    wide = Booster.from_bytes(changed(models["quantiles"], {"columns": [column("x", MAX_FEATURES)]}))
    assert wide.fingerprint() and len(wide._compiled.packed.nodes) and f"features={MAX_FEATURES}" in repr(wide)
    assert peak_bytes() < 1 << 20
    scores = wide.predict(scipy.sparse.csr_array((1, MAX_FEATURES)))
    assert np.array_equal(scores, models["quantiles"].predict(np.zeros((1, 4))))


def test_a_huge_file_of_another_kind_is_not_read(tmp_path, peak_bytes):
    with open(tmp_path / "rows.csv", "wb") as file:
        file.truncate(1 << 28)
    with pytest.raises(ModelFileError, match=r"rows\.csv is not a spark-gbdt model"):
        Booster.load(tmp_path / "rows.csv")
    assert peak_bytes() < 1 << 20
