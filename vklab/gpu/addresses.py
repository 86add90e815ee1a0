"""Rewrite a shader's SPIR-V so that it reaches its storage blocks by address, and not through descriptors.

On NVIDIA's GPUs that saves about half a µs a dispatch: a shader must fetch a descriptor before its first load, whereas
the push constants are there when it starts. The GLSL keeps its ordinary blocks, because the validation layer finds
races only through descriptors.

Each block's address becomes one more push constant, and `inputs[i]` becomes `address_of_inputs.inputs[i]`. The blocks
stay declared and bound, so one that cannot be rewritten works as before.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from vklab.gpu.reflection import PUSH_BYTES, Interface, reflect
from vklab.gpu.spirv import Decoration, Instruction, Op, StorageClass
from vklab.gpu.spirv_editor import Editor

_ADDRESS_BYTES = 8
_BLOCK_ALIGNMENT = 16
_ADDRESSES_CAPABILITY, _ADDRESSES_MODEL = 5347, 5348  # PhysicalStorageBufferAddresses and PhysicalStorageBuffer64
_ALIGNED = 0x2  # a bit of a load's or store's memory operands


@lru_cache(maxsize=256)
def with_addresses(spirv: bytes) -> tuple[bytes, Interface]:
    """The new module, and the interface with `addresses` filled in.

    Only vklab's kernels and edits of them change, which are known by their push constant `first_workgroup`. A caller's
    own shader may rely on the driver to drop an access past the end of a block, which it cannot do for an address.
    """
    interface = reflect(spirv)
    if "first_workgroup" not in interface.pushed:
        return spirv, interface
    rewriter = _AddressRewriter(spirv)
    used_bytes = max(offset + struct.calcsize(code) for offset, code in interface.pushed.values())
    free_offsets = range(math.ceil(used_bytes / _ADDRESS_BYTES) * _ADDRESS_BYTES, PUSH_BYTES, _ADDRESS_BYTES)
    blocks = zip(rewriter.plain_blocks(), free_offsets, strict=False)  # as many as there is room for
    addresses = {rewriter.push_address(variable, offset): offset for variable, offset in blocks}
    return rewriter.rewrite(), replace(interface, addresses=addresses)


class _AddressRewriter(Editor):
    def __init__(self, spirv: bytes) -> None:
        super().__init__(spirv)
        (self._pushed,) = self._variables_in(StorageClass.PUSH_CONSTANT)
        self._members: dict[int, int] = {}  # a block's variable → which push constant has its address
        self._alignments: dict[int, int] = {}  # of the new pointers, in bytes

    def plain_blocks(self) -> list[int]:
        """The variables of the blocks that are used, but for those that cooperative matrices load or store."""
        chains = {operands[1]: operands[2] for opcode, operands in self.functions if opcode == Op.ACCESS_CHAIN}
        plain = set(chains.values())
        for instruction in self.functions:
            match instruction:
                case (Op.MATRIX_LOAD, [_, _, pointer, *_]) | (Op.MATRIX_STORE, [pointer, *_]):
                    plain.discard(chains.get(pointer))
        return [variable for variable in self._variables_in(StorageClass.STORAGE_BUFFER) if variable in plain]

    def push_address(self, variable: int, offset: int) -> str:
        """Add a push constant for a block's address. Returns the block's name."""
        block = self._type_of(variable)
        arguments = self._type_of(self._pushed)
        pointer_type = self.new_id()
        self.declare_type(pointer_type, Op.TYPE_POINTER, StorageClass.ADDRESSED, block)

        members = self.module.types[arguments].operands
        index = self.declarations.index(Instruction(Op.TYPE_STRUCT, [arguments, *members]))
        self._members[variable] = len(members)
        members.append(pointer_type)
        self.declarations[index : index + 1] = [
            Instruction(Op.TYPE_FORWARD_POINTER, [pointer_type, StorageClass.ADDRESSED]),
            Instruction(Op.TYPE_STRUCT, [arguments, *members]),
        ]
        self.decorate(Instruction(Op.MEMBER_DECORATE, [arguments, self._members[variable], Decoration.OFFSET, offset]))
        return self.module.names[block]

    def rewrite(self) -> bytes:
        self.insert_before(Op.CAPABILITY, Instruction(Op.CAPABILITY, [_ADDRESSES_CAPABILITY]))
        self.first(Op.MEMORY_MODEL).operands[0] = _ADDRESSES_MODEL
        return self.assemble(self._rewritten_functions())

    def _rewritten_functions(self) -> Iterator[Instruction]:
        """glslc starts every access at the variable. A load or store through an address must state its alignment."""
        for opcode, operands in self.functions:
            code: list[Instruction] = []
            match opcode, operands:
                case Op.ACCESS_CHAIN, [result_type, result, variable, *indices] if variable in self._members:
                    result_type = self.type(Op.TYPE_POINTER, StorageClass.ADDRESSED, self.module.pointee(result_type))
                    operands = [result_type, result, self._load_address(code, variable), *indices]
                    self._alignments[result] = self._alignment(self._type_of(variable), indices)
                case Op.LOAD, [result_type, result, pointer, *options] if pointer in self._alignments:
                    operands = [result_type, result, pointer, *self._aligned(pointer, *options)]
                case Op.STORE, [pointer, value, *options] if pointer in self._alignments:
                    operands = [pointer, value, *self._aligned(pointer, *options)]
            yield from code
            yield Instruction(opcode, operands)

    def _load_address(self, code: list[Instruction], variable: int) -> int:
        member = self._members[variable]
        address_type = self.module.types[self._type_of(self._pushed)].operands[member]
        member_type = self.type(Op.TYPE_POINTER, StorageClass.PUSH_CONSTANT, address_type)
        pointer = self.compute(code, Op.ACCESS_CHAIN, member_type, self._pushed, self.constant(member))
        return self.compute(code, Op.LOAD, address_type, pointer)

    def _alignment(self, type_id: int, indices: list[int]) -> int:
        """The largest power of two that divides the address for any values of the indices."""
        distances = [_BLOCK_ALIGNMENT]
        for index in indices:
            match self.module.types[type_id]:
                case Op.TYPE_STRUCT, member_types:
                    _, member = self.module.constants[index]
                    distances += self.module.decorations[type_id, member][Decoration.OFFSET]
                    type_id = member_types[member]
                case Op.TYPE_ARRAY | Op.TYPE_RUNTIME_ARRAY, [element_type, *_]:
                    distances += self.module.decorations[type_id][Decoration.ARRAY_STRIDE]
                    type_id = element_type
                case _:  # a part of a vector or matrix
                    distances.append(self._scalar_bytes(type_id))
                    break
        return math.gcd(*distances)

    def _scalar_bytes(self, type_id: int) -> int:
        opcode, (first, *_) = self.module.types[type_id]
        return first // 8 if opcode in (Op.TYPE_INT, Op.TYPE_FLOAT) else self._scalar_bytes(first)

    def _aligned(self, pointer: int, mask: int = 0, *scopes: int) -> list[int]:
        return [mask | _ALIGNED, self._alignments[pointer], *scopes]

    def _variables_in(self, wanted: StorageClass) -> list[int]:
        return [variable for variable, (storage_class, _) in self.module.variables.items() if storage_class == wanted]

    def _type_of(self, variable: int) -> int:
        _storage_class, type_id = self.module.variables[variable]
        return type_id
