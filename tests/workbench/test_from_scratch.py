"""`vklab.Variant`: a kernel that uses none of our includes."""

import subprocess
import sys

import numpy as np
import pytest

import vklab
from tests.helpers import read_shader, relative_error
from vklab.cli import main
from vklab.ui.workbench import add_shader, check

SPEC = vklab.MoESpec(4, 2, 96, 32, "f32")
PLAIN = read_shader("matvec/plain.comp")
STORE = "outputs[slot * rows + row] = sum;"
READS_OUTPUT = PLAIN.replace("writeonly ", "")
Q8_0 = PLAIN.replace("\n", "\n#extension GL_EXT_shader_explicit_arithmetic_types : require\n", 1)
Q8_0 = Q8_0.replace("layout(binding = 0)", "struct Block { float16_t scale; int8_t codes[32]; };\nlayout(binding = 0)")
Q8_0 = Q8_0.replace("float weights[]", "Block blocks[]")
Q8_0 = Q8_0.replace("void main", "#define BLOCK blocks[(first_weight + col) / 32]\nvoid main")
Q8_0 = Q8_0.replace("sum += weights[first_weight + col]", "sum += float(BLOCK.scale) * int(BLOCK.codes[col % 32])")
PLANES = """#version 460
#include "include/common.glsl"
#include "include/weights.glsl"
layout(push_constant) uniform Shape { Matrices matrices; uint rows, cols, slots_per_input; };
layout(binding = 1) readonly buffer Input { vec4 x[]; };
layout(binding = 2) readonly buffer Ids { int ids[]; };
layout(binding = 3) writeonly buffer Output { float y[]; };
void main() {
    uint row = gl_GlobalInvocationID.x, slot = gl_GlobalInvocationID.y;
    vec2 sums = vec2(0);
    for (uint part = 0; part < 4 * STEPS; part++) {
        uint at = slot / slots_per_input * cols / 4 + 4 * part;
        Cell cell = load_cell(matrices, (ids[slot] * rows + row) / 16, part / 4, row % 8 * 4 + part % 4);
        sums += cell_dot(cell, part % 4, mat4(x[at], x[at + 1], x[at + 2], x[at + 3]));
    }
    y[slot * rows + row] = sums[row % 16 / 8];
}
"""


def variant(glsl=PLAIN, name="mine", **options):
    options = {"tunables": {"WORKGROUP": (64, 32, 128)}} | options
    return vklab.Variant(name, glsl, grid=lambda p: (-(-p.rows // p.WORKGROUP), p.tokens * p.top_k), **options)


@pytest.mark.parametrize(
    ("glsl", "layout", "spec"),
    [
        (PLAIN, "gguf", vklab.MoESpec(4, 2, 50, 21, "f32", expert_bias=True, weight_on_input=True)),
        (PLAIN, "f32", vklab.MoESpec(4, 2, 96, 32, "mxfp4")),
        (Q8_0, "gguf", vklab.MoESpec(4, 2, 96, 32, "q8_0")),
        (PLANES, "planes", vklab.MoESpec(4, 2, 64, 64, "q4_0")),
    ],
    ids=["ragged, with biases", "dequantized", "blocks", "planes"],
)
def test_it_serves_a_layer_in_each_layout(device, glsl, layout, spec):
    layer, x = vklab.MoELayer.random(spec, device=device), np.random.default_rng(0).standard_normal((5, spec.d_model))
    assert relative_error(layer(x, variant=variant(glsl, layout=layout)), layer.reference(x)) < 1e-5


def test_it_is_swept_over_its_tunables_beside_ours(device):
    tunables = {"WORKGROUP": [32, 128], "workgroup": 32}
    table = vklab.sweep(
        SPEC, 3, op="mul_mat_id", variant=[variant(), "matvec"], tunables=tunables, quick=True, device=device
    )
    assert list(zip(table.variant, table.tunables, table.status, strict=True)) == [
        ("mine", "WORKGROUP=32", "ok"),
        ("mine", "WORKGROUP=128", "ok"),
        ("matvec", "workgroup=32", "ok"),
    ]
    assert "mine" not in vklab.variants("mul_mat_id", device=device)


@pytest.mark.parametrize(
    ("op", "cheat"),
    [
        ("layer", f"if (isnan(outputs[slot * rows + row])) {STORE}"),
        ("mul_mat_id", f"if (isnan(outputs[slot * rows + row])) {STORE}"),
        ("mul_mat_id", f"if (!isnan(outputs[slot * rows + row])) sum += outputs[slot * rows + row]; {STORE}"),
    ],
    ids=["skips in a layer", "skips", "adds"],
)
def test_a_kernel_that_is_right_only_the_first_time_is_wrong(device, op, cheat):
    row = vklab.measure(SPEC, 1, op=op, variant=variant(READS_OUTPUT.replace(STORE, cheat)), quick=True, device=device)
    assert row.status == "wrong" and np.isnan(row.time_us)


@pytest.mark.parametrize("op", ["layer", "topk_moe"])
def test_a_router_that_emits_worst_first_is_wrong(device, op):
    source = read_shader("router/fused.comp").replace("top_k + rank]", "top_k + top_k - 1 - rank]")
    row = vklab.measure(SPEC, 3, op=op, router=add_shader("mine", "fused", source), quick=True, device=device)
    assert row.status == "wrong" and "not best first" in row.reason


def test_a_misspelt_tunable_does_not_take_a_default(device):
    mine = variant(tunables={"WORKGROUP": 64, "UNROL": (1, 2)})
    with pytest.raises(ValueError, match=r"not declare.* UNROL"):
        vklab.mul_mat_id(np.ones((1, 4, 4)), np.ones((1, 4)), [[0]], variant=mine, device=device)


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: variant(name="<b>"), ValueError, "name must be"),
        (lambda: vklab.explain(SPEC, variant=variant(name="matvec")), ValueError, r"'matvec' .*vklab's own"),
        (lambda: vklab.sweep(SPEC, variant=[variant(), variant(Q8_0)]), ValueError, "same name"),
        (lambda: vklab.sweep(SPEC, router=variant()), ValueError, r"^router .*fused, chain"),
        (lambda: vklab.sweep(SPEC, variant=variant(), tunables={"WORKGRUP": 32}), ValueError, "WORKGRUP"),
        (lambda: vklab.sweep(SPEC, variant=variant(), tunables={"WORKGROUP": 33}), ValueError, "64, 32, 128"),
        (lambda: variant(tunables={"WORKGROUP": []}), ValueError, r"WORKGROUP .*number.*\[\]"),
        (lambda: variant(tunables={"rows": 1}), ValueError, "specialization constant"),
        (lambda: variant(layout="q8_0"), ValueError, "layout"),
        (lambda: vklab.Variant("mine", PLAIN, grid=(1, 2)), TypeError, "grid .*function"),
        (lambda: vklab.Variant("mine", PLAIN, grid=lambda p: p.rows / 64), TypeError, "grid .*integer"),
        (lambda: vklab.Variant("mine", PLAIN, grid=lambda p: p.d_ff), AttributeError, "d_ff"),
    ],
    ids=range(12),
)
def test_mistakes_are_named(make, kind, words):
    with pytest.raises(kind, match=words):
        make()


