"""On NVIDIA's GPUs the kernels reach their blocks by address. Here any device does, under the validation layer."""

from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import read_shader
from vklab.gpu.addresses import with_addresses
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device
from vklab.gpu.shader import Shader, compile_shader, read_source
from vklab.gpu.spirv import Declarations, Op, StorageClass, instructions
from vklab.gpu.steps import build_pipelines
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.moe.accuracy import judge

SPEC = vklab.MoESpec(8, 3, 96, 64, "q8_0", expert_bias=True, expert_scale=True, router_bias=True, selection_bias=True)
X = np.random.default_rng(0).standard_normal((9, 96), np.float32)
QUICK = ("matvec_fused", "coopmat_direct", "coopmat_stream")
HEAD = """#version 460
#extension GL_EXT_scalar_block_layout : require
layout(local_size_x = 1) in;
layout(push_constant) uniform Arguments { uint first_workgroup; };
"""


@pytest.fixture(scope="module")
def addressing(device):
    """A second device, since the first may have its pipelines already."""
    second = Device(device.index, validate=True)
    second.passes_addresses = True
    return second


def addresses_in(glsl):
    _, interface = with_addresses(compile_shader(Shader.of(read_source("glsl", glsl))))
    return list(interface.addresses)


def test_only_nvidias_gpus_pass_addresses_and_not_under_validation(device, monkeypatch):
    vendors = ("nvidia", "amd", "intel", "apple", "")
    assert [each for each in vendors if Capabilities("", vendor=each).prefers_addresses] == ["nvidia"]
    monkeypatch.setattr(Capabilities, "prefers_addresses", True)
    assert not Device(device.index, validate=True).passes_addresses
    assert Device(vklab.open_device().index, validate=False).passes_addresses


@pytest.mark.parametrize(
    "choice",
    [pytest.param({"variant": name}, id=name, marks=[] if name in QUICK else pytest.mark.slow) for name in VARIANTS]
    + [pytest.param({"router": name}, id=name, marks=pytest.mark.slow) for name in ROUTERS],
)
def test_each_kernel_is_right_by_address(direct, addressing, choice):
    device = addressing.claiming(fragment_order=direct.capabilities.fragment_order)
    if choice.get("variant", "plain") not in vklab.variants("mul_mat_id", device=device, int8=True):
        pytest.skip(f"{device.name} cannot run {choice}")
    layer = vklab.MoELayer.random(SPEC, device=device)
    plan = vklab.explain(SPEC, len(X), device=device, **choice)
    assert not judge(layer(X, **choice), layer.reference(X), plan.tolerance).fault


@pytest.mark.parametrize("variant", QUICK)
def test_the_kernels_for_nvidia_have_room_for_every_address(direct, variant):
    plan = vklab.explain(SPEC, len(X), device=direct, variant=variant)
    for step in dry_steps(plan):
        spirv, _ = with_addresses(compile_shader(step.shader))
        variables = Declarations(spirv).variables
        bases = {operands[2] for opcode, operands in instructions(spirv) if opcode == Op.ACCESS_CHAIN}
        assert StorageClass.STORAGE_BUFFER not in {variables[base][0] for base in bases & variables.keys()}, step.stage


@pytest.mark.parametrize(
    ("variant", "tokens", "stage"),
    [("matvec_fused", 1, "gate_up"), ("tiled_sorted", 2, "gather"), ("matvec", 1, "top_k")],
)
@pytest.mark.parametrize("top_k", [32, 33])
def test_a_top_k_above_the_subgroup_size_keeps_its_descriptors(variant, tokens, stage, top_k):
    """NVIDIA's driver 580 miscompiles it by address."""
    card = Capabilities("a GPU", vendor="nvidia")
    plan = vklab.explain(vklab.MoESpec(64, top_k, 64, 64, "q8_0"), tokens, device=card, variant=variant)
    assert [step.stage for step in dry_steps(plan) if step.needs_descriptors] == ([stage] if top_k == 33 else [])


def test_a_step_that_needs_descriptors_gets_no_addresses(addressing):
    step = dry_steps(vklab.explain(SPEC, 1, device=addressing))[0]
    usual, kept = build_pipelines(addressing, [step, replace(step, needs_descriptors=True)])
    assert usual.interface.addresses
    assert not kept.interface.addresses


def test_a_layer_follows_its_device_arrays_when_they_change(addressing):
    layer = vklab.MoELayer.random(vklab.MoESpec(8, 2, 64, 64, "q8_0"), device=addressing)
    batches = np.random.default_rng(1).standard_normal((3, 2, 64), np.float32)
    results = [layer(addressing.array(x)) for x in batches]
    for x, y in zip(batches, results, strict=True):
        assert not judge(np.asarray(y), layer.reference(x), 1e-5).fault


def test_a_callers_own_shader_keeps_its_descriptors():
    assert addresses_in(read_shader("matvec/plain.comp")) == []


def test_blocks_past_the_room_for_addresses_keep_their_descriptors(addressing):
    blocks = [f"layout(binding = {i}) readonly buffer In{i} {{ float in{i}; }};" for i in range(17)]
    total = " + ".join(f"in{i}" for i in range(17))
    glsl = HEAD + "\n".join(blocks) + "layout(binding = 17) buffer Sum { float sum; };"
    glsl += f"void main() {{ float total = {total}; sum = total; }}"
    result = addressing.empty(1)
    addressing.dispatch(glsl, 1, Sum=result, **{f"In{i}": [2.0**i] for i in range(17)})
    assert len(addresses_in(glsl)) == 15
    assert np.asarray(result) == 2**17 - 1


def test_an_edit_may_use_packed_structs_lengths_and_atomics(addressing):
    glsl = """
    struct Pair { float first; vec4 rest; };
    layout(binding = 0, scalar) readonly buffer Pairs { Pair pairs[]; };
    layout(binding = 1) coherent buffer Result { uint count; uvec4 sum; };
    void main() {
        Pair pair = pairs[1];
        sum = uvec4(pair.first + pairs[2].rest + pairs[0].rest.y);
        atomicAdd(count, pairs.length());
    }"""
    result = addressing.array(np.ones(8, np.uint32))
    addressing.dispatch(HEAD + glsl, 1, Pairs=np.arange(15.0), Result=result)
    assert sorted(addresses_in(HEAD + glsl)) == ["Pairs", "Result"]
    assert np.asarray(result).tolist() == [4, 1, 1, 1, 18, 19, 20, 21]


def test_a_block_that_cooperative_matrices_load_keeps_its_descriptor(direct):
    glsl = """
    #extension GL_KHR_cooperative_matrix : require
    #extension GL_KHR_memory_scope_semantics : require
    layout(binding = 0) readonly buffer Input { float inputs[]; };
    layout(binding = 1) writeonly buffer Output { float outputs[]; };
    void main() {
        coopmat<float, gl_ScopeSubgroup, 16, 16, gl_MatrixUseAccumulator> sums;
        coopMatLoad(sums, inputs, 0, 16, gl_CooperativeMatrixLayoutRowMajor);
        outputs[0] = sums[0];
    }"""
    assert addresses_in(HEAD + glsl) == ["Output"]
