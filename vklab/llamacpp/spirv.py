"""What is read from the SPIR-V of ggml's shaders. Most of them are optimized, and have lost their names."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

_MEMBER_NAME, _EXTENSION, _ENTRY_POINT, _MODE, _CAPABILITY, _TYPE_POINTER = 6, 10, 15, 16, 17, 32
_CONSTANT, _SPEC_CONSTANT, _COMPOSITE, _SPEC_COMPOSITE, _VARIABLE, _DECORATE, _MEMBER_DECORATE = (
    43,
    50,
    44,
    51,
    59,
    71,
    72,
)
_SPEC_ID, _ARRAY_STRIDE, _BUILT_IN, _BINDING, _OFFSET = 1, 6, 11, 33, 35  # decorations
_MODE_ID, _LOCAL_SIZE, _LOCAL_SIZE_ID, _WORKGROUP_SIZE, _PUSH_CONSTANT = 331, 17, 38, 25, 9
# ggml adds these at run time where the device has them: denormals are preserved, and rounding is to nearest even.
_FLOAT_CAPABILITIES, _FLOAT_MODES, _FLOAT_EXTENSION = (4464, 4467), (4459, 4462), b"SPV_KHR_float_controls"

Instruction = tuple[int, ...]  # the opcode, then the operands


def _instructions(spirv: bytes) -> Iterator[Instruction]:
    words, position = np.frombuffer(spirv, np.uint32).tolist(), 5
    while position < len(words):
        length, opcode = divmod(words[position], 1 << 16)
        yield opcode, *words[position + 1 : position + length]
        position += length


def _text(words: Instruction) -> bytes:
    return np.array(words, np.uint32).tobytes().partition(b"\0")[0]


def _is_float_control(each: Instruction) -> bool:
    return (
        (each[0] == _CAPABILITY and each[1] in _FLOAT_CAPABILITIES)
        or (each[0] == _MODE and each[2] in _FLOAT_MODES)
        or (each[0] == _EXTENSION and _text(each[1:]) == _FLOAT_EXTENSION)
    )


def distance(first: bytes, second: bytes) -> float:
    """The share of instructions that differ, by kind. It is 1 if the capabilities or the layout of buffers differ.

    Two versions of glslc give nearly the same instructions for one source, though seldom the same bytes.
    """
    kinds, layouts = [], []
    for spirv in (first, second):
        found = [each for each in _instructions(spirv) if not _is_float_control(each)]
        kinds.append(Counter(each[0] for each in found))
        layout = {each[2:] for each in found if each[0] == _DECORATE and each[2] in (_ARRAY_STRIDE, _BINDING)}
        layouts.append(layout | {each for each in found if each[0] == _CAPABILITY})
    differing = (kinds[0] - kinds[1]) + (kinds[1] - kinds[0])
    return differing.total() / (kinds[0] + kinds[1]).total() if layouts[0] == layouts[1] else 1


def with_float_controls(spirv: bytes, model: bytes) -> bytes:
    """`spirv`, with those float controls that `model` has."""
    found = [each for each in _instructions(spirv) if not _is_float_control(each)]
    controls = [each for each in _instructions(model) if _is_float_control(each)]
    entry = next(index for index, each in enumerate(found) if each[0] == _ENTRY_POINT)
    found[entry + 1 : entry + 1] = [(_MODE, found[entry][2], *each[2:]) for each in controls if each[0] == _MODE]
    capabilities = sum(each[0] == _CAPABILITY for each in found)  # they come first, and the extensions follow
    found[capabilities:capabilities] = [each for each in controls if each[0] != _MODE]
    words = [word for each in found for word in (len(each) << 16 | each[0], *each[1:])]
    return spirv[:20] + np.array(words, np.uint32).tobytes()


def needs_from_host(spirv: bytes) -> set[str]:
    """The bindings and constants that the host's code must supply, as text. `spirv` must not be optimized."""
    found = list(_instructions(spirv))
    kinds = {_BINDING: "binding", _SPEC_ID: "specialization constant"}
    needs = {f"{kinds[each[2]]} {each[3]}" for each in found if each[0] == _DECORATE and each[2] in kinds}
    blocks = {each[3] for each in found if each[0] == _TYPE_POINTER and each[2] == _PUSH_CONSTANT}
    names = {each[1:3]: _text(each[3:]).decode() for each in found if each[0] == _MEMBER_NAME and each[1] in blocks}
    offsets = {each[1:3]: each[4] for each in found if each[0] == _MEMBER_DECORATE and each[3] == _OFFSET}
    return needs | {f"push constant {name} at byte {offsets[member]}" for member, name in names.items()}


def workgroup(spirv: bytes, constants: Mapping[int, int]) -> tuple[int, ...]:
    """The workgroup's size, given the specialization constants by their ids."""
    found = list(_instructions(spirv))
    values = {each[2]: each[3] for each in found if each[0] in (_CONSTANT, _SPEC_CONSTANT)}
    decorations = [each[1:] for each in found if each[0] == _DECORATE]
    values |= {each[0]: constants[each[2]] for each in decorations if each[1] == _SPEC_ID and each[2] in constants}
    built_in = {each[0] for each in decorations if each[1:] == (_BUILT_IN, _WORKGROUP_SIZE)}
    for each in reversed(found):  # the built-in comes later than the modes, and overrides them
        if (each[0] in (_COMPOSITE, _SPEC_COMPOSITE) and each[2] in built_in) or each[:3:2] == (
            _MODE_ID,
            _LOCAL_SIZE_ID,
        ):
            return tuple(values[operand] for operand in each[3:])
        if each[:3:2] == (_MODE, _LOCAL_SIZE):
            return each[3:]
    raise ValueError("the shader has no workgroup size")
