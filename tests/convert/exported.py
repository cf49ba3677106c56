"""Scores exported files as docs/guides/export.md tells a user to, with nothing of this library."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from tests.tables import dense_values


def category_file(path):
    return json.loads(Path(f"{path}.categories.json").read_text())


def raw_values(table, column):
    """As Python values: days and seconds for times, and lists for arrays and Vectors."""
    values = table[column]
    if pa.types.is_timestamp(values.type):
        return [value and value.timestamp() for value in values.cast(pa.timestamp("us", "UTC")).to_pylist()]
    if pa.types.is_struct(values.type):
        return [dense_values(row) for row in values.to_pylist()]
    return (values.cast(pa.int32()) if pa.types.is_date(values.type) else values).to_pylist()


def matrix_for(path, table):
    """The float64 matrix that the XGBoost or LightGBM model at `path` takes."""
    features, columns = category_file(path)["features"], []
    raw = {name: raw_values(table, name) for name in {feature["column"] for feature in features}}
    for feature in features:
        values = raw[feature["column"]]
        if "slot" in feature:
            values = [None if row is None else row[feature["slot"]] for row in values]
        if "codes" in feature:
            codes = dict(zip(feature["values"], feature["codes"], strict=True))
            values = [
                None if value is None or value != value else codes.get(value, feature["unseen"]) for value in values
            ]
        columns.append(np.array(values, np.float64))
    return np.column_stack(columns)


def xgboost_input(path, table, **options):
    """The loaded model and its DMatrix."""
    import xgboost

    model = xgboost.Booster({"nthread": 1}, model_file=path)
    return model, xgboost.DMatrix(matrix_for(path, table), feature_names=model.feature_names, nthread=1, **options)


def onnx_session(path):
    import onnx
    import onnxruntime

    names = [node.name for node in onnx.load(path, "protobuf").graph.node]
    assert all(names) and len(set(names)) == len(names)  # which some releases of ONNX Runtime need
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def onnx_feed(session, table):
    nulls = json.loads(session.get_modelmeta().custom_metadata_map["nulls"])
    kinds = {"string": object, "int64": np.int64, "float": np.float32, "double": np.float64}
    feed = {}
    for wanted in session.get_inputs():
        null, width = nulls.get(wanted.name, np.nan), wanted.shape[1]
        rows = [
            value if isinstance(value, list | np.ndarray) else [value] * width
            for value in raw_values(table, wanted.name)
        ]
        values = [[null if value is None or value != value else value for value in row] for row in rows]
        with np.errstate(over="ignore"):
            feed[wanted.name] = np.array(values, kinds[wanted.type[len("tensor(") : -1]]).reshape(-1, width)
    return feed
