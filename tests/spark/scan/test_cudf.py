"""cuDF and PyArrow give the same rows and the same model. On the CPU a reference takes cuDF's place."""

import random
import sys
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from spark_gbdt.backends.cuda.cudf_source import CudfFallback
from spark_gbdt.features.roles import Roles
from spark_gbdt.io.filesystems import ArrowOpener
from spark_gbdt.parquet import cudf_reader
from spark_gbdt.parquet import decoder as decoder_module
from spark_gbdt.parquet.decoder import Decoder
from spark_gbdt.parquet.expressions import Assembly, Cast, Column, Comparison, Constant, Filter, Logic, Projection
from spark_gbdt.parquet.page_checksums import check_pages
from spark_gbdt.parquet.reader import File, Scan
from tests.spark.scan.decoders import HostTables, compare_decoders, has_failed
from tests.tables import digits_table

TINY = float(np.finfo(np.float32).tiny)
EDGES = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-40, -1e-45, TINY, TINY * (1 - 2**-25), TINY * (1 - 2**-24), 0.1]
# The first of these rounds to another float32 by way of a double than it does directly.
LONGS = [2**60 + 2**36 + 1, 2**53 + 1, 2**63 - 1, -(2**63), 2**24 + 1, -1, 0]
MICROSECONDS = [-1, 0, 999_999, -62_135_596_800 * 10**6, 253_402_300_799_999_999, 1_600_000_064_000_001]
ON_GPU = ["tiny", "short", "whole", "big", "single", "double", "flag", "day", "moment", "clock", "slots", "counts"]
ON_HOST = ["word", "money", "dotted.name"]
# cuDF 26.10 fails on some of these seeds' files, whose pages are tiny or all null. PyArrow must then take them.
FAILING_IN_CUDF = (1, 23, 31)


def hard_values(seed, rows=300, nulls=0.15):
    generator = np.random.default_rng(seed)

    def column(choices, kind, count=rows):
        values = [choices[at] for at in generator.integers(len(choices), size=count)]
        return pa.array(values, kind, mask=generator.random(count) < nulls)

    def arrays(choices, kind, width):
        values = column(choices, kind, rows * width).to_pylist()
        return column([values[at : at + width] for at in range(0, len(values), width)], pa.list_(kind))

    normal = generator.normal(size=40).tolist()
    return pa.table(
        {
            "label": generator.normal(size=rows),
            "weight": generator.integers(3, size=rows),
            "tiny": column(range(-128, 128), pa.int8()),
            "short": column([-(2**15), 2**15 - 1, 5], pa.int16()),
            "whole": column([-(2**31), 2**31 - 1, 2**24 + 1, *range(9)], pa.int32()),
            "big": column(LONGS, pa.int64()),
            "single": column(EDGES + normal, pa.float32()),
            "double": column([*EDGES, 1e-320, 1e300, -3.4028235677973366e38, *normal], pa.float64()),
            "flag": column([True, False], pa.bool_()),
            "day": column([-719_162, -141_428, -1, 18_262, 2_932_896], pa.date32()),
            "moment": column(MICROSECONDS, pa.timestamp("us", "UTC")),
            "clock": column(MICROSECONDS, pa.timestamp("us")),
            "slots": arrays(EDGES + normal, pa.float64(), 19),
            "counts": arrays(range(5), pa.int16(), 2),
            "word": column(["", "a", "東京"], pa.string()),
            "money": column([Decimal("1.25"), Decimal("-3.10")], pa.decimal128(7, 2)),
            "dotted.name": column(normal, pa.float64()),
        }
    )


