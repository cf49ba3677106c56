"""Computes gradients and Hessians, in float32 and in the same order of operations as its CUDA twin, objectives.cu.

The kernels read margins, (outputs, rows), and labels, (rows,), and write gradients, (outputs, rows, 2). Tasks take
equal ranges of rows, a tile at a time. The function of each single-output loss returns (gradient, Hessian).
The last kernels project several outputs' gradients to one, and add float64 terms to the buckets of an exact sum.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float32, int32, int64, ndarray, uint64

from spark_gbdt.backends import records
from spark_gbdt.backends.cpu.random_bits import mixed
from spark_gbdt.backends.cpu.runtime.intrinsics import bits_of, flat, float_of, scratch, share
from spark_gbdt.backends.cpu.runtime.jit import helper, inlined
from spark_gbdt.backends.cpu.runtime.kernel import named, parallel
from spark_gbdt.backends.records import MAX_TERM, MIN_EXPONENT, MIN_HESSIAN, MIN_TERM, SKETCH_UNIT, TERM_BITS

_TILE, _PROJECTION_TILE = 1024, 2048
_ONE = float32(1)


@inlined
def exponential(x: float32) -> float32:
    """Return exp(x) for x <= 60, to two units in the last place, using only additions and multiplications."""
    x = max(x, float32(MIN_EXPONENT))
    twos = (x * float32(1.44269504) + float32(12582912)) - float32(12582912)  # rounds to an integer
    rest = (x - twos * float32(0.693359375)) + twos * float32(2.12194440e-4)
    series = float32(1 / 5040) * rest + float32(1 / 720)
    series = series * rest + float32(1 / 120)
    series = series * rest + float32(1 / 24)
    series = series * rest + float32(1 / 6)
    series = series * rest + float32(0.5)
    series = series * rest + _ONE
    series = series * rest + _ONE
    return series * float_of(int32((int32(twos) + 127) << 23))


@inlined
def logarithm(x: float32) -> float32:
    """Return log(x) for a finite x >= 1, from the series of atanh."""
    twos = (bits_of(x) - 0x3F3504F3) >> 23  # leaves a factor between sqrt(1/2) and sqrt(2)
    rest = float_of(int32(bits_of(x) - (twos << 23)))
    ratio = (rest - _ONE) / (rest + _ONE)
    square = ratio * ratio
    series = float32(2 / 9) * square + float32(2 / 7)
    series = series * square + float32(2 / 5)
    series = series * square + float32(2 / 3)
    series = series * square + float32(2)
    return series * ratio + float32(twos) * float32(0.69314718)


@inlined
def both_probabilities(margin: float32) -> tuple[float32, float32]:
    """Return the probabilities of class 1 and class 0. Neither is 1 minus the other, so the smaller stays precise."""
    odds = exponential(-abs(margin))
    larger = _ONE / (_ONE + odds)
    smaller = odds * larger
    return (larger if margin >= 0 else smaller), (smaller if margin >= 0 else larger)


@inlined
def _squared(margin: float32, label: float32, parameter: float32) -> tuple[float32, float32]:
    return margin - label, _ONE


@inlined
def _logistic(margin: float32, label: float32, parameter: float32) -> tuple[float32, float32]:
    positive, negative = both_probabilities(margin)
    return -negative if label > 0 else positive, max(positive * negative, float32(MIN_HESSIAN))


@inlined
def _quantile(margin: float32, label: float32, level: float32) -> tuple[float32, float32]:
    excess = margin - label
    return _ONE - level if excess > 0 else -level if excess < 0 else float32(0), _ONE


@inlined
def _huber(margin: float32, label: float32, limit: float32) -> tuple[float32, float32]:
    return min(max(margin - label, -limit), limit), _ONE


@inlined
def _tweedie(margin: float32, label: float32, power: float32) -> tuple[float32, float32]:
    margin = min(max(margin, float32(MIN_EXPONENT)), float32(-MIN_EXPONENT))
    fitted = min(exponential((float32(2) - power) * margin), float32(MAX_TERM))
    seen = min(label * exponential((_ONE - power) * margin), float32(MAX_TERM))
    seen = seen if seen >= float32(MIN_TERM) else float32(0)
    return fitted - seen, max((float32(2) - power) * fitted + (power - _ONE) * seen, float32(MIN_TERM))


@helper
def _softmax(
    parameter: float32, margins: ndarray, labels: ndarray, offsets: ndarray, gradients: ndarray, begin: int, end: int
) -> None:
    """Write the softmax loss's gradients and Hessians for rows `begin:end`, which are at most one tile."""
    largest, total = scratch((_TILE,), float32), scratch((_TILE,), float32)
    for row in range(end - begin):
        largest[row], total[row] = -np.inf, 0
    for output in range(len(margins)):
        values = margins[output, begin:end]
        for row in range(len(values)):
            largest[row] = max(largest[row], values[row])
    for output in range(len(margins)):
        values, out = margins[output, begin:end], gradients[output, begin:end]
        for row in range(len(values)):
            out[row, 0] = exponential(values[row] - largest[row])
            total[row] += out[row, 0]
    for output in range(len(margins)):
        values, out = labels[begin:end], gradients[output, begin:end]
        for row in range(len(values)):
            probability = out[row, 0] / total[row]
            out[row, 0] = probability - float32(values[row] == output)
            out[row, 1] = max(float32(2) * probability * (_ONE - probability), float32(MIN_HESSIAN))


