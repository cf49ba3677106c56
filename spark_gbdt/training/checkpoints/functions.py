"""Describes a user's function, so that a fit does not resume from the trees of its earlier version.

A pickle would not do: it names an importable function without its code, and differs between processes.
"""

import ast
import copyreg
import dis
import hashlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path, PurePath
from pickle import PicklingError
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from spark_gbdt.errors import SettingError

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
# These also match the user's site folder and a parent environment's.
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_SENT_PACKAGES = ("spark_gbdt", "pyspark")  # count as installed, though an executor may get them with its tasks
# The names of calls that may read a file or ask a service, such as `open`, `np.loadtxt` and `pd.read_csv`.
_READERS = re.compile(r"open|file|(?<![a-z])(read|load|scan_|memmap|memory_map|connect|request|fetch|genfrom)", re.I)


def describe_function(function: Any) -> Any:
    """Describe a function as JSON values: its code, and the values and functions that it refers to."""
    try:
        return _describe(function, {})
    except (TypeError, RuntimeError, PicklingError) as error:
        raise SettingError(
            "With checkpoints, all that your own objective or metric refers to must be picklable, "
            f"or a change in it could not be noticed: {error}."
        ) from None


def may_read_data(function: Any) -> bool:
    """Tell whether a function, or one that it refers to, names a call that may read a file or ask a service."""
    seen: dict[int, tuple[int, Any]] = {}
    _describe(function, seen)
    functions = [value for _, value in seen.values() if isinstance(value, FunctionType)]
    names = {op.argval for each in functions for op in _walk_instructions(each.__code__) if op.opcode in dis.hasname}
    return any(map(_READERS.search, names))


def list_possible_paths(function: Any) -> set[str]:
    """Return the strings and the paths that a function refers to, any of which may name a file.

    Plain words are left out, since `np.log` says nothing about a file named log.
    """
    seen: dict[int, tuple[int, Any]] = {}
    parts, found = [_describe(function, seen)], set()
    while parts:
        if isinstance(part := parts.pop(), list):
            parts += part
        elif isinstance(part, str) and part.startswith(("'", '"')):  # the description of a string
            found.add(ast.literal_eval(part))
    return {text for text in found if not text.isidentifier()} | {
        str(value) for _, value in seen.values() if isinstance(value, PurePath)
    }


def _describe(value: Any, seen: dict[int, tuple[int, Any]]) -> Any:
    """Describe a value recursively.

    An object is described in full once, and after that by its number. `seen` maps an id to that number and the object,
    which it keeps alive so that the id is not reused.
    """
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if type(value) in (bytes, bytearray):
        return hashlib.sha256(value).hexdigest()
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if id(value) in seen:
        return seen[id(value)][0]
    if not isinstance(value, tuple | frozenset | CodeType):  # equal constants may or may not be one object
        seen[id(value)] = len(seen), value
    if isinstance(value, set | frozenset):  # a set's order is arbitrary
        return [type(value).__name__, sorted((_describe(part, seen.copy()) for part in value), key=repr)]
    return [type(value).__name__, [_describe(part, seen) for part in _list_parts(value)]]


def _list_parts(value: Any) -> list[Any]:
    """Return the values that define an object. For most classes, these are what pickle would store."""
    if type(value) in (list, tuple):
        return list(value)
    if type(value) in (dict, MappingProxyType):
        return [part for item in value.items() for part in item]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, ModuleType):
        return [value.__name__, _digest_package(value.__name__)]
    if isinstance(value, FunctionType):
        return _list_function_parts(value)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property | cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, type):
        return _list_class_parts(value)
    if _is_installed(type(value).__module__) and hasattr(value, "__wrapped__"):  # compiled or cached, for example
        return [value.__wrapped__]
    reduce = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    return [recipe] if isinstance(recipe, str) else [list(arg) if isinstance(arg, Iterator) else arg for arg in recipe]


