"""Lists the formulas that are worth trying, from the features that a pilot has found most useful."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations, islice

import numpy as np

from spark_gbdt.collective.base import Collective, gather_rows, raise_on_all_ranks
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.formulas.computing import ArrayCalculator
from spark_gbdt.features.formulas.formula import CALENDAR, OPERATORS, REFERENCES, Formula
from spark_gbdt.features.values.time_zones import list_offsets
from spark_gbdt.tree.constraints import Constraints

_NUMBERS, _TIMES, _CATEGORIES = 8, 4, 3  # how many of the most useful features of each kind are tried
_RELATIVE_NUMBERS = 4  # how many of those numbers are compared with their categories, or join a second operation
_EXTENDED = 3  # how many of the best formulas are tried as operands
_MAX_CATEGORY_VALUES = 2**20  # since a reference takes four bytes for each


class Inputs:
    """The features that formulas may read, by kind."""

    def __init__(self, dataset: Dataset, constraints: Constraints, collective: Collective) -> None:
        """All workers must call this together."""
        schema = dataset.schema
        free = [feature for feature in range(len(schema.feature_names)) if constraints.may_derive((feature,))]
        # A feature with exact borders is encoded as a rank, and float32 would lose the digits that it needs.
        rounded = [feature for feature in free if feature not in schema.categories and feature not in schema.borders]
        self.numbers = [feature for feature in rounded if not schema.find_column(feature).time]
        self.times = {feature: "midnight" for feature in schema.list_times("date") if feature in rounded}
        self.times |= {feature: "seconds" for feature in dataset.timestamps if feature in free}
        tables = schema.categories
        self.categories = [item for item in free if item in tables and 1 < len(tables[item]) <= _MAX_CATEGORY_VALUES]
        zones = {feature: schema.zones.get(schema.find_column(feature).name, "UTC") for feature in self.times}
        by_zone = {zone: _agree_on_offsets(zone, collective) for zone in sorted(set(zones.values()))}
        self.offsets = {feature: by_zone[zone] for feature, zone in zones.items()}

    @property
    def allow_formulas(self) -> bool:
        """Whether any formula can be made of them."""
        return bool(self.times or len(self.numbers) > 1 or (self.numbers and self.categories))


class Candidates:
    """Makes formulas in two steps: of input features, and then of the best of those formulas."""

    def __init__(
        self, inputs: Inputs, gains: np.ndarray, dataset: Dataset, rows: EncodedRows, constraints: Constraints
    ) -> None:
        """`gains` says how useful each input feature is, and `rows` are a sample on the host."""

        def rank(features: Iterable[int]) -> list[int]:
            return sorted(features, key=lambda feature: -gains[feature])

        self._inputs, self._constraints = inputs, constraints
        self._calculator = ArrayCalculator(rows.load_matrix(), dataset.get_seconds(rows))
        varied = (feature for feature in rank(inputs.numbers) if _has_three_values(self._calculator.read(feature)))
        self._numbers = [Formula("number", feature=feature) for feature in islice(varied, _NUMBERS)]
        self._times, self._categories = rank(inputs.times)[:_TIMES], rank(inputs.categories)[:_CATEGORIES]

    def list_first(self) -> list[Formula]:
        """Return the parts of times and their differences, arithmetic on two numbers, and relative numbers."""
        pairs = combinations(sorted(self._numbers, key=lambda number: number.features), 2)
        arithmetic = [Formula(operator, pair) for pair in pairs for operator in OPERATORS]
        relative = [formula for number in self._numbers[:_RELATIVE_NUMBERS] for formula in self._relate(number)]
        return self._keep_allowed([*self._list_of_times(), *arithmetic, *relative])

    def list_second(self, best: Sequence[Formula]) -> list[Formula]:
        """Return formulas that take one of the `best` of `list_first`, such as a unit price, a step further."""
        plain = [
            item for item in best if item.operation in OPERATORS and not any(part.operands for part in item.operands)
        ]
        formulas: list[Formula] = []
        for operand in plain[:_EXTENDED]:
            others = [number for number in self._numbers if number.feature not in operand.features]
            formulas += [Formula(sign, (operand, other)) for other in others[:_RELATIVE_NUMBERS] for sign in OPERATORS]
            formulas += self._relate(operand)
        return self._keep_allowed(formulas)

    def _list_of_times(self) -> Iterator[Formula]:
        times = [Formula(self._inputs.times[feature], feature=feature) for feature in sorted(self._times)]
        for feature, time in zip(sorted(self._times), times, strict=True):
            parts = CALENDAR if time.operation == "seconds" else CALENDAR[1:]
            yield from (Formula(part, (time,), table=self._inputs.offsets[feature]) for part in parts)
        for earlier, later in combinations(times, 2):
            if earlier.operation == later.operation == "midnight":  # two dates differ by days
                earlier, later = (Formula("number", feature=date.feature) for date in (earlier, later))
            yield Formula("-", (later, earlier))

    def _relate(self, operand: Formula) -> Iterator[Formula]:
        """Yield the operand over each of its references, or less each if it is not an amount, whose 0 is special."""
        values = self._calculator.compute_feature(operand)
        operator = "/" if np.count_nonzero(values > 0) > 9 * np.count_nonzero(values <= 0) else "-"
        for feature in self._categories:
            yield from (Formula(operator, (operand, Formula(name, (operand,), feature))) for name in REFERENCES)

    def _keep_allowed(self, formulas: Iterable[Formula]) -> list[Formula]:
        return [formula for formula in formulas if self._constraints.may_derive(formula.features)]


def _agree_on_offsets(zone: str, collective: Collective) -> np.ndarray:
    """Return the first worker's `list_offsets`, since machines may have different rules for a zone."""
    periods = raise_on_all_ranks(collective, lambda: np.empty((0, 2)) if collective.rank else list_offsets(zone).T)
    return gather_rows(periods, collective).T.copy()


def _has_three_values(values: np.ndarray) -> bool:
    """Tell whether a feature is more than a flag, which a tree combines with any other feature by one split."""
    values = values[values == values]
    return bool(len(values)) and bool(((values > values.min()) & (values < values.max())).any())
