"""Makes this package importable in a Python worker. The module is pickled by value, and must not import the package."""

import importlib
import importlib.util
import io
import os
import shutil
import sys
import tempfile
import zipfile
import zlib


def make_importable(version: str, archive: bytes, digest: str) -> None:
    """Unpack the shipped archive unless the package is installed, and check its version and those of its libraries.

    An installed copy is preferred, since its compiled kernels outlive the application.
    """
    found = importlib.util.find_spec("spark_gbdt")
    if found is None or found.origin is None:
        scratch = os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or tempfile.mkdtemp()
        folder = os.path.join(scratch, f"spark-gbdt-{digest}")
        if not os.path.isdir(folder):
            draft = tempfile.mkdtemp(dir=scratch)
            zipfile.ZipFile(io.BytesIO(zlib.decompress(archive))).extractall(draft)
            try:
                os.rename(draft, folder)
            except OSError:  # another of the executor's workers was first
                shutil.rmtree(draft)
        sys.path.append(folder)
        importlib.invalidate_caches()
    package = importlib.import_module("spark_gbdt")
    if package.__version__ != version:
        raise ImportError(
            f"The driver has spark-gbdt {version}, but an executor has {package.__version__} in {package.__path__[0]}. "
            "Install the same version there, or none: the driver then sends its own."
        )
    # Before any module that uses a library is imported. Only a fit needs them all, and its preflight check says so.
    importlib.import_module("spark_gbdt.utils.libraries").check_executor(allows_missing=True)
