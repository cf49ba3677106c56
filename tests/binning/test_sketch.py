import numpy as np
import pyarrow as pa
import pytest

from spark_gbdt.backends.devices import open_backend
from spark_gbdt.binning.sketch import find_cuts
from spark_gbdt.binning.sparse_cuts import count_values
from spark_gbdt.collective.base import SingleProcess
from spark_gbdt.dataset.load import read_dataset
from spark_gbdt.dataset.raw_rows import rows_of_batches
from spark_gbdt.dataset.spill import SpillStore
from spark_gbdt.features.roles import Roles
from spark_gbdt.params.settings import Settings
from spark_gbdt.utils.memory import SpillFolder

ROWS = 200_000
SHAPES = {
    "normal": lambda random: random.normal(size=ROWS),
    "offset": lambda random: 10_000 + 5 * random.normal(size=ROWS),
    "timestamps": lambda random: 1.7e9 + random.uniform(0, 3e7, ROWS),
    "cauchy": lambda random: random.standard_cauchy(ROWS),
    "sixty decades": lambda random: 10 ** random.uniform(-30, 30, ROWS),
    "two narrow peaks": lambda random: random.choice([-50, 1e-3], ROWS) * (1 + 1e-3 * random.normal(size=ROWS)),
    "pareto": lambda random: random.pareto(0.3, ROWS),
}


def cuts_of(values, weights=None, max_bins=255, device="cpu"):
    table = pa.table({"x": values, "label": np.zeros(len(values))} | ({} if weights is None else {"w": weights}))
    roles = Roles("label", ("x",), weight=None if weights is None else "w")
    with open_backend(device, 2) as backend:
        dataset = read_dataset(
            rows_of_batches(table.to_batches(), roles),
            roles,
            Settings(),
            SpillStore(SpillFolder()),
            backend,
            SingleProcess(),
        )
        by_feature, _ = find_cuts(dataset, count_values(dataset, SingleProcess()), max_bins, backend, SingleProcess())
    cuts = by_feature.get(0, np.empty(0))
    assert len(cuts) < max_bins and np.all(cuts[1:] > cuts[:-1])
    return cuts


def bins_of(values, cuts):
    return np.searchsorted(cuts, np.asarray(values, np.float32), side="right")


def rank_error(values, weights, cuts):
    """How far the cuts are from equal quantiles, as a share of the weight."""
    below = np.cumsum(np.bincount(bins_of(values, cuts), weights))[:-1] / weights.sum()
    return np.abs(below - np.arange(1, len(cuts) + 1) / (len(cuts) + 1)).max()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("max_bins", [2, 16, 255])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.sampled(4)
def test_cuts_are_near_the_exact_quantiles(shape, max_bins, weighted, device):
    random = np.random.default_rng(0)
    values = SHAPES[shape](random).astype(np.float32)
    weights = random.exponential(size=ROWS) * (1 + 5 * (values > np.median(values))) if weighted else None
    cuts = cuts_of(values, weights, max_bins, device)
    error = rank_error(values, weights if weighted else np.ones(ROWS), cuts)
    print(f"rank error x max_bins {error * max_bins:.3f}")
    assert len(cuts) == max_bins - 1
    assert error <= 1 / (4 * max_bins)


@pytest.mark.parametrize(
    "distinct",
    [
        np.arange(255),
        (np.float32(1e4).view(np.int32) + np.arange(255, dtype=np.int32)).view(np.float32),
        np.concatenate([-(2.0 ** np.arange(-126, 0)), [0], 2.0 ** np.arange(0, 126), [np.inf, -np.inf]]),
    ],
    ids=["integers", "neighbouring floats", "all magnitudes"],
)
def test_few_values_get_a_bin_each_however_rare(distinct, device):
    values = np.concatenate([distinct, np.full(ROWS, distinct[7]), [np.nan]]).astype(np.float32)
    weights = np.where(np.arange(len(values)) < 255, 1e-25, 1e10)
    for chosen in (None, weights):
        assert sorted(bins_of(distinct, cuts_of(values, chosen, device=device))) == list(range(255))


def test_heavy_values_get_their_own_bins_and_the_rest_share_the_others(device):
    random = np.random.default_rng(1)
    light = random.normal(size=40_000).astype(np.float32)
    heavy = np.float32([-1.25, 0, 0.7001])
    values = np.concatenate([light, np.repeat(heavy, [3000, 150_000, 900])])
    cuts = cuts_of(values, device=device)
    assert len(cuts) == 254
    assert not np.isin(bins_of(light, cuts), bins_of(heavy, cuts)).any()
    for low, high in zip([-np.inf, *heavy], [*heavy, np.inf], strict=True):
        stretch = light[(light > low) & (light < high)]
        inner = cuts[(cuts > stretch.min()) & (cuts <= stretch.max())]
        assert len(inner) + 1 == pytest.approx(252 * len(stretch) / len(light), abs=2)
        assert rank_error(stretch, np.ones(len(stretch)), inner) * len(stretch) <= len(light) / (4 * 255)


def test_a_few_heavy_weights_leave_the_other_rows_their_bins():
    values = np.random.default_rng(2).normal(size=50_000)
    cuts = cuts_of(values, np.where(np.arange(50_000) < 10, 1e6, 1))
    assert np.bincount(bins_of(values, cuts)).max() < 1.5 * 50_000 / 245


def test_more_heavy_values_than_can_be_set_apart():
    values = np.repeat(np.arange(400), np.tile([1, 500], 200))
    assert np.bincount(bins_of(values, cuts_of(values))).max() <= 2 * len(values) / 255 + 500


def test_zeros_and_subnormals_are_one_value(device):
    cuts = cuts_of(np.float32([-1, -1e-40, -0.0, 0, 1e-40, 1]), device=device)
    assert cuts.tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("values", [[np.nan] * 3, [4.0] * 3, [4, np.nan]])
def test_a_column_with_nothing_to_cut(values):
    assert len(cuts_of(np.float32(values))) == 0
