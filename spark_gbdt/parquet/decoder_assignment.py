"""Assigns a scan's columns to decoders: cuDF gets an allow-list of plain numeric features, and PyArrow the rest.

PyArrow evaluates all filters, so that Spark's rules have one implementation. Its result tells cuDF which rows to keep.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from spark_gbdt.backends.cuda.cudf_source import CudfFallback, cudf_kind
from spark_gbdt.features.roles import Roles
from spark_gbdt.parquet.decoder import needs_host
from spark_gbdt.parquet.expressions import Assembly, Cast, Column, Constant, Expression, Filter, Projection
from spark_gbdt.parquet.footers import Footer
from spark_gbdt.parquet.reader import Scan

_CODECS = {"UNCOMPRESSED", "SNAPPY", "ZSTD"}
_ENCODINGS = {"PLAIN", "PLAIN_DICTIONARY", "RLE_DICTIONARY", "RLE", "BIT_PACKED"}


@dataclass(frozen=True)
class DeviceOutput:
    """A feature column that cuDF decodes on the GPU."""

    name: str
    sources: tuple[pa.Field, ...]  # one stored column, or the inputs of a VectorAssembler
    assembly: Assembly | None
    cast_bits: tuple[int | None, ...]  # by source: the width of the narrowest float that the plan casts it to, if any


@dataclass(frozen=True)
class DecoderAssignment:
    """The feature columns that cuDF decodes, and the reduced scan with which PyArrow produces all other columns."""

    outputs: list[DeviceOutput]  # in the order of the features
    device_schema: pa.Schema  # the stored columns that `outputs` read
    host_scan: Scan  # its steps take row numbers as an extra last column, and return those of the kept rows last
    host_names: list[str]  # the output columns of `host_scan`, without the row numbers


def assign_decoders(scan: Scan, names: list[str], roles: Roles, decodable: Collection[str]) -> DecoderAssignment:
    """Divide the scan's output columns, `names`, between cuDF and PyArrow.

    `decodable` names the stored columns that cuDF may decode. Raise `CudfFallback` if cuDF would get no feature.
    """
    inputs = len(scan.schema) + len(scan.files[0].partition)
    filters, expressions = _flatten_steps(scan, inputs)
    by_name = dict(zip(names, expressions, strict=True))
    outputs = []
    for name in roles.features:
        expression = by_name[name]
        assembly = expression if isinstance(expression, Assembly) else None
        parts = assembly.operands if assembly else (expression,)
        fields = (_find_source(part, scan.schema) for part in parts)
        sources = tuple(field for field in fields if field and field.name in decodable)
        if len(sources) < len(parts) or name in roles.targets:
            continue
        if not needs_host(name, assembly is not None or pa.types.is_list(sources[0].type), roles):
            outputs.append(DeviceOutput(name, sources, assembly, tuple(map(_find_cast_bits, parts))))
            del by_name[name]
    if not outputs:
        raise CudfFallback("no feature is a plain column of a type, codec and encoding that cuDF is used for")

    evaluated = [*(step.condition for step in filters), *by_name.values()]
    used = {part.position for expression in evaluated for part in expression.walk() if isinstance(part, Column)}
    stored = sorted(position for position in used if position < len(scan.schema)) or [0]
    # Columns that PyArrow skips keep their positions as nulls, so that the plan's expressions need no change.
    given = {position: Column(index) for index, position in enumerate([*stored, *range(len(scan.schema), inputs + 1)])}
    widening = Projection(tuple(given.get(position, Constant(pa.scalar(None))) for position in range(inputs + 1)))
    host_scan = replace(
        scan,
        schema=pa.schema([scan.schema.field(position) for position in stored]),
        steps=[widening, *filters, Projection((*by_name.values(), Column(inputs)))],
    )
    device_schema = pa.schema({field.name: field for output in outputs for field in output.sources}.values())
    return DecoderAssignment(outputs, device_schema, host_scan, list(by_name))


def find_cudf_leaves(schema: pa.Schema, footer: Footer, row_groups: Sequence[int]) -> dict[str, int]:
    """Map each stored column that cuDF decodes exactly as PyArrow does to its leaf index in the file.

    The caller must know that no needed column is encrypted: reading such a chunk's metadata aborts the process.
    """
    metadata, found = footer.metadata, {}
    leaves = {metadata.schema.column(leaf).path: leaf for leaf in footer.leaves}
    groups = [metadata.row_group(number) for number in row_groups]
    for field in schema:
        paths = [f"{field.name}.list.{last}" for last in ("element", "item")] if pa.types.is_list(field.type) else []
        leaf = next((leaves[path] for path in paths or [field.name] if path in leaves), None)
        if leaf is None or cudf_kind(field.type) is None or "." in field.name:  # cuDF takes a dot for a nested field
            continue
        if pa.types.is_temporal(field.type) and not footer.has_modern_calendar:  # only PyArrow checks for old dates
            continue
        # cuDF reads INT96 as nanoseconds, which wrap around outside the years 1677 to 2262.
        unit = json.loads(metadata.schema.column(leaf).logical_type.to_json()).get("timeUnit")
        if pa.types.is_timestamp(field.type) and unit != "microseconds":
            continue
        chunks = (group.column(leaf) for group in groups)
        if all(chunk.compression in _CODECS and _ENCODINGS.issuperset(chunk.encodings) for chunk in chunks):
            found[field.name] = leaf
    return found


def _flatten_steps(scan: Scan, inputs: int) -> tuple[list[Filter], Sequence[Expression]]:
    """Flatten the scan's steps into its filters and one expression per output, all over the `inputs` input columns."""
    filters = [step for step in scan.steps if isinstance(step, Filter)]
    outputs: Sequence[Expression] = [Column(position) for position in range(inputs)]
    for number, step in enumerate(scan.steps[len(filters) :]):
        if isinstance(step, Filter) or (number and not all(isinstance(part, Column) for part in step.expressions)):
            raise CudfFallback("the plan filters or computes after a projection")
        # Spark does not merge a renaming projection with one that has a VectorAssembler, so merge them here.
        outputs = [outputs[part.position] if isinstance(part, Column) else part for part in step.expressions]
    return filters, outputs


def _find_cast_bits(expression: Expression) -> int | None:
    return min((part.target.bit_width for part in expression.walk() if isinstance(part, Cast)), default=None)


def _find_source(expression: Expression, schema: pa.Schema) -> pa.Field | None:
    """Return the stored column that gives the same float32 values as this expression, if there is one."""
    match expression:
        case Column(position) if position < len(schema):
            return schema.field(position)
        case Cast(operand, target) if pa.types.is_floating(target):
            field = _find_source(operand, schema)
            if field is None or pa.types.is_temporal(field.type) or pa.types.is_nested(field.type):
                return None
            # A cast from int64 to float32 rounds once, whereas a stored feature is rounded to double first.
            return None if (field.type, target) == (pa.int64(), pa.float32()) else field
    return None
