"""Reads Parquet on a GPU worker: cuDF decodes many row groups at once, and PyArrow threads the other columns."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.cuda.cudf_source import CudfFallback, DeviceFloats
from spark_gbdt.dataset.raw_rows import RawRows, rows_of_batches, rows_on_device
from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values.columns import time_kind
from spark_gbdt.parquet.decoder import CudfBudget, Decoder
from spark_gbdt.parquet.decoder_assignment import DecoderAssignment, DeviceOutput, assign_decoders, find_cudf_leaves
from spark_gbdt.parquet.expressions import apply_steps
from spark_gbdt.parquet.footers import Footer
from spark_gbdt.parquet.page_checksums import check_pages
from spark_gbdt.parquet.reader import RowGroupSlice, Scan, check_columns, decode, read_footer, read_slices
from spark_gbdt.utils.arrays import namespace

_VALUES_AT_ONCE = 2**27  # cuDF needs many pages to fill a GPU
_WORKING_BYTES = 64  # free GPU bytes per value, which is held compressed, decompressed, decoded and as float32


@dataclass(frozen=True)
class _Part:
    """A row group slice, with what each decoder needs to read it."""

    piece: RowGroupSlice
    assignment: DecoderAssignment
    leaves: list[int]  # the indices of the Parquet columns that cuDF decodes
    host_footer: Footer
    stored_rows: int  # in the entire row group, all of which cuDF decodes
    values: int  # the number of feature values in the row group, before any filter


def read_batches(
    scan: Scan,
    names: list[str],
    roles: Roles,
    slices: list[RowGroupSlice],
    decoder: Decoder,
    threads: int,
    free_bytes: int,
) -> Iterator[RawRows]:
    """Yield the same rows as `reader.read_slices`, decoding them on the GPU where possible.

    Slices that cuDF cannot decode go through `read_slices`, and `decoder` records why. `free_bytes` is free GPU memory.
    """
    budget = CudfBudget(free_bytes)
    with ThreadPoolExecutor(threads) as pool:
        try:
            _check_scan(scan)
            parts, host_slices = _plan_parts(scan, names, roles, slices, decoder, pool)
            budget.gpu_bytes -= 4 * sum(part.values for part in parts)
            if budget.shortage:
                raise CudfFallback(budget.shortage)
            tables = decoder.load_cudf()
        except CudfFallback as reason:
            decoder.note_host(reason)
            parts, host_slices = [], slices
        for group in _group_parts(parts, min(_VALUES_AT_ONCE, free_bytes // _WORKING_BYTES)):
            try:
                if budget.shortage:
                    raise CudfFallback(budget.shortage)
                rows = _read_group(group, roles, tables, budget, pool, threads)
            except CudfFallback as reason:
                decoder.note_host(reason)
                host_slices += [part.piece for part in group]
                continue
            decoder.note_device(len(group[0].assignment.outputs), len(roles.features))
            if rows is not None:
                yield rows
    with closing(read_slices(scan, names, host_slices, threads)) as batches:
        yield from rows_of_batches(batches, roles)


def _check_scan(scan: Scan) -> None:
    if scan.opener.is_remote:
        raise CudfFallback("the files are in a remote store")
    if any(map(_has_vector, scan.schema.types)):
        raise CudfFallback("the input has a Vector, which may be sparse")


def _has_vector(dtype: pa.DataType) -> bool:
    if not pa.types.is_struct(dtype):
        return False
    return {"indices", "values"} <= {field.name for field in dtype} or any(_has_vector(field.type) for field in dtype)


def _plan_parts(
    scan: Scan, names: list[str], roles: Roles, slices: list[RowGroupSlice], decoder: Decoder, pool: Executor
) -> tuple[list[_Part], list[RowGroupSlice]]:
    """Return the slices of which cuDF decodes some columns, and those that PyArrow decodes alone."""
    assign = cache(partial(assign_decoders, scan, names, roles))
    assign(frozenset(scan.schema.names))  # fall back before opening any file if the query plan rules out cuDF

    files = _group_by_file(slices)
    # Decode one row of each file, so that PyArrow rejects an encrypted column before its chunk metadata is read.
    list(pool.map(lambda in_file: list(decode(scan, replace(in_file[0], rows=range(1)), verifies=False)), files))
    parts, host_slices = [], []
    for in_file in files:
        file, footer = in_file[0].file, in_file[0].footer
        leaves = find_cudf_leaves(scan.schema, footer, [piece.row_group for piece in in_file])
        try:
            assignment = assign(frozenset(leaves))
        except CudfFallback as reason:
            decoder.note_host(reason)
            host_slices += in_file
            continue
        host_footer = read_footer(assignment.host_scan, file, footer.metadata)
        sources = [leaves[field.name] for output in assignment.outputs for field in output.sources]
        for piece in in_file:
            stored = footer.metadata.row_group(piece.row_group)
            values = sum(stored.column(leaf).num_values for leaf in sources)
            values += stored.num_rows * (len(roles.features) - len(assignment.outputs))
            parts.append(_Part(piece, assignment, sorted(set(sources)), host_footer, stored.num_rows, values))
    return parts, host_slices


def _group_by_file(slices: Iterable[RowGroupSlice]) -> list[list[RowGroupSlice]]:
    """Group the consecutive slices of each file, which share one footer object."""
    return [list(in_file) for _, in_file in groupby(slices, lambda piece: id(piece.footer))]


def _group_parts(parts: Sequence[_Part], max_values: int) -> Iterator[list[_Part]]:
    """Yield groups of consecutive parts that one cuDF call can decode."""
    group: list[_Part] = []
    values = 0
    for part in parts:
        if group and (values + part.values > max_values or not _are_alike(group[-1], part)):
            yield group
            group, values = [], 0
        group.append(part)
        values += part.values
    if group:
        yield group


def _are_alike(first: _Part, second: _Part) -> bool:
    schemas = [part.piece.footer.metadata.schema for part in (first, second)]
    return first.assignment is second.assignment and schemas[0].equals(schemas[1])


def _read_group(
    group: list[_Part], roles: Roles, tables: Any, budget: CudfBudget, pool: Executor, threads: int
) -> RawRows | None:
    """Decode a group, and take its memory from the budget. Return its rows, or None if the filters keep none."""
    assignment = group[0].assignment
    starts = np.cumsum([0, *(part.stored_rows for part in group)]).tolist()
    list(pool.map(_check_part, group))
    on_host = pool.map(_read_host_batches, group, starts)
    files = _group_by_file(part.piece for part in group)
    row_groups = [(in_file[0].file.path, [piece.row_group for piece in in_file]) for in_file in files]
    columns = tables.read_row_groups(row_groups, assignment.device_schema, starts[-1])
    for first, *_ in files:
        read_footer(assignment.host_scan, first.file, first.footer.metadata)  # this raises if the file has changed
    batches = [batch for part in on_host for batch in part]
    if not batches:
        return None
    host_table = pa.Table.from_batches([batch for batch, _ in batches])
    kept_rows = None if len(host_table) == starts[-1] else np.concatenate([numbers for _, numbers in batches])
    floats = tables.to_floats(
        [columns[field.name] for output in assignment.outputs for field in output.sources], kept_rows
    )
    input_columns = list(_describe_columns(assignment.outputs, floats))
    floats = _apply_casts(assignment.outputs, floats)
    budget.host_bytes -= host_table.nbytes
    budget.exact_bytes -= floats.exact_bytes
    return rows_on_device(floats, input_columns, host_table, roles, threads)


def _apply_casts(outputs: Sequence[DeviceOutput], floats: DeviceFloats) -> DeviceFloats:
    """Return the floats without the digits that the plan's casts drop."""
    exact, slot = {}, 0
    for bits, width in zip((bits for output in outputs for bits in output.cast_bits), floats.widths, strict=True):
        if (values := floats.exact.get(slot)) is not None and bits != 32:
            if bits and values.dtype == np.int64:
                rounded = floats.values[slot : slot + 1]  # only they show which values are missing
                values = namespace(values).where(rounded == rounded, values.astype(np.float64), np.nan)
            exact[slot] = values
        slot += width or 1
    return replace(floats, exact=exact)


