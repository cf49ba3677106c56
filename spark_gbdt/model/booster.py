"""The trained model. This module's path is part of the stored format, since pickles hold it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.backends.cpu.scoring.predictor import CpuPredictor, Threads
from spark_gbdt.backends.devices import NUM_THREADS, open_predictor_for
from spark_gbdt.ensemble import file_format
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.file_format import read_model
from spark_gbdt.ensemble.inspection import describe_model, map_importances, trees_table
from spark_gbdt.ensemble.packing import check_packable
from spark_gbdt.ensemble.rewriting import keep_first_rounds
from spark_gbdt.errors import SettingError
from spark_gbdt.features.single_rows import is_single_row
from spark_gbdt.features.targets import Classes
from spark_gbdt.io.atomic import write_atomically
from spark_gbdt.params.settings import Settings, specs
from spark_gbdt.params.specs import Spec
from spark_gbdt.predict.partial_dependence import partial_dependence
from spark_gbdt.predict.scorer import CompiledModel, Scorer
from spark_gbdt.utils.arrays import Array, is_on_device, namespace, to_host
from spark_gbdt.utils.limits import MAX_LISTED_FEATURES
from spark_gbdt.utils.out_of_memory import explain_memory_errors

_OUTPUT = Spec(str, "response", "What `predict` returns.", choices=("response", "margin"))
_DEVICE = specs(Settings)["device"]


def rounds_spec(maximum: float) -> Spec:
    """Return the spec that checks a number of rounds to score with, from 0 to `maximum`."""
    return Spec(int, None, "The first rounds, to score with.", minimum=0, maximum=maximum)


class Booster:
    """A trained, immutable model of gradient-boosted trees.

    Get one from `train`, `Booster.load` or a Spark model's `booster`.
    """

    def __init__(self, contents: ModelContents) -> None:
        check_packable(contents)  # otherwise a fit could return a model that neither scores nor loads
        self._contents, self._compiled = contents, CompiledModel(contents)
        self._gpu_scorers: dict[int, Scorer] = {}  # by GPU id, so that CuPy inputs upload the trees only once

    @property
    def objective(self) -> str:
        """The name of the objective that the model was trained with."""
        return self._contents.objective

    @property
    def classes(self) -> Classes | None:
        """The labels in the order of their probabilities, or None for a regression."""
        classes = self._contents.classes
        return None if classes is None else classes.copy()

    @property
    def input_columns(self) -> list[str]:
        """The columns that a table needs to be scored."""
        return [column.name for column in self._contents.schema.columns]

    @property
    def feature_names(self) -> Sequence[str]:
        """The name of each scalar column and each slot of an array, in the order that a matrix must have.

        It is a list, or for more than 1,048,576 features a sequence that makes each name on demand.
        """
        names = self._contents.schema.feature_names
        return list(names) if len(names) <= MAX_LISTED_FEATURES else names

    @property
    def num_trees(self) -> int:
        """The number of boosting rounds. The trees that softmax grows in one round count as one."""
        return self._contents.forest.rounds

    @property
    def history(self) -> dict[str, list[float]]:
        """Each metric's value after each round of the last fit, including rounds that early stopping dropped."""
        return {name: values.copy() for name, values in self._contents.history.items()}

    @property
    def metadata(self) -> dict[str, Any]:
        """The versions, the schema, and the last fit's settings and row counts, as plain JSON values."""
        return describe_model(self._contents)

    def predict(
        self,
        data: Any,
        *,
        output: str = "response",
        offset: Any = None,
        num_trees: int | None = None,
        device: str = "auto",
        num_threads: int | None = None,
    ) -> Array:
        """Score rows. The result is the same, bit for bit, on the CPU and on a GPU.

        Args:
            data: anything that `train` takes, or one row as a dict, a pandas Series or a Spark Row. A matrix's
                columns are found by position, and the others' by name.
            output: "response" for the value or the probability, "margin" for the sum of the trees, or a forest's mean.
            offset: an array or a column's name. By default the column that the model was trained with, if any.
            num_trees: use only the first rounds.
            device: "cpu", "cuda", or "auto" for where the data is.
            num_threads: CPU threads; by default one for each core.

        Returns:
            An array of shape (rows,), or (rows, outputs) if there are several. Logistic gives the probability of
            `classes[1]`. It is float32, or float64 if the labels were too large for float32 to show how they vary.
            A CuPy input gives a CuPy array.
        """
        _OUTPUT.checked("output", output)

        def score(scorer: Scorer) -> Array:
            margins = scorer.margins(data, offset)
            return _squeeze_outputs(scorer.responses(margins) if output == "response" else margins)

        return self._run_with_scorer(score, data, offset, num_trees, device, num_threads)

    def shap_values(
        self,
        data: Any,
        *,
        offset: Any = None,
        num_trees: int | None = None,
        device: str = "auto",
        num_threads: int | None = None,
    ) -> Array:
        """Return each feature's exact contribution to each row's margin, in `feature_names` order, and last the bias.

        The arguments and the result's type are those of `predict`. Its shape is (rows, features + 1), or
        (rows, outputs, features + 1) if there are several outputs.
        """

        def explain(scorer: Scorer) -> Array:
            values, features = scorer.shap_values(data, offset)
            if len(features) <= features[-1]:
                values = values if is_on_device(data) else to_host(values)
                values, used = namespace(values).zeros((*values.shape[:2], features[-1] + 1), values.dtype), values
                values[:, :, features] = used
            return _squeeze_outputs(values)

        return self._run_with_scorer(explain, data, offset, num_trees, device, num_threads)

    def leaves(
        self, data: Any, *, num_trees: int | None = None, device: str = "auto", num_threads: int | None = None
    ) -> Array:
        """Return the leaf that each row reaches in each tree, counted from the left: int32 of shape (rows, trees)."""
        return self._run_with_scorer(lambda scorer: scorer.leaves(data), data, None, num_trees, device, num_threads)

    def partial_dependence(
        self, data: Any, feature: str, *, values: Any = None, output: str = "response", offset: Any = None
    ) -> pa.Table:
        """Return a table with each `value` of a feature, and the mean `prediction` if all rows had that value.

        By default the values are 20 quantiles, or the 20 most frequent categories. The rows are held in memory.
        """
        _OUTPUT.checked("output", output)
        schema = self._contents.schema
        return self._run_with_scorer(
            lambda scorer: partial_dependence(scorer, schema, data, feature, values, output, offset), data, offset
        )

    def trees_table(self) -> pa.Table:
        """Return a table with one row per node. docs/guides/explaining.md lists the columns."""
        return trees_table(self._contents)

    def feature_importance(self, kind: str = "gain") -> Mapping[str, float]:
        """Return, for each feature, the total "gain", "count" or "cover" (Hessian sum) of its splits.

        A split on a statistic counts for its categorical feature, or in equal parts for those of its combination.
        A split on a derived feature counts in equal parts for the features that it is computed from.
        The result is a dict, or for more than 1,048,576 features a mapping that makes each item on demand.
        """
        return map_importances(self._contents, kind)

    def fingerprint(self) -> str:
        """Return the SHA-256, in hex, of all that affects a prediction. Column names, gains and covers do not."""
        return self._contents.fingerprint()

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        data: Any = None,
        *,
        sparse: bool | None = None,
        manual_steps: str | Iterable[str] = (),
    ) -> None:
        """Write the model in another library's format, or raise an error if it cannot be exported exactly.

        Args:
            path: the file to write.
            format: "xgboost", "lightgbm" or "onnx". By default the suffix says: .json, .txt or .onnx.
            data: the training rows, as anything that `train` takes or as a Spark DataFrame. They are needed if the
                model uses categories that it keeps only as hashes, which the export then contains unhashed.
            sparse: whether XGBoost will score sparse rows, so that what it reads as missing must count as 0. By
                default, whether the model was trained on sparse rows.
            manual_steps: what your scoring code does itself where XGBoost or LightGBM cannot: replace integer
                categories by "codes", add the "offset", or apply the "link".
        """
        from spark_gbdt.convert import export  # on demand, like the report, so that scoring starts quickly

        export(self._contents, path, format, data, sparse=sparse, manual_steps=manual_steps)

    def report(self, path: str | os.PathLike[str], data: Any = None) -> None:
        """Write one HTML page about the model. With some rows, it also shows SHAP values and partial dependence."""
        from spark_gbdt.report.page import write_report

        write_report(self._compiled, path, data)

    def to_bytes(self) -> bytes:
        """Return the model in the file format that `save` writes."""
        return file_format.encode(self._contents)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Booster":
        """Read a model from the result of `to_bytes`."""
        return cls(file_format.decode(bytes(data), "The data"))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file. An existing file is replaced only once the new one is complete."""
        write_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Booster":
        """Read a file that `save` wrote, or the local folder of a saved Spark model, which gives its `booster`."""
        return cls(read_model(Path(path)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Booster.from_bytes, (self.to_bytes(),)

    def __repr__(self) -> str:
        features = len(self._contents.schema.feature_names)
        return f"Booster(objective={self.objective!r}, num_trees={self.num_trees}, features={features})"

    @cached_property
    def _row_scorer(self) -> Scorer:
        """The CPU scorer for single rows.

        It is cached, since making one takes longer than scoring a row. It starts no thread, and threads may share it.
        """
        return Scorer(self._compiled, CpuPredictor(Threads(1)))

    def _run_with_scorer(
        self,
        compute: Callable[[Scorer], Any],
        data: Any,
        offset: Any,
        num_trees: int | None = None,
        device: str = "auto",
        num_threads: int | None = None,
    ) -> Any:
        """Call `compute` with a scorer on the chosen device. The result is on the device that holds `data`."""
        rounds = None if num_trees is None else rounds_spec(self.num_trees).checked("num_trees", num_trees)
        device, num_threads = _DEVICE.checked("device", device), NUM_THREADS.checked("num_threads", num_threads)
        is_row = is_single_row(data) or (isinstance(data, np.ndarray) and data.shape[:1] == (1,))
        if is_row and rounds is None and device != "cuda" and not is_on_device(offset):
            return compute(self._row_scorer)
        with open_predictor_for([data, offset], device, num_threads) as backend, explain_memory_errors("score"):
            if not is_on_device(data):
                return to_host(compute(Scorer(self._compiled, backend, rounds)))
            if rounds is not None:
                return compute(Scorer(self._compiled, backend, rounds))
            if data.device.id not in self._gpu_scorers:
                self._gpu_scorers[data.device.id] = Scorer(self._compiled, backend)
            return compute(self._gpu_scorers[data.device.id])


def booster_of(model: Any) -> Booster:
    """Return `model` if it is a Booster, or else the booster of a fitted Spark model."""
    booster = getattr(model, "booster", model)
    if not isinstance(booster, Booster):
        hint = " Pass its last stage, `model.stages[-1]`." if hasattr(model, "stages") else ""
        raise SettingError(f"model must be a Booster or a fitted GBDT model, but is a {type(model).__name__}.{hint}")
    return booster


def shorten_booster(booster: Booster, rounds: int | None) -> Booster:
    """Return a booster that predicts what this one does with `num_trees=rounds`."""
    contents = keep_first_rounds(booster._contents, rounds_spec(booster.num_trees).checked("num_trees", rounds))
    return booster if contents is booster._contents else Booster(contents)


def contents_of(booster: Booster) -> ModelContents:
    """Return the model's data, for the package's entry points to hand to the layers below `Booster`."""
    return booster._contents


def compiled_of(booster: Booster) -> CompiledModel:
    """Return the model's data with its cached scoring structures, which a `Scorer` takes."""
    return booster._compiled


def _squeeze_outputs(scores: Array) -> Array:
    """Drop the outputs axis if there is only one output."""
    return scores if scores.shape[1] > 1 else scores[:, 0]