def _list_function_parts(function: FunctionType) -> list[Any]:
    """Return a function's code, defaults and closure, and for the user's code also the globals that it uses."""
    code, cells = function.__code__, []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            cells.append(cell.cell_contents)
    parts = [code, function.__defaults__, function.__kwdefaults__, cells, vars(function)]
    module, instructions = function.__globals__.get("__name__", ""), list(_walk_instructions(code))
    parts.append(_read_environment(function, instructions, cells))
    if _is_installed(module):
        return [*parts, _digest_package(module)]
    names = [op.argval for op in instructions if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    attributes = [op.argval for op in instructions if op.opname in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")]
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    imported = list(_find_imports(function, instructions))
    return [*parts, used, imported, _find_members([*used.values(), *cells, *defaults, *imported], attributes)]


def _read_environment(function: FunctionType, steps: list[dis.Instruction], cells: list[Any]) -> dict[str, str]:
    """Return the environment variables that a function names, if it reads any."""
    arguments = [op.argval for op in steps if isinstance(op.argval, str)]
    if {"environ", "getenv"}.isdisjoint(arguments):
        return {}
    names = [*arguments, *map(function.__globals__.get, arguments), *cells, *(function.__defaults__ or ())]
    return {name: os.environ[name] for name in names if isinstance(name, str) and name.isascii() and name in os.environ}


def _digest_package(module: str) -> str | None:
    """Return a digest of the installed package that holds a module, or None for any other module.

    A user's package may be installed anew with another helper or constant, and with the same version.
    """
    package = module.partition(".")[0]
    if package in (*sys.stdlib_module_names, *_SENT_PACKAGES) or package not in sys.modules:
        return None
    return _digest_source(sys.modules[package]) if _is_installed(module) else None


@cache
def _digest_source(package: ModuleType) -> str:
    """Return a digest of a package's Python files, which does not depend on where they lie."""
    files = [file for folder in getattr(package, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    digest = hashlib.sha256()
    for file in filter(Path.is_file, files or [Path(getattr(package, "__file__", None) or "")]):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _find_imports(function: FunctionType, steps: list[dis.Instruction]) -> Iterator[ModuleType]:
    """Yield the modules that the import statements inside the function load."""
    steps = [op for op in steps if op.opname != "EXTENDED_ARG"]
    for level, names, op in zip(steps, steps[1:], steps[2:], strict=False):
        if op.opname == "IMPORT_NAME":
            with suppress(ImportError):  # the function may do without it, and the driver need not have it
                yield __import__(op.argval, function.__globals__, None, names.argval, level.argval)


def _find_members(values: list[Any], attributes: list[str]) -> list[Any]:
    """Return the named attributes of the user's modules among `values`, and of the modules that those lead to."""
    members: list[Any] = []
    visited: list[ModuleType] = []
    while values:
        value = values.pop()
        if isinstance(value, ModuleType) and value not in visited and not _is_installed(value.__name__):
            visited.append(value)
            found = [vars(value).get(name) for name in attributes]
            members += found
            values += found
    return members


def _walk_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the bytecode instructions of a code object and of the code nested in it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _walk_instructions(inner)


def _list_class_parts(cls: type) -> list[Any]:
    """Return the bases and members of a user's class, or the name and `__call__` of an installed one."""
    if _is_installed(cls.__module__):
        call = vars(cls).get("__call__")
        return [cls.__qualname__, call if isinstance(call, FunctionType) else None, _digest_package(cls.__module__)]
    members = {
        name: member
        for name, member in sorted(vars(cls).items())
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))  # the rest is Python's bookkeeping
    }
    return [cls.__bases__, members]


def _is_installed(module: str) -> bool:
    """Tell whether a module belongs to Python or to an installed package, and not to the user's code."""
    if module == "__main__":  # in a Spark worker, that module is PySpark's
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_known = module in sys.builtin_module_names or module.partition(".")[0] in _SENT_PACKAGES
    return is_known or file.startswith(_LIBRARY_FOLDERS) or not _PACKAGE_FOLDERS.isdisjoint(PurePath(file).parts)
