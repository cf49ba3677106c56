"""The roles of an input's columns: features, label, weight and so on."""

import re
from dataclasses import dataclass, field

from spark_gbdt.features.slot_order import SlotOrders
from spark_gbdt.params.objectives import Task

TARGETS = ("label", "weight", "offset", "time", "query", "group", "validation")
MATRIX = "<matrix>"  # the one column whose slots are those of a matrix that is too wide to have a column for each


@dataclass(frozen=True)
class Roles:
    """The names of the columns that have each role, and what is declared about them.

    A "target" is a column with any role other than feature. `TARGETS` lists those roles.
    """

    label: str
    features: tuple[str, ...]
    categorical: tuple[str, ...] = ()  # columns, or single slots of an array column as `slot_name` spells them
    weight: str | None = None
    task: Task | None = None  # None leaves it to the objective and the label
    min_classes: int = 0  # classes that the label's metadata declares, present in the rows or not
    has_categorical_label: bool = False  # its type says that its integers are classes, if nothing else sets the task
    has_numbered_classes: bool = False  # the labels are numbers written as text, and are ordered as numbers
    time: str | None = None
    offset: str | None = None
    query: str | None = None
    group: str | None = None
    validation: str | None = None
    zone: str | None = None  # the time zone of the Spark session, if the rows come from one
    instants: tuple[str, ...] = ()  # the features that have Spark's type timestamp, and not timestamp_ntz
    host_columns: tuple[str, ...] = ()  # the features that only the host can compare with the initial model's
    objective: str = "auto"  # used only in error messages
    encodings: dict[str, str] = field(default_factory=dict)  # a `category_encoding` for some of `categorical`
    slot_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by array column: a name for every slot
    indicator_slots: dict[str, list[int]] = field(default_factory=dict)  # by array column: slots named after a category
    indexers: dict[str, dict[int, str]] = field(default_factory=dict)  # by column and slot; see `ensemble.indexers`
    slot_orders: SlotOrders = field(default_factory=dict)  # puts slots in an initial model's order, as all above are

    @property
    def targets(self) -> list[str]:
        """The target columns. They are needed exactly, and on the host, even if they are features too."""
        return list(self.by_role.values())

    @property
    def by_role(self) -> dict[str, str]:
        """The column of each target role that is set."""
        return {role: getattr(self, role) for role in TARGETS if getattr(self, role) is not None}


def slot_name(column: str, slot: int) -> str:
    """Return the default feature name of one element of an array or Vector column."""
    return f"f{slot}" if column == MATRIX else f"{column}[{slot}]"


def parse_slot_name(name: str) -> tuple[str, int] | None:
    """Return the column and the slot to which `slot_name` gives this name, or None if there are none."""
    found = re.fullmatch(r"(?:(.*)\[|f)([0-9]{1,9})\]?", name, re.DOTALL)
    parsed = found and (MATRIX if found[1] is None else found[1], int(found[2]))
    return parsed if parsed and slot_name(*parsed) == name else None
