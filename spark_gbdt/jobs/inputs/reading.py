"""Reads a job's rows in any format that Spark has a reader for, and applies `--where`."""

import logging
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, DataFrameReader, SparkSession

from spark_gbdt.errors import DataError, SettingError
from spark_gbdt.io import uri
from spark_gbdt.jobs.accents import compose
from spark_gbdt.jobs.catalog import find_provider
from spark_gbdt.jobs.data_source import (
    LAKE_FORMATS,
    PLAIN_FILES,
    TABLE,
    DataSource,
    format_by_name,
    infer_format_of_files,
)
from spark_gbdt.jobs.inputs.column_profile import ColumnProfile
from spark_gbdt.jobs.inputs.job_input import JobInput, compose_names
from spark_gbdt.jobs.inputs.missing_markers import replace_markers
from spark_gbdt.jobs.inputs.text_reader import read_csv, read_json
from spark_gbdt.jobs.inputs.type_hints import TypeHints
from spark_gbdt.jobs.lake_tables import (
    apply_iceberg_schema,
    asks_for_time_travel,
    locate_iceberg,
    require_jars,
)
from spark_gbdt.spark.lineage.pinning import pin_sources
from spark_gbdt.spark.storage.destinations import find_interruption
from spark_gbdt.spark.storage.hadoop import HadoopFiles
from spark_gbdt.spark.storage.table_folders import find_table

logger = logging.getLogger("spark_gbdt")

# Spark's defaults bind a schema to a header by position, and turn what they cannot parse into missing values.
_STRICT = {"csv": {"header": "true", "enforceSchema": "false", "mode": "FAILFAST"}, "json": {"mode": "FAILFAST"}}
_FILES_TO_LOOK_AT = 100


def read_input(spark: SparkSession, data_source: DataSource, hints: TypeHints) -> JobInput:
    """Read the rows and apply `--where`. Column names are normalized to NFC, unless the hints spell them otherwise.

    A Delta or Iceberg table stays at one version, however often the job reads the rows.
    """
    if data_source.path and not data_source.is_table and (interruption := find_interruption(spark, data_source.path)):
        raise DataError(interruption)
    given_format = _choose_format(spark, data_source)
    data, is_for_scores = _read_all_rows(spark, data_source, given_format, hints), hints.copies != "none"
    frame = compose_names(pin_sources(data.frame)[0], {}, is_for_scores)
    frame = _select_rows(frame, data_source.where, data.profiles, is_for_scores) if data_source.where else frame
    spelled = {compose(name): name for name in hints.by_name}
    return replace(data, frame=compose_names(frame, spelled, is_for_scores), format=given_format.lower())


def _read_all_rows(spark: SparkSession, data_source: DataSource, given_format: str, hints: TypeHints) -> JobInput:
    path = _escape_path(data_source.path) if data_source.path else None
    file_format = given_format.lower()
    _check_settings(data_source, file_format)
    if has_encoding := "encoding" in data_source.normalize_options():
        spark.conf.set("spark.sql.legacy.javaCharsets", "true")  # Spark 4 otherwise accepts only seven encodings
    if file_format == "csv" and path and not data_source.schema:
        return read_csv(spark, path, data_source, hints)

    reader = spark.read.options(**_STRICT.get(file_format, {}))
    if file_format == "json" and has_encoding:
        reader = reader.option("lineSep", "\n")  # Spark needs it when an encoding is given
    reader = reader.options(**data_source.options)
    reader = reader.schema(data_source.schema) if data_source.schema else reader
    if file_format in (TABLE, *LAKE_FORMATS):
        return JobInput(replace_markers(_read_table(spark, reader, data_source, file_format), hints))
    frame = reader.format(given_format).load(path)
    if file_format == "json" and path and not data_source.schema:
        return read_json(frame, path, data_source, hints)
    if file_format == "libsvm" and hints.width:  # LIBSVM files do not store their width
        if (found := (frame.schema["features"].metadata or {}).get("numFeatures", 0)) > hints.width:
            raise DataError(
                f"{data_source.path} has features up to number {found}, but the model takes {hints.width}. "
                f"Train with --option numFeatures={found}."
            )
        frame = reader.option("numFeatures", hints.width).load(path)
    return JobInput(replace_markers(frame, hints))


def _read_table(spark: SparkSession, reader: DataFrameReader, source: DataSource, file_format: str) -> DataFrame:
    """Read a table of Spark's catalog, or a Delta or Iceberg table at a path, which is no glob."""
    path = source.path or ""
    if file_format == TABLE and asks_for_time_travel(source):
        provider = find_provider(spark, path)
        if provider in ("", "hive", *PLAIN_FILES):  # Spark 3.5 would ignore the option
            raise SettingError(f"{path} is a view or a table of plain files, which has no versions.")
        # Before Spark 4, only this reader passes the option on to Iceberg.
        frame = reader.format(provider).load(path) if provider == "iceberg" else reader.table(path)
    elif file_format == TABLE:
        frame = reader.table(path)
    else:
        require_jars(spark, file_format)
        is_path = "/" in path or find_table(spark, path) is not None  # Iceberg's reader also takes a name
        if file_format == "iceberg" and is_path:
            path = locate_iceberg(spark, path)
        elif is_path:
            path = HadoopFiles(spark, path).location
        frame = reader.format(file_format).load(path)
    return frame if source.iceberg_schema_id is None else apply_iceberg_schema(frame, source.iceberg_schema_id)


