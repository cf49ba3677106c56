"""Model bytes on a local file system."""

import os
import secrets
from pathlib import Path

import pyarrow as pa

from spark_gbdt.errors import ModelFileError


def write_atomically(path: Path, data: bytes) -> None:
    """A failure leaves whatever was at `path`."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read_model_bytes(path: Path) -> bytes:
    """From a model file, or from the folder that a Spark model was saved to."""
    if not path.is_dir():
        return path.read_bytes()
    import pyarrow.parquet as pq

    parts = sorted((path / "booster").glob("*.parquet"))
    if not parts:
        raise ModelFileError(
            f"{path} is a folder, but not that of a saved spark-gbdt model: it has no booster/*.parquet. "
            "For a pipeline, name the model's folder under stages/."
        )
    try:
        chunks = pa.concat_tables(pq.ParquetFile(part).read() for part in parts).sort_by("index")
        return b"".join(chunks["bytes"].to_pylist())
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise ModelFileError(f"{path} is truncated or corrupt: {error}") from None
