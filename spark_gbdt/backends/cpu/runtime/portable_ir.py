"""Translates a kernel to LLVM IR that depends on neither the processor, nor Python, nor Numba's runtime.

The IR has one public function, `run(words, task, tasks)`. It reads the arguments from the words that `arguments.py`
lays out, and returns 0, or else 1 if the kernel raised an error. A kernel's integer result replaces the first word.
"""

import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import from_dtype, types
from numba.core.compiler_lock import global_compiler_lock
from numba.np.arrayobj import populate_array

from spark_gbdt.backends.cpu.runtime.arguments import order_of
from spark_gbdt.backends.cpu.runtime.jit import Function, translate

_INT64 = ir.IntType(64)
_PORTABLE_CALLS = ("llvm.", "pthread_", "sched_yield")
_HOST_LINES = re.compile(r"^(;|target |source_filename).*\n| *; preds.*", re.MULTILINE)


@global_compiler_lock
def write_ir(function: Function, arguments: tuple, takes_task: bool) -> str:
    """Return the IR of `function` for arguments of these types, which follow `task` and `tasks` if it `takes_task`."""
    argument_types = tuple(map(_type_of, arguments))
    body = translate(function, (types.int64, types.int64) * takes_task + argument_types)
    module = binding.parse_assembly(str(_generate_entry(body, argument_types, takes_task)))
    body.library.finalize()
    module.link_in(binding.parse_assembly(body.library.get_llvm_str()))
    _simplify(module)
    for called in module.functions:
        if called.is_declaration and not called.name.startswith(_PORTABLE_CALLS):
            raise TypeError(f"The kernel {function.__name__} needs {called.name}, which not every process has.")
    return _HOST_LINES.sub("", str(module))


def _type_of(value: Any) -> Any:
    """Return Numba's type of an argument. Read-only arrays share the code of others: no kernel writes to its input."""
    if isinstance(value, np.ndarray):
        return types.Array(from_dtype(value.dtype), value.ndim, order_of(value))
    if isinstance(value, tuple):
        return types.Tuple(tuple(map(_type_of, value)))
    return types.none if value is None else from_dtype(np.dtype(type(value)))


def _generate_entry(body: Any, argument_types: tuple, takes_task: bool) -> ir.Module:
    """Generate `run`, which reads the arguments and calls `body`."""
    context = body.target_context
    module = context.create_module("kernel")
    entry = ir.Function(module, ir.FunctionType(_INT64, [_INT64.as_pointer(), _INT64, _INT64]), "run")
    builder, (address, *task_and_tasks) = ir.IRBuilder(entry.append_basic_block()), entry.args
    words = (builder.load(builder.gep(address, [_INT64(index)])) for index in count())
    values = task_and_tasks * takes_task + [_read(context, builder, each, words) for each in argument_types]
    status, result = context.call_internal_no_propagate(builder, body.fndesc, body.signature, values)
    if body.signature.return_type != types.none:
        builder.store(context.cast(builder, result, body.signature.return_type, types.int64), address)
    builder.ret(builder.zext(status.is_error, _INT64))
    return module


def _read(context: Any, builder: Any, value_type: Any, words: Iterator[ir.Value]) -> ir.Value:
    """Generate the value of one argument from the next words."""
    if isinstance(value_type, types.Array):
        array = context.make_array(value_type)(context, builder)
        data = builder.inttoptr(next(words), array.data.type)
        shape, strides = ([next(words) for _ in range(value_type.ndim)] for _ in range(2))
        item_bytes = context.get_abi_sizeof(context.get_data_type(value_type.dtype))
        populate_array(array, data, shape, strides, _INT64(item_bytes), meminfo=None)
        return array._getvalue()
    if isinstance(value_type, types.BaseTuple):
        return context.make_tuple(builder, value_type, [_read(context, builder, each, words) for each in value_type])
    if isinstance(value_type, types.Float):
        return context.cast(builder, builder.bitcast(next(words), ir.DoubleType()), types.float64, value_type)
    if value_type == types.none:
        return context.get_dummy_value()
    return builder.trunc(next(words), context.get_value_type(value_type))


def _simplify(module: Any) -> None:
    """Optimise as far as is possible without knowing the processor, which leaves out vectorisation.

    Short loops of a constant length are then unrolled, by a pipeline that unrolls no others.
    """
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != "run":
            value.linkage = "internal"
    options = binding.create_pipeline_tuning_options(2)
    options.loop_unrolling = options.loop_interleaving = options.loop_vectorization = options.slp_vectorization = False
    machine = binding.Target.from_triple(module.triple).create_target_machine()
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    for function in module.functions:
        if not function.is_declaration:
            builder.getFunctionPassManager().run(function, builder)
    passes = binding.create_new_module_pass_manager()
    passes.add_strip_symbols_pass()
    passes.run(module, builder)
