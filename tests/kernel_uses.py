"""Calls the CPU kernels in all the ways for which the package carries their IR."""

from unittest.mock import patch

import numpy as np

from spark_gbdt import train
from spark_gbdt.binning import binner
from tests.fingerprints import stored_fingerprints
from tests.tables import PARITY_CASES


def use_kernels():
    for case, (table, arguments) in PARITY_CASES.items():
        booster = train(table, **arguments, device="cpu", num_threads=2)
        assert booster.fingerprint() == stored_fingerprints()[case], case
    matrix = np.random.default_rng(0).standard_normal((30_000, 8), np.float32)  # enough rows for several tasks
    for layout in (np.ascontiguousarray, np.asfortranarray):
        rows = layout(matrix)
        booster = train(rows, matrix.sum(axis=1), max_iter=1, subsampling_rate=0.5, device="cpu", num_threads=2)
        booster.shap_values(layout(matrix[:4]), device="cpu")
    with patch.object(binner, "BLOCK_ROWS", 20_000):  # as when memory is short, a batch is divided between blocks
        train(np.asfortranarray(matrix), matrix.sum(axis=1), max_iter=1, device="cpu")
