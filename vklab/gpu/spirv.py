"""Reading and writing SPIR-V. The numbers are those of the specification."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

HEADER_WORDS = 5
ID_BOUND_WORD = 3  # this word of the header is larger than every id


class Op(IntEnum):
    NAME = 5
    MEMBER_NAME = 6
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    TYPE_FORWARD_POINTER = 39
    CONSTANT = 43
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    FUNCTION = 54
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    ACCESS_CHAIN = 65
    DECORATE = 71
    MEMBER_DECORATE = 72
    U_CONVERT = 113
    BITCAST = 124
    SELECT = 169
    U_LESS_THAN = 176
    ATOMIC_U_MAX = 239
    RETURN = 253
    EXECUTION_MODE_ID = 331
    MATRIX_LOAD = 4457  # of cooperative matrices, like the next
    MATRIX_STORE = 4458


class Decoration(IntEnum):
    SPEC_ID = 1
    BLOCK = 2
    ARRAY_STRIDE = 6
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


class StorageClass(IntEnum):
    WORKGROUP = 4
    PRIVATE = 6
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12
    ADDRESSED = 5349  # PhysicalStorageBuffer


_CONSTANT_OPS = (Op.CONSTANT, Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE, Op.SPEC_CONSTANT)


class Instruction(NamedTuple):
    opcode: int
    operands: list[int]


def words_of(spirv: bytes) -> list[int]:
    return np.frombuffer(spirv, np.uint32).tolist()


def instructions(spirv: bytes) -> Iterator[Instruction]:
    words = words_of(spirv)
    position = HEADER_WORDS
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        yield Instruction(opcode, words[position + 1 : position + length])
        position += length


def assemble(header: list[int], body: Iterable[Instruction]) -> bytes:
    words = list(header)
    for opcode, operands in body:
        length = 1 + len(operands)
        words += [length << 16 | opcode, *operands]
    return np.array(words, np.uint32).tobytes()


def encode_string(text: str) -> list[int]:
    """At least one zero byte ends it, and fills the last word."""
    data = text.encode()
    return words_of(data + bytes(4 - len(data) % 4))


def decode_string(words: list[int]) -> str:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0].decode()


class Declarations:
    """What a module declares before its first function, by id.

    Attributes:
        names: For a member of a struct, the key is the struct's id and the member's index.
        decorations: Each decoration's operands, under the same keys as `names`.
        types: The instruction that declares each type, without the id.
        constants: The type and the value of each. For a specialization constant, that is its default.
        variables: The storage class and the type of what each holds.
        modes: The instructions that set execution modes.
    """

    def __init__(self, spirv: bytes) -> None:
        self.names: dict[int | tuple[int, int], str] = defaultdict(str)
        self.decorations: dict[int | tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        self.types: dict[int, Instruction] = {}
        self.constants: dict[int, tuple[int, int]] = {}
        self.variables: dict[int, tuple[int, int]] = {}
        self.modes: list[Instruction] = []
        for instruction in instructions(spirv):
            if instruction.opcode == Op.FUNCTION:
                break
            self._note(instruction)

    def _note(self, instruction: Instruction) -> None:
        match instruction:
            case Op.NAME, [target, *text]:
                self.names[target] = decode_string(text)
            case Op.MEMBER_NAME, [struct, member, *text]:
                self.names[struct, member] = decode_string(text)
            case Op.DECORATE, [target, decoration, *values]:
                self.decorations[target][decoration] = values
            case Op.MEMBER_DECORATE, [struct, member, decoration, *values]:
                self.decorations[struct, member][decoration] = values
            case Op.EXECUTION_MODE | Op.EXECUTION_MODE_ID, _:
                self.modes.append(instruction)
            case Op.VARIABLE, [pointer_type, variable, storage_class, *_]:
                self.variables[variable] = storage_class, self.pointee(pointer_type)
            case opcode, [type_id, constant, *value] if opcode in _CONSTANT_OPS:
                self.constants[constant] = type_id, _constant_value(opcode, value)
            case opcode, [type_id, *details] if Op.TYPE_VOID <= opcode <= Op.TYPE_POINTER:
                self.types[type_id] = Instruction(opcode, details)

    def pointee(self, pointer_type: int) -> int:
        _storage_class, type_id = self.types[pointer_type].operands
        return type_id


def _constant_value(opcode: int, words: list[int]) -> int:
    """A boolean's value is in its opcode. Of a number, this is the lowest word."""
    if opcode == Op.SPEC_CONSTANT_TRUE:
        return 1
    if opcode == Op.SPEC_CONSTANT_FALSE:
        return 0
    return words[0]
