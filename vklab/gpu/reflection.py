"""A shader's interface, read from its SPIR-V, so that it is declared once: in the GLSL."""

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

_NAME, _MEMBER_NAME, _TYPE_INT, _TYPE_FLOAT, _TYPE_STRUCT, _TYPE_POINTER = 5, 6, 21, 22, 30, 32
_SPEC_CONSTANTS, _FUNCTION, _VARIABLE, _DECORATE, _MEMBER_DECORATE = (48, 49, 50), 54, 59, 71, 72
_SPEC_ID, _NON_WRITABLE, _BINDING, _OFFSET = 1, 24, 33, 35
_PUSH_CONSTANT, _STORAGE_BUFFER = 9, 12


@dataclass(frozen=True)
class Interface:
    """Types are codes of the `struct` module; "Q" is a buffer's address."""

    constants: dict[str, tuple[int, str]]  # specialization constants: name → id, type
    pushed: dict[str, tuple[int, str]]  # push constants: name → offset, type
    buffers: dict[str, tuple[int, bool]]  # storage blocks: name → binding, writable


def _string(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode()


@lru_cache(maxsize=256)
def reflect(spirv: bytes) -> Interface:
    words = np.frombuffer(spirv, np.uint32).tolist()
    names: dict[int | tuple[int, int], str] = {}
    decorations: dict[int | tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
    codes: dict[int, str] = {}
    members: dict[int, list[int]] = {}
    pointees: dict[int, int] = {}
    interface = Interface({}, {}, {})
    position = 5
    while (opcode := words[position] & 0xFFFF) != _FUNCTION:
        length = words[position] >> 16
        first, *rest = words[position + 1 : position + length]
        position += length
        if opcode == _NAME:
            names[first] = _string(rest)
        elif opcode == _MEMBER_NAME:
            names[first, rest[0]] = _string(rest[1:])
        elif opcode == _DECORATE:
            decorations[first][rest[0]] = rest[1:]
        elif opcode == _MEMBER_DECORATE:
            decorations[first, rest[0]][rest[1]] = rest[2:]
        elif opcode in (_TYPE_INT, _TYPE_FLOAT):
            codes[first] = "f" if opcode == _TYPE_FLOAT else "i" if rest[1] else "I"
        elif opcode == _TYPE_STRUCT:
            members[first] = rest
        elif opcode == _TYPE_POINTER:
            codes[first], pointees[first] = "Q", rest[1]
        elif opcode in _SPEC_CONSTANTS and rest[0] in names:
            interface.constants[names[rest[0]]] = decorations[rest[0]][_SPEC_ID][0], codes.get(first, "I")
        elif opcode == _VARIABLE and rest[1] == _PUSH_CONSTANT:
            block = pointees[first]
            for index, member in enumerate(members[block]):
                interface.pushed[names[block, index]] = decorations[block, index][_OFFSET][0], codes[member]
        elif opcode == _VARIABLE and rest[1] == _STORAGE_BUFFER:
            block = pointees[first]
            writable = _NON_WRITABLE not in decorations[block, 0]
            interface.buffers[names[block]] = decorations[rest[0]][_BINDING][0], writable
    return interface
