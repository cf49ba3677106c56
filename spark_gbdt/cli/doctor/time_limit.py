"""Ends a call into Spark that would wait for ever, as it does for an application that gets no resources."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager


class _Overdue(KeyboardInterrupt):
    """Py4J and a fit both clean up after this kind of exception, wherever it interrupts them."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupt the block after that time, and raise `TimeoutError`. Only the main thread can use this."""

    def interrupt(*_: object) -> None:
        logging.disable(logging.ERROR)  # Py4J would log a traceback
        raise _Overdue

    earlier, level = signal.signal(signal.SIGALRM, interrupt), logging.root.manager.disable
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 2**31 - 1))
    try:
        yield
    except _Overdue:
        raise TimeoutError(f"no answer came in {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
        logging.disable(level)
