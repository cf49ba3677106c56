"""Reads the time column and the validation flags from text, and tells a text label of amounts from one of classes."""

from dataclasses import asdict, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.features import targets
from spark_gbdt.features.roles import Roles
from spark_gbdt.features.values import columns
from spark_gbdt.features.values.numbers_and_dates import matches
from spark_gbdt.features.values.text_values import PLAIN_NUMBER, parse_numbers, parse_timestamps, trim_texts
from spark_gbdt.utils.arrays import Array
from spark_gbdt.utils.limits import MAX_OUTPUTS

FEW_VALUES = 16  # so few values work equally well as numbers and as categories


def parse_target(role: str, name: str, target: targets.Target) -> targets.Target:
    """Return times or flags that are stored as text as numbers or timestamps, and any other target unchanged."""
    if role not in ("time", "validation") or not _is_text(target):
        return target
    texts = trim_texts(columns.decode(target).combine_chunks())
    if role == "validation":
        digits = pc.replace_substring_regex(pc.replace_substring_regex(texts, "(?i)^true$", "1"), "(?i)^false$", "0")
        return parse_numbers(name, pa.chunked_array([digits]))
    if matches(texts[:1], PLAIN_NUMBER).all():
        return parse_numbers(name, pa.chunked_array([texts]))
    return parse_timestamps(name, pa.chunked_array([texts]), None, "UTC", "instant")


def summarize_label(roles: Roles, label: targets.Target, masks: list[Array | None]) -> dict[str, Any]:
    """Return the entries of a batch's summary that describe its labels. `masks` select training and validation rows.

    If nothing has named the task and the labels are numbers stored as text, they are described in both ways.
    """

    def summarize(roles: Roles) -> dict[str, Any]:
        labels = targets.summarize_labels(roles, label, masks)
        return {"labels": asdict(labels[0]), "validation_labels": asdict(labels[-1])}

    if roles.task is not None or not _is_text(label):
        return summarize(roles)
    distinct = columns.decode(label).unique()
    if not are_plain_numbers(distinct):
        return summarize(roles)
    as_numbers = summarize(replace(roles, task="regression"))
    as_classes = summarize(roles) if len(distinct) <= MAX_OUTPUTS else as_numbers
    return as_classes | {"as_numbers": as_numbers, "has_fractions": has_fractions(distinct)}


def choose_label_type(summaries: list[dict[str, Any]], roles: Roles, rows: int) -> list[dict[str, Any]]:
    """Return the summaries with a text label described as numbers, if it is plainly an amount, or else as classes."""
    has_too_many = any("as_numbers" in summary and summary["labels"]["kind"] == "number" for summary in summaries)
    if not all("as_numbers" in summary for summary in summaries):
        targets.check_class_count(roles.label, (MAX_OUTPUTS + 1) * has_too_many)
        return summaries
    count = MAX_OUTPUTS + 1 if has_too_many else len({name for one in summaries for name in one["labels"]["names"]})
    if is_amount(count, rows, any(summary["has_fractions"] for summary in summaries)):
        return [summary | summary["as_numbers"] for summary in summaries]
    return summaries


def are_plain_numbers(texts: pa.Array) -> bool:
    """Return whether all texts are numbers such as -1.5, and none is a code with a leading zero."""
    return bool(matches(texts, rf"\s*{PLAIN_NUMBER}\s*").all() and not matches(texts, r"0\d+").any())


def has_fractions(texts: pa.Array) -> bool:
    """Return whether any of these plain numbers has a digit other than 0 after its point."""
    return bool(matches(texts, r".*\.\d*[1-9].*").any())


def is_amount(distinct: int, rows: int, is_fractional: bool) -> bool:
    """Return whether a label of numbers stored as text has too many distinct values for them to be classes."""
    return distinct > FEW_VALUES and (is_fractional or distinct > min(rows // 4, MAX_OUTPUTS))


def _is_text(target: targets.Target) -> bool:
    return isinstance(target, pa.ChunkedArray) and columns.holds_text(target.type)
