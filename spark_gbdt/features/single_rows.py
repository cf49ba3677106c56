"""Turns the forms that one row can have into a dict, and its unusual values into those that Arrow takes."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError
from spark_gbdt.features.encoders.base import InputColumn
from spark_gbdt.features.schema import FeatureSchema
from spark_gbdt.features.values.numbers_and_dates import MARKERS
from spark_gbdt.features.values.pandas_frames import format_category
from spark_gbdt.features.values.spark_times import check_pandas_times, check_python_time, find_spark_zone
from spark_gbdt.features.values.struct_fields import value_in_row
from spark_gbdt.features.values.text_values import MARKS
from spark_gbdt.features.values.time_zones import find_zone

_SIMPLE_NUMBERS = {name: re.compile(rf"-?\d{{1,15}}([{mark}]\d+)?", re.ASCII) for name, mark in MARKS.items()}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?", re.ASCII)


def is_single_row(data: Any) -> bool:
    """Return whether `data` is a dict, a pandas Series or a Spark Row."""
    if isinstance(data, Mapping) or (isinstance(data, tuple) and hasattr(data, "asDict")):
        return True
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].Series)


def as_dict(row: Any, schema: FeatureSchema) -> Mapping[str, Any]:
    """Return a single row as a mapping whose keys are text, as the names of a model's columns are."""
    if isinstance(row, tuple):
        return read_collected_times(row.asDict(), schema)  # type: ignore[attr-defined]
    is_plain = isinstance(row, Mapping) and set(map(type, row)) <= {str}
    row = row if is_plain else {str(name): value for name, value in row.items()}
    for name, zone in schema.zones.items():
        if isinstance(time := value_in_row(row, name), datetime) and time.tzinfo is None:
            if type(time) is datetime:
                check_python_time(name, time, zone)
            elif time == time:  # a pandas Timestamp, and not NaT
                check_pandas_times(name, pa.chunked_array([[time]]), zone)
    return row


def read_collected_times(row: Mapping[str, Any], schema: FeatureSchema, is_row: bool = True) -> dict[str, Any]:
    """Return the values of a Spark Row, or of a dict that a Spark model got, with a zone on each instant.

    PySpark gives and takes an instant as a naive datetime in the zone of the Python process, whatever the session's is.
    """
    values = dict(row)
    for column in schema.columns:
        if column.clock and type(value := value_in_row(row, column.name)) is datetime and value.tzinfo is None:
            if column.clock == "instant":
                with suppress(OverflowError, ValueError):  # as with 9999-12-31, which is beyond any threshold anyway
                    values[column.name] = value.astimezone(UTC)
            elif is_row and column.zone is None:
                _check_session_agrees(column.name, value)
    return values


def _check_session_agrees(name: str, value: datetime) -> None:
    """Raise DataError if a Row's datetime means two times to a model that was trained on naive times outside Spark."""
    zone = find_spark_zone()
    if zone and MINYEAR < value.year < MAXYEAR and value.astimezone(find_zone(zone)).replace(tzinfo=None) != value:
        raise DataError(
            f"A Row does not say whether {name!r} is a timestamp or a timestamp_ntz, and the two differ, because "
            f"this process is not in the session's time zone, {zone}. Pass a dict that has the wall-clock time."
        )


def simplify_value(value: Any, column: InputColumn) -> Any:
    """Return a row's value as Arrow should get it, to give the features that the same value has in a table."""
    pandas = sys.modules.get("pandas")
    if type(value) is str and (column.time or column.text) and value in ("", *MARKERS):
        return None
    if type(value) is str and column.text in MARKS:
        return float(value.replace(",", ".")) if _SIMPLE_NUMBERS[column.text].fullmatch(value) else value
    if type(value) is str and column.time:
        with suppress(ValueError):  # the parser of tables takes more forms but is slow, and it reports errors
            if column.time == "date" and _ISO_DATE.fullmatch(value):
                return date.fromisoformat(value)
            if column.time == "timestamp" and _ISO_TIMESTAMP.fullmatch(value):
                return datetime.fromisoformat(value)
    elif isinstance(value, datetime) and value.fold == 1 and value.tzinfo is None and column.clock == "instant":
        return value.replace(tzinfo=find_zone(column.zone or "UTC"))  # the second of two equal times, which Arrow drops
    elif isinstance(value, timedelta):
        nanoseconds = getattr(value, "nanoseconds", 0)
        return value.days * 86_400 + value.seconds + (value.microseconds * 1000 + nanoseconds) / 10**9
    elif isinstance(value, np.timedelta64):
        return simplify_value(value.astype("timedelta64[us]").item(), column)
    elif isinstance(value, np.datetime64) and value.dtype != "datetime64[ns]":
        return value.item()
    elif pandas is not None and isinstance(value, pandas.Interval | pandas.Period):
        return value.start_time if column.time and isinstance(value, pandas.Period) else format_category(value)
    return value
