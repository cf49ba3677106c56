"""The archive of the kernels' portable IR, which `scripts/translate_kernels.py` writes and the package carries.

Translating Python to IR takes most of Numba's time, and gives the same result on every machine.
"""

import json
from functools import cache
from importlib.resources import files

import pyarrow as pa

from spark_gbdt.backends.cpu.runtime.kernel_cache import SOURCE_DIGEST

ARCHIVE = files("spark_gbdt.backends.cpu") / "kernels.json.zst"


def pack(variants: dict[str, str]) -> bytes:
    """Return the archive of this IR, which is keyed by a kernel's name and the types of its arguments."""
    content = json.dumps({"source_digest": SOURCE_DIGEST, "variants": dict(sorted(variants.items()))})
    return pa.Codec("zstd", 22).compress(content.encode(), asbytes=True)


@cache
def shipped_variants() -> dict[str, str]:
    """Return the IR in the archive, or none if the kernels' sources have been changed since it was written."""
    content = json.loads(pa.input_stream(pa.py_buffer(ARCHIVE.read_bytes()), "zstd").read())
    return content["variants"] if content["source_digest"] == SOURCE_DIGEST else {}
