import numpy as np

from spark_gbdt.backends.hashing import mixed


def test_a_long_array_is_mixed_as_single_integers_are():
    bits = np.random.default_rng(0).integers(0, 2**64, (300_001, 2), np.uint64)[:, 0]
    before = bits.copy()
    assert mixed(bits)[::1000].tolist() == list(map(mixed, bits[::1000].tolist()))
    assert np.array_equal(bits, before)
