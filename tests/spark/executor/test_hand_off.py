"""The hand-off gives every row to one worker, with the values of Spark's own Arrow writer, and leaves no file."""

import os
import resource
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyspark.ml.functions import array_to_vector
from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import Observation, functions, types

from spark_gbdt import DataError, GBDTRegressor, WorkerError
from spark_gbdt.collective.background import in_background
from spark_gbdt.features.roles import Roles
from spark_gbdt.spark.driver import hand_off, training
from spark_gbdt.spark.runtime.jar import java_class
from tests.spark.cluster.faulty import faulty_worker, kill
from tests.spark.editions import RELEASE, all_settings, cancel_everything
from tests.spark.executor.handed import (
    find_named_files,
    find_nameless_files,
    join_batches,
    open_hand_off,
    read_shards,
    received,
    wait_until_none,
)
from tests.spark.support import SMALL, configured, regressor, train_small

pytestmark = pytest.mark.spark

VALUES = {
    "boolean": "id % 3 = 0",
    "byte": "cast(id % 250 - 125 as byte)",
    "short": "cast(id * 5 - 9000 as short)",
    "int": "hash(id)",
    "long": "xxhash64(id)",
    "repeated": "id % 4 - 2",  # which Parquet stores in a dictionary
    "float": "cast(id / -7 as float)",
    "double": "sqrt(id)",
    "small_decimal": "cast((id - 900) / 8 as decimal(9, 3))",
    "fine_decimal": "cast(cast(xxhash64(id) % 1000000000000000 as decimal(15, 0)) * 1e-15BD as decimal(15, 15))",
    "long_decimal": "cast(hash(id) * 99.1234 as decimal(18, 4))",
    "huge_decimal": "cast(cast(xxhash64(id) as decimal(20, 0)) * 12345678901.5 as decimal(38, 1))",
    "date": "date_from_unix_date(cast(id * 9 - 9000 as int))",
    "instant": "timestamp_micros(id * 1234567890123 - 1000000000000000)",
    "wall_time": "cast(timestamp_micros(id * 987654321) as timestamp_ntz)",
    "text": "repeat(element_at(array('a', 'é', '東京', 'b\\u0000'), cast(id % 4 + 1 as int)), cast(id % 23 as int))",
    "ids": "concat('the same start ', id, ' and the same end')",
    "label": "concat('class ', id % 3)",
    "floats": "array(cast(id as float), if(id % 5 = 0, null, cast(1.5 as float)))",
    "ragged": "array_repeat(cast(id as short), cast(id % 70 as int))",
    "flags": "array(id % 2 = 0, null, true)",
    "decimals": "array(cast(id as decimal(7, 2)), null)",
    "no_text": "cast(null as string)",
}


@pytest.fixture(scope="module")
def typed(spark):
    """Each type twice: with nulls and without."""
    columns = [f"{value} as {name}" for name, value in VALUES.items()]
    columns += [f"if(hash(id, '{name}') % 4 = 0, null, {value}) as some_{name}" for name, value in VALUES.items()]
    return spark.range(2500, numPartitions=2).selectExpr("id", *columns)


def assert_sparks_rows(frame, by_worker):
    found, expected = join_batches(by_worker), frame.toArrow()
    found, expected = found.take(pc.sort_indices(found["id"])), expected.take(pc.sort_indices(expected["id"]))
    assert found.column_names == expected.column_names
    for name in found.column_names:
        is_feature_text = expected[name].type == pa.string() and name != "label"
        assert pa.types.is_dictionary(found[name].type) == is_feature_text
        values = expected[name].to_pylist()
        if pa.types.is_decimal(expected[name].type) and expected[name].type.precision <= 15:
            values = [None if value is None else float(value) for value in values]
        assert found[name].to_pylist() == values, name


@pytest.mark.quick
def test_every_type_of_rows(typed):
    frame = typed.selectExpr("*", "null as nothing", *["collate(text, 'UTF8_LCASE') as collated"] * (RELEASE >= (4, 0)))
    assert_sparks_rows(frame, received(frame, 3))


@pytest.mark.parametrize(("source", "is_off_heap"), [("parquet", False), ("parquet", True), ("orc", False)])
def test_every_type_of_vectors(spark, typed, tmp_path, request, source, is_off_heap):
    typed.write.format(source).partitionBy("some_repeated").save(str(tmp_path / "rows"))
    with configured(spark, {"columnVector.offheap.enabled": str(is_off_heap).lower()}):
        stored = spark.read.format(source).load(str(tmp_path / "rows"))
        frame = stored.select(*reversed(stored.columns), functions.col("int").alias("again"))
        assert_sparks_rows(frame, received(frame, 2))
    if not request.config.getoption("connect"):
        assert is_columnar(frame) and not is_columnar(frame.withColumn("int", -frame["int"]))


