"""Adds the operators that compute a model's formulas to an ONNX graph."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partialmethod

import numpy as np

from spark_gbdt.convert.onnx_graph import Graph, OnnxFeatures, OnnxInput
from spark_gbdt.features.formulas.computing import MIN_NORMAL, Calculator
from spark_gbdt.features.schema import FeatureSchema


@dataclass(frozen=True)
class _Value:
    """Doubles of shape (rows, 1) in a graph. Python's arithmetic on them adds operators."""

    graph: Graph
    name: str

    def apply(self, operator: str, *others: "_Value | float") -> "_Value":
        operands = (other.name if isinstance(other, _Value) else np.float64(other) for other in others)
        return _Value(self.graph, self.graph.apply(operator, self.name, *operands))

    __add__, __sub__ = partialmethod(apply, "Add"), partialmethod(apply, "Sub")
    __mul__, __truediv__ = partialmethod(apply, "Mul"), partialmethod(apply, "Div")


class OnnxCalculator(Calculator):
    """Computes formulas from the graph's inputs. A timestamp that they read must have an input of doubles."""

    def __init__(
        self, graph: Graph, schema: FeatureSchema, features: OnnxFeatures, inputs: Mapping[str, OnnxInput]
    ) -> None:
        self._graph, self._schema, self._features, self._inputs = graph, schema, features, inputs

    def read(self, feature: int) -> _Value:
        names = self._schema.feature_names
        slot = feature - names.find_span(names.find_column(feature)).start
        source = self._inputs[self._schema.find_column(feature).name]
        return self.round(self._widen(self._features.select_numbers(source, np.array([slot]))))

    def read_seconds(self, feature: int) -> _Value:
        return _Value(self._graph, self._inputs[self._schema.find_column(feature).name].name)

    def look_up(self, table: np.ndarray, feature: int) -> _Value:
        return self._widen(self._graph.apply("Gather", table[:, np.newaxis], self._features.look_up_codes(feature)))

    def find_offsets(self, offsets: np.ndarray, seconds: _Value) -> _Value | float:
        """Search by halving, since a comparison with every period would take memory for hundreds in each row."""
        graph, steps = self._graph, (offsets.shape[1] - 1).bit_length()
        if not steps:
            return float(offsets[1, 0])
        starts = np.pad(offsets[0], (0, 2**steps - offsets.shape[1]), constant_values=np.nan)
        periods: str | np.generic = np.int64(0)
        for step in reversed(range(steps)):
            later = graph.apply("Add", periods, np.int64(2**step))
            has_begun = graph.apply("GreaterOrEqual", seconds.name, graph.apply("Gather", starts, later))
            periods = graph.apply("Where", has_begun, later, periods)
        return _Value(graph, graph.apply("Gather", offsets[1], periods))

    def round(self, values: _Value) -> _Value:
        is_tiny = values.apply("Abs").apply("Less", MIN_NORMAL)
        # A runtime may drop two casts in a row, so the choice stands between them.
        rounded = self._graph.apply("Where", is_tiny.name, np.float32(0), self._graph.cast(values.name, np.float32))
        return self._widen(rounded)

    def floor(self, values: _Value) -> _Value:
        """Older releases of ONNX Runtime have Round for doubles, but not Floor."""
        nearest = values.apply("Round")
        return nearest - self._widen(nearest.apply("Greater", values).name)

    def without_zero(self, values: _Value) -> _Value:
        return values.apply("Abs").apply("Greater", 0.0).apply("Where", values, np.nan)

    def _widen(self, name: str) -> _Value:
        return _Value(self._graph, self._graph.cast(name, np.float64))
