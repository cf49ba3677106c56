"""Fixtures with the real table formats and stores. scripts/test-integration fetches what they need."""

import os
import uuid

import pytest
from pyspark.sql import SparkSession

from tests.integration.hadoop import mini_clusters
from tests.integration.services import JARS, seaweedfs
from tests.spark.conftest import frame, pytest_runtest_setup, run, table  # noqa: F401
from tests.spark.support import SPARK_CONF

# Every JVM that the tests start finds the jars there, after Spark's own.
os.environ["SPARK_DIST_CLASSPATH"] = f"{JARS}/compile/*:{JARS}/runtime/*"


def pytest_configure(config):
    config.addinivalue_line("markers", "essential: scripts/test --all runs it, unlike the other integration tests")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture
def s3_folder(s3):
    """The URI of a new folder."""
    return f"s3a://lake/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def hadoop(tmp_path_factory):
    with mini_clusters(tmp_path_factory.mktemp("hadoop")) as clusters:
        yield clusters


@pytest.fixture
def hdfs_folder(hadoop):
    """The URI of a new folder."""
    return f"{hadoop.hdfs}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def lake_conf(s3, tmp_path_factory):
    """Spark's settings for S3A, for Delta in the session's catalog, and for two Iceberg catalogs.

    The tables of the catalog `lake` are in S3, and those of `local` are on disk.
    """
    conf = SPARK_CONF | {f"spark.hadoop.{name}": value for name, value in s3.hadoop_settings.items()}
    for catalog, warehouse in {"lake": "s3a://lake/iceberg", "local": tmp_path_factory.mktemp("iceberg")}.items():
        conf |= {
            f"spark.sql.catalog.{catalog}": "org.apache.iceberg.spark.SparkCatalog",
            f"spark.sql.catalog.{catalog}.type": "hadoop",
            f"spark.sql.catalog.{catalog}.warehouse": str(warehouse),
        }
    return conf | {
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.databricks.delta.snapshotPartitions": "1",  # of 50, which only a large log needs
    }


@pytest.fixture(scope="session")
def spark(lake_conf):
    with SparkSession.builder.master("local[3]").config(map=lake_conf).getOrCreate() as session:
        yield session
