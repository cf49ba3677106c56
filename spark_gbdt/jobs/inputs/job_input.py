"""A job's input rows and their column names, with the unconverted copies of columns that the scores keep."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from pyspark.sql import DataFrame, types

from spark_gbdt.errors import DataError, suggestion
from spark_gbdt.jobs.accents import compose
from spark_gbdt.jobs.inputs.column_profile import ColumnProfile
from spark_gbdt.jobs.inputs.type_hints import Conventions
from spark_gbdt.spark.schema.columns import Columns, reference

COPY_OF = "gbdt copy of "  # the prefix of a copy's name, followed by the name as the input spells it
_MAX_NAMES = 20


@dataclass(frozen=True)
class JobInput:
    """A job's input rows, with what was learned about them while reading."""

    frame: DataFrame
    not_features: Mapping[str, str] = field(default_factory=dict)  # column -> why it is not a default feature
    conventions: Conventions = Conventions()
    profiles: Mapping[str, ColumnProfile] = field(default_factory=dict)  # of the columns whose types were inferred
    format: str = ""  # the one that was given or inferred

    @cached_property
    def columns(self) -> Columns:
        """The frame's columns, for looking them up by name."""
        return Columns.of(self.frame)

    def find_column(self, name: str, flag: str) -> types.StructField:
        """Return the column `name`, or raise a `DataError` that cites `flag` and suggests other columns."""
        if not self.columns.matching(name):
            names = [column for column in self.frame.columns if not column.startswith(COPY_OF)]
            listed = ", ".join(names[:_MAX_NAMES]) + ", ..." * (len(names) > _MAX_NAMES)
            hint = suggestion(name, names) or f" Its columns are {listed}."
            raise DataError(f"The data has no column {name!r} ({flag}).{hint}")
        return self.columns.find(name, flag, nested=True)


def compose_names(frame: DataFrame, spelled: dict[str, str], keeps_copies: bool) -> DataFrame:
    """Rename each column to its NFC name, or to the name that `spelled` maps that to.

    With `keeps_copies`, each renamed column also has a copy that records its original name.
    """
    names = frame.columns
    wanted = {name: spelled.get(compose(name), compose(name)) for name in names if not name.startswith(COPY_OF)}
    renamed = {name: new for name, new in wanted.items() if new not in names}
    if not renamed:
        return frame
    copied = {compose(name) for name in names}
    copies = [reference(name).alias(COPY_OF + name) for name in renamed if COPY_OF + compose(name) not in copied]
    return frame.select(*(reference(name).alias(renamed.get(name, name)) for name in names), *copies * keeps_copies)


def restore_originals(scored: DataFrame) -> DataFrame:
    """Replace each converted column by its copy, under the original name."""
    copies = {compose(name): name for name in scored.columns if name.startswith(COPY_OF)}
    if not copies:
        return scored
    names = (copies.get(COPY_OF + compose(name), name) for name in scored.columns if not name.startswith(COPY_OF))
    return scored.select([reference(name).alias(name.removeprefix(COPY_OF)) for name in names])
