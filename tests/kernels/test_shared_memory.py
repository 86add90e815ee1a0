"""The plan reads the size of a kernel's shared memory from its SPIR-V."""

import os
from dataclasses import replace

import pytest

import vklab
from tests.helpers import read_shader
from vklab.gpu.shader import Shader, shader_files
from vklab.gpu.shared_memory import shared_memory_of
from vklab.kernels.layer_steps import dry_steps
from vklab.policies import PROFILES

GLSL = """#version 460
layout(local_size_x = 64) in;
layout(constant_id = 0) const uint ROWS = 2;
layout(constant_id = 1) const bool WIDE = false;
const uint STRIDE = (WIDE ? 8u : 4u) * ROWS | 1;
struct Entry { vec4 value; uint key; };
shared vec4 tiles[2][STRIDE];
shared vec3 corners[(ROWS + 3) / 4];
shared Entry entries[ROWS > 4 ? ROWS : 4];
shared bool done;
void main() { tiles[0][0].x = corners[0].x + entries[0].key + float(done); }
"""


def test_sizes_follow_the_constants_and_the_file(tmp_path):
    path = tmp_path / "sized.comp"
    path.write_text(GLSL)
    memory = shared_memory_of(Shader(str(path)))
    assert memory.variable_bytes("tiles", {}) == 2 * 9 * 16
    assert memory.total_bytes({}) == 2 * 9 * 16 + 16 + 4 * 32 + 16
    assert memory.total_bytes({"ROWS": 10, "WIDE": True, "UNKNOWN": 1}) == 2 * 81 * 16 + 3 * 16 + 10 * 32 + 16
    path.write_text(GLSL.replace("tiles[2]", "tiles[3]"))
    os.utime(path, ns=(0, 0))
    assert shared_memory_of(Shader(str(path))).variable_bytes("tiles", {}) == 3 * 9 * 16


@pytest.mark.parametrize("variant", ["matvec_fused", "coopmat_direct"])
def test_a_kernel_is_refused_exactly_when_the_shader_that_runs_would_not_fit(variant):
    def plan(shared_bytes):
        device = replace(PROFILES["NVIDIA"], shared_bytes=shared_bytes)
        return vklab.explain(vklab.preset("qwen3.6-35b"), 512, variant=variant, device=device)

    steps = [step for step in dry_steps(plan(1 << 20)) if step.stage in ("logits", "gate_up", "down")]
    needed = max(shared_memory_of(step.shader).total_bytes(step.values) for step in steps)
    assert plan(needed).variant == variant
    with pytest.raises(vklab.Unsupported, match=f"{needed} bytes of shared memory"):
        plan(needed - 1)


def test_the_plan_passes_over_a_kernel_that_does_not_fit():
    plan = vklab.explain(vklab.preset("granite-3b"), 512, device=replace(PROFILES["RDNA"], shared_bytes=16_384))
    assert plan.variant == "tiled_f16" and "shared memory" in plan.rejected["coopmat"]


def test_no_format_has_shared_memory_of_its_own():
    """The plan compiles each kernel in one format, and takes those sizes for all."""
    lines = [line for file in shader_files() if file.startswith("formats/") for line in read_shader(file).splitlines()]
    assert lines and not [line for line in lines if line.lstrip().startswith("shared ")]


def test_a_shader_that_does_not_compile_is_left_for_its_program_to_report(tmp_path):
    path = tmp_path / "broken.comp"
    path.write_text(GLSL + "nonsense")
    assert shared_memory_of(Shader(str(path))).total_bytes({}) == 0
