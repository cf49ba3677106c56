"""Which way a missing value goes in a feature that had none in training."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.sparse import csr_matrix

from spark_gbdt import train
from spark_gbdt.collective.base import SingleProcess
from tests.fitting import CutOff, cut_off_at, fit_with_summary

FIT = {"max_iter": 8, "max_depth": 4, "step_size": 0.5, "num_threads": 1}


def make_rows(empty_columns=0, rows=600):
    """Features 0 to 3 are: often 0, never 0, a flag that is mostly 1, and often 0 but also missing."""
    random = np.random.default_rng(0)
    matrix = np.zeros((rows, 4 + empty_columns), np.float32)
    matrix[:, :4] = random.uniform(1, 4, (rows, 4))
    matrix[:, 0] *= random.random(rows) < 0.8
    matrix[:, 2] = random.random(rows) < 0.8
    matrix[:, 3] *= random.random(rows) < 0.05
    label = matrix.sum(axis=1)
    matrix[:40, 3], label[:40] = np.nan, label[:40] + 5
    return matrix, label


def find_features_that_read_missing_as_zero(booster, matrix):
    def predict_with(feature, value):
        rows = matrix[:100].copy()
        rows[:, feature] = value
        return booster.predict(rows)

    return [feature for feature in range(4) if np.array_equal(predict_with(feature, 0), predict_with(feature, np.nan))]


@pytest.mark.parametrize(
    ("empty_columns", "settings", "expected"),
    [
        (0, {}, [0]),
        (0, {"grow_policy": "oblivious"}, [0]),
        (0, {"max_bins": 600, "monotone_constraints": {"f0": 1}}, [0]),
        (0, {"exportable_to": "xgboost"}, [0, 1, 2]),
        (30, {}, [0]),
        (4100, {}, [0]),
        (4100, {"exportable_to": "xgboost"}, [0, 1, 2]),
    ],
)
def test_the_values_decide_and_not_their_storage(empty_columns, settings, expected, device):
    matrix, label = make_rows(empty_columns)
    dense, sparse = (train(rows, label, **FIT, **settings, device=device) for rows in (matrix, csr_matrix(matrix)))
    assert dense.fingerprint() == sparse.fingerprint()
    assert find_features_that_read_missing_as_zero(dense, matrix) == expected


@pytest.mark.parametrize(("empty_columns", "store"), [(0, np.asarray), (30, csr_matrix)])
def test_validation_rows_are_measured_as_the_model_scores_them(empty_columns, store, device):
    matrix, label = make_rows(empty_columns)
    is_held = np.arange(600) % 3 == 0
    matrix[::6, 0] = matrix[::9, 1] = np.nan
    given = matrix.copy()
    booster = train(store(matrix), label, validation=is_held, metrics=["rmse"], **FIT, device=device)
    errors = booster.predict(matrix[is_held]) - label[is_held]
    assert booster.history["rmse"][-1] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)
    assert 0 in find_features_that_read_missing_as_zero(booster, matrix)
    np.testing.assert_array_equal(matrix, given)


def test_a_resumed_fit_has_the_same_trees_and_history(tmp_path):
    matrix, label = make_rows()
    matrix[::6, 0] = np.nan
    table = pa.table({"x": list(matrix), "y": label, "held": np.arange(600) % 3 == 0})
    arguments = {"features": ["x"], "label": "y", "validation": "held", "objective": "squared", "max_iter": 8}
    whole = train(table, **arguments, device="cpu")
    arguments |= {"checkpoint_dir": str(tmp_path), "checkpoint_interval": 2}
    with pytest.raises(CutOff):
        fit_with_summary(SingleProcess(), table, arguments, on_round=cut_off_at(4))
    resumed, summary = fit_with_summary(SingleProcess(), table, arguments)
    assert summary.resumed_rounds and (resumed.fingerprint(), resumed.history) == (whole.fingerprint(), whole.history)
