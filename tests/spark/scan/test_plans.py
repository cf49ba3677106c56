"""Which plans are read directly, and that their rows and models are those of the hand-off.

DIRECT_READ_PLANS=2000 lengthens the run of generated plans, and DIRECT_READ_SEED changes them.
"""

import datetime
import os
import random
import shutil
from collections import Counter
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession, functions, types

from spark_gbdt import DataError, GBDTRegressor
from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.jobs.training import describe_fit
from spark_gbdt.parquet.reader import read_share
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.scan.planning import plan_scan
from tests.spark.editions import RELEASE
from tests.spark.support import configured, reads_directly

pytestmark = [pytest.mark.spark, reads_directly]
collates = pytest.mark.since((4, 0), "there are no collations")

PLANS = int(os.environ.get("DIRECT_READ_PLANS", "80"))
SEED = int(os.environ.get("DIRECT_READ_SEED", "0"))
ROWS = 240
DAY = 86_400 * 10**6
WORDS = ["", "a", "A", "a ", "b/c=d", "it's", "50%", "é", "東京", "\uffee", "😀"]
CONSTANTS = {
    "tiny": ["0", "-3", "2Y", "300", "1.5"],
    "whole": ["0", "7", "-20", "3000000000", "2.5D"],
    "big": ["9007199254740993", "9007199254740992", "9007199254740994D"],
    "single": ["0.1F", "0.1", "0.1D", "-1", "0.5F"],
    "odd": ["0D", "-0.0D", "double('nan')", "double('inf')", "1D", "-1D"],
    "money": ["1.25", "0", "-3.10", "0.005"],
    "flag": ["true", "false"],
    "word": ["'" + word.replace("'", "\\'") + "'" for word in WORDS],
    "day": ["date'2020-01-05'", "'2020-01-09'", "date'1500-01-01'"],
    "moment": ["timestamp'2020-01-05 02:00:00'", "timestamp'1800-01-01 00:00:00'", "date'2020-01-07'"],
    "clock": ["timestamp_ntz'2020-01-05 02:00:00'", "timestamp_ntz'2020-01-08 00:00:00'"],
    "nest.inner.depth": ["0", "3"],
    "`dotted.name`": ["0.5D", "-1"],
}
FEATURES = [*CONSTANTS, "slots", "nest.size"]
ZONES = ["UTC", "America/Los_Angeles", "Asia/Kathmandu"]


def every_type(seed, old=False):
    generator = np.random.default_rng(seed)

    def column(values, kind=None):
        return pa.array(list(values), kind, mask=generator.random(ROWS) < 0.15)

    def pick(choices):
        return [choices[at] for at in generator.integers(len(choices), size=ROWS)]

    days = 18_262 + generator.integers(12, size=ROWS) - old * generator.integers(4, size=ROWS) * 70_000
    micros = days * DAY + generator.integers(DAY, size=ROWS)
    return pa.table(
        {
            "label": generator.normal(size=ROWS),
            "tiny": column(generator.integers(-5, 5, ROWS), pa.int8()),
            "whole": column(generator.integers(-30, 30, ROWS), pa.int32()),
            "big": column(2**53 + generator.integers(-2, 4, ROWS)),
            "single": column(pick([0.1, 0.5, -1, 7.038531e-26, 3]), pa.float32()),
            "odd": column(pick([0.0, -0.0, np.nan, np.inf, -np.inf, 1.0, -1.0, 1e-320])),
            "money": column(pick([Decimal("1.25"), Decimal("-3.1"), Decimal(0), Decimal(99)]), pa.decimal128(7, 2)),
            "flag": column(pick([True, False])),
            "word": column(pick(WORDS)),
            "day": column(days.tolist(), pa.date32()),
            "moment": column(micros.tolist(), pa.timestamp("us", "UTC")),
            "clock": column(micros.tolist(), pa.timestamp("us")),
            "slots": column(generator.normal(size=(ROWS, 2)).tolist(), pa.list_(pa.float32())),
            "nest": column(
                {"size": at / 7, "inner": pick([None, {"other": "x", "depth": at % 5}])[0]} for at in range(ROWS)
            ),
            "dotted.name": column(generator.normal(size=ROWS)),
        }
    )


