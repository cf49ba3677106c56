"""What S3A and the workers send to a bucket. The store is moto, behind a policy that sees each request's headers."""

import threading
from urllib.parse import parse_qs

import pyarrow.parquet as pq
import pytest
from moto.server import create_backend_app
from werkzeug.serving import make_server

from tests.integration.services import S3Server
from tests.spark.support import regressor, train_small

S3A = "org.apache.hadoop.fs.s3a."
PREFIX = "teams/alice/"
KMS_KEY = "arn:aws:kms:us-east-1:123456789012:key/made-up"


class Bucket:
    """The bucket `guarded`, which answers only the requests that `allows` accepts."""

    def __init__(self):
        self._moto, self.allows, self.denied = create_backend_app("s3"), lambda _: True, []
        self._moto.test_client().put("/guarded")
        self.server = make_server("127.0.0.1", 0, self, threaded=True)
        self.store = S3Server(f"http://127.0.0.1:{self.server.port}")

    def __call__(self, request, respond):
        if self.allows(request):
            return self._moto(request, respond)
        self.denied.append(f"{request['REQUEST_METHOD']} {request['RAW_URI']}")
        respond("403 Forbidden", [])
        return []

    def open_session(self, spark, settings):
        session = spark.newSession()
        hadoop = {"fs.s3a.impl.disable.cache": "true", "fs.s3.impl.disable.cache": "true"}
        hadoop |= {"fs.s3.impl": f"{S3A}S3AFileSystem", "fs.s3a.endpoint": self.store.endpoint}
        for key, value in (hadoop | {f"fs.s3a.{name}": value for name, value in settings.items()}).items():
            session.conf.set(key, value)
        return session


@pytest.fixture
def bucket(spark):
    bucket = Bucket()
    threading.Thread(target=bucket.server.serve_forever, daemon=True).start()
    yield bucket
    bucket.server.shutdown()
    spark.createDataFrame([], "id int")  # this makes the shared session the active one again


@pytest.mark.parametrize(("provider", "token"), [("Temporary", "hidden-token"), ("Anonymous", None)])
def test_workers_read_with_hadoops_token_or_anonymously(spark, bucket, table, provider, token):
    pq.write_table(table, "guarded/rows/0.parquet", filesystem=bucket.store.files)
    public = bucket._moto.test_client().put("/guarded/rows/0.parquet?acl", headers={"x-amz-acl": "public-read"})
    assert public.status_code == 200

    def has_that_identity(request):
        return (request.get("HTTP_X_AMZ_SECURITY_TOKEN"), "HTTP_AUTHORIZATION" in request) == (token, bool(token))

    bucket.allows = has_that_identity
    settings = {"aws.credentials.provider": f"{S3A}{provider}AWSCredentialsProvider", "session.token": "hidden-token"}
    model = regressor(directRead="always").fit(bucket.open_session(spark, settings).read.parquet("s3a://guarded/rows"))
    assert (model.booster.fingerprint(), bucket.denied) == (train_small(table, "delay").fingerprint(), [])


@pytest.mark.since((4, 0), "its AWS SDK sends a KMS key only over HTTPS")
@pytest.mark.parametrize("scheme", ["s3a", "s3"])
def test_checkpoints_stay_below_their_prefix_and_have_the_users_key_and_acl(spark, bucket, table, scheme):
    def follows_the_policy(request):
        key = request["PATH_INFO"].removeprefix("/guarded").lstrip("/")
        key = key or parse_qs(request["QUERY_STRING"]).get("prefix", [""])[0]
        headers = request.get("HTTP_X_AMZ_SERVER_SIDE_ENCRYPTION_AWS_KMS_KEY_ID"), request.get("HTTP_X_AMZ_ACL")
        is_upload = request["REQUEST_METHOD"] == "PUT"
        return key.startswith(PREFIX) and (not is_upload or headers == (KMS_KEY, "bucket-owner-full-control"))

    bucket.allows = follows_the_policy
    settings = {"encryption.algorithm": "SSE-KMS", "encryption.key": KMS_KEY, "acl.default": "BucketOwnerFullControl"}
    frame, folder = bucket.open_session(spark, settings).createDataFrame(table), f"{scheme}://guarded/{PREFIX}kept"
    estimator = regressor(checkpointDir=folder, checkpointInterval=1, numWorkers=2)
    first, second = estimator.fit(frame, {estimator.keepCheckpoints: True}), estimator.fit(frame)
    assert (first.summary.warnings, second.summary.warnings, bucket.denied) == ([], [], [])
    assert (second.summary.resumed_rounds, second.booster.to_bytes()) == (4, first.booster.to_bytes())
    assert bucket.store.list_files(folder) == []
