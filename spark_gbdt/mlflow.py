"""MLflow models that serve without a JVM or PySpark. This module's path is part of their stored format."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError, ModelFileError
from spark_gbdt.features.encoders.base import Encoder, InputColumn
from spark_gbdt.features.encoders.numeric import NumericEncoder
from spark_gbdt.features.values.columns import read_numbers
from spark_gbdt.features.values.inputs import CONVERSION_ERRORS
from spark_gbdt.features.values.pandas_frames import simplify_frame
from spark_gbdt.features.values.spark_times import check_pandas_times, find_task_zone
from spark_gbdt.features.values.struct_fields import add_pandas_fields, find_paths
from spark_gbdt.features.values.time_zones import to_instants
from spark_gbdt.io.atomic import DRAFT
from spark_gbdt.model.booster import Booster, booster_of, contents_of, shorten_booster
from spark_gbdt.predict.thresholds import name_class_outputs
from spark_gbdt.utils.package_files import read_package_files

try:
    import mlflow.pyfunc
    import pandas as pd
    from mlflow.exceptions import MlflowException
    from mlflow.models.model import ModelInfo
    from mlflow.types.schema import AnyType, Array, ColSpec, DataType, Schema, TensorSpec
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"spark_gbdt.mlflow needs MLflow 3 and pandas: pip install mlflow-skinny pandas. ({error})", name=error.name
    ) from None

__all__ = ["load_model", "log_model", "save_model"]

_BOOSTER_FILE, _SCORING_FILE = "model.gbdt", "scoring.json"
_REQUIREMENTS = ("llvmlite", "numba", "numpy", "pandas", "pyarrow", "tzdata")


def log_model(model: Any, name: str = "model", **options: Any) -> ModelInfo:
    """Log a Booster or a Spark model as an MLflow model that returns what `Booster.predict` does.

    A classifier with `thresholds` returns the columns `prediction` and `probability` instead, as `transform` does.
    `options` go to `mlflow.pyfunc.log_model`, such as `registered_model_name` and `input_example`.
    """
    with _pyfunc_arguments(model, options) as arguments:
        return mlflow.pyfunc.log_model(name=name, **arguments)


def save_model(model: Any, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the same model to a new or empty local folder. `options` go to `mlflow.pyfunc.save_model`.

    A new folder appears only once it is complete, since a partial model would make MLflow refuse the next attempt.
    """
    target = Path(os.path.realpath(path))
    with _pyfunc_arguments(model, options) as arguments:
        if target.exists():  # MLflow fills an empty folder, keeping its permissions, and refuses any other
            return mlflow.pyfunc.save_model(os.fspath(path), **arguments)
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}{DRAFT}{secrets.token_hex(4)}")
        try:
            mlflow.pyfunc.save_model(str(draft), **arguments)
            draft.rename(target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def load_model(model_uri: str) -> Booster:
    """Load the booster of a model that `log_model` or `save_model` wrote. None of the model's code is run."""
    folder = Path(mlflow.artifacts.download_artifacts(model_uri))
    flavor = mlflow.models.Model.load(folder).flavors.get(mlflow.pyfunc.FLAVOR_NAME, {})
    if flavor.get("loader_module") != __name__:
        raise ModelFileError(f"The MLflow model {model_uri} was not written by {__name__}.")
    return _load_pyfunc(folder / flavor["data"]).booster


def _load_pyfunc(data_path: str | Path) -> "_Served":
    """Load the model for serving. MLflow looks this function up by its name."""
    scoring = json.loads(Path(data_path, _SCORING_FILE).read_text("utf-8"))
    rounds = scoring.pop("num_trees", None)  # format version 1 stores all rounds, and how many of them to use
    return _Served(shorten_booster(Booster.load(Path(data_path, _BOOSTER_FILE)), rounds), **scoring)


class _Served:
    """The pyfunc model that MLflow serves: a booster, with the offset column and the thresholds to score with."""

    def __init__(self, booster: Booster, offset: str | None, thresholds: list[float] | None = None) -> None:
        contents = contents_of(booster)
        # A model that was trained with an array of offsets takes them from a column called "offset".
        offset = offset or ("offset" if contents.offset == "<offset>" else contents.offset)
        self.booster, self.offset, self.thresholds = booster, offset, thresholds
        self._outputs, self._encoders = len(contents.forest.base_margins), contents.schema.encoders
        if offset is not None and offset not in booster.input_columns:
            self._encoders = [*self._encoders, NumericEncoder(InputColumn(offset), range(0), {})]

    def get_raw_model(self) -> Booster:
        """Return the booster. MLflow's method of the same name calls this."""
        return self.booster

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> np.ndarray | pd.DataFrame:
        """Score a pandas frame as `Booster.predict` does, or with thresholds as a Spark classifier does."""
        try:
            names = [encoder.column.name for encoder in self._encoders]
            frame = simplify_frame(add_pandas_fields(model_input.rename(columns=str), names))
            table = pa.table({encoder.column.name: _read_column(frame, encoder) for encoder in self._encoders})
            responses = self.booster.predict(table, offset=self.offset)
        except DataError as error:  # the server shows its client the message of only an MlflowException
            raise MlflowException.invalid_parameter_value(str(error)) from None
        if self.thresholds is None:
            return responses
        outputs = name_class_outputs(contents_of(self.booster), responses, self.thresholds)
        return pd.DataFrame({name: values.tolist() for name, values in outputs.items()})

    def build_signature(self, example: Any) -> mlflow.models.ModelSignature:
        """Build the MLflow signature from the model's schema and, if there is one, the input example's dtypes."""
        frame = example if isinstance(example, pd.DataFrame) else pd.DataFrame()
        names = {str(name): name for name in frame}
        floats = {
            str(name) for name, dtype in frame.dtypes.items() if isinstance(dtype, np.dtype) and dtype.kind == "f"
        }

        def describe(encoder: Encoder) -> ColSpec:
            # MLflow's other types refuse ordinary columns: `long` a null, `double` int64, `datetime` a time zone,
            # and `string` and arrays the NaN that pandas gives an empty column.
            column = encoder.column
            is_double = encoder.type_name == "number" and column.name in floats and not column.reading
            return ColSpec(DataType.double if is_double else AnyType(), names.get(column.name, column.name))

        # MLflow drops the columns that a signature lacks, so it names a struct if the example has one.
        given = example if isinstance(example, dict) else names
        paths = find_paths((encoder.column.name for encoder in self._encoders), given)
        specs = [
            ColSpec(AnyType(), path[0]) if (path := paths.get(encoder.column.name)) else describe(encoder)
            for encoder in self._encoders
        ]
        inputs = Schema(list({spec.name: spec for spec in specs}.values()))
        if self.thresholds is not None:
            vectors = ["probability"] + ["predictions"] * (self.booster.objective == "logistic" and self._outputs > 1)
            columns = [ColSpec(DataType.double, "prediction"), *(ColSpec(Array(DataType.double), n) for n in vectors)]
            return mlflow.models.ModelSignature(inputs, Schema([*columns]))
        dtype = np.dtype(contents_of(self.booster).dtype)
        return mlflow.models.ModelSignature(
            inputs,
            Schema([TensorSpec(dtype, (-1, self._outputs) if self._outputs > 1 else (-1,))]),
        )


def _read_column(frame: pd.DataFrame, encoder: Encoder) -> pa.Array:
    """Convert one pandas column to Arrow, restoring the types that MLflow's input handling loses."""
    column = encoder.column
    try:
        values = pa.array(frame[column.name], from_pandas=True)
    except CONVERSION_ERRORS as error:
        raise DataError(f"Column {column.name!r} cannot be read: {error}") from None
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if pa.types.is_duration(values.type):
        return pa.array(read_numbers(column.name, pa.chunked_array([values])))
    if pa.types.is_timestamp(values.type):
        if column.time == "date":  # Spark and MLflow's type `datetime` may give dates as timestamps
            return values.cast(pa.date32(), safe=False)
        if column.clock == "instant" and values.type.tz is None:
            if zone := find_task_zone():  # `spark_udf` gives times in the session's zone
                return to_instants(pa.chunked_array([values]), zone).combine_chunks()
            check_pandas_times(column.name, pa.chunked_array([values]), column.zone or "UTC")
    if column.kind == "categorical" and pa.types.is_floating(values.type) and (frame[column.name].abs() >= 2**53).any():
        raise DataError(
            f"Column {column.name!r} has ids above 2^53 that arrived as floats, as integers beside a null do, "
            "and so have lost digits. Send the rows with a null there by themselves."
        )
    return values


def _simplify_example(example: Any) -> Any:
    """Return the input example with values that MLflow can write as JSON, and that score as the given ones do."""

    def simplify(value: Any) -> Any:
        if isinstance(value, Decimal):
            return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
        if isinstance(value, timedelta):
            return value.total_seconds()
        if hasattr(value, "asDict"):  # a Spark Row, as `toPandas` may give a struct
            value = value.asDict()
        if isinstance(value, dict):
            return {name: simplify(member) for name, member in value.items()}
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
            return list(map(simplify, value))
        return None if value is pd.NA or value is pd.NaT else value

    if not isinstance(example, pd.DataFrame):
        return simplify(example) if isinstance(example, dict | list) else example
    frame = simplify_frame(example).copy()
    for index, dtype in enumerate(frame.dtypes):
        if not (isinstance(dtype, np.dtype) and dtype.kind in "biuf"):
            frame.isetitem(index, pd.Series([simplify(value) for value in frame.iloc[:, index]], frame.index, object))
    return frame


@contextmanager
def _pyfunc_arguments(model: Any, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Write the model's files to a temporary folder, and yield the arguments for MLflow's save or log call."""
    booster, arguments = booster_of(model), {name: value for name, value in options.items() if value is not None}
    thresholds = model._classes().thresholds if model is not booster and booster.classes else None
    served = _Served(booster, None if model is booster else model._optional("offsetCol"), thresholds)
    metadata = {"objective": booster.objective, "classes": booster.classes, "fingerprint": booster.fingerprint()}
    arguments["metadata"] = metadata | arguments.get("metadata", {})
    arguments.setdefault("signature", served.build_signature(arguments.get("input_example")))
    if "input_example" in arguments:
        arguments["input_example"] = _simplify_example(arguments["input_example"])
    if not {"pip_requirements", "conda_env"} & set(arguments):
        requirements = [f"{name}=={version(name)}" for name in _REQUIREMENTS]
        extra = arguments.pop("extra_pip_requirements", [])  # a list, or the path of a file
        arguments["pip_requirements"] = requirements + ([f"-r {extra}"] if isinstance(extra, str) else list(extra))
    with TemporaryDirectory() as folder:
        data, code = Path(folder, "booster"), Path(folder, "spark_gbdt")
        data.mkdir()
        booster.save(data / _BOOSTER_FILE)
        (data / _SCORING_FILE).write_text(json.dumps({"offset": served.offset, "thresholds": thresholds}), "utf-8")
        if "code_paths" not in arguments:  # bundle this package, so that serving need not install it
            for name, content in read_package_files():
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, name).write_bytes(content)
            arguments["code_paths"] = [str(code)]
        yield arguments | {"loader_module": __name__, "data_path": str(data)}
