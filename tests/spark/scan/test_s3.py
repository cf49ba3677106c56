"""Fits from s3a://. Spark reads a folder through a stand-in for S3A, and the workers read the same files from moto."""

import logging
import os
import threading
import time
from dataclasses import replace

import pyarrow.fs
import pyarrow.parquet as pq
import pytest

from spark_gbdt import DataError
from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.io import s3
from spark_gbdt.spark.driver import training
from spark_gbdt.spark.driver.cluster import Encryption
from spark_gbdt.spark.scan.listing import _find_opener
from spark_gbdt.spark.scan.planning import plan_scan
from tests.spark.support import reads_directly, regressor, train_small, watch_broadcasts

pytestmark = [pytest.mark.spark, reads_directly]

S3A = "org.apache.hadoop.fs.s3a.S3AFileSystem"
KEYS = {"fs.s3a.access.key": "hidden-id", "fs.s3a.secret.key": "hidden-key", "fs.s3a.session.token": "hidden-token"}


class Lake:
    def __init__(self, mirror):
        self.mirror, self.requests = mirror, []
        moto = pytest.importorskip("moto.server").create_backend_app("s3")

        def serve(request, respond):
            self.requests.append((request.get("HTTP_AUTHORIZATION", ""), request.get("HTTP_X_AMZ_SECURITY_TOKEN")))
            if "hidden-expired" in self.requests[-1][0]:
                respond("403 Forbidden", [])
                return []
            return moto(request, respond)

        self.server = pytest.importorskip("werkzeug.serving").make_server("127.0.0.1", 0, serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"
        self.store = pyarrow.fs.S3FileSystem(
            access_key="dummy",
            secret_key="dummy",
            endpoint_override=self.endpoint,
            region="us-east-1",
            allow_bucket_creation=True,
        )

    def put(self, path, table):
        local = self.mirror / path
        local.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, local, row_group_size=100)
        self.store.create_dir(path.partition("/")[0])
        with self.store.open_output_stream(path) as stored:
            stored.write(local.read_bytes())
        os.utime(local, ns=(0, self.store.get_file_info(path).mtime_ns))

    def session(self, spark, settings=()):
        session = spark.newSession()
        connection = {"fs.s3a.endpoint": self.endpoint, "fs.s3a.path.style.access": "true"}
        hadoop = {"test.mirror": str(self.mirror), "fs.s3a.impl.disable.cache": "true"}
        for key, value in (connection | hadoop | KEYS | dict(settings)).items():
            session.conf.set(key, value)
        self.requests.clear()
        return session


@pytest.fixture(scope="module")
def lake(java_doubles, tmp_path_factory, table):
    lake = Lake(tmp_path_factory.mktemp("mirror"))
    threading.Thread(target=lake.server.serve_forever, daemon=True).start()
    lake.put("lake/a b+%20é/year=1/0.parquet", table[:250])
    lake.put("lake/a b+%20é/year=2/0.parquet", table[250:])
    lake.put("lake/a b+%20é/year=3/0.parquet", table[:50])
    lake.put("lake/flat/0.parquet", table)
    lake.put("other/flat/0.parquet", table)
    yield lake
    lake.server.shutdown()


def fingerprint_of(table):
    return train_small(table, "delay", objective="squared").fingerprint()


@pytest.mark.quick
def test_workers_read_the_bucket_with_hadoops_keys(spark, lake, table, caplog):
    frame = lake.session(spark).read.parquet("s3a://lake/a b+%20é").where("year < 3")
    with caplog.at_level(logging.DEBUG, "spark_gbdt"):
        model = regressor(numWorkers=2).fit(frame)
    assert (model.summary.read_way, model.summary.read_reason) == (
        "direct",
        "the input is a plain scan of 2 Parquet file(s)",
    )
    general = regressor(directRead="never").fit(frame)
    assert model.booster.fingerprint() == general.booster.fingerprint() == fingerprint_of(table)
    assert {("Credential=hidden-id/" in signature, token) for signature, token in lake.requests} == {
        (True, "hidden-token")
    }
    assert "hidden" not in f"{caplog.text} {model.summary} {plan_scan(frame)}"


@pytest.mark.parametrize("encrypts", [False, True])
@pytest.mark.parametrize(("size", "broadcasts"), [(0, 0), (500_000, 1), (1_200_000, 1)])
def test_no_key_of_the_store_reaches_a_file(spark, lake, monkeypatch, encrypts, size, broadcasts):
    ballast, seen = os.urandom(size), watch_broadcasts(spark, monkeypatch)
    monkeypatch.setattr(training, "find_encryption", lambda _: Encryption(encrypts, encrypts, False))
    frame = lake.session(spark).read.parquet("s3a://lake/flat")
    regressor(directRead="always", customMetric=lambda *_: len(ballast)).fit(frame)
    assert {token for _, token in lake.requests} == {"hidden-token"}
    assert len(seen) == broadcasts
    assert not any(key.encode() in file for key in KEYS.values() for _, file in seen)


def test_keys_stay_on_the_driver_if_pyspark_writes_every_task_to_a_file(spark, lake, monkeypatch):
    conf, seen = spark.sparkContext._jsc.sc().conf(), watch_broadcasts(spark, monkeypatch)
    conf.set(threshold := "spark.broadcast.UDFCompressionThreshold", "1000")
    try:
        summary = regressor().fit(lake.session(spark).read.parquet("s3a://lake/flat")).summary
    finally:
        conf.remove(threshold)
    assert summary.read_way == "general" and threshold in summary.read_reason
    assert seen and not any(key.encode() in file for key in KEYS.values() for _, file in seen)


