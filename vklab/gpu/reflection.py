"""A shader's interface, read from its SPIR-V, so that it is declared once: in the GLSL.

Types are codes of the `struct` module, such as "f" or, for a uvec3, "III". A buffer's address is "Q".
"""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from vklab.gpu.spirv import Declarations, Decoration, Op, StorageClass

PUSH_BYTES = 128  # what every device offers
_LOCAL_SIZE, _LOCAL_SIZE_ID = 17, 38  # execution modes
_UNSIGNED_CODES = {8: "B", 16: "H", 32: "I", 64: "Q"}
_FLOAT_CODES = {16: "e", 32: "f", 64: "d"}


class SpecConstant(NamedTuple):
    spec_id: int
    code: str


class PushConstant(NamedTuple):
    offset: int
    code: str


class StorageBlock(NamedTuple):
    """A storage block. `codes` has the type of every scalar in it, however deep in arrays, vectors and structs."""

    binding: int
    is_writable: bool
    codes: frozenset[str]


class WorkgroupAxis(NamedTuple):
    constant: str  # the specialization constant that sets its size; empty if there is none
    default_size: int


@dataclass(frozen=True)
class Interface:
    """What a shader declares, by the names in its GLSL."""

    constants: dict[str, SpecConstant]
    pushed: dict[str, PushConstant]
    buffers: dict[str, StorageBlock]
    workgroup: list[WorkgroupAxis]
    addresses: dict[str, int] = field(default_factory=dict)  # where a block's address is pushed: see addresses.py

    @property
    def names(self) -> set[str]:
        return {*self.constants, *self.pushed, *self.buffers}

    def blocks_by_binding(self) -> dict[int, list[str]]:
        """Several blocks on one binding are views of one buffer."""
        names: dict[int, list[str]] = {}
        for name, block in self.buffers.items():
            names.setdefault(block.binding, []).append(name)
        return names


@lru_cache(maxsize=256)
def reflect(spirv: bytes) -> Interface:
    """Raises ValueError for a declaration that cannot be given a value."""
    module = Declarations(spirv)
    return Interface(_spec_constants(module), _push_constants(module), _blocks(module), _workgroup(module))


def _code(module: Declarations, type_id: int) -> str:
    """Empty if the type is no number, vector or address."""
    match module.types.get(type_id):
        case Op.TYPE_BOOL, _:
            return "I"
        case Op.TYPE_INT, [bits, is_signed]:
            return _UNSIGNED_CODES[bits].lower() if is_signed else _UNSIGNED_CODES[bits]
        case Op.TYPE_FLOAT, [bits]:
            return _FLOAT_CODES[bits]
        case Op.TYPE_VECTOR, [component, count]:
            return _code(module, component) * count
        case Op.TYPE_POINTER, _:
            return "Q"
    return ""


def _scalar_codes(module: Declarations, type_id: int) -> frozenset[str]:
    match module.types.get(type_id):
        case Op.TYPE_STRUCT, members:
            return frozenset(code for member in members for code in _scalar_codes(module, member))
        case Op.TYPE_ARRAY | Op.TYPE_RUNTIME_ARRAY | Op.TYPE_MATRIX, [element, *_]:
            return _scalar_codes(module, element)
    return frozenset(_code(module, type_id))


def _spec_constants(module: Declarations) -> dict[str, SpecConstant]:
    found = {}
    for constant, (type_id, _) in module.constants.items():
        name = module.names[constant]
        spec_id = module.decorations[constant].get(Decoration.SPEC_ID)
        if name and spec_id:
            found[name] = SpecConstant(spec_id[0], _code(module, type_id))
    return found


def _push_constants(module: Declarations) -> dict[str, PushConstant]:
    found = {}
    for storage_class, struct in module.variables.values():
        if storage_class != StorageClass.PUSH_CONSTANT:
            continue
        for index, member_type in enumerate(module.types[struct].operands):
            name = module.names[struct, index]
            code = _code(module, member_type)
            if not code:
                raise ValueError(f"the push constant {name} must be a number or a vector")
            (offset,) = module.decorations[struct, index][Decoration.OFFSET]
            found[name] = PushConstant(offset, code)
    return found


def _blocks(module: Declarations) -> dict[str, StorageBlock]:
    found = {}
    for variable, (storage_class, struct) in module.variables.items():
        decorations = module.decorations[variable]
        if Decoration.BINDING not in decorations:
            continue
        is_one_block = storage_class == StorageClass.STORAGE_BUFFER and module.types[struct].opcode == Op.TYPE_STRUCT
        if not is_one_block or decorations[Decoration.DESCRIPTOR_SET] != [0]:
            name = module.names[struct] or module.names[variable]
            raise ValueError(f"{name} must be a single `buffer` block in set 0")
        (binding,) = decorations[Decoration.BINDING]
        members = range(len(module.types[struct].operands))
        is_writable = any(Decoration.NON_WRITABLE not in module.decorations[struct, index] for index in members)
        found[module.names[struct]] = StorageBlock(binding, is_writable, _scalar_codes(module, struct))
    return found


def _workgroup(module: Declarations) -> list[WorkgroupAxis]:
    for _, (_entry_point, mode, *sizes) in module.modes:
        if mode == _LOCAL_SIZE:
            return [WorkgroupAxis("", size) for size in sizes]
        if mode == _LOCAL_SIZE_ID:
            return [_axis_set_by(module, constant) for constant in sizes]
    return []


def _axis_set_by(module: Declarations, constant: int) -> WorkgroupAxis:
    """`local_size_x_id` makes a constant with no name. A named one with the same id gives the name and the default."""
    spec_id = module.decorations[constant].get(Decoration.SPEC_ID)
    for other, (_, default) in module.constants.items():
        if spec_id and module.names[other] and module.decorations[other].get(Decoration.SPEC_ID) == spec_id:
            return WorkgroupAxis(module.names[other], default)
    _, size = module.constants[constant]
    return WorkgroupAxis("", size)
