"""A shader's interface, read from its SPIR-V, so that it is declared once: in the GLSL."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_NAME, _MEMBER_NAME, _EXECUTION_MODE, _EXECUTION_MODE_ID, _FUNCTION, _VARIABLE = 5, 6, 16, 331, 54, 59
_TYPE_BOOL, _TYPE_INT, _TYPE_FLOAT, _TYPE_VECTOR, _TYPE_STRUCT, _TYPE_POINTER = 20, 21, 22, 23, 30, 32
_CONSTANTS, _DECORATE, _MEMBER_DECORATE = (43, 48, 49, 50), 71, 72
_SPEC_ID, _NON_WRITABLE, _BINDING, _DESCRIPTOR_SET, _OFFSET = 1, 24, 33, 34, 35
_LOCAL_SIZES, _PUSH_CONSTANT, _STORAGE_BUFFER = (17, 38), 9, 12
_UNSIGNED, _FLOATS = {8: "B", 16: "H", 32: "I", 64: "Q"}, {16: "e", 32: "f", 64: "d"}


@dataclass(frozen=True)
class Interface:
    """Types are codes of the `struct` module. A buffer's address is "Q"."""

    constants: dict[str, tuple[int, str]]  # specialization constants: name → id, type
    pushed: dict[str, tuple[int, str]]  # push constants: name → offset, type
    buffers: dict[str, tuple[int, bool]]  # storage blocks: name → binding, writable
    workgroup: list[tuple[str, int]]  # for each axis: the constant that sets it, if it has a name, and its default

    @property
    def names(self) -> set[str]:
        return {*self.constants, *self.pushed, *self.buffers}


def _string(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode()


@lru_cache(maxsize=256)
def reflect(spirv: bytes) -> Interface:
    """Raises ValueError for a declaration that cannot be given a value."""
    words = np.frombuffer(spirv, np.uint32).tolist()
    names: dict[int | tuple[int, int], str] = defaultdict(str)
    decorations: dict[int | tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
    codes: dict[int, str] = {}
    members: dict[int, list[int]] = {}
    pointees: dict[int, int] = {}
    defaults: dict[int, int] = {}
    by_spec_id: dict[int, tuple[str, int]] = {}
    interface, size_ids, position = Interface({}, {}, {}, []), [], 5
    while (opcode := words[position] & 0xFFFF) != _FUNCTION:
        length = words[position] >> 16
        first, *rest = words[position + 1 : position + length]
        position += length
        if opcode == _EXECUTION_MODE and rest[0] in _LOCAL_SIZES:
            interface.workgroup.extend(("", size) for size in rest[1:])
        elif opcode == _EXECUTION_MODE_ID and rest[0] in _LOCAL_SIZES:
            size_ids = rest[1:]
        elif opcode == _NAME:
            names[first] = _string(rest)
        elif opcode == _MEMBER_NAME:
            names[first, rest[0]] = _string(rest[1:])
        elif opcode == _DECORATE:
            decorations[first][rest[0]] = rest[1:]
        elif opcode == _MEMBER_DECORATE:
            decorations[first, rest[0]][rest[1]] = rest[2:]
        elif opcode == _TYPE_BOOL:
            codes[first] = "I"
        elif opcode == _TYPE_INT:
            codes[first] = _UNSIGNED[rest[0]].lower() if rest[1] else _UNSIGNED[rest[0]]
        elif opcode == _TYPE_FLOAT and rest[0] in _FLOATS:
            codes[first] = _FLOATS[rest[0]]
        elif opcode == _TYPE_VECTOR and rest[0] in codes:
            codes[first] = codes[rest[0]] * rest[1]
        elif opcode == _TYPE_STRUCT:
            members[first] = rest
        elif opcode == _TYPE_POINTER:
            codes[first], pointees[first] = "Q", rest[1]
        elif opcode in _CONSTANTS:
            defaults[rest[0]] = rest[-1]
            if _SPEC_ID in decorations[rest[0]] and names[rest[0]]:
                (spec_id,) = decorations[rest[0]][_SPEC_ID]
                interface.constants[names[rest[0]]] = spec_id, codes[first]
                by_spec_id[spec_id] = names[rest[0]], rest[-1]
        elif opcode == _VARIABLE and rest[1] == _PUSH_CONSTANT:
            block = pointees[first]
            for index, member in enumerate(members[block]):
                if member not in codes:
                    raise ValueError(f"the push constant {names[block, index]} must be a number or a vector")
                interface.pushed[names[block, index]] = decorations[block, index][_OFFSET][0], codes[member]
        elif opcode == _VARIABLE and _BINDING in (variable := decorations[rest[0]]):
            block = pointees[first]
            if rest[1] != _STORAGE_BUFFER or block not in members or variable[_DESCRIPTOR_SET] != [0]:
                raise ValueError(f"{names[block] or names[rest[0]]} must be a single `buffer` block in set 0")
            writable = any(_NON_WRITABLE not in decorations[block, index] for index in range(len(members[block])))
            interface.buffers[names[block]] = variable[_BINDING][0], writable
    for size_id in size_ids:
        (spec_id,) = decorations[size_id].get(_SPEC_ID, [-1])
        interface.workgroup.append(by_spec_id.get(spec_id, ("", defaults[size_id])))
    return interface
