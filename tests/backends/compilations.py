"""Records the CUDA programs that are compiled, or read from CuPy's cache on disk."""

import re
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import patch


@dataclass
class Compilations:
    by_cupy: list[str] = field(default_factory=list)  # each kernel's name, and the lines that needed it
    not_warmed: list[str] = field(default_factory=list)  # the package's files that no warm-up has asked for


@contextmanager
def record_compilations():
    """CuPy keeps a kernel for the rest of the process, so only a new process shows them all."""
    from cupy.cuda import compiler

    from spark_gbdt.backends.cuda import launcher

    compiled, compile_module = Compilations(), compiler._compile_module_with_cache

    def record(source, *arguments, **keywords):
        if files := re.findall(r'#line 1 "(.*?)"', source):
            with launcher._starting:  # a warm-up's thread may get here before it has been listed
                compiled.not_warmed += {files[-1]} - {name for _, name in launcher._background}
        else:
            frames = [frame for frame in traceback.extract_stack() if "/spark_gbdt/" in frame.filename]
            places = [f"{frame.filename.rpartition('/')[2]}:{frame.lineno}" for frame in frames[-4:]]
            compiled.by_cupy.append(" ".join(re.findall(r"__global__ void\s+(\w+)", source) + places))
        return compile_module(source, *arguments, **keywords)

    with patch.object(compiler, "_compile_module_with_cache", record):
        yield compiled
