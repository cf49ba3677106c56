"""The GPU's array kernels give NumPy's results for every type and layout, and CuPy compiles nothing for them."""

import itertools
import operator

import numpy as np
import pytest

from spark_gbdt.backends.cuda.array_codes import TYPES, UFUNCS
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.backends.hashing import mixed
from tests.backends.compilations import record_compilations

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

INTEGERS = [dtype for dtype in TYPES if dtype.kind != "f"]
LAYOUTS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-2, 1:],
    lambda a: a[:, 3],
    lambda a: a[:0],
    lambda a: a[2, 1, ...],
    lambda a: a.reshape(3, 50, 9)[:, ::2, 1:].transpose(1, 2, 0),
]


@pytest.fixture
def xp():
    with open_backend("cuda", 1) as backend:
        yield backend.xp


@pytest.fixture
def check(xp):
    """Compares `function(module, *arrays)` in NumPy and on the GPU, and then the arrays, which it may have changed."""

    def check(function, *arrays, compiles=False):
        on_host, on_device = [array.copy() for array in arrays], list(map(xp.asarray, arrays))
        expected = function(np, *on_host)
        with record_compilations() as compiled:
            result = function(xp, *on_device)
            results, expected = ((item if isinstance(item, tuple) else (item,)) for item in (result, expected))
            for found, wanted in zip([*results, *on_device], [*expected, *on_host], strict=True):
                if wanted is not None:
                    assert compiles or found.xp is xp
                    np.testing.assert_array_equal(found.get(), wanted, strict=True)
        assert compiles or not compiled.by_cupy

    return check


