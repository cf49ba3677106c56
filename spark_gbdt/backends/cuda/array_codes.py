"""The numbers by which the array kernels are told an element's type and an operation. They need no CuPy."""

import numpy as np

_TYPE_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64"),
    *("int8", "int16", "int32", "int64"),
    *("float32", "float64"),
)  # the kernels rely on this order: unsigned, signed, floats
TYPES = {np.dtype(name): code for code, name in enumerate(_TYPE_NAMES)}
CONSTANT = len(TYPES)  # the type of an operand that has one value in place of an address

# The NumPy ufuncs that the kernels compute, each with the kinds of type that it takes. All are exact, or rounded as
# IEEE 754 prescribes.
UFUNCS = {
    **dict.fromkeys(["add", "multiply", "absolute", "maximum", "minimum", "fmax", "fmin"], "buif"),
    **dict.fromkeys(["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"], "buif"),
    **dict.fromkeys(["subtract", "negative"], "uif"),
    **dict.fromkeys(["divide", "rint", "floor", "ceil", "isnan", "isfinite"], "f"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor", "invert"], "bui"),
    **dict.fromkeys(["left_shift", "right_shift", "floor_divide", "remainder"], "ui"),
}
_OTHERS = ("copy", "arange", "where", "clip", "mix", "nonzero", "search_left", "search_right")
OPERATIONS = {name: code for code, name in enumerate([*UFUNCS, *_OTHERS])}

ITEMS = 4  # the elements that a thread takes, so that their loads overlap

CONSTANTS = {
    **{f"TYPE_{name.upper()}": code for code, name in enumerate([*_TYPE_NAMES, "constant"])},
    **{f"OP_{name.upper()}": code for name, code in OPERATIONS.items()},
    "ARRAY_ITEMS": ITEMS,
}
