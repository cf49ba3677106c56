"""A table of every type that can be uploaded, and a NumPy stand-in for the kernels, so that a CPU tests all else."""

from decimal import Decimal

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.records import BOOLEANS, DECIMALS, FLOATS, SIGNED, TIMESTAMPS
from spark_gbdt.features.values.columns import read_categories
from spark_gbdt.features.values.exact_numbers import WHOLE_IN_DOUBLE, ExactNumbers
from spark_gbdt.utils.arrays import to_float32

CATEGORICAL = ("id", "hashed id", "small id", "flag id", "day id", "float id", "decimal id", "no id", "slots[1]")
VECTOR = pa.struct(
    {"type": pa.int8(), "size": pa.int32(), "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def every_type(rows, nulls=0.1, seed=0):
    random = np.random.default_rng(seed)

    def column(values, dtype=None):
        return pa.array(values, dtype, mask=random.random(rows) < nulls)

    def whole(dtype):
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, rows, dtype, endpoint=True)

    def decimals(precision, scale, digits):
        texts = ("".join(map(str, row)) for row in random.integers(0, 10, (rows, digits)))
        numbers = [Decimal(f"{random.choice(['', '-'])}{text[random.integers(digits) :]}E-{scale}") for text in texts]
        return column(numbers, pa.decimal128(precision, scale))

    ids, seconds = random.zipf(1.2, rows) % 500, 1_700_000_000 + random.integers(0, 3000, rows)
    extremes = random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-320, 1e300, 0.1, 0.1 + 1e-12], rows)
    words = [f"word {number}" for number in ids]
    vectors = [{"type": 1, "values": [1e9 + number, 0.5, -number]} for number in ids]
    columns = {
        name: column(whole(name)) for name in ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
    }
    columns |= {"bool": column(ids % 2 == 0), "double": column(random.normal(size=rows)), "extremes": column(extremes)}
    columns |= {"float": column(to_float32(extremes)), "half": column(ids.astype(np.float16))}
    columns |= {"ranked": column(ids - 1e9), "ranked long": column(2**60 + ids), "whole double": column(ids * 1.0)}
    columns |= {"price": decimals(10, 2, 4), "wide": decimals(38, 18, 30), "tiny": decimals(38, 38, 38)}
    columns |= {"huge": decimals(38, 0, 38), "date": column((ids - 200).astype(np.int32), pa.date32())}
    for unit, ticks in {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}.items():
        columns[unit] = column(seconds * ticks + random.integers(0, ticks, rows), pa.timestamp(unit, "UTC"))
    columns["old"] = column(-seconds * 10**9 + 1000 * ids, pa.timestamp("ns"))
    columns |= {"word": column(words), "view": column(words, pa.string_view()), "nothing": pa.nulls(rows)}
    columns |= {"coded": column(words).dictionary_encode(), "coded id": column(ids).dictionary_encode()}
    columns["amount"] = column([f"{1e9 + number / 4:.2f}" for number in ids])
    columns |= {"id": column(ids - 100), "hashed id": column(whole("uint64")[ids % rows])}
    columns |= {
        "small id": column(ids.astype(np.int8)),
        "flag id": column(ids > 3),
        "no id": pa.nulls(rows, pa.int64()),
    }
    columns |= {
        "day id": column(ids.astype(np.int32), pa.date32()),
        "float id": column(np.where(ids == 2, np.nan, ids)),
    }
    columns["decimal id"] = column(list(map(Decimal, ids.tolist())), pa.decimal128(9, 0))
    columns["array"] = column([[number / 7, None if number == 1 else 2.0] for number in ids], pa.list_(pa.float32()))
    columns["flags"] = column([[number > 1, True, number > 9] for number in ids.tolist()], pa.list_(pa.bool_(), 3))
    columns |= {"slots": column([[1, number] for number in ids.tolist()]), "vector": column(vectors, VECTOR)}
    label = ids % 3 + (seconds % 500 > 250) + random.random(rows)
    return pa.table(columns | {"label": label, "weight": random.integers(0, 3, rows) / 2})


def _to_arrow(column):
    kind, size, scale = column.type
    if kind == BOOLEANS:
        dtype = pa.bool_()
    elif kind == DECIMALS:
        dtype = pa.decimal128(38, scale)
    elif kind == TIMESTAMPS:
        dtype = pa.timestamp(["s", "ms", "us", "ns"][scale // 3])
    else:
        dtype = pa.from_numpy_dtype(np.dtype(f"{'f' if kind == FLOATS else 'i' if kind == SIGNED else 'u'}{size}"))
    buffers = [None if part is None else pa.py_buffer(part) for part in (column.valid, column.values)]
    return pa.chunked_array([pa.Array.from_buffers(dtype, column.rows * column.width, buffers)])


def _read_doubles(column):
    return ExactNumbers.of_column("", _to_arrow(column)).doubles.reshape(column.rows, column.width)


def _read_integers(column, slot):
    values = read_categories("", _to_arrow(column))
    return (part.to_numpy()[slot :: column.width] for part in (values.fill_null(0), values.is_valid()))


class HostColumns:
    """The plain reference of `ColumnKernels`."""

    def free_bytes(self):
        return 2**33

    def allocate(self, shape, dtype):
        return np.zeros(shape, dtype)

    def copy_in(self, target, *sources):
        data = np.concatenate([source.view(np.uint8) for source in sources])
        target.view(np.uint8)[: len(data)] = data

    def upload(self, array):
        return array.copy()

    def examine(self, columns):
        findings = np.zeros((len(columns), 2), bool)
        for found, column in zip(findings, columns, strict=True):
            doubles, remainders = ExactNumbers.of_column("", _to_arrow(column))
            is_large = column.type.kind not in (FLOATS, TIMESTAMPS) and (abs(doubles) >= WHOLE_IN_DOUBLE).any()
            found[1] = is_large or remainders is not None
            found[0] = found[1] or not np.array_equal(to_float32(doubles), doubles, equal_nan=True)
        return findings

    def write_numbers(self, column, out):
        out[:] = to_float32(_read_doubles(column)).T

    def write_ranks(self, column, slot, borders, below_zero, out):
        doubles = _read_doubles(column)[:, slot]
        out[:] = np.where(np.isnan(doubles), np.nan, borders.searchsorted(doubles, "right") - below_zero)

    def write_codes(self, column, table, out):
        values, is_present = _read_integers(column, 0)
        out[:] = np.where(is_present, np.where(np.isin(values, table), table.searchsorted(values), len(table)), np.nan)

    def forget_tables(self):
        pass

    def write_entries(self, indices, entries, out):
        out[:] = entries[indices]

    def count_indices(self, indices, count, kept):
        return np.bincount(indices if kept is None else indices[kept], minlength=count)

    def read_doubles(self, columns, rows):
        return [_read_doubles(column)[rows] for column in columns]

    def count_distinct(self, parts, as_integers):
        values, weights = [], []
        for column, slot, kept, own_weights in parts:
            if as_integers:
                own, counts = _read_integers(column, slot)
            else:
                own = _read_doubles(column)[:, slot] + 0.0
                counts = ~np.isnan(own)
            counts = counts if kept is None else counts & kept
            values.append(own[counts])
            weights.append((np.ones(len(own), np.int64) if own_weights is None else own_weights)[counts])
        distinct, places = np.unique(np.concatenate(values), return_inverse=True)
        sums = np.zeros(len(distinct), np.int64)
        np.add.at(sums, places, np.concatenate(weights))
        return distinct, sums
