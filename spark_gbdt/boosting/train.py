"""Training without Spark: the code that a Spark worker runs, with a collective of one."""

from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.arrays import to_host
from spark_gbdt.backend import Backend, open_backend_for
from spark_gbdt.boosting.fit import fit_rows, warn_if_constant
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.data.matrices import MatrixFeatures
from spark_gbdt.data.raw import RawRows, rows_of_batches
from spark_gbdt.data.roles import Roles
from spark_gbdt.data.sources import is_matrix, matrix_runs, open_table
from spark_gbdt.data.targets import as_target
from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.model.booster import Booster
from spark_gbdt.settings import Settings, parse


def train(
    data: Any,
    label: Any = "label",
    *,
    features: Sequence[str] | None = None,
    categorical: Sequence[str | int] | None = None,
    weight: Any = None,
    num_threads: int | None = None,
    **settings: Any,
) -> Booster:
    """Train gradient-boosted trees in this process.

    Args:
        data: an Arrow table or stream, a pandas, Polars or cuDF frame, or a NumPy, CuPy or SciPy matrix.
        label: a column's name, or an array with one value for each row.
        features: a table's feature columns; by default all but the label and the weight. For a matrix, the names to
            give its columns; by default f0, f1, ...
        categorical: the features to treat as categories besides strings, by name or by position in `features`.
        weight: a column's name, or an array with one value for each row.
        num_threads: CPU threads; by default one for each core. It does not change the model.
        **settings: `objective`, `max_iter`, `step_size`, `max_depth`, `device` and the others in docs/settings.md.
    """
    checked = parse(Settings, settings)
    if label is None:
        raise SettingError("label must be a column's name or an array, but is None.")
    names = None if features is None else [str(name) for name in _listed("features", features)]
    declared = [] if categorical is None else _listed("categorical", categorical)
    with open_backend_for([data, label, weight], checked.device, num_threads) as backend:
        if is_matrix(data):
            roles, source = _matrix_source(data, _placed(label, backend), names, declared, _placed(weight, backend))
        else:
            roles, source = _table_source(data, label, names, declared, weight)
        booster, _ = fit_rows(source, roles, checked, backend, SingleProcess())
    warn_if_constant(booster)
    return booster


def _table_source(
    data: Any, label: Any, features: list[str] | None, categorical: list[str | int], weight: Any
) -> tuple[Roles, Iterator[RawRows]]:
    named = [target for target in (label, weight) if isinstance(target, str)]
    reader = open_table(data, None if features is None else [*features, *named])
    if features is None:
        # A label given as `frame["y"]` is still column y, which must not leak into the features.
        named += [str(target.name) for target in (label, weight) if getattr(target, "name", None) is not None]
        features = [name for name in reader.schema.names if name not in named]
    names = {"label": label, "weight": weight}
    for role, target in names.items():
        if target is not None and not isinstance(target, str):
            table = reader.read_all()
            names[role] = f"<{role}>"
            reader = table.append_column(names[role], as_target(role, to_host(target), table.num_rows)).to_reader()
    roles = Roles(names["label"], tuple(features), _by_name(categorical, features), names["weight"])
    return roles, rows_of_batches(reader, roles, is_stream=isinstance(data, pa.RecordBatchReader))


def _matrix_source(
    data: Any, label: Any, features: list[str] | None, categorical: list[str | int], weight: Any
) -> tuple[Roles, Iterator[RawRows]]:
    if isinstance(label, str) or isinstance(weight, str):
        raise DataError("A matrix has no column names. Pass its label, and any weight, as arrays.")
    runs = list(matrix_runs(data))
    rows, width = data.shape
    features = [f"f{column}" for column in range(width)] if features is None else features
    if len(features) != width:
        raise DataError(f"The matrix has {width} columns, but features names {len(features)}.")
    labels = as_target("label", label, rows)
    weights = None if weight is None else as_target("weight", weight, rows)

    def source() -> Iterator[RawRows]:
        first = 0
        while runs:
            matrix = MatrixFeatures(runs.pop(0))
            span = slice(first, first + matrix.rows)
            yield RawRows(matrix, labels[span], None if weights is None else weights[span])
            first = span.stop

    return Roles("<label>", tuple(features), _by_name(categorical, features), "<weight>"), source()


def _placed(target: Any, backend: Backend) -> Any:
    """Checking a long array of numbers takes the host longer than it takes the GPU to bin the rows."""
    is_plain = type(target) is np.ndarray and target.ndim == 1 and target.dtype.kind in "biuf" and target.dtype.isnative
    return backend.to_device(target) if is_plain and target.itemsize <= 8 else target


def _listed(argument: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SettingError(f"{argument} must be a list, such as [{values!r}].")
    return list(values)


def _by_name(categorical: list[str | int], features: list[str]) -> tuple[str, ...]:
    for entry in categorical:
        is_position = isinstance(entry, Integral) and not isinstance(entry, bool) and 0 <= entry < len(features)
        if not is_position and not isinstance(entry, str):
            raise SettingError(f"categorical holds {entry!r}, which is no name and no position below {len(features)}.")
        if is_position and str(entry) in features and features.index(str(entry)) != entry:
            raise SettingError(f"categorical holds {entry}, which is a position and another feature's name. Quote it.")
    return tuple(entry if isinstance(entry, str) else features[entry] for entry in categorical)
