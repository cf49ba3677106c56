"""The two tasks over rows of text: one looks at every cell, so that no type rests on a sample, and one converts."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field

import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.spark.jobs.inputs.cells import Conversion, Shape, Tally, tally
from spark_gbdt.spark.jobs.inputs.rows import Rows

RowSource = Callable[[Iterable[pa.RecordBatch]], Iterator[Rows]]


@dataclass
class Findings:
    tallies: dict[int, Tally] = field(default_factory=dict)  # by the column's position
    rows: int = 0
    dropped: int = 0

    @classmethod
    def joined(cls, reports: Iterable[str]) -> "Findings":
        findings = cls()
        for report in map(json.loads, reports):
            if "fault" in report:
                raise DataError(report["fault"])
            findings.rows += report["rows"]
            findings.dropped += report["dropped"]
            for column, own in report["tallies"].items():
                shapes = {name: Shape(**shape) for name, shape in own["shapes"].items()}
                findings.tallies.setdefault(int(column), Tally()).add(Tally(shapes, set(own["markers"])))
        return findings


@dataclass(frozen=True)
class Survey:
    source: RowSource
    columns: Sequence[int]
    missing: Sequence[str]
    date_formats: Sequence[str]

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        findings = Findings({column: Tally() for column in self.columns})
        try:
            for rows in self.source(batches):
                findings.rows += rows.batch.num_rows
                findings.dropped += rows.dropped
                for column, own in findings.tallies.items():
                    own.add(tally(rows, column, self.missing, self.date_formats))
            report = asdict(findings)
        except DataError as error:  # Spark would try the task again, and bury the message
            report = {"fault": str(error)}
        yield pa.record_batch({"report": [json.dumps(report, default=sorted)]})


@dataclass(frozen=True)
class Convert:
    source: RowSource
    columns: Mapping[int, Conversion | None]  # those that are kept

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in self.source(batches):
            arrays = {f"column_{at}": (convert, rows.batch.column(at)) for at, convert in self.columns.items()}
            yield pa.record_batch({name: convert(own) if convert else own for name, (convert, own) in arrays.items()})
