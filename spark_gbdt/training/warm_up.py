"""Compiles the kernels of a fit in the background, so that they are ready when its rows are."""

import threading
from collections.abc import Iterable, Iterator

import pyarrow as pa

from spark_gbdt.backends.devices import Backend, open_backend
from spark_gbdt.backends.expected_work import ExpectedWork, start_early
from spark_gbdt.dataset.raw_rows import RawRows
from spark_gbdt.features.encoders.categorical import CategoricalEncoder
from spark_gbdt.training.resolve import FitConfig


def start_warm_up(
    config: FitConfig, schema: pa.Schema | None, device: str, threads: int, gpu: int | None = None
) -> threading.Thread:
    """Open the device and start compiling on another thread, which is returned at once and need not be joined.

    `schema` has the input's columns, and the last three arguments are those of `open_backend`. It is safe to call this
    again, and while a fit runs. A failure is only logged, because the fit meets it again and reports it.
    """
    work = expect_work(config, schema)

    def warm_up() -> None:
        with open_backend(device, threads, gpu) as backend:
            backend.warm_up(work)

    return start_early("warm-up", warm_up)


def warm_up_while_reading(source: Iterable[RawRows], config: FitConfig, backend: Backend) -> Iterator[RawRows]:
    """Start compiling now, and return the batches. Reading the first starts whatever else its columns need."""
    assumed, is_first = expect_work(config, None), True
    backend.warm_up(assumed)

    def inspect(rows: RawRows) -> RawRows:
        nonlocal is_first
        if is_first and rows.table is not None and (work := expect_work(config, rows.table.schema)) != assumed:
            backend.warm_up(work)
        is_first = False
        return rows

    return map(inspect, source)


def expect_work(config: FitConfig, schema: pa.Schema | None) -> ExpectedWork:
    """Describe a fit for `Backend.warm_up`. Without a `schema`, only the declared categories are known."""
    roles, settings = config.roles, config.settings
    features = set(roles.features)
    has_strings = any(field.name in features and CategoricalEncoder.accepts(field.type) for field in schema or ())
    return ExpectedWork(
        settings,
        roles.task,
        has_categories=has_strings or bool(roles.categorical),
        has_weights=roles.weight is not None or settings.class_weights is not None,
        has_validation=roles.validation is not None,
        is_automatic=config.is_automatic,
    )
