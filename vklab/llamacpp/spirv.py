"""What vklab reads from the SPIR-V of ggml's shaders. Most of them are optimized, and have lost their names."""

from collections import Counter
from collections.abc import Mapping

from vklab.gpu.spirv import (
    HEADER_WORDS,
    Declarations,
    Decoration,
    Instruction,
    Op,
    StorageClass,
    assemble,
    decode_string,
    instructions,
    words_of,
)

# Further numbers of the specification.
_OP_EXTENSION = 10
_OP_CAPABILITY = 17
_OP_CONSTANT_COMPOSITE = 44
_OP_SPEC_CONSTANT_COMPOSITE = 51
_DECORATION_ARRAY_STRIDE = 6
_DECORATION_BUILT_IN = 11
_BUILT_IN_WORKGROUP_SIZE = 25
_MODE_LOCAL_SIZE = 17
_MODE_LOCAL_SIZE_ID = 38

# ggml adds two float controls to a shader at run time, where the device has them: DenormPreserve and RoundingModeRTE.
_FLOAT_CONTROL_EXTENSION = "SPV_KHR_float_controls"
_FLOAT_CONTROL_CAPABILITIES = (4464, 4467)
_FLOAT_CONTROL_MODES = (4459, 4462)


def distance(first: bytes, second: bytes) -> float:
    """The share of instructions that differ, by opcode. It is 1 if the capabilities or the buffers' layouts differ.

    Two versions of glslc give nearly the same instructions for one source, though seldom the same bytes.
    """
    first_body = _without_float_controls(first)
    second_body = _without_float_controls(second)
    if _interface(first_body) != _interface(second_body):
        return 1
    first_counts = Counter(each.opcode for each in first_body)
    second_counts = Counter(each.opcode for each in second_body)
    differing = (first_counts - second_counts) + (second_counts - first_counts)
    return differing.total() / (len(first_body) + len(second_body))


def _interface(body: list[Instruction]) -> set[tuple[str, int]]:
    found = set()
    for opcode, operands in body:
        if opcode == _OP_CAPABILITY:
            found.add(("capability", operands[0]))
        elif opcode == Op.DECORATE and operands[1] == Decoration.BINDING:
            found.add(("binding", operands[2]))
        elif opcode == Op.DECORATE and operands[1] == _DECORATION_ARRAY_STRIDE:
            found.add(("stride", operands[2]))
    return found


def with_float_controls(spirv: bytes, model: bytes) -> bytes:
    """`spirv`, with those float controls that `model` has."""
    body = _without_float_controls(spirv)
    controls = [each for each in instructions(model) if _is_float_control(each)]

    # Modes follow the entry point, and name its function.
    entry = next(index for index, each in enumerate(body) if each.opcode == Op.ENTRY_POINT)
    function = body[entry].operands[1]
    modes = [Instruction(op, [function, *operands[1:]]) for op, operands in controls if op == Op.EXECUTION_MODE]
    body[entry + 1 : entry + 1] = modes

    # A module starts with its capabilities, and its extensions come next.
    capability_count = sum(1 for each in body if each.opcode == _OP_CAPABILITY)
    body[capability_count:capability_count] = [each for each in controls if each.opcode != Op.EXECUTION_MODE]
    return assemble(words_of(spirv)[:HEADER_WORDS], body)


def _without_float_controls(spirv: bytes) -> list[Instruction]:
    return [each for each in instructions(spirv) if not _is_float_control(each)]


def _is_float_control(instruction: Instruction) -> bool:
    opcode, operands = instruction
    if opcode == _OP_CAPABILITY:
        return operands[0] in _FLOAT_CONTROL_CAPABILITIES
    if opcode == Op.EXECUTION_MODE:
        return operands[1] in _FLOAT_CONTROL_MODES
    return opcode == _OP_EXTENSION and decode_string(operands) == _FLOAT_CONTROL_EXTENSION


def needs_from_host(spirv: bytes) -> set[str]:
    """The bindings and constants that the host's code must supply, as text. `spirv` must not be optimized."""
    module = Declarations(spirv)
    needs = set()
    for decorations in module.decorations.values():
        if Decoration.BINDING in decorations:
            needs.add(f"binding {decorations[Decoration.BINDING][0]}")
        if Decoration.SPEC_ID in decorations:
            needs.add(f"specialization constant {decorations[Decoration.SPEC_ID][0]}")
    for storage_class, block in module.variables.values():
        if storage_class == StorageClass.PUSH_CONSTANT:
            for member in range(len(module.types[block].operands)):
                (offset,) = module.decorations[block, member][Decoration.OFFSET]
                needs.add(f"push constant {module.names[block, member]} at byte {offset}")
    return needs


def workgroup(spirv: bytes, constants: Mapping[int, int]) -> tuple[int, ...]:
    """The workgroup's size, given the specialization constants by their ids."""
    module = Declarations(spirv)

    def value_of(constant: int) -> int:
        _, default = module.constants[constant]
        spec_id = module.decorations[constant].get(Decoration.SPEC_ID)
        return constants.get(spec_id[0], default) if spec_id else default

    # The built-in gl_WorkGroupSize overrides the execution modes.
    for opcode, operands in instructions(spirv):
        if opcode in (_OP_CONSTANT_COMPOSITE, _OP_SPEC_CONSTANT_COMPOSITE):
            _, composite, *sizes = operands
            if module.decorations[composite].get(_DECORATION_BUILT_IN) == [_BUILT_IN_WORKGROUP_SIZE]:
                return tuple(map(value_of, sizes))
    for _, (_, mode, *sizes) in module.modes:
        if mode == _MODE_LOCAL_SIZE_ID:
            return tuple(map(value_of, sizes))
        if mode == _MODE_LOCAL_SIZE:
            return tuple(sizes)
    raise ValueError("the shader has no workgroup size")
