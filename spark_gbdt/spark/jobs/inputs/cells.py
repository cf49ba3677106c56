"""What the text of a cell looks like, and its value. Runs in a task."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.spark.jobs.inputs.rows import Rows

MARKERS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "None", "\\N", "?")
SAMPLES = 8

_SIGN, _EXPONENT, _GAPS = "[-+\u2212]?", r"(?:[eE][-+]?\d+)?", " \xa0\u202f'\u2019"
_DAY, _TIME = r"\d{4}-\d\d-\d\d", r"[T ]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?"
_ZONE = r"(?:Z|[-+]\d\d(?::?\d\d)?)"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*\.?"
_TIME_OF_DAY = re.compile("%[HIMRTXcr]")


def _decimal(mark: str, other: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{other}{_GAPS}]\d{{3}})+)"
    return rf"{_SIGN}(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+){_EXPONENT}"


# A cell has the first shape that it matches.
_NUMBER_SHAPES = {
    "whole": rf"{_SIGN}(?:0|[1-9]\d{{0,17}})",
    "code": rf"{_SIGN}\d+",  # with leading zeros, or too long for 64 bits to be sure to hold it
    "point or thousands": rf"{_SIGN}[1-9]\d{{0,2}}\.\d{{3}}",
    "whole with point": rf"{_SIGN}(?:0|[1-9]\d{{0,14}})\.0+",
    "unmarked": rf"{_SIGN}(?:\d+[eE][-+]?\d+|[1-9]\d{{0,2}}(?:[{_GAPS}]\d{{3}})+|(?i:inf|infinity))",
    "comma or thousands": rf"{_SIGN}[1-9]\d{{0,2}},\d{{3}}",
    "point": _decimal(".", ","),
    "comma": _decimal(",", "."),
    "boolean": "(?i:true|false)",
}
_TIME_SHAPES = {"date": _DAY, "time": _DAY + _TIME, "instant": _DAY + _TIME + _ZONE}
_NEAR_SHAPES = {
    "like a date": rf"(?:\d{{1,2}}[-./]\d{{1,2}}[-./](?:\d\d|\d{{4}})|\d{{4}}[-./]\d{{1,2}}[-./]\d{{1,2}}"
    rf"|\d{{1,2}}\.?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d{{1,2}},? \d{{4}})(?:[T ,].*)?",
    "like a number": rf"[(<>~=\"']* ?{_SIGN}(?:\p{{Sc}} ?|[A-Z]{{3}} )?{_SIGN}"
    rf"[.,]?\p{{Nd}}[\p{{Nd}}.,\x{{ff0e}}{_GAPS}]*"
    r"(?:[%\p{Sc}]|\p{Ll}{1,3}|[ \xa0°][\pL°/²³]{1,7}\.?)?[-)*\"]?",
    # 1.5GB, R$ 12 and 12:30, but also the seat 12A
    "number and more": rf"(?:\pL{{1,3}}\p{{Sc}} ?|(?i:rs|rp|kr|fr)\.? ?)?{_SIGN}\d[\d.,:/{_GAPS}]*\D{{0,12}}",
}


@dataclass
class Shape:
    """The cells of one shape in a column."""

    count: int
    place: str  # of the first sample
    samples: list[str]  # distinct


@dataclass
class Tally:
    """Of one column."""

    shapes: dict[str, Shape] = field(default_factory=dict)
    markers: set[str] = field(default_factory=set)

    def add(self, other: "Tally") -> None:
        self.markers |= other.markers
        for name, shape in other.shapes.items():
            own = self.shapes.setdefault(name, Shape(0, shape.place, []))
            own.count += shape.count
            own.samples = list(dict.fromkeys(own.samples + shape.samples))[:SAMPLES]

    def count(self, shapes: Sequence[str] | None = None) -> int:
        return sum(shape.count for name, shape in self.shapes.items() if shapes is None or name in shapes)

    def samples(self, shapes: Sequence[str] | None = None) -> list[str]:
        return [text for name, own in self.shapes.items() if shapes is None or name in shapes for text in own.samples]


def tally(rows: Rows, column: int, missing: Sequence[str], date_formats: Sequence[str]) -> Tally:
    cells = pc.utf8_trim_whitespace(rows.batch.column(column))
    texts, counts = pc.value_counts(cells.drop_null()).flatten()
    is_marker = pc.is_in(texts, pa.array(["", *MARKERS, *missing], texts.type))
    result = Tally(markers=set(texts.filter(is_marker).to_pylist()) - {""})
    texts, counts = texts.filter(pc.invert(is_marker)), counts.filter(pc.invert(is_marker))
    for name in _shape_names(date_formats):
        if not len(texts):
            break
        matches = _has_shape(texts, name, date_formats)
        if samples := texts.filter(matches)[:SAMPLES].to_pylist():
            place = rows.place(pc.index(cells, samples[0]).as_py())
            result.shapes[name] = Shape(pc.sum(counts.filter(matches)).as_py(), place, samples)
            texts, counts = texts.filter(pc.invert(matches)), counts.filter(pc.invert(matches))
    return result


def _shape_names(date_formats: Sequence[str]) -> Iterator[str]:
    yield from _NUMBER_SHAPES
    yield from ("formatted date", "formatted time") if date_formats else ()
    yield from (*_TIME_SHAPES, *_NEAR_SHAPES, "text")


def _has_shape(texts: pa.Array, name: str, date_formats: Sequence[str]) -> pa.Array:
    if name == "text":
        return texts.is_valid()
    if name.startswith("formatted"):
        own = [form for form in date_formats if bool(_TIME_OF_DAY.search(form)) == (name == "formatted time")]
        return _formatted(texts, own).is_valid()
    matches = _matches(texts, (_NUMBER_SHAPES | _TIME_SHAPES | _NEAR_SHAPES)[name])
    if name not in _TIME_SHAPES or _are_times(texts.filter(matches)):
        return matches
    return pa.array([is_match and _are_times(texts[at : at + 1]) for at, is_match in enumerate(matches.to_pylist())])


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _are_times(texts: pa.Array) -> bool:
    with suppress(pa.ArrowInvalid):  # such as 0000-00-00
        _iso_times(texts)
        return True
    return False


def _iso_times(texts: pa.Array) -> pa.Array:
    """In UTC. Spark holds microseconds."""
    texts = pc.replace_substring_regex(texts, r"(\.\d{6})\d+", r"\1")
    has_zone = _matches(texts, _TIME_SHAPES["instant"])
    instants = pc.if_else(has_zone, texts, None).cast(pa.timestamp("us", "UTC")).cast(pa.timestamp("us"))
    return pc.coalesce(instants, pc.if_else(has_zone, None, texts).cast(pa.timestamp("us")))


def _formatted(texts: pa.Array, date_formats: Sequence[str]) -> pa.Array:
    parsed = (pc.strptime(texts, form, "us", error_is_null=True).cast(pa.timestamp("us")) for form in date_formats)
    with_century = (pc.if_else(pc.greater(pc.year(own), 99), own, None) for own in parsed)  # %Y takes 24 for 24 AD
    return pc.coalesce(pa.nulls(len(texts), pa.timestamp("us")), *with_century)


@dataclass(frozen=True)
class Conversion:
    """From the text of a column whose shapes are known to suit it."""

    kind: str  # Spark's name for the type
    missing: tuple[str, ...] = ()
    decimal: str = "."
    date_formats: tuple[str, ...] = ()

    def __call__(self, cells: pa.Array) -> pa.Array:
        texts = pc.utf8_trim_whitespace(cells)
        is_missing = pc.is_in(texts, pa.array(["", *self.missing], texts.type))
        # With None for the nulls, PyArrow 18 garbles a slice of strings.
        texts = pc.if_else(is_missing, pa.nulls(len(cells), cells.type), cells if self.kind == "string" else texts)
        if self.kind == "string":
            return texts
        if self.kind == "boolean":
            return pc.equal(pc.utf8_lower(texts), "true")
        if self.kind in ("bigint", "double"):
            return self._numbers(texts)
        given = _formatted(texts, self.date_formats)
        times = pc.coalesce(given, _iso_times(pc.if_else(given.is_valid(), None, texts)))
        return times.cast({"date": pa.date32(), "timestamp": pa.timestamp("us", "UTC")}.get(self.kind, times.type))

    def _numbers(self, texts: pa.Array) -> pa.Array:
        thousands = "," if self.decimal == "." else "."
        texts = pc.replace_substring_regex(texts, rf"^\+|[{thousands}{_GAPS}]", "")
        texts = pc.replace_substring(pc.replace_substring(texts, "\u2212", "-"), ",", ".")
        if self.kind == "bigint":
            numbers = pc.replace_substring_regex(texts, r"\.0+$", "").cast(pa.int64())
        else:
            numbers = texts.cast(pa.float64())
        # --missing -999 also means -999.0.
        given = pa.array(self.missing, pa.string())
        given = given.filter(_matches(given, r"-?\d+(?:\.\d+)?")).cast(pa.float64())
        return pc.if_else(pc.is_in(numbers.cast(pa.float64(), safe=False), given), None, numbers)
