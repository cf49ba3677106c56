"""Runs a scan through both decoders. Without a GPU, `HostTables` takes cuDF's place, so that all else is tested."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_gbdt.backends.cuda.cudf_source import CudfFallback, DeviceFloats
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.load import read_dataset
from spark_gbdt.dataset.raw_rows import rows_of_batches
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.errors import DataError, UnsupportedScan
from spark_gbdt.features.values import columns
from spark_gbdt.params.settings import Settings
from spark_gbdt.parquet.cudf_reader import read_batches
from spark_gbdt.parquet.decoder import Decoder
from spark_gbdt.parquet.reader import read_share, slice_row_groups
from spark_gbdt.utils.arrays import to_host
from spark_gbdt.utils.memory import SpillFolder
from tests.fitting import fit_source


class HostTables:
    """The plain reference of `cuda.tables`."""

    def read_row_groups(self, files, schema, rows):
        parts = [pq.ParquetFile(path).read_row_groups(groups, schema.names).cast(schema) for path, groups in files]
        assert sum(map(len, parts)) == rows
        table = pa.concat_tables(parts).combine_chunks()
        return dict(zip(table.column_names, table.columns, strict=True))

    def to_floats(self, placed, chosen):
        blocks, widths, exact = [], [], {}
        for column in placed:
            column, width = column if chosen is None else column.take(chosen), None
            if columns.has_slots(column.type):
                lengths = {len(row) for row in column.drop_null().to_pylist()}
                if len(lengths) != 1 or not (width := lengths.pop()):
                    raise CudfFallback("arrays differ in length, or are all null")
                column = columns.flatten_slots("", column, width)
            with np.errstate(over="ignore"):
                blocks.append(columns.read_numbers("", column).astype(np.float32).reshape(-1, width or 1).T)
            doubles = columns.read_numbers("", column).reshape(-1, width or 1).T
            is_long = column.type == pa.int64()
            if ((doubles != blocks[-1]) & (doubles == doubles)).any() or (is_long and (abs(doubles) >= 2**53).any()):
                values = column.fill_null(0).to_numpy().reshape(-1, width or 1).T if is_long else doubles
                exact[sum(map(len, blocks[:-1]))] = np.ascontiguousarray(values)
            widths.append(width)
        return DeviceFloats(
            np.ascontiguousarray(np.vstack(blocks)), widths, [np.isnan(block).any() for block in blocks], exact
        )


def new_decoder(device):
    decoder = Decoder()
    if device == "cpu":
        decoder.load_cudf = HostTables
    else:
        pytest.importorskip("pylibcudf")
    return decoder


def outcome(runs, roles, backend):
    """The encoded rows as a multiset of their bits, and the model's fingerprint. Or else the kind of failure."""
    try:
        runs = list(runs)
        with SpillStore(SpillFolder()) as spill_store:
            rows = Counter()
            for run in read_dataset(runs, roles, Settings(), spill_store, backend, SingleProcess()).training:
                matrix = np.column_stack([to_host(run.load_matrix()), to_host(run.labels)])
                rows.update(map(bytes, np.ascontiguousarray(np.where(np.isnan(matrix), np.float32("nan"), matrix))))
        return rows, fit_source(runs, roles, backend, SingleProcess(), max_iter=2, max_depth=5).fingerprint()
    except DataError as error:
        return "error", str(error)
    except UnsupportedScan:
        return "refused", ""


def compare_decoders(scan, names, roles, device, rank=0, workers=1, free_bytes=2**33):
    """Asserts that both give one outcome. Returns it, and the account of the decoding."""
    decoder = new_decoder(device)

    def with_cudf():
        yield from read_batches(scan, names, roles, slice_row_groups(scan, rank, workers), decoder, 2, free_bytes)

    with open_backend(device, threads=1) as backend:
        expected = outcome(rows_of_batches(read_share(scan, names, rank, workers, 2), roles), roles, backend)
        assert outcome(with_cudf(), roles, backend) == expected
    return expected, decoder


def has_failed(decoder):
    return "cuDF failed" in decoder.reason or "cuDF does not give" in decoder.reason