def is_columnar(frame):
    plan = frame._jdf.queryExecution().executedPlan()
    return java_class(frame.sparkSession, "handoff.plan.ColumnarPlan").find(plan) is not None


@pytest.mark.parametrize("is_stored", [False, True])
def test_dense_sparse_and_null_vectors(spark, tmp_path, is_stored):
    vectors = [Vectors.dense(1, -2, 3), Vectors.sparse(3, {1: 5}), None, Vectors.sparse(3, {})]
    schema = types.StructType().add("id", "long").add("features", VectorUDT())
    frame = spark.createDataFrame(list(enumerate(vectors * 3)), schema)
    if is_stored:
        frame.write.parquet(str(tmp_path / "rows"))
        frame = spark.read.parquet(str(tmp_path / "rows"))
    rows = join_batches(received(frame)).sort_by("id")["features"].to_pylist()
    assert [row and VectorUDT().deserialize(tuple(row.values())) for row in rows] == vectors * 3


def test_decimals_stay_exact_unless_they_are_numeric_features(spark):
    names = ["amount", "code", "label", "long"]
    frame = spark.range(1).selectExpr(*(f"cast(1 as decimal({15 + (name == 'long')}, 2)) as {name}" for name in names))
    schema = hand_off.describe_blocks(frame.schema, names, Roles("label", tuple(names), categorical=("code",)))
    assert schema.types == [pa.float64(), pa.decimal128(15, 2), pa.decimal128(15, 2), pa.decimal128(16, 2)]


def test_bounded_strings_are_dictionaries_too(spark):
    with configured(
        spark, {"preserveCharVarcharTypeInfo" if RELEASE >= (4, 0) else "legacy.charVarcharAsString": "true"}
    ):
        frame = spark.range(3).selectExpr("cast(id as varchar(4)) as up_to", "cast(id as char(1)) as exactly")
        assert join_batches(received(frame)).to_pydict() == {"up_to": ["0", "1", "2"], "exactly": ["0", "1", "2"]}


@pytest.mark.parametrize(("rows", "partitions"), [(0, 1), (2, 1), (30_001, 1), (3600, 11)])
def test_workers_get_equal_shares(spark, rows, partitions):
    by_worker = received(spark.range(rows, numPartitions=partitions), 3)
    counts = [sum(map(len, batches)) for batches in by_worker]
    assert max(counts) - min(counts) <= 1
    assert sorted(id for batches in by_worker for batch in batches for id in batch["id"].to_pylist()) == [*range(rows)]


def test_a_large_task_writes_bounded_blocks_with_a_dictionary_each(spark):
    frame = spark.range(700_000, numPartitions=1).selectExpr("id", "if(id % 9 = 0, null, concat('user ', id)) as user")
    [batches] = received(frame)
    assert len(batches) > 1 and all(len(batch["user"].dictionary) < len(batch) for batch in batches)
    table = pa.Table.from_batches(batches)
    assert table["user"].cast(pa.string()).to_pylist() == [f"user {id}" if id % 9 else None for id in range(700_000)]


def test_columns_of_many_pages_show_nothing_of_an_earlier_hand_off(spark):
    names = ["byte", "short", "int", "double", "long_decimal", "huge_decimal", "text", "floats"]
    rows = spark.range(70_000, numPartitions=1).selectExpr("id as number", "id % 2500 as id")
    for every in 70_000, 3:  # the second hand-off reuses the memory of the first
        columns = [f"if(number % {every} = 1, null, {VALUES[name]}) as {name}" for name in names]
        frame = rows.selectExpr("number", *columns).withColumnRenamed("number", "id")
        [[batch]] = received(frame)
        assert_sparks_rows(frame, [[batch]])
    for name in "byte", "short", "int", "double":
        values = np.frombuffer(batch[name].buffers()[1], batch[name].type.to_pandas_dtype(), len(batch))
        assert not values[1::3].any(), name


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_dictionary_has_each_string_once(spark, tmp_path, is_stored):
    words = ["a" * size for size in range(42)]
    words += [word[:at] + other + word[at + 1 :] for word in words for at in range(len(word)) for other in "b\0"]
    frame = spark.createDataFrame(list(enumerate(words + words[::-1])), "id long, word string").coalesce(1)
    if is_stored:
        frame.write.parquet(str(tmp_path / "rows"))
        frame = spark.read.parquet(str(tmp_path / "rows"))
    [[batch]] = received(frame)
    assert sorted(batch["word"].dictionary.to_pylist()) == sorted(words)
    assert_sparks_rows(frame, [[batch]])


