"""The model file: a signature, a version, a JSON header, raw arrays and a checksum.

docs/internals/model-format.md describes it.
"""

import hashlib
import json
import math
import os
import struct
from collections import deque
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.forest import TreeEnsemble
from spark_gbdt.ensemble.rewriting import keep_first_rounds
from spark_gbdt.ensemble.validation import check_contents
from spark_gbdt.errors import ModelFileError
from spark_gbdt.features.borders import Borders
from spark_gbdt.features.category_table import CategoryTable, HashedValues
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.formulas.formula import REFERENCES, Formula, list_tables, read_formula
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.target_statistics import Statistic
from spark_gbdt.io.atomic import describe_recovery, find_complete_copies

VERSION = 2
SIGNATURE = b"\x89GBDT\r\n\x1a"
_PREFIX = struct.Struct("<8sIQ")  # the signature, the version and the header's length
CHECKSUM_BYTES = 32
_LONGEST_REASON = 300  # characters of an error's reason, which may quote the file
_DERIVED_KINDS = ("numeric", "temporal", "categorical", "vector")  # those that follow from a column's entry and table
_TEXT_ARRAYS = ["offsets", "text"]
# The dtype and the number of dimensions of each stored array, by name.
_ARRAYS = {array.name: (array.metadata["dtype"], array.metadata["dimensions"]) for array in fields(TreeEnsemble)}
_ARRAYS |= {
    "integers": ("<i8", 1),
    "offsets": ("<i8", 1),
    "text": ("u1", 1),
    "hashes": ("<u8", 1),
    "keys": ("<u8", 1),
    "statistics": ("<f4", 2),
    "recodes": ("<i4", 1),
    "borders": ("<c16", 1),
    "references": ("<f4", 1),
    "zone": ("<f8", 2),
}


def encode(contents: ModelContents, planned_rounds: int | None = None) -> bytes:
    """Serialize a model in the current format version.

    An unfinished random forest has `planned_rounds`, by which its leaves are divided.
    """
    tables = sorted(contents.schema.categories.items())
    named = [(array.name, getattr(contents.forest, array.name)) for array in fields(TreeEnsemble)]
    for _, table in tables:
        named += zip(_TEXT_ARRAYS if table.is_text else ["integers"], table.arrays, strict=True)
        named.append(("hashes", table.hashed.hashes))
    for statistic in contents.statistics:
        named += [("keys", statistic.keys), ("statistics", statistic.values)]
        named += [("recodes", codes) for codes in statistic.recodes]
    ranked = sorted(contents.schema.borders)
    named += [("borders", contents.schema.borders[feature].points) for feature in ranked]
    named += [(_name_table(part), table) for part, table in list_tables(contents.formulas)]
    header: dict[str, Any] = {
        "objective": contents.objective,
        "classes": contents.classes,
        "average": contents.is_average,
        "parameters": contents.parameters,
        "offset": contents.offset,
        **({"origins": contents.origins} if contents.origins else {}),
        "history": contents.history,
        "metadata": contents.metadata,
        "columns": list(map(_describe_column, contents.schema.columns)),
        "categories": [_describe_table(feature, table) for feature, table in tables],
        "statistics": [
            {"features": statistic.features, "recoded": bool(statistic.recodes)} for statistic in contents.statistics
        ],
        **({"borders": ranked} if ranked else {}),
        **({"formulas": [formula.describe() for formula in contents.formulas]} if contents.formulas else {}),
        "arrays": [{"name": name, "shape": array.shape} for name, array in named],
    }
    if contents.had_sparse_rows:
        header["sparse_rows"] = True
    if planned_rounds is not None:
        header["planned_rounds"] = planned_rounds
    text = json.dumps(header, separators=(",", ":")).encode()
    parts: list[Any] = [_PREFIX.pack(SIGNATURE, VERSION, len(text)), text]
    parts += [np.ascontiguousarray(array, _ARRAYS[name][0]).reshape(-1).data for name, array in named]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return b"".join([*parts, digest.digest()])


def _name_table(part: Formula) -> str:
    return "references" if part.operation in REFERENCES else "zone"


def _describe_column(column: InputColumn) -> dict[str, Any]:
    """Return a column's entry in the header. It holds no kind, so a kind that would be read as another is refused."""
    if column.kind not in _DERIVED_KINDS:
        raise ModelFileError(f"Format version {VERSION} cannot store the {column.kind} column {column.name!r}.")
    entry = {"name": column.name, "slots": column.slots, "time": column.time, "slot_names": column.slot_names}
    return entry | column.reading


