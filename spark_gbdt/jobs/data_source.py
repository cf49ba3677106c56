"""Describes where a job's rows come from or go to, and infers their Spark format from file suffixes."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field

from spark_gbdt.errors import SettingError

TABLE = "table"
PLAIN_FILES = ("avro", "csv", "json", "libsvm", "orc", "parquet", "text", "xml")
LAKE_FORMATS = ("delta", "iceberg")  # these have versions, replace their rows in one commit, and delete no file

_BY_SUFFIX = {".tsv": "csv", ".jsonl": "json", ".ndjson": "json", ".pq": "parquet", ".svm": "libsvm"}
_BY_SUFFIX |= {f".{name}": name for name in PLAIN_FILES if name != "text"}
_COMPRESSIONS = (".gz", ".bz2", ".zst", ".zstd", ".lz4", ".snappy", ".deflate")
_ALIASES = {"delimiter": "sep", "charset": "encoding", "codec": "compression"}


@dataclass
class DataSource:
    """The path, format and options of a job's input or output, for Spark's readers and writers."""

    path: str | None = None
    format: str | None = None  # None infers it from the file suffixes
    options: dict[str, str | bool | int | float] = field(default_factory=dict)
    schema: str | None = None  # the schema to read with, in DDL
    columns: list[str] | None = None  # the columns to write
    where: str | None = None
    ignore: list[str] = field(default_factory=list)
    iceberg_schema_id: int | None = None  # the schema to show an earlier snapshot in, which only `reproduce` sets
    # The remaining fields control how CSV and JSON values are parsed.
    numeric: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    date_formats: list[str] = field(default_factory=list)
    decimal: str | None = None
    skip_rows: int | None = None
    bad_rows: str | None = None

    @property
    def is_table(self) -> bool:
        """Whether `path` names a table in Spark's catalog."""
        return (self.format or "").lower() == TABLE

    def normalize_options(self) -> dict[str, str]:
        """Return the options as text, with lower-case names, and Spark's aliases resolved (`delimiter` is `sep`)."""
        return {_ALIASES.get(name.lower(), name.lower()): to_text(value) for name, value in self.options.items()}


def to_text(value: object) -> str:
    """Convert a value to text as Spark writes it, with booleans in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def suffix_of(path: str) -> str:
    """Return the path's lower-case suffix, ignoring a compression suffix: ".csv" for `a.CSV.gz`."""
    stem, suffix = posixpath.splitext(path.rstrip("/").lower())
    return posixpath.splitext(stem)[1] if suffix in _COMPRESSIONS else suffix


def format_by_name(path: str) -> str | None:
    """Return the format that the path's suffix implies, or None."""
    return _BY_SUFFIX.get(suffix_of(path))


def infer_format_of_files(path: str, files: Iterable[str]) -> str:
    """Return the one format of the `files` under `path`, or raise `SettingError` if it is not clear.

    No suffix means Parquet, as Hive and Impala write it. ".txt" means CSV, since Excel saves tab-separated files so.
    """
    suffixes = set(map(suffix_of, files))
    formats = {(_BY_SUFFIX | {"": "parquet", ".txt": "csv"}).get(suffix) for suffix in suffixes}
    if not suffixes:
        raise SettingError(
            f"{path} holds no data. Spark passes over empty files, and names that begin with _ or a dot."
        )
    if suffixes & {".xlsx", ".xls", ".ods", ".zip"}:
        raise SettingError(f"Spark reads neither spreadsheets nor ZIP archives. Save or unpack {path} as CSV.")
    if len(formats) > 1 or None in formats:
        names = ", ".join(sorted(suffix or "none" for suffix in suffixes))
        raise SettingError(
            f"The format of {path} is not clear from its suffixes ({names}). Pass --format, such as --format csv."
        )
    return str(formats.pop())
