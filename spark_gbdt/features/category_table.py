"""Maps category values to codes. A table may hold millions of values, and a lookup's cost does not grow with it."""

import hashlib
import threading
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.backends.cpu.scoring.blake2 import DIGEST_BYTES, SALT_BYTES, hash_messages
from spark_gbdt.backends.hashing import mixed
from spark_gbdt.utils.arrays import Array, is_on_device, mark_runs, namespace, to_host

_SMALL_TABLE = 4096  # Arrow rehashes the table in every lookup, which is cheap up to this many values
_NEIGHBOURS = 2  # linear probes to try before falling back to a binary search
_HASHED_BYTES = 128  # bytes hashed per string, so that a few long strings do not slow down the rest
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)  # masks of the low 0 to 8 bytes


class HashIndex:
    """An index of distinct, ascending and uniformly distributed uint64 hashes, on the host or on a GPU.

    On the host, a hash's top bits select a bucket, and `_firsts` holds where each bucket starts. A GPU uses a binary
    search.
    """

    def __init__(self, hashes: Array) -> None:
        self._missing, xp = len(hashes), namespace(hashes)
        self._hashes = xp.concatenate([hashes, xp.full(1, 2**64 - 1, np.uint64)])
        if not is_on_device(hashes):
            bits = max(len(hashes).bit_length(), 1)
            self._shift = np.uint64(64 - bits)
            counts = np.bincount((hashes >> self._shift).view(np.int64), minlength=1 << bits)
            self._firsts = (counts.cumsum() - counts).astype(np.int32)

    def find(self, wanted: Array) -> Array:
        """Return the position of each wanted hash, or the number of hashes if it is absent."""
        positions = self._hashes.searchsorted(wanted) if is_on_device(wanted) else self._search(wanted)
        return namespace(wanted).where(self._hashes[positions] == wanted, positions, self._missing)

    def _search(self, wanted: np.ndarray) -> np.ndarray:
        positions = self._firsts[(wanted >> self._shift).view(np.int64)].astype(np.int64)
        pending = np.flatnonzero(self._hashes[positions] < wanted)
        for _ in range(_NEIGHBOURS):
            positions[pending] += 1
            pending = pending[self._hashes[positions[pending]] < wanted[pending]]
        positions[pending] = self._hashes.searchsorted(wanted[pending])
        return positions


@dataclass(frozen=True)
class HashedValues:
    """Values of which only salted BLAKE2s hashes are kept, so that they can be recognised but not listed."""

    salt: bytes
    hashes: np.ndarray  # ascending uint64

    def __len__(self) -> int:
        return len(self.hashes)

    def find(self, values: pa.Array) -> np.ndarray:
        """Return each value's position, or the number of hashes if it is not among them. No value may be null."""
        return self.index.find(_hash_with_salt(values, self.salt))

    def find_one(self, value: bytes | int) -> int:
        """Like `find`, but for one integer or UTF-8 string, without the cost of making arrays."""
        message = value if isinstance(value, bytes) else value.to_bytes(8, "little", signed=True)
        wanted = int.from_bytes(hashlib.blake2s(message, digest_size=DIGEST_BYTES, salt=self.salt).digest(), "little")
        position = int(self.hashes.searchsorted(np.uint64(wanted)))
        return position if position < len(self) and self.hashes.item(position) == wanted else len(self)

    @cached_property
    def index(self) -> HashIndex:
        """The lookup index of `hashes`, built on first use."""
        return HashIndex(self.hashes)


NO_HASHES = HashedValues(b"", np.empty(0, np.uint64))


