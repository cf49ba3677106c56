"""Infers a job's task from its label, and normalizes the spelling and order of the classes."""

import logging
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, functions, types

from spark_gbdt.errors import DataError
from spark_gbdt.features.text_targets import are_plain_numbers, has_fractions, is_amount
from spark_gbdt.features.values.numbers_and_dates import MARKERS
from spark_gbdt.jobs.accents import fold
from spark_gbdt.jobs.inputs.job_input import JobInput
from spark_gbdt.jobs.inputs.type_hints import TypeHint
from spark_gbdt.spark.model import BoostingModel
from spark_gbdt.spark.roles import NUMBERED_CLASSES
from spark_gbdt.spark.schema.columns import Columns, NestedField, column_of, quoted, reference
from spark_gbdt.utils.limits import MAX_OUTPUTS

logger = logging.getLogger("spark_gbdt")

_MAX_NUMBERED_CLASSES = 10
_FIRST_LABELS = 10_000  # enough to recognize most regressions without scanning all rows
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?([eE][-+]?\d{1,3})?")
# The type hint for the label, by task.
HINTS: dict[str, TypeHint] = {"classification": "category", "regression": "number", "ranking": "number"}


def normalize_text_classes(data: JobInput, label: types.StructField, is_verbatim: bool) -> DataFrame:
    """Normalize the classes of a text label from CSV or JSON.

    Spellings are merged unless `is_verbatim` is set, and classes that are all numbers are marked for numeric order.
    """
    if label.name not in data.profiles or not isinstance(label.dataType, types.StringType):
        return data.frame
    profile = data.profiles[label.name]
    frame = data.frame if is_verbatim else _merge_spellings(data, label)
    is_numbered = _are_numbers([*profile.samples(), *profile.markers.difference(data.conventions.missing)])
    return _mark_numbered_classes(frame, label) if is_numbered else frame


def _merge_spellings(data: JobInput, label: types.StructField) -> DataFrame:
    """Give each class its most frequent spelling, so that Yes and yes are one class. Reject ambiguous labels."""
    profile, flag = data.profiles[label.name], f"--categorical {shlex.quote(label.name)}"
    for word in sorted(profile.markers - {"None", *data.conventions.missing}):
        if word != "NA" or 2 * profile.count(["abbreviation"]) < profile.count():
            raise DataError(
                f"Label column {label.name!r} holds {word!r}. If that is a class, pass {flag}. "
                f"If it means missing, pass --missing {shlex.quote(word)} and leave those rows out with --where."
            )
    counts, spellings = profile.samples(), defaultdict(list)
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        spellings[fold(text)].append(text)
    for word, texts in spellings.items():
        if len(texts) > 1 and len(set(filter(str.isalpha, word))) < 2:  # such as the letters a and A, or AA and Aa
            raise DataError(
                f"Label column {label.name!r} holds {texts[0]!r} and {texts[1]!r}. "
                f"If they are two classes, pass {flag}. If they are one, spell them alike in the file."
            )
    merged = {text: texts[0] for texts in spellings.values() for text in texts[1:]}
    if merged:
        logger.info("Labels that differ only in case are read as one class. %s keeps them apart.", flag)
    return _replace_labels(data.frame, label, merged)


def match_model_classes(model: BoostingModel, data: JobInput, label: types.StructField) -> DataFrame:
    """Rewrite the labels to the model's spelling of its classes. A missing marker that is not a class becomes null."""
    classes = [class_name for class_name in model.booster.classes or [] if isinstance(class_name, str)]
    if not classes or not isinstance(label.dataType, types.StringType):
        return _cast_label_to_text(data.frame, label) if classes else data.frame
    profile = next((candidate for name, candidate in data.profiles.items() if fold(name) == fold(label.name)), None)
    by_word = {**dict.fromkeys(map(fold, MARKERS)), **{fold(class_name): class_name for class_name in classes}}
    texts = {*profile.samples(), *profile.markers}.difference(classes) if profile else ()
    return _replace_labels(data.frame, label, {text: by_word[fold(text)] for text in texts if fold(text) in by_word})


