"""Low-level operations for kernels, which Numba either lacks or is slow to compile."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from spark_gbdt.backends.cpu.runtime.jit import inlined

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Generate the address of `arguments[0].flat[arguments[1]]`, with no bounds check and no negative indexing."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [context.cast(builder, arguments[1], signature.args[1], types.int64)])


def _array_at(context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any]) -> Any:
    """Generate a C-contiguous array that views the memory at `data` and does not own it."""
    array, strides = context.make_array(array_type)(context, builder), [_INT64(array_type.dtype.bitwidth // 8)]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    populate_array(array, builder.bitcast(data, array.data.type), shape, strides, strides[-1], meminfo=None)
    return array._getvalue()


@intrinsic(prefer_literal=True)
def scratch(typing_context: Any, shape: Any, dtype: Any) -> Any:
    """Allocate like `np.empty`, but on the stack. The shape must be constant, and the array lasts until return."""
    if not all(isinstance(length, types.IntegerLiteral) for length in shape):
        return None
    lengths, array_type = [length.literal_value for length in shape], types.Array(dtype.dtype, len(shape), "C")

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = cgutils.alloca_once(builder, context.get_data_type(array_type.dtype), math.prod(lengths))
        data.align = 64
        return _array_at(context, builder, array_type, data, list(map(_INT64, lengths)))

    return array_type(shape, dtype), generate


@intrinsic
def flat(typing_context: Any, array: Any, dtype: Any) -> Any:
    """Return `array.reshape(-1).view(dtype)` for a contiguous array, which must outlive the view."""
    if array.layout != "C":
        return None
    view_type = types.Array(dtype.dtype, 1, "C", readonly=not array.mutable)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(array)(context, builder, arguments[0])
        length = builder.udiv(
            builder.mul(source.nitems, _INT64(array.dtype.bitwidth)), _INT64(view_type.dtype.bitwidth)
        )
        return _array_at(context, builder, view_type, source.data, [length])

    return view_type(array, dtype), generate


@intrinsic
def address_of(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the address of `array.flat[index]` as an int64."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(_element(context, builder, signature, arguments), _INT64)

    return types.int64(array, index), generate


@intrinsic(prefer_literal=True)
def call_c(typing_context: Any, name: Any, addresses: Any) -> Any:
    """Call a C library function whose arguments are all pointers, and ignore the status that it returns."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(_INT32, [cgutils.voidptr_t] * len(addresses))
        pointers = [
            builder.inttoptr(address, cgutils.voidptr_t) for address in cgutils.unpack_tuple(builder, arguments[1])
        ]
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, name.literal_value), pointers)
        return context.get_dummy_value()

    return (types.void(name, addresses), generate) if isinstance(name, types.StringLiteral) else None


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading `array.flat[index]` into the cache. The index may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [cgutils.voidptr_t], function_type)
        address = builder.bitcast(_element(context, builder, signature, arguments), cgutils.voidptr_t)
        builder.call(function, [address, _INT32(0), _INT32(3), _INT32(1)])  # read, keep in all caches, data
        return context.get_dummy_value()

    return types.void(array, index), generate


@intrinsic
def stay_scalar(typing_context: Any) -> Any:
    """Keep the enclosing loop from being vectorised, as gathers are several times slower than loads on many CPUs."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        empty_asm = builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        empty_asm.attributes.add("nounwind")
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def add_pair(typing_context: Any, array: Any, index: Any, first: Any, second: Any) -> Any:
    """Add to the int64 values at the flat indexes `index` and `index + 1`, with one 128-bit operation."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pair_type = ir.VectorType(_INT64, 2)
        pair = ir.Constant(pair_type, None)
        for lane in range(2):
            pair = builder.insert_element(pair, arguments[2 + lane], _INT32(lane))
        address = builder.bitcast(_element(context, builder, signature, arguments), pair_type.as_pointer())
        builder.store(builder.add(builder.load(address, align=8), pair), address, align=8)
        return context.get_dummy_value()

    return types.void(array, index, types.int64, types.int64), generate


