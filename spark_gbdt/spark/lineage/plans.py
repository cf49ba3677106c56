"""Reads and copies the nodes of Spark's plans through Py4J."""

from collections.abc import Iterator, Mapping
from typing import Any

from pyspark.sql import DataFrame

from spark_gbdt.spark.scan.values import iterate_scala

_FILE_RELATION = "org.apache.spark.sql.execution.datasources.HadoopFsRelation"


def plan_again(frame: DataFrame) -> Any:
    """Return a new query of the frame, which sees the caches and the tables as they are now."""
    earlier = frame._jdf.queryExecution()
    return earlier.sparkSession().sessionState().executePlan(earlier.commandExecuted(), earlier.mode())


def list_leaves(plan: Any) -> Iterator[Any]:
    """Yield the leaves of a logical or physical plan, with those of its subqueries."""
    for part in (plan, *iterate_scala(plan.subqueriesAll())):
        yield from iterate_scala(part.collectLeaves())


def is_file_relation(relation: Any) -> bool:
    """Return whether a relation has a file index. Delta's is of a subclass of Spark's."""
    kind = relation.getClass()
    return _FILE_RELATION in (kind.getName(), kind.getSuperclass().getName())


def copy_with(case: Any, changes: Mapping[int, Any]) -> Any:
    """Copy a Scala case class, with other values at some positions. Releases differ in how many it has."""
    size = case.productArity()
    changes = {position % size: value for position, value in changes.items()}
    return case.copy(*(changes[index] if index in changes else case.productElement(index) for index in range(size)))


def replace_leaves(frame: DataFrame, plan: Any, replacements: Mapping[Any, Any]) -> DataFrame:
    """Return a frame in the session of `frame` whose plan is the analyzed `plan` with some leaves replaced."""
    jvm: Any = frame.sparkSession._jvm
    # A Scala map is a partial function, which Python could not otherwise pass.
    return with_plan(frame, plan.transformUpWithSubqueries(jvm.PythonUtils.toScalaMap(dict(replacements))))


def with_plan(frame: DataFrame, plan: Any) -> DataFrame:
    """Return a frame in the session of `frame`, with a plan that needs no further analysis."""
    spark = frame.sparkSession
    plan.setAnalyzed()
    datasets = getattr(spark._jvm, frame._jdf.getClass().getName())
    return DataFrame(datasets.ofRows(spark._jsparkSession, plan), spark)


def read_field(jvm: Any, owner: Any, name: str) -> Any:
    """Return a private field of a JVM object."""
    return jvm.org.apache.commons.lang3.reflect.FieldUtils.readField(owner, name, True)
