"""Seeded tables, and the cases of the parity tests. Every feature of the library belongs in PARITY_CASES."""

from collections import UserDict
from functools import cache, partial

import numpy as np
import pyarrow as pa

from spark_gbdt import train
from tests.formula_tables import SALES, sales_table


def mixed_table(rows=3000, seed=0):
    """Every kind of feature, with missing values that carry signal, and a label for each objective."""
    random = np.random.default_rng(seed)
    normal, skewed = random.normal(size=rows), random.lognormal(0, 3, rows)
    level, flag = random.integers(0, 12, rows), random.random(rows) < 0.3
    city, shop = random.integers(0, 9, rows), random.zipf(1.15, rows) % 600
    slots = random.normal(size=(rows, 3)) * (random.random((rows, 3)) < 0.6)
    absent = random.random((3, rows)) < 0.15
    signal = np.where(absent[0], 1.5, normal) + np.sin(level) + flag * slots[:, 0] + (city % 3 == 1) + 0.7 * (shop % 2)
    signal += np.tanh(skewed) - absent[1] + 0.5 * random.normal(size=rows)
    cities = np.array(["Zürich", "東京", "a b", "", "Oslo", "oslo", "Łódź", "x,y", "'; --"])
    return pa.table(
        {
            "normal": pa.array(normal, mask=absent[0]),
            "skewed": np.where(absent[2], np.nan, skewed).astype(np.float32),
            "level": level.astype(np.int32),
            "flag": flag,
            "city": pa.array(cities[city], mask=absent[1]),
            "shop": shop + 2**40,
            "slots": pa.array(list(slots)),
            "weight": random.exponential(size=rows) * (random.random(rows) < 0.9),
            "amount": signal,
            "late": (signal > 2).astype(np.int32),
            "grade": np.array(["low", "middle", "high", "top"])[np.digitize(signal, [0.5, 2, 3.5])],
        }
    )


def wide_table(rows=1500, columns=70, seed=1):
    random = np.random.default_rng(seed)
    values = random.normal(size=(columns, rows)).astype(np.float32)
    values[::5] = values[::5] > 0.5
    label = values[1] * values[33] + np.abs(values[69]) + values[35] + 0.3 * random.normal(size=rows)
    return pa.table({f"x{number}": column for number, column in enumerate(values)} | {"amount": label})


def extreme_table(rows=1200, seed=2):
    """Values at the ends of float32, and a label that the features give away, so that margins saturate."""
    random = np.random.default_rng(seed)
    ends = np.array([-np.inf, -3e38, -1e-30, -1e-40, -0.0, 0.0, 1e-40, 1e-30, 3e38, np.inf, np.nan], np.float32)
    choice, other = random.integers(0, len(ends), rows), random.normal(size=rows)
    return pa.table(
        {
            "ends": ends[choice],
            "other": other,
            "constant": np.ones(rows),
            "nothing": pa.nulls(rows, pa.float64()),
            "late": (choice > 6) ^ (other > 0),
            "grade": (choice > 6).astype(np.int64) + 2 * (other > 0),
            "tiny": (other + choice) * 2e-38,
            "weight": 10.0 ** random.uniform(-30, 3, rows),
        }
    )


def id_table(rows=4000, seed=4):
    """Ids of several sizes, with nulls. The label depends on two of them alone, and on a pair and a triple."""
    random = np.random.default_rng(seed)
    user, item, store = random.zipf(1.2, rows) % 1500, random.zipf(1.1, rows) % 90, random.integers(0, 12, rows)
    kind, hour = random.integers(0, 3, rows), random.integers(0, 6, rows)
    signal = random.normal(size=1500)[user] + random.normal(size=(90, 12))[item, store] + (kind == 1)
    signal += random.normal(size=(90, 12, 6))[item, store, hour] + 0.3 * random.normal(size=rows)
    return pa.table(
        {
            "user": pa.array([f"üser {number}" for number in user], mask=random.random(rows) < 0.05),
            "item": pa.array(item - 2**50, mask=random.random(rows) < 0.05),
            "store": store,
            "kind": np.array(["x", "y", "z"])[kind],
            "hour": hour.astype(np.int8),
            "noise": random.normal(size=rows).round(),
            "day": pa.array(random.integers(19_000, 19_060, rows).astype(np.int32)).cast(pa.date32()),
            "weight": random.exponential(size=rows) * (random.random(rows) < 0.9),
            "amount": signal,
            "late": signal > 0.5,
            "grade": signal.argsort().argsort() * 20 // rows,
        }
    )


