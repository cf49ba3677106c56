"""Each library at the same setting. A fit says when each phase ends, and returns its predictor."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import BINS, CLASSES, DEPTH, L2, LEARNING_RATE, Problem


class Run(NamedTuple):
    problem: Problem
    trees: int
    device: str
    threads: int
    end_phase: Callable[[str], None]  # "boost" ends by itself, when the fit returns


Predictor = Callable[[np.ndarray], np.ndarray]


def spark_gbdt(run: Run) -> Predictor:
    from spark_gbdt import train
    from spark_gbdt.boosting.phases import phase_listener

    with phase_listener(lambda phase: None if phase == "boost" else run.end_phase(phase)):
        booster = train(
            run.problem.features,
            run.problem.labels,
            objective=run.problem.objective,
            max_iter=run.trees,
            max_depth=DEPTH,
            step_size=LEARNING_RATE,
            max_bins=BINS,
            reg_lambda=L2,
            min_child_weight=1,
            device=run.device,
            num_threads=run.threads,
        )
    return partial(booster.predict, device=run.device)


def xgboost(run: Run) -> Predictor:
    import xgboost as xgb

    objectives = {"logistic": "binary:logistic", "squared": "reg:squarederror", "softmax": "multi:softprob"}
    settings = {"objective": objectives[run.problem.objective], "device": run.device, "nthread": run.threads}
    settings |= {"max_depth": DEPTH, "eta": LEARNING_RATE, "max_bin": BINS, "reg_lambda": L2, **_classes(run)}
    place = import_module("cupy" if run.device == "cuda" else "numpy").asarray
    data = xgb.QuantileDMatrix(
        place(run.problem.features), place(run.problem.labels), max_bin=BINS, nthread=run.threads
    )
    run.end_phase("bin")
    model = xgb.train(settings, data, run.trees)

    def predict(features: np.ndarray) -> np.ndarray:
        predictions: Any = model.inplace_predict(place(features))
        return predictions.get() if run.device == "cuda" else predictions

    return predict


def _lightgbm_like(module: str, extra: dict[str, str], run: Run) -> Predictor:
    library = import_module(module)
    objectives = {"logistic": "binary", "squared": "regression", "softmax": "multiclass"}
    settings = {"objective": objectives[run.problem.objective], "device_type": run.device, "num_threads": run.threads}
    settings |= {"max_depth": DEPTH, "num_leaves": 2**DEPTH, "learning_rate": LEARNING_RATE, "max_bin": BINS}
    settings |= {"lambda_l2": L2, "min_data_in_leaf": 1, "min_sum_hessian_in_leaf": 1, "verbose": -1}
    settings |= _classes(run) | extra
    data = library.Dataset(run.problem.features, run.problem.labels, params=settings).construct()
    run.end_phase("bin")
    return library.train(settings, data, run.trees).predict


def _classes(run: Run) -> dict[str, int]:
    return {"num_class": CLASSES} if run.problem.objective == "softmax" else {}


LIBRARIES: dict[str, Callable[[Run], Predictor]] = {
    "spark_gbdt": spark_gbdt,
    "xgboost": xgboost,
    "lightgbm": partial(_lightgbm_like, "lightgbm", {}),
    "falcata": partial(_lightgbm_like, "falcata", {"quant_mode": "fixedpoint"}),
}
