import os
import sys

import pytest
from pyspark.sql import SparkSession

from tests.spark.support import SPARK_CONF, flights_like

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    conf = SPARK_CONF | {"spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse"))}
    with SparkSession.builder.master("local[3]").config(map=conf).getOrCreate() as session:
        yield session


@pytest.fixture(scope="session")
def table():
    return flights_like()


@pytest.fixture(scope="session")
def frame(spark, table):
    return spark.createDataFrame(table)


@pytest.fixture
def no_spark_job(spark, request):
    """Fails the test if it runs a Spark job."""
    context = spark.sparkContext
    context.setJobGroup(request.node.nodeid, "must stay empty")
    yield
    context.setLocalProperty("spark.jobGroup.id", None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    assert context.statusTracker().getJobIdsForGroup(request.node.nodeid) == []