def values(dtype, shape=(150, 9), seed=0):
    """Small numbers, which often tie, mixed with any of the type's and with its extremes."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    if dtype.kind == "f":
        wide, ends = random.normal(0, 1e6, shape), [np.nan, np.inf, -np.inf, 0.5, 2.5, -1.5]
    else:
        limits = np.iinfo(dtype)
        wide, ends = random.integers(limits.min, limits.max, shape, dtype), [limits.min, limits.max, 63, 64]
    choices = [
        random.integers(-3, 9, shape).astype(dtype),
        wide.astype(dtype),
        random.choice(np.array(ends, dtype), shape),
    ]
    return np.choose(random.choice(3, shape, p=[0.5, 0.4, 0.1]), choices)


@pytest.mark.parametrize("name", UFUNCS)
def test_a_ufunc_of_each_type(check, name):
    for dtype in (dtype for dtype in TYPES if dtype.kind in UFUNCS[name]):
        arrays = [values(dtype, seed=seed) for seed in range(getattr(np, name).nin)]
        check(lambda xp, *arrays: getattr(xp, name)(*arrays), *arrays)


@pytest.mark.parametrize("function", [operator.add, operator.truediv, operator.lt])
def test_types_are_promoted(check, function):
    for first, second in itertools.product(TYPES, TYPES):
        is_mixed = function is operator.lt and {first.kind, second.kind} == {"i", "u"} and np.uint64 in (first, second)
        if not is_mixed:
            check(lambda _, a, b: function(a, b), values(first, 99), values(second, 99, 1))
    for dtype, scalar in itertools.product(TYPES, [True, 3, 0.1, np.float32(0.1), np.float64(0.1), np.int32(-3)]):
        if not (dtype == np.uint64 and type(scalar) is np.int32):
            check(lambda _, a, scalar=scalar: (function(a, scalar), function(scalar, a)), values(dtype, 99))


def test_conversions(check):
    for source, target in itertools.product(TYPES, TYPES):
        array = values(source, 99)
        if source.kind == "f" and target.kind in "iu":  # C leaves the others undefined
            array = np.nan_to_num(array).clip(0 if target.kind == "u" else -128, 127)
        check(lambda _, a, target=target: a.astype(target), array)


@pytest.mark.parametrize("view", LAYOUTS)
def test_layouts(check, view):
    def compute(xp, a, b):
        a, b = view(a), view(b)
        chosen = xp.where(b > 2, a, 0.5), xp.where(b, 7, b), a.clip(-1, None), b.clip(2.5, 7), b.clip(5, 2)
        return a - b, a.copy(), a.astype(np.float64), a.ravel(), b.sum(), b.any(), b.all(), *chosen, a

    def assign(_, a, b):
        view(a)[...] = view(b)
        view(b).fill(3)

    for function in (compute, assign):
        check(function, values(np.float32), values(np.int16))


@pytest.mark.parametrize("order", "CFK")
def test_a_copy_has_the_order_that_is_asked_for(xp, order):
    for view in LAYOUTS[:4]:
        array = values(np.int32)
        assert view(xp.asarray(array)).astype(float, order).strides == view(array).astype(float, order).strides


def test_broadcasting_and_changes_in_place(check):
    def change(_, a, column, row):
        total = a * column + row - a[3, 4]
        a[:, 0] += column[:, 0]
        a[1:] = a[:-1]
        a[1:] -= a[:-1]
        a *= row
        a[2:5] = row
        a[7], a[8, ::2], a[9, 1] = 0, 0, -0.0
        return total

    check(change, values(np.float32), values(np.int64, (150, 1)), values(np.float64, 9))


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions(check, dtype):
    for shape, axis in [(1, None), (1025, None), (70_001, 0), ((2500, 3), 0), ((2500, 3), None), ((3, 2500), 1)]:
        array = values(dtype, shape)
        for part in (array, np.nan_to_num(array)):
            check(lambda _, a, axis=axis: (a.max(axis), a.min(axis), a.any(axis), a.all(axis)), part)
        if dtype.kind != "f":
            check(lambda _, a, axis=axis: (a.sum(axis), a[::-3].sum(axis=axis)), array)


@pytest.mark.parametrize("length", [0, 1, 1023, 1024, 1025, 1024 * 1024 + 1])
def test_running_sums_and_masks(check, length):
    for dtype in INTEGERS if length < 10_000 else [np.int32]:
        check(
            lambda xp, a: (a.cumsum(), a[::2].cumsum(dtype=np.int64), xp.flatnonzero(a), a[a > 0]),
            values(dtype, length),
        )
    check(lambda _, a, sums: a.cumsum(out=sums[1:]), values(np.int64, length), np.zeros(length + 1, np.int64))


@pytest.mark.parametrize("dtype", TYPES)
def test_indexing_by_arrays(check, dtype):
    def read(xp, a, rows, columns):
        by_row = xp.take_along_axis(a, (rows[:150, None] % 9), axis=1)
        taken = a[rows], a[:, columns], a[:, 2][rows], a[5:, 0][rows[:0]], a.T.take(rows, axis=1), a[0][columns[1]]
        return *taken, by_row, a[a[:, 0] > 0], a[:, 1][rows.reshape(2, -1)], a[[1, 5]], a[np.array([3, 1])]

    def write(_, a, order, columns):
        a[order] = a.copy()
        a[:, 1][order[:70]] = order[:70] % 2
        a[:, columns] = 1
        a[a[:, 0] > 0] = 0
        a[order[:0]] = 1

    random = np.random.default_rng(0)
    check(read, values(dtype), random.integers(-150, 150, 2000, np.int32), np.array([8, 0, 3], np.uint8))
    check(write, values(dtype), random.permutation(150), np.array([-1, 4]))


def test_hashing(check):
    check(lambda _, a: (mixed(a), mixed(a[:, 1]), mixed(a[:0])), values(np.uint64))


def test_atomic_sums(check):
    def add(xp, sums, indices, amounts):
        xp.add.at(sums, indices, amounts)
        xp.add.at(sums, indices[::2], np.uint64(1))

    check(add, np.zeros(7, np.uint64), np.arange(3000, dtype=np.int32) % 7, values(np.uint64, 3000))


@pytest.mark.parametrize("dtype", TYPES)
def test_sorted_arrays(check, dtype):
    for length, side in itertools.product([0, 1, 2, 7, 8, 500], ["left", "right"]):
        ordered = np.sort(values(dtype, length))
        check(lambda _, a, b, side=side: a.searchsorted(b, side), ordered, values(dtype, seed=1))
    for array in (values(dtype, 1500), values(dtype, 0)):
        check(lambda xp, a: xp.unique(a, return_inverse=True, return_counts=True), array)
        check(lambda xp, a: (xp.unique(a), xp.sort(a[::2]), a[::2].argsort(kind="stable")), array)


def test_making_and_joining(check):
    def make(xp, a, b):
        made = xp.arange(2000), xp.arange(0), xp.arange(5, dtype=np.int32), xp.ones(3), xp.zeros((2, 3), np.uint8)
        joined = xp.concatenate([a, a[:0], a[::2], b]), xp.concatenate([a, b], axis=1), xp.stack([a[:, 0], a[:, 5]])
        into = xp.concatenate([a.T, a.T.copy()], out=xp.empty((18, 150), np.float32))
        return *made, *joined, into, xp.full(1, 2**64 - 1, np.uint64), xp.ascontiguousarray(a.T)

    check(make, values(np.float32), values(np.int32))


def test_the_rest_is_left_to_cupy(check):
    def compute(_, a, b):
        wide = b.reshape(2, 5, 3, 5, 9)[:, ::2, ::2, ::2, ::2]
        return (
            a.astype(np.complex64),
            a // 2.0,
            b.argmax(axis=1),
            b[b > 0],
            b[b[0] % 9, b[1] % 9],
            wide + 1,
            b[:, :1] ** 2,
        )

    check(compute, np.arange(9.0), values(np.int32), compiles=True)


def test_mistakes_raise_as_in_numpy(xp):
    array = xp.ones((4, 3), np.int32)
    with pytest.raises(ValueError, match="broadcast"):
        array + xp.ones(4)
    with pytest.raises(ValueError, match="broadcast"):
        array[...] = xp.ones(4)
    with pytest.raises(TypeError, match="cast"):
        array += 0.5
    with pytest.raises(IndexError):
        array[xp.ones(3, bool)]
    with pytest.raises(ValueError, match="zero-size"):
        array[:0].max()
    with pytest.raises(ValueError, match="cannot be joined"):
        xp.concatenate([array, array.T])
