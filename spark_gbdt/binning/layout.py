"""Maps features to columns of bins, and arranges the columns in the bytes of a row and in a histogram.

A column has at most 256 bins, so a feature may take several columns. Columns with few bins may share a byte.
"""

from dataclasses import replace

import numpy as np

from spark_gbdt.backends.bins import BinLayout, ColumnFacts, ColumnLayout, row_bytes
from spark_gbdt.backends.records import BINS, COLUMNS_PER_SLOT, NARROW_BINS
from spark_gbdt.backends.traits import DeviceTraits
from spark_gbdt.dataset.load import Dataset
from spark_gbdt.utils.arrays import running_sums
from spark_gbdt.utils.limits import MAX_COLUMNS, check_limit
from spark_gbdt.utils.sparse import SPARSE_SHARE, FeatureCounts

_CUTS_PER_COLUMN = BINS - 2
_WIDTHS = (8, 4, 2)  # the possible numbers of bits for a stored bin index
_MIN_NARROW = 64  # with fewer narrow columns, a separate kernel for them is not worthwhile


def lay_out(
    dataset: Dataset,
    cuts: dict[int, np.ndarray],
    value_counts: FeatureCounts,
    missing_as_zero: np.ndarray,
    local_rows: int,
    traits: DeviceTraits,
) -> BinLayout:
    """Build the bin layout, on the host, from the numeric features' cuts and the categorical features' encodings.

    `value_counts` has each feature's number of non-zero rows, and `missing_as_zero` lists the features in which a
    missing value goes the way of 0. `local_rows` is this worker's row count.
    """
    # A feature that cannot split takes no column, and is never sampled.
    splittable = [feature for feature, categorical in dataset.categories.items() if categorical.column_codes]
    useful = sorted([*cuts, *splittable]) or [0]
    columns = [(feature, edges) for feature in useful for edges in _split_into_columns(dataset, cuts, feature)]
    remedy = "Use fewer features, or no more than 255 bins."
    check_limit("The features take {} columns of bins", len(columns), MAX_COLUMNS, remedy)
    features = np.array([feature for feature, _ in columns], np.int32)
    bin_counts = np.array([len(edges) + 1 for _, edges in columns], np.int32)
    edge_offsets = running_sums(bin_counts)[:-1].astype(np.int32)
    edges = np.concatenate([np.append(column_edges, np.nan) for _, column_edges in columns]).astype(np.float32)

    counts = value_counts[features]
    is_dense = (counts >= SPARSE_SHARE * sum(dataset.rows)) | (not dataset.is_sparse)
    is_dense[counts.argmax()] = True  # a node's totals are read from a dense column
    is_categorical = np.isin(features, list(dataset.schema.categories)).astype(np.uint8)
    sampling_units, positions = np.unique(_assign_sampling_units(dataset, features), return_inverse=True)
    first_statistic = int(features.searchsorted(dataset.first_statistic))
    facts = ColumnFacts(len(sampling_units), first_statistic, positions, bin_counts, is_categorical, is_dense, counts)
    stored = arrange_columns(facts, positions)
    saved_bytes = row_bytes(int(is_dense.sum())) - row_bytes(stored.byte_slots)
    if stored.is_packed and local_rows * saved_bytes < traits.min_bytes_saved_by_packing:
        facts = replace(facts, may_pack=False)
        stored = arrange_columns(facts, positions)
    remedy = "Use fewer features or bins, or train on the CPU."
    check_limit("On a GPU, a row's dense columns would take {} bytes", stored.byte_slots, traits.max_row_bytes, remedy)
    return BinLayout(
        facts=facts,
        stored=stored,
        features=features,
        is_categorical=is_categorical,
        bin_counts=bin_counts,
        edges=edges,
        edge_offsets=edge_offsets,
        locations=_encode_locations(stored),
        # The bin of 0 is the number of edges up to 0. That holds for categories too, as no code is negative.
        zero_bins=np.add.reduceat(edges <= 0, edge_offsets, dtype=np.uint8),
        missing_as_zero=np.isin(features, missing_as_zero),
    )


def _assign_sampling_units(dataset: Dataset, features: np.ndarray) -> np.ndarray:
    """Return for each of `features` the unit in which column sampling selects it.

    All features of one target statistic form one unit, since an ID column would otherwise crowd out other features.
    A feature's spare sets belong to that unit too, since a tree uses either them or the statistic.
    """
    first = dataset.first_statistic
    ends = first + np.cumsum([len(statistic.values) for statistic in dataset.statistics], dtype=np.int64)
    units = np.where(features < first, features, first + ends.searchsorted(features, "right"))
    for number, statistic in enumerate(dataset.statistics):
        if len(statistic.features) == 1 and dataset.categories[statistic.features[0]].has_spare_sets:
            units[features == statistic.features[0]] = first + number
    return units


