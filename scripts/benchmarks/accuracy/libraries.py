"""Fits each library with nothing set but the task, the threads, the device and which columns are categories."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import spark_gbdt

from .tables import Rows, Task

Predict = Callable[[pd.DataFrame], np.ndarray]  # gives a probability for each class, or else one number for each row


def _list_strings(features: pd.DataFrame) -> list[str]:
    return list(features.select_dtypes(object))


def _with_numeric_times(features: pd.DataFrame) -> pd.DataFrame:
    """Replace timestamps, which the other libraries refuse, by their seconds since 1970."""
    return features.assign(
        **{name: features[name].astype("int64") / 1e6 for name in features.select_dtypes("datetimetz")}
    )


def _fit_categoricals(model: Any, task: Task, rows: Rows, **arguments: Any) -> Predict:
    """Fit a scikit-learn estimator that takes pandas' categories. An unseen value is missing."""
    types = {name: pd.CategoricalDtype(rows.features[name].dropna().unique()) for name in _list_strings(rows.features)}

    def prepare(features: pd.DataFrame) -> pd.DataFrame:
        return _with_numeric_times(features).astype(types)

    model.fit(prepare(rows.features), rows.labels, **arguments)
    return lambda features: _predict(model, task, prepare(features))


def _predict(model: Any, task: Task, features: pd.DataFrame) -> np.ndarray:
    return model.predict_proba(features) if task in ("binary", "multiclass") else model.predict(features)


def fit_ours(task: Task, rows: Rows, threads: int, device: str, **settings: Any) -> Predict:
    objective = {"binary": "logistic", "multiclass": "softmax", "counts": "poisson"}.get(task, "auto")
    query = rows.groups if task == "ranking" else None
    booster = spark_gbdt.train(
        rows.features, rows.labels, objective=objective, query=query, device=device, num_threads=threads, **settings
    )

    def predict(features: pd.DataFrame) -> np.ndarray:
        predictions = booster.predict(features).astype(np.float64)
        return np.column_stack([1 - predictions, predictions]) if task == "binary" else predictions

    return predict


def fit_xgboost(task: Task, rows: Rows, threads: int, device: str) -> Predict:
    import xgboost

    options = {"n_jobs": threads, "enable_categorical": True, "device": device}
    if task == "ranking":
        return _fit_categoricals(xgboost.XGBRanker(**options), task, rows, qid=rows.groups)
    if task == "counts":
        options["objective"] = "count:poisson"
    kind = xgboost.XGBClassifier if task in ("binary", "multiclass") else xgboost.XGBRegressor
    return _fit_categoricals(kind(**options), task, rows)


def fit_lightgbm(task: Task, rows: Rows, threads: int, device: str) -> Predict:
    """Its published wheel has no CUDA, so it always runs on the CPU."""
    import lightgbm

    options = {"n_jobs": threads, "verbose": -1}
    if task == "ranking":
        sizes = np.unique(rows.groups, return_counts=True)[1]
        return _fit_categoricals(lightgbm.LGBMRanker(**options), task, rows, group=sizes)
    if task == "counts":
        options["objective"] = "poisson"
    kind = lightgbm.LGBMClassifier if task in ("binary", "multiclass") else lightgbm.LGBMRegressor
    return _fit_categoricals(kind(**options), task, rows)


def fit_catboost(task: Task, rows: Rows, threads: int, device: str) -> Predict:
    import catboost

    strings = _list_strings(rows.features)
    options = {"thread_count": threads, "cat_features": strings, "verbose": False, "allow_writing_files": False}
    options["task_type"] = "GPU" if device == "cuda" else "CPU"

    def prepare(features: pd.DataFrame) -> pd.DataFrame:
        return _with_numeric_times(features).assign(**{name: features[name].fillna("<null>") for name in strings})

    if task == "ranking":
        model = catboost.CatBoostRanker(**options).fit(prepare(rows.features), rows.labels, group_id=rows.groups)
    else:
        if task == "counts":
            options["loss_function"] = "Poisson"
        kind = catboost.CatBoostClassifier if task in ("binary", "multiclass") else catboost.CatBoostRegressor
        model = kind(**options).fit(prepare(rows.features), rows.labels)
    return lambda features: _predict(model, task, prepare(features))


def fit_constant(task: Task, rows: Rows, threads: int, device: str) -> Predict:
    """Predict the classes' shares, or the mean label."""
    is_class = task in ("binary", "multiclass")
    value = np.bincount(rows.labels.astype(int)) / len(rows.labels) if is_class else rows.labels.mean()
    return lambda features: np.broadcast_to(value, (len(features), *value.shape))


OURS, BEST, CONSTANT = "spark_gbdt", "spark_gbdt_best", "constant"
PEERS = {"catboost": fit_catboost, "lightgbm": fit_lightgbm, "xgboost": fit_xgboost}
LIBRARIES: dict[str, Callable[..., Predict]] = {
    OURS: fit_ours,
    BEST: partial(fit_ours, quality="best"),
    **PEERS,
    CONSTANT: fit_constant,
}