def choose_task(frame: DataFrame, label: types.StructField, task: str | None) -> tuple[DataFrame, str]:
    """Return the frame and the task, which is inferred from the label if `task` is None.

    Numeric classes that cannot serve as class indices, such as -1 and 1, are converted to text.
    """
    if task is None and isinstance(label.dataType, types.StringType) and _holds_amounts(frame, label):
        logger.info(
            "The task is regression, since %r holds numbers. --task classification chooses otherwise.", label.name
        )
        return frame, "regression"
    is_number = isinstance(label.dataType, types.NumericType)
    max_classes = _MAX_NUMBERED_CLASSES if task is None else MAX_OUTPUTS
    values = _collect_distinct(frame, label, max_classes) if is_number and task in (None, "classification") else []
    are_integers = bool(values) and all(value == value // 1 for value in values)
    if task is None:
        task, reason = _infer_task(label, values if are_integers else [])
        other = "regression" if task == "classification" else "classification"
        choice = f" --task {other} chooses otherwise." if is_number else ""
        logger.info("The task is %s, since %r holds %s.%s", task, label.name, reason, choice)
    if task == "classification" and are_integers and (values[0] < 0 or (len(values) == 2 and values != [0, 1])):
        frame = _mark_numbered_classes(_cast_label_to_text(frame, label), label)
    return frame, task


def name_class_weights(
    params: dict[str, Any], frame: DataFrame, label: str, initial: BoostingModel | None
) -> dict[str, Any]:
    """Convert a list of class weights to a dict if the classes are numbers stored as text.

    The list then follows the classes' numeric order, and not their order as strings.
    """
    weights, field = params.get("classWeights"), Columns.of(frame).find(label, "--label", nested=True)
    if not isinstance(weights, list) or not (initial or NUMBERED_CLASSES in (field.metadata or {})):
        return params
    names = list(map(str, initial.booster.classes or [] if initial else _collect_distinct(frame, field, MAX_OUTPUTS)))
    if len(names) != len(weights) or not _are_numbers(names):
        return params
    return params | {"classWeights": dict(zip(sorted(sorted(names), key=Decimal), weights, strict=True))}


def _are_numbers(texts: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, texts))


def _mark_numbered_classes(frame: DataFrame, label: types.StructField) -> DataFrame:
    """Mark in the label's metadata that its classes are numbers stored as text."""
    if isinstance(label, NestedField):
        return frame
    return frame.withColumn(label.name, reference(label.name).alias(label.name, metadata={NUMBERED_CLASSES: True}))


def _replace_labels(frame: DataFrame, label: types.StructField, texts: Mapping[str, str | None]) -> DataFrame:
    if not texts:
        return frame
    old = reference(label.name)
    pairs = functions.create_map(*(functions.lit(text) for pair in texts.items() for text in pair))
    return frame.withColumn(label.name, functions.when(old.isin(*texts), pairs[old].cast("string")).otherwise(old))


def _cast_label_to_text(frame: DataFrame, label: types.StructField) -> DataFrame:
    if isinstance(label, NestedField) or not isinstance(label.dataType, types.NumericType | types.BooleanType):
        return frame
    text = functions.regexp_replace(reference(label.name).cast("string"), r"\.0+$", "")
    return frame.withColumn(label.name, functions.when(text != "NaN", text))


def _infer_task(label: types.StructField, integers: Sequence[Any]) -> tuple[str, str]:
    """Return the task that the label implies, and the reason. `integers` are its sorted integers, if it has few."""
    if isinstance(label.dataType, types.BooleanType):
        return "classification", "true and false"
    if isinstance(label.dataType, types.StringType):
        return "classification", "text"
    if len(integers) == 2:
        return "classification", "only {} and {}".format(*map(int, integers))
    if len(integers) > 2 and integers[0] in (0, 1) and integers[-1] - integers[0] < len(integers):
        return "classification", f"just the whole numbers from {int(integers[0])} to {int(integers[-1])}"
    return "regression", "numbers"


def _holds_amounts(frame: DataFrame, label: types.StructField) -> bool:
    """Return whether a text label holds numbers that are no classes, by the rule of `train`."""
    labels = frame.select(column_of(label).alias("label")).dropna()
    texts = pa.array([row.label for row in labels.limit(_FIRST_LABELS).collect()], pa.string())
    if not (len(texts) and are_plain_numbers(texts)):
        return False
    rows = len(texts)
    if rows == _FIRST_LABELS:
        texts = pa.array([row.label for row in labels.distinct().limit(MAX_OUTPUTS + 1).collect()])
        rows = labels.count()
    return are_plain_numbers(texts) and is_amount(len(texts.unique()), rows, has_fractions(texts))


def _collect_distinct(frame: DataFrame, label: types.StructField, limit: int) -> list[Any]:
    """Return the label's sorted distinct values, or an empty list if there are more than `limit`."""
    labels = frame.select(column_of(label).alias("label")).dropna()
    first = [row.label for row in labels.limit(_FIRST_LABELS).collect()]
    values = set(first)
    if len(first) == _FIRST_LABELS and len(values) <= limit:
        values = {row.label for row in labels.distinct().limit(limit + 1).collect()}
    return sorted(values) if len(values) <= limit else []


@contextmanager
def advise_on_errors(label: str) -> Iterator[None]:
    """Add advice on command-line flags to errors about a missing label column or null labels."""
    try:
        yield
    except DataError as error:
        if label == "label" and "has no column 'label'" in str(error):
            raise DataError(f"Pass --label COLUMN to say what is predicted. {error}") from None
        if not (str(error).startswith("Label column") and "null" in str(error)):
            raise
        condition = shlex.quote(f"{label if label.isidentifier() else quoted(label)} is not null")
        raise DataError(f"{error} To leave out the rows that have no label, pass --where {condition}.") from None
