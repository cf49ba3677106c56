"""Counter-based random bits for host code. The CPU and CUDA kernels have the same `mixed` function."""

from typing import Any

import numpy as np

from spark_gbdt.backends.records import MIX_FIRST, MIX_OFFSET, MIX_SECOND

_MASK = 2**64 - 1
_CACHED_VALUES = 1 << 17


def mixed(bits: Any) -> Any:
    """Apply one step of SplitMix64 to a Python integer or a uint64 array."""
    if type(bits) is np.ndarray and bits.size > _CACHED_VALUES and bits.ndim == 1 and bits.dtype == np.uint64:
        return _mix_in_pieces(bits)
    if hasattr(bits, "mixed"):  # a GPU's array has one kernel for all the steps
        return bits.mixed()
    number: Any = int if isinstance(bits, int) else np.uint64
    bits = (bits + number(MIX_OFFSET)) & number(_MASK)
    bits = ((bits ^ (bits >> number(30))) * number(MIX_FIRST)) & number(_MASK)
    bits = ((bits ^ (bits >> number(27))) * number(MIX_SECOND)) & number(_MASK)
    return bits ^ (bits >> number(31))


def _mix_in_pieces(bits: np.ndarray) -> np.ndarray:
    """Do the same to a long array on the host, in pieces that stay in the cache and with no temporary arrays."""
    result, scratch = np.empty(len(bits), np.uint64), np.empty(_CACHED_VALUES, np.uint64)
    for first in range(0, len(bits), _CACHED_VALUES):
        piece = result[first : first + _CACHED_VALUES]
        np.add(bits[first : first + _CACHED_VALUES], np.uint64(MIX_OFFSET), out=piece)
        for shift, factor in ((30, MIX_FIRST), (27, MIX_SECOND), (31, None)):
            piece ^= np.right_shift(piece, np.uint64(shift), out=scratch[: len(piece)])
            if factor:
                piece *= np.uint64(factor)
    return result


def seed_of(*counters: int) -> int:
    """Hash the counters into a seed of 63 bits, which kernels can take as an int64."""
    bits = 0
    for counter in counters:
        bits = mixed(bits + counter)
    return bits >> 1
