"""Compiles a function with llvmlite alone, for code that must start at once in a new process."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import binding, ir

INT64, POINTER, VOID = ir.IntType(64), ir.PointerType(), ir.VoidType()


class Code(ir.IRBuilder):
    """An IR builder for one function. The keywords give its parameters' names and types."""

    def __init__(self, result: ir.Type = VOID, /, **parameters: ir.Type) -> None:
        function = ir.Function(ir.Module(), ir.FunctionType(result, list(parameters.values())), "run")
        super().__init__(function.append_basic_block())
        self.arguments = dict(zip(parameters, function.args, strict=True))

    def variable(self, value_type: ir.Type) -> ir.Value:
        """Allocate a local variable, and return its address."""
        with self.goto_entry_block():
            return self.alloca(value_type)

    def address(self, array: ir.Value, index: ir.Value, value_type: ir.Type) -> ir.Value:
        """Generate the address of `array[index]`, whose elements have the type `value_type`."""
        return self.gep(array, [index], inbounds=True, source_etype=value_type)

    def read(self, array: ir.Value, index: ir.Value, value_type: ir.Type) -> ir.Value:
        """Generate a load of `array[index]`, whose elements have the type `value_type`."""
        return self.load(self.address(array, index, value_type), typ=value_type)

    def smaller(self, first: ir.Value, second: ir.Value) -> ir.Value:
        """Generate the minimum of two signed integers."""
        return self.select(self.icmp_signed("<", first, second), first, second)

    @contextmanager
    def loop(self, begin: ir.Value, end: ir.Value, step: int = 1) -> Iterator[ir.Value]:
        """Generate `for index in range(begin, end, step)` around the code written in the `with` block."""
        counter = self.variable(INT64)
        test, body, done = (self.append_basic_block() for _ in range(3))
        self.store(begin, counter)
        self.branch(test)
        self.position_at_end(test)
        index = self.load(counter)
        self.cbranch(self.icmp_signed("<", index, end), body, done)
        self.position_at_end(body)
        yield index
        self.store(self.add(index, INT64(step)), counter)
        self.branch(test)
        self.position_at_end(done)

    def compile(self, prototype: Any = None) -> Callable[..., Any]:
        """Compile the code to a function of this ctypes prototype.

        By default it takes integers and addresses, returns nothing, and runs without the GIL.
        """
        if not self.block.is_terminated:
            self.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(binding.get_process_triple())
        machine = target.create_target_machine(opt=2, jit=True)
        module = binding.parse_assembly(str(self.module), binding.create_context())
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()  # keeps variables in registers
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        argument_types = (
            ctypes.c_int64 if value.type == INT64 else ctypes.c_void_p for value in self.arguments.values()
        )
        function: Any = (prototype or ctypes.CFUNCTYPE(None, *argument_types))(engine.get_function_address("run"))
        function.engine = engine  # the engine owns the machine code, so it must live as long as the function
        return function