@pytest.fixture(scope="module")
def lake(spark, tmp_path_factory):
    """Folders of the same columns, written in different ways."""
    root = tmp_path_factory.mktemp("lake") / "a b%20;é"

    def by_arrow(name, *tables, **options):
        (root / name).mkdir(parents=True)
        for number, table in enumerate(tables):
            pq.write_table(table, root / name / f"{number}.parquet", row_group_size=50, **options)

    def by_spark(name, source, partitions=(), **settings):
        with configured(spark, {f"parquet.{key}": value for key, value in settings.items()}):
            rows = spark.read.parquet(str(root / source)).coalesce(1)
            rows.write.partitionBy(*partitions).parquet(str(root / name))

    first, second = every_type(0), every_type(1)
    by_arrow("arrow", first, second, first.slice(0, 0))
    by_arrow("arrow_old", every_type(2, old=True))
    by_arrow(
        "arrow_int96",
        first.drop_columns("clock").append_column("clock", first["moment"]),
        flavor=None,
        use_deprecated_int96_timestamps=True,
    )
    coded = second.set_column(8, "word", second["word"].dictionary_encode())
    millis = coded.set_column(10, "moment", coded["moment"].cast(pa.timestamp("ms", "Asia/Tokyo"), safe=False))
    by_arrow("reordered", first, millis.select(millis.column_names[::-1]))
    by_arrow("missing", first, second.drop_columns("whole"))
    by_arrow("narrower", first, second.set_column(2, "whole", second["whole"].cast(pa.int16())))
    by_arrow("other_case", first, second.rename_columns({"single": "SINGLE"}))
    by_spark("spark", "arrow")
    by_spark("spark_old", "arrow_old")
    by_spark("spark_micros", "arrow_old", outputTimestampType="TIMESTAMP_MICROS")
    by_spark("rebased", "arrow", datetimeRebaseModeInWrite="LEGACY", int96RebaseModeInWrite="LEGACY")
    by_spark("rebased_old", "arrow_old", datetimeRebaseModeInWrite="LEGACY", int96RebaseModeInWrite="LEGACY")
    by_spark("legacy_format", "arrow", writeLegacyFormat="true")
    by_spark("by_word", "arrow", ["word"])
    by_spark("by_day", "arrow", ["day"])
    by_spark("by_two", "arrow", ["flag", "money"])
    by_spark("by_single", "arrow", ["single"])
    schema = spark.read.parquet(str(root / "spark")).schema
    return {folder.name: spark.read.schema(schema).parquet(str(folder)) for folder in sorted(root.iterdir())}


def condition(choose, depth=2):
    if depth and choose.random() < 0.5:
        left, right = condition(choose, depth - 1), condition(choose, depth - 1)
        return choose.choice([f"({left} AND {right})", f"({left} OR {right})", f"(NOT {left})"])
    name = choose.choice(list(CONSTANTS))
    constants = CONSTANTS[name]
    match choose.randrange(6):
        case 0:
            return f"({name} IS {choose.choice(['', 'NOT'])} NULL)"
        case 1:
            members = choose.choices([*constants, "NULL"], k=choose.choice([2, 3]))
            if name == "whole":
                members += map(str, range(-12, 12, 2))  # a long list becomes a set
            return f"({name} {choose.choice(['', 'NOT'])} IN ({', '.join(members)}))"
    return f"({name} {choose.choice(['=', '<=>', '!=', '<', '<=', '>', '>='])} {choose.choice(constants)})"


def generated_plan(choose, lake):
    """A frame with a label and features, and the words that describe it."""
    source = choose.choice(list(lake))
    frame, words = lake[source], [source]
    for _ in range(choose.choice([0, 1, 1, 2])):
        words.append(condition(choose))
        frame = frame.where(words[-1])
    features = choose.sample(FEATURES, 5)
    if choose.random() < 0.3:
        cast = choose.choice(["tiny AS long", "big AS float", "odd AS float", "flag AS double", "moment AS date"])
        features.append(f"CAST({cast})")
    frame = frame.selectExpr("label", *(f"{feature} AS f{at}" for at, feature in enumerate(features)))
    step = choose.choice(["limit", "sample", "union", "derive", *["none"] * 14])
    steps = {
        "limit": lambda: frame.orderBy("label").limit(70),
        "sample": lambda: frame.sample(0.5, seed=3),
        "union": lambda: frame.union(frame.where("label > 0")),
        "derive": lambda: frame.withColumn("label", -frame.label),
        "none": lambda: frame,
    }
    return steps[step](), [*words, *features, step]


