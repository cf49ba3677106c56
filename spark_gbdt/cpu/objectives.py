"""Gradients, in float32 and in the order of operations of cuda/objectives.cu."""

import numpy as np
from numpy import float32, int32, ndarray

from spark_gbdt.cpu.intrinsics import bits_of, float_of, inlined, kernel, share
from spark_gbdt.records import (
    HUBER,
    INDICATORS,
    LARGEST_TERM,
    LEAST_EXPONENT,
    LEAST_HESSIAN,
    LEAST_TERM,
    LOGISTIC,
    QUANTILE,
    SQUARED,
    TWEEDIE,
)

_TILE = 1024
_ONE = float32(1)


@inlined
def exponential(x: float32) -> float32:
    """exp(x) for x <= 60, to two units in the last place, from additions and multiplications alone."""
    x = max(x, float32(LEAST_EXPONENT))
    twos = (x * float32(1.44269504) + float32(12582912)) - float32(12582912)  # rounds to a whole number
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
    """log(x) for a finite x >= 1, from the series of atanh."""
    twos = (bits_of(x) - 0x3F3504F3) >> 23  # leaves a factor between the roots of 1/2 and of 2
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
    """Of class 1 and of class 0. Neither is taken from the other, so the smaller keeps its precision."""
    odds = exponential(-abs(margin))
    larger = _ONE / (_ONE + odds)
    smaller = odds * larger
    return (larger if margin >= 0 else smaller), (smaller if margin >= 0 else larger)


@inlined
def _tweedie(margin: float32, label: float32, power: float32) -> tuple[float32, float32]:
    margin = min(max(margin, float32(LEAST_EXPONENT)), float32(-LEAST_EXPONENT))
    fitted = min(exponential((float32(2) - power) * margin), float32(LARGEST_TERM))
    seen = min(label * exponential((_ONE - power) * margin), float32(LARGEST_TERM))
    seen = seen if seen >= float32(LEAST_TERM) else float32(0)
    return fitted - seen, max((float32(2) - power) * fitted + (power - _ONE) * seen, float32(LEAST_TERM))


@kernel
def _softmax_gradients(margins: ndarray, labels: ndarray, gradients: ndarray, begin: int, end: int) -> None:
    largest, total = np.full(end - begin, -np.inf, float32), np.zeros(end - begin, float32)
    for output in range(len(margins)):
        own = margins[output, begin:end]
        for row in range(len(own)):
            largest[row] = max(largest[row], own[row])
    for output in range(len(margins)):
        own, out = margins[output, begin:end], gradients[output, begin:end]
        for row in range(len(own)):
            out[row, 0] = exponential(own[row] - largest[row])
            total[row] += out[row, 0]
    for output in range(len(margins)):
        own, out = labels[begin:end], gradients[output, begin:end]
        for row in range(len(own)):
            probability = out[row, 0] / total[row]
            out[row, 0] = probability - float32(own[row] == output)
            out[row, 1] = max(float32(2) * probability * (_ONE - probability), float32(LEAST_HESSIAN))


@kernel
def add_exponents(pairs: ndarray, totals: ndarray, largest: ndarray) -> None:
    words = pairs.reshape(-1).view(np.int64)
    for channel in range(2):
        total = count = most = 0
        for row in range(len(words)):
            exponent = (words[row] >> (23 + 32 * channel)) & 255
            total, count, most = total + exponent, count + (exponent > 0), max(most, exponent)
        totals[channel, 0] += total
        totals[channel, 1] += count
        largest[channel] = max(largest[channel], most)


@kernel
def compute_gradients(
    task: int,
    tasks: int,
    loss: int,
    parameter: float32,
    margins: ndarray,
    labels: ndarray,
    weights: ndarray,
    offsets: ndarray,
    gradients: ndarray,
    totals: ndarray,
    largest: ndarray,
) -> None:
    """`totals` and `largest` are those of `Magnitudes`, by task."""
    first, stop = share(task, tasks, len(labels))
    for begin in range(first, stop, _TILE):
        end = min(begin + _TILE, stop)
        own_margins, own_labels, flat = margins[0, begin:end], labels[begin:end], gradients[0, begin:end].reshape(-1)
        if len(offsets):
            own_margins = own_margins + offsets[begin:end]
        if loss == SQUARED:
            for row in range(len(own_labels)):
                flat[2 * row], flat[2 * row + 1] = own_margins[row] - own_labels[row], _ONE
        elif loss == LOGISTIC:
            for row in range(len(own_labels)):
                positive, negative = both_probabilities(own_margins[row])
                flat[2 * row] = -negative if own_labels[row] > 0 else positive
                flat[2 * row + 1] = max(positive * negative, float32(LEAST_HESSIAN))
        elif loss == QUANTILE:
            for row in range(len(own_labels)):
                excess = own_margins[row] - own_labels[row]
                flat[2 * row] = _ONE - parameter if excess > 0 else -parameter if excess < 0 else float32(0)
                flat[2 * row + 1] = _ONE
        elif loss == HUBER:
            for row in range(len(own_labels)):
                excess = own_margins[row] - own_labels[row]
                flat[2 * row], flat[2 * row + 1] = min(max(excess, -parameter), parameter), _ONE
        elif loss == TWEEDIE:
            for row in range(len(own_labels)):
                flat[2 * row], flat[2 * row + 1] = _tweedie(own_margins[row], own_labels[row], parameter)
        elif loss == INDICATORS:
            for output in range(len(margins)):
                for row in range(begin, end):
                    gradients[output, row, 0] = margins[output, row] - float32(labels[row] == output)
                    gradients[output, row, 1] = _ONE
        else:
            _softmax_gradients(margins, labels, gradients, begin, end)
        own_weights = weights[begin:end]
        for output in range(len(margins)):
            out = gradients[output, begin:end]
            for row in range(len(own_weights)):
                out[row, 0] *= own_weights[row]
                out[row, 1] *= own_weights[row]
            add_exponents(out, totals[task, output], largest[task, output])