def _read_column(described: dict[str, Any]) -> InputColumn:
    entry = dict(described)
    reading = {key: entry.pop(key, None) for key in ("text", "clock", "zone")} | {"is_empty": entry.pop("empty", False)}
    return replace(InputColumn.of_numbers(**entry), **reading)


def _describe_table(feature: int, table: CategoryTable) -> dict[str, Any]:
    type_name = "string" if table.is_text else "integer"
    return {"feature": feature, "type": type_name, "salt": table.hashed.salt.hex(), "screened": table.is_screened}


def decode(data: bytes, source: str, will_resume: bool = False) -> ModelContents:
    """Parse and validate a model file's bytes, or raise ModelFileError. `source` names them in the message.

    An unfinished random forest becomes the mean of its trees, unless its fit `will_resume`.
    """
    if not data.startswith(SIGNATURE):
        raise ModelFileError(f"{source} is not a spark-gbdt model: it does not begin with the format's signature.")
    body, checksum = memoryview(data)[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
    if len(body) < _PREFIX.size:
        raise ModelFileError(f"{source} is truncated.")
    _, version, header_bytes = _PREFIX.unpack_from(body)
    if version > VERSION:
        raise ModelFileError(f"{source} has format version {version}, and this release reads up to {VERSION}. Upgrade.")
    if hashlib.sha256(body).digest() != checksum:
        raise ModelFileError(f"{source} is truncated or corrupt: its checksum does not match.")
    try:
        if version < 1:
            raise ValueError("there is no format version 0")
        header = json.loads(bytes(body[_PREFIX.size :][:header_bytes]))
        contents = _read_contents(version, header, _Arrays(header["arrays"], body[_PREFIX.size + header_bytes :]))
        check_contents(contents)
        if "planned_rounds" in header and not will_resume:
            check_contents(contents := _finish_forest(contents, header["planned_rounds"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ModelFileError(f"{source} is malformed: {error!r:.{_LONGEST_REASON}}") from None
    # Which columns are categorical can be told only now that the tables are known to belong to features.
    return replace(contents, schema=contents.schema.with_categories(contents.schema.categories))


def _finish_forest(contents: ModelContents, planned_rounds: Any) -> ModelContents:
    """Return a random forest whose leaves are divided by the rounds that it has, instead of those that were planned."""
    forest = contents.forest
    if not (contents.is_average and type(planned_rounds) is int and 0 < forest.rounds <= planned_rounds < 2**63):
        raise ValueError("only a forest has planned rounds, and they are at least its rounds")
    with np.errstate(over="ignore"):  # the caller refuses leaves that are too large
        values = forest.values * np.float32(planned_rounds / forest.rounds)
    return replace(contents, forest=replace(forest, values=values))


class _Arrays:
    """Reads the arrays that follow the header, in the order in which the header lists them."""

    def __init__(self, described: list[dict[str, Any]], data: memoryview) -> None:
        self._described, self._data = deque(described), data

    def take(self, name: str) -> np.ndarray:
        """Read the next array, which must have this name."""
        if not self._described or self._described[0]["name"] != name:
            raise ValueError(f"array {name} is not in its place")
        (dtype, dimensions), shape = _ARRAYS[name], self._described.popleft()["shape"]
        if len(shape) != dimensions or min(shape) < 0:
            raise ValueError(f"array {name} has shape {shape}")
        array = np.frombuffer(self._data, dtype, math.prod(shape)).reshape(shape).copy()  # the copy aligns it
        self._data = self._data[array.nbytes :]
        return array

    def finish(self) -> None:
        """Raise ValueError if any arrays or bytes are left unread."""
        if self._described or len(self._data):
            raise ValueError("bytes follow the last array")


def _read_contents(version: int, header: dict[str, Any], arrays: _Arrays) -> ModelContents:
    forest = TreeEnsemble(*(arrays.take(array.name) for array in fields(TreeEnsemble)))
    tables = {table["feature"]: _read_table(version, table, arrays) for table in header["categories"]}
    if len(tables) < len(header["categories"]):
        raise ValueError("a feature has two category tables")
    statistics = tuple(_read_statistic(entry, arrays) for entry in header["statistics"])
    borders = {feature: Borders(arrays.take("borders")) for feature in header.get("borders", [])}
    if len(borders) < len(header.get("borders", [])):
        raise ValueError("a feature has two lists of borders")
    formulas = tuple(
        read_formula(entry).with_tables(lambda part: arrays.take(_name_table(part)))
        for entry in header.get("formulas", [])
    )
    arrays.finish()
    schema = FeatureSchema(tuple(map(_read_column, header["columns"])), tables, borders)
    return ModelContents(
        header["objective"],
        header["classes"],
        schema,
        forest,
        header["average"],
        statistics,
        tuple(header["parameters"]),
        header["offset"],
        header["history"],
        header["metadata"],
        had_sparse_rows=header.get("sparse_rows", False),
        origins=tuple(header.get("origins", ())),
        formulas=formulas,
    )


def _read_statistic(described: dict[str, Any], arrays: _Arrays) -> Statistic:
    features, is_recoded = tuple(described["features"]), described["recoded"]
    keys, values = arrays.take("keys"), arrays.take("statistics")
    return Statistic(features, keys, values, tuple(arrays.take("recodes") for _ in features if is_recoded))


def _read_table(version: int, described: dict[str, Any], arrays: _Arrays) -> CategoryTable:
    values = _read_values(described["type"], arrays)
    if version == 1:
        return CategoryTable(values, is_screened=False)
    hashed = HashedValues(bytes.fromhex(described["salt"]), arrays.take("hashes"))
    return CategoryTable(values, hashed, described["screened"])


def _read_values(type_name: str, arrays: _Arrays) -> pa.Array:
    if {"integer": True, "string": False}[type_name]:
        return pa.array(arrays.take("integers"))
    offsets, text = map(arrays.take, _TEXT_ARRAYS)
    if not len(offsets) or offsets[0] or offsets[-1] != len(text):
        raise ValueError("offsets do not span their text")
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))


def read_model(path: Path) -> ModelContents:
    """Read a model file, or the folder that a Spark model was saved to, with the rounds that this model scores with.

    If that fails after an interrupted overwrite, the error says where the complete copies are.
    """
    try:
        if path.is_dir():
            return _apply_saved_rounds(decode(_read_folder(path), str(path)), path)
        return decode(_read_file(path), str(path))
    except (ModelFileError, FileNotFoundError) as error:
        real = Path(os.path.realpath(path)) if path.is_symlink() else path
        if suffixes := _find_copies(real.parent, real.name) + ["/" + suffix for suffix in _find_copies(real, "")]:
            raise ModelFileError(describe_recovery(str(real), suffixes)) from error
        raise


def _find_copies(folder: Path, name: str) -> list[str]:
    """Return the suffixes of the copies of `name` in `folder` that exist and are marked as complete."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [suffix for suffix in find_complete_copies(name, names) if name + suffix in names]


def _read_file(path: Path) -> bytes:
    with open(path, "rb") as file:
        start = file.peek(len(SIGNATURE))[: len(SIGNATURE)]
        return file.read() if SIGNATURE.startswith(start) else start  # a file that is no model may be huge


def _apply_saved_rounds(contents: ModelContents, path: Path) -> ModelContents:
    """Return the rounds that a saved Spark model's `numTreesToUse` selects."""
    try:
        lines = [line for part in sorted((path / "metadata").glob("part-*")) for line in part.read_bytes().splitlines()]
        rounds = json.loads(lines[0])["paramMap"].get("numTreesToUse") if lines else None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ModelFileError(f"The metadata of the model at {path} is damaged.") from None
    if rounds is not None and not (type(rounds) is int and 0 <= rounds <= contents.forest.rounds):
        raise ModelFileError(f"The model at {path} has {contents.forest.rounds} rounds, but numTreesToUse is {rounds}.")
    return keep_first_rounds(contents, rounds)


def _read_folder(path: Path) -> bytes:
    import pyarrow.parquet as pq

    parts = sorted((path / "booster").glob("*.parquet"))
    if not parts:
        raise ModelFileError(
            f"{path} is a folder, but not that of a saved spark-gbdt model: it has no booster/*.parquet. "
            "For a pipeline, name the model's folder under stages/."
        )
    try:
        chunks = pa.concat_tables(pq.ParquetFile(part).read() for part in parts).sort_by("index")
        return b"".join(chunks["bytes"].to_pylist())
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is truncated or corrupt: {error}") from None
