"""A table whose label needs every kind of formula, and a model that splits on formulas of awkward values."""

from functools import cache

import numpy as np
import pyarrow as pa

from spark_gbdt import Booster
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.features.batch_features import TableFeatures
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.formulas.computing import ArrayCalculator
from spark_gbdt.features.formulas.encoder import read_seconds
from spark_gbdt.features.formulas.formula import CALENDAR, OPERATORS, Formula
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.values.time_zones import list_offsets

ZONE = "America/New_York"
SALES = {"features": ["total", "units", "product", "sold", "paid", "born"], "label": "amount", "objective": "squared"}


def sales_table(rows=1500, seed=0, zone=ZONE):
    """The label follows the discount on a product's unit price, the local hour, a wait of seconds and a weekday."""
    random = np.random.default_rng(seed)
    product, units = random.zipf(1.05, rows) % 60, random.integers(1, 9, rows)
    product[:4] = 60 + np.arange(4) // 2  # these are kept as hashes
    price = np.random.default_rng(0).integers(10, 900, 62)[product]
    is_discounted, wait, born = random.random(rows) < 0.3, random.integers(0, 60, rows), random.integers(0, 9000, rows)
    sold = pa.array(random.integers(1_600_000_000, 1_700_000_000, rows) * 10**6, pa.timestamp("us", zone))
    hour = np.array([time.hour for time in sold.to_pylist()])
    amount = 2.0 * is_discounted + (hour == 9) + (hour > 17) + (wait > 30) + (born % 7 == 2)
    return pa.table(
        {
            "total": pa.array(units * (price - is_discounted * price // 8), mask=random.random(rows) < 0.02),
            "units": units,
            "product": pa.array([f"p{number}" for number in product], mask=random.random(rows) < 0.02),
            "sold": sold,
            "paid": pa.array(sold.cast(pa.int64()).to_numpy() + wait * 10**6, sold.type, random.random(rows) < 0.02),
            "born": pa.array(born.astype(np.int32), pa.date32()),
            "amount": amount + 0.1 * random.normal(size=rows),
            "discounted": is_discounted,
            "basket": np.arange(rows) // 15,
        }
    )


@cache
def awkward_model():
    """A booster whose trees each split on one formula at one of its values, and rows for it."""
    random, rows, tiny = np.random.default_rng(0), 400, np.finfo(np.float32).tiny
    numbers = [None, -np.inf, -3e38, -1.5, -1e-40, -0.0, 0.0, tiny, 1e-20, 0.1, 1, 3, 1e20, 3e38, np.inf]
    offsets, words = list_offsets(ZONE), ["a", "b", "c"]
    micros = (random.choice(offsets[0, 1:], rows) * 10**6).astype(np.int64) + random.integers(-1, 2, rows)
    micros[::3] = random.integers(-(10**16), 10**17, len(micros[::3]))
    times = {name: pa.array(values, pa.timestamp("us", ZONE), random.random(rows) < 0.1) for name, values in
             {"start": micros, "end": micros + random.integers(0, 9, rows)}.items()}  # fmt: skip
    table = pa.table(
        {
            "x": pa.array(random.choice(numbers, rows).tolist(), pa.float32()),
            "slots": pa.array(random.choice(numbers, (rows, 3)).tolist(), pa.list_(pa.float32())),
            "word": random.choice([*words, "unseen", None], rows).tolist(),
            "day": pa.array(random.integers(-99_000, 900_000, rows, np.int32), pa.date32(), random.random(rows) < 0.1),
        }
        | times
    )
    columns = [InputColumn("x"), InputColumn("slots", "vector", 3), InputColumn("word")]
    columns.append(InputColumn("day", "temporal", time="date"))
    columns += [InputColumn(name, "temporal", time="timestamp", clock="instant", zone=ZONE) for name in times]
    schema = FeatureSchema(tuple(columns)).with_categories({4: CategoryTable(pa.array(words, pa.large_string()))})

    x, slot, day = Formula("number", feature=0), Formula("number", feature=3), Formula("midnight", feature=5)
    start, end = Formula("seconds", feature=6), Formula("seconds", feature=7)
    formulas = [Formula(operator, (x, slot)) for operator in OPERATORS]
    reference = Formula("median", (formulas[0],), 4, np.float32([0, 0.3, np.nan, np.nan, -7]))
    formulas += [Formula("/", (formulas[2], reference)), Formula("-", (x, Formula("*", (slot, reference))))]
    formulas += [Formula("-", (end, start)), Formula("-", (start, day))]
    formulas += [Formula(part, (start,), table=offsets) for part in CALENDAR]
    formulas += [Formula(part, (day,), table=list_offsets("UTC")) for part in CALENDAR[1:]]

    features = TableFeatures(table, table.column_names)
    calculator = ArrayCalculator(features.encode(schema), read_seconds(features, schema, [6, 7]))
    splits = []
    for feature, formula in enumerate(formulas, len(schema.feature_names)):
        values = np.unique(calculator.compute_feature(formula))
        splits += [(feature, value) for value in random.permutation(values[values == values])[:31]]
    trees = len(splits)
    forest = TreeEnsemble(
        base_margins=np.zeros(1, np.float32),
        tree_sizes=np.full(trees, 3, np.int32),
        features=np.array([[feature, -1, -1] for feature, _ in splits], np.int32).ravel(),
        thresholds=np.repeat(np.float32([value for _, value in splits]), 3),
        missing_goes_left=random.integers(0, 2, 3 * trees, np.uint8),
        left_children=np.tile(np.int32([1, 0, 0]), trees),
        category_counts=np.zeros(3 * trees, np.int32),
        values=random.integers(-999, 999, (3 * trees, 1)).astype(np.float32),  # whose sums are exact in any order
        gains=np.ones(3 * trees),
        covers=np.ones(3 * trees),
        categories=np.empty(0, np.int32),
    )
    contents = ModelContents("squared", None, schema, forest, formulas=tuple(formulas))
    return Booster.from_bytes(Booster(contents).to_bytes()), table
