"""Writes a training job into a model's lineage, and reads it back.

A record holds no credentials. It comes from a model's folder, which may be a stranger's, so reading it accepts nothing
that runs code, loads a class or writes a file.
"""

import re
from dataclasses import asdict
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.errors import SettingError
from spark_gbdt.jobs.catalog import TableName
from spark_gbdt.jobs.data_source import LAKE_FORMATS, PLAIN_FILES, TABLE, DataSource
from spark_gbdt.jobs.job_file import Job, parse_job
from spark_gbdt.params.settings import ClusterSettings, Settings, camel_case, specs
from spark_gbdt.spark.lineage.record import remove_credentials
from spark_gbdt.spark.scan.values import get_class_name, iterate_scala
from spark_gbdt.spark.storage.hadoop import HadoopFiles

# These Params say where and how a fit runs, and never change the model.
RUNNING_PARAMS = (
    *map(camel_case, specs(ClusterSettings)),
    *(camel_case(name) for name, spec in specs(Settings).items() if not spec.affects_model),
)

_FORMATS = (*PLAIN_FILES, *LAKE_FORMATS, TABLE)
# An option with a dot is a setting of Hadoop, such as a key for S3 or the name of a class.
_PRIVATE_OPTION = re.compile(r"\.|auth|credential|key|passw|pwd|sas$|secret|signature|token|ur[il]|user", re.IGNORECASE)
_CALLS_JAVA = ("java_method", "reflect", "try_reflect")
_READS_OR_HIDES = re.compile(r"Subquery|Exists$|ListQuery|UnresolvedIdentifier")


def record_job(spark: SparkSession, job: Job, format: str) -> dict[str, Any]:
    """Return the job in the form of a job file, with complete paths. `format` is the one that its data was read in."""
    source, params = job.train, {name: value for name, value in job.params.items() if name not in RUNNING_PARAMS}
    params.pop("callbacks", None)
    if initial := params.get("initialModel"):
        params["initialModel"] = _complete_path(spark, initial)
    train = {key: value for key, value in asdict(source).items() if value not in (None, [], {})} | {"format": format}
    options = _select_public(source.options) if format in _FORMATS else {}
    train |= {"options": options}
    if format not in _FORMATS:  # a connector's path may be a URL with a password in any form
        train.pop("path", None)
    elif source.path:
        train["path"] = _complete_name(spark, source.path) if format == TABLE else _complete_path(spark, source.path)
    record = {"params": params, "train": train, "omitted_options": sorted(set(source.options) - set(options))}
    return record | ({"task": job.task} if job.task else {})


def rebuild_job(spark: SparkSession, record: dict[str, Any]) -> Job:
    """Return the job that `record_job` recorded. Raise `SettingError` if it cannot, or must not, be run again."""
    job = parse_job({key: record[key] for key in ("task", "params", "train") if key in record})
    job.params = {name: value for name, value in job.params.items() if name not in RUNNING_PARAMS}
    job.train.options = _select_public(job.train.options)
    if job.train.format not in _FORMATS:
        raise SettingError(f"Its rows came from the connector {job.train.format}, whose versions are not recorded.")
    _check_condition(spark, job.train)
    return job


def _select_public(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if not _PRIVATE_OPTION.search(name)}


def _complete_path(spark: SparkSession, path: str) -> str:
    """Return a path that names the same files from another working directory. A local one has no scheme."""
    location = HadoopFiles(spark, path).location
    is_plain = location.startswith("file:") and not path.startswith("file:")
    return remove_credentials(location.removeprefix("file:") if is_plain else location)


def _complete_name(spark: SparkSession, name: str) -> str:
    is_temporary = spark._jsparkSession.sessionState().catalog().getTempView(name).isDefined()
    return name if is_temporary else remove_credentials(str(TableName.of(spark, name)))


def _check_condition(spark: SparkSession, source: DataSource) -> None:
    """Refuse a `where` that could call a Java method, or that has a query, which could run a script."""
    parser = spark._jsparkSession.sessionState().sqlParser()
    nodes = [parser.parseExpression(source.where)] if source.where else []
    while nodes:
        node = nodes.pop()
        kind = get_class_name(node).rpartition(".")[2]
        is_call = kind == "UnresolvedFunction" and node.nameParts().last().lower() in _CALLS_JAVA
        if is_call or _READS_OR_HIDES.search(kind):
            raise SettingError(
                f"Its --where has a subquery, an IDENTIFIER clause or a call of Java, which is not run: {source.where}"
            )
        nodes += iterate_scala(node.children())
