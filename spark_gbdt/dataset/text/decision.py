"""Decides which string columns hold numbers or dates, from the training rows of all workers.

docs/reference/input.md has the rules. They read the distinct values that were counted to make category tables, so only
a column that may hold codes needs another pass over the rows.
"""

import json
import re
import reprlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.records import BINS
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.text.label_evidence import Evidence, gather_evidence
from spark_gbdt.dataset.text.profile import DATE_SHAPES, FEW_WORDS, TextProfile, has_candidates
from spark_gbdt.dataset.validate import CheckedRows
from spark_gbdt.errors import DataError
from spark_gbdt.features.batch_features import CategoryCounts
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.targets import Classes
from spark_gbdt.features.text_targets import FEW_VALUES
from spark_gbdt.features.values.numbers_and_dates import SHAPES, SHAPES_BY_MARK, THOUSANDS
from spark_gbdt.features.values.text_values import MARKS, parse_numbers

_VALUES_PER_SEARCH = 1 << 16
_CODE_WIDTH = 5  # whole numbers that all have this many digits or more look like postcodes or ids
_STRAY_CODES, _STRAY_WORDS = 0.01, 0.05  # the shares of the rows up to which these do not define a column
_DOTTED_CODE = re.compile(r"[A-Z]\d+(\.\d+)?|\d+(\.\d+){2,}")  # such as V57.1 and 14.7.1
_AS_CATEGORIES = "If its values are categories, name it in `categorical`, `categoricalCols` or `--categorical`."


@dataclass(frozen=True)
class _Question:
    """A column of numbers that only the label can tell from codes."""

    mark: str
    is_like_codes: bool
    obstacle: str | None = None  # why it cannot be read as numbers
    has_decimals: bool = False


def agree_on_text_columns(
    schema: FeatureSchema,
    features: Collection[int],
    counted: Sequence[CategoryCounts],
    batches: Sequence[CheckedRows],
    classes: Classes | None,
    zone: str | None,
    threads: int,
    collective: Collective,
) -> FeatureSchema:
    """Return the schema in which those of the string `features` that hold numbers or dates have that kind."""
    found = _gather_profiles(features, counted, threads, collective)
    profiles = {schema.feature_names[feature]: profile for feature, profile in found.items()}
    shown = {_find_mark(profile) for profile in profiles.values() if 2 * profile.count(SHAPES) > profile.rows.total()}
    readings = {
        name: _read_quantities(name, profile)
        if 2 * profile.count(["quantity", "short date"]) > profile.rows.total()
        else _read_dates(name, profile, zone)
        if profile.count(DATE_SHAPES) > profile.count(SHAPES)
        else _read_numbers(name, profile, shown - {None})
        for name, profile in profiles.items()
    }
    if questions := {name: reading for name, reading in readings.items() if isinstance(reading, _Question)}:
        marks = {name: question.mark for name, question in questions.items()}
        for name, evidence in gather_evidence(batches, marks, classes, collective).items():
            readings[name] = _answer(name, questions[name], evidence)
    return schema.with_columns(reading for reading in readings.values() if isinstance(reading, InputColumn))


def find_text_formats(
    columns: Mapping[int, InputColumn], counted: Sequence[CategoryCounts], collective: Collective
) -> Iterator[InputColumn]:
    """Yield the string columns that an initial model takes as numbers or dates, each with the format of its text.

    `columns` has them by feature number. One whose values prove no decimal mark or date order keeps the model's.
    """
    profiles = _gather_profiles(columns, counted, 1, collective)
    for feature, column in columns.items():
        profile = profiles.get(feature, TextProfile())
        if column.time:
            yield replace(column, text=_find_order(profile) or column.text or "year first")
        elif mark := _find_mark(profile) or column.text or _guess_mark(profile, set()):
            yield replace(column, text=mark)
        else:
            raise DataError(_describe_unclear_mark(column.name, profile))


def describe_text_columns(schema: FeatureSchema) -> list[str]:
    """Say for each column that is parsed from text what it is read as, such as "'price' as numbers"."""
    details = {
        "comma": " with a decimal comma",
        "day first": " with the day first",
        "month first": " with the month first",
    }
    return [
        f"{column.name!r} as {column.time or 'number'}s{details.get(column.text, '')}"
        for column in schema.columns
        if column.text
    ]


def _gather_profiles(
    features: Collection[int], counted: Sequence[CategoryCounts], threads: int, collective: Collective
) -> dict[int, TextProfile]:
    """Return the profile over all workers of each of the `features` that has any value like a number or a date."""
    if not features:
        return {}
    parts, flags = [part for part in counted if part[0] in features], np.zeros(max(features) + 1, np.int64)
    with ThreadPoolExecutor(threads) as pool:
        for feature, is_candidate in pool.map(lambda part: (part[0], has_candidates(part[1])), _join_values(parts)):
            flags[feature] |= is_candidate
        collective.max(flags)
        parts = [part for part in parts if flags[part[0]]]
        found: dict[int, list[dict]] = {feature: [] for feature in np.flatnonzero(flags).tolist()}
        for part, profile in zip(parts, pool.map(lambda part: TextProfile.of(*part[1:]), parts), strict=True):
            found[part[0]].append(vars(profile))
    if not found:
        return {}
    payloads = collective.all_gather(json.dumps([vars(TextProfile.merge(own)) for own in found.values()]).encode())
    return dict(zip(found, map(TextProfile.merge, zip(*map(json.loads, payloads), strict=True)), strict=True))


