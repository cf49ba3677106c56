"""The training job, from outside the checkout and with a read-only home folder. `pytest --installing` runs these."""

import shutil
import subprocess
import sys
import sysconfig

import pyarrow.parquet as pq
import pytest

from tests.manual import ROOT
from tests.read_only import run_with_read_only_home
from tests.spark.editions import SPARK_HOME
from tests.spark.support import SPARK_CONF, train_small

pytestmark = [pytest.mark.spark, pytest.mark.only_with("installing")]

JOB_FILE = """
task = "regression"
model = "model"
params = { labelCol = "delay", inputCols = ["hour", "wind", "carrier"], maxIter = 4, maxDepth = 3, device = "cpu" }
train = { path = "rows.parquet" }
score = { path = "rows.parquet" }
output = { path = "scores" }
"""
USES_THE_JAR = """
from pyspark.sql import SparkSession
from spark_gbdt import GBDTRegressor

spark = SparkSession.builder.getOrCreate()
params = dict(labelCol="delay", inputCols=["hour", "wind", "carrier"], maxIter=4, maxDepth=3, device="cpu")
model = GBDTRegressor(directRead="never", **params).fit(spark.read.parquet("rows.parquet"))
print(model.booster.fingerprint(), model.summary.shuffle_reason, model.explainScoring(spark))
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Of what is committed, so that a build neither finds nor leaves anything in the checkout."""
    folder = tmp_path_factory.mktemp("clone")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, clone)
    [built] = folder.glob("spark_gbdt-*-py3-none-any.whl")
    return built


@pytest.fixture
def python(tmp_path):
    """A new environment. It borrows this one's libraries, which do not include an editable install."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python = tmp_path / "venv" / "bin" / "python"
    assert subprocess.run([python, "-I", "-c", "import spark_gbdt"], capture_output=True).returncode
    return python


@pytest.fixture
def check_jobs(python, clone, table, tmp_path):
    pq.write_table(table, tmp_path / "rows.parquet")
    (tmp_path / "job.toml").write_text(JOB_FILE)
    variables = {"SPARK_HOME": str(SPARK_HOME), "PYSPARK_PYTHON": str(python)}
    conf = SPARK_CONF | {"spark.executorEnv.HOME": tmp_path / "home"}
    launcher = [SPARK_HOME / "bin" / "spark-submit", *(f"--conf={name}={value}" for name, value in conf.items())]

    def submit(script, options):
        command = [*launcher, *options, shutil.copy(clone / "jobs" / script, tmp_path), "job.toml"]
        return run_with_read_only_home(command, tmp_path, **variables)

    def check(*options):
        expected = train_small(table, "delay")
        assert expected.fingerprint() in submit("train.py", options)
        submit("score.py", options)
        scores = pq.read_table(tmp_path / "scores").sort_by("id")
        assert scores["prediction"].to_pylist() == expected.predict(table).tolist()
        (tmp_path / "jar.py").write_text(USES_THE_JAR)
        printed = run_with_read_only_home([*launcher, *options, "jar.py"], tmp_path, **variables)
        assert f"{expected.fingerprint()} None transform scores in the JVM." in printed

    return check


def test_the_wheel_holds_every_file_of_the_package(wheel, clone, tmp_path):
    def names(folder):
        return {file.relative_to(folder) for file in (folder / "spark_gbdt").rglob("*") if file.is_file()}

    shutil.unpack_archive(wheel, tmp_path, "zip")
    assert names(tmp_path) == {name for name in names(clone) if "__pycache__" not in name.parts}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed(request, python, clone, check_jobs, tmp_path, source):
    named = request.getfixturevalue("wheel") if source == "wheel" else f"git+{clone.as_uri()}"
    pip("--python", python, "install", "--no-deps", "--ignore-installed", named)
    check_jobs("--master", "local[2]")
    assert "train" in run_with_read_only_home([python.with_name("spark-gbdt"), "--help"], tmp_path)


@pytest.mark.parametrize("archive", ["zip", "wheel"])
def test_py_files_on_executors_that_lack_the_package(request, clone, check_jobs, tmp_path, archive):
    if archive == "zip":
        file = shutil.make_archive(tmp_path / "spark_gbdt", "zip", clone, "spark_gbdt")
    else:
        file = request.getfixturevalue("wheel")
    check_jobs("--master", "local-cluster[2,1,1024]", "--py-files", file)
