"""Turns the table or matrix that `train` is given into column roles and batches of rows."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.dataset.raw_rows import RawRows, rows_of_batches
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.slot_matching import assemble_columns, find_slot_orders, find_used_features
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.features.batch_features import MatrixFeatures, column_of
from spark_gbdt.features.leaks.derived_classes import refuse_class_sources
from spark_gbdt.features.leaks.derived_labels import find_sources
from spark_gbdt.features.leaks.matrix_labels import clear_columns, find_label_columns
from spark_gbdt.features.leaks.target_copies import find_copies, find_recodings
from spark_gbdt.features.name_matching import match_names, order_like_model, pair_names
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.slot_order import reorder_columns
from spark_gbdt.features.targets import Target, as_target
from spark_gbdt.features.values.columns import has_slots
from spark_gbdt.features.values.inputs import matrix_batches, open_table
from spark_gbdt.features.values.struct_fields import add_arrow_fields
from spark_gbdt.features.wide_matrices import describe_wide_matrix
from spark_gbdt.utils.arrays import Array, to_host

_log = logging.getLogger("spark_gbdt")


def open_table_rows(
    data: Any,
    features: list[str] | None,
    categorical: list[str | int],
    targets: dict[str, Any],
    initial: ModelContents | None,
) -> tuple[Roles, Iterator[RawRows]]:
    """Return the column roles and the row batches of a table.

    A target that is given as an array is appended to the table as a column named "<role>".
    """
    names: dict[str, Any] = {role: target for role, target in targets.items() if isinstance(target, str)}
    labels = targets["label"]
    are_strings = isinstance(labels, list | tuple) and set(map(type, labels)) == {str}
    may_be_names = are_strings and len(set(labels)) == len(labels)
    known = [column.name for column in initial.schema.columns] if initial else []
    wanted = [*(known if features is None else features), *names.values()]
    zones = initial.schema.zones if initial else None
    reader = open_table(data, None if features is None or may_be_names else wanted, zones)
    reader = add_arrow_fields(reader, wanted)
    schema, is_listed, arrays = reader.schema, features is not None, [role for role in targets if role not in names]
    taken = [*names.values(), *(name for target in targets.values() for name in _target_column_names(target))]
    if may_be_names and set(labels) <= set(reader.schema.names):
        table, taken = reader.read_all(), [*taken, *labels]
        targets = targets | {"label": np.column_stack([column_of(table, name).to_numpy() for name in labels])}
        reader = table.to_reader()
        if shared := set(labels) & set(features or ()):
            raise DataError(f"The label column {shared.pop()!r} is also among the features.")
        arrays.remove("label")
    if features is None:
        features = [name for name in reader.schema.names if name not in taken]
        if pairs := pair_names(known, features):
            features = [features[pairs[place]] if place in pairs else name for place, name in enumerate(known)]
            is_listed = True
    declared, copies = _resolve_categorical(categorical, features), set()
    for role, target in targets.items():
        if role not in names:
            table = reader.read_all()
            names[role], values = f"<{role}>", as_target(role, to_host(target), table.num_rows)
            copies |= _find_role_columns(table, features, role, values, is_listed) if role in arrays else set()
            if role == "label" and role in arrays and not is_listed:
                others = [name for name in features if name not in copies]
                copies |= _find_label_sources(table, others, declared, values)
                if len(others) > 1 and not (copies or any(_target_column_names(target))):  # its source is unknown
                    refuse_class_sources(table, set(others), values)
            reader = table.append_column(names[role], values).to_reader()
    if copies.issuperset(features):  # with no other column, the user must mean these as features
        copies = set()
    features = [name for name in features if name not in copies]
    roles = Roles(features=tuple(features), categorical=tuple(name for name in declared if name not in copies), **names)
    label_types = [field.type for field in reader.schema if field.name == roles.label]
    roles = replace(roles, has_categorical_label=any(map(_is_categorical, label_types)))
    roles = _match_columns(roles, initial, schema) if initial else roles
    return roles, rows_of_batches(reader, roles, is_stream=isinstance(data, pa.RecordBatchReader))


def _find_role_columns(table: pa.Table, features: list[str], role: str, values: Any, is_listed: bool) -> set[str]:
    """Return the features that are really the column from which a role's array was taken, and so are left out.

    Features that the user or an initial model has listed are never left out, so the label among them is an error.
    """
    if role != "label" and (is_listed or role not in ("weight", "validation")):
        return set()
    copies = find_copies(table, features, values)
    for name, slot in copies.items() if role == "label" else ():
        if slot or is_listed:
            raise DataError(f"The feature {slot or name!r} holds the same values as the label. Leave it out.")
    return {name for name, slot in copies.items() if slot is None}


def _find_label_sources(table: pa.Table, features: list[str], categorical: Sequence[str], label: Target) -> set[str]:
    """Return the features from which the label's array seems to have been computed, unless they are the only ones."""
    if len(features) < 2:
        return set()
    sources = find_sources(table, set(features).difference(categorical), label)
    if sources and len(sources) < len(features):
        _log.warning(
            "The label is a function of column %r, so that column is no feature. To use it, list it in `features`.",
            min(sources),
        )
    sources |= find_recodings(table, features, label)
    return sources if len(sources) < len(features) else set()


