"""Jobs under YARN in cluster mode, with their rows and results on HDFS."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_gbdt import GBDTRegressionModel, train
from tests.spark.cluster import faulty
from tests.spark.support import FEATURES, train_small

JOB = """
model = "{folder}/model"

[params]
labelCol = "delay"
inputCols = ["hour", "wind", "carrier"]
maxIter = 4
maxDepth = 3
checkpointDir = "{folder}/checkpoints"
checkpointInterval = 2

[train]
path = "{folder}/rows"

[score]
path = "{folder}/rows"

[output]
path = "{folder}/scores"
"""


def list_checkpoints(spark, folder):
    pattern = spark._jvm.org.apache.hadoop.fs.Path(f"{folder}/checkpoints/*/round-*")
    return pattern.getFileSystem(spark._jsc.hadoopConfiguration()).globStatus(pattern)


@pytest.fixture
def submit_job(hadoop, hdfs_folder, frame, tmp_path):
    """The job's paths have no scheme, as is usual where HDFS is the default file system."""
    frame.write.parquet(f"{hdfs_folder}/rows")
    (tmp_path / "job.toml").write_text(JOB.format(folder=hdfs_folder.removeprefix(hadoop.hdfs)))

    def submit(command, *flags, conf=()):
        done = hadoop.submit("--files", tmp_path / "job.toml", f"jobs/{command}.py", "job.toml", *flags, conf=conf)
        assert done.has_succeeded, done.output + done.log[-5000:]
        return done

    return submit


@pytest.mark.essential
def test_the_recipe_trains_checkpoints_saves_loads_and_scores(spark, table, hdfs_folder, submit_job):
    expected = train_small(table, "delay", FEATURES)
    trained = submit_job("train", "--set=keepCheckpoints=true")
    assert expected.fingerprint() in trained.output.splitlines()
    assert len(list_checkpoints(spark, hdfs_folder)) == 2
    assert "2 x cpu" in trained.output and "spill" not in trained.output
    assert GBDTRegressionModel.load(f"{hdfs_folder}/model").booster.fingerprint() == expected.fingerprint()

    submit_job("score", conf={"spark.executor.instances": 1})
    scores = spark.read.parquet(f"{hdfs_folder}/scores").orderBy("id").toArrow()
    assert scores["prediction"].to_pylist() == expected.predict(table).tolist()


def test_with_sparks_default_memory_a_small_fit_does_not_spill(table, submit_job):
    defaults = dict.fromkeys(["spark.executor.memoryOverhead", "spark.executor.memory"])
    trained = submit_job("train", conf=defaults | {"spark.executor.instances": 1})
    assert train_small(table, "delay").fingerprint() in trained.output.splitlines() and "spill" not in trained.output


def test_under_dynamic_allocation_a_fit_grows_from_nothing_and_survives_an_executor(
    hadoop, hdfs_folder, frame, table, tmp_path
):
    frame.write.parquet(f"{hdfs_folder}/rows")
    dynamic = {"enabled": "true", "maxExecutors": 2, "shuffleTracking.enabled": "true"}
    conf = {f"spark.dynamicAllocation.{name}": value for name, value in dynamic.items()}
    job = ["tests/integration/on_dynamic_yarn.py", hdfs_folder, tmp_path / "struck"]
    done = hadoop.submit(*job, conf=conf | {"spark.executor.instances": None}, modules=[faulty.__file__])
    assert done.has_succeeded, done.output + done.log[-5000:]
    assert len(faulty.struck(tmp_path / "struck")) == 1  # that was the second worker
    expected = {"executors_at_first": 0, "attempts": 2, "resumed_rounds": 2}
    expected["fingerprint"] = train_small(table, "delay").fingerprint()
    assert json.loads(done.output.splitlines()[-1]) == expected, done.output


def test_a_worker_spills_before_yarn_kills_it(spark, hadoop, hdfs_folder, tmp_path):
    """The rows take 2.4 GB and their bins 0.6 GB, in a container of 1.5 GB of which the JVM takes half."""
    values = pa.array(np.random.RandomState(0).randint(0, 200, 4_000_200).astype(np.float32))
    columns = {f"x{index}": values[index : index + 4_000_000] for index in range(150)}
    rows = pa.table(columns | {"label": columns["x0"].to_numpy() / 7 + columns["x9"].to_numpy()})
    pq.write_table(rows, tmp_path / "rows.parquet", row_group_size=100_000)
    path = spark._jvm.org.apache.hadoop.fs.Path
    target = path(f"{hdfs_folder}/rows.parquet")
    target.getFileSystem(spark._jsc.hadoopConfiguration()).copyFromLocalFile(path(f"{tmp_path}/rows.parquet"), target)

    job = ["jobs/train.py", target.toString(), "--model", f"{hdfs_folder}/model", "--set=maxIter=3", "--set=maxDepth=3"]
    conf = {"spark.executor.instances": 1, "spark.executor.memoryOverhead": "1g"}
    done = hadoop.submit(*job, "--set=maxRetries=0", conf=conf)
    assert done.has_succeeded, done.output + done.log[-5000:]
    assert "an executor has only 1,024 MB outside its heap" in done.output
    assert train(rows, label="label", max_iter=3, max_depth=3, device="cpu").fingerprint() in done.output.splitlines()
