"""Notices that a column of indexes comes from another fitted indexer than in training.

`StringIndexer`, `VectorIndexer` and `QuantileDiscretizer` list in Spark's ML metadata what each index stands for, and
fitting one to other rows changes that list. A model keeps only its length and its digest, since values may be private.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import DataError
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.schema import FeatureSchema

LABEL = "label"  # the key of the label's indexer. That of a feature's is the feature's number
_UNKNOWN = "__unknown"  # what `handleInvalid="keep"` appends to the list


def describe_indexers(attribute: Mapping[str, Any]) -> dict[int, str]:
    """Return the length and the digest of each list of values in a column's `ml_attr`, by slot."""
    return {slot: _describe(values) for slot, values in _list_values(attribute)}


def record_indexers(roles: Roles, schema: FeatureSchema, initial: ModelContents | None) -> dict[str, str]:
    """Return the descriptions that a fit's model records: those of its columns, or else the initial model's."""
    recorded = dict(get_indexers(initial)) if initial else {}
    for name, by_slot in roles.indexers.items():
        keys = [LABEL] if name == roles.label else schema.find_features(name, "Indexed column")
        recorded |= {str(keys[slot]): text for slot, text in by_slot.items() if slot < len(keys)}
    return recorded


def get_indexers(model: ModelContents) -> dict[str, str]:
    """Return the descriptions that the model has recorded, by feature number or `LABEL`."""
    stored = model.metadata.get("indexers")
    return stored if isinstance(stored, dict) else {}


def check_feature_indexers(
    model: ModelContents, index: int, name: str, attribute: Mapping[str, Any], order: Sequence[int] | None
) -> None:
    """Raise DataError if the `ml_attr` of the input's column `name` shows other indexers than the model's column had.

    `index` is the number of the model's column, and `order` has the input's slot for each of its slots if they differ.
    """
    if known := get_indexers(model):
        span = model.schema.feature_names.find_span(index)
        features = dict(zip(order, span, strict=True)) if order else None
        for slot, values in _list_values(attribute):
            if slot in range(len(span)):
                feature = features[slot] if features else span[slot]
                subject = f"Slot {slot} of column {name!r}" if "attrs" in attribute else f"Column {name!r}"
                _check(subject, values, known.get(str(feature)))


def check_label_indexer(model: ModelContents, name: str, attribute: Mapping[str, Any]) -> None:
    """Raise DataError if the label's `ml_attr` shows that its indexes stand for other classes than the model's."""
    for _, values in _list_values(attribute) if "vals" in attribute else ():
        _check(f"Label column {name!r}", values, get_indexers(model).get(LABEL))


def _check(subject: str, values: list[str], known: str | None) -> None:
    """Raise DataError unless the values begin with the known ones. Further values are simply unseen."""
    count = str(known).partition(":")[0]
    if count.isdecimal() and _describe(values[: int(count)]) != known:
        raise DataError(
            f"{subject} was indexed with another list of values than in training, so its indexes may stand for other "
            "categories. Build it with the fitted indexer that the model was trained with, or train on the raw column."
        )


def _list_values(attribute: Mapping[str, Any]) -> Iterator[tuple[int, list[str]]]:
    """Yield each slot that has a list of values, with that list. A column of single values has the slot 0."""
    is_single = attribute.get("type") == "nominal"
    for entry in [attribute] if is_single else attribute.get("attrs", {}).get("nominal", []):
        if values := entry.get("vals"):
            yield 0 if is_single else entry["idx"], values[:-1] if values[-1] == _UNKNOWN else values


def _describe(values: list[str]) -> str:
    return f"{len(values)}:{hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]}"
