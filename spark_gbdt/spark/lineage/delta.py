"""Finds the version of a Delta table in a plan, and pins it."""

from typing import Any

from pyspark.sql import DataFrame

from spark_gbdt.spark.lineage.plans import copy_with, is_file_relation, list_leaves, with_plan
from spark_gbdt.spark.lineage.record import Source, remove_credentials
from spark_gbdt.spark.scan.values import get_class_name

LOG_INDEX = "org.apache.spark.sql.delta.files.TahoeLogFileIndex"  # each query of it reads the latest version
PREPARED_INDEX = "org.apache.spark.sql.delta.stats.PreparedDeltaFileIndex"  # what the optimizer makes of that

_SNAPSHOT, _IS_TIME_TRAVEL = 3, -1  # positions in a `TahoeLogFileIndex`


def pin(jvm: Any, leaf: Any, name: str | None, snapshots: dict[str, Any]) -> tuple[Any, Source]:
    """Return a leaf that always reads the version that `leaf` would read now, and its description.

    `snapshots` holds the latest one of each table that has been pinned.
    """
    index = leaf.relation().location()
    snapshot = index.getSnapshot()
    if not index.isTimeTravelQuery():
        snapshot = snapshots.setdefault(index.path().toString(), snapshot)
    pinned = copy_with(index, {_SNAPSHOT: snapshot, _IS_TIME_TRAVEL: True})
    tables = jvm.org.apache.spark.sql.delta.DeltaTableUtils
    return tables.replaceFileIndex(leaf, pinned), _describe(index, snapshot, name)


def prepare_scans(frame: DataFrame) -> DataFrame:
    """Return a frame whose Delta tables have had their files selected, as the optimizer does for a query.

    Delta skips that step in a write to another connector, such as Iceberg, and then cannot apply deletion vectors.
    """
    spark: Any = frame.sparkSession
    plan = frame._jdf.queryExecution().analyzed()
    relations = (leaf.relation() for leaf in list_leaves(plan) if leaf.nodeName() == "LogicalRelation")
    indexes = (relation.location() for relation in relations if is_file_relation(relation))
    if LOG_INDEX not in map(get_class_name, indexes):
        return frame
    rule = spark._jvm.org.apache.spark.sql.delta.stats.PrepareDeltaScan(spark._jsparkSession)
    return with_plan(frame, rule.apply(plan))


def describe_prepared(index: Any, name: str | None) -> Source:
    """Describe the version that a planned scan reads."""
    return _describe(index, index.preparedScan().scannedSnapshot(), name)


def _describe(index: Any, snapshot: Any, name: str | None) -> Source:
    return {
        "kind": "delta",
        "name": name,
        "location": remove_credentials(index.path().toString()),
        "id": snapshot.metadata().id(),
        "version": snapshot.version(),
    }
