"""Keeps raw rows until they are binned: in memory while they fit, and on disk once they do not.

If Spark encrypts its temporary files, so does this, with AES-256 in counter mode and a key that stays in memory.
"""

import io
import logging
import secrets
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa

from spark_gbdt.errors import WorkerError
from spark_gbdt.utils.memory import SpillFolder, count_bytes, free_host_bytes, spill_error

_log = logging.getLogger("spark_gbdt")

# The share of free memory that stored rows may take. The rest is for another form of the same rows, and for other
# workers on the host.
_SHARE_IN_MEMORY = 0.35
_SHARE_UNCHECKED = 0.1  # of that share, up to which the free memory is not measured again, since that reads many files
_PIECE_BYTES = 1 << 20  # bytes encrypted at a time; small, since memory is short when rows spill


class SpillableBuffer:
    """Holds an Arrow table or a contiguous NumPy array, either in memory or in a spill file."""

    def __init__(self, value: Any) -> None:
        self.nbytes = count_bytes(value)
        self._value = value

    def load(self) -> Any:
        """Return the value. If it has spilled, each call reads it from the file."""
        return self._read() if self._value is None else self._value

    def move_to(self, file: IO[bytes], lock: threading.Lock, encrypts: bool) -> None:
        """Append the value to `file` and drop it from memory. `lock` guards the position of the shared file."""
        self._cipher = _make_cipher() if encrypts else None
        sink = _EncryptingWriter(file, self._cipher) if encrypts else file
        with lock:
            self._file, self._lock, self._start = file, lock, file.seek(0, 2)
            self._is_table = isinstance(self._value, pa.Table)
            if self._is_table:
                with pa.ipc.new_stream(sink, self._value.schema) as writer:
                    writer.write_table(self._value)
            else:
                np.save(sink, self._value, allow_pickle=False)
            file.flush()
        self._value = None

    def _read(self) -> Any:
        with self._lock:
            self._file.seek(self._start)
            source = _DecryptingReader(self._file, self._cipher) if self._cipher else self._file
            return pa.ipc.open_stream(source).read_all() if self._is_table else np.lib.format.read_array(source)


class SpillStore:
    """Keeps tables and arrays in memory until one does not fit, and from then on keeps all in a temporary file.

    Everything spills at once because the bins of so many rows will need the memory.
    """

    def __init__(self, folder: SpillFolder) -> None:
        self._folder, self._is_encrypted, self._on_use = folder.path, folder.is_encrypted, folder.on_use
        self._in_memory: weakref.WeakSet[SpillableBuffer] = weakref.WeakSet()
        self._file: IO[bytes] | None = None
        self._unchecked_bytes = 0.0
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file is not None:
            with suppress(OSError):  # closing repeats a write that has failed, and would hide that error
                self._file.close()

    @property
    def has_spilled(self) -> bool:
        """Return whether the store has moved to disk."""
        return self._file is not None

    def check_room(self, matrix_bytes: int) -> None:
        """Raise if `matrix_bytes` fit neither in memory nor on disk, instead of filling the disk and failing later."""
        if self._fits_in_memory(matrix_bytes):
            return
        if matrix_bytes > (free := shutil.disk_usage(self._folder).free):
            raise spill_error(self._folder, f"as float32 they need {matrix_bytes:,} bytes, and it has {free:,}")

    def keep(self, value: Any) -> SpillableBuffer:
        """Store a table or an array, spill if memory is short, and return the buffer that loads it."""
        buffer = SpillableBuffer(value)
        self._in_memory.add(buffer)
        held_bytes = self._held_bytes()
        if self.has_spilled or not (held_bytes < self._unchecked_bytes or self._fits_in_memory(held_bytes)):
            self._spill()
        return buffer

    def _held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._in_memory)

    def _fits_in_memory(self, nbytes: int) -> bool:
        """Return whether `nbytes` would fit in memory if they replaced everything that is held now."""
        allowed = _SHARE_IN_MEMORY * (self._held_bytes() + free_host_bytes())
        self._unchecked_bytes = _SHARE_UNCHECKED * allowed
        return nbytes <= allowed

    def _spill(self) -> None:
        try:
            if self._file is None:
                _log.info("The rows do not fit in memory, and spill to %s.", self._folder)
                self._on_use()
                # The file has no name, so it disappears even if the process is killed.
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            for buffer in list(self._in_memory):
                buffer.move_to(self._file, self._lock, self._is_encrypted)
        except OSError as error:
            raise spill_error(self._folder, error) from None
        self._in_memory.clear()
        pa.default_memory_pool().release_unused()


def _make_cipher() -> Any:
    """Return a cipher with a new random key. Use it to encrypt only one range of a file."""
    try:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    except ImportError as error:
        raise WorkerError(
            "The rows do not fit in memory, and spark.io.encryption.enabled lets them spill only encrypted. "
            f"Install the cryptography package on the executors, or use more workers: {error}."
        ) from None
    return Cipher(algorithms.AES(secrets.token_bytes(32)), modes.CTR(secrets.token_bytes(16)))


class _EncryptingWriter(io.RawIOBase):
    """Encrypts bytes and writes them to `file`, starting at its current position."""

    def __init__(self, file: IO[bytes], cipher: Any) -> None:
        self._file, self._encryptor = file, cipher.encryptor()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            self._file.write(self._encryptor.update(view[start : start + _PIECE_BYTES]))
        return len(view)


class _DecryptingReader(io.RawIOBase):
    """Reads and decrypts bytes. `file` must be positioned where the writer with the same cipher started."""

    def __init__(self, file: IO[bytes], cipher: Any) -> None:
        self._file, self._decryptor = file, cipher.decryptor()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return bytes(self._decryptor.update(self._file.read(size)))