@helper
def _tally_exponents(pairs: ndarray, totals: ndarray, largest: ndarray) -> None:
    """Add the exponents of (rows, 2) gradients and Hessians to one output's `GradientScaleStats` arrays."""
    words = flat(pairs, np.int64)
    for channel in range(2):
        total = count = max_exponent = 0
        for row in range(len(words)):
            exponent = (words[row] >> (23 + 32 * channel)) & 255
            total, count, max_exponent = total + exponent, count + (exponent > 0), max(max_exponent, exponent)
        totals[channel, 0] += total
        totals[channel, 1] += count
        largest[channel] = max(largest[channel], max_exponent)


@helper
def _indicators(
    parameter: float32, margins: ndarray, labels: ndarray, offsets: ndarray, gradients: ndarray, begin: int, end: int
) -> None:
    """Write the gradients and Hessians of squared loss against one-hot labels, for rows `begin:end`."""
    for output in range(len(margins)):
        for row in range(begin, end):
            gradients[output, row, 0] = margins[output, row] - float32(labels[row] == output)
            gradients[output, row, 1] = _ONE


@helper
def _weigh_and_tally(
    weights: ndarray, gradients: ndarray, begin: int, end: int, totals: ndarray, largest: ndarray
) -> None:
    """Multiply a tile's gradients and Hessians by the row weights, if any, and add their exponents."""
    tile_weights = weights[begin:end]
    for output in range(len(totals)):
        out = gradients[output, begin:end]
        for row in range(len(tile_weights)):
            out[row, 0] *= tile_weights[row]
            out[row, 1] *= tile_weights[row]
        _tally_exponents(out, totals[output], largest[output])


def _by_row(derivatives: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of one margin and label into a helper that writes the gradients of a tile of rows."""

    def write_tile(
        parameter: float32,
        margins: ndarray,
        labels: ndarray,
        offsets: ndarray,
        gradients: ndarray,
        begin: int,
        end: int,
    ) -> None:
        tile_margins, tile_labels, tile_offsets = margins[0, begin:end], labels[begin:end], offsets[begin:end]
        out, shifted = flat(gradients[0, begin:end], float32), scratch((_TILE,), float32)
        for row in range(len(tile_offsets)):
            shifted[row] = tile_margins[row] + tile_offsets[row]
        if len(offsets):
            tile_margins = shifted
        for row in range(len(tile_labels)):
            out[2 * row], out[2 * row + 1] = derivatives(tile_margins[row], tile_labels[row], parameter)

    return helper(write_tile)


def _gradient_kernel(loss: int, write_tile: Callable[..., Any]) -> Any:
    """Return the parallel kernel of one loss."""

    def compute_gradients(
        task: int,
        tasks: int,
        parameter: float32,
        margins: ndarray,
        labels: ndarray,
        weights: ndarray,
        offsets: ndarray,
        gradients: ndarray,
        totals: ndarray,
        largest: ndarray,
    ) -> None:
        """Write weighted gradients. `totals` and `largest` are as in `GradientScaleStats`, with an axis of tasks."""
        first, stop = share(task, tasks, len(labels))
        for begin in range(first, stop, _TILE):
            end = min(begin + _TILE, stop)
            write_tile(parameter, margins, labels, offsets, gradients, begin, end)
            _weigh_and_tally(weights, gradients, begin, end, totals[task, : len(margins)], largest[task])

    return parallel(named(compute_gradients, f"compute_gradients_{loss}"))


_TILE_WRITERS = {
    records.SQUARED: _by_row(_squared),
    records.LOGISTIC: _by_row(_logistic),
    records.QUANTILE: _by_row(_quantile),
    records.HUBER: _by_row(_huber),
    records.TWEEDIE: _by_row(_tweedie),
    records.SOFTMAX: _softmax,
    records.INDICATORS: _indicators,
}
# Each loss has a separate kernel, so that a fit compiles only the one that it uses.
GRADIENT_KERNELS = {loss: _gradient_kernel(loss, write_tile) for loss, write_tile in _TILE_WRITERS.items()}


@parallel
def add_exponents(task: int, tasks: int, gradients: ndarray, totals: ndarray, largest: ndarray) -> None:
    begin, end = share(task, tasks, gradients.shape[1])
    for output in range(len(gradients)):
        _tally_exponents(gradients[output, begin:end], totals[task, output], largest[task, output])


@parallel
def sketch_gradients(task: int, tasks: int, gradients: ndarray, seed: int) -> None:
    first, stop = share(task, tasks, gradients.shape[1])
    for begin in range(first, stop, _PROJECTION_TILE):
        sketch = gradients[-1, begin : min(begin + _PROJECTION_TILE, stop)]
        sketch[:] = 0
        for output in range(len(gradients) - 1):
            pairs, random_bits = gradients[output, begin:], int64(mixed(uint64(seed) + uint64(output))) >> 40
            factor = float32(random_bits) * float32(SKETCH_UNIT)
            for row in range(len(sketch)):
                sketch[row, 0] += factor * pairs[row, 0]
                sketch[row, 1] += pairs[row, 1]


@parallel
def add_terms(task: int, tasks: int, terms: ndarray, buckets: ndarray) -> None:
    """Add each term's rounded significand to its exponent's bucket. `terms` holds float64 bits as int64."""
    begin, end = share(task, tasks, len(terms))
    for bits in terms[begin:end]:
        exponent = (bits >> 52) & 2047
        if exponent:
            magnitude = ((((bits & ((1 << 52) - 1)) | (1 << 52)) + (1 << (52 - TERM_BITS))) >> (53 - TERM_BITS)) << (
                exponent & 3
            )
            buckets[task, exponent >> 2] += -magnitude if bits < 0 else magnitude
