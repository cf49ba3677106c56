"""Trains a saved model again from its lineage, and compares the two fingerprints. It saves nothing."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt import __version__
from spark_gbdt.errors import DataError, GBDTError, ModelFileError, SettingError
from spark_gbdt.jobs.catalog import find_provider, override_settings
from spark_gbdt.jobs.data_source import DataSource
from spark_gbdt.jobs.inputs.reading import read_input
from spark_gbdt.jobs.inputs.type_hints import TypeHints
from spark_gbdt.jobs.job_file import Job
from spark_gbdt.jobs.job_record import rebuild_job
from spark_gbdt.jobs.lake_tables import TIME_TRAVEL
from spark_gbdt.jobs.models import load_model
from spark_gbdt.jobs.training import fit_job
from spark_gbdt.spark.lineage.pinning import pin_sources
from spark_gbdt.spark.lineage.record import (
    ROW_SETTINGS,
    VERSION,
    Lineage,
    Source,
    describe_sources,
    name_source,
    name_version,
)
from spark_gbdt.spark.runtime.session import SPARK_ERRORS, first_line

_FAILURES: tuple[type[Exception], ...] = (GBDTError, *SPARK_ERRORS)
_VERSION_OPTIONS = (*TIME_TRAVEL, "snapshot-id", "as-of-timestamp", "branch", "tag")
_FILE_IS_GONE = re.compile(r"FileNotFound|FILE_NOT_EXIST|NoSuchFileException|iceberg\.exceptions\.NotFoundException")
_CHANGING_CALL = re.compile(r"(?i)\b(current_\w+|curdate|localtimestamp|now|unix_timestamp|rand\w*|uuid|shuffle)\b")


@dataclass(frozen=True)
class Reproduction:
    """The fingerprints of a saved model and of the new fit, and how the two fits are known to differ."""

    saved: str
    new: str
    sources: str
    differences: list[str]

    @property
    def is_same(self) -> bool:
        """Whether the new fit gave the saved model."""
        return self.saved == self.new

    def __str__(self) -> str:
        lines = [f"Trained again on {self.sources}.", *self.differences]
        if self.is_same:
            return "\n".join([*lines, "The fingerprint is the same:", self.new])
        unexplained = [] if self.differences else ["Nothing that the model records explains the difference."]
        return "\n".join([*lines, *unexplained, "The fingerprint differs:", f"saved {self.saved}", f"new   {self.new}"])


def run_reproduction(spark: SparkSession, path: str, params: Mapping[str, Any], moved: DataSource) -> Reproduction:
    """Train the model at `path` again. `params` say how the fit runs, and `moved` may give the data another path."""
    model = load_model(spark, path)
    try:
        lineage = _check_lineage(model.lineage, path)
        job = rebuild_job(spark, lineage["job"])
        job.params |= params
        job.train.path, job.train.format = moved.path or job.train.path, moved.format or job.train.format
        job.train.options |= moved.options
        settings = {key: value for key, value in lineage["settings"].items() if key in ROW_SETTINGS}
        with override_settings(spark, settings):
            new = _fit_at_version(spark, job, lineage)
    except (SettingError, DataError) as error:
        raise type(error)(f"{path} cannot be reproduced. {error}") from None
    differences = [*_compare_sources(lineage["sources"], new.lineage["sources"]), *_compare_fits(lineage, new.lineage)]
    saved, fingerprint = model._booster.fingerprint(), new.booster.fingerprint()
    if saved != fingerprint:
        differences += _list_suspects(lineage, job)
    return Reproduction(saved, fingerprint, describe_sources(new.lineage["sources"]), differences)


def _check_lineage(lineage: Lineage | None, path: str) -> Lineage:
    """Return the lineage if it has a job, and has the form that this release writes."""
    if lineage is None:
        raise SettingError("It has no lineage: it was trained without Spark, or by a release before 0.2.0.")
    try:
        if lineage["version"] > VERSION:
            raise ModelFileError(f"The model at {path} was saved by a newer release of spark-gbdt. Upgrade to read it.")
        sources = describe_sources(lineage["sources"])
        lineage["release"], lineage["spark"], lineage["rows"] + 0, lineage["settings"].items()
        if "job" in lineage:
            lineage["job"]["train"]["format"], ", ".join(lineage["job"]["omitted_options"])
            return lineage
    except (LookupError, TypeError, AttributeError):
        raise ModelFileError(f"The lineage of the model at {path} is damaged.") from None
    raise SettingError(
        "It was trained on a DataFrame, which only the program that made it can rebuild. Run that again, and compare "
        f"model.booster.fingerprint(). The DataFrame read {sources or 'no table'}."
    )


def _fit_at_version(spark: SparkSession, job: Job, lineage: Lineage) -> Any:
    """Fit the job. If its data is one Delta or Iceberg table, read that at the recorded version."""
    sources = lineage["sources"]
    if len(sources) != 1 or "version" not in sources[0] or _is_view(spark, job.train):
        return fit_job(spark, job)[0]
    source = sources[0]
    try:
        return fit_job(spark, replace(job, train=_travel(spark, job.train, source)))[0]
    except _FAILURES as error:
        if not _FILE_IS_GONE.search(str(error)):
            raise
        how = "vacuumed" if source["kind"] == "delta" else "removed"
        raise DataError(f"Files of {name_version(source)} of {name_source(source)} have been {how}.") from None


def _is_view(spark: SparkSession, data: DataSource) -> bool:
    name = data.path or ""
    return data.is_table and spark.catalog.tableExists(name) and not find_provider(spark, name)


def _travel(spark: SparkSession, data: DataSource, source: Source) -> DataSource:
    """Return the data at the source's version, or raise `DataError` with the reason why that is gone."""
    options = {name: value for name, value in data.options.items() if name.lower() not in _VERSION_OPTIONS}
    latest = replace(data, options=options, where=None)
    earlier = replace(latest, options=options | {"versionAsOf": source["version"]})
    table, version = name_source(source), name_version(source)
    present = _find_source(spark, latest)
    if all(present.get(key) == source.get(key) for key in ("id", "version", "schema_id")):
        return replace(latest, where=data.where)
    try:
        found, cause = _find_source(spark, earlier), ""
    except SPARK_ERRORS as error:
        found, cause = present, first_line(error)
    if found.get("id") != source["id"]:
        raise DataError(
            f"It was trained on {table} with the id {source['id']}, and {data.path} has the id {found.get('id')}. "
            "The table was dropped and made anew, or this is another table."
        )
    if cause:
        why = "its log has been cleaned up" if source["kind"] == "delta" else "it has expired"
        raise DataError(f"It was trained on {version} of {table}, which is gone, since {why}. Spark says: {cause}")
    return replace(earlier, where=data.where, iceberg_schema_id=source.get("schema_id"))


