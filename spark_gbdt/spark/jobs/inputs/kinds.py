"""The type of each column of text, from the shapes of all its cells and the part that it is to play."""

import logging
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.spark.jobs.inputs.cells import MARKERS, SAMPLES, Conversion, Tally
from spark_gbdt.spark.jobs.inputs.rows import quotation
from spark_gbdt.spark.jobs.job_file import Storage

logger = logging.getLogger("spark_gbdt")

# "any" is what the cells are, if that is clear. "unused" is the same, but text where it is not.
Wish = Literal["unused", "any", "category", "text", "number", "whole", "date", "timestamp"]

_WHOLE = ("whole", "whole with point")
_EITHER = ("point or thousands", "comma or thousands")
_BY_MARK = {".": ("whole with point", "point"), ",": ("comma",)}
_UNMARKED = ("whole", "code", "unmarked", *_EITHER)
_NUMBERS = (*_UNMARKED, *_BY_MARK["."], *_BY_MARK[","])
_DATES = ("date", "formatted date")
_TIMES = (*_DATES, "time", "formatted time", "instant")
_NOUNS = {"number": "numbers", "whole": "whole numbers", "date": "dates", "timestamp": "dates and times"}
_FEW_WORDS = 3  # among more numbers than that, so few are ways to say "missing"
_MOST_FAULTS = 3


@dataclass(frozen=True)
class Wishes:
    """What a job wants of the columns."""

    by_name: Mapping[str, Wish] = field(default_factory=dict)
    others: Wish = "unused"
    categories: Mapping[str, pa.Array] = field(default_factory=dict)  # a model's, for its features of text
    width: int | None = None  # of a model's one Vector
    decimal: str | None = None  # of the training data, for a file that does not show its own
    missing: Sequence[str] = ()
    date_formats: Sequence[str] = ()

    def of(self, name: str) -> Wish:
        return next((wish for own, wish in self.by_name.items() if own.lower() == name.lower()), self.others)

    @property
    def needed(self) -> set[str]:
        return {name.lower() for name, wish in self.by_name.items() if wish != "unused"}


def conversions(
    tallies: Mapping[str, Tally], wishes: Wishes, storage: Storage, usual_decimal: str | None
) -> dict[str, Conversion]:
    """`usual_decimal` settles 1.234 and nothing else, where no cell shows the mark."""
    used = {name: tally for name, tally in tallies.items() if wishes.of(name) != "unused"}
    decimal = storage.decimal or _decimal_mark(tallies, wishes, usual_decimal)
    kinds, faults = {}, []
    for name, tally in tallies.items():
        try:
            kinds[name] = _kind(name, tally, wishes.of(name), decimal)
        except DataError as error:
            faults.append(str(error))
    if faults:
        more = [f"{len(faults) - _MOST_FAULTS} more column(s) have such cells."] * (len(faults) > _MOST_FAULTS)
        raise DataError("\n".join(faults[:_MOST_FAULTS] + more))

    given, formats = {*storage.missing, *wishes.missing}, (*storage.date_formats, *wishes.date_formats)
    shown = {marker for name, tally in used.items() if kinds[name] != "string" for marker in tally.markers}
    if decimal == "," and not storage.decimal:
        logger.info("Numbers are read with a decimal comma.")
    if shown - given:
        logger.info("%s is read as missing.", " or ".join(map(repr, sorted(shown - given))))
    categories = {name.lower(): values for name, values in wishes.categories.items()}

    def missing(name: str) -> set[str]:
        if kinds[name] != "string":
            return given | set(MARKERS)
        if name not in used:
            return set()
        if name.lower() in categories:
            return _missing_to_a_model(name, tallies[name], categories[name.lower()])
        for marker in sorted(tallies[name].markers - given - shown):  # NA is also Namibia
            flag = _flag("--missing", marker)
            logger.warning(
                "Column %r holds %r, which is read as text. If it means missing, pass %s.", name, marker, flag
            )
        return given | shown

    return {name: Conversion(kinds[name], tuple(sorted(missing(name))), decimal or ".", formats) for name in tallies}


def _missing_to_a_model(name: str, tally: Tally, categories: pa.Array) -> set[str]:
    def unseen(texts: Sequence[str]) -> set[str]:
        own = pa.array(texts, categories.type)
        return set(own.filter(pc.invert(pc.is_in(own, categories))).to_pylist())

    samples = tally.samples()
    if samples and len(categories) and len(unseen(samples)) == len(samples):
        logger.warning(
            "Column %r begins with values that the model has not seen, such as %s. It knows ones such as %s.",
            name,
            quotation(samples[0]),
            quotation(categories[0].as_py()),
        )
    return unseen(list(tally.markers))


def _decimal_mark(tallies: Mapping[str, Tally], wishes: Wishes, usual: str | None) -> str | None:
    """The one that most columns of numbers show. None if that is open, and matters."""
    numeric = [
        tally
        for name, tally in tallies.items()
        if wishes.of(name) not in ("text", "category") and 2 * tally.count(_NUMBERS) > tally.count()
    ]
    leads = [tally.count(_BY_MARK["."]) - tally.count(_BY_MARK[","]) for tally in numeric]
    if any(leads):
        return "," if sum(lead < 0 for lead in leads) > sum(lead > 0 for lead in leads) else "."
    if wishes.decimal or any(tally.count(["comma or thousands"]) for tally in numeric):
        return wishes.decimal
    return usual


