"""Each setting's default, range and help, written once for `train`, the Spark Params and the job files."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from spark_gbdt.errors import SettingError, suggestion


@dataclass(frozen=True)
class Spec:
    """What a setting means and accepts. A default of None stands for a value that is chosen during the fit."""

    kind: type
    default: Any
    help: str
    least: float = -math.inf
    most: float = math.inf
    excludes_least: bool = False
    choices: tuple[str, ...] = ()

    @property
    def range(self) -> str:
        if self.choices:
            return "one of " + ", ".join(map(repr, self.choices))
        noun = "a whole number" if self.kind is int else "a finite number"
        if self.least == -math.inf:
            return noun
        lower = f"above {self.least}" if self.excludes_least else f"of at least {self.least}"
        return f"{noun} {lower}" + (f" and at most {self.most}" if self.most < math.inf else "")

    def checked(self, name: str, value: Any) -> Any:
        """The value in this setting's own type. `name` is the setting as the user spelled it."""
        if value is None and self.default is None:
            return None
        if not self._accepts(value):
            raise SettingError(f"{name} must be {self.range}, but is {value!r}.")
        return self.kind(value)

    def _accepts(self, value: Any) -> bool:
        if self.choices:
            return isinstance(value, str) and value in self.choices
        if isinstance(value, bool) or not isinstance(value, Real):
            return False
        number = float(value)
        if not math.isfinite(number) or (self.kind is int and not (isinstance(value, Integral) or number.is_integer())):
            return False
        return self.least <= number <= self.most and not (self.excludes_least and number == self.least)


def _setting(kind: type, default: Any, help: str, **limits: Any) -> Any:
    return field(default=default, metadata={"spec": Spec(kind, default, help, **limits)})


@dataclass(frozen=True)
class Settings:
    """The settings of a fit, with or without Spark."""

    objective: str = _setting(
        str, "auto", "The loss. 'auto' picks it from the label.", choices=("auto", "logistic", "softmax", "squared")
    )
    max_iter: int = _setting(int, 100, "Boosting rounds. Softmax grows one tree per class in each.", least=1)
    step_size: float = _setting(float, 0.1, "The learning rate.", least=0, excludes_least=True, most=1)
    max_bins: int = _setting(int, 255, "The most bins of a numeric feature. Missing is one more.", least=2, most=255)
    grow_policy: str = _setting(str, "depthwise", "The order in which nodes are split.", choices=("depthwise",))
    max_depth: int = _setting(int, 6, "The most splits from root to leaf. 0 is no limit.", least=0)
    reg_lambda: float = _setting(float, 1.0, "The L2 penalty on leaf values.", least=0)
    reg_alpha: float = _setting(float, 0.0, "The L1 penalty on leaf values.", least=0)
    min_info_gain: float = _setting(float, 0.0, "The gain that a split must exceed.", least=0)
    min_instances_per_node: int = _setting(int, 1, "The fewest rows in a child.", least=1)
    min_child_weight: float | None = _setting(
        float, None, "The least Hessian sum of a child. The default depends on the objective.", least=0
    )
    max_delta_step: float | None = _setting(
        float,
        None,
        "The largest leaf value before the learning rate. 0 is no limit. The default depends on the objective.",
        least=0,
    )
    device: str = _setting(
        str, "auto", "Where to compute. 'auto' takes a GPU if one is usable.", choices=("auto", "cpu", "cuda")
    )
    seed: int = _setting(int, 0, "The seed of random choices. Depth-wise boosting on all rows makes none.")


@dataclass(frozen=True)
class ClusterSettings:
    """The settings that only a fit through Spark has. None of them changes the model."""

    num_workers: int | None = _setting(int, None, "Training tasks. The default fits the cluster.", least=1)
    transport: str = _setting(
        str,
        "auto",
        "How workers add up histograms. 'auto' takes NCCL if each has a GPU of its own.",
        choices=("auto", "nccl", "tcp"),
    )
    worker_timeout: float = _setting(float, 300.0, "Seconds that a worker may be silent.", least=0, excludes_least=True)
    direct_read: str = _setting(
        str,
        "auto",
        "Whether workers read Parquet files themselves. 'auto' does where that provably gives Spark's rows; "
        "'always' makes any other case an error.",
        choices=("auto", "always", "never"),
    )


NUM_THREADS = Spec(int, None, "CPU threads of a call without Spark. The default is one for each core.", least=1)


def specs(group: type) -> dict[str, Spec]:
    """The specs of `Settings` or `ClusterSettings`, by snake_case name."""
    return {setting.name: setting.metadata["spec"] for setting in fields(group)}


def camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)


def parse(group: type, values: Mapping[str, Any], spell: Callable[[str], str] = str) -> Any:
    """Check `values` and build a `group` from them. `spell` turns a field's name into its key in `values`."""
    known = {spell(name): (name, spec) for name, spec in specs(group).items()}
    checked = {}
    for key, value in values.items():
        if key not in known:
            raise SettingError(f"Unknown parameter {key!r}.{suggestion(key, known)}")
        name, spec = known[key]
        checked[name] = spec.checked(key, value)
    return group(**checked)
