"""Properties of each back end's kernels, seen in the middle of a fit."""

import numpy as np
import pytest

from spark_gbdt import train
from spark_gbdt.backends import records
from spark_gbdt.backends.devices import open_backend
from spark_gbdt.utils.arrays import to_host
from tests.fitting import backend_class, growing_class
from tests.tables import PARITY_CASES


def spy_after(monkeypatch, device, method, look):
    """Call `look` with the arguments of each call of `method`, once that is done."""
    kind = backend_class(device)
    growing = growing_class(device)
    original = getattr(growing, method)
    monkeypatch.setattr(kind, "capture_graph", lambda self, work: work)
    monkeypatch.setattr(growing, method, lambda self, *arguments: (original(self, *arguments), look(*arguments))[0])


def rows_of(node, nodes, bins):
    """The rows that the splits above a node send to it."""
    if not node:
        return np.arange(bins.shape[1])
    parent = nodes[nodes[node]["parent"]]
    rows = rows_of(nodes[node]["parent"], nodes, bins)
    goes_left = np.unpackbits(parent["left_bins"].view(np.uint8), bitorder="little")[bins[parent["column"], rows]]
    return rows[goes_left == (node == parent["left"])]


def test_built_and_subtracted_histograms_equal_direct_sums(device, monkeypatch):
    checked = []

    def look(workspace, batch):
        level = batch.level
        if level.is_last or not level.depth:
            return
        block, layout = workspace.blocks[0], workspace.layout.stored
        tree, nodes = (
            to_host(workspace.tree).view(records.TREE).ravel()[0],
            to_host(workspace.nodes).view(records.NODE).ravel(),
        )
        pairs = to_host(block.gradients[level.output])
        if device == "cpu":
            pairs = pairs.view(np.int32)
        else:
            pairs = np.maximum(np.rint(pairs * [tree["gradient_scale"], tree["hessian_scale"]]), [-np.inf, 1])
        bins = to_host(block.bins.by_column)[to_host(workspace.layout.locations) >> 8]
        for node in range(tree["level_first"], tree["level_first"] + tree["level_size"]):
            rows = rows_of(node, nodes, bins)
            indexes = (bins[:, rows] + to_host(layout.bin_offsets)[:, None]).ravel()
            direct = [
                np.bincount(indexes, np.tile(amounts, len(layout.columns)), layout.total_bins)
                for amounts in (*pairs[rows].T, np.ones(len(rows)))
            ]
            found = to_host(workspace.histograms[int(nodes[node]["histogram"])])
            assert np.array_equal([found[0, :, 0], found[0, :, 1], found[1, :, 0]], direct)
            checked.append(node)

    spy_after(monkeypatch, device, "choose_splits", look)
    table, arguments = PARITY_CASES["counted rows"]
    train(table, **arguments, device=device)
    assert len(checked) > 100


@pytest.mark.parametrize(
    "case",
    [
        "logistic",
        "no depth limit",
        "leaf-wise",
        "oblivious, rebuilt",
        "packed and drawn",
        "sparse",
        "saturated logistic",
        "subnormal gradients",
    ],
)
def test_the_cached_margins_are_the_models_predictions(case, device, monkeypatch):
    cached = []
    spy_after(monkeypatch, device, "add_tree", lambda _, block, __: cached.append(to_host(block.margins).copy()))
    table, arguments = PARITY_CASES[case]
    # A training row's statistics are not those that it is scored with.
    booster = train(table, **arguments, category_encoding="sets", device=device)
    for rounds in (1, booster.num_trees):
        assert np.array_equal(cached[rounds - 1][0], booster.predict(table, output="margin", num_trees=rounds))


def test_probabilities_are_accurate_and_never_zero(device):
    margins = np.concatenate([np.linspace(-59, 59, 100_001), [-3e38, 3e38]]).astype(np.float32)[:, None]
    with open_backend(device, 1) as backend:
        logistic = to_host(backend.probabilities(backend.to_device(margins)))
        softmax = to_host(backend.probabilities(backend.to_device(np.hstack([margins, 0 * margins]))))
    exact = 1 / (1 + np.exp(-margins[:-2, 0].astype(np.float64)))
    for found in (logistic[:, 0], softmax[:, 0]):
        assert np.abs(found[:-2] / exact - 1).max() < 4e-7
        assert 0 < found[-2] < 1e-25 and found[-1] == 1
