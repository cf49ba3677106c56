"""Counts how the values of a string column are written. The counts do not depend on how the rows are divided."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.features.text_targets import FEW_VALUES
from spark_gbdt.features.values.numbers_and_dates import (
    SHAPES,
    TELEPHONE,
    find_clocks,
    matches,
    to_mask,
    to_times,
    undecorate,
)
from spark_gbdt.features.values.text_values import trim_texts

FEW_WORDS = 3  # up to this many distinct words among numbers probably mean "missing"
DATE_SHAPES = ("date", "day or month first", "day first", "month first")
WHOLE_SHAPES = ("integer", "code", "integer with point")

# A number has digits and no Latin letter but the exponent's, and a date has a year. Most words fail at once.
_MAY_BE_NUMBER = r"^[^a-zA-Z\d]*\d[^a-df-zA-DF-Z]*$"
_MAY_BE_DATE = r"^\s*\d{4}[-./]\d|[-./ ]\d{4}(?:\s*$|[T ,]+\d\d?:)"
# These words have an order that categories would lose: 12.5%, 5 kg, 12:30 and 2024-01, and dates without a century.
QUANTITY = r"[-+]?\d+(?:,\d{3})*(?:[.,]\d+)?(?:\p{Zs}?%|\p{Ll}{1,3}|[KMGT]B|[\p{Zs}°][\pL°/²³]{1,7}\.?)"
QUANTITY += r"|\d\d?:\d\d(?::\d\d)?(?i: ?[ap]m)?|(?:19|20)\d\d[-/][01]\d"
_SHORT_DATE = r"[0-3]?\d(?:/[0-3]?\d/|-[A-Z][A-Za-z]{2}-)\d\d(?: \d\d?:.*)?"
# Each trait occurs if any number matches its pattern. Amounts are written to a fixed length or without needless zeros,
# so "padded", or "short" beside "zero", suggests versions such as 1.10 or diagnoses such as 008.4.
_DOTTED_TRAITS = {"padded": r"0\d+\.\d+", "short": r"\d+\.\d", "zero": r"\d+\.\d0"}
_COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"


def has_candidates(texts: pa.Array) -> bool:
    """Return whether any text may be a number, a quantity or a date. This is all that a column of words costs."""
    pattern = rf"{_MAY_BE_NUMBER}|{_MAY_BE_DATE}|^\s*(?:{QUANTITY}|{_SHORT_DATE})\s*$"
    return bool(pc.match_substring_regex(texts, pattern).true_count)


@dataclass
class TextProfile:
    """The shapes of a column's values that are not missing. A "word" is a value that is no number and no date."""

    rows: Counter[str] = field(default_factory=Counter)  # by shape
    examples: dict[str, str] = field(default_factory=dict)  # the smallest value of each shape
    values: list[str] = field(default_factory=list)  # the distinct numbers and dates, or more than `FEW_VALUES` of them
    words: list[str] = field(default_factory=list)  # the distinct words, or more than `FEW_VALUES` of them
    widths: list[int] = field(default_factory=list)  # the distinct lengths of the whole numbers
    # Those that occur of "negative", "exponent", "no brackets", "no date", "not dotted", `_DOTTED_TRAITS`, "time" and
    # "zone", and any currency signs.
    traits: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, distinct: pa.Array, counts: np.ndarray) -> "TextProfile":
        """Describe the distinct values of one batch, of which `counts` has the numbers of rows."""
        profile, texts = cls(), trim_texts(distinct)
        is_word = to_mask(texts.is_valid())
        is_number = to_mask(pc.match_substring_regex(texts, rf"{_MAY_BE_NUMBER}|^[-+]?(?i:inf|infinity)$"))
        is_word[is_number] = ~profile._add_numbers(texts.filter(is_number), counts[is_number])
        is_date = is_word.copy()
        is_date[is_word] = to_mask(pc.match_substring_regex(texts.filter(is_word), _MAY_BE_DATE))
        if is_date.any():
            is_word[is_date] = ~profile._add_dates(texts.filter(is_date), counts[is_date])
        is_quantity, is_short_date = (is_word & matches(texts, pattern) for pattern in (QUANTITY, _SHORT_DATE))
        profile._add_shape("quantity", texts, counts, is_quantity)
        profile._add_shape("short date", texts, counts, is_short_date)
        profile._add_shape("word", texts, counts, is_word & ~is_quantity & ~is_short_date)
        profile.words = _take_distinct(texts.filter(is_word), FEW_VALUES + 1)
        profile.values = _take_distinct(texts.filter(~is_word).drop_null(), FEW_VALUES + 1)
        return profile

    @classmethod
    def merge(cls, parts: Iterable[dict[str, Any]]) -> "TextProfile":
        """Combine the fields of the profiles of several batches or workers."""
        total = cls()
        for part in parts:
            total.rows.update(part["rows"])
            for shape, text in part["examples"].items():
                total.examples[shape] = min(text, total.examples.get(shape, text))
            total.values = sorted({*total.values, *part["values"]})[: FEW_VALUES + 1]
            total.words = sorted({*total.words, *part["words"]})[: FEW_VALUES + 1]
            total.widths = sorted({*total.widths, *part["widths"]})
            total.traits = sorted({*total.traits, *part["traits"]})
        return total

    def count(self, shapes: Iterable[str]) -> int:
        """Return the number of rows that have one of these shapes."""
        return sum(self.rows[shape] for shape in shapes)

    def _add_numbers(self, texts: pa.Array, counts: np.ndarray) -> np.ndarray:
        """Count the numbers among the texts, and return a mask of them."""
        plain, is_left = undecorate(texts), ~matches(texts, TELEPHONE)
        self._add_shape("code", texts, counts, ~is_left)
        for shape, (pattern, _) in SHAPES.items():
            is_found = is_left.copy()
            is_found[is_left] = matches(plain.filter(is_left), f"[-+]?(?:{pattern})")
            if not is_found.any():
                continue
            self._add_shape(shape, texts, counts, is_found)
            is_left &= ~is_found
            found = plain.filter(is_found)
            if shape in WHOLE_SHAPES:
                self.widths += pc.binary_length(found).unique().to_pylist()
                self.traits += ["negative"] * bool(pc.starts_with(found, "-").true_count)
            elif shape == "unmarked":
                self.traits += ["exponent"] * bool(matches(found, r".*[eE][-+]\d+").any())
            self.traits += ["no date"] * (shape != "integer" or not matches(found, _COMPACT_DATE).all())
        numbers = texts.filter(~is_left)
        self.traits += ["no brackets"] * (pc.starts_with(numbers, "(").true_count < len(numbers))
        if matches(numbers, r"\d{1,3}(?:\.\d\d?)?").all():
            self.traits += [trait for trait, pattern in _DOTTED_TRAITS.items() if matches(numbers, pattern).any()]
        else:
            self.traits.append("not dotted")
        if plain is not texts:
            self.traits += filter(None, pc.replace_substring_regex(numbers, r"\P{Sc}+", "").unique().to_pylist())
        return ~is_left

    def _add_dates(self, texts: pa.Array, counts: np.ndarray) -> np.ndarray:
        """Count the dates among the texts, and return a mask of them."""
        by_day, by_month = to_times(texts)
        has_day, has_month = to_mask(by_day.is_valid()), to_mask(by_month.is_valid())
        masks = [to_mask(pc.equal(by_day, by_month)), to_mask(pc.not_equal(by_day, by_month))]
        for shape, mask in zip(DATE_SHAPES, [*masks, has_day & ~has_month, has_month & ~has_day], strict=True):
            self._add_shape(shape, texts, counts, mask)
        self.traits += find_clocks(texts.filter(has_day | has_month), pc.coalesce(by_day, by_month).drop_null())
        return has_day | has_month

    def _add_shape(self, shape: str, texts: pa.Array, counts: np.ndarray, mask: np.ndarray) -> None:
        if mask.any():
            self.rows[shape] += int(counts[mask].sum())
            smallest = pc.min(texts.filter(mask)).as_py()
            self.examples[shape] = min(smallest, self.examples.get(shape, smallest))


def _take_distinct(texts: pa.Array, count: int) -> list[str]:
    """Return `count` distinct texts, or all if there are fewer. Only padding makes two of them equal."""
    first = texts[:count].unique()
    return list((first if len(first) == count else texts.unique()[:count]).to_pylist())
