"""The Params that the estimators and their models share. Their names are part of the stored format."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypeVar

from pyspark.ml.param import Param, Params, TypeConverters
from pyspark.ml.param.shared import HasFeaturesCol, HasInputCols, HasLabelCol, HasValidationIndicatorCol, HasWeightCol

from spark_gbdt.errors import SettingError
from spark_gbdt.params.aliases import attribute_hint, parameter_hint
from spark_gbdt.params.rules import chooses_rounds, implied_defaults
from spark_gbdt.params.settings import ClusterSettings, Settings, camel_case, checked_encodings, specs

SETTING_SPECS = {camel_case(name): spec for group in (Settings, ClusterSettings) for name, spec in specs(group).items()}

Stage = TypeVar("Stage", bound=type)


def declare_param(name: str, doc: str, converter: Callable[[Any], Any] = TypeConverters.toString) -> Param[Any]:
    """Return a Param for the body of a class. By default its value is a string."""
    return Param(Params._dummy(), name, doc, converter)


def _add_accessor(cls: type, verb: str, name: str) -> None:
    accessors: dict[str, Callable[..., Any]] = {
        "get": lambda self: self.getOrDefault(name),
        "set": lambda self, value: self._set(**{name: value}),
    }
    method = accessors[verb]
    method.__name__ = verb + name[0].upper() + name[1:]
    method.__qualname__ = f"{cls.__name__}.{method.__name__}"
    method.__doc__ = getattr(cls, name).doc
    setattr(cls, method.__name__, method)


def _with_accessors(verb: str, *names: str) -> Callable[[Stage], Stage]:
    """Return a class decorator that adds `getName` or `setName` for each of the named Params."""

    def decorate(cls: Stage) -> Stage:
        for name in names:
            _add_accessor(cls, verb, name)
        return cls

    return decorate


with_getters = partial(_with_accessors, "get")
with_setters = partial(_with_accessors, "set")


def _with_settings(cls: Stage) -> Stage:
    """Give a class a Param and a getter for each setting."""
    for name, spec in SETTING_SPECS.items():
        setattr(cls, name, declare_param(name, f"{spec.help} Must be {spec.range}.", partial(spec.checked, name)))
        _add_accessor(cls, "get", name)
    return cls


@with_getters("predictionsCol")
@with_setters("predictionsCol")
class HasPredictionsCol(Params):
    """A mixin with the Param `predictionsCol`, for models that predict several labels for a row."""

    predictionsCol = declare_param(
        "predictionsCol",
        "If a row has several labels, the output column for a Vector with a prediction of each. Empty turns it off.",
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(predictionsCol="predictions")


@with_getters("categoricalCols", "columnEncodings", "offsetCol", "queryCol", "timeCol", "groupCol")
@with_getters("shapCol", "leafCol")
@with_setters("shapCol", "leafCol")
@_with_settings
class BoostingParams(HasInputCols, HasWeightCol, HasLabelCol, HasFeaturesCol, HasValidationIndicatorCol):
    """One Param for each field of `Settings` and `ClusterSettings`, and the columns that all tasks have."""

    _used_settings: Mapping[str, Any] = {}  # those of a model's fit, which are the defaults of the model's Params

    categoricalCols = declare_param(
        "categoricalCols",
        "Feature columns, or slots such as 'features[3]', whose values are categories. "
        "Strings, and whatever ML metadata marks nominal, are categorical anyway.",
        TypeConverters.toListString,
    )
    columnEncodings = declare_param(
        "columnEncodings",
        "A categoryEncoding for some feature columns or slots, by name. They are then categorical.",
        partial(checked_encodings, "columnEncodings"),
    )
    offsetCol = declare_param(
        "offsetCol",
        "A column that is added to the margin, such as the log of an exposure. A model trained with one needs one.",
    )
    queryCol = declare_param(
        "queryCol", "A column whose value the rows of one query share. They may lie in any partitions."
    )
    timeCol = declare_param(
        "timeCol",
        "A column of numbers, dates or timestamps. A row's statistics then come from the rows of earlier times, and "
        "the rows that are held out to choose the rounds are the latest.",
    )
    groupCol = declare_param(
        "groupCol", "Rows that share this column's value, such as one customer's, are held out together."
    )
    shapCol = declare_param(
        "shapCol", "The output column for a Vector of each feature's SHAP value, and last the bias. Empty turns it off."
    )
    leafCol = declare_param(
        "leafCol", "The output column for a Vector of the leaf that the row reaches in each tree. Empty turns it off."
    )

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(shapCol="", leafCol="", categoricalCols=[], columnEncodings={})
        self._setDefault(**{name: spec.default for name, spec in SETTING_SPECS.items()})

    def __getattr__(self, name: str) -> Any:
        # Defining this method also makes type checkers accept the generated Params, getters and setters.
        hint = "" if name.startswith("_") else attribute_hint(name, dir(type(self)))
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}" + (hint and f".{hint}"))

    def set(self, param: Param, value: Any) -> None:
        """Set one Param. None restores its default."""
        self._set(**{self._resolveParam(param).name: value})

    def _set(self, **values: Any) -> Self:
        # Constructors, setters, parameter grids and loading all pass through here.
        checked = {name: self._convert(name, value) for name, value in values.items()}
        for name, value in checked.items():
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._paramMap[self.getParam(name)] = value
        return self._update_implied_defaults()

    def clear(self, param: Param) -> None:
        """Restore one Param's default."""
        super().clear(param)
        self._update_implied_defaults()

    def _copyValues(self, to: Any, extra: Any = None) -> Any:
        return super()._copyValues(to, extra)._update_implied_defaults()

    def _update_implied_defaults(self) -> Self:
        """Update the defaults that depend on which other Params are set."""
        defaults = {name: spec.default for name, spec in specs(Settings).items()}
        given = self._given(Settings)
        if chooses_rounds(given):
            defaults["max_iter"] = None
        defaults |= implied_defaults({**self._used_settings, **given}) | dict(self._used_settings)
        self._defaultParamMap.update({self.getParam(camel_case(name)): value for name, value in defaults.items()})
        return self

    def _convert(self, name: str, value: Any) -> Any:
        """Validate and convert a Param's value. None passes through."""
        known = [param.name for param in self.params]
        if name not in known:
            raise SettingError(f"{type(self).__name__} has no parameter {name!r}.{parameter_hint(name, known)}")
        try:
            return None if value is None else self.getParam(name).typeConverter(value)
        except TypeError as error:
            raise SettingError(f"{name} cannot be {value!r}. {error}.") from None

    def _optional(self, name: str) -> Any:
        """Return the value of a Param, or None if it is unset and has no default."""
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _given(self, group: type) -> dict[str, Any]:
        """Return the values that the user has set of `Settings` or `ClusterSettings`, by snake_case name."""
        return {name: self.getOrDefault(camel_case(name)) for name in specs(group) if self.isSet(camel_case(name))}

    def _feature_columns(self) -> tuple[str, list[str]]:
        """Return the name of the Param that lists the feature columns, and those columns' names."""
        if not self.isSet(self.inputCols):
            return "featuresCol", [self.getFeaturesCol()]
        if self.isSet(self.featuresCol):
            raise SettingError("inputCols and featuresCol are both set. Set only one of them.")
        if not self.getInputCols():
            raise SettingError("inputCols is empty. Name at least one feature column.")
        return "inputCols", self.getInputCols()
