"""CSV and JSON through Spark's readers, with the types that the cells or a model call for."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from pyspark.sql import DataFrame, SparkSession, functions, types

from spark_gbdt.errors import DataError, SettingError, suggestion
from spark_gbdt.spark.columns import reference
from spark_gbdt.spark.jobs.inputs.kinds import Wish, Wishes, conversions
from spark_gbdt.spark.jobs.inputs.layout import (
    ENCODING_ADVICE,
    SEPARATORS,
    UNDECODED,
    Dialect,
    Layout,
    column_names,
    find_layout,
)
from spark_gbdt.spark.jobs.inputs.rows import FILE, RAGGED, START, CsvRows, plain_rows, quotation
from spark_gbdt.spark.jobs.inputs.survey import Convert, Findings, RowSource, Survey
from spark_gbdt.spark.jobs.job_file import Storage
from spark_gbdt.spark.shipping import Shipped

logger = logging.getLogger("spark_gbdt")

_HEAD_LINES = 200
_NEED_A_SCHEMA = {"mode": "--bad-rows", "dateformat": "--date-format", "timestampformat": "--date-format"}
_JSON_SCALARS = (types.StringType, types.NumericType, types.BooleanType)
_TYPES = {
    kind.simpleString(): kind
    for kind in (
        types.StringType(),
        types.BooleanType(),
        types.LongType(),
        types.DoubleType(),
        types.DateType(),
        types.TimestampType(),
        types.TimestampNTZType(),
    )
}


@dataclass(frozen=True)
class Input:
    frame: DataFrame
    not_features: Mapping[str, str] = field(default_factory=dict)  # why, by column
    decimal: str | None = None
    surveyed: Sequence[str] = ()  # the columns that have their types from their cells


def read_csv(spark: SparkSession, path: str, storage: Storage, wishes: Wishes) -> Input:
    options = {name: _as_text(value) for name, value in storage.spelled_options().items()}
    for name, flag in _NEED_A_SCHEMA.items():
        if options.get(name, "FAILFAST").upper() != "FAILFAST":
            raise SettingError(f"Spark's option {name!r} needs --schema. Without one, use {flag}.")
    layout = _layout(spark, path, storage, options, wishes)
    header = layout.header or ()
    names = column_names(layout, {name.lower() for name in header if wishes.of(name) != "unused"})

    odd_lines = 0 if "multiline" in options else _lines_with_odd_quotes(spark, path, options, layout.dialect)
    defaults = {"ignoreleadingwhitespace": "true", "ignoretrailingwhitespace": "true", "escape": layout.dialect.escape}
    # Only line by line can Spark share a file among tasks, and it finds the lines before it decodes them.
    defaults["multiline"] = _as_text(odd_lines > 0 or "encoding" in options)
    fixed = {"sep": layout.dialect.separator.replace("\\", "\\\\"), "header": "false", "mode": "PERMISSIVE"}
    fixed |= {"columnnameofcorruptrecord": RAGGED, "maxcolumns": str(max(20480, 2 * layout.width))}
    cells = [f"column_{at}" for at in range(layout.width)]
    schema = ", ".join(f"{name} string" for name in [*cells, RAGGED])
    frame = spark.read.options(**(defaults | options | fixed)).schema(schema).csv(path)
    partitions = frame.columns[layout.width + 1 :]
    frame = frame.select(
        *cells,
        *(reference(name).alias(f"column_{at}") for at, name in enumerate(partitions, layout.width)),
        RAGGED,
        functions.col("_metadata.file_path").alias(FILE),
        functions.col("_metadata.file_block_start").alias(START),
    )
    source = CsvRows(layout, storage.bad_rows or "fail", "encoding" not in options, odd_lines % 2 == 1)
    unnamed = [names[at] for at, name in enumerate(header) if not name]
    # A file with semicolons may well come from where 1.234 is a thousand and more.
    usual_decimal = None if layout.dialect.separator == ";" else "."
    repeated = [new for old, new in zip(header, names, strict=False) if old and old != new]
    unused: dict[str, Wish] = {name: "unused" for name in unnamed + repeated}
    wishes = replace(wishes, by_name={**unused, **wishes.by_name})
    read = _typed(frame, source, names + partitions, range(layout.width), storage, wishes, usual_decimal)
    spare = [name for name in unnamed if name in read.not_features and name.lower() not in wishes.needed]
    reasons = dict.fromkeys(unnamed, "it has no name in the header") | dict.fromkeys(repeated, "its name is repeated")
    return replace(read, frame=read.frame.drop(*spare), not_features={**read.not_features, **reasons})


def read_json(frame: DataFrame, storage: Storage, wishes: Wishes) -> Input:
    """One "NA" makes Spark take a field of numbers for strings, and a file without words one of codes for numbers."""
    fields = frame.schema.fields
    if not fields:
        raise DataError(f"{storage.path} is empty.")
    columns = [
        at
        for at, own in enumerate(fields)
        if isinstance(own.dataType, _JSON_SCALARS) and wishes.of(own.name) != "unused"
    ]
    if not columns:
        return Input(frame)
    frame = frame.select(
        [
            (reference(own.name).cast("string") if at in columns else reference(own.name)).alias(f"column_{at}")
            for at, own in enumerate(fields)
        ]
    )
    storage = replace(storage, decimal=".")
    return _typed(frame, plain_rows, [own.name for own in fields], columns, storage, wishes, ".")


def _typed(
    frame: DataFrame,
    source: RowSource,
    names: Sequence[str],
    columns: Sequence[int],
    storage: Storage,
    wishes: Wishes,
    usual_decimal: str | None,
) -> Input:
    """`columns` are the positions of those that hold text to be converted."""
    survey = Survey(source, columns, [*storage.missing, *wishes.missing], [*storage.date_formats, *wishes.date_formats])
    findings = Findings.joined(row.report for row in frame.mapInArrow(Shipped(survey), "report string").collect())
    if findings.dropped:
        logger.warning("Left out %s bad row(s) of %s.", f"{findings.dropped:,}", storage.path)
    if not findings.rows and wishes.others != "unused":
        raise DataError(f"{storage.path} has no rows of data.")
    tallies = {names[at]: findings.tallies[at] for at in columns}
    chosen = conversions(tallies, wishes, storage, usual_decimal)
    schema = types.StructType(
        [
            types.StructField(own.name, _TYPES[chosen[name].kind] if name in chosen else own.dataType)
            for name, own in zip(names, frame.schema.fields, strict=False)
        ]
    )
    convert = Convert(source, {at: chosen.get(name) for at, name in enumerate(names)})
    empty = {name: "it is empty" for name, tally in tallies.items() if not tally.count()}
    has_commas = any(own.decimal == "," for own in chosen.values())
    decimal = "," if has_commas else storage.decimal
    return Input(frame.mapInArrow(Shipped(convert), schema).toDF(*names), empty, decimal, list(tallies))


def _layout(spark: SparkSession, path: str, storage: Storage, options: dict[str, str], wishes: Wishes) -> Layout:
    whole_lines = {"sep": "\x1f", "quote": "", "header": "false", "multiline": "true", "mode": "PERMISSIVE"}
    reader = spark.read.options(**(options | whole_lines)).schema("line string")
    lines = reader.csv(path).select("line", "_metadata.file_path").limit(_HEAD_LINES).collect()
    head = "\n".join(line or "" for line, file in lines if file == lines[0][1])
    if "encoding" not in options and (UNDECODED in head or head.count("\0") > len(head) / 4):
        raise DataError(f"{storage.path} is not UTF-8 text. {ENCODING_ADVICE}")
    dialect = Dialect(quote=options.get("quote", '"'), escape=options.get("escape", options.get("quote", '"')))
    separators = [options["sep"].replace("\\t", "\t")] if options.get("sep") else SEPARATORS
    has_header = options.get("header", "true").lower() == "true"
    try:
        layout = find_layout(head, dialect, separators, wishes.needed, has_header, storage.skip_rows)
    except DataError as error:
        raise DataError(f"{storage.path} {error}") from None
    if layout.header and not wishes.needed & {name.lower() for name in column_names(layout, ())} and wishes.needed:
        name = next(name for name in wishes.by_name if name.lower() in wishes.needed)
        hint = suggestion(name, layout.header) or (
            " If the file has no header, pass --no-header: its columns are then _c0, _c1 and so on. "
            "If that is not the header, pass --sep or --skip-rows."
        )
        shown = quotation(layout.dialect.separator.join(layout.header))
        raise DataError(f"{storage.path} has no column {name!r} in its header {shown}.{hint}")
    if layout.rows_above and storage.skip_rows is None:
        logger.info("Skipping %d row(s) above the header of %s.", layout.rows_above, storage.path)
    return layout


def _lines_with_odd_quotes(spark: SparkSession, path: str, options: dict[str, str], dialect: Dialect) -> int:
    if not dialect.quote:
        return 0
    listing = {name: value for name, value in options.items() if name not in ("encoding", "linesep")}
    line = functions.col("value")
    if dialect.escape not in ("", dialect.quote):
        for escaped in (dialect.escape, dialect.quote):
            line = functions.replace(line, functions.lit(dialect.escape + escaped))
    quotes = functions.octet_length(line) - functions.octet_length(
        functions.replace(line, functions.lit(dialect.quote))
    )
    return spark.read.options(**listing).text(path).where(quotes % 2 == 1).count()


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