def _kind(name: str, tally: Tally, wish: Wish, decimal: str | None) -> str:
    def has_only(*shapes: str) -> bool:
        return tally.count(shapes) == tally.count()

    numbers = (*_UNMARKED, *_BY_MARK[decimal]) if decimal else ("whole", "code", "unmarked")
    whole = _WHOLE if decimal != "," else ("whole",)
    if wish == "text":
        return "string"
    if tally.count() and has_only("boolean") and wish not in ("date", "timestamp"):
        return "boolean"
    if wish == "category":
        return "bigint" if has_only(*whole) else "string"
    if wish in _NOUNS:
        accepted = {"number": numbers, "whole": (*whole, "code"), "date": _DATES, "timestamp": _TIMES}[wish]
        if not has_only(*accepted):
            raise DataError(_fault(name, tally, accepted, f"must hold {_NOUNS[wish]}"))
        if wish == "number":
            return "bigint" if tally.count() and has_only("whole") else "double"
        return {"whole": "bigint", "date": "date"}.get(wish) or _time_kind(tally)

    if not tally.count():
        return "string" if wish == "unused" else "double"
    if has_only("whole"):
        return "bigint"
    if has_only("whole", "code"):
        if wish == "any":
            logger.warning(
                "Column %r holds codes such as %s, so it is read as text. If they are amounts, pass %s.",
                name,
                quotation(tally.shapes["code"].samples[0]),
                _flag("--numeric", name),
            )
        return "string"
    if has_only(*numbers) and (wish == "any" or not tally.count(["code"])):
        return "double"
    if has_only(*_TIMES):
        return "date" if has_only(*_DATES) else _time_kind(tally)
    if wish == "any":
        _check_is_text(name, tally, numbers)
    return "string"


def _time_kind(tally: Tally) -> str:
    return "timestamp" if tally.count(["instant"]) else "timestamp_ntz"


def _check_is_text(name: str, tally: Tally, numbers: Sequence[str]) -> None:
    """Numbers and dates become categories only if the user says so, or is told."""
    otherwise = f" To take the column as categories pass {_flag('--categorical', name)}, or {_flag('--ignore', name)}."
    if 2 * tally.count((*_TIMES, "like a date")) > tally.count():
        raise DataError(_fault(name, tally, _TIMES, "looks like dates") + otherwise)
    near: tuple[str, ...] = (*_NUMBERS, "like a number")
    words = tally.samples([shape for shape in tally.shapes if shape not in near])
    is_a_few_names = not tally.count(_NUMBERS) and len(tally.samples()) < SAMPLES  # 1st, 2nd and 3rd
    if not is_a_few_names and (
        2 * tally.count(near) >= tally.count() or len(words) <= _FEW_WORDS < len(tally.samples(near))
    ):
        raise DataError(_fault(name, tally, numbers, "looks like numbers") + otherwise)
    if 2 * tally.count(["number and more"]) > tally.count():
        near = (*near, "number and more")
    if 10 * tally.count(near) >= tally.count() or (tally.count(_NUMBERS) and len(words) <= _FEW_WORDS):
        logger.warning(
            "Column %r is read as text, though %s of its %s values look like numbers, such as %s.",
            name,
            f"{tally.count(near):,}",
            f"{tally.count():,}",
            quotation(tally.samples(near)[0]),
        )


def warn_if_not_words(name: str, tally: Tally) -> None:
    """For a column whose format says that it is text."""
    for noun, shapes in (("numbers", _NUMBERS), ("dates", (*_TIMES, "like a date"))):
        if 2 * tally.count(shapes) > tally.count() and not tally.count(["code"]):
            logger.warning(
                "Column %r is stored as text, so its values are categories, though they look like %s, such as %s. "
                "Store it as %s, with null for missing, or pass %s.",
                name,
                noun,
                quotation(tally.samples(shapes)[0]),
                noun,
                _flag("--categorical", name),
            )


def _fault(name: str, tally: Tally, accepted: Sequence[str], claim: str) -> str:
    others = {shape: own for shape, own in tally.shapes.items() if shape not in accepted}
    shape = max(others, key=lambda shape: others[shape].count)
    text, count = others[shape].samples[0], tally.count(list(others))
    message = f"Column {name!r} {claim}, but has {quotation(text)} in {others[shape].place}"
    message += f", and {count - 1:,} more cell(s) that do not fit. " if count > 1 else ". "
    if "unmarked" in accepted and shape in _EITHER:
        return message + "Pass --decimal , if a comma marks decimals in this file, or --decimal . if a point does."
    if "unmarked" in accepted and shape in _NUMBERS:
        return message + "Other numbers have another decimal mark. Choose one with --decimal , or --decimal ."
    if "date" in accepted and shape == "like a date":
        message += "Say how dates are written, such as --date-format %d/%m/%Y for 31/01/2024, "
        message += "or '%m/%d/%y %H:%M' for 1/31/24 17:30."
        if not tally.count(accepted):
            return message
        return message + f" If there is no such day, mend it in the file or pass {_flag('--missing', text[:60])}."
    if shape == "like a number" and len(others[shape].samples) > 1:
        return message + "Write plain numbers in the file, with no unit and with any minus sign in front."
    if count == 1 and others[shape].place.startswith("data row 1 "):
        message += "If that row holds units or more names, delete it. "
    return message + f"Mend it in the file, or if it means missing pass {_flag('--missing', text[:60])}."


def _flag(flag: str, value: str) -> str:
    return f"{flag}{'=' if value.startswith('-') else ' '}{shlex.quote(value)}"
