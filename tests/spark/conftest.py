import os
import shutil
import subprocess
import sys
from pathlib import Path

import pyspark
import pytest
from pyspark.sql import SparkSession

from tests.spark.support import SPARK_CONF, flights_like

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def class_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("classes")


@pytest.fixture(scope="session")
def java_doubles(class_folder):
    """Compiles doubles/ onto the session's class path, where the JVM finds a class when it first needs it."""
    if not shutil.which("javac"):
        pytest.skip("the stand-ins for S3A and Delta need javac")
    jars, sources = Path(pyspark.__file__).with_name("jars"), Path(__file__).with_name("doubles").glob("*.java")
    subprocess.run(
        ["javac", "--release", "17", "-proc:none", "-cp", jars / "*", "-d", class_folder, *sources], check=True
    )


@pytest.fixture(scope="session")
def spark(tmp_path_factory, class_folder):
    conf = SPARK_CONF | {
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.driver.extraClassPath": str(class_folder),
    }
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
