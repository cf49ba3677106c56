"""The features of a model: the columns that they come from, and the tables of categorical ones."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from spark_gbdt.data.lookup import CategoryTable
from spark_gbdt.data.roles import slot_name


@dataclass(frozen=True)
class InputColumn:
    name: str
    slots: int | None = None  # the length of an array or Vector; None for a column of single values
    time: str | None = None  # "date" or "timestamp", whose numbers are in different units
    slot_names: tuple[str, ...] | None = None  # instead of those that `slot_name` makes

    @property
    def feature_names(self) -> list[str]:
        if self.slot_names is not None:
            return list(self.slot_names)
        return [self.name] if self.slots is None else [slot_name(self.name, slot) for slot in range(self.slots)]


@dataclass(frozen=True)
class FeatureSchema:
    columns: tuple[InputColumn, ...]
    categories: dict[int, CategoryTable] = field(default_factory=dict)  # by feature number

    @cached_property
    def feature_names(self) -> list[str]:
        return [name for column in self.columns for name in column.feature_names]

    def spans(self) -> Iterator[tuple[InputColumn, range]]:
        """Each column with the numbers of its features."""
        first = 0
        for column in self.columns:
            stop = first + (1 if column.slots is None else column.slots)
            yield column, range(first, stop)
            first = stop
