"""Refuses a naive time that may have come from Spark in another zone than the one in which a model reads it.

PySpark drops the zone of an instant: `toPandas` and pandas UDFs give it in the session's zone, and a `Row` in that of
the Python process. Nothing in a frame or a dict shows whether it came that way, so only a running Spark is a sign.
"""

import sys
from contextlib import suppress
from datetime import datetime

import pyarrow as pa
import pyarrow.compute as pc

from spark_gbdt.errors import DataError
from spark_gbdt.features.values.time_zones import find_zone, normalize_zone, to_instants


def find_task_zone() -> str | None:
    """Return the session's time zone if this is a Spark task that was told it."""
    zone = _is_in_task() and sys.modules["pyspark"].TaskContext.get().getLocalProperty("spark.sql.session.timeZone")
    return normalize_zone(zone) if zone else None


def find_spark_zone() -> str | None:
    """Return the time zone of this process's Spark session or task, or None if it has none."""
    if sys.modules.get("pyspark.sql") and not _is_in_task():
        with suppress(sys.modules["pyspark.errors"].PySparkRuntimeError):  # there is no session
            session = sys.modules["pyspark.sql"].SparkSession.active()
            return normalize_zone(session.conf.get("spark.sql.session.timeZone"))
    return find_task_zone()


def check_pandas_times(name: str, times: pa.ChunkedArray, zone: str) -> None:
    """Raise DataError if naive pandas times are other instants in Spark's zone than in the model's `zone`."""
    shown = find_spark_zone()
    if shown is None and _is_in_task():  # a session whose zone is not set has that of its machines
        extremes = pc.min_max(times.cast(pa.timestamp("us"), safe=False)).as_py().values()
        if not all(_is_same_here(time, zone) for time in extremes if time):
            raise DataError(
                f"Column {name!r} has times without a zone. The model was trained in {zone}, but this executor is in "
                "another zone, and Spark has not told it the session's. Set spark.sql.session.timeZone explicitly."
            )
    if shown not in (None, zone) and not to_instants(times, shown or zone).equals(to_instants(times, zone)):
        raise DataError(
            f"Column {name!r} has times without a zone. The model was trained in {zone}, but `toPandas` and pandas "
            f"UDFs give times in the zone of the Spark session, which is {shown}. Say which is meant, as with "
            f"frame[{name!r}].dt.tz_localize({shown!r}), or score the result of `toArrow`."
        )


def check_python_time(name: str, time: datetime, zone: str) -> None:
    """Raise DataError if Spark runs here, and a naive time is another instant in this process's zone than in `zone`."""
    if sys.modules.get("pyspark.sql") and not _is_same_here(time, zone) and (_is_in_task() or find_spark_zone()):
        raise DataError(
            f"The value of {name!r} is a time without a zone. The model was trained in {zone}, but Spark gives times "
            "in the zone of this Python process, which is another. Pass a Row itself and not its `asDict()`, or give "
            "the time a zone: `astimezone()` gives it that of this process."
        )


def _is_same_here(time: datetime, zone: str) -> bool:
    """Tell whether a naive time is one instant in this process's zone and in `zone`."""
    try:
        return time.timestamp() == time.replace(tzinfo=find_zone(zone)).timestamp()
    except (OverflowError, ValueError):  # as with 9999-12-31, which is beyond any threshold anyway
        return True


def _is_in_task() -> bool:
    return bool(sys.modules.get("pyspark") and sys.modules["pyspark"].TaskContext.get())
