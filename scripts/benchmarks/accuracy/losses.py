"""The test loss of each task, computed by scikit-learn. Lower is better."""

import numpy as np
from sklearn import metrics

from .tables import Rows, Task


def compute_loss(task: Task, rows: Rows, predictions: np.ndarray) -> float:
    """Return the log loss, the RMSE, the Poisson deviance, or 1 minus the mean NDCG@10 with gains of 2^label - 1."""
    if task == "regression":
        return float(metrics.root_mean_squared_error(rows.labels, predictions))
    if task == "counts":
        return float(metrics.mean_poisson_deviance(rows.labels, predictions))
    if task == "ranking":
        starts = np.flatnonzero(np.diff(rows.groups)) + 1
        queries = zip(np.split(2**rows.labels - 1, starts), np.split(predictions, starts), strict=True)
        return 1 - float(np.mean([metrics.ndcg_score([gains], [scores], k=10) for gains, scores in queries]))
    shares = predictions.astype(np.float64) / predictions.sum(axis=1, keepdims=True, dtype=np.float64)
    return float(metrics.log_loss(rows.labels, shares, labels=np.arange(shares.shape[1])))