def _split_into_columns(dataset: Dataset, cuts: dict[int, np.ndarray], feature: int) -> list[np.ndarray]:
    """Return the bin edges of each of a feature's columns.

    A numeric feature takes one column for every 254 cuts. A categorical one has the columns of its encoding.
    """
    if feature not in dataset.categories:
        feature_cuts = cuts.get(feature, np.empty(0))
        # The first edge lies below every value, so that bin 0 is left for missing ones.
        firsts = range(0, max(len(feature_cuts), 1), _CUTS_PER_COLUMN)
        return [np.concatenate([[-np.inf], feature_cuts[first : first + _CUTS_PER_COLUMN]]) for first in firsts]
    return dataset.categories[feature].column_codes or [np.empty(0)]


def arrange_columns(facts: ColumnFacts, positions: np.ndarray) -> ColumnLayout:
    """Lay out the selected columns in the bytes of a row and in a histogram.

    `positions` has for each column the index of its feature among the tree's features, or -1 to leave it out.
    """
    is_chosen = positions >= 0
    if not (is_chosen & facts.is_dense).any():
        # Node totals need a dense column; its position of -1 keeps it from splitting.
        is_chosen[facts.is_dense.argmax()] = True
    columns = np.flatnonzero(is_chosen)
    bins, is_dense, is_categorical = facts.bin_counts[columns], facts.is_dense[columns], facts.is_categorical[columns]
    slot_columns, slot_bits = _assign_byte_slots(columns[is_dense], bins[is_dense], facts.may_pack)
    sparse = columns[~is_dense]
    stored = np.concatenate([slot_columns, sparse])
    # Even offsets start every column on a 32-byte boundary.
    offsets = running_sums(np.where(stored >= 0, (facts.bin_counts[stored] + 1) & ~1, 0))
    bin_offsets = np.full(len(positions) + 1, -1)
    bin_offsets[stored] = offsets[:-1]
    is_narrow = (bins <= NARROW_BINS) & (is_categorical == 0)
    is_narrow &= is_narrow.sum() >= _MIN_NARROW
    arrays = {
        "columns": columns,
        "positions": positions[columns],
        "narrow": np.flatnonzero(is_narrow),
        "broad": np.flatnonzero(~is_narrow),
        "categorical": np.flatnonzero(is_categorical),
        "bin_offsets": bin_offsets[:-1],
        "slot_columns": slot_columns,
        "slot_bits": slot_bits,
        "dense_offsets": offsets[: len(slot_columns) + 1],
        "sparse_columns": sparse,
    }
    return ColumnLayout(
        **{name: array.astype(np.int32) for name, array in arrays.items()},
        total_bins=int(offsets[-1]),
        max_bins=int(bins.max()),
        is_packed=bool(slot_bits[-1] < 8),
        sparse_work=running_sums(facts.value_counts[sparse] + facts.bin_counts[sparse]),
    )


def _encode_locations(selection: ColumnLayout) -> np.ndarray:
    """Return where each column's bin is in a row: 256 x byte slot + 16 x bits + shift, or -1 if it has no slot."""
    entries = np.flatnonzero(selection.slot_columns >= 0)
    byte_slots, members = np.divmod(entries, COLUMNS_PER_SLOT)
    encoded, bits = np.full(len(selection.bin_offsets), -1, np.int32), selection.slot_bits[byte_slots]
    encoded[selection.slot_columns[entries]] = (byte_slots << 8) | (bits << 4) | (members * bits)
    return encoded


def _assign_byte_slots(columns: np.ndarray, bins: np.ndarray, may_pack: bool) -> tuple[np.ndarray, np.ndarray]:
    """Assign dense columns to byte slots. Columns share a byte only if that shortens the padded row.

    Return the columns of each slot (COLUMNS_PER_SLOT entries, padded with -1), and each slot's bits per column.
    """
    bits = np.where(bins > 16, 8, np.where(bins > 4, 4, 2))
    by_width = {width: columns[bits == width] for width in _WIDTHS}
    packed_slots = sum(-(-len(members) * width // 8) for width, members in by_width.items())
    if not may_pack or row_bytes(packed_slots) == row_bytes(len(columns)):
        by_width = {8: np.concatenate(list(by_width.values()))}
    tables, widths = [], []
    for width, members in by_width.items():
        table = np.full((-(-len(members) * width // 8), COLUMNS_PER_SLOT), -1)
        table[np.divmod(np.arange(len(members)), 8 // width)] = members
        tables.append(table.ravel())
        widths.append(np.full(len(table), width))
    return np.concatenate(tables), np.concatenate(widths)
