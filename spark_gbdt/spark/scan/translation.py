"""Translates the Catalyst operators and expressions that are understood, and refuses all others."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from spark_gbdt.errors import UnsupportedScan
from spark_gbdt.parquet import expressions
from spark_gbdt.parquet.expressions import Expression, Step
from spark_gbdt.spark.scan.values import convert_java_type, convert_type, convert_value, get_class_name, iterate_scala

_EXPRESSIONS = "org.apache.spark.sql.catalyst.expressions."
_OPERATORS = "org.apache.spark.sql.execution."
_ASSEMBLER = "org.apache.spark.ml.feature.VectorAssembler$$Lambda"
_COMPARISONS: dict[str, Any] = {
    "EqualTo": "=",
    "EqualNullSafe": "<=>",
    "LessThan": "<",
    "LessThanOrEqual": "<=",
    "GreaterThan": ">",
    "GreaterThanOrEqual": ">=",
}
_LOGIC: dict[str, Any] = {
    "And": "and_kleene",
    "Or": "or_kleene",
    "Not": "invert",
    "IsNull": "is_null",
    "IsNotNull": "is_valid",
}


@dataclass(eq=False)
class Node:
    """A Catalyst expression. `fields` is its JSON form, and `position` its index among its parent's children."""

    fields: dict[str, Any]
    owner: Any  # the parent Node, or the JVM object if this is the root
    position: int
    children: list["Node"] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The expression's class name. A class from outside Catalyst keeps its package."""
        return self.fields["class"].removeprefix(_EXPRESSIONS)

    def to_java(self) -> Any:
        """Return the expression's JVM object, for constants and functions, which JSON does not give exactly."""
        return self.owner.to_java().children().apply(self.position) if isinstance(self.owner, Node) else self.owner


def split_plan(plan: Any) -> tuple[Any, list[Any]]:
    """Return the file scan at the bottom of a physical plan, and the projections and filters on it, lowest first."""
    operators: list[Any] = []
    while (name := get_class_name(plan).removeprefix(_OPERATORS)) != "FileSourceScanExec":
        if name == "columnar.InMemoryTableScanExec":
            raise UnsupportedScan("the input is cached")
        if name not in ("ProjectExec", "FilterExec"):
            raise UnsupportedScan(f"the plan has the step {plan.nodeName()}")
        operators.insert(0, plan)
        plan = plan.child()
    return plan, operators


def translate(jvm: Any, operators: Sequence[Any], pushes_filters: bool) -> list[Step]:
    """Translate the operators above a scan into the steps that the workers apply to its rows."""
    steps: list[Step] = []
    for operator in operators:
        if operator.nodeName() == "Filter":
            (condition,) = _fetch_trees(jvm, operator.expressions(), operator.child())
            steps.append(expressions.Filter(_translate_expression(condition), pushes_filters))
        else:
            output = _fetch_trees(jvm, operator.projectList(), operator.child())
            if not output:
                raise UnsupportedScan("the plan has a step without columns")
            steps.append(expressions.Projection(_translate_all(output)))
    return steps


def _fetch_trees(jvm: Any, sequence: Any, source: Any) -> list[Node]:
    """Return a tree of `Node`s for each expression in a Scala sequence, whose columns come from the plan `source`.

    All come in one call to the JVM, since a call for each node takes seconds on a wide table.
    """
    columns = getattr(jvm, _EXPRESSIONS + "package$AttributeSeq")(source.output())
    by_position = getattr(jvm, _EXPRESSIONS + "BindReferences").bindReferences(sequence, columns)
    holder = getattr(jvm, _EXPRESSIONS + "CreateArray")(by_position, False)
    return _build_tree(iter(json.loads(holder.toJSON())), holder, 0).children


def _build_tree(parents_first: Iterator[dict[str, Any]], owner: Any, position: int) -> Node:
    node = Node(next(parents_first), owner, position)
    node.children = [_build_tree(parents_first, node, child) for child in range(node.fields["num-children"])]
    return node


def _translate_expression(node: Node) -> Expression:
    match node.name, node.children:
        case "BoundReference", []:
            return expressions.Column(node.fields["ordinal"])
        case "Alias", [child]:
            return _translate_expression(child)
        case "Literal", []:
            return expressions.Constant(convert_value(node.to_java().value(), convert_type(node.fields["dataType"])))
        case "GetStructField", [child]:
            return expressions.StructField(_translate_expression(child), node.fields["ordinal"])
        case "Cast", [child]:
            return expressions.Cast(_translate_expression(child), convert_type(node.fields["dataType"]))
        case name, [_, _] if name in _COMPARISONS:
            return expressions.Comparison(_COMPARISONS[name], *_translate_all(node.children))
        case name, children if name in _LOGIC:
            return expressions.Logic(_LOGIC[name], _translate_all(children))
        case "IsNaN", [child]:
            return expressions.IsNaN(_translate_expression(child))
        case "AtLeastNNonNulls", [_, *_]:
            return expressions.AtLeastNonNull(node.fields["n"], _translate_all(node.children))
        case "In", [child, *members] if all(member.name == "Literal" for member in members):
            return _translate_membership(child, [member.to_java().value() for member in members])
        case "InSet", [child]:
            return _translate_membership(child, list(iterate_scala(node.to_java().hset())))
        case "ScalaUDF", [inputs] if get_class_name(node.to_java().function()).startswith(_ASSEMBLER):
            return _translate_assembler(node.to_java().function(), inputs)
    raise UnsupportedScan(f"the plan has the expression {node.name}")


def _translate_all(nodes: Sequence[Node]) -> tuple[Expression, ...]:
    return tuple(_translate_expression(node) for node in nodes)


def _translate_membership(operand: Node, members: Sequence[Any]) -> Expression:
    dtype = convert_java_type(operand.to_java().dataType())  # Spark has cast the members to it
    values = pa.array([convert_value(member, dtype) for member in members], dtype)
    return expressions.Membership(_translate_expression(operand), values)


def _translate_assembler(function: Any, inputs: Node) -> Expression:
    # handleInvalid shows only in what the function has captured: each input's length, and whether to keep NaN.
    captured = list(function.getClass().getDeclaredFields())
    shape = [*(member.getType().getName() for member in captured), inputs.name]
    if shape != ["[I", "boolean", "CreateNamedStruct"] or not inputs.children:
        raise UnsupportedScan("the plan has a VectorAssembler of an unknown form")
    captured[1].setAccessible(True)
    values = inputs.children[1::2]  # each follows its name
    return expressions.Assembly(_translate_all(values), captured[1].get(function))
