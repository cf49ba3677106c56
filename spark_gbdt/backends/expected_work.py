"""What is known of a fit before any row is read, and the threads on which a back end prepares for it."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass

from spark_gbdt.params.objectives import Task
from spark_gbdt.params.settings import Settings


@dataclass(frozen=True)
class ExpectedWork:
    """A fit's settings and the kinds of its columns. A wrong guess only costs time: kernels also compile on use."""

    settings: Settings  # its objective may still be "auto"
    task: Task | None
    has_categories: bool  # whether a feature is a string, a dictionary or declared categorical
    has_weights: bool
    has_validation: bool
    is_automatic: bool = False  # whether it holds out rows, and tries oblivious trees and sampling besides its settings


def start_early(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` on a new thread of that name. A failure is only logged, since the fit meets it again and raises it."""

    def run() -> None:
        try:
            work()
        except Exception:
            logging.getLogger("spark_gbdt").debug("The thread %r failed.", name, exc_info=True)

    thread = threading.Thread(target=run, name=name)
    thread.start()
    return thread
