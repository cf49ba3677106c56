"""Translates the Catalyst operators and expressions that are understood, and refuses all others."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from spark_gbdt.spark.direct import expressions
from spark_gbdt.spark.direct.expressions import Expression, Step
from spark_gbdt.spark.direct.refusal import Refusal
from spark_gbdt.spark.direct.values import arrow_type_of, class_name, elements, scalar

_OPERATORS = "org.apache.spark.sql.execution."
_EXPRESSIONS = "org.apache.spark.sql.catalyst.expressions."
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

Positions = dict[int, int]  # of an operator's input columns, by Catalyst's expression id


def split_plan(plan: Any) -> tuple[Any, list[Any]]:
    """The file scan at the foot of a physical plan, and the projections and filters on it, lowest first."""
    operators: list[Any] = []
    while (name := class_name(plan).removeprefix(_OPERATORS)) != "FileSourceScanExec":
        if name == "columnar.InMemoryTableScanExec":
            raise Refusal("the input is cached")
        if name not in ("ProjectExec", "FilterExec"):
            raise Refusal(f"the plan has the step {plan.nodeName()}")
        operators.insert(0, plan)
        plan = plan.child()
    return plan, operators


def translate(output: Sequence[Any], operators: Sequence[Any], pushes_filters: bool) -> list[Step]:
    """`output` holds the attributes of the scan."""
    steps: list[Step] = []
    for operator in operators:
        positions = {attribute.exprId().id(): position for position, attribute in enumerate(output)}
        if operator.nodeName() == "Filter":
            steps.append(expressions.Filter(_expression(operator.condition(), positions), pushes_filters))
        else:
            output = list(elements(operator.projectList()))
            if not output:
                raise Refusal("the plan has a step without columns")
            steps.append(expressions.Projection(tuple(_expression(node, positions) for node in output)))
    return steps


def _expression(node: Any, positions: Positions) -> Expression:
    match name := class_name(node).removeprefix(_EXPRESSIONS):
        case "AttributeReference":
            return expressions.Column(positions[node.exprId().id()])
        case "Alias":
            return _expression(node.child(), positions)
        case "Literal":
            return expressions.Constant(scalar(node.value(), arrow_type_of(node.dataType())))
        case "GetStructField":
            return expressions.StructField(_expression(node.child(), positions), node.ordinal())
        case "Cast":
            return expressions.Cast(_expression(node.child(), positions), arrow_type_of(node.dataType()))
        case _ if name in _COMPARISONS:
            return expressions.Comparison(_COMPARISONS[name], *_children(node, positions))
        case _ if name in _LOGIC:
            return expressions.Logic(_LOGIC[name], _children(node, positions))
        case "IsNaN":
            return expressions.IsNaN(_expression(node.child(), positions))
        case "AtLeastNNonNulls" if operands := _children(node, positions):
            return expressions.EnoughValues(node.n(), operands)
        case "In":
            operand, *members = _children(node, positions)
            values = [member.value for member in members if isinstance(member, expressions.Constant)]
            if len(values) < len(members):
                raise Refusal("an IN list has more than constants")
            return expressions.Membership(operand, pa.array(values, arrow_type_of(node.value().dataType())))
        case "InSet":
            kind = arrow_type_of(node.child().dataType())
            values = [scalar(value, kind) for value in elements(node.hset())]
            return expressions.Membership(_expression(node.child(), positions), pa.array(values, kind))
        case "ScalaUDF" if class_name(node.function()).startswith(_ASSEMBLER):
            return _assembly(node, positions)
    raise Refusal(f"the plan has the expression {node.nodeName()}")


def _children(node: Any, positions: Positions) -> tuple[Expression, ...]:
    return tuple(_expression(child, positions) for child in elements(node.children()))


def _assembly(node: Any, positions: Positions) -> Expression:
    # handleInvalid shows only in what the function has captured: each input's length, and whether to keep NaN.
    function, arguments = node.function(), list(elements(node.children()))
    captured = list(function.getClass().getDeclaredFields())
    shape = [field.getType().getName() for field in captured] + [class_name(argument) for argument in arguments]
    if shape != ["[I", "boolean", _EXPRESSIONS + "CreateNamedStruct"]:
        raise Refusal("the plan has a VectorAssembler of an unknown form")
    captured[1].setAccessible(True)
    operands = tuple(_expression(value, positions) for value in elements(arguments[0].valExprs()))
    if not operands:
        raise Refusal("a VectorAssembler has no inputs")
    return expressions.Assembly(operands, captured[1].get(function))
