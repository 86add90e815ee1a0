"""A hash of all that a Python function computes with, so that two functions that differ never pass for one."""

import dis
import hashlib
import io
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

# Their functions and classes count by name. Those of any other module are the user's, who may have edited them.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "vklab"}


def fingerprint(function: Callable[..., Any]) -> str | None:
    """Covers its code, defaults and closure, and the globals that it reads, with the functions that those hold.

    The file and line that it is written on do not count, so a notebook's function keeps its hash in a new kernel.
    Returns None if it refers to something whose state cannot be read, such as an open file.
    """
    stream = io.BytesIO()
    try:
        _ContentPickler(stream).dump(function)
    except Exception:  # an object's own __reduce__ may raise anything
        return None
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _ContentPickler(cloudpickle.Pickler):
    """Writes the content of a user's code, where pickle writes only its name. The result is hashed, never loaded."""

    def reducer_override(self, value: Any) -> Any:
        content: Any
        if isinstance(value, CodeType):
            content = _code_content(value)
        elif isinstance(value, ModuleType) and _is_users(value.__name__):
            content = _members(value)
        elif isinstance(value, type) and _is_users(value.__module__):
            content = value.__name__, value.__bases__, _members(value)
        elif isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__")):
            content = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), _variables(value)
        elif callable(value) and hasattr(value, "cache_info"):  # functools.cache, which pickles by name
            content = value.__wrapped__
        else:
            return super().reducer_override(value)
        return dict, (), (content,)  # as an object's state, it may refer back to the object

    def persistent_id(self, value: Any) -> str | None:
        """A set of strings has another order in each process."""
        if isinstance(value, set | frozenset) and all(isinstance(each, str) for each in value):
            return repr(sorted(value))
        return None


def _is_users(module: str | None) -> bool:
    return str(module).partition(".")[0] not in _LIBRARIES


def _members(owner: type | ModuleType) -> dict[str, Any]:
    """Without Python's own entries, such as `__file__`."""
    return {name: value for name, value in vars(owner).items() if callable(value) or not name.startswith("__")}


def _code_content(code: CodeType) -> tuple[Any, ...]:
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, code.co_consts, code.co_argcount, repr(names)


def _variables(function: FunctionType) -> list[Any]:
    """The values that it takes from outside: from its closure, from globals, and by importing."""
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    for instruction in _instructions(function.__code__):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            values.append(function.__globals__.get(instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            values.append(sys.modules.get(instruction.argval))
    return values


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the functions and comprehensions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
