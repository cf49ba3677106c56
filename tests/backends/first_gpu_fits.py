"""Runs default fits on the GPU, and prints as JSON what each had to compile. It needs a new process."""

import json
from functools import partial
from importlib import import_module

import numpy as np
import pyarrow as pa

from spark_gbdt import train
from spark_gbdt.backends.cpu.runtime.kernel import Kernel
from tests.backends.compilations import record_compilations
from tests.fitting import fit_shards


def lake_table(rows=4000):
    """Numbers, decimals, strings that are worth combining, and ids."""
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(3, rows)), random.integers(0, [[5], [30], [40], [500]], (4, rows))
    margin = numbers[0] + 3 * random.normal(size=(30, 40))[codes[1], codes[2]] + random.normal(size=500)[codes[3]]
    columns = {f"x{index}": values for index, values in enumerate(numbers)}
    columns |= {f"word{index}": [f"w{code}" for code in values] for index, values in enumerate(codes[:3])}
    columns |= {"id": codes[3], "price": pa.array(random.random(rows).round(2)).cast(pa.decimal128(10, 2))}
    targets = {"amount": margin, "bought": margin > 1, "grade": np.digitize(margin, [-1, 1])}
    table = pa.table(columns | targets | {"weight": random.random(rows) + 0.1, "held": random.random(rows) < 0.2})
    return pa.Table.from_batches(table.to_batches(rows // 3)), list(columns)


def train_in_place(matrix, label, device, **settings):
    xp = import_module("cupy" if device == "cuda" else "numpy")
    return train(xp.asarray(matrix), xp.asarray(label), device=device, **settings)


def list_fits():
    """Each fit's name, with a function from the device to its booster."""
    table, features = lake_table()
    oversampled = pa.concat_tables([table, *[table.filter(table["bought"])] * 3])
    matrix, shards = np.column_stack([table[name] for name in features[:3]]), [table[:2500], table[2500:]]
    for objective, label in {"squared": "amount", "logistic": "bought", "softmax": "grade"}.items():
        settings = {"objective": objective, "max_iter": 2, "max_depth": 3}
        plain = settings | {"label": label, "features": features, "categorical": ["id"]}
        yield objective, partial(train, table, **plain)
        yield f"{objective} with weights", partial(train, table, **plain, weight="weight", validation="held")
        yield f"{objective} with copies", partial(train, oversampled, **plain, validation="held")
        yield f"{objective} of a matrix", partial(train, matrix, table[label].to_numpy(), **settings)
        yield (
            f"{objective} of the device's matrix",
            partial(train_in_place, matrix, table[label].to_numpy(), **settings),
        )
        yield f"{objective} on two workers", lambda device, plain=plain: fit_shards(shards, plain, [device] * 2)[0]


def main():
    report = {}
    Kernel.translate = None  # so that a fit fails if it needs Numba to compile
    for name, fit in list_fits():
        with record_compilations() as compiled:
            fingerprint = fit(device="cuda").fingerprint()
        report[name] = vars(compiled) | {"fingerprint": fingerprint}
    print(json.dumps(report))


if __name__ == "__main__":
    main()
