"""Walks a DataFrame's plan, to describe its sources and to pin its Delta and Iceberg tables.

Such a table is read at its latest version by every query, and a fit may run several: one for each attempt, for each
group of a grid, and in the command for each look at the label.
"""

import logging
from collections.abc import Iterator
from typing import Any

from pyspark.sql import DataFrame

from spark_gbdt.spark.lineage import delta, files, iceberg
from spark_gbdt.spark.lineage.plans import is_file_relation, list_leaves, plan_again, replace_leaves
from spark_gbdt.spark.lineage.record import Source, describe_unknown
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line, is_connect
from spark_gbdt.spark.scan.values import get_class_name

logger = logging.getLogger("spark_gbdt")

_FILE_TABLES = "org.apache.spark.sql.execution.datasources.v2."
# These leaves read nothing, or repeat another part of the plan.
_NO_SOURCES = ("CTERelationRef", "OneRowRelation", "Range", "ReusedExchange", "ReusedSubquery", "UnionLoopRef")
_REASONS = {
    "the rows come from an RDD, a checkpoint or the driver": ("LogicalRDD", "ExternalRDD", "Scan ExistingRDD", "Scan"),
    "the rows come from the driver": ("LocalRelation", "LocalTableScan", "CommandResult"),
}


def pin_sources(frame: DataFrame) -> tuple[DataFrame, list[Source]]:
    """Return a frame whose every query reads the tables' versions that `frame` would read now, and its sources.

    Raise `DataError` if it reads the files of a Delta or Iceberg table as plain files.
    """
    if is_connect(frame.sparkSession):
        return frame, [describe_unknown("Spark Connect does not show the plan")]
    if frame.isStreaming:
        return frame, [describe_unknown("the rows are a stream")]
    try:
        walk = _Walk(frame)
        return walk.run(), walk.sources
    except SPARK_ERRORS as error:
        # Catalyst is no stable interface. If the fault lies in the query, running it reports that in full.
        logger.warning("The tables' versions are neither pinned nor recorded: %s", first_line(error))
        return frame, [describe_unknown("Spark's plan could not be inspected")]


class _Walk:
    """One pass over a frame's leaves, which collects the sources and the pinned leaves."""

    def __init__(self, frame: DataFrame) -> None:
        self._frame, self._spark, self._jvm = frame, frame.sparkSession, frame.sparkSession._jvm
        self._query = plan_again(frame)
        self._pinned: dict[Any, Any] = {}
        self._snapshots: dict[str, Any] = {}  # so that both sides of a self-join get the same one
        # A self-join repeats its leaves, and each look at a folder takes requests to its store.
        self._seen, self._checked = self._jvm.java.util.IdentityHashMap(), set[str]()  # type: ignore[union-attr]
        self.sources: list[Source] = []

    def run(self) -> DataFrame:
        """Fill `sources`, and return the pinned frame."""
        # Caches are looked up first, since a pinned table would no longer match the plan that was cached.
        plan = self._query.withCachedData()
        for source in self._describe_plan(plan):
            if source not in self.sources:
                self.sources.append(source)
        has_tables = self._pinned or any("version" in source for source in self.sources)
        return replace_leaves(self._frame, plan, self._pinned) if has_tables else self._frame

    def _describe_plan(self, plan: Any) -> Iterator[Source]:
        """Describe a logical plan, or the physical plan of a cache."""
        for leaf in list_leaves(plan):
            match get_class_name(leaf).rpartition(".")[2]:
                case "InMemoryRelation":
                    if self._is_new(cache := leaf.cacheBuilder()):
                        yield from self._describe_plan(cache.cachedPlan())
                case "InMemoryTableScanExec":
                    yield from self._describe_plan(leaf.relation())
                case "AdaptiveSparkPlanExec":
                    yield from self._describe_plan(leaf.inputPlan())
                case "LogicalRelation":
                    yield from self._describe_relation(leaf, _find_catalog_name(leaf), is_planned=False)
                case "FileSourceScanExec":
                    table = leaf.tableIdentifier()
                    name = table.get().unquotedString() if table.isDefined() else None
                    yield from self._describe_relation(leaf, name, is_planned=True)
                case "DataSourceV2Relation":
                    yield self._describe_table(leaf, is_planned=False)
                case "BatchScanExec":
                    yield self._describe_table(leaf, is_planned=True)
                case "HiveTableRelation":
                    yield describe_unknown("Hive's reader lists the files", leaf.tableMeta().qualifiedName())
                case kind if kind.removesuffix("Exec") not in _NO_SOURCES:
                    known = (reason for reason, names in _REASONS.items() if leaf.nodeName() in names)
                    yield describe_unknown(next(known, f"the rows come from a {kind}"))

    def _describe_relation(self, leaf: Any, name: str | None, is_planned: bool) -> Iterator[Source]:
        relation = leaf.relation()
        if not is_file_relation(relation):
            yield describe_unknown(f"the rows come from a {get_class_name(relation).rpartition('.')[2]}", name)
            return
        index = relation.location()
        if (kind := get_class_name(index)) == delta.LOG_INDEX and not is_planned:
            self._pinned[leaf], source = delta.pin(self._jvm, leaf, name, self._snapshots)
            yield source
        elif kind == delta.PREPARED_INDEX:
            yield delta.describe_prepared(index, name)
        elif not self._is_new(index):
            return
        elif kind in files.LISTED_INDEXES:
            yield files.describe(self._spark, index, _name_format(relation.fileFormat()), name, self._checked)
        elif kind == files.CATALOG_INDEX:
            for listed in [index] if is_planned else self._prune_partitions(name):
                if get_class_name(listed) == files.CATALOG_INDEX:
                    listed = listed.filterPartitions(self._jvm.PythonUtils.toSeq([]))  # type: ignore[union-attr]
                yield files.describe(self._spark, listed, _name_format(relation.fileFormat()), name, self._checked)
        else:
            yield describe_unknown(f"the files are listed by {kind}", name)

    def _describe_table(self, leaf: Any, is_planned: bool) -> Source:
        table = leaf.table()
        if (kind := get_class_name(table)) == iceberg.TABLE:
            if is_planned:
                return iceberg.describe_planned(self._jvm, leaf)
            self._pinned[leaf], source = iceberg.pin(self._jvm, leaf, self._snapshots)
            return source
        if kind.startswith(_FILE_TABLES) and kind.endswith("Table") and "jdbc" not in kind:
            return files.describe(self._spark, table.fileIndex(), table.formatName().lower(), None, self._checked)
        # A connector may put its options, and so a password, in the name of a table that has no catalog.
        name = table.name() if not is_planned and leaf.catalog().isDefined() else None
        return describe_unknown(f"the rows come from a {kind.rpartition('.')[2]}", name)

    def _is_new(self, value: Any) -> bool:
        """Return whether the walk meets this JVM object for the first time."""
        return self._seen.put(value, True) is None

    def _prune_partitions(self, name: str | None) -> Iterator[Any]:
        """Yield a catalog table's file indexes after optimization, so that no partition is listed in vain."""
        for leaf in list_leaves(self._query.optimizedPlan()):
            if leaf.nodeName() == "LogicalRelation" and _find_catalog_name(leaf) == name:
                yield leaf.relation().location()


def _find_catalog_name(relation: Any) -> str | None:
    table = relation.catalogTable()
    return table.get().qualifiedName() if table.isDefined() else None


def _name_format(file_format: Any) -> str:
    return get_class_name(file_format).rpartition(".")[2].removesuffix("FileFormat").lower()