def _match_columns(roles: Roles, initial: ModelContents, schema: pa.Schema) -> Roles:
    """Return the roles with a table's feature columns, and their slots, in the order of the initial model."""
    known = [column.name for column in initial.schema.columns]
    fields = [field for field in schema if (field.name,) == roles.features]
    if len(known) > len(fields) == 1 and has_slots(fields[0].type):
        initial, known = assemble_columns(initial, fields[0].name), [fields[0].name]
    if len(known) != len(roles.features):  # single columns may stand for the slots of a Vector
        known = list(initial.schema.feature_names)
        return replace(roles, features=tuple(order_like_model(known, roles.features, "The data")))
    features = order_like_model(known, roles.features, "The data")
    return replace(roles, features=tuple(features), slot_orders=find_slot_orders(initial, schema, features))


def _target_column_names(target: Any) -> list[str]:
    """Return the column names that a target array carries.

    A label given as `frame["y"]` is still column y, which must not leak into the features.
    """
    if getattr(target, "ndim", 2) == 2 and hasattr(target, "columns"):
        names = list(target.column_names if isinstance(target, pa.Table) else target.columns)
        return [] if names == list(range(len(names))) else list(map(str, names))  # pandas numbers nameless columns
    return [] if getattr(target, "name", None) is None else [str(target.name)]


def open_matrix_rows(
    data: Any,
    features: Sequence[str] | None,
    categorical: list[str | int],
    targets: dict[str, Any],
    initial: ModelContents | None,
) -> tuple[Roles, Iterator[RawRows]]:
    """Return the column roles and the row batches of a matrix, whose targets must be arrays."""
    if any(isinstance(target, str) for target in targets.values()):
        raise DataError("A matrix has no column names. Pass its label, and any weight or the like, as arrays.")
    batches = list(matrix_batches(data, is_cut=bool(categorical)))
    rows, width = data.shape
    known, is_listed = initial.schema.feature_names if initial else (), features is not None
    wide = None if is_listed else describe_wide_matrix(width, initial.schema if initial else None)
    if wide:
        features = wide.feature_names
    elif features is None:
        features = list(known) if len(known) == width else [f"f{column}" for column in range(width)]
    if len(features) != width:
        raise DataError(f"The matrix has {width} columns, but features names {len(features)}.")
    declared = _resolve_categorical(categorical, features)
    order = [] if wide else match_names(known, features, "features")
    if order != sorted(order):
        features, batches = [features[source] for source in order], [reorder_columns(part, order) for part in batches]
    columns = [column.name for column in wide.columns] if wide else features
    vectors = [column for column in wide.columns if column.slots] if wide else []
    arrays = {role: as_target(role, target, rows) for role, target in targets.items()}
    if not is_listed:
        batches = _without_label(batches, arrays["label"], features, initial)

    def source() -> Iterator[RawRows]:
        first = 0
        while batches:
            matrix = MatrixFeatures(batches.pop(0), vectors)
            yield RawRows(matrix, **{role: array[first : first + matrix.rows] for role, array in arrays.items()})
            first += matrix.rows

    names: dict[str, Any] = {role: f"<{role}>" for role in targets}
    names["slot_names"] = {column.name: column.slot_names for column in vectors if column.slot_names}
    is_categorical = isinstance(arrays["label"], pa.ChunkedArray) and _is_categorical(arrays["label"].type)
    return Roles(features=tuple(columns), categorical=declared, has_categorical_label=is_categorical, **names), source()


def _without_label(
    batches: list[Array], label: Target, features: Sequence[str], initial: ModelContents | None
) -> list[Array]:
    """Return the batches with the columns that repeat the label cleared, unless they are all or a model uses them."""
    copies = find_label_columns(batches, label)
    copies = sorted(set(copies) - find_used_features(initial)) if copies and initial else copies
    if len(copies) in (0, len(features)):
        return batches
    _log.warning(
        "Column %d of the matrix holds the label, so no tree uses it. To use it, name the columns in `features`.",
        copies[0],
    )
    return [clear_columns(batch, copies) for batch in batches]


def _is_categorical(label_type: pa.DataType) -> bool:
    """Return whether this is a categorical of integers, whose type says that its numbers are not amounts."""
    return bool(pa.types.is_dictionary(label_type) and pa.types.is_integer(label_type.value_type))


def _resolve_categorical(categorical: list[str | int], features: Sequence[str]) -> tuple[str, ...]:
    """Check the entries of `categorical`, and replace positions by feature names."""
    for entry in categorical:
        is_position = isinstance(entry, Integral) and not isinstance(entry, bool) and 0 <= entry < len(features)
        if not is_position and not isinstance(entry, str):
            raise SettingError(f"categorical holds {entry!r}, which is no name and no position below {len(features)}.")
        # The names of a very wide matrix are no list, and take too long to search.
        if (
            is_position
            and isinstance(features, list)
            and str(entry) in features
            and features.index(str(entry)) != entry
        ):
            raise SettingError(f"categorical holds {entry}, which is a position and another feature's name. Quote it.")
    return tuple(entry if isinstance(entry, str) else features[entry] for entry in categorical)
