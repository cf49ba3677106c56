"""Damages model files past their checksum, and checks those that still load. `scripts/fuzz_model.py` uses this too."""

import copy
import hashlib
import json
import math
import struct
from contextlib import suppress

import numpy as np
import pyarrow as pa
import scipy.sparse

from spark_gbdt import Booster, DataError, ModelFileError, SettingError, train
from spark_gbdt.ensemble.file_format import _ARRAYS, _PREFIX, CHECKSUM_BYTES, SIGNATURE, VERSION
from spark_gbdt.params.objectives import OBJECTIVES
from tests.formula_tables import SALES, sales_table

_ROWS = 11  # a group of eight for the CPU's kernel, and some single ones
_WIDEST_SCORED = 4096
_ON_CPU = {"device": "cpu", "num_threads": 1}
_INTEGERS = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 3, 31, 32, 255, 2**16, 2**24, 2**24 + 1, 2**31 - 1, 2**63 - 1]
_FLOATS = [0.0, -0.0, 1e-45, 0.5, 1.0, 1.5, -1.0, 1e30, 3e38, -3e38, math.inf, -math.inf, math.nan]
_JSON = [None, True, False, "", "a", "\ud800", "date", "timestamp", "string", "integer", [], {}, [[]], 2**70]


def seed_models():
    """Small ones of every kind, by name."""
    random, rows = np.random.default_rng(0), 400
    x, (shop, item, kind) = random.normal(size=rows), random.integers(0, [[9], [9], [6]], (3, rows))
    shop[:6], item[-6:] = np.arange(20, 26), np.arange(20, 26) // 2 * 2  # values that are kept as hashes
    score = x + 3 * ((shop + item) % 2) + kind % 3
    columns = {
        "x": np.where(x > 1.5, np.nan, x),
        "slots": pa.array(random.normal(size=(rows, 2)).tolist()),
        "day": pa.array(kind.astype(np.int32), pa.date32()),
        "shop": [f"é{code}" for code in shop],
        "item": item,
        "kind": pa.array([f"k{code}" for code in kind], mask=kind == 0),
        "score": np.abs(score),
        "late": score > 2.5,
        "band": np.digitize(score, [1.5, 3.5]),
        "name": np.array(["a", "b", "c", "d"])[np.digitize(score, [1, 2.5, 4])],
        "both": pa.array(np.column_stack([x > 0, kind > 2]).tolist()),
        "offset": x / 9,
        "query": shop,
        "id": 2**60 + (100 * x).astype(np.int64),
        "time": pa.array(1_700_000_000 + shop, pa.timestamp("s", "Asia/Tokyo")),
        "price": [f"{value:.3f}" for value in score],
        "blank": pa.nulls(rows),
        "arrival": 1.7e9 + score,
        "weight": 0.5 + kind,
    }
    table, numbers = pa.table(columns), ["x", "slots", "day"]
    combined = {"features": ["x", "shop", "item"], "categorical": ["item"], "category_encoding": "statistics"}

    def fitted(label, data=table, **arguments):
        return train(data, label, **{"features": ["x", "kind"], "max_iter": 2, "max_depth": 2} | arguments, **_ON_CPU)

    models = {
        "categories": fitted("late", features=["kind", "item", "x"], categorical=["item"], metrics=["logloss"]),
        "combinations": fitted("score", **combined),
        "oblivious": fitted("late", grow_policy="oblivious", max_depth=3),
        "leafwise": fitted("band", features=numbers, objective="softmax", grow_policy="leafwise", max_leaves=3),
        "vector leaves": fitted("name", vector_leaves=True),
        "several labels": fitted("both", objective="logistic"),
        "quantiles": fitted("score", features=numbers, objective="quantile", quantile_probabilities=[0.1, 0.9]),
        "forest": fitted("name", boosting_type="forest"),
        "huber": fitted("score", objective="huber"),
        "tweedie": fitted("score", objective="tweedie", offset="offset"),
        "ranking": fitted("band", query="query"),
        "borders": fitted("score", features=["id", "time"], max_depth=4, monotone_constraints={"id": 1}),
        "origins": fitted("arrival", objective="gamma", weight="weight", column_encodings={"kind": "sets"}),
        "text": fitted("late", features=["price", "blank"]),
        "formulas": fitted(**SALES, data=sales_table(600), derive_features=True, max_iter=4),
        "sparse": fitted(score, scipy.sparse.csr_array(np.column_stack([columns["x"], kind])), features=None),
    }
    grown = pa.table(columns | {"item": item - 1})
    return models | {"recoded": fitted("score", grown, **combined, initial_model=models["combinations"])}


