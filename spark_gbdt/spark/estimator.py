"""The base class of the estimators, which turns their Params into a fit on the cluster."""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import PurePath
from typing import Any, ClassVar, Self

from pyspark.ml import Estimator
from pyspark.ml.param import Param
from pyspark.ml.util import DefaultParamsWritable, MLReadable, MLWriter
from pyspark.sql import DataFrame

from spark_gbdt.errors import GBDTError, SettingError
from spark_gbdt.features.targets import check_class_count
from spark_gbdt.model.booster import Booster, contents_of
from spark_gbdt.params.objectives import objectives_with
from spark_gbdt.params.settings import ClusterSettings, Settings, camel_case
from spark_gbdt.spark.driver.grid import GridModels
from spark_gbdt.spark.driver.training import FitRequest, train_on_cluster
from spark_gbdt.spark.lineage.pinning import pin_sources
from spark_gbdt.spark.lineage.record import Lineage, build_lineage
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.params import SETTING_SPECS, BoostingParams, declare_param, with_getters, with_setters
from spark_gbdt.spark.persistence import StageReader, StageWriter
from spark_gbdt.spark.roles import find_features, resolve_feature_names, roles_of
from spark_gbdt.spark.schema.columns import Columns
from spark_gbdt.spark.schema.ml_metadata import check_label_slots, declared_slots
from spark_gbdt.training.fit import log_findings, warn_if_constant
from spark_gbdt.training.progress.callbacks import checked_callbacks
from spark_gbdt.training.progress.summary import FitSummary
from spark_gbdt.training.resolve import resolve_params
from spark_gbdt.utils.limits import check_feature_count

_NOT_SAVED = ("initialModel", "customObjective", "customMetric")