@pytest.mark.slow
def test_the_battery_the_tuner_and_compare_take_it(device, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    statuses = check(variant(Q8_0), weights="q8_0", device=device).set_index("case").status
    assert dict(statuses[statuses != "pass"]) == {"too many workgroups": "unavailable"}
    assert "fail" in set(check(variant(PLAIN.replace("if (row >= rows) return;", "")), device=device).status)
    trials = vklab.tune(SPEC, 2, budget_s=1e-3, variant=variant(), device=device)
    assert set(trials.status) == {"ok"} and "tuned" in vklab.explain(SPEC, 2, variant=variant(), device=device).reason
    assert vklab.compare("plain", variant(), SPEC, 2, rounds=3, device=device).table.speedup.notna().all()


@pytest.mark.slow
def test_the_script_of_a_report_reproduces_its_fault(device):
    reason = vklab.measure(SPEC, 2, variant=variant(PLAIN.replace("= sum;", "= -sum;")), device=device).reason
    again = subprocess.run([sys.executable, reason.partition("to reproduce: ")[2]], capture_output=True, text=True)
    assert again.returncode == 1 and "over the tolerance" in again.stdout, again.stderr


@pytest.mark.slow
def test_the_command_line_takes_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (path := tmp_path / "mine.comp").write_text(PLAIN)
    own = ["--shader", str(path), "--grid", "rows / WORKGROUP, tokens * top_k", "--tunable", "WORKGROUP=64,32"]
    shape = ["--experts", "4", "--top-k", "2", "--d-model", "64", "--d-ff", "64", "--tokens", "2"]
    assert main(["bench", *own, *shape, "--output", str(tmp_path / "out.csv")]) == 0
    assert list(vklab.load_results(tmp_path / "out.csv").variant) == ["plain"] * 2 + ["mine.comp"] * 2
    assert main(["check", *own]) == main(["doctor", *own, *shape]) == main(["tune", *own, *shape, "--budget", "1"]) == 0
    assert main(["bench", *own[:4], *shape]) == 2 and "name 'WORKGROUP' is not defined" in capsys.readouterr().err


def test_an_output_on_the_binding_of_the_input_is_refused(device):
    mine = variant(PLAIN.replace("binding = 3", "binding = 1"))
    with pytest.raises(ValueError, match="same binding"):
        vklab.mul_mat_id(np.ones((1, 4, 4)), np.ones((1, 4)), [[0]], variant=mine, device=device)
