"""Writes and finds the checkpoints of one fit. Only the first worker touches the folder."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from spark_gbdt.collective.background import in_background
from spark_gbdt.collective.base import Collective
from spark_gbdt.ensemble import file_format
from spark_gbdt.ensemble.contents import ModelContents
from spark_gbdt.errors import ModelFileError
from spark_gbdt.training.checkpoints.description import Others, derive_key, explain_fresh_start
from spark_gbdt.training.checkpoints.folder import CheckpointFile, CheckpointFolder, Result, wait_for_result

_log = logging.getLogger("spark_gbdt")


class Checkpoints:
    """Saves and loads one fit's checkpoints, which are model files. A failure only warns, since the fit can go on."""

    def __init__(
        self, folder: CheckpointFolder, description: dict[str, Any], interval: int, collective: Collective
    ) -> None:
        # Each checkpoint gets the fit's metadata, so that a fit which resumes or continues it has the same settings.
        self.metadata: dict[str, Any] = {}
        self._folder, self._description, self._interval, self._collective = folder, description, interval, collective
        self._latest: Future[Any] | None = None
        self.key = derive_key(description)
        self.warnings: list[str] = []

    def load_newest(self, find_others: Callable[[], Others]) -> ModelContents | None:
        """Give every worker the newest valid checkpoint. If there is none but other fits have some, warn why."""
        data = self._collective.all_gather(b"" if self._collective.rank else self._read_newest(find_others))[0]
        return file_format.decode(data, "The checkpoint", will_resume=True) if data else None

    def is_due(self, rounds: int) -> bool:
        """Tell whether a checkpoint should be saved after this many rounds."""
        return rounds % self._interval == 0

    def save(self, rounds: int, contents: ModelContents, planned_rounds: int) -> None:
        """Store a checkpoint, and delete those before the previous one.

        Every worker calls this after reading its trees.
        """
        # An aborted NCCL reduction leaves garbage. A worker that aborted one before it read its trees raises here.
        self._collective.all_gather(b"")
        if self._collective.rank:
            return
        contents = replace(contents, metadata=self.metadata)
        data = file_format.encode(contents, planned_rounds if contents.is_average else None)
        stored = CheckpointFile(rounds, self._compute_digest(rounds, data))
        try:
            self._call_with_timeout(self._folder.write, self.key, self._description, stored, data)
            self._call_with_timeout(self._folder.delete_before, self.key, rounds - self._interval)
        except OSError as error:
            self._warn(f"The checkpoint of round {rounds} was not stored in full, and the fit goes on: {error}")

    def leave_out(self, reason: str) -> None:
        """Warn, once, that a checkpoint which is due is not stored."""
        message = f"No more checkpoints are stored, since {reason}."
        if not (self._collective.rank or message in self.warnings):
            self._warn(message)

    def _read_newest(self, find_others: Callable[[], Others]) -> bytes:
        try:
            found = self._call_with_timeout(self._folder.list_newest_first, self.key)
            if not found and (others := self._call_with_timeout(find_others)):
                self._warn(explain_fresh_start(self._description, others, self._folder))
        except OSError as error:
            self._warn(f"The checkpoints in {self._folder.locate()} cannot be listed, so the fit starts anew: {error}")
            return b""
        for stored in found:
            path = self._folder.locate(self.key, stored.name)
            try:
                data = self._call_with_timeout(self._folder.read, self.key, stored)
                file_format.decode(data, path)
                if stored.digest != self._compute_digest(stored.rounds, data):
                    raise ModelFileError(f"{path} is not the model that this fit stored there.")
            except FileNotFoundError:
                self._warn(f"A checkpoint is passed over: {path} has just been deleted, perhaps by an identical fit.")
            except (ModelFileError, OSError) as error:
                self._warn(f"A checkpoint is passed over: {error}")
            else:
                _log.info("Resuming after round %d, from %s.", stored.rounds, path)
                return data
        return b""

    def _call_with_timeout(self, operation: Callable[..., Result], *arguments: Any) -> Result:
        """Run a store operation with a timeout. It fails at once while an earlier operation still hangs."""
        if self._latest is not None and not self._latest.done():
            raise TimeoutError("an earlier call to the store has still not returned")
        self._latest = in_background(partial(operation, *arguments))
        return wait_for_result(self._latest)

    def _compute_digest(self, rounds: int, data: bytes) -> str:
        """Return the digest for a checkpoint's file name, which ties its content to this fit and its round."""
        return hashlib.sha256(f"{self.key} {rounds} ".encode() + data[-file_format.CHECKSUM_BYTES :]).hexdigest()[:16]

    def _warn(self, message: str) -> None:
        self._folder.warn(message)
        self.warnings.append(message)
