"""Joins the kernel files into one program. It needs no GPU and no CuPy, so that any machine can compile it."""

from importlib.resources import files

import numpy as np

from spark_gbdt import records

# Fused multiply-adds would round differently from the CPU.
OPTIONS = ("--std=c++17", "--fmad=false")

# The shapes that kernels and their launchers must agree on.
SHAPES = {
    "HISTOGRAM_THREADS": 512,
    "HISTOGRAM_BLOCKS": 2,  # for each multiprocessor that has the shared memory
    "SPARSE_LANES": 8,
    "SAMPLE_TILE": 2048,
    "SEARCH_WARPS": 4,
    "PARTITION_THREADS": 256,
    "PARTITION_TILE": 2048,
}

_FILES = (
    "common.cuh",
    "draws.cu",
    "binning.cu",
    "objectives.cu",
    "histograms.cu",
    "sparse.cu",
    "splits.cu",
    "categorical.cu",
    "oblivious.cu",
    "rows.cu",
    "nodes.cu",
    "sampling.cu",
    "leaves.cu",
    "predict.cu",
)
_ALIASES = {"i64": "long long", "u64": "unsigned long long", "u32": "unsigned", "u8": "unsigned char"}
_C_TYPES = {"int32": "int", "int64": "i64", "uint32": "u32", "uint64": "u64", "float32": "float", "float64": "double"}


def program() -> str:
    lines = [f"using {alias} = {name};" for alias, name in _ALIASES.items()]
    lines += [
        f"[[maybe_unused]] constexpr auto {name} = {value!r}{'ull' * (value >= 2**63)};"
        for name, value in (records.CONSTANTS | SHAPES).items()
    ]
    lines += [_struct(name, record) for name, record in records.STRUCTS.items()]
    lines += [f'#line 1 "{name}"\n' + files(__package__).joinpath(name).read_text("utf-8") for name in _FILES]
    return "\n".join(lines)


def _struct(name: str, record: np.dtype) -> str:
    members = " ".join(
        f"{_C_TYPES[record[field].base.name]} {field}{''.join(f'[{size}]' for size in record[field].shape)};"
        for field in record.names or ()
    )
    # The widest alignment that the size allows, for the widest loads.
    alignment = np.gcd(record.itemsize, 16)
    return f"struct __align__({alignment}) {name} {{ {members} }};\nstatic_assert(sizeof({name}) == {record.itemsize});"
