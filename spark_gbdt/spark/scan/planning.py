"""The driver's side of a direct read: the proof that a DataFrame is a plain scan of Parquet files."""

from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.io import s3
from spark_gbdt.parquet.expressions import apply_steps
from spark_gbdt.parquet.reader import Scan, read_footers
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, is_connect
from spark_gbdt.spark.scan.listing import list_files
from spark_gbdt.spark.scan.translation import split_plan, translate
from spark_gbdt.spark.scan.values import convert_java_type, get_class_name, iterate_scala

_SOURCES = "org.apache.spark.sql.execution.datasources."
_FILE_INDEXES = (_SOURCES + "InMemoryFileIndex", _SOURCES + "CatalogFileIndex")
_REQUIRED_SETTINGS = {
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.parquet.int96AsTimestamp": "true",
    "spark.sql.parquet.int96TimestampConversion": "false",
}
_BY_FIELD_ID = "spark.sql.parquet.fieldId.read.enabled"
_READER_HOOKS = ("parquet.crypto.factory.class", "parquet.read.filter", "parquet.private.read.filter.predicate")
# These act on the listing, the schema or writing, and not on the rows of a file.
_HARMLESS_OPTIONS = {
    "basepath",
    "compression",
    "mergeschema",
    "modifiedafter",
    "modifiedbefore",
    "path",
    "pathglobfilter",
    "paths",
    "recursivefilelookup",
    "serialization.format",
    "timezone",
}
_INSPECTION_ERRORS: tuple[type[Exception], ...] = (*SPARK_ERRORS, KeyError, RecursionError, pa.ArrowException)
_SAMPLED_FOOTERS = 4  # so that most refusals cost no Spark job; the workers check every footer

# What these hooks of an extension add is already in a DataFrame's plan, where it is understood or refused.
_OWN_STRATEGY = "sparkgbdt.scoring.plan.ScoreStrategy"  # scoring adds it, and it changes no row
_VOCABULARY = ("parserBuilders", "injectedFunctions", "injectedTableFunctions")
# These rules have run before the plan is inspected. Later ones, such as columnar rules, are refused from anyone.
_EARLY_RULES = (
    "checkRuleBuilders",
    "hintResolutionRuleBuilders",
    "optimizerRules",
    "planNormalizationRules",
    "plannerStrategyBuilders",
    "postHocResolutionRuleBuilders",
    "preCBORules",
    "resolutionRuleBuilders",
)
# The rules of these table formats act only on their tables and commands. Other rules could filter rows, or check or
# record access, only in the query that finally runs.
_TABLE_FORMATS = (
    "io.delta.sql.AbstractDeltaSparkSessionExtension",
    "io.delta.sql.DeltaSparkSessionExtension",
    "org.apache.spark.sql.delta.PreprocessTableWithDVsStrategy",
    "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
)


def plan_scan(frame: DataFrame) -> Scan:
    """Return a `Scan` that gives exactly the rows of `frame` from its files, or raise `UnsupportedScan`."""
    if is_connect(frame.sparkSession):
        raise UnsupportedScan("Spark Connect shows neither the plan nor the files' settings")
    try:
        return _plan_scan(frame)
    except _INSPECTION_ERRORS as error:
        # Catalyst is no stable interface. If the fault lies in the query, the hand-off reports it in full.
        cause = " ".join(str(error).splitlines()[:2])
        raise UnsupportedScan(f"Spark's plan could not be inspected: {type(error).__name__}: {cause}") from None