def test_options_override_the_session_and_a_buckets_own_settings_override_both(spark, lake):
    session = lake.session(spark, {"fs.s3a.bucket.lake.endpoint.region": "own", "fs.s3a.endpoint.region": "shared"})
    anonymous = "org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider"
    reader = session.read.options(**{"fs.s3a.aws.credentials.provider": anonymous, "fs.s3a.endpoint.region": "option"})
    assert [plan_scan(reader.parquet(f"s3a://{name}/flat")).opener.region for name in ("lake", "other")] == [
        "own",
        "option",
    ]
    assert set(lake.requests) == {("", None)}


def test_the_s3_scheme_is_direct_only_where_s3a_serves_it(spark, lake):
    def read(implementation):
        session = lake.session(spark, {"fs.s3.impl": implementation, "fs.s3.impl.disable.cache": "true"})
        return plan_scan(session.read.parquet("s3://lake/flat"))

    assert [file.path for file in read(S3A).files] == ["lake/flat/0.parquet"]
    with pytest.raises(UnsupportedScan, match=r"behind .*OfAVendor"):
        read(f"{S3A}$OfAVendor")


@pytest.mark.parametrize(
    ("settings", "paths", "reason"),
    [
        ({"fs.s3a.encryption.algorithm": "SSE-C", "fs.s3a.encryption.key": "hidden"}, [], "encryption"),
        ({"hadoop.security.credential.provider.path": "jceks://file/keys"}, [], "key store"),
        ({"hadoop.security.credential.clear-text-fallback": "false"}, [], "does not use the keys"),
        ({"fs.s3a.bucket.lake.access.key": "${env.HIDDEN:-hidden-id}"}, [], "access.key names a variable"),
        ({"fs.s3a.access.key": "hidden-expired"}, [], "cannot read .*ACCESS_DENIED"),
        ({}, ["s3a://other/flat"], "several buckets"),
        ({}, ["s3a://user:hidden@other/flat"], "s3a: URI"),
    ],
)
def test_refusals_hold_no_secret(spark, lake, settings, paths, reason):
    with pytest.raises(DataError, match=reason) as error:
        regressor(directRead="always").fit(lake.session(spark, settings).read.parquet("s3a://lake/flat", *paths))
    assert "hidden" not in str(error.value)


def test_without_keys_in_hadoops_settings_only_spark_reads(spark, lake, table):
    session = lake.session(spark, dict.fromkeys(KEYS, ""))
    model = regressor().fit(session.read.parquet("s3a://lake/flat"))
    assert model.summary.read_way == "general" and "might find another identity" in model.summary.read_reason
    assert model.booster.fingerprint() == fingerprint_of(table) and not lake.requests


def test_mounted_files_are_left_to_spark_when_it_acts_for_a_proxy_user(spark, tmp_path):
    users, conf = spark._jvm.org.apache.hadoop.security.UserGroupInformation, spark._jsc.hadoopConfiguration()
    path, real = spark._jvm.org.apache.hadoop.fs.Path(f"file:{tmp_path}"), users.getLoginUser()
    assert isinstance(_find_opener(spark._jvm, path, conf).open(), pyarrow.fs.LocalFileSystem)
    users.setLoginUser(users.createProxyUser("analyst", real))
    try:
        with pytest.raises(UnsupportedScan, match="proxy user"):
            _find_opener(spark._jvm, path, conf)
    finally:
        users.setLoginUser(real)


def test_keys_are_not_fetched_while_py4j_would_log_them(spark, lake, caplog):
    frame = lake.session(spark).read.parquet("s3a://lake/flat")
    with caplog.at_level(logging.DEBUG, "py4j"), pytest.raises(UnsupportedScan, match="Py4J logs"):
        plan_scan(frame)
    assert "hidden" not in caplog.text


def test_a_proxy_of_the_jvm_is_not_bypassed(spark, lake):
    frame, system = lake.session(spark).read.parquet("s3a://lake/flat"), spark._jvm.java.lang.System
    system.setProperty("https.proxyHost", "127.0.0.1")
    try:
        with pytest.raises(UnsupportedScan, match=r"https\.proxyHost"):
            plan_scan(frame)
    finally:
        system.clearProperty("https.proxyHost")


def test_settings_that_hadoops_cached_client_does_not_have_are_refused(spark, lake):
    session = lake.session(spark, {"fs.s3a.impl.disable.cache": "false"})
    frame = session.read.parquet("s3a://other/flat")
    try:
        assert plan_scan(frame).opener.name == "other"
        session.conf.set("fs.s3a.secret.key", "hidden-later")
        with pytest.raises(UnsupportedScan, match="have changed since Hadoop opened it"):
            plan_scan(frame)
    finally:
        spark._jvm.org.apache.hadoop.fs.Path("s3a://other/").getFileSystem(spark._jsc.hadoopConfiguration()).close()


def test_workers_that_are_denied_end_in_the_hand_off(spark, lake, table, monkeypatch):
    def with_expired_keys(frame):
        scan = plan_scan(frame)
        return replace(scan, opener=replace(scan.opener, credentials=s3.Credentials("hidden-expired", "hidden-key")))

    monkeypatch.setattr(training, "plan_scan", with_expired_keys)
    model = regressor(numWorkers=2).fit(lake.session(spark).read.parquet("s3a://lake/flat"))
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
    summary = regressor().fit(lake.session(spark).read.parquet("s3a://lake/replaced")).summary
    assert summary.read_way == "general" and "has changed since Spark listed it" in summary.read_reason


def test_a_pyarrow_without_s3_is_a_refusal(spark, lake, monkeypatch):
    monkeypatch.delattr(pyarrow.fs, "S3FileSystem")
    s3._open_bucket.cache_clear()
    with pytest.raises(UnsupportedScan, match="built without S3"):
        plan_scan(lake.session(spark).read.parquet("s3a://lake/flat"))
