"""Finds the local files that a user's function reads, and digests their contents for a fit's key."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.machinery import all_suffixes
from typing import Any

_opened: ContextVar[dict[str, bool] | None] = ContextVar("opened", default=None)


@contextmanager
def record_opened_files() -> Iterator[dict[str, bool]]:
    """Yield a dict that collects the paths which this thread opens through Python, and whether it writes to each."""
    _listen()
    found: dict[str, bool] = {}
    token = _opened.set(found)
    try:
        yield found
    finally:
        _opened.reset(token)


def digest_files(named: Iterable[str], opened: dict[str, bool]) -> list[str]:
    """Return the sorted digests of the files among the `named` and the `opened` paths, wherever they lie.

    Files that were written, such as logs, do not count. Nor do modules, which only a process's first call opens.
    """
    digests = set()
    for path in {*map(os.path.abspath, named), *opened}:
        if not (opened.get(path) or _is_module(path)):
            with suppress(OSError):
                if os.path.isfile(path) and os.path.getsize(path):  # the kernel's own files have no size
                    with open(path, "rb") as file:
                        digests.add(hashlib.file_digest(file, "sha256").hexdigest())
    return sorted(digests)


def _is_module(path: str) -> bool:
    return path.endswith(tuple(all_suffixes()))


@cache
def _listen() -> None:
    """Add the audit hook, once, since Python cannot remove one."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (found := _opened.get()) is not None and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            found[path] = found.get(path, False) or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(note)
