"""Fits from s3a://. Spark reads through Hadoop's S3A, and the workers read the same objects themselves."""

import logging
import os
import time
from dataclasses import replace

import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from spark_gbdt import DataError
from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.io.s3 import Credentials, _open_bucket
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.driver.cluster import Encryption
from spark_gbdt.spark.scan.planning import plan_scan
from tests.integration.services import ACCESS_KEY, SECRET_KEY
from tests.spark.editions import RELEASE
from tests.spark.support import regressor, train_small, watch_broadcasts

KEYS = (ACCESS_KEY, SECRET_KEY)


class Lake:
    def __init__(self, server):
        self._files = server.files

    def put(self, path, table):
        pq.write_table(table, path, filesystem=self._files, row_group_size=100)

    def read(self, spark, *paths, later=()):
        """The settings `later` come once Spark has listed the files, for which it could not have used them."""
        session = spark.newSession()
        session.conf.set("fs.s3a.impl.disable.cache", "true")
        frame = session.read.parquet(*paths)
        for key, value in dict(later).items():
            session.conf.set(key, value)
        return frame


@pytest.fixture(scope="module")
def lake(s3, table):
    lake = Lake(s3)
    lake.put("lake/a b+%20é/year=1/0.parquet", table[:250])
    lake.put("lake/a b+%20é/year=2/0.parquet", table[250:])
    lake.put("lake/a b+%20é/year=3/0.parquet", table[:50])
    lake.put("lake/flat/0.parquet", table)
    lake.put("other/flat/0.parquet", table)
    return lake


def fingerprint_of(table):
    return train_small(table, "delay", objective="squared").fingerprint()


@pytest.mark.essential
def test_workers_read_the_bucket_with_hadoops_keys(spark, lake, table, caplog):
    frame = lake.read(spark, "s3a://lake/a b+%20é").where("year < 3")
    with caplog.at_level(logging.DEBUG, "spark_gbdt"):
        model = regressor(numWorkers=2).fit(frame)
    assert (model.summary.read_way, model.summary.read_reason) == (
        "direct",
        "the input is a plain scan of 2 Parquet file(s)",
    )
    general = regressor(directRead="never", numWorkers=2).fit(frame)
    assert model.booster.fingerprint() == general.booster.fingerprint() == fingerprint_of(table)
    assert "hidden" not in f"{caplog.text} {model.summary} {plan_scan(frame)}"


@pytest.mark.essential
@pytest.mark.parametrize("encrypts", [False, True])
@pytest.mark.parametrize(("size", "broadcasts"), [(0, 0), (500_000, 1), (1_200_000, 1)])
def test_no_key_of_the_store_reaches_a_file(spark, lake, monkeypatch, encrypts, size, broadcasts):
    ballast, seen = os.urandom(size), watch_broadcasts(spark, monkeypatch)
    monkeypatch.setattr(training, "find_encryption", lambda _: Encryption(encrypts, encrypts, False))
    frame = lake.read(spark, "s3a://lake/flat")
    regressor(directRead="always", customMetric=lambda *_: len(ballast)).fit(frame)
    assert len(seen) == broadcasts
    assert not any(key.encode() in file for key in KEYS for _, file in seen)


@pytest.mark.essential
def test_keys_stay_on_the_driver_if_pyspark_writes_every_task_to_a_file(spark, lake, monkeypatch):
    conf, seen = spark.sparkContext._jsc.sc().conf(), watch_broadcasts(spark, monkeypatch)
    conf.set(threshold := "spark.broadcast.UDFCompressionThreshold", "1000")
    try:
        summary = regressor().fit(lake.read(spark, "s3a://lake/flat")).summary
    finally:
        conf.remove(threshold)
    assert summary.read_way == "general" and threshold in summary.read_reason
    assert seen and not any(key.encode() in file for key in KEYS for _, file in seen)


def test_options_override_the_session_and_a_buckets_own_settings_override_both(spark, lake):
    session = spark.newSession()
    session.conf.set("fs.s3a.impl.disable.cache", "true")
    session.conf.set("fs.s3a.bucket.lake.endpoint.region", "eu-west-1")
    session.conf.set("fs.s3a.endpoint.region", "eu-west-2")
    reader = session.read.option("fs.s3a.endpoint.region", "eu-west-3")
    regions = [plan_scan(reader.parquet(f"s3a://{name}/flat")).opener.region for name in ("lake", "other")]
    assert regions == ["eu-west-1", "eu-west-3"]


def test_the_s3_scheme_is_direct_where_s3a_serves_it(spark, lake):
    session = spark.newSession()
    session.conf.set("fs.s3.impl", "org.apache.hadoop.fs.s3a.S3AFileSystem")
    assert [file.path for file in plan_scan(session.read.parquet("s3://lake/flat")).files] == ["lake/flat/0.parquet"]


