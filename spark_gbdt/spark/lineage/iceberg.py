"""Finds the snapshot of an Iceberg table in a plan, and pins it."""

from typing import Any

from spark_gbdt.spark.lineage.plans import copy_with, read_field
from spark_gbdt.spark.lineage.record import Source, describe_unknown, remove_credentials
from spark_gbdt.spark.scan.values import get_class_name

TABLE = "org.apache.iceberg.spark.source.SparkTable"

_TABLE, _OPTIONS, _TIME_TRAVEL = 0, 4, 5  # positions in a `DataSourceV2Relation`, which has the last from Spark 4.1
_PINNED = "spark-gbdt.pinned"


def pin(jvm: Any, leaf: Any, snapshots: dict[str, Any]) -> tuple[Any, Source]:
    """Return a leaf that always reads the snapshot that `leaf` would read now, and its description.

    `snapshots` holds an unchanging copy of each table that has been pinned.
    """
    table, options = leaf.table(), leaf.options()
    if leaf.productArity() > _TIME_TRAVEL and table.version() is not None:
        # Here a table object stays at its snapshot, but Spark loads it again for each query that is no time travel.
        version = jvm.org.apache.spark.sql.catalyst.analysis.AsOfVersion(str(table.snapshotId()))
        leaf = copy_with(leaf, {_TIME_TRAVEL: jvm.scala.Some(version)})
    elif table.snapshotId() is None and not options.containsKey(_PINNED):
        table.newScanBuilder(options)  # this refreshes the table, unless its catalog caches it
        # The option `snapshot-id` would not do, since it also selects the columns' names at that snapshot.
        frozen = snapshots.setdefault(
            table.table().name(), jvm.org.apache.iceberg.SerializableTable.copyOf(table.table())
        )
        table = getattr(jvm, TABLE)(frozen, *filter(None, [table.branch()]), False)
        # Without an option of its own the new leaf would equal the old one, and Spark would keep that.
        marked = jvm.org.apache.spark.sql.util.CaseInsensitiveStringMap({**options.asCaseSensitiveMap(), _PINNED: ""})
        leaf = copy_with(leaf, {_TABLE: table, _OPTIONS: marked})
    builder = table.newScanBuilder(options)
    schema, scan = read_field(jvm, builder, "schema"), read_field(jvm, builder.build(), "scan")
    if reason := _find_other_read(table, scan):
        return leaf, describe_unknown(reason, table.table().name())
    snapshot = scan and scan.snapshot()
    return leaf, _describe(table, snapshot and snapshot.snapshotId(), schema.schemaId())


def describe_planned(jvm: Any, node: Any) -> Source:
    """Describe the snapshot that a `BatchScanExec` reads."""
    table = node.table()
    if reason := _find_other_read(table, read_field(jvm, node.scan(), "scan")):
        return describe_unknown(reason, table.table().name())
    node.inputPartitions()  # Iceberg reports the snapshot when it lists the files, which it does once
    report = read_field(jvm, node.scan(), "scanReportSupplier").get()
    return _describe(table, report and report.snapshotId(), report and report.schemaId())


def _find_other_read(table: Any, scan: Any) -> str | None:
    """Return why the rows are not those of one snapshot, or None."""
    if not get_class_name(table.table()).endswith((".BaseTable", ".SerializableTable", ".RESTTable")):
        return "the rows are Iceberg's metadata"
    if scan is not None and "Incremental" in get_class_name(scan):
        return "the rows are the changes between two snapshots"
    return None


def _describe(table: Any, snapshot_id: int | None, schema_id: int | None) -> Source:
    name, location = table.table().name(), table.table().location()
    return {
        "kind": "iceberg",
        "name": None if "/" in name else name,  # Iceberg names a table at a path by that path
        "location": remove_credentials(location),
        "id": table.table().uuid().toString(),
        "version": snapshot_id,
        "schema_id": schema_id,
    }
