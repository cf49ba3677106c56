"""Compiles the kernels of a fit in the background, so that they are ready when its rows are."""

import logging
import threading

import pyarrow as pa

from spark_gbdt.backends.devices import open_backend
from spark_gbdt.backends.expected_work import ExpectedWork
from spark_gbdt.features.encoders.categorical import CategoricalEncoder
from spark_gbdt.training.resolve import FitConfig

_log = logging.getLogger("spark_gbdt")


def start_warm_up(
    config: FitConfig, schema: pa.Schema | None, device: str, threads: int, gpu: int | None = None
) -> threading.Thread:
    """Open the device and start compiling on another thread, which is returned at once and need not be joined.

    `schema` has the input's columns, and the last three arguments are those of `open_backend`. It is safe to call this
    again, and while a fit runs. A failure is only logged, because the fit meets it again and reports it.
    """
    work = expect_work(config, schema)

    def warm_up() -> None:
        try:
            with open_backend(device, threads, gpu) as backend:
                backend.warm_up(work)
        except Exception:
            _log.debug("The device could not be warmed up.", exc_info=True)

    thread = threading.Thread(target=warm_up, name="warm-up")
    thread.start()
    return thread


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
    )
