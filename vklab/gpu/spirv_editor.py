"""What every rewrite of a SPIR-V module needs: new ids, types and constants, each in its place."""

from collections.abc import Iterable
from itertools import count

from vklab.gpu.spirv import HEADER_WORDS, ID_BOUND_WORD, Declarations, Instruction, Op, assemble, instructions, words_of


class Editor:
    """Holds a module in two parts: its `declarations`, which the methods add to, and its `functions`."""

    def __init__(self, spirv: bytes) -> None:
        self.module = Declarations(spirv)
        self._header = words_of(spirv)[:HEADER_WORDS]
        self._new_ids = count(self._header[ID_BOUND_WORD])
        everything = list(instructions(spirv))
        first_function = position(everything, Op.FUNCTION)
        self.declarations = everything[:first_function]
        self.functions = everything[first_function:]

    def assemble(self, functions: Iterable[Instruction]) -> bytes:
        """The module with these functions. Making them may still add declarations."""
        code = list(functions)
        self._header[ID_BOUND_WORD] = self.new_id()
        return assemble(self._header, self.declarations + code)

    def new_id(self) -> int:
        return next(self._new_ids)

    def compute(self, code: list[Instruction], opcode: int, result_type: int, *operands: int) -> int:
        """Append an instruction to `code`, and return the id of its result."""
        result = self.new_id()
        code.append(Instruction(opcode, [result_type, result, *operands]))
        return result

    def constant(self, value: int) -> int:
        """A uint."""
        return self.compute(self.declarations, Op.CONSTANT, self.type(Op.TYPE_INT, 32, 0), value)

    def type(self, opcode: int, *details: int) -> int:
        """A scalar type may be declared only once."""
        wanted = Instruction(opcode, list(details))
        for type_id, declared in self.module.types.items():
            if declared == wanted:
                return type_id
        type_id = self.new_id()
        self.declare_type(type_id, opcode, *details)
        return type_id

    def declare_type(self, type_id: int, opcode: int, *details: int) -> None:
        self.declarations.append(Instruction(opcode, [type_id, *details]))
        self.module.types[type_id] = Instruction(opcode, list(details))

    def first(self, opcode: int) -> Instruction:
        return self.declarations[position(self.declarations, opcode)]

    def insert_before(self, opcode: int, *new: Instruction) -> None:
        index = position(self.declarations, opcode)
        self.declarations[index:index] = new

    def decorate(self, *decorations: Instruction) -> None:
        self.insert_before(Op.TYPE_VOID, *decorations)  # the first of the types, which follow the decorations


def position(code: list[Instruction], opcode: int) -> int:
    return [instruction.opcode for instruction in code].index(opcode)