def _join_values(parts: Sequence[CategoryCounts]) -> Iterator[tuple[int, pa.Array]]:
    """Yield features with their values in arrays that are long enough to be worth compiling a pattern for."""
    pending: dict[int, list[pa.Array]] = defaultdict(list)
    for feature, values, _ in parts:
        pending[feature].append(values.cast(pa.large_string()))
        if sum(map(len, pending[feature])) >= _VALUES_PER_SEARCH:
            yield feature, pa.concat_arrays(pending.pop(feature))
    yield from ((feature, pa.concat_arrays(arrays)) for feature, arrays in pending.items())


def _find_mark(profile: TextProfile) -> str | None:
    """Return the decimal mark that the most rows prove, or None if no row proves one."""
    return max([None, *MARKS], key=lambda mark: profile.count(SHAPES_BY_MARK[MARKS[mark]]) if mark else 0)


def _find_order(profile: TextProfile) -> str | None:
    """Return whether the most rows prove the day or the month to be first, or None if no row proves either."""
    return max([None, "day first", "month first"], key=lambda order: profile.rows[order] if order else 0)


def _find_misfit(profile: TextProfile, accepted: Collection[str]) -> str | None:
    """Return a value that has none of the `accepted` shapes, or None if there is none."""
    return min((text for shape, text in profile.examples.items() if shape not in accepted), default=None)


def _read_quantities(name: str, profile: TextProfile) -> _Question | None:
    """Return a question for text such as 5 kg, which is never parsed, since a unit such as % may scale its number."""
    if len(profile.words) <= FEW_VALUES:
        return None
    if profile.rows["short date"] > profile.rows["quantity"]:
        raise DataError(
            f"Column {name!r} holds text such as {profile.examples['short date']!r}, which has no century. If they "
            f"are dates, convert the column to dates. {_AS_CATEGORIES}"
        )
    obstacle = (
        f"Column {name!r} holds text such as {profile.examples['quantity']!r}, whose order categories would lose. If "
        "they are amounts or times, convert the column to numbers or dates."
    )
    return _Question("quantity", True, obstacle)


def _read_dates(name: str, profile: TextProfile, zone: str | None) -> InputColumn | None:
    """Describe a column with dates as dates or timestamps, or return None if it holds categories."""
    order, is_few = _find_order(profile), len(profile.values) <= FEW_VALUES
    if not order and "." in profile.examples.get("day or month first", "")[:3]:
        order = "day first"  # by convention, as in 01.02.2024
    accepted = ["date", "day or month first", order or "date"]
    if (misfit := _find_misfit(profile, accepted)) is not None:
        if is_few or (len(profile.words) > FEW_WORDS and 2 * profile.count(accepted) <= profile.rows.total()):
            return None
        raise DataError(
            f"Column {name!r} holds dates as text, but also {reprlib.repr(misfit)}. If they are dates, replace such "
            f"values by null or cast the column. {_AS_CATEGORIES}"
        )
    if not order and profile.count(["day or month first"]):
        if is_few:
            return None
        raise DataError(
            f"Column {name!r} holds text such as {profile.examples['day or month first']!r}, in which either the day "
            f"or the month may be first. If they are dates, convert the column to dates. {_AS_CATEGORIES}"
        )
    column = InputColumn(name, "temporal", time="date", text=order or "year first")
    if "zone" in profile.traits:
        return replace(column, time="timestamp", clock="instant", zone=zone or "UTC")
    return replace(column, time="timestamp", clock="wall", zone=zone) if "time" in profile.traits else column