class CategoryTable:
    """The known values of one categorical feature: ascending strings or int64, followed by those kept only as hashes.

    A value's position is its code, and all unseen values have the code `len(table)`. `is_screened` is false for a table
    from format version 1, which stores all values unhashed, however few rows held them.
    """

    def __init__(self, values: pa.Array, hashed: HashedValues = NO_HASHES, is_screened: bool = True) -> None:
        self.values, self.hashed, self.is_screened = values, hashed, is_screened
        self.is_text: bool = values.type == pa.large_string()
        self._codes = range(len(values))  # those of the unhashed values
        self._index: _ValueIndex | None = None
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self.values) + len(self.hashed)

    def look_up(self, values: pa.ChunkedArray) -> np.ndarray:
        """Return each value's code as float32, with NaN for null. `values` must have the table's type."""
        num_unhashed = len(self.values)
        if num_unhashed <= max(_SMALL_TABLE, len(values) // 8):
            codes = pc.index_in(values, value_set=self.values).fill_null(num_unhashed).to_numpy()
        else:
            with self._lock:
                self._index = self._index or _ValueIndex(self.values)
            codes = self._index.look_up(values.fill_null("" if self.is_text else 0).combine_chunks())
        codes = codes.astype(np.float32)
        if values.null_count:
            codes[values.is_null().to_numpy()] = np.nan
        if self.hashed and len(others := np.flatnonzero(codes == num_unhashed)):
            codes[others] = num_unhashed + self.hashed.find(values.take(others).combine_chunks())
        return codes

    def look_up_on_device(self, values: Array) -> Array:
        """Return the codes of int64 values on their GPU. Only the distinct ones that may be hashed go to the host."""
        xp, num_unhashed = namespace(values), len(self.values)
        known = xp.asarray(np.append(self.values.to_numpy(), 0))  # the extra entry pads the search for larger values
        nearest = known[:num_unhashed].searchsorted(values) if num_unhashed else xp.zeros(len(values), np.int64)
        codes = xp.where(known[nearest] == values, nearest, num_unhashed)
        if self.hashed and len(others := xp.flatnonzero(codes == num_unhashed)):
            distinct, inverse = xp.unique(values[others], return_inverse=True)
            codes[others] += xp.asarray(self.hashed.find(pa.array(to_host(distinct))))[inverse]
        return codes

    def look_up_one(self, value: bytes | int) -> int:
        """Return the code of one UTF-8 string or integer.

        It uses a binary search, since a dict of millions of values takes seconds to build.
        """
        codes, value_at = self._codes, self._value_at
        code = bisect_left(codes, value, key=value_at)
        if code < len(codes) and value_at(code) == value:
            return code
        return len(codes) + (self.hashed.find_one(value) if self.hashed else 0)

    @cached_property
    def _value_at(self) -> Callable[[int], Any]:
        """A function from a code to its unhashed value, as bytes or int, that avoids the call overhead of Arrow."""
        arrays = self.arrays
        numbers = arrays[0].data  # the values, or where each text begins
        if not self.is_text:
            return numbers.__getitem__
        text = arrays[1].tobytes()
        return lambda code: text[numbers[code] : numbers[code + 1]]

    def codes_of(self, other: "CategoryTable") -> np.ndarray:
        """Return this table's code for each value of `other`.

        If both tables have hashes, they must share their salt.
        """
        if not len(self):  # an empty table may be of either type
            return np.zeros(len(other), np.int32)
        hashed_codes = len(self.values) + self.hashed.index.find(other.hashed.hashes)
        return np.append(self.look_up(pa.chunked_array([other.values])), hashed_codes).astype(np.int32)

    def with_hashes_for(self, is_rare: np.ndarray) -> tuple["CategoryTable", np.ndarray]:
        """Return a table in which the values marked in `is_rare` are hashed too, and the old code of each new code.

        The hashes are sorted, because a value's rank among the others would narrow down what it is.
        """
        if not is_rare.any():
            return self, np.arange(len(self))
        rare = self.values.filter(is_rare)
        salt = self.hashed.salt or _derive_salt(rare)
        hashes = np.append(_hash_with_salt(rare, salt), self.hashed.hashes)
        order, codes = hashes.argsort(), np.arange(len(self))
        if not mark_runs(hashes[order]).all():  # only equal hashes need the slower, stable sort
            order = hashes.argsort(kind="stable")
        is_hashed = np.append(is_rare, np.ones(len(self.hashed), bool))
        table = CategoryTable(self.values.filter(~is_rare), HashedValues(salt, hashes[order]))
        return table, np.append(codes[~is_hashed], codes[is_hashed][order])

    @property
    def arrays(self) -> list[np.ndarray]:
        """The unhashed values as NumPy arrays: [integers], or [offsets, UTF-8 bytes] for strings."""
        return list(_text_arrays(self.values)) if self.is_text else [self.values.to_numpy()]


class _ValueIndex:
    """A reusable hash index from the values of a large table to their codes."""

    def __init__(self, values: pa.Array) -> None:
        self._values, hashes = values, hashes_of(values)
        order = hashes.argsort()
        hashes = hashes[order]
        is_first = np.append(True, hashes[1:] != hashes[:-1])
        self._index, self._codes = HashIndex(hashes[is_first]), np.append(order[is_first], len(values)).astype(np.int32)
        self._shadowed = order[~is_first]  # codes of the strings whose hash collides with an indexed one

    def look_up(self, wanted: pa.Array) -> np.ndarray:
        codes, unseen = self._codes[self._index.find(hashes_of(wanted))], len(self._values)
        if wanted.type == pa.int64():  # the hashes of integers never collide
            return codes
        is_other = pc.not_equal(self._values.take(pa.array(codes, mask=codes == unseen)), wanted)
        others = np.flatnonzero(is_other.fill_null(False).to_numpy(zero_copy_only=False))
        if len(others):
            found = pc.index_in(wanted.take(others), value_set=self._values.take(self._shadowed))
            codes[others] = np.append(self._shadowed, unseen)[found.fill_null(-1).to_numpy()]
        return codes


def hashes_of(values: pa.Array, reads_all_bytes: bool = False) -> np.ndarray:
    """Return fast, unsalted uint64 hashes of non-null int64 or string values.

    Only the last `_HASHED_BYTES` of a long string are read, unless `reads_all_bytes` is set.
    """
    if values.type == pa.int64():
        return mixed(values.to_numpy().view(np.uint64))
    offsets, text = _text_arrays(values)
    padded = np.append(text, np.zeros(8, np.uint8))
    words: np.ndarray = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))
    # Long strings, such as addresses, differ more at the end than at the start.
    ends = offsets[1:]
    starts = offsets[:-1] if reads_all_bytes else np.maximum(offsets[:-1], ends - _HASHED_BYTES)
    hashes, unfinished = mixed(np.diff(offsets).view(np.uint64)), np.arange(len(values))
    while len(unfinished):
        hashes[unfinished] = mixed(hashes[unfinished] + (words[starts] & _LOW_BYTES[np.minimum(ends - starts, 8)]))
        has_more = ends - starts > 8
        unfinished, starts, ends = unfinished[has_more], starts[has_more] + 8, ends[has_more]
    return hashes


def _hash_with_salt(values: pa.Array, salt: bytes) -> np.ndarray:
    offsets, data = _to_messages(values)
    return hash_messages(data, offsets, salt)


def _derive_salt(values: pa.Array) -> bytes:
    """Derive a salt from the values themselves, since the same rows must give the same model."""
    offsets, data = _to_messages(values)
    digest = hashlib.sha256(offsets.data)
    digest.update(data.data)
    return digest.digest()[:SALT_BYTES]


def _to_messages(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the bytes to hash: UTF-8 for text, and eight little-endian bytes for an integer."""
    if values.type == pa.int64():
        return np.arange(0, 8 * len(values) + 1, 8), values.to_numpy().view(np.uint8)
    return _text_arrays(values)


def _text_arrays(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets, counted from 0, and the UTF-8 bytes of a large_string array."""
    if not len(texts):
        return np.zeros(1, np.int64), np.zeros(0, np.uint8)
    _, offset_bytes, text_bytes = texts.buffers()
    offsets = np.frombuffer(offset_bytes, np.int64, len(texts) + 1, 8 * texts.offset)
    return offsets - offsets[0], np.frombuffer(text_bytes or b"", np.uint8)[offsets[0] : offsets[-1]]
