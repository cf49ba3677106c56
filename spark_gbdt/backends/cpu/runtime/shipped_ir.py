"""The archive of the kernels' portable IR, which `scripts/translate_kernels.py` writes and the package carries.

Translating Python to IR takes most of Numba's time, and gives the same result on every machine.
"""

import json
import re
from functools import cache
from importlib.resources import files

import pyarrow as pa

from spark_gbdt.backends.cpu.runtime.kernel_cache import SOURCE_DIGEST

ARCHIVE = files("spark_gbdt.backends.cpu") / "kernels.json.zst"
# LLVM numbers the values and the blocks of a function. This finds where one is defined, or else used.
_NUMBER = re.compile(r"^(?:  %)?(?P<defined>-?\d+)(?= =|:)|(?<=%)-?\d+", re.MULTILINE)


def pack(variants: dict[str, str]) -> bytes:
    """Return the archive of this IR, which is keyed by a kernel's name and the types of its arguments."""
    relative = {variant: _renumber(text, to_relative=True) for variant, text in sorted(variants.items())}
    content = json.dumps({"source_digest": SOURCE_DIGEST, "variants": relative})
    return pa.Codec("zstd", 22).compress(content.encode(), asbytes=True)


def unpack(archive: bytes) -> dict[str, str]:
    """Return the IR in an archive, or none if the kernels' sources have been changed since it was written."""
    content = json.loads(pa.input_stream(pa.py_buffer(archive), "zstd").read())
    relative = content["variants"] if content["source_digest"] == SOURCE_DIGEST else {}
    return {variant: _renumber(text, to_relative=False) for variant, text in relative.items()}


@cache
def shipped_variants() -> dict[str, str]:
    return unpack(ARCHIVE.read_bytes())


def _renumber(text: str, to_relative: bool) -> str:
    """Count each number from the last one that was defined, or undo that.

    Like code then reads alike wherever it stands, which halves the archive. That matters since every task carries it.
    """
    last = 0

    def replace(match: re.Match[str]) -> str:
        nonlocal last
        digits = match["defined"] or match[0]
        number = int(digits) - last if to_relative else int(digits) + last
        if match["defined"]:
            last = int(digits) if to_relative else number
        return match[0].removesuffix(digits) + str(number)

    return _NUMBER.sub(replace, text)
