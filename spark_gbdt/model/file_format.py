"""The model file: a signature, a version, a JSON header, raw arrays and a checksum. See docs/model-format.md."""

import hashlib
import json
import math
import struct
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.data.columns import is_text
from spark_gbdt.data.schema import FeatureSchema, InputColumn
from spark_gbdt.errors import ModelFileError
from spark_gbdt.model.checks import check_contents
from spark_gbdt.model.contents import ModelContents
from spark_gbdt.model.forest import Forest

VERSION = 1
_SIGNATURE = b"\x89GBDT\r\n\x1a"
_PREFIX = struct.Struct("<8sIQ")  # the signature, the version and the header's length
_CHECKSUM_BYTES = 32
_CATEGORY_TYPES = {"string": pa.large_string(), "integer": pa.int64()}


def encode(contents: ModelContents) -> bytes:
    arrays = {
        array.name: np.ascontiguousarray(getattr(contents.forest, array.name), array.metadata["dtype"])
        for array in fields(Forest)
    }
    header = {
        "objective": contents.objective,
        "classes": contents.classes,
        "average": contents.is_average,
        "columns": [asdict(column) for column in contents.schema.columns],
        "categories": [
            {"feature": feature, "type": "string" if is_text(table.type) else "integer", "values": table.to_pylist()}
            for feature, table in sorted(contents.schema.categories.items())
        ],
        "arrays": [{"name": name, "shape": array.shape} for name, array in arrays.items()],
    }
    text = json.dumps(header, separators=(",", ":")).encode()
    body = b"".join([_PREFIX.pack(_SIGNATURE, VERSION, len(text)), text, *map(np.ndarray.tobytes, arrays.values())])
    return body + hashlib.sha256(body).digest()


def decode(data: bytes, source: str) -> ModelContents:
    """`source` names the bytes in an error."""
    if not data.startswith(_SIGNATURE):
        raise ModelFileError(f"{source} is not a spark-gbdt model: it does not begin with the format's signature.")
    body, checksum = memoryview(data)[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(body) < _PREFIX.size:
        raise ModelFileError(f"{source} is truncated.")
    _, version, header_bytes = _PREFIX.unpack_from(body)
    if version > VERSION:
        raise ModelFileError(f"{source} has format version {version}, and this release reads up to {VERSION}. Upgrade.")
    if hashlib.sha256(body).digest() != checksum:
        raise ModelFileError(f"{source} is truncated or corrupt: its checksum does not match.")
    try:
        header = json.loads(bytes(body[_PREFIX.size :][:header_bytes]))
        forest = _forest(header["arrays"], body[_PREFIX.size + header_bytes :])
        contents = ModelContents(
            header["objective"], header["classes"], _schema(header), forest, header.get("average", False)
        )
        check_contents(contents)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ModelFileError(f"{source} is malformed: {error!r}") from None
    return contents


def _schema(header: dict[str, Any]) -> FeatureSchema:
    return FeatureSchema(
        tuple(InputColumn(**column) for column in header["columns"]),
        {table["feature"]: pa.array(table["values"], _CATEGORY_TYPES[table["type"]]) for table in header["categories"]},
    )


def _forest(described: list[dict[str, Any]], data: memoryview) -> Forest:
    known = {array.name: array.metadata for array in fields(Forest)}
    arrays, position = {}, 0
    for array in described:
        name, shape = array["name"], array["shape"]
        if len(shape) != known[name]["dimensions"] or min(shape) < 0:
            raise ValueError(f"array {name} has shape {shape}")
        # The copy aligns the array.
        arrays[name] = np.frombuffer(data, known[name]["dtype"], math.prod(shape), position).reshape(shape).copy()
        position += arrays[name].nbytes
    if position != len(data):
        raise ValueError("bytes follow the last array")
    return Forest(**arrays)
