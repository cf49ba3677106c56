"""Keeps the CPU kernels' machine code on disk, so that the processes of a host compile each kernel only once.

The cache is named after the code of all the kernels' sources, so a reworded comment does not make it stale.
"""

import fcntl
import hashlib
import logging
import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.resources import files
from typing import BinaryIO

from numba.core import config
from numba.misc.appdirs import user_cache_dir

import spark_gbdt
from spark_gbdt.utils.caches import can_write, scratch_cache
from spark_gbdt.utils.package_files import read_package_files

_log = logging.getLogger("spark_gbdt")
_MAX_WAIT_SECONDS = 10.0  # for another process that compiles the same kernel, which may be frozen
_CHECKSUM_BYTES = 32

# A docstring or a comment, or else a string, which is matched so that a "#" in it stays.
_PROSE = re.compile(r'''^ *""".*?"""|#[^\n]*|(""".*?"""|"(?:\\.|[^"\\])*")''', re.MULTILINE | re.DOTALL)


def strip_prose(source: str) -> str:
    """Return Python source without its comments, docstrings and blank lines. Parsing would delay each process."""
    lines = _PROSE.sub(r"\1", source).splitlines()
    return "\n".join(line.rstrip() for line in lines if line.strip())


# These files have no part in any kernel's code.
_OTHER_FILES = re.compile(r"/(backend|losses|growing|warm_up|thread_pool|kernel_cache|predict|predictor|blake2)\.py")
_BACKENDS = files("spark_gbdt.backends")
_SOURCES = {"records.py": (_BACKENDS / "records.py").read_bytes()} | {
    name: source
    for name, source in read_package_files(_BACKENDS / "cpu", "cpu")
    if name.endswith(".py") and not _OTHER_FILES.search(name)
}
_CODE = "\n".join(strip_prose(source.decode()) for _, source in sorted(_SOURCES.items()))
SOURCE_DIGEST = hashlib.sha256(_CODE.encode()).hexdigest()[:10]


def cached(key: str, compile_code: Callable[[], bytes]) -> bytes:
    """Return the machine code that is stored for `key`, or else compile and store it while other processes wait.

    A file begins with a checksum, so one that is incomplete or damaged counts as missing.
    """
    path = _path_of(key)
    if code := _read(path):
        return code
    with ExitStack() as stack:
        try:
            os.makedirs(find_folder(), exist_ok=True)
            file = stack.enter_context(open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb", buffering=0))
            _wait_for_lock(file)
        except OSError as error:
            _log.debug("A CPU kernel cannot be cached: %s", error)
            return compile_code()
        if not (code := _read(path)):
            code = compile_code()
            _write(file, code)
        return code


def _path_of(key: str) -> str:
    return os.path.join(find_folder(), f"{key.partition('(')[0]}-{hashlib.sha256(key.encode()).hexdigest()[:16]}")


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    return code if hashlib.sha256(code).digest() == checksum else None


def _write(file: BinaryIO, code: bytes) -> None:
    try:
        file.write(hashlib.sha256(code).digest() + code)
        file.truncate()
    except OSError as error:
        _log.debug("A CPU kernel cannot be cached: %s", error)


def _wait_for_lock(file: BinaryIO) -> None:
    """Lock a file until it is closed. The lock only saves work, so give up if it takes long or cannot be had."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.01)
        except OSError:  # some network file systems have no locks
            return


@cache
def find_folder() -> str:
    """Return the first writable place. Its name does not depend on the package's path, which Spark varies."""
    name, here = f"spark-gbdt-{spark_gbdt.__version__}-{SOURCE_DIGEST}", os.path.dirname(__file__)
    beside = os.path.join(here, "__pycache__") if os.path.isdir(here) else None
    usual = (
        os.path.join(parent, name) for parent in (config.CACHE_DIR, beside, user_cache_dir("numba", False)) if parent
    )
    return next(filter(can_write, usual), None) or os.path.join(scratch_cache(), name)
