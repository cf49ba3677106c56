"""Reads sizes as Spark's settings give them."""

import re

_UNITS = {"b": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, "p": 1 << 50}


def parse_bytes(size: str, unit: str) -> int:
    """Return the bytes of a size such as "2g". `unit` is that of a bare number."""
    number, suffix = re.findall(r"(\d+)([a-z]?)", size.lower())[0]
    return int(number) * _UNITS[suffix or unit]
