"""Where a model or a job's result is written, on any file system that Spark can reach."""

import logging
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError, SettingError
from spark_gbdt.model.leftovers import DRAFT, MARK, OLD, vouched_suffixes, whereabouts
from spark_gbdt.spark.session import SPARK_ERRORS, first_line, is_connect

FAILURES: tuple[type[Exception], ...] = (OSError, *SPARK_ERRORS)  # of a file system

_log = logging.getLogger("spark_gbdt")


class Destination:
    def __init__(self, spark: SparkSession, path: str) -> None:
        if is_connect(spark):
            raise SettingError("Jobs need a classic Spark session: a Connect client cannot list or move folders.")
        self._spark, self._hadoop = spark, spark._jvm.org.apache.hadoop.fs  # type: ignore[union-attr]
        self._text = path
        self._file_system, self._path = self._locate(path)

    def check(self, overwrite: bool, inputs: Iterable[str]) -> None:
        """Refuse to replace anything unasked, and to write in or over `inputs`, which may be glob patterns."""
        own = _as_folder(self._path)
        for pattern in inputs:
            file_system, path = self._locate(pattern)
            matches = [_as_folder(status.getPath()) for status in file_system.globStatus(path) or []]
            if any(match.startswith(own) or own.startswith(match) for match in matches):
                raise SettingError(f"Writing to {self._text} would disturb the data in {pattern}. Choose another path.")
        if not overwrite and self._exists(""):
            raise SettingError(f"{self._text} already exists. Pass --overwrite to replace it.")

    def present_names(self) -> set[str]:
        if not self._exists(""):
            return set()
        return {status.getPath().getName() for status in self._file_system.listStatus(self._path)}

    def interruption(self) -> str | None:
        """Where the whole result is, if replacing this path was interrupted."""
        suffixes = [suffix for suffix in self._marked() if self._exists(suffix)]
        return whereabouts(self._path.toString(), suffixes) if suffixes else None

    @contextmanager
    def draft(self, overwrite: bool) -> Iterator[str]:
        """Yield a path to write to, and then move that here.

        Whenever this stops, the earlier result or the new one is whole: here, or in a marked folder beside this one.
        """
        token = secrets.token_hex(4)
        draft, old = DRAFT + token, OLD + token
        try:
            yield self._at(draft).toString()
        except BaseException:
            self._discard(draft)
            raise
        with self._failing_with(draft):
            earlier = self._marked()
            # After an interruption the path may hold a part only. The earlier mark then still names a whole result.
            kept = next(filter(self._exists, earlier), None)
            if is_replacing := self._exists(""):
                if not overwrite:
                    raise OSError("it already exists")
                self._mark(draft)
                self._move("", old)
                self._mark(kept := kept or old)
                self._delete(draft + MARK)
        self._move_in(draft, old if is_replacing else None, kept)
        if all(self._discard(suffix + MARK) for suffix in (*earlier, old)):  # a mark must not outlast its folder
            self._discard(old)

    def _move_in(self, draft: str, old: str | None, kept: str | None) -> None:
        """If none of the draft can be moved, `old` gets its place back."""
        with self._failing_with(kept):
            try:
                return self._move(draft, "")
            except FAILURES as error:
                if self._exists(""):
                    raise
                failure = error
        with self._failing_with(draft):
            self._mark(draft)
            if old is not None:
                self._delete(old + MARK)
                self._move(old, "")
            raise failure

    @contextmanager
    def _failing_with(self, whole: str | None) -> Iterator[None]:
        """`whole` is the folder that these steps leave as it is."""
        try:
            yield
        except FAILURES as error:
            message = f"The result could not be moved to {self._text}: {first_line(error).rstrip('.')}."
            if whole is not None:
                kind = "new" if whole.startswith(DRAFT) else "earlier"
                message += f" The {kind} one is whole in {self._at(whole).toString()}."
            raise GBDTError(message) from error

    def _marked(self) -> list[str]:
        folder, name = self._path.getParent(), self._path.getName()
        if folder is None or not self._file_system.exists(folder):
            return []
        # The JVM filters, since each entry that Python sees costs several calls.
        wanted = self._hadoop.GlobFilter(glob_escaped(name) + "*" + MARK)
        return vouched_suffixes(name, [own.getPath().getName() for own in self._file_system.listStatus(folder, wanted)])

    def _mark(self, suffix: str) -> None:
        if not self._file_system.mkdirs(self._at(suffix + MARK)):
            raise OSError(f"{self._at(suffix + MARK).toString()} cannot be made")

    def _move(self, source: str, target: str) -> None:
        if self._exists(target):  # Hadoop would move the one into the other
            raise OSError(f"{self._at(target).toString()} already exists")
        if not self._file_system.rename(self._at(source), self._at(target)):
            raise OSError(f"{self._at(source).toString()} cannot be renamed")

    def _delete(self, suffix: str) -> None:
        if not self._file_system.delete(self._at(suffix), True) and self._exists(suffix):
            raise OSError(f"{self._at(suffix).toString()} cannot be deleted")

    def _discard(self, suffix: str) -> bool:
        """Failing to tidy up must neither hide an error nor fail a finished save."""
        with suppress(*FAILURES):
            self._delete(suffix)
            return True
        _log.warning("%s%s could not be deleted. It is not needed.", self._text.rstrip("/"), suffix)
        return False

    def _exists(self, suffix: str) -> bool:
        return bool(self._file_system.exists(self._at(suffix)))

    def _at(self, suffix: str) -> Any:
        return self._hadoop.Path(self._path.toString() + suffix)  # `Path.suffix` fails on a name with a colon

    def _locate(self, text: str) -> tuple[Any, Any]:
        path = self._hadoop.Path(text)
        file_system = path.getFileSystem(self._spark._jsparkSession.sessionState().newHadoopConf())
        return file_system, file_system.makeQualified(path)


def _as_folder(path: Any) -> str:
    is_local = path.toUri().getScheme() == "file"  # Hadoop does not follow local links
    return (os.path.realpath(path.toUri().getPath()) if is_local else path.toString()).rstrip("/") + "/"


def glob_escaped(path: str) -> str:
    """The pattern of Hadoop's that matches just this."""
    return re.sub(r"([\\*?\[\]{}])", r"\\\1", path)
