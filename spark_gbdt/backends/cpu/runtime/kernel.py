"""The decorators that make CPU kernels of Python functions.

A kernel has a variant for each combination of argument types. Its machine code comes from the cache on disk, or else is
compiled from the IR that the package carries. Numba translates a variant that is in neither place.
"""

import ctypes
import logging
from typing import Any

from spark_gbdt.backends.cpu.runtime import machine_code
from spark_gbdt.backends.cpu.runtime.arguments import MAX_WORDS, Expected, describe, read_arguments
from spark_gbdt.backends.cpu.runtime.jit import Function
from spark_gbdt.backends.cpu.runtime.portable_ir import write_ir
from spark_gbdt.backends.cpu.runtime.shipped_ir import shipped_variants

_log = logging.getLogger("spark_gbdt")
_Words = ctypes.c_int64 * MAX_WORDS
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Kernel:
    """A function that is compiled on first use, and runs without the GIL."""

    def __init__(self, function: Function, takes_task: bool) -> None:
        if "<locals>" in function.__qualname__:
            raise TypeError(f"Each {function.__qualname__} needs a name of its own, or another's code may run for it.")
        self.name = f"{function.__module__.removeprefix('spark_gbdt.backends.cpu.')}.{function.__name__}"
        self._function, self._takes_task = function, takes_task
        self.is_unrolled = False
        self._variants: list[tuple[Expected, int]] = []

    def __call__(self, *arguments: Any) -> int:
        """Run on the calling thread. The result is the function's, if that returns an integer."""
        words = _Words()
        self.check(_Entry(self.bind(arguments, words))(words, 0, 1))
        return words[0]

    def bind(self, arguments: tuple, words: Any) -> int:
        """Copy the arguments to the memory at `words`, and return the address of the machine code for their types."""
        for expected, entry in self._variants:
            if read_arguments(arguments, expected.address, words):
                return entry
        variant = self.name + describe(arguments)
        is_cached = self._function.__module__.startswith("spark_gbdt.")  # the cache notices no change to other code
        entry = machine_code.load(variant, lambda: self.find_ir(variant, arguments), is_cached)
        self._variants.append((Expected(arguments), entry))
        return self.bind(arguments, words)

    def load_shipped(self, preferred: tuple[str, ...]) -> None:
        """Compile one shipped variant before its first call, if possible one with a `preferred` type of argument."""
        variants = [variant for variant in shipped_variants() if variant.startswith(f"{self.name}(")]
        if variants:
            chosen = max(variants, key=lambda variant: any(each in variant for each in preferred))
            machine_code.load(chosen, lambda: shipped_variants()[chosen])

    def check(self, status: int) -> None:
        """Raise an error if the machine code reported one. Its message is lost, since the code knows no Python."""
        if status:
            raise RuntimeError(f"The CPU kernel {self.name} failed.")

    def find_ir(self, variant: str, arguments: tuple) -> str:
        """Return a variant's IR, which is translated only if the package does not carry it."""
        if shipped := shipped_variants().get(variant):
            return shipped
        _log.debug("Translating the CPU kernel %s, which the package does not carry.", variant)
        return self.translate(arguments)

    def translate(self, arguments: tuple) -> str:
        return machine_code.UNROLL_COMMENT * self.is_unrolled + write_ir(self._function, arguments, self._takes_task)


def kernel(function: Function) -> Kernel:
    """Make a kernel that Python calls."""
    return Kernel(function, takes_task=False)


def parallel(function: Function) -> Kernel:
    """Make a kernel for `KernelThreadPool.run` from a function of `(task, tasks, ...)` that returns nothing."""
    return Kernel(function, takes_task=True)


def unrolled(made: Kernel) -> Kernel:
    """Have all of a kernel's loops unrolled, and not only short ones of a constant length.

    That adds a third to the time that it takes to compile, and speeds up only tight scalar loops.
    """
    made.is_unrolled = True
    return made


def named(closure: Function, name: str) -> Function:
    """Give a closure the unique name that a kernel needs, since its machine code is found by name."""
    closure.__name__ = closure.__qualname__ = name
    return closure
