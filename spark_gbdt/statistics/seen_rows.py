"""Keeps a refit from reading its rows' own labels in the statistics that the model has stored.

A model does not record which rows it was trained on, but their labels show it. What a statistic of other rows leaves
unexplained is shared by the rows of a value. If it includes those very rows, their residuals cancel instead.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from spark_gbdt.backends.devices import Backend
from spark_gbdt.collective.base import Collective
from spark_gbdt.dataset.batches import EncodedRows
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.features.target_statistics import Statistic, combine_keys, count_derived_features
from spark_gbdt.params.settings import Settings
from spark_gbdt.statistics.builder import OrderedStatisticsBuilder
from spark_gbdt.statistics.copy_tables import find_telltale_tables, limit_trust
from spark_gbdt.statistics.training_rows import allocate, append_columns, collect_rows, find_copies
from spark_gbdt.utils.arrays import add_in_order, copy_into
from spark_gbdt.utils.memory import SpillFolder

_MIN_DEVIATIONS = 3.0
_MAX_TESTED = 3  # of a statistic's features, which would all tell the same


def encode_seen_rows(
    dataset: Dataset,
    stored: Sequence[Statistic],
    settings: Settings,
    spill_folder: SpillFolder,
    backend: Backend,
    collective: Collective,
    without_offset: Callable[[EncodedRows], EncodedRows],
) -> list[EncodedRows] | None:
    """Return the training batches with ordered statistics of their own in place of the `stored` ones.

    Return None if the stored ones do not contain these rows' labels, since those are what scoring will use.
    """
    features = sorted({feature for statistic in stored for feature in statistic.features})
    rows = collect_rows(dataset, features, settings.seed, spill_folder, backend, collective, without_offset)
    rows = find_copies(rows, dataset, backend, collective)
    sample = rows.sample.drop_copies()
    outcomes = list(rows.outcomes.of(sample.labels))
    keys = (combine_keys(sample.codes[feature] for feature in statistic.features) for statistic in stored)
    if not any(_contains_labels(item.look_up(sample.codes), next(keys), outcomes) for item in stored):
        return None

    local_rows, first = len(rows.local.keys), 0
    table = allocate((1, rows.outcomes.features_per_table, local_rows), np.float32, spill_folder, backend)
    columns = allocate((count_derived_features(stored), local_rows), np.float32, spill_folder, backend)
    builder = OrderedStatisticsBuilder(dataset, rows, settings, backend, collective)
    for statistic in stored:
        (fresh,) = builder.build([statistic.features], settings.max_combination_entries, table)
        if find_telltale_tables([statistic.features], rows):
            limit_trust(table[0], statistic.features, rows)
        candidates = fresh.look_up(sample.codes).astype(np.float64)
        # The model keeps only the features that its trees use. With these rows in common, each has one close match.
        for values in statistic.look_up(sample.codes):
            copy_into(columns[first], table[0, int(((candidates - values) ** 2).cumsum(axis=1)[:, -1].argmin())])
            first += 1
    return append_columns(dataset.training, columns, backend)


def _contains_labels(features: np.ndarray, keys: np.ndarray, outcomes: list[np.ndarray]) -> bool:
    """Tell whether a statistic's features, (features, rows), leave residuals that cancel among rows with one key."""
    _, firsts, values, rows = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    tested = np.flatnonzero((rows > 1) & features[:, firsts].any(axis=0))
    if len(tested) < 2:
        return False
    sums, squares = ([np.bincount(values, item**power)[tested] for item in outcomes] for power in (1, 2))
    rows, total_rows = rows[tested], int(rows[tested].sum())
    for feature in features[:_MAX_TESTED, firsts[tested]].astype(np.float64):
        feature -= add_in_order(rows * feature) / total_rows
        spread = add_in_order(rows * feature**2)
        products = [add_in_order(feature * item) for item in sums]
        best = int(np.argmax(products))  # the outcome that this feature is a mean of
        fitted = add_in_order(sums[best]) / total_rows + feature * (products[best] / spread if spread else 0.0)
        residual_squares = squares[best] - 2 * fitted * sums[best] + rows * fitted**2
        pair_products = ((sums[best] - rows * fitted) ** 2 - residual_squares) / (rows - 1)
        deviation = add_in_order(residual_squares) / total_rows * math.sqrt(add_in_order(2 * rows / (rows - 1)))
        if add_in_order(pair_products) < -_MIN_DEVIATIONS * deviation < 0:
            return True
    return False