def sealed(body):
    return body + hashlib.sha256(body).digest()


def body_of(booster):
    return booster.to_bytes()[:-CHECKSUM_BYTES]


def parts_of(body):
    """The header without its list of arrays, and the named arrays."""
    end = _PREFIX.size + _PREFIX.unpack_from(body)[2]
    header, arrays = json.loads(body[_PREFIX.size : end]), []
    for described in header.pop("arrays"):
        name, shape = described["name"], described["shape"]
        arrays.append([name, np.frombuffer(body, _ARRAYS[name][0], math.prod(shape), end).reshape(shape).copy()])
        end += arrays[-1][1].nbytes
    return header, arrays


def joined(header, arrays):
    described = [{"name": name, "shape": list(array.shape)} for name, array in arrays]
    text = json.dumps({"arrays": described} | header, separators=(",", ":")).encode()
    return _PREFIX.pack(SIGNATURE, VERSION, len(text)) + text + b"".join(array.tobytes() for _, array in arrays)


def mutated(body, random):
    """`random` is a `random.Random`. Most changes keep the parts' lengths true, so that the checks are reached."""
    try:
        header, arrays = parts_of(body)
        for _ in range(random.choice([1, 1, 1, 2, 4])):
            random.choice([_change_json, _change_json, _change_value, _change_value, _change_shape])(
                header, arrays, random
            )
        if random.random() < 0.1:  # the header then lies about the arrays
            header["arrays"] = [{"name": name, "shape": list(array.shape)} for name, array in arrays]
            _change_json(header["arrays"], arrays, random)
        body = joined(header, arrays)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, struct.error):
        return _with_other_bytes(body, random)  # an earlier change has left no parts to tell apart
    return _with_other_bytes(body, random) if random.random() < 0.1 else body


def _with_other_bytes(body, random):
    first, count = random.randrange(len(body) + 1), random.choice([1, 4, 8])
    return body[:first] + random.randbytes(count) + body[first + random.choice([0, count, count, len(body)]) :]


def _places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def _change_json(header, _, random):
    places = list(_places(header))
    node, key = random.choice(places)
    other, other_key = random.choice(places)
    old, way = node[key], random.random()
    if way < 0.1:
        del node[key]
    elif way < 0.2 and isinstance(old, list):
        node[key] = random.choice([old[::-1], old + old[-1:], old[1:], old * 2])
    elif way < 0.35:
        node[key] = copy.deepcopy(other[other_key])
    elif way < 0.55:
        node[key] = copy.deepcopy(random.choice(_JSON))
    else:
        alike = {bool: [True, False], float: _FLOATS, str: [*OBJECTIVES, "x", "kind", "slots[0]"]}.get(
            type(old), _INTEGERS
        )
        node[key] = old + random.choice([-1, 1]) if type(old) is int and way < 0.8 else random.choice(alike)


def _change_value(_, arrays, random):
    values = random.choice([array for _, array in arrays if array.size]).reshape(-1)
    odd = np.array(random.choice(_FLOATS if values.dtype.kind in "fc" else _INTEGERS)).astype(values.dtype)
    at, step = random.randrange(len(values)), np.array(random.choice([-2, -1, 1, 2])).astype(values.dtype)
    with np.errstate(all="ignore"):
        new = random.choice([odd, odd, values[at] + step, values[random.randrange(len(values))]])
    values[at : at + random.choice([1, 1, 1, 2, len(values)])] = new


