"""The rows of data among all that Spark's CSV reader gives: no title, header, blank or ragged row. Runs in a task."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.spark.jobs.inputs.layout import ENCODING_ADVICE, UNDECODED, Layout

# After the data's own columns: the text of a row that has another width, its file, and where the task began in that.
RAGGED, FILE, START = "ragged", "file", "start"

_TOTALS = ("total", "totals", "grand total", "sum")
_LONGEST_QUOTATION = 60


@dataclass(frozen=True)
class Rows:
    batch: pa.RecordBatch
    file: str | None = None
    numbers: np.ndarray | None = None  # counted from the header. A task that begins inside a file cannot know them
    dropped: int = 0  # bad rows

    def place(self, index: int) -> str:
        row = "a row" if self.numbers is None else f"data row {self.numbers[index]:,}"
        return row if self.file is None else f"{row} of {self.file}"

    def where(self, mask: np.ndarray) -> "Rows":
        if mask.all():
            return self
        numbers = None if self.numbers is None else self.numbers[mask]
        return replace(self, batch=self.batch.filter(pa.array(mask)), numbers=numbers)

    def dropping(self, is_bad: np.ndarray) -> "Rows":
        return replace(self.where(~is_bad), dropped=self.dropped + int(is_bad.sum()))


def plain_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[Rows]:
    return map(Rows, batches)


def quotation(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTATION else text[:_LONGEST_QUOTATION] + "...")


@dataclass(frozen=True)
class CsvRows:
    layout: Layout
    bad_rows: str = "fail"
    checks_encoding: bool = True
    has_odd_quote: bool = False  # then a cell with a line break may have swallowed the rows after it

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[Rows]:
        for (file, start), pieces in groupby(_by_file(batches), key=lambda piece: piece[0]):
            filled = (Rows(batch, unquote(file).removeprefix("file://").removeprefix("file:")) for _, batch in pieces)
            filled = (rows.where(~self._is_blank(rows.batch)) for rows in filled)
            last = None
            for piece in self._below_header(filled) if start == 0 else filled:
                rows = self._checked(piece.where(~self._is_header(piece.batch)))
                if not rows.batch.num_rows:
                    yield rows
                    continue
                if last:
                    yield last
                last = rows
            if last:
                yield self._without_totals(last)

    def _cells(self, batch: pa.RecordBatch) -> list[pa.Array]:
        return batch.columns[: self.layout.width]

    def _row(self, batch: pa.RecordBatch, index: int) -> list[str]:
        return [(cells[index].as_py() or "").lstrip("\ufeff").strip() for cells in self._cells(batch)]

    def _is_blank(self, batch: pa.RecordBatch) -> np.ndarray:
        is_blank = np.ones(batch.num_rows, bool)
        for cells in self._cells(batch):
            is_blank &= _mask(pc.equal(pc.utf8_trim(cells, " \t\r\n\xa0\ufeff"), ""), if_null=True)
            if not is_blank.any():
                break
        for index in np.flatnonzero(is_blank):  # its cells may all lie past the last column
            is_blank[index] = not self.layout.dialect.split((batch[RAGGED][index].as_py() or "").lstrip("\ufeff"))
        return is_blank

    def _is_header(self, batch: pa.RecordBatch) -> np.ndarray:
        """Files that were joined have it several times."""
        if self.layout.header is None:
            return np.zeros(batch.num_rows, bool)
        header, last = [_words(name) for name in self.layout.header], self.layout.least_width - 1
        is_header = _mask(pc.match_substring(batch.column(last), header[last][0], ignore_case=True))
        for index in np.flatnonzero(is_header).tolist():
            is_header[index] = [_words(cell) for cell in self._row(batch, index)] == header
        return is_header

    def _below_header(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Each file must have the header, but it may have a shorter title than the first."""
        above, seen, count, stray = self.layout.rows_above, 0, 0, None
        skipped = above if self.layout.header is None else None
        for rows in (own for own in pieces if own.batch.num_rows):
            if skipped is None:
                top = rows.batch.slice(0, above + 1 - seen)
                stray = rows.file, self._row(top, top.num_rows - 1)
                if len(found := np.flatnonzero(self._is_header(top))):
                    skipped = seen + int(found[0]) + 1
                elif seen + top.num_rows > above:
                    break
            if skipped is not None and seen + rows.batch.num_rows > skipped:
                body = rows.batch.slice(max(0, skipped - seen))
                yield Rows(body, rows.file, np.arange(count + 1, count + 1 + body.num_rows))
                count += body.num_rows
            seen += rows.batch.num_rows
        if skipped is None and stray:
            row, header = (
                quotation(self.layout.dialect.separator.join(own)) for own in (stray[1], self.layout.header or ())
            )
            raise DataError(
                f"{stray[0]} has {row} where the header {header} should be. All files need one header. "
                "To read only some, name them by a pattern, such as 'folder/sales-*.csv'."
            )

    def _checked(self, rows: Rows) -> Rows:
        if self.checks_encoding and (index := self._first_with(rows.batch, UNDECODED)) is not None:
            raise DataError(
                f"The text in {rows.place(index)} is not UTF-8. {ENCODING_ADVICE} "
                "--encoding utf-8 takes it with the damage."
            )
        if self.has_odd_quote and (index := self._first_with(rows.batch, "\n")) is not None:
            raise DataError(
                f"A quote in {rows.place(index)} may never be closed, so that one cell holds the lines after it. "
                "Close it, or pass --option multiLine=true if cells do have line breaks, or --option quote= if "
                "quotes are plain text."
            )
        fits = np.ones(rows.batch.num_rows, bool)
        for index in np.flatnonzero(_mask(rows.batch[RAGGED].is_valid())).tolist() if self.bad_rows != "keep" else ():
            text = rows.batch[RAGGED][index].as_py().strip("\r\n")
            cells = next(iter(self.layout.dialect.split(text)), [])
            fits[index] = len(cells) >= self.layout.least_width and not any(cells[self.layout.width :])
            if not fits[index] and self.bad_rows == "fail":
                raise DataError(self._ragged_message(rows.place(index), text, len(cells)))
        return rows.dropping(~fits)

    def _ragged_message(self, place: str, text: str, count: int) -> str:
        separator, width = self.layout.dialect.separator, self.layout.least_width
        message = f"There are {width} columns, but {count} cell(s) in {place}: {quotation(text)}. "
        if '\\"' in text:
            return message + "If a backslash escapes quotes, as in Spark's own files, pass --option 'escape=\\'."
        if count > width:
            message += f"A value with {separator!r} in it needs quotes, and another separator needs --sep. "
        return message + "Pass --bad-rows drop to leave such rows out, or --bad-rows keep to fill or cut them."

    def _first_with(self, batch: pa.RecordBatch, text: str) -> int | None:
        found = (pc.index(pc.match_substring(cells, text), True).as_py() for cells in self._cells(batch))
        return min((index for index in found if index >= 0), default=None)

    def _without_totals(self, rows: Rows) -> Rows:
        last = rows.batch.num_rows - 1
        word = next(filter(None, self._row(rows.batch, last)), "")
        if self.bad_rows == "keep" or word.lower().rstrip(":") not in _TOTALS:
            return rows
        if self.bad_rows == "fail":
            raise DataError(
                f"{word!r} begins {rows.place(last)}, which looks like a row of totals. "
                "Pass --bad-rows drop to leave it out, or --bad-rows keep if it is data."
            )
        return rows.dropping(np.arange(last + 1) == last)


def _by_file(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[tuple[str, int], pa.RecordBatch]]:
    for batch in filter(len, batches):
        files, starts = batch[FILE], batch[START]
        changes = _mask(pc.not_equal(files[1:], files[:-1])) | _mask(pc.not_equal(starts[1:], starts[:-1]))
        for first, stop in pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), batch.num_rows]):
            yield (files[first].as_py(), starts[first].as_py()), batch.slice(first, stop - first)


def _mask(flags: pa.Array, if_null: bool = False) -> np.ndarray:
    return flags.fill_null(if_null).to_numpy(zero_copy_only=False, writable=True)


def _words(name: str) -> list[str]:
    """Python and Spark differ on the line ends and stray quotes in a cell."""
    return name.lower().replace('"', " ").split() or [""]
