"""Where Vulkan leaves a choice to the driver, the kernels must be right either way."""

import re
from dataclasses import replace

import numpy as np
import pytest

import vklab
from tests.helpers import read_shader, relative_error
from vklab import MoESpec
from vklab.gpu.program import Program
from vklab.gpu.shader import Edit, compile_shader, read_source, shader_files
from vklab.kernels import resident
from vklab.kernels.jobs import Scratch
from vklab.kernels.layer_steps import dry_steps, layer_steps

TOWARDS_ZERO = "#define packHalf2x16(v) packHalf2x16(uintBitsToFloat(floatBitsToUint(v) & 0xFFFFE000))\n"
# Runs the shader, then notes whether all invocations of the workgroup have made equally many calls.
COUNT_CALLS = """
layout(binding = 20) restrict writeonly buffer Uneven { uint uneven; };
shared uint first_calls;
uint calls = 0;
#define subgroupAdd(v) (calls++, subgroupAdd(v))
#define subgroupMax(v) (calls++, subgroupMax(v))
void counted_main();
void main() {
    counted_main();
    if (thread == 0) first_calls = calls;
    barrier();
    if (calls != first_calls) uneven = 1;
}
#define main counted_main
"""


def run_layer(device, spec, tokens, variant, change):
    """The layer's error, with each step put through `change`."""
    layer = vklab.MoELayer.random(spec, device=device)
    scratch = Scratch(device)
    x = np.random.default_rng(0).standard_normal((tokens, spec.d_model), np.float32)
    router = resident.upload_router(device, layer.weights, layer.weights.router)
    experts = resident.upload_experts(device, layer.weights, "planes")
    plan = vklab.explain(spec, tokens, variant=variant, device=device.capabilities)
    steps = layer_steps(plan, router, experts, scratch, device.upload(x), scratch.words("y", x.size), False)
    Program(device, [change(step) for step in steps]).run()
    return relative_error(scratch.read("y", tokens), layer.reference(x))


def appending(file, text, step, **offered):
    edit = Edit(file, read_source("glsl", read_shader(file) + text))
    return replace(step, shader=replace(step.shader, edit=edit), offered={**step.offered, **offered})


def has_instruction(step, *words):
    return np.array(words, np.uint32).tobytes() in compile_shader(step.shader)


@pytest.mark.slow
def test_f16_operands_are_as_exact_where_packing_truncates(device):
    if "coopmat" not in vklab.variants("mul_mat_id", device=device):
        pytest.skip(f"{device.name} cannot run coopmat")

    def error(claimed, packing):
        view, spec = device.claiming(truncates_halves=claimed), MoESpec(2, 2, 64, 64, "f32")
        return run_layer(view, spec, 8, "coopmat", lambda step: appending("include/common.glsl", packing, step))

    to_nearest = error(device.capabilities.truncates_halves, "")
    assert error(True, TOWARDS_ZERO) == pytest.approx(to_nearest, rel=0.01)
    assert error(False, TOWARDS_ZERO) > 2 * to_nearest


def test_only_one_function_rounds_by_packing():
    packers = [file for file in shader_files() if re.search(r"\bpackHalf2x16\(", read_shader(file))]
    assert packers == ["include/halves.glsl", "probes/fragment_order.comp"]  # the probe packs small integers


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_device_without_f16_arithmetic_is_asked_for_none(device, tokens):
    lacks = dict(matrix_shapes=(), fragment_order=(), half_arithmetic=False)
    plain = replace(device.capabilities, kind="discrete", truncates_halves=True, **lacks)
    op_capability, float16 = 2 << 16 | 17, 9
    for step in dry_steps(vklab.explain(vklab.preset("granite-1b"), tokens, device=plain)):
        assert not has_instruction(step, op_capability, float16), step.shader.path


@pytest.mark.parametrize("variant", ["matvec_fused", "tiled_sorted"])
def test_subgroups_stay_out_of_a_reduction_only_where_the_driver_promises_reconvergence(device, variant):
    def uneven_shaders(reconverges):
        found = {}

        def counting(step):
            declares = b"SPV_KHR_subgroup_uniform_control_flow" in compile_shader(step.shader)
            found[step.shader.path] = device.upload(np.zeros(1, np.uint32)), declares
            step = appending("include/common.glsl", COUNT_CALLS, step, Uneven=found[step.shader.path][0])
            if device.capabilities.reconverges:
                return step
            silent = "#define spirv_execution_mode(a, b)\n"  # lavapipe reconverges, but makes no promise
            return appending("include/common.glsl", COUNT_CALLS + silent, step)

        view = device.claiming(reconverges=reconverges, kind="discrete", vendor="", max_invocations=256)
        assert run_layer(view, MoESpec(8, 2, 64, 64, "q8_0"), 3, variant, counting) < 1e-5
        return {path: declares for path, (flag, declares) in found.items() if device.read(flag, np.uint32)[0]}

    assert uneven_shaders(False) == {}
    skipping = ["gather/sort.comp"] if variant == "tiled_sorted" else ["matvec/strip.comp", "matvec/strip_sum.comp"]
    assert uneven_shaders(True) == dict.fromkeys(skipping, True)
