"""Defines a formula, the small expression from which a model computes one derived feature."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

# An input reads one feature: as the trees see it, as a timestamp's exact seconds, or as the seconds of a date's start.
INPUTS = ("number", "seconds", "midnight")
OPERATORS = ("+", "-", "*", "/")
CALENDAR = ("hour", "weekday", "day", "month")
REFERENCES = ("lowest", "median", "highest")  # of the operand, in the training rows of the row's category
OPERATIONS = (*INPUTS, *OPERATORS, *CALENDAR, *REFERENCES)


@dataclass(frozen=True)
class Formula:
    """One operation with its operands. Formulas that differ only in their tables compare as equal."""

    operation: str
    operands: tuple["Formula", ...] = ()  # two for an operator, none for an input, and otherwise one
    feature: int | None = None  # the feature of an input, or the categorical feature of a reference
    # For a reference, float32 by code, with NaN where there is none. Its operand then only says what the table holds.
    # For a part of the calendar, the result of `list_offsets`.
    table: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def features(self) -> tuple[int, ...]:
        """The input features that the formula depends on, in ascending order."""
        return tuple(sorted({part.feature for part in self.walk() if part.feature is not None}))

    def walk(self) -> Iterator["Formula"]:
        """Yield the formula and all that it is made of, each after its operands."""
        for operand in self.operands:
            yield from operand.walk()
        yield self

    def with_tables(self, find_table: Callable[["Formula"], Any]) -> "Formula":
        """Return the formula in which each reference and each part of the calendar has the table that it is given."""
        operands = tuple(operand.with_tables(find_table) for operand in self.operands)
        changed = replace(self, operands=operands)
        return replace(changed, table=find_table(changed)) if self.operation in (*CALENDAR, *REFERENCES) else changed

    def describe(self) -> dict[str, Any]:
        """Return the formula without its tables, as JSON values."""
        entry: dict[str, Any] = {"operation": self.operation}
        entry |= {} if self.feature is None else {"feature": self.feature}
        return entry | ({"operands": [operand.describe() for operand in self.operands]} if self.operands else {})

    def format(self, names: Sequence[str]) -> str:
        """Return a name such as "weekday of sold" or "price / (median of price by product)"."""
        if self.operation in INPUTS and self.feature is not None:
            return names[self.feature]
        texts = [f"({part.format(names)})" if part.operands else part.format(names) for part in self.operands]
        if self.operation in OPERATORS:
            return f" {self.operation} ".join(texts)
        return f"{self.operation} of {texts[0]}" + ("" if self.feature is None else f" by {names[self.feature]}")


def read_formula(entry: dict[str, Any]) -> Formula:
    """Undo `Formula.describe`."""
    return Formula(entry["operation"], tuple(map(read_formula, entry.get("operands", ()))), entry.get("feature"))


def list_tables(formulas: Iterable[Formula]) -> list[tuple[Formula, np.ndarray]]:
    """Return the parts that have a table, each with that table, in the order in which `with_tables` asks for them."""
    return [(part, part.table) for formula in formulas for part in formula.walk() if part.table is not None]


def find_features(formulas: Iterable[Formula], *operations: str) -> list[int]:
    """Return the ascending features that the formulas read by these operations."""
    parts = (part for formula in formulas for part in formula.walk() if part.operation in operations)
    return sorted({part.feature for part in parts if part.feature is not None})
