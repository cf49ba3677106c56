"""Exports a model to XGBoost, LightGBM or ONNX format. See docs/guides/export.md."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from spark_gbdt.convert import lightgbm_text, xgboost_json
from spark_gbdt.convert.manual_steps import check_steps, parse_steps
from spark_gbdt.convert.plain_model import CodeBook, make_code_books, make_distinct, make_plain_trees
from spark_gbdt.convert.rare_values import restore_rare_values
from spark_gbdt.convert.refusals import check_exportable
from spark_gbdt.convert.sparse_rows import route_missing_as_zero
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.ensemble.thresholds import trim_borders
from spark_gbdt.errors import SettingError
from spark_gbdt.features.encoders.whole_numbers import WholeNumbers
from spark_gbdt.io.atomic import write_atomically, write_together
from spark_gbdt.params.settings import EXPORT_FORMATS
from spark_gbdt.params.specs import Spec, to_flag
from spark_gbdt.utils.out_of_memory import explain_memory_errors

_FORMAT = Spec(str, "xgboost", "What `export` writes.", choices=EXPORT_FORMATS)
_SPARSE = Spec(to_flag, None, "Whether XGBoost will score sparse rows.", takes="True or False")
_BY_SUFFIX = {".json": "xgboost", ".txt": "lightgbm", ".onnx": "onnx"}


def format_for(path: str | os.PathLike[str], given: str | None, argument: str = "format") -> str:
    """Return the export format: `given`, or else the one that the path's suffix implies.

    `argument` is the option that the error message tells the user to pass.
    """
    format = _BY_SUFFIX.get(Path(path).suffix.lower()) if given is None else given
    if format is None:
        raise SettingError(f"The format of {path} is not clear. Pass {argument} xgboost, lightgbm or onnx.")
    return str(_FORMAT.checked("format", format))


@explain_memory_errors("export")
def export(
    contents: ModelContents,
    path: str | os.PathLike[str],
    format: str | None,
    data: Any = None,
    *,
    sparse: bool | None = None,
    manual_steps: str | Iterable[str] = (),
) -> None:
    """Write the model to `path`, as `Booster.export` describes. If writing fails, existing files stay as they were.

    XGBoost and LightGBM also get `<path>.categories.json`.
    """
    sparse, steps = _SPARSE.checked("sparse", sparse), parse_steps(manual_steps)
    path, format = Path(path), format_for(path, format)
    fingerprint, contents = contents.fingerprint(), trim_borders(contents)
    check_exportable(contents, format)
    if format == "onnx" and find_spec("onnx") is None:
        raise ModuleNotFoundError("Exporting to ONNX needs onnx, the `onnx` extra: pip install onnx", name="onnx")
    contents = restore_rare_values(contents, data, format)
    if format == "onnx":
        check_exportable(contents, format)  # check again, since the restored values can be larger than their hashes
        from spark_gbdt.convert.onnx_model import encode_onnx

        write_atomically(path, encode_onnx(contents, fingerprint))
        return
    writer = xgboost_json if format == "xgboost" else lightgbm_text
    is_for_sparse = format == "xgboost" and (contents.had_sparse_rows if sparse is None else sparse)
    # A sparse matrix would drop a code of 0, and XGBoost would take it for null.
    books = make_code_books(contents, "codes" not in steps, first_code=int(is_for_sparse))
    link = writer.find_missing_link(contents)
    check_steps(contents, format, books, link, steps)
    trees = make_plain_trees(contents, books)
    if is_for_sparse:
        never_zero = [feature for feature, book in books.items() if book.is_needed]
        trees = route_missing_as_zero(trees, contents.schema, never_zero, may_lose_missing=bool(sparse))
    given = list(contents.schema.feature_names)
    names = [writer.FORBIDDEN_IN_NAMES.sub("_", name) or "_" for name in given]
    for feature in books if format == "xgboost" else ():
        # XGBoost would take the codes of a pandas category column for the model's, but refuses a frame of other names.
        # A list of categories in the file would keep Treelite from loading it.
        names[feature] += "_code"
    names = make_distinct(names, given)
    texts = {
        Path(f"{path}.categories.json"): _format_category_file(contents, fingerprint, books, names, link),
        path: writer.format_model(contents, fingerprint, names, trees),
    }
    write_together({file_path: map(str.encode, parts) for file_path, parts in texts.items()})


def _format_category_file(
    contents: ModelContents, fingerprint: str, books: Mapping[int, CodeBook], names: Sequence[str], link: str | None
) -> Iterator[str]:
    """Yield in parts the JSON that says how to encode rows as the input matrix of an XGBoost or LightGBM model.

    It has one line for each feature. `names` are the exported feature names.
    """
    head = {
        "version": 1,
        "fingerprint": fingerprint,
        "objective": contents.objective,
        "classes": contents.classes,
        "offset": contents.offset,
        "link": link,
    }
    yield json.dumps(head)[:-1] + ', "features": ['
    for column, span in contents.schema.spans():
        for slot, feature in enumerate(span):
            entry: dict[str, Any] = {"name": names[feature], "column": column.name}
            entry |= {"slot": slot} if column.slots else {}
            entry |= {"time": column.time} if column.time else {}
            entry |= {"needs_float64": True} if feature in contents.schema.borders else {}
            if feature in books:
                values, own_codes = WholeNumbers(contents.schema.categories[feature]).list_spellings()
                codes = books[feature].codes
                entry |= {"values": values, "codes": codes[own_codes].tolist(), "unseen": int(codes[-1])}
            yield ("," if feature else "") + "\n" + json.dumps(entry)
    yield "\n]}\n"
