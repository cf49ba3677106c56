import pytest

from spark_gbdt import GBDTClassifier, GBDTRegressor, SettingError
from spark_gbdt.params.rules import build_settings
from spark_gbdt.params.settings import ClusterSettings, Settings, camel_case, specs


@pytest.mark.parametrize("estimator_class", [GBDTClassifier, GBDTRegressor])
def test_every_setting_is_a_param_with_its_default_and_help(estimator_class):
    estimator = estimator_class()
    for name, spec in (specs(Settings) | specs(ClusterSettings)).items():
        param = camel_case(name)
        suffix = param[0].upper() + param[1:]
        assert getattr(estimator, f"get{suffix}")() == (None if suffix == "MaxIter" else spec.default)
        assert getattr(estimator, f"set{suffix}")(spec.default) is estimator
        assert spec.help in estimator.explainParam(param)


def test_constructor_setters_and_copies_reach_the_settings():
    estimator = GBDTRegressor(maxIter=7.0).setMaxDepth(2).setParams(regAlpha=1)
    copy = estimator.copy({estimator.stepSize: 0.5})
    assert copy._given(Settings) == dict(max_iter=7, max_depth=2, reg_alpha=1.0, step_size=0.5)
    assert estimator.getStepSize() == Settings().step_size


def test_none_restores_the_default():
    estimator = GBDTClassifier(maxIter=7, weightCol="w").setParams(maxIter=None, weightCol=None)
    assert estimator.getMaxIter() is None and estimator.setBoostingType("forest").getMaxIter() == 100
    assert not estimator.isDefined("weightCol")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"maxiter": 3}, "no parameter 'maxiter'. Did you mean 'maxIter'"),
        ({"uid": "x"}, "no parameter 'uid'"),
        ({"maxBins": 1025}, "maxBins must be .* at most 1024, but is 1025"),
        ({"numWorkers": 0}, "numWorkers must be"),
        ({"device": "gpu"}, "device must be one of 'auto', 'cpu', 'cuda'"),
        ({"inputCols": "hour"}, "inputCols cannot be 'hour'"),
        ({"thresholds": [0, 0]}, "thresholds must have a positive number"),
        ({"thresholds": [0.5, -1]}, "thresholds must have a positive number"),
    ],
)
def test_bad_params_are_refused_when_set(params, message):
    with pytest.raises(SettingError, match=message):
        GBDTClassifier(**params)


def test_a_grid_cannot_bypass_the_checks():
    estimator = GBDTRegressor()
    with pytest.raises(SettingError, match="stepSize must be"):
        estimator.copy({estimator.stepSize: 0})


def test_a_refused_call_changes_nothing():
    estimator = GBDTRegressor(maxIter=7)
    with pytest.raises(SettingError, match="no parameter 'thresholds'"):
        estimator.setParams(maxIter=8, thresholds=[0.5, 0.5])
    assert estimator.getMaxIter() == 7


def test_getters_show_the_defaults_that_other_params_imply():
    estimator = GBDTRegressor(growPolicy="leafwise", samplingMethod="goss")
    assert (estimator.getMaxDepth(), estimator.getMaxLeaves(), estimator.getSubsamplingRate()) == (0, 63, 0.3)
    assert build_settings(estimator.copy(estimator.extractParamMap())._given(Settings)) == build_settings(
        estimator._given(Settings)
    )
    assert estimator.copy({estimator.growPolicy: "depthwise"}).getMaxDepth() == 6
    assert GBDTRegressor(growPolicy="leafwise").setGrowPolicy(None).getMaxLeaves() == 0
    assert estimator.setMaxDepth(6).getMaxDepth() == build_settings(estimator._given(Settings)).max_depth == 6
    assert build_settings(estimator._given(Settings)).max_leaves == 63 and GBDTRegressor().getMaxMemoryInMB() == 2048
