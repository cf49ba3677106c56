"""Chooses a fit's origins, and measures its labels from them, so that the float32 kernels see only small numbers."""

from dataclasses import replace

import numpy as np

from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.label_medians import MAX_RATIO_FOR_XGBOOST, remove_offsets
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.ensemble.links import means
from spark_gbdt.ensemble.origins import move_origins, sum_constants
from spark_gbdt.errors import DataError
from spark_gbdt.objectives.definitions import Objective
from spark_gbdt.training.resolve import FitPlan
from spark_gbdt.utils import exact_math
from spark_gbdt.utils.arrays import flush_subnormals, namespace


def choose_origins(plan: FitPlan, dataset: Dataset) -> FitPlan:
    """Return the plan with origins in its objective and its initial model, if the labels or that model need them.

    A new model's origins are the labels' medians. A continued model keeps its own, or gets its starting constants as
    such. A refit moves them towards the new medians, as it moves the leaves.
    """
    objective, initial, settings, medians = plan.objective, plan.initial, plan.settings, dataset.label_medians
    is_log = objective.link == "log"
    if not medians or objective.task != "regression":
        return plan
    if initial is not None and settings.only_evaluates:
        return replace(plan, objective=replace(objective, origins=initial.origins))
    if settings.exportable_to == "xgboost":
        has_offsets = plan.roles.offset is not None and not is_log
        raise DataError(
            f"No model of label column {plan.roles.label!r} can be exported to xgboost, which predicts in float32: the "
            f"labels{' or their offsets' * has_offsets} are over {MAX_RATIO_FOR_XGBOOST:,} times "
            "as large as their spread. Export to lightgbm or onnx, or subtract the large part from the labels."
        )
    origins = np.array(medians)
    if is_log:
        origins = exact_math.log(np.where(origins >= np.finfo(np.float32).tiny, origins, 1.0))
    if initial is not None:
        kept = settings.refit_decay if settings.refit else 1
        earlier = np.array(initial.origins or sum_constants(initial))[: len(origins)]  # quantiles share one label
        origins = kept * earlier + (1 - kept) * origins
    by_output = tuple(np.broadcast_to(origins + 0.0, objective.outputs).tolist())
    if initial is not None and initial.origins != by_output:
        initial = move_origins(initial, by_output)
    return replace(plan, objective=replace(objective, origins=by_output), initial=initial)


def find_centers(objective: Objective, dataset: Dataset) -> tuple[float, ...]:
    """Return the number that is subtracted from each label, or () if the labels stay as they are.

    A ranker needs no origins, since only the order of its labels matters, but float32 must not merge those.
    """
    if objective.task == "ranking":
        return dataset.label_medians
    origins = objective.origins[: dataset.label_count]
    return tuple(means(np.array(origins)).tolist()) if origins and objective.link == "log" else origins


def center_labels(dataset: Dataset, objective: Objective) -> Dataset:
    """Take the offsets and the centres out of the labels in float64, in place, and return the changed dataset.

    The rows of a regression then have no float32 offsets. Their exact labels and offsets stay, for the metrics and
    the user's functions.
    """
    if not dataset.label_medians:
        return dataset
    centers = find_centers(objective, dataset)

    def center(batch: EncodedRows) -> EncodedRows:
        labels, offsets = batch.exact_labels, batch.exact_offsets
        if not centers:  # another fit of a grid needed the exact values
            return replace(batch, exact_labels=None, exact_offsets=None)
        assert labels is not None
        if objective.task == "ranking":
            batch = replace(batch, exact_offsets=None)
        elif offsets is not None:
            batch, labels = replace(batch, offsets=None), remove_offsets(labels, offsets, objective.link == "log")
        return replace(batch, labels=flush_subnormals(labels - namespace(labels).asarray(centers)))

    dataset.validation[:] = map(center, dataset.validation)
    return replace(dataset.map_training(center), label_centers=centers)