def _find_source(spark: SparkSession, data: DataSource) -> Source:
    return pin_sources(read_input(spark, data, TypeHints()).frame)[1][0]


def _compare_sources(recorded: list[Source], present: list[Source]) -> Iterator[str]:
    """Yield a sentence for each source that is not as it was."""
    if [source["kind"] for source in recorded] != [source["kind"] for source in present]:
        yield f"The saved model was trained on {describe_sources(recorded)}."
        return
    for old, new in zip(recorded, present, strict=True):
        if old["kind"] == "files" and old["digest"] != new["digest"]:
            sizes = (f"{source['files']:,} file(s) of {source['bytes']:,} bytes" for source in (old, new))
            yield "The names, sizes or times of {} have changed: there were {}, and there are {}.".format(
                name_source(old), *sizes
            )
        elif old.get("id") != new.get("id"):
            yield f"Since the model was trained, {name_source(old)} was dropped and made anew."
        elif old.get("version") != new.get("version"):
            yield f"The model was trained on {name_version(old)} of {name_source(old)}, but a view reads the latest."


def _compare_fits(old: Lineage, new: Lineage) -> Iterator[str]:
    if old["rows"] != new["rows"]:
        yield f"The saved model was trained on {old['rows']:,} rows, and the new one on {new['rows']:,}."
    if old.get("initial_model") != new.get("initial_model"):
        yield "The model that initialModel names has changed."
    if old["release"] != __version__:
        yield f"The saved model was trained by spark-gbdt {old['release']}, and this is {__version__}."


def _list_suspects(lineage: Lineage, job: Job) -> Iterator[str]:
    """Yield what may explain another fingerprint, though it is not known to have changed anything."""
    if omitted := [name for name in lineage["job"]["omitted_options"] if name not in job.train.options]:
        yield f"The options {', '.join(omitted)} were not recorded. If they change the rows, pass them with --option."
    if call := _CHANGING_CALL.search(job.train.where or ""):
        yield f"--where calls {call[0]}, so it may select other rows each time."
