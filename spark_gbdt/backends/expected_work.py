"""What is known of a fit before any row is read, from which a back end chooses the kernels to compile early."""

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
