"""Checks a machine's GPUs, and the libraries that use them."""

import os
import re
import subprocess
from collections.abc import Iterator
from importlib import import_module

from spark_gbdt.cli.doctor.findings import Finding

_SMI_SECONDS = 30
_MIN_CAPABILITY = 7.5


def check_gpus() -> Iterator[Finding]:
    """Yield a finding for each GPU, and for CuPy, NCCL and cuDF."""
    cards = _run_smi("--query-gpu=index,name,memory.total,compute_cap,driver_version", "--format=csv,noheader")
    rows = [row for line in cards.splitlines() if len(row := line.split(", ")) == 5]
    found = re.search(r"CUDA[A-Za-z ]* Version *: *(\d+)\.\d+", _run_smi() if rows else "")
    cuda = min(int(found[1]), 13) if found else 12
    if not rows:
        yield Finding("GPU", "nvidia-smi finds none", "For a GPU: install NVIDIA's driver, then run this again.")
    for index, name, memory, capability, driver in rows:
        advice = "The driver is too old: install one for CUDA 12 or newer." if cuda < 12 else ""
        if re.fullmatch(r"\d+\.\d+", capability) and float(capability) < _MIN_CAPABILITY:
            advice = f"The kernels need compute capability {_MIN_CAPABILITY} or more."
        yield Finding("GPU", f"{index}: {name}, {memory}, compute capability {capability}, driver {driver}", advice)
    cuda = max(cuda, 12)
    for subject, probe, purpose, distribution in (
        ("CuPy", _probe_cupy, "a GPU", f"'cupy-cuda{cuda}x[ctk]' 'pandas>=2.2.2,<3'"),
        ("NCCL", _probe_nccl, "reductions between GPUs, which otherwise take TCP", f"nvidia-nccl-cu{cuda}"),
        ("cuDF", _probe_cudf, "decoding Parquet on the GPU", f"pylibcudf-cu{cuda}"),
    ):
        try:
            yield Finding(subject, probe())
        except Exception as error:  # a library that does not suit the driver fails in many ways
            state = "not installed" if isinstance(error, ModuleNotFoundError) else " ".join(str(error).split())[:200]
            yield Finding(subject, state, f"For {purpose}: pip install {distribution}" if rows else "")


def identify_gpu(index: int) -> str:
    """Return the UUID of the GPU that has this CUDA index here, or "" if nvidia-smi does not tell."""
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    name = visible[index] if visible else str(index)
    return _run_smi(f"--id={name}", "--query-gpu=uuid", "--format=csv,noheader").strip() if name.isdecimal() else name


def has_gpus() -> bool:
    """Return whether nvidia-smi finds a GPU."""
    return bool(_run_smi("--query-gpu=index", "--format=csv,noheader").strip())


def _run_smi(*arguments: str) -> str:
    """Return the output of nvidia-smi, or "" if it fails."""
    try:
        done = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=_SMI_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout


def _probe_cupy() -> str:
    cupy = import_module("cupy")
    return f"{cupy.__version__}, which sees {cupy.cuda.runtime.getDeviceCount()} GPU(s)"


def _probe_nccl() -> str:
    nccl = import_module("cupy.cuda.nccl")
    if not nccl.available:
        raise ModuleNotFoundError("nccl")
    version = nccl.get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _probe_cudf() -> str:
    return f"pylibcudf {import_module('pylibcudf').__version__}"
