"""Checks the types of a kernel's arguments, and copies them to the int64 words from which its machine code reads them.

A number takes one word. An array takes its address, its shape and its strides. A tuple takes the words of its members,
and None takes none. The copying is native code, because a tree makes about a hundred calls with a dozen arrays each.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from spark_gbdt.backends.cpu.runtime.llvm import INT64, POINTER, Code
from spark_gbdt.backends.records import STRUCTS

MAX_WORDS = 256

_STRUCT_NAMES = {dtype: name for name, dtype in STRUCTS.items()}
_C_ORDER, _F_ORDER = 1, 2  # NumPy's flags
_ARRAY, _TUPLE, _INTEGER, _BOOLEAN, _FLOAT, _NONE = range(6)

# The columns of `Expected`'s table. `content` is an array's dtype, or the distance in bytes to a tuple's first member.
# `length` is an array's number of axes, or a tuple's number of members.
_COLUMNS = ("type", "kind", "first_word", "content", "length", "order")
_ROW_BYTES = 8 * len(_COLUMNS)

# Offsets in bytes. A Python object's header ends with its type, and the fields of NumPy's `PyArrayObject` follow it.
_TYPE = object.__basicsize__ - 8
_DATA, _AXES, _SHAPE, _STRIDES, _, _DTYPE, _FLAGS = range(object.__basicsize__, object.__basicsize__ + 7 * 8, 8)
_EQUAL = 2  # Python's `Py_EQ`
_INT32 = ir.IntType(32)


def order_of(array: np.ndarray) -> str:
    """Return the letter by which Numba knows an array's layout: C, Fortran or any."""
    return "C" if array.flags.c_contiguous else "F" if array.flags.f_contiguous else "A"


def describe(value: Any) -> str:
    """Name the type of an argument, as in `float32[2C]`. Arguments with one description share their machine code."""
    if isinstance(value, np.ndarray):
        return f"{_STRUCT_NAMES.get(value.dtype, value.dtype)}[{value.ndim}{order_of(value)}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return str(np.dtype(type(value)))
    if value is None:
        return "None"
    raise TypeError(f"A kernel cannot take an argument of the type {type(value).__name__}.")


class Expected:
    """A table of the types of some arguments, against which `read_arguments` checks others. It has a row for each."""

    def __init__(self, arguments: tuple) -> None:
        self._rows: list[tuple[int, ...]] = [()]
        self._referenced: list[Any] = []  # the objects whose addresses are in the table
        self._words = 0
        self._fill(0, arguments)
        if self._words > MAX_WORDS:
            raise TypeError(f"The arguments {describe(arguments)} take more than {MAX_WORDS} words.")
        self._table = np.array(self._rows, np.int64)
        self.address = self._table.ctypes.data

    def _fill(self, row: int, value: Any) -> None:
        first_word, content, length, order = self._words, 0, 0, 0
        if isinstance(value, np.ndarray):
            kind, content, length, order = _ARRAY, id(value.dtype), value.ndim, value.flags.num & (_C_ORDER | _F_ORDER)
            self._referenced.append(value.dtype)
            self._words += 1 + 2 * value.ndim
        elif isinstance(value, tuple):
            first_member = len(self._rows)
            kind, content, length = _TUPLE, (first_member - row) * _ROW_BYTES, len(value)
            self._rows += [()] * len(value)
            for member_row, member in enumerate(value, first_member):
                self._fill(member_row, member)
        elif value is None:
            kind = _NONE
        else:
            kind = {"b": _BOOLEAN, "f": _FLOAT}.get(np.dtype(type(value)).kind, _INTEGER)
            self._words += 1
        self._referenced.append(type(value))
        self._rows[row] = (id(type(value)), kind, first_word, content, length, order)


class _Reader(Code):
    """Generates `read_arguments`, which calls itself for each member of a tuple."""

    def __init__(self) -> None:
        super().__init__(INT64, value=POINTER, expected=POINTER, words=POINTER)
        self._value, self._expected, self._words = self.arguments.values()
        self._row = {name: self.read(self._expected, INT64(index), INT64) for index, name in enumerate(_COLUMNS)}
        self._require(self._field(_TYPE), self._row["type"])
        kinds = {_ARRAY: self._array, _TUPLE: self._tuple, _INTEGER: self._integer, _BOOLEAN: self._boolean}
        for kind, generate in (kinds | {_FLOAT: self._float}).items():
            with self.if_then(self.icmp_signed("==", self._row["kind"], INT64(kind))):
                generate()
        self.ret(INT64(1))

    def _require(self, found: ir.Value, wanted: ir.Value) -> None:
        with self.if_then(self.icmp_signed("!=", found, wanted)):
            self.ret(INT64(0))

    def _field(self, offset: int, field_type: ir.Type = INT64) -> ir.Value:
        return self.load(self.address(self._value, INT64(offset), ir.IntType(8)), typ=field_type)

    def _python(self, name: str, result_type: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Generate a call of a function of Python's C API."""
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        address = INT64(ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
        return self.call(self.inttoptr(address, function_type.as_pointer()), arguments)

    def _write(self, value: ir.Value, word: ir.Value | None = None) -> None:
        index = self.add(self._row["first_word"], word or INT64(0))
        self.store(value, self.address(self._words, index, INT64))

    def _array(self) -> None:
        axes, flags = (self.zext(self._field(offset, _INT32), INT64) for offset in (_AXES, _FLAGS))
        self._require(axes, self._row["length"])
        self._require(self.and_(flags, INT64(_C_ORDER | _F_ORDER)), self._row["order"])
        dtypes = (self._field(_DTYPE), self._row["content"])
        self._require(self._python("PyObject_RichCompareBool", _INT32, *dtypes, _INT32(_EQUAL)), _INT32(1))
        self._write(self._field(_DATA))
        with self.loop(INT64(0), axes) as axis:
            word = self.add(axis, INT64(1))
            self._write(self.read(self._field(_SHAPE, POINTER), axis, INT64), word)
            self._write(self.read(self._field(_STRIDES, POINTER), axis, INT64), self.add(word, axes))

    def _tuple(self) -> None:
        self._require(self._python("PyTuple_Size", INT64, self._value), self._row["length"])
        with self.loop(INT64(0), self._row["length"]) as index:
            member = self._python("PyTuple_GetItem", POINTER, self._value, index)
            distance = self.add(self._row["content"], self.mul(index, INT64(_ROW_BYTES)))
            row = self.address(self._expected, distance, ir.IntType(8))
            self._require(self.call(self.function, [member, row, self._words]), INT64(1))

    def _integer(self) -> None:
        self._write(self._python("PyLong_AsUnsignedLongLongMask", INT64, self._value))  # also right for a negative one

    def _boolean(self) -> None:
        self._write(self.zext(self._python("PyObject_IsTrue", _INT32, self._value), INT64))

    def _float(self) -> None:
        self._write(self.bitcast(self._python("PyFloat_AsDouble", ir.DoubleType(), self._value), INT64))


# Takes the arguments, `Expected.address` and the words' address, and returns whether the types are as expected.
read_arguments: Callable[[tuple, int, Any], int] = _Reader().compile(
    ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)
)
