"""Builds an ONNX graph: its inputs, one for each column, and the operators that turn them into features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, filterfalse
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from spark_gbdt.backends.records import MIX_FIRST, MIX_OFFSET, MIX_SECOND
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.encoders.base import Encoder
from spark_gbdt.features.encoders.whole_numbers import WholeNumbers
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic

ML_DOMAIN = "ai.onnx.ml"
_MIN_INTEGER = -(2**63)


class Graph:
    """An ONNX graph under construction, whose values are referred to by name.

    `taken` lists the names of the inputs and outputs, which generated names avoid.
    """

    def __init__(self, taken: Sequence[str]) -> None:
        self._names = filterfalse(set(taken).__contains__, map("value_{}".format, count()))
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def add_input(self, name: str, dtype: type, width: int) -> None:
        """Declare an input of shape (rows, width) and NumPy type `dtype`."""
        self._inputs.append(_declare_tensor(name, dtype, width))

    def add_output(self, name: str, value: str, dtype: type, width: int) -> None:
        """Expose `value` as an output of shape (rows, width) and NumPy type `dtype`."""
        self._nodes.append(helper.make_node("Identity", [value], [name], name))
        self._outputs.append(_declare_tensor(name, dtype, width))

    def apply(self, operator: str, *operands: str | np.ndarray | np.generic, **attributes: Any) -> str:
        """Add an operator and return the name of its first result. An operand that is not a name becomes a constant."""
        inputs = [operand if isinstance(operand, str) else self._add_constant(operand) for operand in operands]
        outputs = [next(self._names) for _ in range(1 + (operator == "TopK"))]
        domain = ML_DOMAIN if operator in ("LabelEncoder", "TreeEnsembleRegressor") else None
        # ONNX Runtime 1.19 names the nodes that it fuses after their parts, and refuses two equal names.
        self._nodes.append(helper.make_node(operator, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def cast(self, value: str, dtype: type) -> str:
        """Add a cast to the NumPy type `dtype`."""
        return self.apply("Cast", value, to=_element_type(dtype))

    def look_up(self, value: str, known: Sequence[str | int], results: Sequence[int], default: int) -> str:
        """Add a lookup that gives each element of `known` its entry in `results`, and any other the `default`."""
        keys = "keys_strings" if isinstance(known[0], str) else "keys_int64s"
        return self.apply("LabelEncoder", value, **{keys: known}, values_int64s=list(results), default_int64=default)

    def find_positions(self, value: str, known: Sequence[str | int]) -> str:
        """Add a lookup of each element's index in `known`. An element that is not there gets `len(known)`."""
        return self.look_up(value, known, range(len(known)), len(known))

    def finish(self) -> GraphProto:
        """Return the graph as a protobuf message."""
        return helper.make_graph(self._nodes, "spark_gbdt", self._inputs, self._outputs, self._constants)

    def _add_constant(self, array: np.ndarray | np.generic) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(array), next(self._names)))
        return self._constants[-1].name


def _element_type(dtype: type) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declare_tensor(name: str, dtype: type, width: int) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), ["rows", width])


@dataclass(frozen=True)
class OnnxInput:
    """The name and type of the ONNX input for one column."""

    name: str
    dtype: type  # a NumPy type; `object` for strings
    null: str | int | None  # the sentinel for null, in a type that has no NaN


def define_input(name: str, encoder: Encoder) -> OnnxInput:
    """Return a column's input. In a type that has no NaN, null is the first candidate that is not a category."""
    dtype, tables = encoder.export_type, encoder.tables.values()
    assert dtype is not None
    if dtype not in (object, np.int64):
        return OnnxInput(name, dtype, None)
    texts = (f"<null{'_' * extra}>" for extra in count())
    candidates: Iterable[str | int] = texts if dtype is object else count(_MIN_INTEGER)
    null = next(value for value in candidates if all(table.values.index(value).as_py() < 0 for table in tables))
    return OnnxInput(name, dtype, null)