def written(folder, *tables, **options):
    """A scan of all columns. The last input of its steps is a partition value, the file's number."""
    files = []
    for number, table in enumerate(tables):
        path = folder / f"{number}.parquet"
        pq.write_table(table, path, **options)
        files.append(File(str(path), path.stat().st_size, path.stat().st_mtime_ns // 10**6, (pa.scalar(number),)))
    return Scan(
        ArrowOpener(pyarrow.fs.LocalFileSystem()),
        files,
        tables[0].schema.remove_metadata(),
        [],
        has_modern_calendar=True,
    )


def compare(scan, device, features=ON_GPU + ON_HOST, categorical=(), **options):
    roles = Roles("label", tuple(features), tuple(categorical))
    return compare_decoders(scan, [*scan.schema.names, "part"], roles, device, **options)


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
@pytest.mark.parametrize("pages", ["1.0", "2.0"])
def test_every_type_and_codec(tmp_path, device, codec, pages):
    options = {"compression": codec, "data_page_version": pages, "row_group_size": 128, "write_page_checksum": True}
    (rows, _), decoder = compare(written(tmp_path, hard_values(0), hard_values(1, nulls=0), **options), device)
    assert rows.total() == 600
    if codec not in ("none", "snappy", "zstd"):
        assert decoder.name == "pyarrow" and "codec" in decoder.reason
    else:
        assert (decoder.name, decoder.reason) == ("cudf", "cuDF takes 12 of the 15 feature column(s)")


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(9)
def test_generated_files_and_plans(tmp_path, monkeypatch, device, seed):
    choose = random.Random(seed)
    monkeypatch.setattr(cudf_reader, "_VALUES_AT_ONCE", choose.choice([2000, 2**27]))
    scans = []
    for number in range(choose.randint(1, 4)):
        table = hard_values([seed, number], choose.choice([1, 70, 900]), choose.choice([0, 0.15, 0.9]))
        (tmp_path / str(number)).mkdir()
        scans.append(
            written(
                tmp_path / str(number),
                table,
                table.slice(0, 0),
                choose.choice([table.slice(0, 33), table.select(table.column_names[::-1])]),
                compression=choose.choice(["none", "snappy", "snappy", "zstd", {"single": "gzip"}]),
                use_dictionary=choose.random() < 0.5,
                data_page_version=choose.choice(["1.0", "2.0"]),
                data_page_size=choose.choice([64, 2**20]),
                write_batch_size=choose.choice([7, 1024]),
                row_group_size=choose.choice([50, 1000]),
                write_page_checksum=choose.random() < 0.5,
                write_page_index=choose.random() < 0.5,
                store_schema=choose.random() < 0.5,
            )
        )
    schema = scans[0].schema
    column = {name: Column(at) for at, name in enumerate([*schema.names, "part"])}
    conditions = [
        Comparison(">", column["tiny"], Constant(pa.scalar(-60, pa.int8()))),
        Comparison("<", column["double"], Constant(pa.scalar(0.5))),
        Comparison("=", column["word"], Constant(pa.scalar("a"))),
        Comparison("=", column["part"], Constant(pa.scalar(0))),
        Logic("is_valid", (column["slots"],)),
    ]
    assembled = tuple(Cast(column[name], pa.float64()) for name in choose.sample(ON_GPU[:7], 3))
    derived = {
        "assembled": Assembly(assembled, keeps_invalid=True),
        "rounded_once": Cast(column["big"], pa.float32()),
        "narrowed": Cast(Cast(column["double"], pa.float32()), pa.float64()),
        "again": column["single"],
    }
    features = choose.sample([*ON_GPU, *ON_HOST, "part", *derived], 8)
    names = [*choose.sample(features, 8), "label", "weight"]
    steps = [Filter(condition, False) for condition in choose.sample(conditions, choose.randrange(3))]
    steps.append(Projection(tuple((column | derived)[name] for name in names)))
    scan = replace(scans[0], files=[file for scan in scans for file in scan.files], steps=steps)
    categorical = tuple(name for name in features if name in ("big", "day", "counts") and choose.random() < 0.5)
    roles = Roles("label", tuple(features), categorical, choose.choice([None, "weight"]))
    workers = choose.randint(1, 3)
    decoders = [compare_decoders(scan, names, roles, device, rank, workers)[1] for rank in range(workers)]
    print(*(decoder.reason for decoder in decoders), sep="\n")
    if seed not in FAILING_IN_CUDF:
        assert any(decoder.name == "cudf" for decoder in decoders) and not any(map(has_failed, decoders))


def test_an_empty_row_group_between_others(tmp_path, device):
    table = hard_values(0)
    scan, path = written(tmp_path, table), tmp_path / "0.parquet"
    with pq.ParquetWriter(path, table.schema) as writer:
        for part in (table.slice(0, 0), table.slice(0, 100), table.slice(0, 0), table.slice(100)):
            writer.write_table(part)
    file = replace(scan.files[0], size=path.stat().st_size, modified=path.stat().st_mtime_ns // 10**6)
    (rows, _), decoder = compare(replace(scan, files=[file]), device)
    assert rows.total() == 300 and decoder.name == "cudf"


@pytest.mark.parametrize(
    "options",
    [
        {"use_deprecated_int96_timestamps": True},
        {"coerce_timestamps": "ms", "allow_truncated_timestamps": True},
        {"use_dictionary": False, "column_encoding": {"moment": "DELTA_BINARY_PACKED"}},
    ],
    ids=["int96", "milliseconds", "delta"],
)
def test_other_forms_of_a_timestamp_go_to_pyarrow(tmp_path, device, options):
    table = hard_values(0).select(["label", "single", "moment"])
    table = table.replace_schema_metadata({"org.apache.spark.version": "4.0.0"})
    (rows, _), decoder = compare(written(tmp_path, table, **options), device, ["single", "moment"])
    assert rows.total() == 300 and decoder.reason == "cuDF takes 1 of the 2 feature column(s)"


@pytest.mark.parametrize("name", ["day", "moment"])
def test_old_dates_need_a_known_calendar(tmp_path, device, name):
    table = hard_values(0, nulls=0).sort_by([(name, "descending")])
    scan = replace(written(tmp_path, table), has_modern_calendar=False)
    (result, _), _ = compare(replace(scan, schema=table.select(["label", "tiny", name]).schema), device, ["tiny", name])
    assert result == "refused"


def test_numbers_keep_the_digits_that_the_plans_casts_leave(tmp_path, device):
    table = (
        digits_table(600).rename_columns({"amount": "label"}).select(["label", "day", "time", "level", "user", "pair"])
    )
    scan, double = written(tmp_path, table[:350], table[350:], row_group_size=200), pa.float64()
    outputs = {name: Column(position) for position, name in enumerate(table.column_names)}
    outputs |= {"narrowed": Cast(Cast(Column(3), pa.float32()), double), "widened": Cast(Column(4), double)}
    outputs["assembled"] = Assembly((Cast(Column(1), double), Cast(Column(4), double), Column(3)), keeps_invalid=True)
    steps = [
        Filter(Comparison(">", Column(0), Constant(pa.scalar(1.0))), False),
        Projection((*outputs.values(),)),
    ]
    roles = Roles("label", tuple(outputs)[1:])
    (rows, _), decoder = compare_decoders(replace(scan, steps=steps), list(outputs), roles, device)
    assert decoder.reason == "cuDF takes 8 of the 8 feature column(s)"
    matrix = np.frombuffer(b"".join(rows), np.float32).reshape(len(rows), -1)
    distinct = [len(np.unique(column)) for column in matrix.T]
    assert [distinct[feature] for feature in (0, 3, 6, 7, 8)] == [29, 41, 1, 3, 29] and min(distinct[1:3]) > 400


def test_categories_keep_their_exact_values(tmp_path, device):
    scan = written(tmp_path, hard_values(0))
    _, decoder = compare(scan, device, ["single", "big", "counts", "word"], categorical=["big", "counts[1]"])
    assert decoder.reason == "cuDF takes 1 of the 4 feature column(s)"


@pytest.mark.parametrize("arrays", [[[1.0], [1.0, 2.0, 3.0]], [None, None], [[], []], [[1.0, 2.0], []]], ids=str)
def test_irregular_arrays_give_pyarrows_error(tmp_path, device, arrays):
    table = pa.table({"label": [0.0, 1.0], "slots": pa.array(arrays, pa.list_(pa.float32()))})
    (kind, message), decoder = compare(written(tmp_path, table), device, ["slots"])
    assert kind == "error" and "'slots'" in message and "arrays differ" in decoder.reason


def test_an_assembler_that_must_not_meet_null(tmp_path, device):
    for values, is_refused in (([1.0, 2.0], False), ([1.0, None], True), ([np.nan, 2.0], True)):
        scan = written(tmp_path, pa.table({"label": [0.0, 1.0], "x": values}))
        scan = replace(scan, steps=[Projection((Column(0), Assembly((Column(1), Column(1)), keeps_invalid=False)))])
        (result, _), _ = compare_decoders(scan, ["label", "features"], Roles("label", ("features",)), device)
        assert (result == "refused") == is_refused


def test_a_damaged_page_is_refused(tmp_path, device):
    table = pa.table({"label": np.zeros(9000), "id": np.arange(9000)})
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True, "data_page_size": 999}
    scan, path = written(tmp_path, table, **options), tmp_path / "0.parquet"
    chunk = pq.read_metadata(path).row_group(0).column(1)
    with pytest.raises(CudfFallback, match="not understood"):
        check_pages(pa.BufferReader(b"\xff" * path.stat().st_size), chunk)
    assert compare(scan, device, ["id"])[1].name == "cudf"
    path.write_bytes(path.read_bytes().replace(np.arange(8500, 8502).tobytes(), bytes(16)))
    scan = replace(scan, files=[replace(scan.files[0], modified=path.stat().st_mtime_ns // 10**6)])
    (result, _), decoder = compare(scan, device, ["id"])
    assert result == "refused" and "checksum" in decoder.reason


def test_what_rules_cudf_out_is_reported(tmp_path, monkeypatch, device):
    def reason(scan, **options):
        (rows, _), decoder = compare(scan, device, **options)
        assert rows.total() == 300
        return f"{decoder.name}: {decoder.reason}"

    scan = written(tmp_path, hard_values(0), row_group_size=100)
    assert reason(scan, free_bytes=50_000) == "pyarrow: the rows may not fit in the GPU's memory"
    remote = pyarrow.fs.SubTreeFileSystem("/", pyarrow.fs.LocalFileSystem())
    files = [replace(file, path=file.path.lstrip("/")) for file in scan.files]
    assert reason(Scan(ArrowOpener(remote), files, scan.schema, [], True)) == "pyarrow: the files are in a remote store"
    same = Projection(tuple(map(Column, range(len(scan.schema) + 1))))
    assert (
        reason(replace(scan, steps=[same, Projection((Constant(pa.scalar(1.0)), *same.expressions[1:]))]))
        == "pyarrow: the plan filters or computes after a projection"
    )
    monkeypatch.setattr(cudf_reader, "_VALUES_AT_ONCE", 1)
    monkeypatch.setattr(decoder_module, "free_host_bytes", lambda: 1)
    assert reason(scan).endswith("but PyArrow took some rows whole: the other columns may have to spill")


def test_rows_that_cudf_fails_on_go_to_pyarrow(tmp_path, monkeypatch):
    def fail(*_):
        raise CudfFallback("it is out of memory")

    monkeypatch.setattr(HostTables, "read_row_groups", fail)
    (rows, _), decoder = compare(written(tmp_path, hard_values(0)), "cpu")
    assert rows.total() == 300 and (decoder.name, decoder.reason) == ("pyarrow", "it is out of memory")


def test_a_missing_or_broken_cudf_is_named(monkeypatch):
    monkeypatch.setattr(decoder_module, "find_spec", lambda _: None)
    with pytest.raises(CudfFallback, match="pylibcudf is not installed"):
        Decoder().load_cudf()
    monkeypatch.setattr(decoder_module, "find_spec", lambda _: True)
    monkeypatch.setitem(sys.modules, "spark_gbdt.backends.cuda.cudf_tables", None)
    with pytest.raises(CudfFallback, match="pylibcudf cannot be imported"):
        Decoder().load_cudf()