def _read_numbers(name: str, profile: TextProfile, shown: set[str | None]) -> InputColumn | _Question | None:
    """Describe a column with numbers as numeric, or return None if it holds categories, or a question if in doubt.

    `shown` has the decimal marks that the table's columns prove.
    """
    if "no brackets" not in profile.traits:  # (1), (2) and (3) are names
        return None
    mark = _find_mark(profile) or _guess_mark(profile, shown)
    others = SHAPES_BY_MARK["." if mark == "comma" else ","]
    accepted = [shape for shape in SHAPES if shape not in others]
    total, numbers, is_few = profile.rows.total(), profile.count(accepted), len(profile.values) <= FEW_VALUES
    measured = profile.count([mark or "point", *THOUSANDS, *["unmarked"] * ("exponent" in profile.traits)])
    signs = [trait for trait in profile.traits if not trait[0].isalpha()]
    is_measured = bool(signs) or 2 * measured > numbers or (measured > 0 and not profile.count(["code"]))
    has_stray_codes = profile.count(["code"]) <= _STRAY_CODES * total and len(profile.widths) > 1
    if not (measured or signs) and (is_few or (profile.count(["code"]) and not has_stray_codes)):
        return None

    obstacle = None
    if (misfit := _find_misfit(profile, accepted)) is not None:
        obstacle = (
            f"Column {name!r} holds numbers as text, but also {reprlib.repr(misfit)}. If they are amounts, replace "
            "such values by null or cast the column to a number."
        )
        if len(profile.words) > FEW_WORDS and 2 * (numbers if signs else measured) <= total:
            if numbers < (1 - _STRAY_WORDS) * total:
                return None
            is_measured = False  # perhaps codes such as 250.01, 428 and V57
    elif len(signs) > 1:
        obstacle = f"Column {name!r} holds text in {' and '.join(signs)}. If they are amounts, convert them to numbers."
    elif mark is None:
        obstacle = _describe_unclear_mark(name, profile)
    if is_few and (obstacle or _has_equal_numbers(name, profile.values, mark)):
        return None
    if is_measured and not is_few and "not dotted" not in profile.traits:
        is_odd = "padded" in profile.traits or {"short", "zero"} <= set(profile.traits)
        if misfit is None or _DOTTED_CODE.fullmatch(misfit):
            return _Question("point", is_odd or bool(misfit), obstacle, has_decimals=True)
    if is_measured or "no date" not in profile.traits:
        if obstacle:
            raise DataError(f"{obstacle} {_AS_CATEGORIES}")
        return InputColumn(name, text=mark)
    is_fixed = len(profile.widths) == 1 and profile.widths[0] >= _CODE_WIDTH and "negative" not in profile.traits
    return _Question(mark or "point", is_fixed or bool(measured or obstacle), obstacle)


def _guess_mark(profile: TextProfile, shown: set[str | None]) -> str | None:
    """Return the decimal mark of a column in which no value proves one, or None if 1.234 or 1,234 is in doubt."""
    points, commas = (profile.count([shape]) for shape in THOUSANDS)
    if not (points or commas):
        return "point"
    if points and commas:
        return None
    # Beside 980, a number such as 1,234 is in the thousands: three fixed decimals would have made it 980,000.
    has_hundreds = profile.widths[-1:] == [3]
    if points:
        return "comma" if has_hundreds and shown == {"comma"} else None if has_hundreds or "comma" in shown else "point"
    is_money = "$" in profile.traits or "£" in profile.traits  # such amounts do not have three decimals
    return "point" if has_hundreds or is_money else next(iter(shown)) if len(shown) == 1 else None


def _describe_unclear_mark(name: str, profile: TextProfile) -> str:
    example = min(filter(None, map(profile.examples.get, THOUSANDS)))
    return (
        f"Column {name!r} holds text such as {example!r}, which may have decimals or thousands. If they are amounts, "
        "convert the column to numbers."
    )


def _has_equal_numbers(name: str, texts: list[str], mark: str | None) -> bool:
    """Return whether two of the texts are one number, as the versions 1.1 and 1.10 are."""
    return len(parse_numbers(name, pa.chunked_array([texts]), mark).unique()) < len(texts)


def _answer(name: str, question: _Question, evidence: Evidence) -> InputColumn | None:
    """Describe the column as numeric if the label suggests so, or return None if it holds categories."""
    has_own_bins = evidence.values < BINS  # trees can then single out every value, whichever way it is read
    names_things = evidence.identity > 0 and evidence.is_clumped and not evidence.may_be_copies
    if question.has_decimals and question.is_like_codes:
        is_numeric = not (names_things or evidence.is_repeated or (question.obstacle and not evidence.order))
    elif question.has_decimals:
        is_numeric = has_own_bins or bool(evidence.order) or not names_things
    elif not (evidence.order or evidence.identity):
        suits_categories = evidence.is_repeated if has_own_bins else evidence.is_dense
        is_numeric = not (question.is_like_codes or evidence.is_clumped or suits_categories)
    elif not (evidence.order and evidence.identity):
        is_numeric = bool(evidence.order)
    elif has_own_bins:
        is_numeric = not evidence.is_repeated or (evidence.order > evidence.identity and not question.is_like_codes)
    elif evidence.is_repeated or names_things:
        is_numeric = False
    elif question.obstacle:
        is_numeric = True
    else:
        raise DataError(
            f"Column {name!r} holds numbers as text, which may be amounts or codes: the label follows both their "
            f"size and single values. If they are amounts, cast the column to a number. {_AS_CATEGORIES}"
        )
    if not is_numeric or (question.obstacle and evidence.is_repeated):
        return None
    if question.obstacle:
        raise DataError(f"{question.obstacle} {_AS_CATEGORIES}")
    return InputColumn(name, text=question.mark)
