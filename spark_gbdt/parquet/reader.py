"""Finds a worker's share of the Parquet files, and streams its rows on several threads with PyArrow."""

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.io.filesystems import Opener
from spark_gbdt.parquet import int96
from spark_gbdt.parquet.expressions import Step, apply_steps
from spark_gbdt.parquet.file_checksums import check_ranges
from spark_gbdt.parquet.footers import Footer, check_footer, find_bytes
from spark_gbdt.utils.memory import count_bytes

_FOOTER_THREADS = 16  # these threads mostly wait for I/O
_TRAILER_BYTES = 8  # after the footer: its length, and the signature
_BATCH_BYTES = 2**23
_FIRST_BATCH_ROWS = 128
_BUFFER_BYTES = 2**18  # for each column; without a buffer, an entire column chunk is read at once
# From these dates on, Spark's hybrid Julian and proleptic Gregorian calendars agree in every time zone.
_FIRST_SAFE_DAY = -141_427  # 1582-10-15
_FIRST_SAFE_MICROSECOND = -25_566 * 86_400 * 10**6  # 1900-01-02

Batches = Generator[pa.RecordBatch, None, None]


@dataclass(frozen=True)
class File:
    """A Parquet file as Spark listed it, with the values of its partition columns."""

    path: str  # as PyArrow spells it: in S3, the bucket and then the key
    size: int
    modified: int  # milliseconds since 1970
    partition: tuple[pa.Scalar, ...] = ()


@dataclass(frozen=True)
class Scan:
    """The files to read, the columns to decode, and the steps to apply. The driver sends this to the workers."""

    opener: Opener
    files: list[File]
    schema: pa.Schema  # the columns and struct fields to decode
    steps: list[Step]  # applied in order; the first gets the decoded columns, then the partition values
    has_modern_calendar: bool  # whether Spark leaves old dates unrebased in files that it did not write


@dataclass(frozen=True)
class RowGroupSlice:
    """A range of rows in one row group, counted from the group's first row."""

    file: File
    footer: Footer
    row_group: int
    rows: range


def read_footers(scan: Scan, files: Sequence[File]) -> list[Footer]:
    """Read and check the files' footers in parallel."""
    with ThreadPoolExecutor(_FOOTER_THREADS) as pool:
        return list(pool.map(partial(read_footer, scan), files))