def text_table(rows=1500, seed=6):
    """A table as `spark.read.csv` gives it: all strings. Some are amounts or times, and some are codes."""
    random = np.random.default_rng(seed)
    price, area, user = random.uniform(0, 2000, rows), random.integers(20, 900, rows), random.integers(0, 150, rows)
    postcode, hours = random.integers(0, 40, rows), random.integers(0, 9000, rows)
    amount = price / 500 + area / 200 + random.normal(size=150)[user] + postcode % 2 + hours / 4000
    columns = {
        "price": np.where(random.random(rows) < 0.1, "NA", [f"{value:.2f}".replace(".", ",") for value in price]),
        "area": area,
        "user": user,
        "postcode": [f"{code * 250:05}" for code in postcode],
        "seen": np.datetime64("2024-01-01T00:00") + hours * np.timedelta64(1, "h"),
        "amount": amount + 0.1 * random.normal(size=rows),
    }
    return pa.table({name: np.asarray(values).astype(str) for name, values in columns.items()})


def copied_table(rows=1200, is_joined=False, seed=6):
    """The rows with label 1 are there four times, with jitter. If it `is_joined`, all are, with another `z` each."""
    random = np.random.default_rng(seed)
    (x, z), shop = random.normal(size=(2, rows)), random.integers(0, 300, rows)
    label = x + z + 2 * (shop % 2) + random.logistic(size=rows) > 3
    columns = {"x": x, "z": z, "label": label, "weight": random.exponential(size=rows)}
    ids = {"id": np.arange(rows), "shop": shop, "kind": random.integers(0, 12, rows)}
    sources = np.repeat(np.arange(rows), np.where(label | is_joined, 4, 1))
    columns = {name: item[sources] for name, item in (columns | {name: ids[name].astype(str) for name in ids}).items()}
    for name, spread in ({"z": 9} if is_joined else {"x": 0.03, "z": 0.03}).items():
        columns[name] = columns[name] + random.normal(0, spread, len(sources))
    return pa.table(columns)


