"""The features of a model: the columns that they come from, and the tables of categorical ones."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice
from typing import TypeVar, overload

from spark_gbdt.errors import DataError, suggestion
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.encoders import ENCODERS
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.roles import parse_slot_name
from spark_gbdt.utils.limits import MAX_NAME_CHARACTERS, check_feature_count, check_limit

Choice = TypeVar("Choice")
_MAX_SUGGESTED = 10_000  # the features among which an error looks for a similar name


class FeatureNames(Sequence[str]):
    """The sequence of all feature names, each made on demand.

    A few bytes of a model file can declare millions of slots, and scoring needs only their count.
    """

    def __init__(self, columns: tuple[InputColumn, ...]) -> None:
        self._columns = columns
        self._firsts = list(accumulate((column.slots or 1 for column in columns), initial=0))

    def __len__(self) -> int:
        return self._firsts[-1]

    @overload
    def __getitem__(self, feature: int) -> str: ...
    @overload
    def __getitem__(self, feature: slice) -> list[str]: ...
    def __getitem__(self, feature: int | slice) -> str | list[str]:
        if isinstance(feature, slice):
            return [self[number] for number in range(len(self))[feature]]
        feature = range(len(self))[feature]
        index = self.find_column(feature)
        return self._columns[index].feature_name(feature - self._firsts[index])

    def __iter__(self) -> Iterator[str]:
        return (column.feature_name(slot) for column in self._columns for slot in range(column.slots or 1))

    def find_column(self, feature: int) -> int:
        """Return the index of the column that a feature comes from."""
        return bisect_right(self._firsts, feature) - 1

    def find_span(self, index: int) -> range:
        """Return the feature numbers of the column with this index."""
        return range(self._firsts[index], self._firsts[index + 1])


@dataclass(frozen=True)
class FeatureSchema:
    """A model's input columns and category tables. Features are numbered in column order, slot by slot."""

    columns: tuple[InputColumn, ...]
    categories: dict[int, CategoryTable] = field(default_factory=dict)  # by feature number; see `with_categories`
    borders: dict[int, Borders] = field(default_factory=dict)  # of the numeric features that are encoded as ranks

    @cached_property
    def feature_names(self) -> FeatureNames:
        """The features' names, by feature number."""
        return FeatureNames(self.columns)

    @cached_property
    def encoders(self) -> list[Encoder]:
        """The encoder of each column."""
        return [self._make_encoder(index) for index in range(len(self.columns))]

    @cached_property
    def exact_features(self) -> dict[int, Encoder]:
        """The features that are not simply a matrix's values cast to float32, each with its column's encoder."""
        indices = [index for index, column in enumerate(self.columns) if not ENCODERS[column.kind].is_cast(column)]
        encoders = map(self._make_encoder, sorted({*indices, *map(self.feature_names.find_column, self.borders)}))
        return {encoder.span[slot]: encoder for encoder in encoders for slot in encoder.exact_slots}

    @cached_property
    def zones(self) -> dict[str, str]:
        """The zone in which a naive time is read, for each column that held instants in training."""
        return {column.name: column.zone or "UTC" for column in self.columns if column.clock == "instant"}

    def list_times(self, time: str) -> list[int]:
        """Return the numeric features whose columns hold this kind of time: "date" or "timestamp"."""
        return [
            span.start for column, span in self.spans() if column.time == time and span.start not in self.categories
        ]

    def find_column(self, feature: int) -> InputColumn:
        """Return the column that a feature comes from."""
        return self.columns[self.feature_names.find_column(feature)]

    def with_categories(self, tables: Mapping[int, CategoryTable]) -> "FeatureSchema":
        """Return the schema with these tables added or replaced. A column of single values becomes categorical."""
        columns = list(self.columns)
        for index in map(self.feature_names.find_column, tables):
            if columns[index].slots is None:
                columns[index] = replace(columns[index], kind="categorical")
        return FeatureSchema(tuple(columns), self.categories | dict(tables), self.borders) if tables else self

    def with_columns(self, changed: Iterable[InputColumn]) -> "FeatureSchema":
        """Return the schema with these columns in place of those of the same names."""
        by_name = {column.name: column for column in changed}
        return replace(self, columns=tuple(by_name.get(old.name, old) for old in self.columns)) if by_name else self

    def select(self, feature: int, name: str) -> "FeatureSchema":
        """Return the schema of one feature alone, as a column of single values that is called `name`."""
        column = self.find_column(feature)
        column = replace(column, name=name) if column.slots is None else InputColumn(name)
        tables = {0: self.categories[feature]} if feature in self.categories else {}
        borders = {0: self.borders[feature]} if feature in self.borders else {}
        return FeatureSchema((column,), {}, borders).with_categories(tables)

    def check_size(self) -> None:
        """Raise DataError if there are too many features, or if their names are too long in total."""
        check_feature_count(sum(column.slots or 1 for column in self.columns))
        characters = sum(len(column.name) * (column.slots or 1) for column in self.columns)
        remedy = "Give the widest column a shorter name."
        check_limit("The features' names take {} characters", characters, MAX_NAME_CHARACTERS, remedy)

    def spans(self) -> Iterator[tuple[InputColumn, range]]:
        """Yield each column with the range of its feature numbers."""
        return zip(self.columns, map(self.feature_names.find_span, range(len(self.columns))), strict=True)

    def find_features(self, name: str, what: str) -> range:
        """Return the feature numbers of a column, or of one slot. `what` begins the error message."""
        if name in self._spans:
            return self._spans[name]
        if (feature := self._named_slots.get(name, self._find_slot(name))) is None:
            known = [*self._spans, *islice(self.feature_names, _MAX_SUGGESTED)]
            raise DataError(f"{what} {name!r} is not a feature.{suggestion(name, known)}")
        return range(feature, feature + 1)

    def find_feature(self, name: str) -> int | None:
        """Return the number of the feature whose entry in `feature_names` is `name`, or None."""
        found = (self._named_slots.get(name), self._find_slot(name), self._spans.get(name, [None])[0])
        return next((feature for feature in found if feature is not None and self.feature_names[feature] == name), None)

    def list_named_features(self) -> list[int]:
        """Return the features whose names do not follow from that of the feature before them."""
        return [feature for column, span in self.spans() for feature in (span if column.slot_names else span[:1])]

    def find_repeated_name(self) -> str | None:
        """Return a name that two features have, or None."""
        names = Counter(column.name for column in self.columns if column.slots is None)
        names.update(name for column in self.columns for name in column.slot_names or ())
        if any(column.slots and not column.slot_names for column in self.columns):
            slots = {name: feature for name in names if (feature := self._find_slot(name)) is not None}
            names.update(name for name, feature in slots.items() if not self.find_column(feature).slot_names)
        return next((name for name, count in names.items() if count > 1), None)

    def by_feature(self, choices: Mapping[str, Choice], what: str) -> dict[int, Choice]:
        """Turn choices by name into choices by feature number. A slot's choice overrides its column's."""
        names = sorted(choices, key=lambda name: -len(self.find_features(name, what)))
        return {feature: choices[name] for name in names for feature in self.find_features(name, what)}

    def _make_encoder(self, index: int) -> Encoder:
        span, features = self.feature_names.find_span(index), self._categorical
        features = features[bisect_left(features, span.start) : bisect_left(features, span.stop)]
        by_slot = {feature - span.start: self.categories[feature] for feature in features}
        encoder = ENCODERS[self.columns[index].kind](self.columns[index], span, by_slot)
        encoder.borders = {
            feature - span.start: borders for feature, borders in self.borders.items() if feature in span
        }
        return encoder

    def _find_slot(self, name: str) -> int | None:
        """Return the feature that a name such as "terms[3]" stands for, even if that slot has another name too."""
        column, slot = parse_slot_name(name) or (None, 0)
        span = range(0) if column is None else self._spans.get(column, range(0))
        return span[slot] if slot < len(span) and self.find_column(span.start).slots else None

    @cached_property
    def _categorical(self) -> list[int]:
        return sorted(self.categories)

    @cached_property
    def _spans(self) -> dict[str, range]:
        return {column.name: span for column, span in self.spans()}

    @cached_property
    def _named_slots(self) -> dict[str, int]:
        return {name: span[slot] for column, span in self.spans() for slot, name in enumerate(column.slot_names or ())}
