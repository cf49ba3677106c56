import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyspark
import pytest
from pyspark.sql import SparkSession

from spark_gbdt.cli import main
from spark_gbdt.spark.runtime.jar import USE_JAR
from tests.spark.editions import RELEASE, connect_session, lend_arrow_methods
from tests.spark.support import SPARK_CONF, flights_like

os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
os.environ["PYSPARK_PYTHON"] = sys.executable
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
if RELEASE < (4, 0):
    lend_arrow_methods()


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("classic")) and item.config.getoption("connect"):
        pytest.skip(f"not over Connect: {mark.args[0]}")
    if (mark := item.get_closest_marker("since")) and mark.args[0] > RELEASE:
        pytest.skip(f"not before PySpark {mark.args[0]}: {mark.args[1]}")


@pytest.fixture(scope="session")
def class_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("classes")


@pytest.fixture(scope="session")
def java_doubles(class_folder):
    """Compiles doubles/ onto the session's class path, where the JVM finds a class when it first needs it."""
    if not shutil.which("javac"):
        pytest.skip("the Java classes in doubles/ need javac")
    jars, sources = Path(pyspark.__file__).with_name("jars"), Path(__file__).with_name("doubles").glob("*.java")
    subprocess.run(
        ["javac", "--release", "17", "-proc:none", "-cp", jars / "*", "-d", class_folder, *sources], check=True
    )


@pytest.fixture(scope="session")
def spark(request, tmp_path_factory, class_folder):
    conf = SPARK_CONF | {
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
        "spark.driver.extraClassPath": str(class_folder),
    }
    if RELEASE < (4, 0):  # which by default refuses old dates
        modes = (f"{kind}RebaseModeIn{way}" for kind in ("datetime", "int96") for way in ("Read", "Write"))
        conf |= {f"spark.sql.parquet.{mode}": "CORRECTED" for mode in modes}
    if request.config.getoption("connect"):
        opened = connect_session("local[3]", conf, tmp_path_factory.mktemp("server"))
    else:
        opened = SparkSession.builder.master("local[3]").config(map=conf).getOrCreate()
    with opened as session:
        yield session


@pytest.fixture(scope="session")
def table():
    return flights_like()


@pytest.fixture(scope="session")
def frame(spark, table):
    return spark.createDataFrame(table)


@pytest.fixture
def working_directory(spark, tmp_path, monkeypatch):
    """A new one, for the JVM too."""
    hadoop = spark._jvm.org.apache.hadoop.fs
    files = hadoop.FileSystem.getLocal(spark._jsc.hadoopConfiguration())
    before = files.getWorkingDirectory()
    files.setWorkingDirectory(hadoop.Path(str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    files.setWorkingDirectory(before)


@pytest.fixture
def run(capsys):
    """Runs a line of the command in this process, and returns what it printed."""
    return lambda line: main(shlex.split(line)) or capsys.readouterr()


@pytest.fixture
def direct_read(request):
    """For a test that takes the direct path wherever there is one."""
    return "auto" if request.config.getoption("connect") else "always"


@pytest.fixture
def counter(tmp_path):
    """`counter.over(frame)` counts the rows that Spark computes. In a file, since Connect has no accumulators."""
    log = tmp_path / "counted"
    log.touch()

    def count(batches):
        for batch in batches:
            with open(log, "a") as file:
                print(batch.num_rows, file=file)
            yield batch

    return SimpleNamespace(
        over=lambda frame: frame.mapInArrow(count, frame.schema), rows=lambda: sum(map(int, log.read_text().split()))
    )


@pytest.fixture
def no_spark_job(spark, request, monkeypatch):
    """Fails the test if it runs a Spark job, or over Connect any query but an EXPLAIN."""
    if request.config.getoption("connect"):
        fetch, fetched = spark.client.to_table, []
        monkeypatch.setattr(spark.client, "to_table", lambda *plan: fetched.append(fetch(*plan)) or fetched[-1])
        yield
        assert all(table.column_names == ["plan"] for table, *_ in fetched)
        return
    context = spark.sparkContext
    context.setJobGroup(request.node.nodeid, "must stay empty")
    yield
    context.setLocalProperty("spark.jobGroup.id", None)
    context._jsc.sc().listenerBus().waitUntilEmpty()
    assert context.statusTracker().getJobIdsForGroup(request.node.nodeid) == []


@pytest.fixture
def without_jar(spark):
    spark.conf.set(USE_JAR, "false")
    yield
    spark.conf.unset(USE_JAR)
