"""Tables with copied rows or real clusters beside LightGBM: the test score with and without ids and categories."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt import train

Columns = dict[str, np.ndarray]
Copier = Callable[[Columns, np.random.Generator], Columns]
_NUMBERS, _COPIES, _NEIGHBOURS = [f"x{number}" for number in range(5)], 5, 5
_CATEGORIES = {"branch": 12, "device": 40, "town": 150, "shop": 1000}  # with their numbers of values


def draw_rows(rows: int, task: str, random: np.random.Generator) -> Columns:
    """Draw rows whose label depends on the numbers alone. About a tenth have the label 1, or a label above 3."""
    numbers = random.normal(size=(len(_NUMBERS), rows))
    signal = 1.2 * numbers[0] + 0.8 * numbers[1] * numbers[2] + np.abs(numbers[3]) - 0.8 + random.logistic(size=rows)
    labels = {"binary": signal > 3, "multiclass": np.digitize(signal, [-3, 3]), "regression": signal}
    columns = dict(zip(_NUMBERS, numbers, strict=True)) | {"id": random.integers(0, 2**62, rows).astype(str)}
    columns |= {name: random.integers(0, values, rows).astype(str) for name, values in _CATEGORIES.items()}
    return columns | {"label": labels[task].astype(float), "is_rare": signal > 3}


def _repeat(columns: Columns, counts: np.ndarray) -> tuple[Columns, np.ndarray]:
    """Return the rows, each as often as `counts` says, and the row that each came from, or -1 for the first of each."""
    sources = np.repeat(np.arange(len(counts)), counts)
    repeated = {name: values[sources] for name, values in columns.items()}
    return repeated, np.where(np.diff(sources, prepend=-1), -1, sources)


def copy_exactly(columns: Columns, random: np.random.Generator) -> Columns:
    return _repeat(columns, np.where(columns["is_rare"], _COPIES, 1))[0]


def copy_at_random(columns: Columns, random: np.random.Generator) -> Columns:
    """Add copies that are drawn with replacement, so that their numbers vary."""
    return _repeat(columns, np.where(columns["is_rare"], 1 + random.poisson(_COPIES - 1, len(columns["label"])), 1))[0]


def copy_with_row_ids(columns: Columns, random: np.random.Generator) -> Columns:
    return _add_row_ids(copy_exactly(columns, random), random)


def _add_row_ids(columns: Columns, random: np.random.Generator) -> Columns:
    rows = len(columns["label"])
    return columns | {"row": random.random(rows), "uuid": random.integers(0, 2**62, rows).astype(str)}


def _list_numbers(columns: Columns) -> list[str]:
    return [name for name in _NUMBERS if name in columns]


def with_one_number(copy: Copier) -> Copier:
    """Return a way to copy rows that first drops all numbers but one."""
    return lambda columns, random: copy({name: columns[name] for name in columns if name not in _NUMBERS[1:]}, random)


def jitter(columns: Columns, random: np.random.Generator, is_even: bool = True) -> Columns:
    """Add copies with noise. Unless it `is_even`, they are drawn with replacement, so that their numbers vary."""
    copies = _COPIES if is_even else 1 + random.poisson(_COPIES - 1, len(columns["label"]))
    copied, sources = _repeat(columns, np.where(columns["is_rare"], copies, 1))
    noise = {name: random.normal(0, 0.05, len(sources)) * (sources >= 0) for name in _list_numbers(columns)}
    return copied | {name: copied[name] + noise[name] for name in noise}


def interpolate(columns: Columns, random: np.random.Generator, borrows: bool = False, copies: int = _COPIES) -> Columns:
    """Move each copy towards a neighbour, as SMOTE does. If it `borrows`, the neighbours vote on its categories."""
    copied, sources = _repeat(columns, np.where(columns["is_rare"], copies, 1))
    numbers, rare = (
        np.column_stack([columns[name] for name in _list_numbers(columns)]),
        np.flatnonzero(columns["is_rare"]),
    )
    distances = ((numbers[rare, None] - numbers[rare]) ** 2).sum(axis=2)
    made = np.flatnonzero(sources >= 0)
    neighbours = rare[distances.argsort(axis=1)[:, 1 : _NEIGHBOURS + 1]][rare.searchsorted(sources[made])]
    partners, steps = (
        neighbours[np.arange(len(made)), random.integers(0, _NEIGHBOURS, len(made))],
        random.random(len(made)),
    )
    for name in _list_numbers(columns):
        copied[name][made] += steps * (columns[name][partners] - copied[name][made])
    for name in ["id", *_CATEGORIES] if borrows else []:
        values = columns[name][neighbours]
        votes = (values[:, :, None] == values[:, None]).sum(axis=2) + random.random(values.shape)
        copied[name][made] = values[np.arange(len(made)), votes.argmax(axis=1)]
    return copied


def interpolate_rounded(columns: Columns, random: np.random.Generator) -> Columns:
    """Apply SMOTE-NC to rows in which two of the numbers have only two decimals, as amounts and measurements do."""
    return interpolate(columns | {name: columns[name].round(2) for name in _NUMBERS[:2]}, random, borrows=True)


def interpolate_on_grid(columns: Columns, random: np.random.Generator) -> Columns:
    """Apply SMOTE-NC to numbers that count sixteenths, and round the new rows' numbers likewise."""

    def round_numbers(rows: Columns) -> Columns:
        return rows | {name: (rows[name] * 16).round() / 16 for name in _NUMBERS}

    return round_numbers(interpolate(round_numbers(columns), random, borrows=True))


