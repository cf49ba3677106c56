"""Writes a model or a job's result safely over an earlier one, on any file system that Spark can reach."""

import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from pyspark.sql import SparkSession

from spark_gbdt.errors import GBDTError, SettingError
from spark_gbdt.io import uri
from spark_gbdt.io.atomic import DRAFT, MARK, OLD, WRITING, describe_recovery, find_complete_copies
from spark_gbdt.io.permissions import EarlierPermissions, LocalFiles, warn_of_narrower_access
from spark_gbdt.spark.runtime.session import first_line, is_connect
from spark_gbdt.spark.storage.failed_tasks import outlast_failed_tasks
from spark_gbdt.spark.storage.hadoop import FAILURES, HadoopFiles
from spark_gbdt.spark.storage.replaceable import SAVED_STAGE, Replaceable

_REASONS_TO_STOP: tuple[type[Exception], ...] = (*FAILURES, SettingError)

logger = logging.getLogger("spark_gbdt")


class Destination:
    """An output path that is replaced only by a complete result, and only if it holds just `replaceable` files.

    Private methods name related paths by a suffix of this path, so "" is the path itself. A marker is an empty folder,
    named with `MARK`, which says that the copy of the same name is complete.
    """

    def __init__(self, spark: SparkSession, path: str, replaceable: Replaceable = SAVED_STAGE) -> None:
        if is_connect(spark):
            raise SettingError("Jobs need a classic Spark session: a Connect client cannot list or move folders.")
        self._spark, self._text, self._replaceable = spark, path, replaceable
        self._hadoop = HadoopFiles(spark, path)
        self._uri, local = self._hadoop.location, uri.local_path(self._hadoop.location)
        if local and os.path.islink(local):  # the link stays, and what it points to is replaced
            local = os.path.realpath(local)
            self._uri = uri.from_local_path(local)
        self._is_local = local is not None
        # Hadoop moves and deletes everything, but Python lists local files and handles their permissions.
        self._files, self._path = (LocalFiles(), local) if local else (self._hadoop, self._uri)

    def check(self, overwrite: bool, inputs: Iterable[str]) -> None:
        """Raise, before any work is done, if the result could not be written here."""
        self.check_available(overwrite, inputs)
        if self._exists(""):
            self._check_movable()
            self._check_content()

    def check_available(self, overwrite: bool, inputs: Iterable[str]) -> None:
        """Raise if the path exists without `overwrite`, or if it overlaps `inputs`, which may be glob patterns."""
        target = _to_prefix(self._uri)
        for pattern in inputs:
            files = HadoopFiles(self._spark, pattern)
            matches = map(_to_prefix, files.glob(files.location))
            if any(match.startswith(target) or target.startswith(match) for match in matches):
                raise SettingError(f"Writing to {self._text} would disturb the data in {pattern}. Choose another path.")
        if not overwrite and self._exists(""):
            raise SettingError(f"{self._text} already exists. Pass --overwrite to replace it.")

    def is_empty(self) -> bool:
        """Return whether the path is absent or an empty folder."""
        return not self._exists("") or list(islice(self._files.walk(self._path), 2)) == [("", "folder")]

    def is_at(self, path: str) -> bool:
        """Return whether `path` resolves to this destination."""
        return _to_prefix(HadoopFiles(self._spark, path).location) == _to_prefix(self._uri)

    def encloses(self, path: str) -> bool:
        """Return whether the path is this one or lies below it."""
        return _to_prefix(HadoopFiles(self._spark, path).location).startswith(_to_prefix(self._uri))

    def describe_interruption(self) -> str | None:
        """Return a message that says where the complete copy is, if replacing this path was interrupted."""
        inside = ["/" + suffix for suffix in self._find_marked_in(self._uri, "")]
        suffixes = [suffix for suffix in (*self._find_marked(), *inside) if self._exists(suffix)]
        return describe_recovery(self._uri, suffixes) if suffixes else None

    @contextmanager
    def draft(self, overwrite: bool) -> Iterator[str]:
        """Yield a temporary path to write to, and then move its content here.

        If this is interrupted, the earlier result or the new one is complete: here, or in a marked folder beside it.
        """
        token = secrets.token_hex(4)
        draft, old = DRAFT + token, OLD + token
        try:
            with self._keep_permissions(draft, WRITING + token) as written, outlast_failed_tasks(self._spark):
                yield self._uri + written
        except BaseException:
            self._discard(draft)
            raise
        with self._explain_failure(draft):
            earlier = self._find_marked()
            # After an interruption the path may be incomplete. An earlier marker then still names a complete result.
            kept = next(filter(self._exists, earlier), None)
            if is_replacing := self._exists(""):
                if not overwrite:
                    raise OSError("it already exists")
                self._check_content()  # again, since someone may have added a file while the job ran
                if not earlier and self._replace_local_file(draft):
                    return
                self._mark(draft)
                self._move("", old)
                self._mark(kept := kept or old)
                self._delete(draft + MARK)
        self._move_in(draft, old if is_replacing else None, kept)
        if all(self._discard(suffix + MARK) for suffix in (*earlier, old)):  # a marker must not outlast its folder
            self._discard(old)

    def _check_content(self) -> None:
        self._replaceable.check(self._text, self._files.walk(self._path))

    def _check_movable(self) -> None:
        """Raise if this folder cannot be replaced by renaming one that was written beside it."""
        location, parent, hadoop = self._path, uri.split_name(self._uri)[0], self._hadoop
        if parent is None or (self._is_local and os.path.ismount(location)):
            raise SettingError(f"{self._text} is the root of a file system, so it cannot move. Name a path inside it.")
        if self._is_local and os.path.isdir(location) and not os.access(location, os.W_OK):
            raise SettingError(f"{self._text} is write-protected, so it is not overwritten.")
        if hadoop.has_permissions(self._uri) and hadoop.is_encrypted(self._uri) and not hadoop.is_encrypted(parent):
            raise SettingError(
                f"{self._text} is the root of an encryption zone, which its replacement would lie outside of. "
                "Name a path inside it."
            )

    @contextmanager
    def _keep_permissions(self, draft: str, private: str) -> Iterator[str]:
        """Yield where to write, and then make that the draft, with the permissions of the result that it replaces.

        Spark makes its files with the default permissions, so until then they lie in a private folder.
        """
        candidates = ["", *self._find_marked()] if self._hadoop.has_permissions(self._uri) else []
        earlier = next(filter(self._exists, candidates), None)
        if earlier is None:
            yield draft
            return
        permissions, written = EarlierPermissions(self._files, self._path + earlier), f"{private}/result"
        try:
            permissions.make_private_folder(self._path + private)
            yield written
            if not permissions.apply_to(self._path + written):
                warn_of_narrower_access(self._text)
            self._move(written, draft)
        finally:
            self._discard(private)

    def _replace_local_file(self, draft: str) -> bool:
        """Replace a local file by a file in one step, which Hadoop cannot do. Return whether both are such files."""
        new, target = Path(self._path + draft), Path(self._path)
        if not (self._is_local and new.is_file() and target.is_file()):
            return False
        target.with_name(f".{target.name}.crc").unlink(missing_ok=True)  # Spark would take the new file for corrupt
        new.replace(target)
        return True

    def _move_in(self, draft: str, old: str | None, kept: str | None) -> None:
        """Move the draft to this path. If none of it can be moved, move `old` back and raise."""
        with self._explain_failure(kept):
            try:
                return self._move(draft, "")
            except FAILURES as error:
                if self._exists(""):
                    raise
                failure = error
        with self._explain_failure(draft):
            self._mark(draft)
            if old is not None:
                self._delete(old + MARK)
                self._move(old, "")
            raise failure

    @contextmanager
    def _explain_failure(self, complete: str | None) -> Iterator[None]:
        """Turn a failure in the block into a `GBDTError` that names `complete`, the copy that stays complete."""
        try:
            yield
        except _REASONS_TO_STOP as error:
            message = f"The result could not be moved to {self._text}: {first_line(error).rstrip('.')}."
            if complete is not None:
                which = "new" if complete.startswith(DRAFT) else "earlier"
                message += f" The {which} one is whole in {self._uri}{complete}."
            raise GBDTError(message) from error

    def _find_marked(self) -> list[str]:
        """Return the suffixes of the copies beside this path that are marked as complete."""
        return self._find_marked_in(*uri.split_name(self._uri))

    def _find_marked_in(self, folder: str | None, name: str) -> list[str]:
        if folder is None or not self._hadoop.exists(folder):
            return []
        return find_complete_copies(name, self._hadoop.list_names(folder, f"{uri.escape_glob(name)}*{MARK}"))

    def _mark(self, suffix: str) -> None:
        self._hadoop.make_folder(self._uri + suffix + MARK)

    def _move(self, source: str, target: str) -> None:
        self._hadoop.rename(self._uri + source, self._uri + target)

    def _delete(self, suffix: str) -> None:
        self._hadoop.delete(self._uri + suffix, is_recursive=True)

    def _discard(self, suffix: str) -> bool:
        """Delete a path, and return whether that worked.

        A failure is only logged, since it must neither hide an error nor fail a finished save.
        """
        with suppress(*FAILURES):
            self._delete(suffix)
            return True
        logger.warning("%s%s could not be deleted. It is not needed.", self._text.rstrip("/"), suffix)
        return False

    def _exists(self, suffix: str) -> bool:
        return self._hadoop.exists(self._uri + suffix)


def find_interruption(spark: SparkSession, path: str) -> str | None:
    """Return a message if the path may be incomplete, because it is on an object store and was being replaced.

    Elsewhere a folder is renamed in one step, so whatever lies at the path is complete.
    """
    with suppress(*FAILURES):  # a reader may have no right to list the parent, and a connector's path may name no store
        if not is_connect(spark) and not (files := HadoopFiles(spark, path)).has_permissions(files.location):
            return Destination(spark, path).describe_interruption()
    return None


def _to_prefix(location: str) -> str:
    """Return a complete URI in a form whose prefixes are those of its ancestors. Hadoop does not follow local links."""
    local = uri.local_path(location)
    return (os.path.realpath(local) if local else location).rstrip("/") + "/"