@intrinsic
def copy_16_bytes(typing_context: Any, source: Any, first: Any, target: Any, position: Any) -> Any:
    """Copy 16 bytes from `source.flat[first]` on to `target.flat[position]` on, with one 128-bit operation."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer_type = ir.VectorType(_INT64, 2).as_pointer()
        read = _element(context, builder, signature, arguments)
        written = _element(context, builder, types.void(target, position), arguments[2:])
        value = builder.load(builder.bitcast(read, pointer_type), align=1)
        builder.store(value, builder.bitcast(written, pointer_type), align=1)
        return context.get_dummy_value()

    return types.void(source, first, target, position), generate


@intrinsic
def count_not_above(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Return how many of the 16 float32 values from `index` on are at or below `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(ir.FloatType(), 16)
        address = builder.bitcast(_element(context, builder, signature, arguments), vector_type.as_pointer())
        values = ir.Constant(vector_type, None)
        for lane in range(vector_type.count):
            values = builder.insert_element(values, arguments[2], _INT32(lane))
        found = builder.fcmp_ordered("<=", builder.load(address, align=4), values)
        return builder.ctpop(builder.zext(builder.bitcast(found, ir.IntType(vector_type.count)), _INT64))

    return types.int64(array, index, types.float32), generate


@intrinsic
def max_of(typing_context: Any, array: Any, index: Any) -> Any:
    """Return the maximum of 0 and the 16 float64 values from `index` on, ignoring NaN."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def greater(one: Any, other: Any) -> Any:
            return builder.select(builder.fcmp_ordered(">", one, other), one, other)

        vector_type = ir.VectorType(ir.DoubleType(), 16)
        address = builder.bitcast(_element(context, builder, signature, arguments), vector_type.as_pointer())
        values = greater(builder.load(address, align=8), ir.Constant(vector_type, None))
        for half in (8, 4, 2, 1):
            lanes = (ir.VectorType(_INT32, half)(list(range(first, first + half))) for first in (0, half))
            values = greater(*(builder.shuffle_vector(values, values, indexes) for indexes in lanes))
        return builder.extract_element(values, _INT32(0))

    return types.float64(array, index), generate


@intrinsic
def atomic_add(typing_context: Any, array: Any, index: Any, amount: Any) -> Any:
    """Atomically add to `array.flat[index]`, and return the value before the addition."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _element(context, builder, signature, arguments), arguments[2], "seq_cst")

    return array.dtype(array, index, array.dtype), generate


@intrinsic
def atomic_read(typing_context: Any, array: Any, index: Any) -> Any:
    """Atomically read the int64 `array.flat[index]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_element(context, builder, signature, arguments), "seq_cst", 8)

    return types.int64(array, index), generate


@intrinsic
def atomic_write(typing_context: Any, array: Any, index: Any, value: Any) -> Any:
    """Atomically write the int64 `array.flat[index]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.atomic_rmw("xchg", _element(context, builder, signature, arguments), arguments[2], "seq_cst")
        return context.get_dummy_value()

    return types.void(array, index, types.int64), generate


@intrinsic
def bits_of(typing_context: Any, value: Any) -> Any:
    """Reinterpret a float32 as an int32."""
    return types.int32(types.float32), lambda context, builder, _, arguments: builder.bitcast(arguments[0], _INT32)


@intrinsic
def float_of(typing_context: Any, bits: Any) -> Any:
    """Reinterpret an int32 as a float32."""
    return types.float32(types.int32), lambda context, builder, _, values: builder.bitcast(values[0], ir.FloatType())


@intrinsic
def square_root(typing_context: Any, value: Any) -> Any:
    """Return the square root of a float64. Numba's calls the C library, which this does not need."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic("llvm.sqrt", [ir.DoubleType()]), arguments)

    return types.float64(types.float64), generate


@inlined
def share(task: int, tasks: int, total: int) -> tuple[int, int]:
    """Return (begin, end) of this task's equal part of `range(total)`."""
    return total * task // tasks, total * (task + 1) // tasks