def test_nulls_in_rows_of_more_than_64_fields(spark):
    columns = [f"if(id = {7 * index}, null, {'id' if index % 2 else 'string(id)'}) as c{index}" for index in range(131)]
    frame = spark.range(1000, numPartitions=1).selectExpr("id", *columns)
    assert_sparks_rows(frame, received(frame))


def test_rows_that_are_larger_than_a_tile(spark):
    wide = array_to_vector(functions.array_repeat(functions.col("id").cast("double"), 100_000))
    [batches] = received(spark.range(50, numPartitions=1).select(wide.alias("wide")))
    assert len(batches) > 1
    values = np.concatenate([batch["wide"].field("values").flatten() for batch in batches])
    np.testing.assert_array_equal(values, np.repeat(np.arange(50), 100_000))


def replacing(name, value):
    def replace(batch):
        index = batch.schema.get_field_index(name)
        return batch.set_column(index, name, pa.array([value] * len(batch), batch.schema.types[index]))

    return replace


def test_a_worker_that_cannot_open_the_files_gets_them_from_the_jvm(frame, tmp_path):
    assert_sparks_rows(frame, received(frame, 2, change_listing=replacing("path", str(tmp_path / "unmounted"))))


def test_the_jvm_serves_nothing_without_the_secret(frame):
    no_path, no_secret = replacing("path", None), replacing("secret", bytes(32))
    with pytest.raises(Exception, match="cannot get its rows from its executor"):
        received(frame, change_listing=lambda batch: no_path(no_secret(batch)))


def test_an_observation_completes_and_the_session_is_left_as_it_was(spark, frame, table):
    observation, found = Observation(), {}
    regressor().fit(frame)  # which adds the jar
    before = all_settings(spark), spark.catalog.listTables()
    model = regressor().fit(frame.observe(observation, functions.count("id").alias("rows")))
    waiter = threading.Thread(target=lambda: found.update(observation.get), daemon=True)
    waiter.start()
    waiter.join(60)
    assert found == {"rows": len(table)}
    assert (all_settings(spark), spark.catalog.listTables()) == before
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()
    assert model.summary.shuffle_reason is None and "column blocks on the executors" in str(model.summary)


def test_a_cached_frame_is_not_computed_again(spark, counter):
    cached = counter.over(spark.range(50, numPartitions=1)).cache()
    assert cached.count() == len(join_batches(received(cached))) == counter.rows() == 50
    cached.unpersist()


def test_labels_that_the_jar_cannot_write_get_the_workers_error(frame):
    with pytest.raises(DataError, match="'delay' must hold numbers"):
        regressor().fit(frame.withColumn("delay", functions.array(functions.lit(b"1"))))


def java_array(spark, *items):
    array = spark.sparkContext._gateway.new_array(spark._jvm.java.lang.Object, len(items))
    for index, item in enumerate(items):
        array[index] = item
    return array


def load_class(spark, name):
    java_class(spark, "handoff.plan.ColumnarPlan")  # so that this thread finds the jar's classes
    return spark._jvm.java.lang.Thread.currentThread().getContextClassLoader().loadClass(f"sparkgbdt.{name}")


def call_static(spark, class_name, name, *arguments):
    """Call a method of the jar that need not be public."""
    methods = load_class(spark, class_name).getDeclaredMethods()
    [method] = [method for method in methods if method.getName() == name]
    method.setAccessible(True)
    return method.invoke(None, java_array(spark, *arguments))


def get_field(java_object, name):
    field = java_object.getClass().getDeclaredField(name)
    field.setAccessible(True)
    return field.get(java_object)


@pytest.mark.classic("it calls the JVM")
def test_a_nameless_file_outlives_a_killed_task_and_cannot_be_written_after_the_hand_off(spark):
    broadcast = spark.sparkContext._jsc.broadcast("of a hand-off")
    [make_store] = load_class(spark, "handoff.BlockStore").getDeclaredConstructors()
    make_store.setAccessible(True)
    manager = get_field(make_store.newInstance(java_array(spark)), "manager")  # Py4J cannot inspect SparkEnv
    thread = spark._jvm.java.lang.Thread.currentThread()
    arguments = "handoff.NamelessFiles", "findFor", thread, broadcast.id(), manager
    first = call_static(spark, *arguments)
    assert call_static(spark, *arguments).equals(first)
    get_field(first, "writer").write(spark._jvm.java.nio.ByteBuffer.wrap(b"rows"))
    get_field(first, "writer").close()  # as an interrupt does
    writer = get_field(call_static(spark, *arguments), "writer")
    assert writer.isOpen() and Path(get_field(first, "path")).read_bytes() == b"rows"
    broadcast.destroy()
    assert not wait_until_none(find_nameless_files) and not writer.isOpen()


