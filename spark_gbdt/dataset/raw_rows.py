"""Defines a batch of rows before encoding, and builds such batches from Arrow data and from columns on a GPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from spark_gbdt.backends.cuda.cudf_source import DeviceFloats
from spark_gbdt.features import targets
from spark_gbdt.features.batch_features import Features, TableFeatures, column_of
from spark_gbdt.features.device.cudf_features import CudfFeatures
from spark_gbdt.features.device.upload import UploadedColumns
from spark_gbdt.features.device.uploaded_features import UploadedFeatures
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.slot_order import reorder_slots
from spark_gbdt.features.values.inputs import table_batches


@dataclass(frozen=True)
class RawRows:
    """A batch as it arrives: the features, the label, and each other column that has a role."""

    features: Features
    label: targets.Target
    weight: targets.Target | None = None
    offset: targets.Target | None = None
    time: targets.Target | None = None
    query: targets.Target | None = None
    group: targets.Target | None = None
    validation: targets.Target | None = None
    table: pa.Table | None = None  # those of these columns that are Arrow's
    is_spillable: bool = False  # whether they are all in `table`, and spilling it would free their memory
    uploaded: UploadedColumns | None = None  # the features of `table` that are on the GPU too

    def with_upload(self, uploaded: UploadedColumns, roles: Roles) -> "RawRows":
        """Return the same rows, with features that are encoded from the uploaded columns."""
        if isinstance(self.features, CudfFeatures):
            host = UploadedFeatures(self.table, list(self.features.host.columns), uploaded)
            return replace(self, features=self.features.with_host(host), uploaded=uploaded)
        return replace(self, features=UploadedFeatures(self.table, roles.features, uploaded), uploaded=uploaded)


def rows_of_batches(batches: Iterable[pa.RecordBatch], roles: Roles, is_stream: bool = True) -> Iterator[RawRows]:
    """Return raw batches for Arrow record batches.

    They may spill only if `is_stream`, since otherwise the caller keeps the data in memory anyway.
    """
    return (
        rows_of_table(reorder_slots(table, roles.slot_orders), roles, is_stream) for table in table_batches(batches)
    )


def rows_of_table(table: pa.Table, roles: Roles, is_spillable: bool = False) -> RawRows:
    """Pick the feature columns and the other role columns out of an Arrow table."""
    features, by_role = TableFeatures(table, roles.features), _select_targets(table, roles)
    used = dict.fromkeys([*roles.features, *roles.targets])
    return RawRows(features, **by_role, table=table.select(list(used)), is_spillable=is_spillable)


def rows_on_device(
    floats: DeviceFloats, columns: Sequence[InputColumn], rest: pa.Table, roles: Roles, threads: int
) -> RawRows:
    """Combine columns on the GPU with the same rows' other columns, `rest`, into one raw batch.

    `floats` holds the slots of `columns` in feature order.
    """
    device_names = {column.name for column in columns}
    host = TableFeatures(rest, [name for name in roles.features if name not in device_names])
    features = CudfFeatures(floats.values, floats.exact, columns, host, threads)
    return RawRows(features, **_select_targets(rest, roles), table=rest)


def _select_targets(table: pa.Table, roles: Roles) -> dict[str, pa.ChunkedArray]:
    return {role: column_of(table, name) for role, name in roles.by_role.items()}
