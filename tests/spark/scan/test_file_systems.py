"""Which of Hadoop's file systems the workers read themselves. tests/integration reads from S3 with the real S3A."""

import pyarrow.fs
import pytest

from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.io import s3, uri
from spark_gbdt.io.filesystems import find_hadoop_opener
from spark_gbdt.spark.scan.listing import _find_opener
from tests.spark.support import reads_directly

pytestmark = [pytest.mark.spark, reads_directly]


def test_a_bucket_with_keys_and_hadoops_defaults_is_read_directly_only_behind_s3a(spark):
    conf, location = spark._jsparkSession.sessionState().newHadoopConf(), uri.parse("s3://lake/rows")
    conf.set("fs.s3a.access.key", "id")
    conf.set("fs.s3a.secret.key", "key")
    s3a = "org.apache.hadoop.fs.s3a.S3AFileSystem"
    assert find_hadoop_opener(location, s3a, conf).credentials == s3.Credentials("id", "key")
    with pytest.raises(UnsupportedScan, match=r"behind .*EmrFileSystem"):
        find_hadoop_opener(location, "com.amazon.ws.emr.hadoop.fs.EmrFileSystem", conf)
    conf.set("hadoop.security.credential.clear-text-fallback", "false")
    with pytest.raises(UnsupportedScan, match="does not use the keys"):
        find_hadoop_opener(location, s3a, conf)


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