def _plan_scan(frame: DataFrame) -> Scan:
    session, execution = frame.sparkSession, frame._jdf.queryExecution()
    _check_extensions(session._jsparkSession)
    _check_source(execution.analyzed())
    node, operators = split_plan(execution.sparkPlan())
    if not execution.optimizedPlan().subqueriesAll().isEmpty():
        raise UnsupportedScan("the plan has a subquery")
    relation = node.relation()
    _check_relation(relation)  # again, since the optimizer may have replaced it
    hadoop_conf = session._jsparkSession.sessionState().newHadoopConfWithOptions(relation.options())
    _check_settings(session, hadoop_conf)
    # Delta's extension turns the setting on for the entire session. It acts only on columns that have an id.
    if _get_setting(session, _BY_FIELD_ID) != "false" and '"parquet.field.id"' in node.requiredSchema().json():
        raise UnsupportedScan(f"{_BY_FIELD_ID} is set, and the schema has field ids")

    stored, partition = convert_java_type(node.requiredSchema()), convert_java_type(relation.partitionSchema())
    if not stored.num_fields:
        raise UnsupportedScan("no column comes from inside the files")
    if convert_java_type(node.schema()) != pa.struct([*stored, *partition]):
        raise UnsupportedScan("the scan gives other columns than those of its files and folders")
    pushes_filters = _get_setting(session, "spark.sql.parquet.filterPushdown") == "true"
    steps = translate(session._jvm, operators, pushes_filters)
    apply_steps(steps, [pa.array([], field.type) for field in (*stored, *partition)])  # refuses by type

    opener, files = list_files(session._jvm, node, partition, hadoop_conf)
    has_modern_calendar = _get_setting(session, "spark.sql.parquet.datetimeRebaseModeInRead") == "corrected"
    scan = Scan(opener, files, pa.schema(list(stored)), steps, has_modern_calendar)
    read_footers(scan, files[:_SAMPLED_FOOTERS])
    return scan


def _check_extensions(java_session: Any) -> None:
    """Raise `UnsupportedScan` if an extension or an experimental rule could rewrite the plan.

    This inspects what was injected, since `spark.sql.extensions` is only one of several ways to add an extension.
    """
    extensions, experimental = java_session.extensions(), java_session.experimental()
    for hook in extensions.getClass().getDeclaredFields():
        hook.setAccessible(True)
        if (name := hook.getName()) in _VOCABULARY:
            continue
        for builder in iterate_scala(hook.get(extensions)):
            owner = get_class_name(builder).partition("$")[0]  # a lambda is named after the class that holds it
            if name not in _EARLY_RULES or owner not in _TABLE_FORMATS:
                raise UnsupportedScan(f"the Spark session has the extension {owner}, which could rewrite the plan")
    strategies = set(map(get_class_name, iterate_scala(experimental.extraStrategies())))
    if strategies - {_OWN_STRATEGY} or not experimental.extraOptimizations().isEmpty():
        raise UnsupportedScan("the Spark session has experimental rules, which could rewrite the plan")


def _check_source(analyzed: Any) -> None:
    """Refuse any source but Parquet files, before asking for a physical plan, which for others can be costly."""
    leaves = analyzed.collectLeaves()
    if leaves.size() != 1:
        raise UnsupportedScan("the plan has several sources")
    if get_class_name(leaves.head()) != _SOURCES + "LogicalRelation":
        raise UnsupportedScan(f"the source is a {leaves.head().nodeName()}, not Spark's own scan of Parquet files")
    _check_relation(leaves.head().relation())


def _check_relation(relation: Any) -> None:
    # Compare exact classes: table formats subclass these, to hide deleted rows and to map columns.
    if (relation_class := get_class_name(relation)) != _SOURCES + "HadoopFsRelation":
        raise UnsupportedScan(f"the source is a {relation_class}, not Spark's own scan of Parquet files")
    if (file_format := get_class_name(relation.fileFormat())) != _SOURCES + "parquet.ParquetFileFormat":
        raise UnsupportedScan(f"the files are read by {file_format}")
    if (index := get_class_name(relation.location())) not in _FILE_INDEXES:
        raise UnsupportedScan(f"the files are listed by {index}")
    if relation.bucketSpec().isDefined():
        raise UnsupportedScan("the table is bucketed")
    # S3A's options join the Hadoop configuration, and are checked there.
    for option in iterate_scala(relation.options().keys()):
        if option.lower() not in _HARMLESS_OPTIONS and not option.startswith(s3.PREFIX):
            raise UnsupportedScan(f"the reader has the option {option!r}")


def _check_settings(session: SparkSession, hadoop_conf: Any) -> None:
    for key, required in _REQUIRED_SETTINGS.items():
        if _get_setting(session, key) != required:
            raise UnsupportedScan(f"{key} is not {required}")
    for key in _READER_HOOKS:
        if hadoop_conf.get(key):
            raise UnsupportedScan(f"{key} is set")


def _get_setting(session: SparkSession, key: str) -> str:
    return str(session.conf.get(key)).strip().lower()