def _change_shape(_, arrays, random):
    """Of one array, or of all that have a length in common, such as those by node."""
    chosen = random.choice(arrays)
    axis = random.randrange(chosen[1].ndim)
    old = chosen[1].shape[axis]
    new = random.choice([0, 1, max(old - 1, 0), old + 1, old // 2, 2 * old])
    for named in arrays if random.random() < 0.5 else [chosen]:
        shape = list(named[1].shape)
        if shape[axis : axis + 1] == [old]:
            shape[axis] = new
            named[1] = np.resize(named[1], shape)


def check_file(data, trains=False):
    """Whether it loads. Raises if loading fails in any way but the right one, or if the model is not safe to use."""
    try:
        booster = Booster.from_bytes(data)
    except ModelFileError:
        return False
    contents = booster._contents
    _check_packed(booster._compiled.packed, contents)
    assert Booster.from_bytes(booster.to_bytes()).fingerprint() == booster.fingerprint()
    if contents.width > _WIDEST_SCORED:
        return True
    assert not np.isnan(list(booster.feature_importance().values())).any()
    offset = None if contents.offset is None else np.zeros(_ROWS)
    for rows in _rows_for(contents):
        with suppress(DataError):  # such as string categories in an array, which no table can have
            for rounds in (None, 1):
                assert np.isfinite(booster.predict(rows, offset=offset, num_trees=rounds, **_ON_CPU)).all()
            if trains and isinstance(rows, pa.Table):
                _train_from(booster, rows, offset)
    return True


def _check_packed(packed, contents):
    """All that the kernels of prediction take on trust."""
    steps, nodes = packed.nodes, np.arange(len(packed.nodes))
    assert packed.values.shape[0] == len(nodes) and len(packed.base_margins) % packed.values.shape[1] == 0
    assert len(packed.base_margins) <= 65_535  # a CUDA grid's height
    assert np.all((steps["feature"] >= 0) & (steps["feature"] < contents.width))
    is_split = steps["left"] > nodes
    assert np.all(steps["left"][is_split] + 1 < len(nodes))
    leaves = steps[~is_split]
    assert np.all((leaves["left"] + 1 == nodes[~is_split]) & (leaves["route"] == 0) & (leaves["threshold"] == -np.inf))
    assert np.all(steps["route"] >= 0)
    for step in steps[steps["route"] > 1]:
        unseen = len(contents.schema.categories[int(step["feature"])])
        assert (int(step["route"]) >> 1) - 1 + (unseen >> 5) < len(packed.category_bits)
    ends = [*packed.roots[1:].tolist(), len(nodes)]
    for root, end, depth in zip(packed.roots.tolist(), ends, packed.depths.tolist(), strict=True):
        assert 0 <= root < end and (not packed.is_oblivious or end - root == 2 ** (depth + 1) - 1)
        level = np.array([root])
        for _ in range(depth):
            left = steps["left"][level[is_split[level]]]
            level = np.concatenate([left, left + 1])
            assert np.all(level < end)
        assert not is_split[level].any()


def _rows_for(contents):
    """A sparse matrix and a table. Both have known, unseen and missing values."""
    schema, numbers = contents.schema, [None, -math.inf, math.inf, 0, 1, -1, 2, 3, 0.5, 1e30, -0.25]
    by_feature = [numbers] * len(schema.feature_names)
    for feature, table in schema.categories.items():
        known = [table.values[row * 5 % len(table.values)].as_py() for row in range(_ROWS - 3) if len(table.values)]
        others = ["new", "~"] if table.is_text else [-7, 2**40]
        by_feature[feature] = (known + [None, *others] * _ROWS)[:_ROWS]
    if not any(table.is_text for table in schema.categories.values()):
        yield scipy.sparse.csr_array(np.array(by_feature, np.float64).T)
    columns = {}
    try:
        for column, span in schema.spans():
            slot_values = by_feature[span.start : span.stop]
            if column.time:
                kind = pa.date32() if column.time == "date" else pa.timestamp("s")
                columns[column.name] = pa.array(range(_ROWS), kind)
            else:
                columns[column.name] = pa.array(
                    slot_values[0] if column.slots is None else list(zip(*slot_values, strict=True))
                )
        rows = pa.table(columns)
    except (pa.ArrowException, UnicodeError):  # no table fits this schema
        return
    yield rows


def _train_from(booster, table, offset):
    contents, rows = booster._contents, np.arange(_ROWS)
    outputs = len(contents.forest.base_margins)
    if outputs > 1 and contents.objective not in ("softmax", "quantile"):
        label = (rows[:, None] + np.arange(outputs)) % 2
    else:
        label = pa.array([contents.classes[row % len(contents.classes)] for row in rows] if contents.classes else rows)
    shared = {"features": booster.input_columns, "offset": offset, "initial_model": booster, **_ON_CPU}
    shared |= {"query": rows // 4} if contents.objective in ("lambdarank", "pairwise") else {}
    shared |= {"boosting_type": "forest"} if contents.is_average else {}
    for way in ({"refit": True}, {"max_iter": 1, "max_depth": 2}):
        with suppress(DataError, SettingError):
            Booster.from_bytes(train(table, label, **shared, **way).to_bytes())
