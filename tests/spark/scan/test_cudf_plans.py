"""The decoders on Spark's own files and plans."""

import random
from collections import Counter

import pytest
from pyspark.ml.feature import VectorAssembler

from spark_gbdt import GBDTRegressor
from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.features.roles import Roles
from spark_gbdt.jobs.training import describe_fit
from spark_gbdt.spark.scan.planning import plan_scan
from tests.spark.scan.decoders import compare_decoders, has_failed
from tests.spark.scan.test_plans import PLANS, SEED, generated_plan, generated_settings, lake
from tests.spark.support import configured, reads_directly

__all__ = ["lake"]
pytestmark = [pytest.mark.spark, reads_directly]


def test_generated_plans_give_one_fingerprint_with_both_decoders(spark, lake, device):
    names, plans = Counter(), PLANS if device == "cuda" else PLANS // 4
    for number in range(plans):
        choose = random.Random(f"decoders {SEED} {number}")
        with configured(spark, generated_settings(choose)):
            frame, words = generated_plan(choose, lake)
            try:
                scan = plan_scan(frame)
            except UnsupportedScan:
                continue
        print(number, words)
        roles, workers = Roles("label", tuple(frame.columns[1:])), choose.randint(1, 3)
        _, decoder = compare_decoders(scan, frame.columns, roles, device, choose.randrange(workers), workers)
        assert "page" not in decoder.reason and not has_failed(decoder), decoder.reason
        names[decoder.name] += 1
    assert names["cudf"] >= plans / 5


@pytest.fixture
def assembled(lake):
    assembler = VectorAssembler(inputCols=["tiny", "odd", "big"], outputCol="features", handleInvalid="keep")
    return assembler.transform(lake["spark"]).select("label", "features")


def test_an_assemblers_inputs_go_to_cudf_and_stored_vectors_do_not(spark, assembled, tmp_path, device):
    def reason(frame):
        return compare_decoders(plan_scan(frame), frame.columns, Roles("label", ("features",)), device)[1].reason

    assert reason(assembled) == "cuDF takes 1 of the 1 feature column(s)"
    assert reason(assembled.select(assembled["features"].alias("features"), "label")).startswith("cuDF takes 1")
    assembled.write.parquet(str(tmp_path / "vectors"))
    assert reason(spark.read.parquet(str(tmp_path / "vectors"))) == "the input has a Vector, which may be sparse"


def fit(frame, **params):
    return GBDTRegressor(inputCols=frame.columns[1:], maxIter=2, **params).fit(frame)


def test_the_summary_of_a_cpu_fit_names_pyarrow(lake):
    model = fit(lake["spark"].select("label", "single"), device="cpu", numWorkers=2)
    assert model.summary.decoders == ["pyarrow", "pyarrow"]
    assert describe_fit(model).count("pyarrow (the worker computes on the CPU)") == 1


@pytest.mark.gpu
def test_gpu_workers_use_cudf(spark, lake, assembled, tmp_path):
    pytest.importorskip("pylibcudf")
    mixed = lake["by_day"].where("whole > -20").select("label", "single", "word", "day", "slots", "clock", "moment")
    assembled.write.parquet(str(tmp_path / "vectors"))
    for frame, params, decoders, reason in (
        (mixed, {"numWorkers": 2}, ["cudf", "cudf"], "cuDF takes 3 of the 6"),
        (mixed, {"directRead": "never"}, ["pyarrow"], "Spark has decoded the rows"),
        (assembled, {}, ["cudf"], "cuDF takes 1 of the 1"),
        (spark.read.parquet(str(tmp_path / "vectors")), {}, ["pyarrow"], "Vector"),
    ):
        model = fit(frame, device="cuda", **params)
        assert reason in model.summary.decoder_reasons[0]
        assert model.summary.decoders == decoders
        assert model.booster.fingerprint() == fit(frame, device="cpu", directRead="never").booster.fingerprint()