def slice_row_groups(scan: Scan, rank: int, workers: int) -> list[RowGroupSlice]:
    """Return this worker's row ranges in file order. Raise `UnsupportedScan` for an unsupported footer.

    Each worker gets an equal range of the files' total bytes, so the workers agree without reading each other's
    footers. A range of a file's bytes stands for the same fraction of its rows, whatever bytes those occupy.
    """
    sizes = [file.size for file in scan.files]
    byte_ranges = dict(_divide_range(sum(sizes) * rank // workers, sum(sizes) * (rank + 1) // workers, sizes))
    files = [scan.files[index] for index in byte_ranges]
    slices = []
    for file, footer, part in zip(files, read_footers(scan, files), byte_ranges.values(), strict=True):
        counts = [footer.metadata.row_group(number).num_rows for number in range(footer.metadata.num_row_groups)]
        start, stop = ((sum(counts) * offset + file.size // 2) // file.size for offset in (part.start, part.stop))
        slices += [RowGroupSlice(file, footer, number, rows) for number, rows in _divide_range(start, stop, counts)]
    return slices


def read_share(scan: Scan, names: list[str], rank: int, workers: int, threads: int) -> Batches:
    """Yield this worker's rows in no fixed order. Raise `UnsupportedScan` as soon as they might differ from Spark's."""
    yield from read_slices(scan, names, slice_row_groups(scan, rank, workers), threads)


def read_slices(scan: Scan, names: list[str], slices: Sequence[RowGroupSlice], threads: int) -> Batches:
    """Decode the slices in parallel, apply the scan's steps, and yield non-empty batches with the columns `names`."""

    def read_slice(piece: RowGroupSlice) -> Iterator[pa.RecordBatch]:
        for columns in decode(scan, piece):
            partition = [pa.repeat(value, len(columns[0])) for value in piece.file.partition]
            batch = pa.record_batch(list(apply_steps(scan.steps, columns + partition)), names=names)
            if len(batch):
                yield batch

    yield from _interleave([partial(read_slice, piece) for piece in slices], threads)


def read_footer(scan: Scan, file: File, metadata: pq.FileMetaData | None = None) -> Footer:
    """Read and check a file's footer, or reuse `metadata`. Raise `UnsupportedScan` if the file has changed."""
    with _open_parquet(scan, file, metadata) as parquet:
        if metadata is None and not scan.opener.is_remote:
            footer_bytes = parquet.metadata.serialized_size + _TRAILER_BYTES
            check_ranges(file.path, file.size, [range(file.size - footer_bytes, file.size)])
        return check_footer(parquet, scan.schema, scan.has_modern_calendar)


def check_columns(piece: RowGroupSlice, leaves: Iterable[int]) -> None:
    """Verify these columns of a local file's row group against Hadoop's checksums, or raise `UnsupportedScan`.

    PyArrow must have decoded a row of them, since reading the metadata of an encrypted column aborts the process.
    """
    row_group = piece.footer.metadata.row_group(piece.row_group)
    check_ranges(piece.file.path, piece.file.size, (find_bytes(row_group.column(leaf)) for leaf in leaves))


def decode(scan: Scan, piece: RowGroupSlice, verifies: bool = True) -> Iterator[list[pa.Array]]:
    """Yield the rows of a slice in batches. Each batch is a list of the columns of `scan.schema`.

    If `verifies`, a local file's columns are checked against Hadoop's checksums before the first batch is yielded.
    """
    footer, rows = piece.footer, piece.rows
    with _open_parquet(scan, piece.file, footer.for_decoding) as parquet:
        # Only the inner reader selects by leaf. The outer one takes a dot in a name for a nested field.
        batches = parquet.reader.iter_batches(
            _FIRST_BATCH_ROWS, [piece.row_group], column_indices=footer.leaves, use_threads=False
        )
        position = 0
        for batch in batches:
            if verifies and not position and not scan.opener.is_remote:
                check_columns(piece, footer.leaves)
            start, stop = max(rows.start - position, 0), min(rows.stop - position, len(batch))
            position += len(batch)
            # Size the next batch from this one. The footer has value counts too, but reading those of an encrypted
            # column aborts the process.
            parquet.reader.set_batch_size(max(_BATCH_BYTES // max(count_bytes(batch) // len(batch), 8), 1))
            if start < stop:
                part = batch.slice(start, stop - start)
                yield [_cast_and_check(part.column(field.name), field.type, footer) for field in scan.schema]
            if position >= rows.stop:
                return
        raise UnsupportedScan("has fewer rows than its footer says")


@contextmanager
def _open_parquet(scan: Scan, file: File, metadata: pq.FileMetaData | None) -> Iterator[pq.ParquetFile]:
    """Open a Parquet file, check on exit that it is unchanged, and turn read errors into `UnsupportedScan`."""
    try:
        with scan.opener.open().open_input_file(file.path) as source:
            yield pq.ParquetFile(
                source,
                metadata=metadata,
                pre_buffer=scan.opener.is_remote,
                buffer_size=0 if scan.opener.is_remote else _BUFFER_BYTES,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
        _check_unchanged(scan, file)  # checked last, to catch a change during the read too
    except UnsupportedScan as refusal:
        raise UnsupportedScan(f"the file {file.path} {refusal}") from None
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise UnsupportedScan(f"PyArrow cannot read {file.path}: {str(error).strip()}") from None


def _check_unchanged(scan: Scan, file: File) -> None:
    status = scan.opener.open().get_file_info(file.path)
    tick = 1000 if scan.opener.is_remote else 1  # S3 lists milliseconds, but gives one object's time in seconds
    if status.size != file.size or status.mtime_ns // 10**6 // tick != file.modified // tick:
        raise UnsupportedScan("has changed since Spark listed it")


def _cast_and_check(values: pa.Array, dtype: pa.DataType, footer: Footer) -> pa.Array:
    """Cast decoded values to the scan's type. Reject dates and timestamps that Spark might read differently."""
    if pa.types.is_struct(dtype):
        children = [_cast_and_check(values.field(field.name), field.type, footer) for field in dtype]
        return pa.StructArray.from_arrays(children, fields=list(dtype), mask=values.is_null())
    if values.type != dtype:
        values = int96.to_timestamps(values, dtype) if values.type == int96.RAW_TYPE else values.cast(dtype)
    if pa.types.is_temporal(dtype) and not footer.has_modern_calendar:
        earliest, first_safe = pc.min(values), _FIRST_SAFE_DAY if dtype == pa.date32() else _FIRST_SAFE_MICROSECOND
        if earliest.is_valid and earliest.value < first_safe:
            raise UnsupportedScan("has old dates or timestamps, which Spark may move to another calendar")
    return values


def _divide_range(start: int, stop: int, lengths: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Of consecutive parts with these lengths, yield the index of each that a range overlaps, and the overlap in it."""
    for index, length in enumerate(lengths):
        if overlap := range(max(start, 0), min(stop, length)):
            yield index, overlap
        start, stop = start - length, stop - length


def _interleave(producers: Sequence[Callable[[], Iterable[pa.RecordBatch]]], threads: int) -> Iterator[pa.RecordBatch]:
    """Run the producers on threads, and yield their batches as they arrive.

    The threads wait while the consumer is behind, which bounds the memory. The queue carries a batch, an error, or None
    when a producer has finished.
    """
    ready: queue.SimpleQueue[pa.RecordBatch | BaseException | None] = queue.SimpleQueue()
    free_slots = threading.Semaphore(threads)
    stopped = threading.Event()

    def produce(producer: Callable[[], Iterable[pa.RecordBatch]]) -> None:
        try:
            for batch in producer():
                free_slots.acquire()
                if stopped.is_set():
                    free_slots.release()  # for the next thread that waits
                    return
                ready.put(batch)
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    pool = ThreadPoolExecutor(threads)
    try:
        for producer in producers:
            pool.submit(produce, producer)
        for _ in producers:
            while (item := ready.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                free_slots.release()
                yield item
    finally:
        stopped.set()
        free_slots.release()
        pool.shutdown(cancel_futures=True)
