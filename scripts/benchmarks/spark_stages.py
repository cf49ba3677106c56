"""The pipeline stages that a peer in the JVM needs, written so that the RAPIDS Accelerator runs them on the GPU."""

from collections.abc import Callable, Sequence
from typing import Any

from pyspark.ml import Estimator, Transformer
from pyspark.sql import DataFrame, functions


class _Function(Transformer):
    def __init__(self, function: Callable[[DataFrame], DataFrame]) -> None:
        super().__init__()
        self._function = function

    def _transform(self, dataset: DataFrame) -> DataFrame:
        return self._function(dataset)


class JvmEstimator(Estimator):
    """Fits a Java estimator that has no Python class."""

    def __init__(self, estimator: Any) -> None:
        super().__init__()
        self._estimator = estimator

    def _fit(self, dataset: DataFrame) -> Transformer:
        model = self._estimator.fit(dataset._jdf)
        return _Function(lambda frame: DataFrame(model.transform(frame._jdf), frame.sparkSession))


class JoinIndexer(Estimator):
    """Numbers the strings by broadcast joins, since a `StringIndexer` would take the rows off the GPU.

    It also casts the numbers to floats, because XGBoost4J cannot score a decimal.
    """

    def __init__(self, names: Sequence[str], numbers: Sequence[str]) -> None:
        super().__init__()
        self._names, self._numbers = names, numbers

    def _fit(self, dataset: DataFrame) -> Transformer:
        distinct = dataset.agg(*map(functions.collect_set, self._names)).collect()[0] if self._names else []
        codes = {  # as literals, since a frame made of Python's objects would start Python workers
            name: dataset.sparkSession.range(1, numPartitions=1).select(
                functions.posexplode(functions.split(functions.lit("\n".join(sorted(values))), "\n")).alias(
                    f"{name}_code", name
                )
            )
            for name, values in zip(self._names, distinct, strict=True)
        }

        def add_codes(frame: DataFrame) -> DataFrame:
            for name, table in codes.items():
                frame = frame.join(functions.broadcast(table), name, "left")
            floats = [*self._numbers, *(f"{name}_code" for name in codes)]
            return frame.drop(*codes).withColumns({name: frame[name].cast("float") for name in floats})

        return _Function(add_codes)
