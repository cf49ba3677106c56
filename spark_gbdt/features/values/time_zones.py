"""Converts between instants and wall-clock times, which are what a clock in some time zone shows.

It uses Python's zone database, since Arrow's has no daylight saving time after 2037.
"""

import re
from bisect import bisect_left
from collections.abc import Callable
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import DataError

TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86_400
_EPOCH = datetime(1970, 1, 1)
_FIRST_SECOND, _LAST_SECOND = -719_160 * _DAY, 2_932_893 * _DAY  # a little inside Python's years 1 to 9999
_LISTED_SECONDS = range(-25_567 * _DAY, 84_006 * _DAY, 4 * _DAY)  # from 1900 to 2200, in steps shorter than any period
_OFFSET = re.compile(r"(?:UTC?|GMT)?([-+])(\d\d?):?(\d\d)?(?::?00)?")
_UTC = re.compile(r"Z|UT|(?:Etc/)?(?:UTC|UCT|Universal|Zulu|Greenwich|GMT(?:[-+]?0)?)")
# The three-letter names that Spark accepts, which are Java's `ZoneId.SHORT_IDS`.
_SHORT_NAMES = {
    **{"ACT": "Australia/Darwin", "AET": "Australia/Sydney", "AGT": "America/Argentina/Buenos_Aires"},
    **{"ART": "Africa/Cairo", "AST": "America/Anchorage", "BET": "America/Sao_Paulo", "BST": "Asia/Dhaka"},
    **{"CAT": "Africa/Harare", "CNT": "America/St_Johns", "CST": "America/Chicago", "CTT": "Asia/Shanghai"},
    **{"EAT": "Africa/Addis_Ababa", "ECT": "Europe/Paris", "IET": "America/Indiana/Indianapolis"},
    **{"IST": "Asia/Kolkata", "JST": "Asia/Tokyo", "MIT": "Pacific/Apia", "NET": "Asia/Yerevan"},
    **{"NST": "Pacific/Auckland", "PLT": "Asia/Karachi", "PNT": "America/Phoenix", "PRT": "America/Puerto_Rico"},
    **{"PST": "America/Los_Angeles", "SST": "Pacific/Guadalcanal", "VST": "Asia/Ho_Chi_Minh"},
}


def normalize_zone(name: str) -> str:
    """Return a zone that Spark or Arrow names as "UTC", an offset such as "+05:30", or an IANA name."""
    if offset := _OFFSET.fullmatch(name):
        hours, minutes = int(offset[2]), int(offset[3] or 0)
        return f"{offset[1]}{hours:02}:{minutes:02}" if hours or minutes else "UTC"
    return "UTC" if _UTC.fullmatch(name) else _SHORT_NAMES.get(name, name)


def find_zone(name: str) -> tzinfo:
    """Return the rules of a zone that `normalize_zone` has named."""
    try:
        if offset := _OFFSET.fullmatch(name):
            return timezone(int(offset[1] + "1") * timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0)))
        return UTC if name == "UTC" else ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise DataError(f"Python does not know the time zone {name!r}. Install or upgrade `tzdata`.") from None


@lru_cache(maxsize=16)
def list_offsets(zone: str) -> np.ndarray:
    """Return float64 of shape (2, periods): the instant at which each period begins, and its offset, in seconds.

    The first period begins at minus infinity, and has the offset of 1900. The last has that of the end of 2199.
    """
    rules = find_zone(zone)

    def find_offset(second: int) -> float:
        time = (_EPOCH + timedelta(seconds=second)).replace(tzinfo=UTC)
        return (time.astimezone(rules).utcoffset() or timedelta()).total_seconds()

    periods = [(-np.inf, find_offset(_LISTED_SECONDS[0]))]
    for second in _LISTED_SECONDS if isinstance(rules, ZoneInfo) else ():
        if find_offset(second) != periods[-1][1]:
            since = range(second - _LISTED_SECONDS.step, second + 1)
            start = since[bisect_left(since, True, key=lambda time: find_offset(time) != periods[-1][1])]
            periods.append((start, find_offset(start)))
    return np.array(periods).T.copy()


def to_instants(times: pa.ChunkedArray, zone: str) -> pa.ChunkedArray:
    """Return the instants at which the zone's clocks show these times.

    As in Spark's casts, a time that occurs twice is the earlier one, and a skipped time has the offset before the gap.
    """
    rules = find_zone(zone)
    return _shift(times, lambda time: -(time.replace(tzinfo=rules).utcoffset() or timedelta()), "UTC")


def to_wall_clock(instants: pa.ChunkedArray, zone: str) -> pa.ChunkedArray:
    """Return what the zone's clocks show at these instants."""
    rules = find_zone(zone)
    return _shift(instants, lambda time: time.replace(tzinfo=UTC).astimezone(rules).utcoffset() or timedelta(), None)


def _shift(times: pa.ChunkedArray, find_shift: Callable[[datetime], timedelta], zone: str | None) -> pa.ChunkedArray:
    """Add its shift to each time, and give the result the type's `zone`.

    A shift is looked up once for each day, and for each second only on the days on which it changes.
    """

    def find_shifts(seconds: np.ndarray) -> np.ndarray:
        shifts = (find_shift(_EPOCH + timedelta(seconds=second)).total_seconds() for second in seconds.tolist())
        return np.fromiter(shifts, np.int64, len(seconds))

    ticks, per_second = times.cast(pa.int64()).fill_null(0).to_numpy(), TICKS_PER_SECOND[times.type.unit]
    seconds = (ticks // per_second).clip(_FIRST_SECOND, _LAST_SECOND)
    days, day_of_row = np.unique(seconds // _DAY * _DAY, return_inverse=True)
    at_start = find_shifts(days)
    shifts = at_start[day_of_row]
    if (is_changing := (at_start != find_shifts(days + _DAY))[day_of_row]).any():
        distinct, inverse = np.unique(seconds[is_changing], return_inverse=True)
        shifts[is_changing] = find_shifts(distinct)[inverse]
    dtype = pa.timestamp(times.type.unit, zone)
    return pa.chunked_array([pa.array(ticks + shifts * per_second, dtype, mask=times.is_null().to_numpy())])