def generated_settings(choose):
    return {
        "session.timeZone": choose.choice(ZONES),
        "parquet.filterPushdown": choose.choice(["true", "true", "false"]),
        "parquet.datetimeRebaseModeInRead": choose.choice(["CORRECTED", "CORRECTED", "LEGACY"]),
    }


def exact_rows(table):
    """The rows as a multiset, with NaN equal to itself and -0.0 apart from 0.0."""
    columns = [
        column.cast(pa.int32() if column.type == pa.date32() else pa.int64())
        if pa.types.is_temporal(column.type)
        else column
        for column in table.columns
    ]
    return Counter(map(repr, zip(*(column.to_pylist() for column in columns), strict=True)))


def direct_rows(frame, workers=2):
    scan = plan_scan(frame)
    batches = [batch for rank in range(workers) for batch in read_share(scan, frame.columns, rank, workers, threads=2)]
    return exact_rows(pa.Table.from_batches(batches)) if batches else Counter()


def fit(frame, direct_read="auto", **params):
    features = [name for name in frame.columns if name != "label"]
    settings = {"maxIter": 2, "maxDepth": 5, "device": "cpu", "directRead": direct_read}
    return GBDTRegressor(inputCols=features, **settings, **params).fit(frame)


def assert_one_model(frame, way, reason="", **params):
    model = fit(frame, **params)
    assert model.summary.read_way == way and reason in model.summary.read_reason
    assert model.booster.fingerprint() == fit(frame, "never").booster.fingerprint()
    return model


def test_generated_plans_give_sparks_rows_or_are_refused(spark, lake):
    direct = 0
    for number in range(PLANS):
        choose = random.Random(f"rows {SEED} {number}")
        settings = generated_settings(choose)
        with configured(spark, settings):
            frame, words = generated_plan(choose, lake)
            try:
                rows = direct_rows(frame, workers=choose.randint(1, 4))
            except UnsupportedScan as refusal:
                assert "could not be inspected" not in str(refusal)
                continue
            assert rows == exact_rows(frame.toArrow()), (number, words, settings)
            direct += 1
    assert direct > 0.4 * PLANS


