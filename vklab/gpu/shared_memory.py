"""How much shared memory a shader takes, read from its SPIR-V, so that its arrays are declared once: in the GLSL.

An array's length is usually a formula over specialization constants. SPIR-V keeps it, and it is evaluated here.
"""

import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any

from vklab.errors import Unsupported
from vklab.gpu.shader import Shader, compile_shader, run_glslc
from vklab.gpu.spirv import Declarations, Op, StorageClass, instructions
from vklab.paths import SHADERS

# Opcodes from the SPIR-V specification.
_CONSTANT_TRUE = 41
_CONSTANT_FALSE = 42
_SPEC_CONSTANT_OP = 52

# By opcode: what the length of an array may be computed with. Integers are unsigned.
_OPERATIONS: dict[int, Callable[..., int]] = {
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: operator.floordiv,
    137: operator.mod,
    166: operator.or_,  # on booleans
    167: operator.and_,  # on booleans
    168: operator.not_,
    169: lambda condition, if_true, if_false: if_true if condition else if_false,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: operator.lshift,
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
}
_ALIGNMENT_BYTES = 16  # of a vec4. Padding every variable to it covers any order that a driver lays them out in.

_uses_disk_cache = ContextVar("uses_disk_cache", default=True)


class SharedMemory:
    """The `shared` variables of one shader. `constants` are specialization constants by name; others keep defaults."""

    def __init__(self, spirv: bytes) -> None:
        self._declared = Declarations(spirv)
        self._variable_types = {
            variable: type_id
            for variable, (storage_class, type_id) in self._declared.variables.items()
            if storage_class == StorageClass.WORKGROUP
        }
        self._literals = {constant: value for constant, (_, value) in self._declared.constants.items()}
        self._formulas: dict[int, list[int]] = {}  # by id: an opcode, and the ids of its operands
        for opcode, operands in takewhile(lambda each: each.opcode != Op.FUNCTION, instructions(spirv)):
            if opcode == _SPEC_CONSTANT_OP:
                self._formulas[operands[1]] = operands[2:]
            elif opcode in (_CONSTANT_TRUE, _CONSTANT_FALSE):
                self._literals[operands[1]] = int(opcode == _CONSTANT_TRUE)

    def total_bytes(self, constants: Mapping[str, Any]) -> int:
        return sum(_aligned(self._type_bytes(type_id, constants)) for type_id in self._variable_types.values())

    def variable_bytes(self, name: str, constants: Mapping[str, Any]) -> int:
        """0 if the shader has no such variable."""
        for variable, type_id in self._variable_types.items():
            if self._declared.names[variable] == name:
                return self._type_bytes(type_id, constants)
        return 0

    def _type_bytes(self, type_id: int, constants: Mapping[str, Any]) -> int:
        match self._declared.types[type_id]:
            case Op.TYPE_INT | Op.TYPE_FLOAT, [bits, *_]:
                return bits // 8
            case Op.TYPE_VECTOR, [component, 3]:  # it is laid out as a vector of four
                return 4 * self._type_bytes(component, constants)
            case Op.TYPE_VECTOR | Op.TYPE_MATRIX, [part, count]:
                return count * self._type_bytes(part, constants)
            case Op.TYPE_ARRAY, [element, length]:
                return self._value(length, constants) * self._type_bytes(element, constants)
            case Op.TYPE_STRUCT, members:
                return sum(_aligned(self._type_bytes(member, constants)) for member in members)
            case Op.TYPE_BOOL, _:
                return 4
        raise ValueError("a shared variable must be made of numbers and booleans")

    def _value(self, constant: int, constants: Mapping[str, Any]) -> int:
        if constant in self._literals:
            return int(constants.get(self._declared.names[constant], self._literals[constant]))
        opcode, *operands = self._formulas[constant]
        if opcode not in _OPERATIONS:
            raise ValueError("the length of a shared array must be a formula over uint and bool constants")
        return _OPERATIONS[opcode](*(self._value(operand, constants) for operand in operands)) % (1 << 32)


def _aligned(size_bytes: int) -> int:
    return math.ceil(size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


def shared_memory_of(shader: Shader) -> SharedMemory:
    """Compiles the shader once, and again when one of its files has changed.

    One that cannot be compiled here counts as taking none. So a plan for another card needs no compiler, and a broken
    shader is reported when its program is built, where the plan would otherwise pass over it in silence.
    """
    return _read(shader, tuple(os.stat(path).st_mtime_ns for path in _paths(shader)))


@contextmanager
def without_disk_cache() -> Iterator[None]:
    """Inside, `shared_memory_of` stores nothing on disk."""
    token = _uses_disk_cache.set(False)
    try:
        yield
    finally:
        _uses_disk_cache.reset(token)


@cache
def _paths(shader: Shader) -> list[str]:
    return [str(SHADERS / file) for file in shader.files()]


@lru_cache(maxsize=256)
def _read(shader: Shader, modified_ns: tuple[int, ...]) -> SharedMemory:
    """`modified_ns` serves only as part of the cache's key, so that an edited file is read again."""
    try:
        spirv = compile_shader(shader) if _uses_disk_cache.get() else run_glslc(shader)
    except Unsupported:
        spirv = b""
    return SharedMemory(spirv)