class OnnxFeatures:
    """Computes features from the inputs. Each method adds operators to the graph, and returns its result's name."""

    def __init__(self, graph: Graph, schema: FeatureSchema, inputs: Mapping[str, OnnxInput]) -> None:
        self._graph, self._tables = graph, schema.categories
        self._sources = {
            encoder.span[slot]: (inputs[encoder.column.name], slot)
            for encoder in schema.encoders
            for slot in encoder.tables
        }
        self._codes: dict[int, str] = {}

    def select_numbers(self, source: OnnxInput, slots: np.ndarray) -> str:
        """Select an input's `slots` as float32 (rows, slots), with NaN for null."""
        graph = self._graph
        values = graph.apply("Gather", source.name, slots.astype(np.int64), axis=1)
        if source.dtype is np.int64:
            is_null = graph.apply("Equal", values, np.array(source.null, np.int64))
            values = graph.apply("Where", is_null, np.float64(np.nan), graph.cast(values, np.float64))
        return values if source.dtype is np.float32 else graph.cast(values, np.float32)

    def rank(self, source: OnnxInput, slot: int, borders: Borders) -> str:
        """Compute the rank of an input's slot among its exact borders, as float32 (rows, 1), with NaN for null."""
        graph = self._graph
        values = graph.apply("Gather", source.name, np.array([slot], np.int64), axis=1)
        if source.dtype is np.int64:
            is_null = graph.apply("Equal", values, np.array(source.null, np.int64))
            reachable = np.flatnonzero(borders.doubles <= 2.0**63).tolist()
            integers = [
                borders.find_integer(index) if borders.doubles[index] > -(2.0**64) else _MIN_INTEGER
                for index in reachable
            ]
            limits = np.array([max(integer, _MIN_INTEGER) for integer in integers if integer < 2**63], np.int64)
        else:
            is_null, limits = graph.apply("IsNaN", values), borders.doubles
        reached = graph.cast(graph.apply("GreaterOrEqual", values, limits), np.float32)
        ranks = graph.apply(
            "Sub", graph.apply("ReduceSum", reached, np.array([1], np.int64)), np.float32(borders.below_zero)
        )
        return graph.apply("Where", is_null, np.float32(np.nan), ranks)

    def make_zeros(self, source: OnnxInput) -> str:
        """Make float32 zeros in the shape of the input."""
        return self._graph.apply("ConstantOfShape", self._graph.apply("Shape", source.name))

    def test_membership(self, feature: int, lists: list[tuple[int, ...]]) -> str:
        """Test set membership as float32 (rows, lists): 1 if the list has the row's category code, and otherwise 0.

        ONNX Runtime's built-in set splits have crashed or misrouted rows in several releases.
        """
        graph, listed = self._graph, np.unique(np.concatenate(lists))
        is_member = np.zeros((len(listed) + 1, len(lists)), np.uint8)
        for index, codes in enumerate(lists):
            is_member[listed.searchsorted(codes), index] = 1
        rows = graph.find_positions(self.look_up_codes(feature), listed.tolist())
        return graph.cast(graph.apply("Gather", is_member, rows), np.float32)

    def look_up_statistic(self, statistic: Statistic) -> str:
        """Look up a statistic's values for each row, as float32 (rows, the statistic's features)."""
        graph, codes = self._graph, [self.look_up_codes(feature) for feature in statistic.features]
        if statistic.recodes:
            pairs = zip(statistic.recodes, codes, strict=True)
            codes = [graph.apply("Gather", recodes.astype(np.int64), code) for recodes, code in pairs]
        entries = codes[0]
        if len(codes) > 1 and len(statistic.keys):
            keys = self._mix_bits(codes[0])
            for code in codes[1:]:
                keys = self._mix_bits(graph.apply("Add", keys, code))
            entries = graph.find_positions(keys, statistic.keys.view(np.int64).tolist())
        elif len(codes) > 1:
            entries = graph.apply("Mul", entries, np.int64(0))
        return graph.apply("Gather", np.ascontiguousarray(statistic.values.T), entries)

    def look_up_codes(self, feature: int) -> str:
        """Look up category codes as int64 (rows,). As in the model, the last two are for unseen values and null."""
        if feature not in self._codes:
            graph, (source, slot), table = self._graph, self._sources[feature], self._tables[feature]
            values, null = graph.apply("Gather", source.name, np.int64(slot), axis=1), source.null
            if null is None:
                is_null, null = graph.apply("IsNaN", values), _MIN_INTEGER
                values = graph.cast(graph.apply("Where", is_null, np.float64(null), values), np.int64)
            known, codes = WholeNumbers(table).list_spellings()
            self._codes[feature] = graph.look_up(values, [*known, null], [*codes.tolist(), len(table) + 1], len(table))
        return self._codes[feature]

    def _mix_bits(self, bits: str) -> str:
        """Compute `hashing.mixed` in int64, for which runtimes have more operators. Only the shifts need uint64."""
        graph = self._graph

        def signed(number: int) -> np.ndarray:
            return np.array(number, np.uint64).view(np.int64)

        bits = graph.apply("Add", bits, signed(MIX_OFFSET))
        for shift, factor in ((30, MIX_FIRST), (27, MIX_SECOND), (31, None)):
            shifted = graph.apply("BitShift", graph.cast(bits, np.uint64), np.uint64(shift), direction="RIGHT")
            bits = graph.apply("BitwiseXor", bits, graph.cast(shifted, np.int64))
            bits = bits if factor is None else graph.apply("Mul", bits, signed(factor))
        return bits