def test_generated_plans_give_one_fingerprint(spark, lake):
    def outcome(frame, direct_read):
        try:
            model = fit(frame, direct_read)
        except DataError as error:
            return "no rows" if "no rows" in str(error) else str(error), None
        return model.booster.fingerprint(), model.summary.read_way

    ways = Counter()
    for number in range(PLANS // 7):
        choose = random.Random(f"fits {SEED} {number}")
        settings = generated_settings(choose)
        with configured(spark, settings):
            frame, words = generated_plan(choose, lake)
            result, way = outcome(frame, "auto")
            assert result == outcome(frame, "never")[0], (number, words, settings)
            ways[way] += 1
    assert ways["direct"] >= ways.total() / 3 and ways["general"]


@pytest.mark.parametrize("source", ["arrow", "arrow_old", "reordered", "spark", "spark_old", "rebased", "by_two"])
def test_every_type_is_read_as_spark_reads_it(spark, lake, source):
    with configured(spark, {"session.timeZone": "America/Los_Angeles"}):
        frame = lake[source].withColumnRenamed("dotted.name", "renamed")
        assert direct_rows(frame) == exact_rows(frame.toArrow())


def test_nan_and_zeros_compare_as_in_spark(spark, lake):
    tests = [f"odd {operator} {constant}" for operator in ("=", "<=>", "<", ">=") for constant in CONSTANTS["odd"][:4]]
    frame = lake["arrow"].selectExpr("odd", *(f"{test} AS t{at}" for at, test in enumerate(tests)), "isnan(odd) AS n")
    assert direct_rows(frame) == exact_rows(frame.toArrow())


def test_partitions_are_pruned_by_spark_and_have_its_inferred_values(spark, lake):
    folder = os.path.dirname(os.path.dirname(plan_scan(lake["by_day"]).files[0].path))
    frame = spark.read.parquet(folder).where("dayofmonth(day) < 3").select("label", "day")
    assert {file.partition[0].as_py() for file in plan_scan(frame).files} == {datetime.date(2020, 1, n) for n in (1, 2)}
    assert direct_rows(frame) == exact_rows(frame.toArrow())


def test_a_catalog_table_is_read_directly(spark, lake):
    lake["arrow"].select("label", "whole", "flag").write.partitionBy("flag").saveAsTable("direct_table")
    try:
        for frame in (spark.table("direct_table"), spark.table("direct_table").where("flag AND whole > 0")):
            assert direct_rows(frame) == exact_rows(frame.toArrow())
    finally:
        spark.sql("DROP TABLE direct_table")


@pytest.mark.quick
def test_stored_vectors_and_assembled_ones(spark, lake, tmp_path):
    def assembled(invalid, columns=("tiny", "single", "flag", "big")):
        assembler = VectorAssembler(inputCols=list(columns), outputCol="features", handleInvalid=invalid)
        return assembler.transform(lake["arrow"]).where("whole > -20").select("label", "features")

    assert_one_model(assembled("keep"), "direct")
    assert_one_model(assembled("skip", ["odd", "whole"]), "direct")
    with pytest.raises(UnsupportedScan, match="handleInvalid"):
        direct_rows(assembled("error"))
    assembled("keep", ["flag", "tiny", "odd"]).write.parquet(str(tmp_path / "vectors"))
    assert_one_model(spark.read.parquet(str(tmp_path / "vectors")), "direct")


def test_old_dates_are_left_to_spark_where_it_would_raise(spark, lake):
    with configured(spark, {"parquet.datetimeRebaseModeInRead": "EXCEPTION"}):  # the default of Spark 3.5
        assert direct_rows(lake["arrow"].select("day")).total() == 2 * ROWS
        with pytest.raises(UnsupportedScan, match="old dates"):
            direct_rows(lake["arrow_old"].select("day"))


def test_a_limit_that_push_down_cuts_to_milliseconds(spark, tmp_path):
    pq.write_table(pa.table({"at": pa.array([5], pa.timestamp("ms", "UTC"))}), tmp_path / "0.parquet")
    with configured(spark, {"parquet.filterPushdown": "false"}):
        frame = spark.read.parquet(str(tmp_path)).where("at < timestamp_micros(5500)")
        assert direct_rows(frame).total() == frame.count() == 1
    with pytest.raises(UnsupportedScan, match="within a millisecond"):
        direct_rows(spark.read.parquet(str(tmp_path)).where("at < timestamp_micros(5500)"))


@pytest.mark.parametrize("has_dictionary", ["true", "false"])
def test_int96_timestamps_of_any_age_are_sparks(spark, has_dictionary, tmp_path):
    """PyArrow reads Julian day 0 as 1970, and wraps the instants around 63,000 BC into our era."""
    random, julian_zero = np.random.default_rng(0), -2_440_588 * DAY
    spans = [(julian_zero - 2 * DAY, julian_zero + 2 * DAY), (-23 * 10**17, -18 * 10**17), (-(2**63), 8 * 10**18)]
    micros = [value for span in spans for value in random.integers(*span, 60).tolist()]
    micros += [0, -1, julian_zero, julian_zero - 1, None, -(2**63) + 1] * 200
    frame = spark.createDataFrame([(value,) for value in micros], "micros long").coalesce(1)
    frame = frame.selectExpr("micros", "timestamp_micros(micros) AS at", "struct(timestamp_micros(micros) AS at) AS s")
    frame.write.option("parquet.enable.dictionary", has_dictionary).parquet(str(tmp_path / "rows"))
    stored = spark.read.parquet(str(tmp_path / "rows"))
    expected = stored.selectExpr("micros", "unix_micros(at)", "unix_micros(s.at)").collect()
    scan, names = plan_scan(stored.select("micros", "at", "s.at")), ["micros", "at", "nested"]
    found = pa.Table.from_batches(batch for rank in range(3) for batch in read_share(scan, names, rank, 3, 1))
    assert list(zip(*(column.cast(pa.int64()).to_pylist() for column in found.columns), strict=True)) == expected


def test_a_file_that_fails_hadoops_checksums_is_left_to_spark(spark, tmp_path):
    frame = spark.range(3000, numPartitions=1).selectExpr("cast(id AS double) AS label", "id AS x")
    options = {"compression": "none", "parquet.page.write-checksum.enabled": "false"}
    frame.write.options(**options).parquet(folder := str(tmp_path / "rows"))
    estimator, (file,) = GBDTRegressor(inputCols=["x"], maxIter=1, numWorkers=1), (tmp_path / "rows").glob("*.parquet")
    assert estimator.fit(spark.read.parquet(folder)).summary.read_way == "direct"
    file.write_bytes(file.read_bytes().replace(np.float64(7).tobytes(), np.float64(9).tobytes(), 1))
    with pytest.raises(Exception, match="Checksum error"):
        estimator.fit(spark.read.schema(frame.schema).parquet(folder))
    file.with_name(f".{file.name}.crc").unlink()
    assert estimator.fit(spark.read.parquet(folder)).summary.read_way == "direct"


def test_workers_share_the_rows_evenly(lake):
    model = assert_one_model(lake["spark"].select("label", "word", "day"), "direct", "1 Parquet file", numWorkers=3)
    assert max(model.summary.rows) - min(model.summary.rows) <= 2
    assert "the direct path, because the input is a plain scan" in describe_fit(model)


@pytest.mark.parametrize(
    ("source", "change", "reason"),
    [
        ("arrow", lambda frame: frame.limit(5), "the step"),
        ("arrow", lambda frame: frame.sample(0.5), "the step Sample"),
        ("arrow", lambda frame: frame.union(frame), "several sources"),
        ("arrow", lambda frame: frame.sparkSession.range(3), "the source is a Range"),
        ("arrow", lambda frame: frame.selectExpr("whole + 1"), "the expression Add"),
        ("arrow", lambda frame: frame.selectExpr("CAST(label AS int)"), "casts double to int32"),
        ("arrow", lambda frame: frame.select(array_to_vector("slots")), "the expression"),
        pytest.param(
            "arrow", lambda frame: frame.where("collate(word, 'UTF8_LCASE') = 'a'"), "the plan has", marks=collates
        ),
        ("arrow", lambda frame: frame.where(functions.rand() < 0.5), "the expression Rand"),
        ("arrow", lambda frame: frame.select("label", "_metadata.row_index"), "file metadata"),
        ("arrow", lambda frame: frame.where("odd > 0"), "keeps NaN"),
        ("arrow", lambda frame: frame.where("odd = 0"), "keeps a zero"),
        ("by_day", lambda frame: frame.select("day"), "no column comes from inside"),
        ("by_day", lambda frame: frame.where("day > '2030-01-01'"), "no files"),
        ("missing", lambda frame: frame, "has no column 'whole'"),
        ("narrower", lambda frame: frame, "stores 'whole' as int16"),
        ("other_case", lambda frame: frame, "in another case"),
        ("arrow_int96", lambda frame: frame, "INT96"),
        ("rebased_old", lambda frame: frame.select("day"), "old dates"),
        ("rebased_old", lambda frame: frame.select("moment"), "old dates"),
        ("legacy_format", lambda frame: frame.select("slots"), "stores 'slots'"),
    ],
)
def test_refused_plans(lake, source, change, reason):
    with pytest.raises(UnsupportedScan, match=reason):
        direct_rows(change(lake[source]))


@pytest.fixture
def folder(tmp_path):
    pq.write_table(every_type(0).select(["label", "whole", "word"]), tmp_path / "0.parquet")
    return str(tmp_path)


@collates
def test_a_column_with_a_collation_is_refused(spark, folder):
    with pytest.raises(UnsupportedScan, match="collation"):
        plan_scan(spark.read.schema("word string collate UTF8_LCASE").parquet(folder))


def test_refused_readers_and_settings(spark, folder):
    def refused(frame, reason):
        with pytest.raises(UnsupportedScan, match=reason):
            plan_scan(frame)

    refused(spark.read.option("ignoreCorruptFiles", "true").parquet(folder), "option 'ignore")
    refused(spark.read.text(folder), "TextFileFormat")
    for key in ("files.ignoreCorruptFiles", "files.ignoreMissingFiles"):
        with configured(spark, {key: "true"}):
            refused(spark.read.parquet(folder), key)
    with configured(spark, {"sources.useV1SourceList": ""}):
        refused(spark.read.parquet(folder), "DataSourceV2Relation")
    spark.read.parquet(folder).createOrReplaceTempView("direct_view")
    refused(spark.sql("SELECT * FROM direct_view WHERE whole > (SELECT max(id) FROM range(3))"), "subquery")
    spark.catalog.dropTempView("direct_view")
    cached = spark.read.parquet(folder).cache()
    refused(spark.read.parquet(folder).select("label"), "cached")
    cached.unpersist()


def test_a_streaming_sinks_log_decides_its_files(spark, folder, tmp_path_factory):
    sink = tmp_path_factory.mktemp("sink")
    writer = spark.readStream.schema("label double").parquet(folder).writeStream.trigger(availableNow=True)
    writer.start(str(sink / "rows"), checkpointLocation=str(sink / "checkpoint")).awaitTermination()
    with pytest.raises(UnsupportedScan, match="MetadataLogFileIndex"):
        plan_scan(spark.read.parquet(str(sink / "rows")))


def session_with(spark, *extensions):
    sql = spark._jvm.org.apache.spark.sql
    sessions = (sql.classic if RELEASE >= (4, 0) else sql).SparkSession
    builder = sessions.builder()
    for name in extensions:
        builder = builder.withExtensions(getattr(spark._jvm, name)())
    sessions.clearActiveSession(), sessions.clearDefaultSession()  # Spark 3.5 has no `create`
    try:
        return SparkSession(spark.sparkContext, builder.getOrCreate())
    finally:
        sessions.setActiveSession(spark._jsparkSession), sessions.setDefaultSession(spark._jsparkSession)


def test_an_unknown_extension_is_refused(spark, java_doubles, folder):
    with pytest.raises(UnsupportedScan, match=r"has the extension com\.example\.AccessControl"):
        plan_scan(session_with(spark, "com.example.AccessControl").read.parquet(folder))


def test_field_ids_matter_only_where_spark_reads_by_them(spark, tmp_path):
    stored = pa.schema(pa.field(name, pa.int64(), metadata={"PARQUET:field_id": name[1]}) for name in ("c1", "c2"))
    pq.write_table(pa.table([[1], [2]], schema=stored), tmp_path / "0.parquet")
    swapped = types.StructType().add("c1", "long", metadata={"parquet.field.id": 2})
    assert direct_rows(spark.read.schema(swapped).parquet(str(tmp_path))) == {"(1,)": 1}
    with configured(spark, {"parquet.fieldId.read.enabled": "true"}):
        by_name = spark.read.schema("c1 long").parquet(str(tmp_path))
        assert direct_rows(by_name) == exact_rows(by_name.toArrow())
        by_id = spark.read.schema(swapped).parquet(str(tmp_path))
        assert by_id.first().c1 == 2
        with pytest.raises(UnsupportedScan, match="field ids"):
            plan_scan(by_id)


def test_always_is_an_error_with_the_reason(spark, folder):
    with pytest.raises(DataError, match="directRead is 'always', but the plan has the step Sample"):
        fit(spark.read.parquet(folder).sample(0.5), "always")


def test_files_are_those_of_sparks_listing(spark, folder):
    frame = spark.read.parquet(folder)
    shutil.copy(f"{folder}/0.parquet", f"{folder}/1.parquet")
    assert direct_rows(frame).total() == ROWS
    os.utime(f"{folder}/0.parquet", (0, 0))
    with pytest.raises(UnsupportedScan, match="has changed since Spark listed it"):
        plan_scan(frame)


def test_a_file_that_one_worker_cannot_open_ends_in_the_hand_off(spark, folder, monkeypatch):
    def with_a_lost_file(frame):
        scan = plan_scan(frame)
        return replace(scan, files=[*scan.files, replace(scan.files[0], path=f"{folder}/unmounted.parquet")])

    monkeypatch.setattr(training, "plan_scan", with_a_lost_file)
    frame = spark.read.parquet(folder)
    assert_one_model(frame, "general", f"PyArrow cannot read {folder}/unmounted.parquet", numWorkers=2)
    with pytest.raises(DataError, match="directRead is 'always', but PyArrow cannot read"):
        fit(frame, "always")
