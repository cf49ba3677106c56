"""Compiles a kernel's portable IR for this processor, and loads the machine code into the process."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
from llvmlite import binding
from numba.core import codegen, config

from spark_gbdt.backends.cpu.runtime.kernel_cache import cached

UNROLL_COMMENT = "; unroll\n"  # begins the IR of a kernel whose loops are to be unrolled
_loaded: dict[str, Any] = {}  # each variant's engine, which owns its machine code
_lock = threading.RLock()
# A child would otherwise inherit the locks of a compilation that no thread of its own finishes.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def load(variant: str, write_ir: Callable[[], str], is_cached: bool = True) -> int:
    """Return the address of the function `run` of a kernel's variant. `write_ir` is called if it must be compiled."""
    with _lock:
        if variant not in _loaded:
            key = " ".join([variant, llvmlite.__version__, *_describe_processor()])
            code = cached(key, lambda: compile_ir(write_ir())) if is_cached else compile_ir(write_ir())
            engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _create_machine(*_describe_processor()))
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[variant] = engine
        return _loaded[variant].get_function_address("run")


def compile_ir(text: str, processor: tuple[str, str, str] | None = None) -> bytes:
    """Return an object file for this processor, or for the one with this triple, name and features."""
    machine = _create_machine(*(processor or _describe_processor()))
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(3)
    options.loop_vectorization, options.slp_vectorization = True, False
    options.loop_unrolling = text.startswith(UNROLL_COMMENT)
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


@cache
def _describe_processor() -> tuple[str, str, str]:
    """Return LLVM's triple, name and features of this processor, or those that Numba's variables put in their place."""
    name = binding.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return binding.get_process_triple(), name, features


def _create_machine(triple: str, name: str, features: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)