def _escape_path(path: str) -> str:
    """Escape an existing local path, since Spark treats every path as a glob, even that of `sales [1].csv`."""
    return uri.escape_glob(path) if os.path.exists(path) else path


def exists(spark: SparkSession, path: str) -> bool:
    """Return whether Spark finds the path, on any of its file systems."""
    try:
        return bool(spark.read.format("binaryFile").load(path).columns)
    except AnalysisException:
        return False


def find_input_paths(spark: SparkSession, data_source: DataSource) -> list[str]:
    """Return the input's paths or glob patterns, which no output may overwrite or be written into."""
    if not data_source.path or not data_source.is_table:
        return [_escape_path(data_source.path)] if data_source.path else []
    if not spark.catalog.tableExists(data_source.path):
        return []
    frame = spark.read.table(data_source.path)
    folders = {re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", uri.decode(file)) for file in frame.inputFiles()}
    # Iceberg lists no input files. It may also use a store that Hadoop cannot reach, where no folder is replaced.
    tables = (find_table(spark, source["location"]) for source in pin_sources(frame)[1] if "location" in source)
    return sorted(folders | {uri.escape_glob(table.location) for table in tables if table})


def _choose_format(spark: SparkSession, source: DataSource) -> str:
    """Return the format that is given or inferred. The folder of a table is read only in that table's format."""
    table = None if source.is_table or not source.path else find_table(spark, source.path)
    if table and (source.format or "").lower() in PLAIN_FILES:
        raise SettingError(
            f"{source.path} is {table}, whose files may hold rows that it has deleted. Leave out --format."
        )
    return source.format or (table.format if table else _infer_format(spark, source.path or ""))


def _infer_format(spark: SparkSession, path: str) -> str:
    """Infer the format from the path's suffix, or the suffixes of the files under it."""
    if named := format_by_name(path):
        return named
    try:
        files = spark.read.format("binaryFile").option("recursiveFileLookup", "true").load(_escape_path(path))
        first_files = files.select("path").limit(_FILES_TO_LOOK_AT).collect()
        return infer_format_of_files(path, [row.path for row in first_files])
    except AnalysisException:
        hint = " If it is a table in Spark's catalog, pass --format table." * bool(re.fullmatch(r"[\w.`]+", path))
        raise DataError(f"There is no file or folder {path}.{hint}") from None


def _check_settings(source: DataSource, file_format: str) -> None:
    """Raise if the format needs a path that is not given, or if a flag does not apply to it."""
    if not source.path and file_format in (*PLAIN_FILES, *LAKE_FORMATS, TABLE):
        raise SettingError(f"The format {file_format} needs the data's path or name.")
    if file_format in PLAIN_FILES and asks_for_time_travel(source):  # Spark would ignore the option
        raise SettingError(f"{source.path} holds plain files, which have no versions.")
    for_text = {"--missing": source.missing, "--date-format": source.date_formats, "--numeric": source.numeric}
    for_csv = {"--decimal": source.decimal, "--skip-rows": source.skip_rows, "--bad-rows": source.bad_rows}
    for flag, value in (for_text | for_csv).items():
        formats = ("csv", "json") if flag in for_text else ("csv",)
        if value and (file_format not in formats or source.schema):
            raise SettingError(f"{flag} is only for {' or '.join(formats).upper()} that is read without a schema.")


def _select_rows(frame: DataFrame, condition: str, profiles: Mapping[str, ColumnProfile], needs_row: bool) -> DataFrame:
    """Filter the rows by a SQL condition. Raise or warn if it seems to treat a numeric column as the file's text.

    With `needs_row`, also raise if the frame has rows but none meets the condition.
    """
    numbers = [name for name, dtype in frame.dtypes if name in profiles and dtype in ("bigint", "double")]
    named = [name for name in numbers if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", condition)]
    for name in named:
        pattern = rf"(?i)(?<!\w){re.escape(name)}`?\s+(not\s+)?([ir]?like|regexp)\b"
        if profiles[name].count(["code"]) and re.search(pattern, condition):
            raise SettingError(
                f"--where matches column {name!r} with a pattern, but the column is read as numbers, which have no "
                "plus sign or leading zeros. Compare it with numbers, or train with it as a category."
            )
    rows, may_mean_text = frame.where(condition), named and re.search("['\"]", condition)
    is_empty = (may_mean_text or needs_row) and rows.isEmpty()
    if is_empty and may_mean_text:
        logger.warning("--where matches no row. It sees numbers in %s, not the text in the file.", ", ".join(named))
    if is_empty and needs_row and not frame.isEmpty():
        raise DataError(f"No row of the data meets --where {shlex.quote(condition)}, so nothing was written.")
    return rows