@pytest.mark.essential
@pytest.mark.parametrize(
    ("settings", "paths", "reason"),
    [
        (
            {"fs.s3a.encryption.algorithm": "SSE-C", "fs.s3a.encryption.key": "hidden"},
            [],
            "encryption",
        ),
        ({"hadoop.security.credential.provider.path": "jceks://file/absent.jceks"}, [], "key store"),
        ({"fs.s3a.bucket.lake.access.key": "${env.HIDDEN:-hidden-id}"}, [], "access.key names a variable"),
        ({"fs.s3a.access.key": "hidden-expired"}, [], "cannot read .*ACCESS_DENIED"),
        ({}, ["s3a://other/flat"], "several buckets"),
    ],
)
def test_refusals_hold_no_secret(spark, lake, settings, paths, reason):
    with pytest.raises(DataError, match=reason) as error:
        regressor(directRead="always").fit(lake.read(spark, "s3a://lake/flat", *paths, later=settings))
    assert "hidden" not in str(error.value)


def test_without_keys_in_hadoops_settings_only_spark_reads(spark, lake, table):
    provider, secret = (
        ("software.amazon.awssdk.auth.credentials.SystemPropertyCredentialsProvider", "aws.secretAccessKey")
        if RELEASE >= (4, 0)
        else ("com.amazonaws.auth.SystemPropertiesCredentialsProvider", "aws.secretKey")
    )
    spark._jvm.java.lang.System.setProperty("aws.accessKeyId", ACCESS_KEY)
    spark._jvm.java.lang.System.setProperty(secret, SECRET_KEY)
    settings = {"fs.s3a.aws.credentials.provider": provider, "fs.s3a.access.key": "", "fs.s3a.secret.key": ""}
    model = regressor().fit(lake.read(spark, "s3a://lake/flat", later=settings))
    assert model.summary.read_way == "general" and "might find another identity" in model.summary.read_reason
    assert model.booster.fingerprint() == fingerprint_of(table)


@pytest.mark.essential
def test_keys_are_not_fetched_while_py4j_would_log_them(spark, lake, caplog):
    frame = lake.read(spark, "s3a://lake/flat")
    with caplog.at_level(logging.DEBUG, "py4j"), pytest.raises(UnsupportedScan, match="Py4J logs"):
        plan_scan(frame)
    assert "hidden" not in caplog.text


def test_a_proxy_of_the_jvm_is_not_bypassed(spark, lake):
    frame, system = lake.read(spark, "s3a://lake/flat"), spark._jvm.java.lang.System
    system.setProperty("https.proxyHost", "127.0.0.1")
    try:
        with pytest.raises(UnsupportedScan, match=r"https\.proxyHost"):
            plan_scan(frame)
    finally:
        system.clearProperty("https.proxyHost")


def test_settings_that_hadoops_cached_client_does_not_have_are_refused(spark, lake):
    frame = spark.newSession().read.parquet("s3a://other/flat")
    assert plan_scan(frame).opener.name == "other"
    frame.sparkSession.conf.set("fs.s3a.secret.key", "hidden-later")
    with pytest.raises(UnsupportedScan, match="have changed since Hadoop opened it"):
        plan_scan(frame)


def test_workers_that_are_denied_end_in_the_hand_off(spark, lake, table, monkeypatch):
    def with_expired_keys(frame):
        scan = plan_scan(frame)
        return replace(scan, opener=replace(scan.opener, credentials=Credentials("hidden-expired", "hidden-key")))

    monkeypatch.setattr(training, "plan_scan", with_expired_keys)
    model = regressor(numWorkers=2).fit(lake.read(spark, "s3a://lake/flat"))
    assert model.summary.read_way == "general" and "ACCESS_DENIED" in model.summary.read_reason
    assert "hidden" not in model.summary.read_reason
    assert model.booster.fingerprint() == fingerprint_of(table)


def test_an_object_replaced_after_planning_ends_in_the_hand_off(spark, lake, table, monkeypatch):
    def then_replaced(frame):
        scan = plan_scan(frame)
        time.sleep(max(scan.files[0].modified / 1000 + 1 - time.time(), 0))  # the store counts whole seconds
        lake.put("lake/replaced/0.parquet", table)  # of the same size
        return scan

    lake.put("lake/replaced/0.parquet", table)
    monkeypatch.setattr(training, "plan_scan", then_replaced)
    summary = regressor().fit(lake.read(spark, "s3a://lake/replaced")).summary
    assert summary.read_way == "general" and "has changed since Spark listed it" in summary.read_reason


def test_a_pyarrow_without_s3_is_a_refusal(spark, lake, monkeypatch):
    monkeypatch.delattr(pyarrow.fs, "S3FileSystem")
    _open_bucket.cache_clear()
    with pytest.raises(UnsupportedScan, match="built without S3"):
        plan_scan(lake.read(spark, "s3a://lake/flat"))
