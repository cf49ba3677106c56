"""The JVM gives the bits of `Booster.predict` for stored models, and for random ones that no fit would grow."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt import Booster, train
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.model.booster import contents_of
from tests.formula_tables import awkward_model
from tests.samples.stored import FOLDERS, expected_of, rows_of
from tests.spark.scoring.support import assert_scores_as_booster, assert_scores_single_rows_as_booster, model_of

pytestmark = pytest.mark.spark

TINY = np.finfo(np.float32).tiny
NUMBERS = np.array([-np.inf, -3e38, -1.5, -TINY, -1e-40, -0.0, 0.0, 1e-40, TINY, 0.1, 1, 3e38, np.inf], np.float32)
WORDS = sorted(["", "a", "é", "東京", *(f"{'long ' * length}{length}" for length in range(70))])
IDS = [-(2**63), *range(-3, 60), 2**63 - 1]
# The objective, its outputs, and other fields of the model.
KINDS = [
    ("squared", 1, {}),
    ("squared", 3, {"origins": (1e12, -3.25, 0.0), "offset": "offset"}),
    ("squared", 1, {"is_average": True}),
    ("poisson", 1, {"offset": "offset"}),
    ("gamma", 1, {"origins": (20.5,)}),
    ("poisson", 1, {"origins": (-3.5,), "offset": "offset"}),
    ("quantile", 3, {"parameters": (0.1, 0.6, 0.9)}),
    ("logistic", 1, {"classes": [0, 1], "offset": "offset"}),
    ("logistic", 1, {"classes": [True, False]}),
    ("logistic", 1, {"classes": [1, 0], "is_average": True}),
    ("logistic", 3, {"classes": [0, 1, 2]}),
    ("softmax", 5, {"classes": list("abcde")}),
    ("softmax", 11, {"classes": list(range(11))}),
    ("softmax", 3, {"classes": [0, 1, 2], "is_average": True}),
    ("lambdarank", 1, {}),
]


def random_schema(random):
    columns = (InputColumn("x"), InputColumn("slots", "vector", 4), InputColumn("word"), InputColumn("id"))
    tables = {5: CategoryTable(pa.array(WORDS, pa.large_string())), 6: CategoryTable(pa.array(IDS))}
    hashed = {feature: table.with_hashes_for(random.random(len(table)) < 0.4)[0] for feature, table in tables.items()}
    return FeatureSchema(columns).with_categories(hashed)


def random_tree(random, schema, leaves, is_deep):
    """The features, left children and category lists by node. A deep tree mostly splits its newest leaves."""
    features, lefts, lists, open_leaves = [-1], [0], [[]], [0]
    for _ in range(leaves - 1):
        node = open_leaves.pop(-random.integers(1, 3) if is_deep and len(open_leaves) > 1 else 0)
        features[node], lefts[node] = random.choice([0, 1, 2, 4, 5, 6]), len(features)
        if features[node] in schema.categories:
            size = len(schema.categories[features[node]])
            lists[node] = np.sort(random.choice(size, random.integers(1, size), replace=False))
        open_leaves += [len(features), len(features) + 1]
        features, lefts, lists = [*features, -1, -1], [*lefts, 0, 0], [*lists, [], []]
    return features, lefts, lists


def random_model(random, objective, outputs, fields):
    schema, rounds, width = random_schema(random), random.integers(1, 30), random.choice([1, outputs])
    largest, is_deep = random.choice([2, 8, 70, 256]), random.random() < 0.5
    trees = [
        random_tree(random, schema, random.integers(1, largest + 1), is_deep) for _ in range(rounds * outputs // width)
    ]
    features, lefts, lists = ([item for tree in trees for item in tree[part]] for part in range(3))
    nodes, scale = len(features), 1 / rounds if fields.get("is_average") else random.choice([1e-39, 0.3, 30])
    forest = TreeEnsemble(
        base_margins=random.normal(0, scale, outputs).astype(np.float32),
        tree_sizes=np.array([len(tree[0]) for tree in trees], np.int32),
        features=np.array(features, np.int32),
        thresholds=random.choice(NUMBERS, nodes),
        missing_goes_left=random.integers(0, 2, nodes, np.uint8),
        left_children=np.array(lefts, np.int32),
        category_counts=np.array(list(map(len, lists)), np.int32),
        values=random.normal(scale / 4, scale, (nodes, width)).astype(np.float32),
        gains=np.ones(nodes),
        covers=np.ones(nodes),
        categories=np.concatenate(lists).astype(np.int32),
    )
    model = model_of(Booster(replace(ModelContents(objective, None, schema, forest), **fields)))
    if "classes" in fields and random.random() < 0.5:
        model.set(model.thresholds, [0, *random.random(len(fields["classes"]) - 1)][:: random.choice([1, -1])])
    return model.setNumTreesToUse(int(random.integers(0, rounds + 1))) if random.random() < 0.3 else model


@pytest.fixture(scope="module")
def rows(spark):
    random, count = np.random.default_rng(0), 600
    numbers = [*NUMBERS, *np.nextafter(NUMBERS, 0), np.nan, None]

    def draw(values, size=count):
        return [values[at] for at in random.integers(0, len(values), size)]

    table = pa.table(
        {
            "x": pa.array(draw(numbers), pa.float32()),
            "slots": pa.array([draw(numbers, 4) if row % 20 else None for row in range(count)], pa.list_(pa.float32())),
            "word": draw([*WORDS, None, None, "unseen", "long " * 30]),
            "id": draw([*IDS, None, None, 1000]),
            "offset": draw([0.0, 1e-40, -0.1, 2.5, 1e9 + 0.5]),
        }
    ).take(np.repeat(np.arange(count), 1 + (random.random(count) < 0.1)))  # a repeated row is not walked again
    return spark.createDataFrame(table).coalesce(1).localCheckpoint(), table


@pytest.fixture
def use_kernels(spark):
    yield partial(spark.conf.set, "spark.gbdt.testing.kernels")
    spark.conf.unset("spark.gbdt.testing.kernels")


def list_kernels(spark):
    return ["scalar"] if spark.version.startswith("3.") else ["scalar", "vector"]


@pytest.mark.parametrize("seed", range(3 * len(KINDS)))
def test_a_random_model(spark, rows, seed, use_kernels, capsys):
    model = random_model(np.random.default_rng(seed), *KINDS[seed % len(KINDS)])
    for kernels in list_kernels(spark):
        use_kernels(kernels)
        assert_scores_as_booster(model, *rows)
    assert_scores_single_rows_as_booster(model, *rows, capsys)


def test_formulas_of_awkward_values(spark, use_kernels, capsys):
    booster, table = awkward_model()
    model, frame = model_of(booster), spark.createDataFrame(table).coalesce(1).localCheckpoint()
    for kernels in list_kernels(spark):
        use_kernels(kernels)
        assert_scores_as_booster(model, frame, table)
    assert_scores_single_rows_as_booster(model, frame, table, capsys)
    assert_scores_as_booster(model.setNumTreesToUse(200), frame, table)


def test_values_around_many_thresholds_of_any_spread(spark, use_kernels):
    random, count = np.random.default_rng(0), 1500
    normal = random.normal(size=(6, count)).astype(np.float32)
    spreads = [normal[0], np.exp(9 * normal[1]), normal[2] * 1e-37, normal[3] * 5e37, 1e6 + normal[4], 1 / normal[5]]
    table = pa.table({f"x{number}": values for number, values in enumerate(spreads)})
    booster = train(table, random.normal(size=count), max_iter=40, max_depth=8, min_child_weight=0, device="cpu")
    forest = contents_of(booster).forest
    at = [random.choice(forest.thresholds[forest.features == feature], count) for feature in range(6)]
    around = np.nextafter(at, np.float32(at) + random.choice(np.float32([-np.inf, 0, np.inf]), normal.shape))
    table = pa.table(list(around), names=table.column_names)
    frame = spark.createDataFrame(table).coalesce(1)
    for kernels in list_kernels(spark):
        use_kernels(kernels)
        assert_scores_as_booster(model_of(booster), frame, table)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_stored_models(spark, folder):
    table = rows_of(folder)
    frame = spark.read.parquet(str(folder / "rows.parquet"))
    for name in expected_of(folder)["boosters"]:
        if name.startswith("models/"):
            assert_scores_as_booster(model_of(Booster.load(folder / name)), frame, table)
