"""Add bounds checks on shared arrays to a shader's SPIR-V.

No driver or layer reports an index outside a shared array, and the result is often right all the same. So each
`array[index]` is rewritten as follows, and `main` ends with `atomicMax(Strays.array_id, stray)`:

    bool is_inside = uint(index) < array.length();
    stray = is_inside ? stray : the id of the array;
    array[is_inside ? index : 0]
"""

from collections.abc import Iterator
from functools import lru_cache

from vklab.gpu.spirv import Declarations, Decoration, Instruction, Op, StorageClass, encode_string
from vklab.gpu.spirv_editor import Editor, position

STRAYS_BLOCK = "vklab_Strays"  # it holds one uint: 0, or the id of a shared variable that was indexed out of bounds
_VULKAN_MEMORY_MODEL = 3
_DEVICE_SCOPE, _QUEUE_FAMILY_SCOPE = 1, 5


@lru_cache(maxsize=64)
def with_index_checks(spirv: bytes) -> bytes:
    """A shader that has no shared memory comes back as it is."""
    module = Declarations(spirv)
    if all(storage_class != StorageClass.WORKGROUP for storage_class, _ in module.variables.values()):
        return spirv
    return _CheckRewriter(spirv).rewrite()


class _CheckRewriter(Editor):
    def __init__(self, spirv: bytes) -> None:
        super().__init__(spirv)
        values = self.declarations[position(self.declarations, Op.TYPE_VOID) :] + self.functions
        self._type_of = _integer_values(self.module, values)
        self._uint = self.type(Op.TYPE_INT, 32, 0)
        self._bool = self.type(Op.TYPE_BOOL)
        self._zero = self.constant(0)
        self._stray = self._variable(StorageClass.PRIVATE, self._uint, self._zero)
        self._strays = self._declare_strays_block()

    def rewrite(self) -> bytes:
        return self.assemble(self._checked_functions())

    def _checked_functions(self) -> Iterator[Instruction]:
        _execution_model, main, *_ = self.first(Op.ENTRY_POINT).operands
        function = None
        for opcode, operands in self.functions:
            code: list[Instruction] = []
            if opcode == Op.FUNCTION:
                function = operands[1]
            elif opcode == Op.RETURN and function == main:
                self._report(code)
            elif opcode == Op.ACCESS_CHAIN:
                operands = self._checked_access(code, operands)
            yield from code
            yield Instruction(opcode, operands)

    def _checked_access(self, code: list[Instruction], operands: list[int]) -> list[int]:
        """The operands with each index into a shared array checked. glslc starts every access at the variable."""
        result_type, result, variable, *indices = operands
        storage_class, type_id = self.module.variables.get(variable, (None, 0))
        if storage_class != StorageClass.WORKGROUP:
            return operands
        for depth, index in enumerate(indices):
            match self.module.types.get(type_id):
                case Op.TYPE_ARRAY, [element_type, length]:
                    indices[depth] = self._checked_index(code, index, length, variable)
                    type_id = element_type
                case Op.TYPE_STRUCT, member_types:
                    _, member = self.module.constants[index]
                    type_id = member_types[member]
                case _:
                    break
        return [result_type, result, variable, *indices]

    def _checked_index(self, code: list[Instruction], index: int, length: int, variable: int) -> int:
        index = self._as_uint(code, index)
        is_inside = self.compute(code, Op.U_LESS_THAN, self._bool, index, self._as_uint(code, length))
        earlier = self.compute(code, Op.LOAD, self._uint, self._stray)
        latest = self.compute(code, Op.SELECT, self._uint, is_inside, earlier, self.constant(variable))
        code.append(Instruction(Op.STORE, [self._stray, latest]))
        return self.compute(code, Op.SELECT, self._uint, is_inside, index, self._zero)

    def _as_uint(self, code: list[Instruction], value: int) -> int:
        bits, is_signed = self.module.types[self._type_of[value]].operands
        if bits != 32:
            return self.compute(code, Op.U_CONVERT, self._uint, value)
        if is_signed:
            return self.compute(code, Op.BITCAST, self._uint, value)
        return value

    def _report(self, code: list[Instruction]) -> None:
        _addressing, memory_model = self.first(Op.MEMORY_MODEL).operands
        scope = _QUEUE_FAMILY_SCOPE if memory_model == _VULKAN_MEMORY_MODEL else _DEVICE_SCOPE
        pointer_type = self.type(Op.TYPE_POINTER, StorageClass.STORAGE_BUFFER, self._uint)
        word = self.compute(code, Op.ACCESS_CHAIN, pointer_type, self._strays, self._zero)
        stray = self.compute(code, Op.LOAD, self._uint, self._stray)
        self.compute(code, Op.ATOMIC_U_MAX, self._uint, word, self.constant(scope), self._zero, stray)

    def _declare_strays_block(self) -> int:
        struct = self.new_id()
        self.declarations.append(Instruction(Op.TYPE_STRUCT, [struct, self._uint]))
        variable = self._variable(StorageClass.STORAGE_BUFFER, struct)
        bindings = [
            each[Decoration.BINDING][0] for each in self.module.decorations.values() if Decoration.BINDING in each
        ]
        self.insert_before(Op.NAME, Instruction(Op.NAME, [struct, *encode_string(STRAYS_BLOCK)]))
        self.decorate(
            Instruction(Op.DECORATE, [struct, Decoration.BLOCK]),
            Instruction(Op.MEMBER_DECORATE, [struct, 0, Decoration.OFFSET, 0]),
            Instruction(Op.DECORATE, [variable, Decoration.DESCRIPTOR_SET, 0]),
            Instruction(Op.DECORATE, [variable, Decoration.BINDING, max(bindings, default=0) + 1]),
        )
        return variable

    def _variable(self, storage_class: int, type_id: int, *initializer: int) -> int:
        pointer_type = self.type(Op.TYPE_POINTER, storage_class, type_id)
        variable = self.compute(self.declarations, Op.VARIABLE, pointer_type, storage_class, *initializer)
        self.first(Op.ENTRY_POINT).operands.append(variable)  # it lists every global that the shader uses
        return variable


def _integer_values(module: Declarations, code: list[Instruction]) -> dict[int, int]:
    """The type of each integer value. The instruction that makes a value starts with its type and its id."""
    integer_types = {type_id for type_id, declared in module.types.items() if declared.opcode == Op.TYPE_INT}
    return {
        operands[1]: operands[0]
        for opcode, operands in code
        if opcode != Op.TYPE_INT and operands and operands[0] in integer_types
    }