def _check_part(part: _Part) -> None:
    """Verify Hadoop's checksums and the pages' own, in the columns that cuDF will decode."""
    stored = part.piece.footer.metadata.row_group(part.piece.row_group)
    try:
        check_columns(part.piece, part.leaves)
        with part.assignment.host_scan.opener.open().open_input_file(part.piece.file.path) as file:
            for leaf in part.leaves:
                check_pages(file, stored.column(leaf))
    except UnsupportedScan as refusal:
        raise UnsupportedScan(f"the file {part.piece.file.path} {refusal}") from None
    except OSError as error:
        raise CudfFallback(f"a file's pages cannot be read: {error}") from None


def _read_host_batches(part: _Part, first_row: int) -> list[tuple[pa.RecordBatch, np.ndarray]]:
    """Decode PyArrow's columns and filter the rows. Return each batch with its row numbers in cuDF's table."""
    piece, scan, batches = part.piece, part.assignment.host_scan, []
    position = first_row + piece.rows.start
    for columns in decode(scan, replace(piece, footer=part.host_footer)):
        rows = len(columns[0])
        partition = [pa.repeat(value, rows) for value in piece.file.partition]
        numbers = pa.array(np.arange(position, position + rows, dtype=np.int32))
        *outputs, kept = apply_steps(scan.steps, [*columns, *partition, numbers])
        position += rows
        if len(kept):
            batches.append((pa.record_batch(outputs, names=part.assignment.host_names), kept.to_numpy()))
    return batches


def _describe_columns(outputs: Sequence[DeviceOutput], floats: DeviceFloats) -> Iterator[InputColumn]:
    """Yield the description of each column that cuDF decoded. Fall back if a VectorAssembler rejects its input."""
    first = 0
    for output in outputs:
        count = len(output.sources)
        if output.assembly is None:
            yield InputColumn.of_numbers(output.name, floats.widths[first], time_kind(output.sources[0].type))
        elif not output.assembly.keeps_invalid and any(floats.has_missing[first : first + count]):
            raise CudfFallback("a VectorAssembler meets null or NaN")
        else:
            yield InputColumn.of_numbers(output.name, count)
        first += count
