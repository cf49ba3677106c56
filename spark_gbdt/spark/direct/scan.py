"""What the driver tells the workers about a direct read."""

from dataclasses import dataclass

import pyarrow as pa
import pyarrow.fs

from spark_gbdt.spark.direct.expressions import Step


@dataclass(frozen=True)
class File:
    """A file as Spark listed it."""

    path: str
    size: int
    modified: int  # milliseconds since 1970
    partition: tuple[pa.Scalar, ...] = ()


@dataclass(frozen=True)
class Scan:
    file_system: pyarrow.fs.FileSystem
    files: list[File]
    schema: pa.Schema  # the columns and struct fields to decode
    steps: list[Step]  # the first one gets those columns, then the partition values
    has_modern_calendar: bool  # whether Spark takes old dates as they are, in files that it did not write

    @property
    def is_remote(self) -> bool:
        return not isinstance(self.file_system, pyarrow.fs.LocalFileSystem)
