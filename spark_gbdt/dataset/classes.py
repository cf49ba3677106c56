"""Determines the classes of the label column from the label summaries of all workers."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.agreed_schema import InitialModelSchema
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.errors import DataError
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.targets import Classes, LabelSummary, check_class_count, encode_labels
from spark_gbdt.features.values import columns
from spark_gbdt.params.specs import label_text
from spark_gbdt.utils.arrays import namespace, to_host

_MAX_ROWS_TO_COUNT = 1_000_000  # in a larger table even a rare class has many rows, and counting takes time


def agree_on_labels(
    summaries: list[dict[str, Any]], roles: Roles, positive_label: Any, known: InitialModelSchema | None
) -> tuple[Classes | None, int]:
    """Return the classes in index order (None for regression or ranking), and the number of labels in a row.

    `summaries` holds the summary of every batch of every worker. An initial model's classes take precedence.
    """
    name = roles.label
    training = [LabelSummary(**summary["labels"]) for summary in summaries]
    validation = [LabelSummary(**summary["validation_labels"]) for summary in summaries]
    count = columns.check_one_length(name, {summary.count for summary in training}) or 1
    classes = known.classes if known else _infer_classes(training, count, roles)
    if positive_label is not None and not (known and classes and _is_named(classes[-1], positive_label)):
        classes = _put_positive_last(positive_label, classes if count == 1 and not known else None, name)
    if classes and count > 1 and isinstance(classes[0], str):
        raise DataError(f"Label column {name!r} holds {count} values in a row, but the model's classes are strings.")
    if classes and count == 1:
        _check_labels_in_classes(classes, training + validation, name, "the model" if known else "the training rows")
    return classes, count


def _infer_classes(summaries: list[LabelSummary], count: int, roles: Roles) -> Classes | None:
    label_type = summaries[0].kind
    if roles.task in ("regression", "ranking") or (roles.task is None and label_type == "number"):
        return None
    if count > 1:
        return list(range(count))
    if label_type == "boolean":
        return [False, True]
    if label_type == "number":
        return list(range(max(2, roles.min_classes, *(summary.largest + 1 for summary in summaries))))
    names = sorted({label for summary in summaries for label in summary.names})  # code point order is UTF-8 byte order
    if roles.has_numbered_classes:
        names.sort(key=Decimal)
    if len(names) == 1:
        raise DataError(f"Label column {roles.label!r} holds only {names[0]!r}. Classification needs two classes.")
    check_class_count(roles.label, len(names), "holds")
    return names


def _put_positive_last(positive: Any, classes: Classes | None, name: str) -> Classes:
    """Order two classes so that the positive one has index 1."""
    if classes is None or len(classes) != 2:
        raise DataError(
            f"The positive label is {positive!r}, but that is only for a new model of two classes in {name!r}."
        )
    is_positive = [_is_named(label, positive) for label in classes]
    if not any(is_positive):
        raise DataError(f"The positive label is {positive!r}, but the classes of {name!r} are {classes}.")
    return classes[::-1] if is_positive[0] else classes


def _is_named(label: Any, given: Any) -> bool:
    """Return whether `given` equals the label, as a value or as text."""
    return bool(label == given or label_text(label) == label_text(given))


def _check_labels_in_classes(classes: Classes, summaries: list[LabelSummary], name: str, source: str) -> None:
    allowed = set(classes)
    for summary in summaries:
        for label in summary.names if summary.kind == "text" else [summary.largest]:
            if label not in allowed:
                raise DataError(
                    f"Label column {name!r} holds {label!r}, which is no class of {source}. "
                    f"The classes begin with {classes[:5]}."
                )


def find_telling_share(
    batches: Sequence[CheckedRows], roles: Roles, classes: Classes | None, total_rows: int, collective: Collective
) -> float:
    """Return four times the share of the training rows that are not of the most common class, but at most 1.

    A table with a rare class shows about as much as a balanced one with that share of its rows.
    """
    if not classes or total_rows > _MAX_ROWS_TO_COUNT:
        return 1.0
    counts = np.zeros(len(classes), np.int64)
    for batch in batches:
        labels = encode_labels(roles.label, batch.load().label, classes)
        xp = namespace(labels)
        if batch.kept is not None:
            labels = labels[to_host(batch.kept) if xp is np else xp.asarray(batch.kept)]
        found, rows = map(to_host, xp.unique(labels.ravel(), return_counts=True))
        counts[found.astype(np.int64)] += rows
    collective.sum(counts)
    return min(1.0, 4 * int(counts.sum() - counts.max()) / int(counts.sum()))
