"""Translate the CPU kernels to the portable LLVM IR that the package carries, so that a first fit need not.

Run this after changing code under backends/cpu/, and commit the archive. It installs the oldest supported Numba under
build/ and translates with that, because LLVM reads the IR of older releases but not that of newer ones. The archive
gets each variant of a kernel that `tests/kernel_uses.py` calls.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).parents[1]


def install_oldest_numba() -> Path:
    """Return a folder with the oldest Numba that pyproject.toml allows, and the llvmlite and NumPy that it needs."""
    release = re.findall(r'"numba>=([\d.]+)', (ROOT / "pyproject.toml").read_text("utf-8"))[0]
    folder = ROOT / "build" / f"numba-{release}-{sys.implementation.cache_tag}"
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary", ":all:"]
        subprocess.run([*pip, "--target", folder, f"numba=={release}"], check=True)
    return folder


def write_archive() -> None:
    from spark_gbdt.backends.cpu.runtime import kernel, shipped_ir
    from tests.kernel_uses import use_kernels

    variants: dict[str, str] = {}

    def find_ir(self: kernel.Kernel, variant: str, arguments: tuple[Any, ...]) -> str:
        variants[variant] = self.translate(arguments)
        return variants[variant]

    with patch.object(kernel.Kernel, "find_ir", find_ir):
        use_kernels()
    size = Path(str(shipped_ir.ARCHIVE)).write_bytes(shipped_ir.pack(variants))
    print(f"Wrote {len(variants)} variants in {size:,} bytes to {shipped_ir.ARCHIVE}.")


def main() -> None:
    if sys.argv[1:] == ["--in-this-environment"]:
        return write_archive()
    path = os.pathsep.join(map(str, [install_oldest_numba(), ROOT]))
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPATH": path, "NUMBA_CACHE_DIR": cache}
        sys.exit(subprocess.run([sys.executable, __file__, "--in-this-environment"], env=environment).returncode)


if __name__ == "__main__":
    main()
