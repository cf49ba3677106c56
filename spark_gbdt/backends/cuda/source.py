"""Assembles the source of one CUDA program for each kernel file.

It needs no GPU and no CuPy, so that any machine can compile the programs.
"""

import re
from functools import cache
from importlib.resources import files

import numpy as np

from spark_gbdt.backends import records
from spark_gbdt.backends.cuda import array_codes

# Fused multiply-adds would round differently from the CPU.
OPTIONS = ("--std=c++17", "--fmad=false")

# Block and tile sizes that the kernels and their launchers must agree on.
SHAPES = {
    "SPARSE_LANES": 8,
    "SAMPLE_TILE": 2048,
    "SEARCH_WARPS": 4,
    "PARTITION_THREADS": 256,
    "PARTITION_TILE": 2048,
    "LEVEL_HISTOGRAMS": 4,
    "STAGED_ROWS": 128,
    "MAX_STAGED_FEATURES": 96,  # which fill the 48 KB of shared memory that any GPU gives a block
    "SHORT_LINK_SHIFT": 9,
    "WIDE_THREADS": 1024,
    "SHAP_LOCAL_LEVELS": 32,
}

EARLY, ON_USE = "before any fit needs it", "when one of its kernels is first needed"
# When each file is compiled. A file may use the device functions, types and macros of those before it.
FILES = {
    "common.cuh": ON_USE,
    "random_bits.cu": ON_USE,
    "columns.cu": EARLY,
    "binning.cu": EARLY,
    "objectives.cu": EARLY,
    "tree/histogram_plan.cu": EARLY,
    "tree/histograms.cu": EARLY,
    "tree/sparse_histograms.cu": ON_USE,
    "tree/scores.cuh": ON_USE,
    "tree/splits.cu": EARLY,
    "tree/long_splits.cu": EARLY,
    "tree/categorical.cu": EARLY,
    "tree/oblivious.cu": ON_USE,
    "tree/partition.cu": EARLY,
    "tree/update_margins.cu": EARLY,
    "tree/nodes.cu": EARLY,
    "sampling.cu": EARLY,
    "tree/leaves.cu": ON_USE,
    "ranking.cu": ON_USE,
    "scoring/predict.cu": ON_USE,
    "scoring/shap.cu": ON_USE,
    "arrays/operands.cuh": ON_USE,
    "arrays/elementwise.cu": EARLY,
    "arrays/moves.cu": EARLY,
    "arrays/reductions.cu": EARLY,
}
_KERNEL = 'extern "C" __global__'
_UNUSED_KERNEL = "template <int> __global__"  # a template that nothing instantiates is parsed, and not compiled
# A kernel is defined in full, or by a macro such as HISTOGRAM_KERNEL(name, ...).
_KERNEL_NAME = re.compile(rf"^(?:{_KERNEL} void(?: __launch_bounds__\(.*?\))?\s+|\w+_KERNEL\()(\w+)[(,)]", re.MULTILINE)
_ALIASES = {"i64": "long long", "u64": "unsigned long long", "u32": "unsigned", "u8": "unsigned char"}
_C_TYPES = {"int32": "int", "int64": "i64", "uint32": "u32", "uint64": "u64", "float32": "float", "float64": "double"}


@cache
def kernel_files() -> dict[str, str]:
    """Map each kernel's name to the file that defines it."""
    return {kernel: name for name in FILES for kernel in _KERNEL_NAME.findall(read_code(name))}


def program(file: str) -> str:
    """Return the program for `file`: the shared constants and structs, all earlier files, and the file itself.

    The kernels of the earlier files are disabled, so that only this file's are compiled.
    """
    lines = [f"using {alias} = {name};" for alias, name in _ALIASES.items()]
    lines += [
        f"[[maybe_unused]] constexpr auto {name} = {value!r}{'ull' * (isinstance(value, int) and value >= 2**63)};"
        for name, value in (records.CONSTANTS | SHAPES | array_codes.CONSTANTS).items()
    ]
    lines += [_declare_struct(name, record) for name, record in records.STRUCTS.items()]
    earlier = list(FILES)[: list(FILES).index(file)]
    lines += [read_code(name).replace(_KERNEL, _UNUSED_KERNEL) for name in earlier]
    return "\n".join([*lines, read_code(file)])


@cache
def read_code(name: str) -> str:
    """Return a kernel file without comments and blank lines, since CuPy compiles again whenever the text changes.

    The compiler's messages therefore count only the lines of code, but they quote the line that they mean.
    """
    lines = (
        line.partition("//")[0].rstrip()
        for line in files(__package__).joinpath("kernels/" + name).read_text("utf-8").splitlines()
    )
    return "\n".join([f'#line 1 "{name}"', *filter(None, lines)])


def _declare_struct(name: str, record: np.dtype) -> str:
    """Return the C declaration of a NumPy record type."""
    members = " ".join(
        f"{_C_TYPES[record[field].base.name]} {field}{''.join(f'[{size}]' for size in record[field].shape)};"
        for field in record.names or ()
    )
    # The widest alignment that the size allows, for the widest loads.
    alignment = np.gcd(record.itemsize, 16)
    return f"struct __align__({alignment}) {name} {{ {members} }};\nstatic_assert(sizeof({name}) == {record.itemsize});"