def double_whole_numbers(columns: Columns, random: np.random.Generator) -> Columns:
    """Double the rare class with SMOTE-NC in numbers that count sixteenths, and round down as integer columns do."""

    def round_down(rows: Columns) -> Columns:
        return rows | {name: np.floor(rows[name] * 16) / 16 for name in _NUMBERS}

    return round_down(interpolate(round_down(columns), random, borrows=True, copies=2))


def join(columns: Columns, random: np.random.Generator) -> Columns:
    """Join each row to its one to eight items, which have a product and a price."""
    return _add_items(_repeat(columns, random.integers(1, 9, len(columns["label"])))[0], random)


def _add_items(columns: Columns, random: np.random.Generator) -> Columns:
    rows = len(columns["label"])
    return columns | {"product": random.integers(0, 300, rows).astype(str), "price": random.exponential(size=rows)}


_ALL = ["id", *_CATEGORIES]
# Each table has a task, a way to copy rows, and its meaningless columns.
TABLES: dict[str, tuple[str, Copier, list[str]]] = {
    "exact copies": ("binary", copy_exactly, _ALL),
    "copies with row ids": ("binary", copy_with_row_ids, [*_ALL, "row", "uuid"]),
    "copies, no id": ("binary", copy_exactly, list(_CATEGORIES)),
    "jitter": ("binary", jitter, _ALL),
    "jitter, uneven": ("binary", partial(jitter, is_even=False), _ALL),
    "jitter, one category": ("binary", jitter, ["shop"]),
    "jitter, one number": ("binary", with_one_number(jitter), ["town"]),
    "jitter, one number, 40 values": ("binary", with_one_number(jitter), ["device"]),
    "SMOTE": ("binary", interpolate, _ALL),
    "SMOTE-NC": ("binary", partial(interpolate, borrows=True), _ALL),
    "SMOTE-NC, no id": ("binary", partial(interpolate, borrows=True), list(_CATEGORIES)),
    "SMOTE-NC, one category": ("binary", partial(interpolate, borrows=True), ["town"]),
    "SMOTE-NC, small categories": ("binary", partial(interpolate, borrows=True), ["branch", "device"]),
    "SMOTE-NC, rounded again": ("binary", interpolate_on_grid, list(_CATEGORIES)),
    "SMOTE-NC, rounded": ("binary", interpolate_rounded, list(_CATEGORIES)),
    "SMOTE-NC, one number": ("binary", with_one_number(partial(interpolate, borrows=True)), list(_CATEGORIES)),
    "SMOTE-NC, doubled": ("binary", double_whole_numbers, list(_CATEGORIES)),
    "join": ("binary", join, [*_ALL, "product", "price"]),
    "three classes": ("multiclass", copy_exactly, _ALL),
    "regression": ("regression", jitter, _ALL),
}


@dataclass(frozen=True)
class RealClusters:
    """A table whose rows with label 1 come in clusters, which have their own numbers and categories, and new rows."""

    categories: tuple[str, ...]
    numbers: int = len(_NUMBERS)
    spread: float = 0.1  # the standard deviation of a number in a cluster
    share: float = 1.0  # of the rows with label 1, which are in clusters
    loyalty: float = 1.0  # the share of a cluster's rows that have one of its values in a category
    favourites: int = 1  # the number of those values
    is_undersampled: bool = True  # to as many rows with label 0 as with label 1
    copy: Copier | None = None  # how the rows with label 1 are oversampled instead

    def draw(self, rows: int, test_rows: int, random: np.random.Generator) -> tuple[pa.Table, pa.Table]:
        """Return training rows and new rows from the same clusters, which have about eight training rows each."""
        columns, clusters = draw_rows(rows + test_rows, "binary", random), int(self.share * rows / 80)
        centres, numbers = draw_rows(clusters * self.favourites, "binary", random), _NUMBERS[: self.numbers]
        members = np.flatnonzero(columns["is_rare"] & (random.random(rows + test_rows) < self.share))
        owners = random.integers(0, clusters, len(members))
        for name in numbers:
            columns[name][members] = centres[name][owners] + random.normal(0, self.spread, len(members))
        for name in self.categories:
            values = centres[name][owners + clusters * random.integers(0, self.favourites, len(members))]
            columns[name][members] = np.where(
                random.random(len(members)) < self.loyalty, values, columns[name][members]
            )
        names = [*numbers, *self.categories, "label"]
        table = pa.table({name: columns[name] for name in names})
        if self.copy:
            copied = self.copy({name: columns[name][:rows] for name in [*names, *_ALL, "is_rare"]}, random)
            return pa.table({name: copied[name] for name in names}), table[rows:]
        rare, common = (np.flatnonzero(columns["label"][:rows] == label) for label in (1, 0))
        return table.take(np.append(rare, common[: len(rare)] if self.is_undersampled else common)), table[rows:]


