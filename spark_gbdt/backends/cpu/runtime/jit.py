"""Marks the functions that kernels call, and translates Python functions to LLVM IR with Numba.

Fastmath is off: results must equal the GPU's, so no operation may be fused or reordered. Numba's runtime is off too, so
kernels cannot create arrays or lists: they take scratch arrays from their caller, or put small ones on the stack. Numba
removes a branch on whether an argument is None, so kernels take None for what a plain fit does not need.
"""

from collections.abc import Callable
from functools import cache, partial
from inspect import signature
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, type_callable

Function = Callable[..., Any]


def helper(function: Function, is_inlined: bool = False) -> Any:
    """Register a function that only kernels call. It is compiled to machine code as part of each such kernel."""
    compiled = cache(partial(translate, function, is_inlined=is_inlined))

    def typer(*argument_types: Any) -> Any:
        return compiled(tuple(map(types.unliteral, argument_types))).signature

    vars(typer)["pysig"] = signature(function)
    type_callable(function)(lambda _: typer)

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Any, builder: Any, call_signature: Any, arguments: Any) -> Any:
        result = compiled(call_signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, call_signature, arguments)

    return function


def inlined(function: Function) -> Any:
    """Register a `helper` that is always inlined, for hot loops in which a call would prevent vectorisation."""
    return helper(function, is_inlined=True)


class _LinkedLibrary(JITCodeLibrary):
    """A code library that skips optimisation and assembly, which happen once for the whole kernel.

    Numba would otherwise do both for the function itself, and again for each caller between it and the kernel.
    """

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def translate(function: Function, argument_types: tuple[Any, ...], is_inlined: bool = False) -> Any:
    """Translate a function to LLVM IR for the argument types `argument_types`, and return Numba's compile result."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.nrt, flags.forceinline = "numpy", False, is_inlined
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _LinkedLibrary(target.codegen(), function.__qualname__)
    return compiler.compile_extra(typing, target, function, argument_types, None, flags, {}, library)
