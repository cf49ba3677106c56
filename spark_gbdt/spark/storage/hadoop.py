"""Reaches a Hadoop file system through the driver's JVM, so that all of the session's settings for it apply."""

import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from pyspark.sql import SparkSession

from spark_gbdt.io.permissions import Entry, LocalFiles, Permissions
from spark_gbdt.spark.channel.outcome import CHUNK_BYTES
from spark_gbdt.spark.runtime.session import SPARK_ERRORS

FAILURES: tuple[type[Exception], ...] = (OSError, *SPARK_ERRORS)  # the errors that a file system may raise

_BUFFER_BYTES = 65_536


class HadoopFiles(LocalFiles):
    """The file system that holds `location`. Its methods take complete URIs, such as `self.location`.

    Where Hadoop reports a failure by returning false, they raise `OSError`. Bytes pass to and from the JVM in chunks,
    because it holds several copies of them.
    """

    failures = FAILURES

    def __init__(self, spark: SparkSession, location: str) -> None:
        self._apache = spark._jvm.org.apache  # type: ignore[union-attr]
        self._api = self._apache.hadoop.fs
        self._path = self._api.Path
        self._file_system = _open_file_system(spark, path := self._path(location))
        self.location: str = self._file_system.makeQualified(path).toString()

    def exists(self, path: str) -> bool:
        """Return whether there is a file or a folder at the path."""
        return bool(self._file_system.exists(self._path(path)))

    def glob(self, pattern: str) -> list[str]:
        """Return the URIs that match a glob pattern."""
        return [status.getPath().toString() for status in self._file_system.globStatus(self._path(pattern)) or []]

    def list_names(self, folder: str, pattern: str | None = None) -> list[str]:
        """Return the names in a folder. The JVM applies the glob `pattern`, since each name costs several calls."""
        filters = [self._api.GlobFilter(pattern)] if pattern else []
        return [status.getPath().getName() for status in self._file_system.listStatus(self._path(folder), *filters)]

    def walk(self, path: str, name: str = "") -> Iterator[Entry]:
        return self._walk(self._get_status(path), name)

    def read(self, path: str, max_bytes: int | None = None) -> bytes:
        """Return a file's content, or its first `max_bytes`."""
        length, read_exactly = self._get_status(path).getLen(), self._apache.commons.io.IOUtils.toByteArray
        length = min(length, max_bytes or length)
        with closing(self._file_system.open(self._path(path))) as file:
            sizes = (min(CHUNK_BYTES, length - start) for start in range(0, length, CHUNK_BYTES))
            return b"".join(read_exactly(file, size) for size in sizes)

    def write(self, path: str, chunks: Iterable[bytes], mode: int) -> None:
        """Write a file and make its folders. Hadoop's umask may take permissions away from `mode`."""
        files, target = self._file_system, self._path(path)
        layout = files.getDefaultReplication(target), files.getDefaultBlockSize(target)
        with closing(files.create(target, self._to_permission(mode), True, _BUFFER_BYTES, *layout, None)) as file:
            for chunk in chunks:
                file.write(chunk)

    def make_folder(self, path: str, *permission: Any) -> None:
        """Make a folder and its parents."""
        if not self._file_system.mkdirs(self._path(path), *permission):
            raise OSError(f"{path} cannot be made")

    def make_private_folder(self, path: str) -> None:
        self.make_folder(path, self._to_permission(0o700))

    def rename(self, source: str, target: str) -> None:
        """Rename a file or a folder to a path that does not exist yet."""
        if self.exists(target):  # Hadoop would move the one into the other
            raise OSError(f"{target} already exists")
        if not self._file_system.rename(self._path(source), self._path(target)):
            self._get_status(source)  # this raises a more exact error if the source has vanished
            raise OSError(f"{source} cannot be renamed")
        self._delete_empty_folders(source)

    def replace_file(self, source: str, target: str) -> None:
        """Rename a file over another. If a second writer gets there in between, its file stays and this one goes."""
        self._file_system.delete(self._path(target), False)
        try:
            self.rename(source, target)
        except FAILURES:
            if not self.exists(target):
                raise
            self.delete(source)

    def delete(self, path: str, is_recursive: bool = False) -> None:
        """Delete a file or a folder, if it exists."""
        if not self._file_system.delete(self._path(path), is_recursive) and self.exists(path):
            raise OSError(f"{path} cannot be deleted")

    def has_permissions(self, path: str) -> bool:
        """Return whether the file system keeps permissions at this path, which an object store does not."""
        return bool(self._file_system.hasPathCapability(self._path(path), "fs.capability.paths.permissions"))

    def is_encrypted(self, path: str) -> bool:
        """Return whether the path lies in an encryption zone."""
        return bool(self._get_status(path).isEncrypted())

    def get_mode(self, path: str) -> int:
        """Return the mode bits alone, which takes fewer rights and calls than `get_permissions`."""
        return int(self._get_status(path).getPermission().toShort())

    def get_permissions(self, path: str) -> Permissions:
        status = self._get_status(path)
        acl: tuple[str, ...] = ()
        if status.hasAcl():
            extended = self._file_system.getAclStatus(status.getPath()).getEntries()
            entries = self._api.permission.AclUtil.getAclFromPermAndEntries(status.getPermission(), extended)
            acl = tuple(entry.toStringStable() for entry in entries)
        return Permissions(status.getPermission().toShort() & 0o1777, status.getOwner(), status.getGroup(), acl)

    def _set_owner(self, path: str, owner: Any) -> None:
        self._file_system.setOwner(self._path(path), owner, None)

    def _set_group(self, path: str, group: Any) -> None:
        self._file_system.setOwner(self._path(path), None, group)

    def _set_mode(self, path: str, mode: int) -> None:
        self._file_system.setPermission(self._path(path), self._to_permission(mode))

    def _set_acl(self, path: str, wanted: Permissions, present: Permissions) -> None:
        if present.acl:  # `setAcl` would keep inherited default entries
            self._file_system.removeAcl(self._path(path))
        is_folder = self._get_status(path).isDirectory()
        if entries := [entry for entry in wanted.acl if is_folder or not entry.startswith("default:")]:
            acl = self._api.permission.AclEntry.parseAclSpec(",".join(entries), True)
            self._file_system.setAcl(self._path(path), acl)

    def _delete_empty_folders(self, path: str) -> None:
        """Delete the folders that some S3 servers, such as SeaweedFS, keep after their files have gone.

        They would make the path seem taken. S3A deletes only a folder that has a marker, so each gets one first.
        """
        with suppress(*FAILURES):  # what is left is only in the way, and a later step then says so
            entries = list(self.walk(path)) if self.exists(path) else []
            if all(entry.kind == "folder" for entry in entries):
                for entry in reversed(entries):
                    self._file_system.mkdirs(folder := self._path(posixpath.join(path, entry.name)))
                    self._file_system.delete(folder, False)

    def _walk(self, status: Any, name: str) -> Iterator[Entry]:
        is_folder = status.isDirectory()
        yield Entry(name, "folder" if is_folder else "file")
        for child in self._list_children(status.getPath()) if is_folder else ():
            yield from self._walk(child, posixpath.join(name, child.getPath().getName()))

    def _list_children(self, folder: Any) -> Any:
        """Return the statuses in a folder. Some S3 servers still list a folder that they no longer find."""
        try:
            return self._file_system.listStatus(folder)
        except SPARK_ERRORS:
            if self._file_system.exists(folder):
                raise
            return ()

    def _get_status(self, path: str) -> Any:
        return self._file_system.getFileStatus(self._path(path))

    def _to_permission(self, mode: int) -> Any:
        return self._api.permission.FsPermission(f"{mode:04o}")


def _open_file_system(spark: SparkSession, path: Any) -> Any:
    return path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