def _to_initial_model(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if not isinstance(value, BoostingModel | Booster | str):
        raise TypeError("It must be a model, its booster, or the path of a saved model")
    return value


@with_getters("initialModel", "callbacks")
@with_setters(*SETTING_SPECS, "inputCols", "categoricalCols", "columnEncodings", "initialModel", "callbacks")
@with_setters("weightCol", "offsetCol", "queryCol", "timeCol", "groupCol", "validationIndicatorCol")
class BoostingEstimator(BoostingParams, DefaultParamsWritable, MLReadable):
    """The base of the classifier, regressor and ranker. A subclass names its model in `_model_class`."""

    _model_class: ClassVar[type[BoostingModel]]

    initialModel = declare_param(
        "initialModel",
        "A model to add trees to, or with refit to fit the leaves of anew. Also a booster, or the path of either.",
        _to_initial_model,
    )
    callbacks = declare_param(
        "callbacks",
        "Functions that get a Progress for each round, on the driver. One that returns True stops the fit there. "
        "They are not saved.",
        checked_callbacks,
    )

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._set(**params)

    def setParams(self, **params: Any) -> Self:
        """Set several Params by name. None restores a default."""
        return self._set(**params)

    def write(self) -> MLWriter:
        for name in _NOT_SAVED:
            if not isinstance(self._optional(name), str | None):
                remedy = "Set it to the path of the saved model" if name == "initialModel" else "Clear it"
                raise SettingError(f"An estimator cannot be saved with this {name}. {remedy}. Its models can be saved.")
        return StageWriter(self.copy()._set(callbacks=None) if self.isSet(self.callbacks) else self)

    @classmethod
    def read(cls) -> StageReader:
        return StageReader(cls)

    def fitMultiple(self, dataset: DataFrame, paramMaps: Sequence[dict[Param, Any]]) -> Iterator[tuple[int, Any]]:
        """Fit a model for each Param map, and yield (index, model). Fits share read and binned rows if they can.

        All maps are checked before any row is read. Several threads may share the iterator.
        """
        if type(self)._fit is not BoostingEstimator._fit:  # the steps that a subclass adds must not be skipped
            return Estimator.fitMultiple(self, pin_sources(dataset)[0], paramMaps)  # type: ignore[arg-type]
        columns, load = Columns.of(dataset), cache(partial(self._load_model, dataset))
        estimators, requests = [], []
        for index, changes in enumerate(paramMaps):
            prefix = _describe_grid_point(index, changes)
            try:
                estimators.append(self.copy(changes))
                request = estimators[-1]._build_request(columns, load)
            except GBDTError as error:
                raise type(error)(f"{prefix}{error}") from None
            requests.append(replace(request, index=index, prefix=prefix))
        pinned, lineage = _pin(dataset)

        def to_model(index: int, booster: Booster, summary: FitSummary) -> Any:
            return estimators[index]._build_model(booster, summary, lineage, requests[index])

        return GridModels(pinned, requests, to_model)

    def _fit(self, dataset: DataFrame) -> Any:
        request = self._build_request(Columns.of(dataset), partial(self._load_model, dataset))
        pinned, lineage = _pin(dataset)
        (result,) = train_on_cluster(pinned, [request])
        return self._build_model(Booster(result.contents), result.summary, lineage, request)

    def _build_request(self, columns: Columns, load: Callable[[str], BoostingModel]) -> FitRequest:
        """Check the Params against the columns, and resolve them into a fit. `load` reads a saved model."""
        task, name = self._model_class._task, self.getOrDefault("objective")
        if name not in objectives_with("task", task):
            choices = ", ".join(map(repr, objectives_with("task", task)))
            raise SettingError(f"objective must be one of {choices} for {type(self).__name__}, but is {name!r}.")
        initial = self._optional("initialModel")
        initial = load(initial) if isinstance(initial, str) else initial
        initial = initial.booster if isinstance(initial, BoostingModel) else initial
        features = find_features(self, columns, initial)
        initial, (fields, roles) = features.model, roles_of(self, columns, task, features)
        check_label_slots(columns, features.fields, fields[len(roles.features)])
        check_feature_count(sum(declared_slots(field) or 1 for field in features.fields))
        check_class_count(roles.label, roles.min_classes, "has metadata that declares")
        given = resolve_feature_names(self._given(Settings), columns, features.fields)
        config = resolve_params(roles, given, contents_of(initial) if initial else None, camel_case)
        self._check_outputs(config.settings.objective)
        cluster_settings = ClusterSettings(**self._given(ClusterSettings))
        return FitRequest(fields, config, cluster_settings, initial, self._optional("callbacks") or ())

    def _build_model(self, booster: Booster, summary: FitSummary, lineage: Lineage, request: FitRequest) -> Any:
        """Wrap a trained booster in a Spark model that has this estimator's uid and Params."""
        log_findings(booster)
        warn_if_constant(booster)
        model = self._model_class(booster)
        model._summary, model._lineage = summary, lineage | {"rows": sum(summary.rows)}
        if request.initial is not None:
            model._lineage["initial_model"] = request.initial.fingerprint()
        self._copyValues(model._resetUid(self.uid))
        model._set(customObjective=None, customMetric=None)
        if self.getOrDefault("device") == "cuda":  # insisting on a GPU for the fit must not tie the model to GPUs
            model._set(device=None)
        return model

    def _check_outputs(self, objective: str) -> None:
        """Raise if a model with this objective cannot give the requested output columns. Subclasses override it."""

    def _load_model(self, dataset: DataFrame, path: str) -> Any:
        return self._model_class.read().session(dataset.sparkSession).load(path)


def _pin(dataset: DataFrame) -> tuple[DataFrame, Lineage]:
    """Return the rows at one version of each table, for all attempts and grid points, and the record of that."""
    pinned, sources = pin_sources(dataset)
    return pinned, build_lineage(dataset.sparkSession, sources)


def _describe_grid_point(index: int, changes: dict[Param, Any]) -> str:
    """Return the text that names a grid point at the start of its error messages."""
    # Tolerate an invalid Param map here, since PySpark's `copy` raises the error for it.
    items = changes.items() if isinstance(changes, dict) else ()
    values = ", ".join(f"{param.name}={reprlib.repr(value)}" for param, value in items if isinstance(param, Param))
    return f"Grid point {index} ({values}): "