@pytest.mark.classic("it calls the JVM")
def test_a_block_is_written_on_the_disk_where_it_stays(spark, tmp_path):
    call_static(spark, "handoff.BlockStore", "createFileBeside", spark._jvm.java.io.File(str(tmp_path / "block")))
    [file] = find_named_files(tmp_path)
    assert (file.parent, stat.S_IMODE(file.stat().st_mode)) == (tmp_path, 0o600)


@pytest.mark.classic("the error's text comes from the JVM")
def test_a_spark_that_the_jar_does_not_fit_shuffles(spark, frame, table, monkeypatch):
    def call_what_is_missing(*_):
        call_static(spark, "Scala", "call", "text", "missing", java_array(spark))

    monkeypatch.setattr(hand_off, "_write_in_jvm", call_what_is_missing)
    model = regressor().fit(frame)
    assert "does not work with this Spark: NoSuchMethodError: java.lang.String.missing" in model.summary.shuffle_reason
    assert model.booster.fingerprint() == train_small(table, "delay").fingerprint()


def test_a_server_that_refuses_the_format_shuffles(frame, monkeypatch, request):
    if not request.config.getoption("connect"):
        pytest.skip("only a Connect client writes through the format")
    monkeypatch.setattr(hand_off, "_CONNECT_FORMAT", hand_off._CONNECT_FORMAT + "OfAnotherName")
    assert "DATA_SOURCE_NOT_FOUND" in regressor().fit(frame).summary.shuffle_reason


def test_the_files_are_private_nameless_and_not_in_shared_memory(frame):
    assert not wait_until_none(find_nameless_files)
    with open_hand_off(frame) as rows:
        files = find_nameless_files()
        assert files and all((file.stat().st_nlink, stat.S_IMODE(file.stat().st_mode)) == (0, 0o600) for file in files)
        assert all("/blockmgr-" in os.readlink(file) for file in files)
        read_shards(rows.shards, 1)
    assert not wait_until_none(find_nameless_files)


def test_rows_that_no_worker_reads_are_deleted(frame):
    with open_hand_off(frame, start_seconds=1):
        pass
    assert not wait_until_none(find_nameless_files)


def test_an_error_of_the_users_steps_is_sparks_and_leaves_no_file(spark):
    rows = spark.range(12, numPartitions=12).selectExpr("id", "if(id = 11, raise_error('My own.'), 1.0) as label")
    with pytest.raises(Exception, match=r"My own\.") as raised:
        GBDTRegressor(inputCols=["id"], **SMALL).fit(rows)
    assert not type(raised.value).__module__.startswith("spark_gbdt")
    assert not wait_until_none(find_nameless_files)


@pytest.mark.classic("it limits the JVM's files")
def test_a_block_that_another_thread_cannot_store_fails_its_task(spark):
    jvm, limit = spark._jvm.java.lang.ProcessHandle.current().pid(), resource.RLIMIT_FSIZE
    before = resource.prlimit(jvm, limit, (10 << 20, resource.prlimit(jvm, limit)[1]))
    try:
        with pytest.raises(Exception, match=r"(?s)cannot write its rows to the scratch folders.*Threads\.lambda"):
            received(spark.range(5_000_000, numPartitions=1))
    finally:
        resource.prlimit(jvm, limit, before)
    assert not wait_until_none(find_nameless_files)


def test_a_killed_worker_leaves_no_file(frame, monkeypatch, tmp_path):
    monkeypatch.setattr(training, "Worker", faulty_worker(kill, 0, 1, tmp_path / "struck"))
    with pytest.raises(WorkerError, match="Rank 0 was lost"):
        regressor(maxRetries=0).fit(frame)
    assert not wait_until_none(find_nameless_files)


def test_cancelling_the_hand_off_leaves_no_file(spark):
    def stall(batches):
        for batch in batches:
            time.sleep(600 * batch["id"][0].as_py())
            yield batch

    rows = spark.range(2, numPartitions=2).withColumn("label", functions.lit(1.0))
    assert not wait_until_none(find_nameless_files)
    fit = in_background(lambda: GBDTRegressor(inputCols=["id"], **SMALL).fit(rows.mapInArrow(stall, rows.schema)))
    assert not wait_until_none(lambda: not find_nameless_files(), 120)
    cancel_everything(spark)
    with pytest.raises(Exception, match=r"(?i)cancel"):
        fit.result(60)
    assert not wait_until_none(find_nameless_files)
