"""Takes the texts "1" and "1.0" for one category if the model knows only one of them.

pandas turns a column of integers into floats wherever a value is missing, so the same id gets either text. A table
that has both keeps them apart, and one from format version 1 has no other spellings.
"""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.features.category_table import CategoryTable
from spark_gbdt.features.values.columns import decode

_FRACTION = ".0"
_EITHER = re.compile(r"-?[0-9]+(\.0)?")


class WholeNumbers:
    """Finds the category that an unseen text stands for, if the two are one whole number with and without ".0"."""

    def __init__(self, table: CategoryTable) -> None:
        self._table, self._applies = table, table.is_text and table.is_screened

    def look_up(self, texts: pa.ChunkedArray, codes: np.ndarray) -> None:
        """Replace in place each of the texts' `codes` that means unseen by the code of the other spelling."""
        if self._applies and len(rows := np.flatnonzero(codes == len(self._table))):
            places, others = _respell(decode(texts).take(rows).combine_chunks(), self.has_fractions)
            if len(places):
                codes[rows[places]] = self._table.look_up(pa.chunked_array([others]))

    def look_up_one(self, text: str) -> int:
        """Return the code of an unseen text's other spelling, which may be unseen too."""
        if self._applies and (found := _EITHER.fullmatch(text)) and (found[1] or self.has_fractions):
            return self._table.look_up_one((text.removesuffix(_FRACTION) if found[1] else text + _FRACTION).encode())
        return len(self._table)

    def respell(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the texts, with the table's spelling in place of those that it knows only by that one."""
        if not self._applies:
            return texts
        distinct = texts.unique().drop_null()
        unseen = distinct.filter(~self._are_known(distinct))
        places, others = _respell(unseen, self.has_fractions)
        if not (is_known := self._are_known(others)).any():
            return texts
        return pc.coalesce(others.filter(is_known).take(pc.index_in(texts, unseen.take(places[is_known]))), texts)

    def list_spellings(self) -> tuple[list[str | int], np.ndarray]:
        """Return the table's unhashed values followed by their other spellings, and the code of each."""
        values, codes = self._table.values, np.arange(len(self._table.values))
        if not self._applies:
            return values.to_pylist(), codes
        places, others = _respell(values, adds_fractions=True)
        is_new = ~self._are_known(others)
        return [*values.to_pylist(), *others.filter(is_new).to_pylist()], np.append(codes, places[is_new])

    def _are_known(self, texts: pa.Array) -> np.ndarray:
        return np.asarray(self._table.look_up(pa.chunked_array([texts])) < len(self._table))

    @cached_property
    def has_fractions(self) -> bool:
        """Whether an unhashed value is such as "1.0". If none is, an unseen "1" saves its second lookup."""
        return len(_respell(self._table.values, adds_fractions=False)[0]) > 0


def _respell(texts: pa.Array, adds_fractions: bool) -> tuple[np.ndarray, pa.Array]:
    """Return the positions of the texts such as "1.0", or also such as "1", and the other spelling of each."""
    has_fraction = pc.ends_with(texts, _FRACTION).to_numpy(zero_copy_only=False)
    places = np.arange(len(texts)) if adds_fractions else np.flatnonzero(has_fraction)
    is_whole = pc.match_substring_regex(texts.take(places), f"^{_EITHER.pattern}$").to_numpy(zero_copy_only=False)
    places = places[is_whole]
    numbers = texts.take(places)
    longer = pc.binary_join_element_wise(numbers, pa.scalar("0", texts.type), pa.scalar(".", texts.type))
    return places, pc.if_else(has_fraction[places], pc.utf8_slice_codeunits(numbers, 0, -len(_FRACTION)), longer)