REAL_TABLES = {
    "real cards": RealClusters(("shop", "device"), spread=0.3, is_undersampled=False),
    "real cards with an id": RealClusters(("id", "town"), numbers=2, spread=0.3, loyalty=0.8),
    "real rings": RealClusters(("shop", "town", "device"), spread=0.3, favourites=3),
    "real rings, one category": RealClusters(("shop",), numbers=1, spread=0.05, share=0.85),
    "real bursts, one number": RealClusters(("town",), numbers=1, spread=0.02),
    "real repeated amounts": RealClusters(("town",), numbers=1, spread=0, share=0.85, is_undersampled=False),
    "real bursts, SMOTE-NC": RealClusters(("town",), numbers=3, copy=partial(interpolate, borrows=True)),
    "real rings, copied": RealClusters(("id", "town", "device"), 2, 0.03, 0.85, favourites=3, copy=copy_at_random),
}


def make_tables(name: str, rows: int, seed: int, test_rows: int = 20_000) -> tuple[pa.Table, pa.Table]:
    """Return the training rows with their copies, and new rows that have none. Real tables have four times the rows."""
    if name in REAL_TABLES:
        return REAL_TABLES[name].draw(4 * rows, test_rows, np.random.default_rng(seed))
    (task, copy, meaningless), random = TABLES[name], np.random.default_rng(seed)
    training = copy(draw_rows(rows, task, random), random)
    test = _add_items(_add_row_ids(draw_rows(test_rows, task, random), random), random)
    names = [*_list_numbers(training), *meaningless, "label"]
    return pa.table({name: training[name] for name in names}), pa.table({name: test[name] for name in names})


def drop_meaningless(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if name in (*_NUMBERS, "label")])


def score(task: str, labels: np.ndarray, predictions: np.ndarray) -> float:
    """Return the AUC, which for several classes is the mean of each against the rest, or for regression R squared."""
    from sklearn.metrics import r2_score, roc_auc_score

    if task == "regression":
        return float(r2_score(labels, predictions))
    return float(roc_auc_score(labels, predictions, multi_class="ovr"))


def fit_spark_gbdt(task: str, table: pa.Table, test: pa.Table, **settings: Any) -> np.ndarray:
    objective = {"binary": "logistic", "multiclass": "softmax", "regression": "squared"}[task]
    return train(table, "label", objective=objective, **settings).predict(test)


def fit_lightgbm(task: str, table: pa.Table, test: pa.Table, num_threads: int) -> np.ndarray:
    import lightgbm

    frames = [part.drop_columns("label").to_pandas(strings_to_categorical=True) for part in (table, test)]
    settings = {"objective": task, "num_class": 3 if task == "multiclass" else 1, "num_threads": num_threads}
    model = lightgbm.train(settings | {"verbose": -1}, lightgbm.Dataset(frames[0], table["label"].to_numpy()))
    return np.asarray(model.predict(frames[1], num_threads=num_threads))


def main() -> None:
    libraries = {"spark_gbdt": fit_spark_gbdt, "lightgbm": fit_lightgbm}
    parser = argparse.ArgumentParser("python -m benchmarks.oversampling", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=[*TABLES, *REAL_TABLES], default=[*TABLES, *REAL_TABLES])
    parser.add_argument("--libraries", nargs="+", choices=list(libraries), default=list(libraries))
    parser.add_argument("--rows", type=int, default=5000, help="before they are copied")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for name in options.tables:
        task = TABLES[name][0] if name in TABLES else "binary"
        tables = [make_tables(name, options.rows, seed) for seed in range(options.seeds)]
        print(f"{name:30}", end="")
        for library in options.libraries:
            scores = []
            for table, test in tables:
                for parts in ((drop_meaningless(table), drop_meaningless(test)), (table, test)):
                    predictions = libraries[library](task, *parts, num_threads=options.threads)
                    scores.append(score(task, test["label"].to_numpy(), predictions))
            print(f"  {library} {np.mean(scores[::2]):.3f} without, {np.mean(scores[1::2]):.3f} with", end="")
        print(flush=True)


if __name__ == "__main__":
    main()
