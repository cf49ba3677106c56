"""Exports a model as one ONNX graph, from the raw columns through the trees to the predictions."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import helper

from spark_gbdt import __version__
from spark_gbdt.backends.records import MIN_EXPONENT
from spark_gbdt.convert.onnx_formulas import OnnxCalculator
from spark_gbdt.convert.onnx_graph import ML_DOMAIN, Graph, OnnxFeatures, OnnxInput, define_input
from spark_gbdt.convert.plain_model import make_distinct
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.links import MIN_SHARE
from spark_gbdt.features.formulas.formula import find_features
from spark_gbdt.params.objectives import OBJECTIVES

_OPSETS, _IR_VERSION = {"": 18, ML_DOMAIN: 3}, 8  # the first versions with bitwise operators
_OUTPUTS = ("prediction", "margin")


def encode_onnx(contents: ModelContents, fingerprint: str) -> bytes:
    """Return the serialized ONNX model, whose outputs are the predictions and the margins."""
    inputs, output_names = _define_interface(contents)
    graph, forest = Graph([*(onnx_input.name for onnx_input in inputs.values()), *output_names]), contents.forest
    widths = {column.name: len(span) for column, span in contents.schema.spans()}
    for column, onnx_input in inputs.items():
        graph.add_input(onnx_input.name, onnx_input.dtype, widths.get(column, 1))

    features = OnnxFeatures(graph, contents.schema, inputs)
    margins = _add_trees(graph, forest, *_add_matrix(graph, contents, features, inputs))
    if contents.origins:
        margins = graph.apply("Add", graph.cast(margins, np.float64), np.array(contents.origins))
        if contents.offset is not None:
            margins = graph.apply("Add", margins, graph.cast(inputs[contents.offset].name, np.float64))
    elif contents.offset is not None:
        margins = graph.apply("Add", margins, features.select_numbers(inputs[contents.offset], np.zeros(1)))
    for name, value in zip(output_names, (_add_link(graph, contents, margins), margins), strict=True):
        graph.add_output(name, value, contents.dtype, len(forest.base_margins))

    model = helper.make_model(
        graph.finish(),
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
        ir_version=_IR_VERSION,
        producer_name="spark-gbdt",
        producer_version=__version__,
    )
    nulls = {onnx_input.name: onnx_input.null for onnx_input in inputs.values() if onnx_input.null is not None}
    properties = {"fingerprint": fingerprint, "objective": contents.objective}
    helper.set_model_props(model, properties | {"classes": json.dumps(contents.classes), "nulls": json.dumps(nulls)})
    return bytes(model.SerializeToString())


def _define_interface(contents: ModelContents) -> tuple[dict[str, OnnxInput], list[str]]:
    """Return the inputs by column name, and the output names. An offset that is also a feature has one input."""
    schema = contents.schema
    columns = [column.name for column in schema.columns]
    columns += [contents.offset] if contents.offset is not None and contents.offset not in columns else []
    names = make_distinct([*(name or "_" for name in columns), *_OUTPUTS], [*columns, *_OUTPUTS])
    inputs = {column: OnnxInput(name, np.float32, None) for column, name in zip(columns, names, strict=False)}
    for encoder, name in zip(schema.encoders, names, strict=False):
        inputs[encoder.column.name] = define_input(name, encoder)
    for timestamp in map(schema.find_column, find_features(contents.formulas, "seconds")):
        inputs[timestamp.name] = replace(inputs[timestamp.name], dtype=np.float64, null=None)
    if contents.origins and contents.offset is not None and inputs[contents.offset].dtype is np.float32:
        inputs[contents.offset] = replace(inputs[contents.offset], dtype=np.float64)
    return inputs, names[len(columns) :]


def _add_matrix(
    graph: Graph, contents: ModelContents, features: OnnxFeatures, inputs: Mapping[str, OnnxInput]
) -> tuple[str, np.ndarray]:
    """Add operators that build a float32 matrix of everything that the trees split on.

    Return the matrix's name, and for each node the column that it tests.
    """
    forest, schema = contents.forest, contents.schema
    # The last entry is for the leaves' feature, -1.
    parts, columns, width = [], np.zeros(contents.width + 1, np.int64), 0
    is_used = np.zeros(len(columns), bool)
    is_used[forest.features[forest.category_counts == 0]] = True
    for feature, borders in schema.borders.items():
        span = schema.feature_names.find_span(schema.feature_names.find_column(feature))
        parts.append(features.rank(inputs[schema.find_column(feature).name], feature - span.start, borders))
        columns[feature], is_used[feature], width = width, False, width + 1
    for column, span in schema.spans():
        if len(slots := np.flatnonzero(is_used[span.start : span.stop])):
            parts.append(features.select_numbers(inputs[column.name], slots))
            columns[span.start + slots], width = width + np.arange(len(slots)), width + len(slots)
    calculator = OnnxCalculator(graph, schema, features, inputs)
    for feature, formula in enumerate(contents.formulas, len(schema.feature_names)):
        parts.append(graph.cast(calculator.compute(formula).name, np.float32))
        columns[feature], width = width, width + 1
    first = contents.first_statistic
    for statistic in contents.statistics:
        parts.append(features.look_up_statistic(statistic))
        rows = np.arange(len(statistic.values))
        columns[first + rows], first, width = width + rows, first + len(rows), width + len(rows)

    by_node, ends = columns[forest.features], forest.category_counts.cumsum()
    nodes_by_feature: dict[int, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for node in np.flatnonzero(forest.category_counts).tolist():
        codes = forest.categories[ends[node] - forest.category_counts[node] : ends[node]]
        nodes_by_feature[int(forest.features[node])][tuple(codes.tolist())].append(node)
    for feature, by_list in nodes_by_feature.items():
        parts.append(features.test_membership(feature, list(by_list)))
        for nodes in by_list.values():
            by_node[nodes], width = width, width + 1
    # Even trees that never split need to know the number of rows.
    return graph.apply("Concat", *parts or [features.make_zeros(inputs[schema.columns[0].name])], axis=1), by_node


def _add_trees(graph: Graph, forest: TreeEnsemble, matrix: str, columns: np.ndarray) -> str:
    """Add the tree ensemble operator, and return the name of the margins. `columns` has each node's matrix column."""
    is_split, is_categorical = forest.features >= 0, forest.category_counts > 0
    trees = np.repeat(np.arange(len(forest.tree_sizes)), forest.tree_sizes)
    nodes = np.arange(len(trees)) - forest.roots[trees]
    leaves = np.flatnonzero(~is_split)
    width = forest.values.shape[1]
    # An unlisted category has a membership of 0, and goes the same way as missing values.
    is_swapped = is_categorical & (forest.missing_goes_left == 0)
    outputs = trees[leaves, None] % forest.trees_per_round + np.arange(width)
    # The base margins go into the first round's leaves. ONNX Runtime would add `base_values` last, and with a large
    # base margin the order of float32 additions changes the result.
    bases = forest.base_margins[outputs] * (trees[leaves, None] < forest.trees_per_round)
    arrays = {
        "nodes_treeids": trees,
        "nodes_nodeids": nodes,
        "nodes_featureids": columns,
        "nodes_modes": np.where(is_split, "BRANCH_LT", "LEAF"),
        "nodes_values": np.where(is_categorical, 0.5, forest.strict_thresholds),
        "nodes_truenodeids": np.where(is_split, forest.left_children + is_swapped, 0),
        "nodes_falsenodeids": np.where(is_split, forest.left_children + ~is_swapped, 0),
        "nodes_missing_value_tracks_true": forest.missing_goes_left * (is_split & ~is_categorical),
        "target_treeids": trees[leaves].repeat(width),
        "target_nodeids": nodes[leaves].repeat(width),
        "target_ids": outputs.ravel(),
        "target_weights": (forest.values[leaves] + bases).ravel(),
    }
    attributes = {name: array.tolist() for name, array in arrays.items()}
    return graph.apply("TreeEnsembleRegressor", matrix, n_targets=len(forest.base_margins), **attributes)


def _add_link(graph: Graph, contents: ModelContents, margins: str) -> str:
    """Add the operators that turn margins into predictions, as `links.responses` does."""
    link, outputs = OBJECTIVES[contents.objective].link, len(contents.forest.base_margins)
    if link == "identity":
        return margins
    if link == "sorted":
        return graph.apply("TopK", margins, np.array([outputs], np.int64), axis=1, largest=0)
    if contents.is_average:
        shares = graph.apply("Clip", margins, MIN_SHARE, np.float32(1 - MIN_SHARE))
        if link == "logistic":
            return shares
        return graph.apply("Div", shares, graph.apply("ReduceSum", shares, np.array([1], np.int64)))
    if link == "softmax":
        return graph.apply("Softmax", margins, axis=1)
    bounded = graph.apply("Clip", margins, contents.dtype(MIN_EXPONENT), contents.dtype(-MIN_EXPONENT))
    if link == "log":
        return graph.apply("Exp", bounded)
    # ONNX Runtime's Sigmoid has no relative precision near 0.
    return graph.apply("Reciprocal", graph.apply("Add", graph.apply("Exp", graph.apply("Neg", bounded)), np.float32(1)))
