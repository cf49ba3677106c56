"""Where a job writes its result, on any file system that Spark can reach."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError, SettingError


class Destination:
    def __init__(self, spark: SparkSession, path: str) -> None:
        self._spark = spark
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
        if not overwrite and self._file_system.exists(self._path):
            raise SettingError(f"{self._text} already exists. Pass --overwrite to replace it.")

    def present_names(self) -> set[str]:
        if not self._file_system.exists(self._path):
            return set()
        return {status.getPath().getName() for status in self._file_system.listStatus(self._path)}

    @contextmanager
    def draft(self, overwrite: bool) -> Iterator[str]:
        """Yield a path to write to, and then move that here. A failed write leaves the old result."""
        draft = self._path.suffix(f".draft-{uuid.uuid4().hex[:8]}")
        try:
            yield draft.toString()
        except BaseException:
            self._file_system.delete(draft, True)
            raise
        if overwrite:
            self._file_system.delete(self._path, True)
        if self._file_system.exists(self._path) or not self._file_system.rename(draft, self._path):
            raise GBDTError(f"The result is in {draft.toString()}, because it could not be moved to {self._text}.")

    def _locate(self, text: str) -> tuple[Any, Any]:
        path = self._spark._jvm.org.apache.hadoop.fs.Path(text)  # type: ignore[union-attr]
        file_system = path.getFileSystem(self._spark._jsparkSession.sessionState().newHadoopConf())
        return file_system, file_system.makeQualified(path)


def _as_folder(path: Any) -> str:
    is_local = path.toUri().getScheme() == "file"  # Hadoop does not follow local links
    return (os.path.realpath(path.toUri().getPath()) if is_local else path.toString()).rstrip("/") + "/"
