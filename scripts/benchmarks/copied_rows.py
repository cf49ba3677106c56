"""Generated rows, and the ways in which oversampling and joins copy them."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

Columns = dict[str, np.ndarray]
Copier = Callable[[Columns, np.random.Generator], Columns]
NUMBERS, _COPIES, _NEIGHBOURS = [f"x{number}" for number in range(5)], 5, 5
CATEGORIES = {"branch": 12, "device": 40, "town": 150, "shop": 1000}  # with their numbers of values


def draw_rows(rows: int, task: str, random: np.random.Generator) -> Columns:
    """Draw rows whose label depends on the numbers alone. About a tenth have the label 1, or a label above 3."""
    numbers = random.normal(size=(len(NUMBERS), rows))
    signal = 1.2 * numbers[0] + 0.8 * numbers[1] * numbers[2] + np.abs(numbers[3]) - 0.8 + random.logistic(size=rows)
    labels = {"binary": signal > 3, "multiclass": np.digitize(signal, [-3, 3]), "regression": signal}
    columns = dict(zip(NUMBERS, numbers, strict=True)) | {"id": random.integers(0, 2**62, rows).astype(str)}
    columns |= {name: random.integers(0, values, rows).astype(str) for name, values in CATEGORIES.items()}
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
    return add_row_ids(copy_exactly(columns, random), random)


def add_row_ids(columns: Columns, random: np.random.Generator) -> Columns:
    rows = len(columns["label"])
    return columns | {"row": random.random(rows), "uuid": random.integers(0, 2**62, rows).astype(str)}


def list_numbers(columns: Columns) -> list[str]:
    return [name for name in NUMBERS if name in columns]


def with_one_number(copy: Copier) -> Copier:
    """Return a way to copy rows that first drops all numbers but one."""
    return lambda columns, random: copy({name: columns[name] for name in columns if name not in NUMBERS[1:]}, random)


def jitter(columns: Columns, random: np.random.Generator, is_even: bool = True) -> Columns:
    """Add copies with noise. Unless it `is_even`, they are drawn with replacement, so that their numbers vary."""
    copies = _COPIES if is_even else 1 + random.poisson(_COPIES - 1, len(columns["label"]))
    copied, sources = _repeat(columns, np.where(columns["is_rare"], copies, 1))
    noise = {name: random.normal(0, 0.05, len(sources)) * (sources >= 0) for name in list_numbers(columns)}
    return copied | {name: copied[name] + noise[name] for name in noise}


def interpolate(columns: Columns, random: np.random.Generator, borrows: bool = False, copies: int = _COPIES) -> Columns:
    """Move each copy towards a neighbour, as SMOTE does. If it `borrows`, the neighbours vote on its categories."""
    copied, sources = _repeat(columns, np.where(columns["is_rare"], copies, 1))
    numbers, rare = (
        np.column_stack([columns[name] for name in list_numbers(columns)]),
        np.flatnonzero(columns["is_rare"]),
    )
    distances = ((numbers[rare, None] - numbers[rare]) ** 2).sum(axis=2)
    made = np.flatnonzero(sources >= 0)
    neighbours = rare[distances.argsort(axis=1)[:, 1 : _NEIGHBOURS + 1]][rare.searchsorted(sources[made])]
    partners, steps = (
        neighbours[np.arange(len(made)), random.integers(0, _NEIGHBOURS, len(made))],
        random.random(len(made)),
    )
    for name in list_numbers(columns):
        copied[name][made] += steps * (columns[name][partners] - copied[name][made])
    for name in ["id", *CATEGORIES] if borrows else []:
        values = columns[name][neighbours]
        votes = (values[:, :, None] == values[:, None]).sum(axis=2) + random.random(values.shape)
        copied[name][made] = values[np.arange(len(made)), votes.argmax(axis=1)]
    return copied


def interpolate_rounded(columns: Columns, random: np.random.Generator) -> Columns:
    """Apply SMOTE-NC to rows in which two of the numbers have only two decimals, as amounts and measurements do."""
    return interpolate(columns | {name: columns[name].round(2) for name in NUMBERS[:2]}, random, borrows=True)


def interpolate_on_grid(columns: Columns, random: np.random.Generator) -> Columns:
    """Apply SMOTE-NC to numbers that count sixteenths, and round the new rows' numbers likewise."""

    def round_numbers(rows: Columns) -> Columns:
        return rows | {name: (rows[name] * 16).round() / 16 for name in NUMBERS}

    return round_numbers(interpolate(round_numbers(columns), random, borrows=True))


def double_whole_numbers(columns: Columns, random: np.random.Generator) -> Columns:
    """Double the rare class with SMOTE-NC in numbers that count sixteenths, and round down as integer columns do."""

    def round_down(rows: Columns) -> Columns:
        return rows | {name: np.floor(rows[name] * 16) / 16 for name in NUMBERS}

    return round_down(interpolate(round_down(columns), random, borrows=True, copies=2))


def to_whole_numbers(columns: Columns, count: int) -> Columns:
    """Keep so many numbers, as integers that spread about as far as ages in years do."""
    whole = {name: (columns[name] * 16).round().astype(np.int64) for name in NUMBERS[:count]}
    return whole | {name: values for name, values in columns.items() if name not in NUMBERS}


def balance(columns: Columns, random: np.random.Generator, categories: Sequence[str], mixes: bool = True) -> Columns:
    """Make the classes equal with imbalanced-learn's SMOTENC, which rounds integer columns, or else with duplicates."""
    from imblearn.over_sampling import SMOTENC, RandomOverSampler

    seed = int(random.integers(2**31))
    sampler = SMOTENC(list(categories), random_state=seed) if mixes else RandomOverSampler(random_state=seed)
    frame = pd.DataFrame({name: columns[name] for name in [*list_numbers(columns), *categories]})
    frame, labels = sampler.fit_resample(frame, columns["label"])
    return {name: frame[name].to_numpy() for name in frame} | {"label": labels}


def join(columns: Columns, random: np.random.Generator) -> Columns:
    """Join each row to its one to eight items, which have a product and a price."""
    return add_items(_repeat(columns, random.integers(1, 9, len(columns["label"])))[0], random)


def add_items(columns: Columns, random: np.random.Generator) -> Columns:
    rows = len(columns["label"])
    return columns | {"product": random.integers(0, 300, rows).astype(str), "price": random.exponential(size=rows)}