def interpolated_table(rows=1500, seed=6, z_scale=1, cluster_rows=1):
    """As after SMOTE-NC, three new rows lie between each row with label 1 and its neighbours, whose shops they take."""
    random = np.random.default_rng(seed)
    numbers, shop, kind = random.normal(size=(rows, 2)), random.integers(0, 300, rows), random.integers(0, 12, rows)
    numbers[:, 1] *= z_scale
    label = numbers.sum(axis=1) + 2 * (shop % 2) + random.logistic(size=rows) > 3
    rare = np.flatnonzero(label)
    if cluster_rows > 1:  # the real rows with label 1 then come in clusters, each with one kind and nearly one place
        first = rare[np.arange(len(rare)) // cluster_rows]
        numbers[rare], kind[rare] = numbers[first] + random.normal(0, 0.1, (len(rare), 2)), kind[first]
    nearest = rare[((numbers[rare, None] - numbers[rare]) ** 2).sum(axis=2).argsort(axis=1)]
    partners, shops, kinds = np.take_along_axis(nearest, random.integers(1, 6, (len(rare), 9)), 1).T.reshape(3, -1)
    starts = numbers[np.tile(rare, 3)]
    x, z = np.vstack([numbers, starts + random.random((len(starts), 1)) * (numbers[partners] - starts)]).T
    ids = {"shop": np.append(shop, shop[shops]).astype(str), "kind": np.append(kind, kind[kinds]).astype(str)}
    return pa.table({"x": x, "z": z, "label": np.append(label, label[partners]), **ids})


def balanced_table():
    """`interpolated_table` with whole numbers and equally large classes, as imbalanced-learn leaves integer columns."""
    table = interpolated_table(rows=2000)
    labels = table["label"].to_numpy()
    rows = [np.flatnonzero(labels == label)[: min(np.bincount(labels))] for label in (0, 1)]
    whole = {name: (table[name].to_numpy() * 16).astype(np.int32) for name in ("x", "z")}
    return pa.table({**whole, "shop": table["shop"], "label": labels}).take(np.concatenate(rows))


def clustered_table(rows=2400, seed=6):
    """The third of the rows with label 1 come in clusters of about eight, each with one shop and nearly one `x`."""
    random = np.random.default_rng(seed)
    x, shop, label = random.normal(size=rows), random.integers(0, 150, rows), np.arange(rows) < rows // 3
    first = random.integers(0, rows // 24, rows // 3)
    x[label], shop[label] = x[first] + random.normal(0, 0.02, len(first)), shop[first]
    return pa.table({"x": x, "shop": np.char.add("s", shop.astype(str)), "label": label})


def grouped_table(rows=1500, size=5, jitter=0.05, seed=6):
    """Each owner has `size` rows around one point, which share its label and the noise in its amount."""
    random, owners = np.random.default_rng(seed), np.arange(rows) // size
    centres = random.normal(size=(8, rows // size))
    signal = (centres[0] + random.logistic(size=rows // size))[owners]
    numbers = {f"x{index}": item[owners] + random.normal(0, jitter, rows) for index, item in enumerate(centres)}
    return pa.table(numbers | {"owner": owners, "label": signal > 0, "amount": signal + random.normal(0, 0.3, rows)})


def modelling_table(rows=3000, seed=5):
    """`mixed_table` with a label for each further objective, and the columns that have other roles."""
    table, random = mixed_table(rows, seed), np.random.default_rng(seed + 1)
    signal, exposure = table["amount"].to_numpy(), np.log(random.uniform(0.1, 2, rows))
    counts = random.poisson(np.exp(0.4 * signal + exposure))
    targets = np.column_stack([signal, table["level"].to_numpy() / 3 - signal, random.normal(size=rows)])
    queries = random.zipf(1.4, rows) % 150
    columns = {
        "exposure": exposure,
        "claims": counts,
        "cost": counts * random.gamma(2, 50, rows),
        "size": random.gamma(2, np.exp(0.4 * signal)),
        "targets": pa.array(list(targets)),
        "tags": pa.array(list(targets > 1)),
        "relevance": np.digitize(signal, [1.5, 2.5, 3.5]),
        "query": [f"query {number}" for number in queries],
        "held": random.random(rows) < 0.2,
        "held_query": queries % 4 == 2,
    }
    return pa.table({name: table[name] for name in table.column_names} | columns)


def digits_table(rows=3000, seed=6):
    """Features whose values float32 would merge, on each of which the label depends."""
    random = np.random.default_rng(seed)
    day, second, level, fraction = (
        random.integers(1, 29, rows),
        random.integers(0, 5000, rows),
        *random.random((2, rows)),
    )
    user, absent = random.integers(0, 40, rows), random.random((2, rows)) < 0.1
    signal = (day % 7 > 4) * ~absent[0] + (second // 500 % 2) + np.sin(9 * level) + (user % 2) * ~absent[1] + fraction
    return pa.table(
        {
            "day": np.where(absent[0], 0, 20240100 + day),
            "time": pa.array(1_709_294_400_000_000 + second * 10_000, pa.timestamp("us", "UTC")),
            "level": level - 1e9,
            "user": pa.array(user + np.where(user < 20, 2**62, -(2**60)), mask=absent[1]),
            "pair": pa.array(list(np.column_stack([random.normal(size=rows), fraction + 1e8]))),
            "weight": random.exponential(size=rows) * (random.random(rows) < 0.9),
            "held": random.random(rows) < 0.2,
            "amount": signal + 0.1 * random.normal(size=rows),
        }
    )


def vectors(matrix, is_sparse):
    """Spark's Vector, as it arrives in Arrow."""
    kind = [("type", pa.int8()), ("size", pa.int32()), ("indices", pa.list_(pa.int32()))]
    rows = [
        {"type": 0, "size": len(row), "indices": np.flatnonzero(row), "values": row[row != 0]}
        if is_sparse(number)
        else {"type": 1, "values": row}
        for number, row in enumerate(matrix.astype(float))
    ]
    return pa.array(rows, pa.struct([*kind, ("values", pa.list_(pa.float64()))]))


def dense_values(value):
    """Those of a Vector that has come out of a table as a dict. Anything else stays."""
    if not isinstance(value, dict):
        return value
    if value["type"]:
        return value["values"]
    values = np.zeros(value["size"])
    values[value["indices"]] = value["values"]
    return values


def sparse_values(rows, features, seed=3):
    """Features from dense to empty, of both signs and with missing values. 3 and 4 suit categories."""
    random = np.random.default_rng(seed)
    present = random.random((rows, features)) < np.minimum(1, 1.5 / (1 + np.arange(features)) ** 1.1 + 3 / features)
    present[:, 3:5], present[:, -5:] = random.random((rows, 2)) < 0.1, False
    matrix = random.normal(0.5, size=(rows, features))
    matrix[:, 3], matrix[:, 4], matrix[:, 20:40] = random.integers(1, 5, rows), random.integers(-2, 3, rows), 1
    matrix = np.where(present, np.where(random.random(matrix.shape) < 0.03, np.nan, matrix), 0)
    effects = random.normal(size=features) * (np.arange(features) < 150)
    label = np.nan_to_num(matrix, nan=2) @ effects + 9 * (matrix[:, 3] == 2) - 9 * (matrix[:, 4] == 1)
    return matrix, label + 0.3 * random.normal(size=rows)


def sparse_table(rows, features):
    matrix, label = sparse_values(rows, features)
    others = mixed_table(rows).select(["shop", "weight"])
    return others.append_column("terms", vectors(matrix, lambda row: True)).append_column("amount", [label])


MIXED = {"features": ["normal", "skewed", "level", "flag", "city", "shop", "slots"], "categorical": ["shop"]}
GROUPED = {"features": [f"x{number}" for number in range(8)], "label": "label", "objective": "logistic"}
DIGITS = {"features": ["day", "time", "level", "user", "pair"], "label": "amount", "objective": "squared"}
_EXTREME = {"features": ["ends", "other", "constant", "nothing"], "reg_lambda": 0, "min_child_weight": 0}
_REGULARISED = {"reg_lambda": 3, "reg_alpha": 0.5, "min_info_gain": 0.2, "max_delta_step": 0.8, "min_child_weight": 2}
_SPARSE = {"features": ["shop", "terms"], "categorical": ["shop", "terms[3]"], "label": "amount"}
_SPARSE |= {"objective": "squared", "max_iter": 4}
_mixed, _wide, _extreme, _sparse = mixed_table(), wide_table(), extreme_table(), sparse_table(1500, 300)
_gaps = np.where(np.arange(3000)[:, None] % 8, np.tile(_mixed["slots"].to_pylist(), 6), np.nan)
_LATE = MIXED | {"label": "late", "objective": "logistic", "max_iter": 5}
_GRADE = MIXED | {"label": "grade", "objective": "softmax", "weight": "weight", "max_iter": 2}
_WIDE = {"features": _wide.column_names[:-1], "label": "amount", "objective": "squared", "max_iter": 3}
_ids = id_table()
IDS = {"features": ["user", "item", "store", "kind", "hour", "noise"], "categorical": ["item", "store", "hour"]}
_AMOUNT_BY_IDS = IDS | {"label": "amount", "objective": "squared", "max_iter": 4}
_copied = copied_table()
_joined = copied_table(is_joined=True)
_COPIES = {"features": ["x", "z", "id", "shop", "kind"], "label": "label", "objective": "logistic", "max_iter": 4}
_ORDERED = {"boosting_type": "ordered", "grow_policy": "oblivious", "max_depth": 4}

_modelling = modelling_table()
_MODEL = MIXED | {"max_iter": 4, "max_depth": 4}
_RANK = _MODEL | {"label": "relevance", "query": "query", "validation": "held_query"}
_CONSTRAINED = {
    "monotone_constraints": {"normal": 1, "level": -1, "slots[0]": 1},
    "interaction_constraints": [["normal", "level", "shop"], ["level", "slots", "city"]],
}

FRESH_CASES = {
    "quantiles": (
        _modelling,
        _MODEL
        | {"label": "amount", "objective": "quantile", "quantile_probabilities": [0.1, 0.5, 0.8], "weight": "weight"}
        | {"validation": "held", "metrics": ["pinball", "mae", "wape"], "offset": "exposure", "max_iter": 2},
    ),
    "absolute, ordered": (_modelling, _MODEL | _ORDERED | {"label": "amount", "objective": "absolute", "max_iter": 2}),
    "huber": (
        _modelling,
        _MODEL | {"label": "targets", "objective": "huber", "metrics": ["huber", "rmse"], "max_iter": 2},
    ),
    "poisson": (
        _modelling,
        _MODEL
        | {
            "label": "claims",
            "objective": "poisson",
            "offset": "exposure",
            "validation": "held",
            "min_child_weight": 5,
        },
    ),
    "gamma": (
        _modelling,
        _MODEL
        | _CONSTRAINED
        | {
            "label": "size",
            "objective": "gamma",
            "grow_policy": "leafwise",
            "max_leaves": 12,
            "metrics": ["gamma_deviance"],
        },
    ),
    "tweedie": (
        _modelling,
        _MODEL
        | _CONSTRAINED
        | {
            "label": "cost",
            "objective": "tweedie",
            "grow_policy": "oblivious",
            "weight": "weight",
            "validation": "held",
        },
    ),
    "early stopping": (
        _modelling,
        _MODEL
        | {
            "label": "late",
            "objective": "logistic",
            "offset": "exposure",
            "validation": "held",
            "class_weights": "balanced",
            "positive_label": 0,
        }
        | {
            "metrics": ["auc", "pr_auc", "logloss", "error"],
            "early_stopping_rounds": 2,
            "step_size": 1,
            "max_iter": 50,
            "leaf_estimation_iterations": 2,
        },
    ),
    "lambdarank": (
        _modelling,
        _RANK | {"objective": "lambdarank", "metrics": ["ndcg@5", "map"], "weight": "weight", "min_child_weight": 0.1},
    ),
    "pairwise": (_modelling, _RANK | _ORDERED | {"objective": "pairwise", "offset": "exposure", "max_iter": 3}),
    "vector leaves": (
        _modelling,
        _GRADE
        | {
            "vector_leaves": True,
            "validation": "held",
            "metrics": ["logloss", "auc", "error"],
            "sampling_method": "mvs",
        },
    ),
    "many labels": (
        _modelling,
        _MODEL
        | _ORDERED
        | {"label": "tags", "objective": "logistic", "vector_leaves": True, "metrics": ["logloss"], "max_iter": 2},
    ),
    "constrained forest": (
        _modelling,
        _MODEL
        | _CONSTRAINED
        | {
            "label": "targets",
            "objective": "squared",
            "boosting_type": "forest",
            "vector_leaves": True,
            "metrics": ["mse"],
            "bin_borders": {"skewed": [0.5, 1, 8]},
        },
    ),
    "sparse and validated": (
        _sparse.append_column("held", [np.arange(1500) % 5 == 0]).append_column("query", [np.arange(1500) % 70]),
        _SPARSE
        | {
            "objective": "pairwise",
            "query": "query",
            "validation": "held",
            "metrics": ["map"],
            "monotone_constraints": {"terms[1]": 1},
        },
    ),
    "logistic": (_mixed, MIXED | {"label": "late", "objective": "logistic", "max_iter": 8}),
    "softmax": (_mixed, MIXED | {"label": "grade", "objective": "softmax", "weight": "weight", "max_iter": 4}),
    "regularised": (
        _mixed,
        MIXED | _REGULARISED | {"label": "amount", "objective": "squared", "weight": "weight", "max_iter": 6},
    ),
    "counted rows": (
        _mixed,
        MIXED | {"label": "late", "objective": "logistic", "min_instances_per_node": 25, "max_bins": 16, "max_iter": 5},
    ),
    "exact borders": (
        digits_table(),
        DIGITS | {"weight": "weight", "validation": "held", "subsampling_rate": 0.8, "max_iter": 4},
    ),
    "no depth limit": (_mixed, MIXED | {"label": "amount", "objective": "squared", "max_depth": 0, "max_iter": 2}),
    "wide": (
        _wide,
        _WIDE | {"max_depth": 8},
    ),
    "missing only in validation rows": (
        pa.table({"slots": list(_gaps), "amount": _mixed["amount"], "held": np.arange(3000) % 4 == 0}),
        {"features": ["slots"], "label": "amount", "validation": "held", "objective": "squared", "max_iter": 4},
    ),
    "sparse": (_sparse, _SPARSE | {"min_instances_per_node": 3, "max_depth": 7}),
    "wide and sparse": (sparse_table(1000, 4500), _SPARSE | {"weight": "weight", "max_bins": 8, "max_depth": 5}),
    "leaf-wise": (_mixed, _LATE | {"grow_policy": "leafwise", "max_leaves": 21, "colsample_by_node": 0.7}),
    "oblivious": (
        _mixed,
        _GRADE | _REGULARISED | {"grow_policy": "oblivious", "random_strength": 2, "colsample_by_level": 0.6},
    ),
    "oblivious, rebuilt": (
        _wide,
        _WIDE
        | {"grow_policy": "oblivious", "score_function": "l2", "max_memory_in_mb": 1, "sampling_method": "bayesian"},
    ),
    "leaf-wise, rebuilt": (_wide, _WIDE | {"grow_policy": "leafwise", "max_memory_in_mb": 2, "max_bins": 1024}),
    "ordered": (_mixed, _LATE | _ORDERED | {"leaf_estimation_iterations": 3, "sampling_method": "mvs"}),
    "ordered and sparse": (_sparse, _SPARSE | _ORDERED | {"colsample_by_tree": 0.5, "subsampling_rate": 0.8}),
    "Newton steps": (_mixed, _GRADE | {"leaf_estimation_iterations": 4, "reg_alpha": 0.1, "sampling_method": "goss"}),
    "forest": (_mixed, _GRADE | {"boosting_type": "forest", "max_depth": 9, "min_instances_per_node": 2}),
    "stored as text": (
        text_table(),
        {
            "features": ["price", "area", "user", "postcode", "seen"],
            "label": "amount",
            "objective": "squared",
            "max_iter": 3,
        },
    ),
    "packed bins": (_wide, _WIDE | {"max_bins": 15, "min_instances_per_node": 4}),
    "packed and drawn": (_wide, _WIDE | {"max_bins": 3, "colsample_by_tree": 0.6, "colsample_by_level": 0.8}),
    "63 bins": (_wide, _WIDE | {"max_bins": 63, "colsample_by_tree": 0.2, "subsampling_rate": 0.5}),
    "repeated rows": (
        _mixed.take(np.arange(3000) % 150),
        _LATE | {"sampling_method": "poisson", "subsampling_rate": 0.3, "seed": -7},
    ),
    "combinations": (_ids, _AMOUNT_BY_IDS | {"weight": "weight"}),
    "statistics in time": (
        _ids.take(np.arange(5000) % 4000),
        IDS | {"label": "late", "objective": "logistic", "time": "day", "subsampling_rate": 0.8, "max_iter": 4},
    ),
    "oversampled in time": (
        _copied.append_column("at", [np.arange(len(_copied)) * 7 % 1000]),
        _COPIES | {"time": "at", "weight": "weight"},
    ),
    "near copies": (_copied, _COPIES | {"features": ["x", "z", "shop"]}),
    "interpolated rows": (interpolated_table(), _COPIES | {"features": ["x", "z", "shop", "kind"]}),
    "interpolated rows with one number": (interpolated_table(z_scale=0), _COPIES | {"features": ["x", "shop", "kind"]}),
    "interpolated clusters": (interpolated_table(cluster_rows=8), _COPIES | {"features": ["x", "z", "shop", "kind"]}),
    "interpolated whole numbers": (balanced_table(), _COPIES | {"features": ["x", "z", "shop"]}),
    "duplicates in groups": (_joined.take(np.arange(2 * len(_joined)) // 2), _COPIES),
    "real clusters": (clustered_table(), _COPIES | {"features": ["x", "shop"]}),
    "joined rows": (_joined, _COPIES),
    "statistics of many classes": (
        _ids,
        IDS | {"label": "grade", "objective": "softmax", "max_iter": 1, "max_depth": 3, "grow_policy": "leafwise"},
    ),
    "rare values": (
        _ids.append_column("ticket", [np.arange(len(_ids)).astype(str)]),  # of which no value is kept
        _AMOUNT_BY_IDS
        | _ORDERED
        | {"features": [*IDS["features"], "ticket"], "max_categories": 70, "max_combination_entries": 500},
    ),
    "chosen encodings": (
        _ids,
        _AMOUNT_BY_IDS | {"column_encodings": {"user": "sets", "item": "one_hot", "kind": "statistics"}},
    ),
    "exportable": (
        _ids.append_column("tiny", [_ids["noise"].to_numpy() * 6e-36]),
        _AMOUNT_BY_IDS | {"features": ["user", "item", "store", "hour", "tiny"], "exportable_to": "lightgbm"},
    ),
    "derived features": (sales_table(zone="UTC"), SALES | {"derive_features": True, "max_iter": 6, "max_depth": 4}),
    "saturated logistic": (
        _extreme,
        _EXTREME | {"label": "late", "objective": "logistic", "step_size": 1, "max_depth": 4, "max_iter": 70},
    ),
    "saturated softmax": (
        _extreme,
        _EXTREME | {"label": "grade", "objective": "softmax", "weight": "weight", "step_size": 1, "max_iter": 20},
    ),
    "subnormal gradients": (_extreme, _EXTREME | {"label": "tiny", "objective": "squared", "max_iter": 10}),
}


@cache
def _from_model(case, **changes):
    """Starts from a model of other rows, which knows some values that these lack, and lacks some that they have."""
    table, arguments = FRESH_CASES[case]
    initial = train(table.slice(0, table.num_rows // 2), **arguments, device="cpu")
    return table.slice(table.num_rows // 3), arguments | {"initial_model": initial} | changes


def large_label_table(rows=1500):
    """Labels that float32 would blur: a time after a departure, a reading near 1e9, and two targets near 1e7."""
    table = modelling_table(rows)
    amount, departure = table["amount"].to_numpy(), 1.7e9 + np.random.default_rng(0).uniform(0, 3e7, rows)
    columns = {"departure": departure, "arrival": departure + 60 * amount, "reading": 1e9 + amount}
    hours = 1.0 + np.arange(rows) % 7
    columns |= {"usage": (1e9 + amount) * hours, "log_hours": np.log(hours).round(12)}
    columns["readings"] = pa.array(list(np.column_stack([amount + 1e7, table["level"].to_numpy() - 3e8])))
    return pa.table({name: table[name] for name in table.column_names} | columns)


_large = large_label_table()
_ARRIVAL = _MODEL | {"label": "arrival", "validation": "held", "metrics": ["rmse", "wape"], "max_iter": 2}


@cache
def _refit_large_labels():
    arguments = _ARRIVAL | {"label": "readings", "objective": "squared", "vector_leaves": True}
    initial = train(_large.slice(0, 700), **arguments, device="cpu")
    return _large.slice(500), arguments | {"initial_model": initial, "refit": True, "refit_decay": 0.3}


def _without_rounds(arguments):
    return {name: value for name, value in arguments.items() if name != "max_iter"}


_CHOSEN = MIXED | {"step_size": 0.5}  # so that the trials are short
_BAG = MIXED | {"quality": "best", "step_size": 1, "derive_features": False}


def _continue_and_choose():
    table, arguments = _from_model("logistic", step_size=0.5)
    return table, _without_rounds(arguments)


class _Cases(UserDict):
    """Some are functions, so that importing this module trains nothing."""

    def __getitem__(self, name):
        case = self.data[name]
        return case() if callable(case) else case


def heavy_bin_problem(rows, columns):
    """Half of each column is one value, and a fifth of the rows weigh so much that two overflow 32 bits."""
    random = np.random.default_rng(0)
    matrix = random.standard_normal((rows, columns), np.float32).clip(0)
    label = matrix[:, 0] - matrix[:, 1] * matrix[:, -1] + random.normal(size=rows)
    return matrix, {
        "label": label,
        "weight": np.where(random.random(rows) < 0.2, 1e5, 1),
        "max_iter": 2,
        "max_depth": 7,
    }


PARITY_CASES = _Cases(
    FRESH_CASES
    | {
        "continued": partial(_from_model, "combinations"),
        "chosen, by groups": (_modelling, _CHOSEN | {"label": "amount", "objective": "squared", "group": "query"}),
        "chosen classes": (
            _mixed.slice(0, 1500),
            _CHOSEN | {"label": "grade", "objective": "softmax", "weight": "weight"},
        ),
        "chosen, in time": (_ids, IDS | {"label": "late", "objective": "logistic", "time": "day", "step_size": 0.5}),
        "chosen, sparse": (_sparse, _without_rounds(_SPARSE) | {"step_size": 1, "validation_fraction": 0.5}),
        "chosen, copies": (_copied, _without_rounds(_COPIES) | {"features": ["x", "z"], "step_size": 0.5}),
        "chosen, hidden groups": (  # with more rows than the sample for copies takes
            grouped_table(10_000),
            GROUPED | {"step_size": 0.5, "max_depth": 3},
        ),
        "chosen, targets": (
            _modelling.slice(0, 1200),
            _CHOSEN | {"label": "targets", "objective": "huber", "max_depth": 3},
        ),
        "bag": (
            _mixed.slice(0, 1000),
            _BAG | {"label": "amount", "objective": "squared", "metrics": ["mae"], "validation_fraction": 0.5},
        ),
        "bag of classes": (
            _modelling.slice(0, 1000),
            _BAG | {"label": "grade", "objective": "softmax", "validation": "held", "early_stopping_rounds": 2},
        ),
        "chosen, continued": _continue_and_choose,
        "continued, derived features": partial(_from_model, "derived features"),
        "refitted, derived features": partial(_from_model, "derived features", refit=True),
        "continued, exact borders": partial(_from_model, "exact borders"),
        "large labels and offsets": (_large, _ARRIVAL | {"offset": "departure", "objective": "absolute"}),
        "large labels, gamma": (_large, _ARRIVAL | {"label": "reading", "objective": "gamma", "weight": "weight"}),
        "large rates": (_large, _ARRIVAL | {"label": "usage", "offset": "log_hours", "objective": "poisson"}),
        "large labels, refitted": _refit_large_labels,
        "refitted on seen rows": partial(_from_model, "statistics in time", refit=True),
        "continued, ordered": partial(_from_model, "many labels"),
        "refitted": partial(_from_model, "tweedie", refit=True, refit_decay=0.3),
        "refitted quantiles": partial(_from_model, "quantiles", refit=True),
    }
)
