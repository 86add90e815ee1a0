"""Kernels that must not be called right or fast, and settings that must not be dropped."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import vklab
from vklab import MoESpec
from vklab.bench.grid import point_of
from vklab.bench.own_engine import OwnRunner
from vklab.bench.peer import PeerRunner
from vklab.bench.sizes import Method, default_cases
from vklab.bench.workload import Workload
from vklab.kernels.plan import Policy
from vklab.moe import reference

SPEC = MoESpec(4, 2, 64, 64, "f32")
KERNEL = """#version 460
layout(local_size_x = 16) in;
layout(push_constant) uniform Shape { uint tokens, top_k, rows, cols, slots_per_input; };
layout(binding = 0) readonly buffer Weights { float w[]; };
layout(binding = 1) readonly buffer Input { float x[]; };
layout(binding = 2) readonly buffer Ids { int ids[]; };
layout(binding = 3) buffer Output { float y[]; };
shared float staged[16];
void main() {
    uint row = gl_GlobalInvocationID.x, slot = gl_GlobalInvocationID.y;
    uint place = slot * rows + row, end = tokens * top_k * rows;
    float sum = 0;
    for (uint col = 0; col < cols; col++)
        sum += w[(ids[slot] * rows + row) * cols + col] * x[slot / slots_per_input * cols + col];
    EXTRA
    y[place] = sum;
}
"""
# It is right, but leaves a mark in the guard past its output if it ever finds its result there already.
MARKS_A_REPEAT = "if (y[place] == sum) y[end] = 0;"


def kernel(name, extra="", grid=lambda p: (p.rows // 16, p.tokens * p.top_k), **options):
    return vklab.Variant(name, KERNEL.replace("EXTRA", extra), grid, layout="f32", **options)


def prepare(device, subject, tokens, method, **settings):
    point = point_of(subject, tokens, **settings)
    runner = OwnRunner(device)
    runner.load(Workload(point.spec, point.routing, 0, method, point.weights))
    return runner.prepare(point)


@pytest.mark.parametrize("layers", [1, 4, 5])
@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("work", ["chain", "real layer", "mul_mat_id"])
def test_no_layer_of_a_timed_run_finds_its_own_result(device, work, cache, layers):
    subject = vklab.MoELayer.random(SPEC, device=device) if work == "real layer" else SPEC
    op = "mul_mat_id" if work == "mul_mat_id" else "layer"
    method = Method(cache=cache, layers=layers, submission_s=1e9)
    program = prepare(device, subject, 1, method, op=op, policy=Policy(kernel("marks", MARKS_A_REPEAT)))
    assert program.layers == layers
    for _ in range(2):
        program.clear()
        program.run()
    program.stages()
    program.dispatches()
    assert not program.read().stray_access
    if layers == 1:  # the mark does show a repeat
        program.run()
        assert program.read().stray_access


@pytest.mark.parametrize("clock", ["device", "wall"])
def test_every_sample_starts_from_cleared_buffers(device, clock):
    marks = kernel("marks", MARKS_A_REPEAT)
    table = vklab.sweep(SPEC, 2, op=["layer", "mul_mat_id"], variant=marks, clock=clock, device=device)
    assert list(table.status) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("op", "block"), [("layer", "Ids"), ("layer", "Counts"), ("mul_mat_id", "Counts"), ("topk_moe", "Logits")]
)
def test_layers_that_would_route_alike_do_not_share_that_routing(device, op, block):
    policy = Policy() if op == "topk_moe" else Policy.of("tiled_counted")
    program = prepare(device, SPEC, 3, Method(cache="warm", layers=2, submission_s=1e9), op=op, policy=policy)
    first, second = (
        {step.values[block] for step in steps if block in step.values} for steps in program._steps_by_layer
    )
    assert first and second and not first & second


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("op", ["layer", "topk_moe", "mul_mat_id"])
def test_a_peer_gets_other_numbers_for_the_same_work_in_each_run(op, tokens):
    fed = []

    class Recorder(PeerRunner):
        describe = load_layer = prepare_layer = load_mul_mat_id = prepare_mul_mat_id = prepare_topk_moe = print
        feed = staticmethod(lambda inputs: fed.append(inputs[0]))

    point = point_of(SPEC, tokens, op=op)
    workload = Workload(SPEC, "uniform", 0, Method(layers=2))
    runner = Recorder(lambda size: 1)
    runner.load(workload)
    runner.prepare(point)
    fed.append(workload.inputs(point)[0])
    for _ in range(3):
        runner.clear()
    assert (np.diff(fed, axis=0) != 0).all()
    if op == "layer":
        chosen = [np.sort(reference.choose(SPEC, x @ workload.routers[0].T), axis=None) for x in fed]
        assert (np.diff(chosen, axis=0) == 0).all()


def test_a_kernel_that_writes_past_its_output_is_wrong(device):
    strays = kernel("strays", "if (place == 0) y[end] = 0;")
    table = vklab.sweep(SPEC, 2, op=["layer", "mul_mat_id"], variant=strays, quick=True, device=device)
    assert list(table.status) == ["wrong", "wrong"] and table.time_us.isna().all()
    assert table.reason.str.contains("wrote past").all()
    compared = vklab.compare("plain", strays, SPEC, 2, rounds=3, device=device).table
    assert list(compared.verdict) == ["wrong"]


def test_a_kernel_that_indexes_past_a_shared_array_is_wrong(device):
    strays = kernel("strays", "staged[gl_LocalInvocationID.x + 1] = sum; barrier(); sum += 0 * min(staged[1], 1);")
    row = vklab.measure(SPEC, 2, op="mul_mat_id", variant=strays, quick=True, device=device)
    assert row.status == "wrong" and "staged" in row.reason


def test_an_int8_kernel_that_zeroes_the_last_of_many_rows_is_wrong(device):
    zeroes = kernel("zeroes_int8", "if (row == 4095) sum = 0;", operands="int8")
    spec = replace(SPEC, d_ff=4096)
    row = vklab.measure(spec, 4, op="mul_mat_id", variant=zeroes, quick=True, device=device)
    assert row.status == "wrong" and row.error < row.tolerance


def test_two_variants_that_differ_in_their_grid_alone_never_share_a_row(device):
    def rounds_up(p):
        return -(-p.rows // 64) * 4, p.tokens * p.top_k

    def rounds_down(p):
        return p.rows // 64 * 4, p.tokens * p.top_k

    spec = replace(SPEC, d_ff=96)
    up = kernel("up", "if (row >= rows) return;", rounds_up)
    with pytest.raises(ValueError, match="same name, 'up'"):
        vklab.sweep(spec, variant=[up, kernel("up", "if (row >= rows) return;", rounds_down)], device=device)
    down = kernel("down", "if (row >= rows) return;", rounds_down)
    table = vklab.sweep(spec, op="mul_mat_id", variant=[up, down], quick=True, device=device)
    assert list(table.status) == ["ok", "wrong"]


@pytest.mark.parametrize("engine", ["ggml", "torch"])
@pytest.mark.parametrize(
    "setting",
    [
        {"variant": "matvec"},
        {"router": "chain"},
        {"tunables": {"workgroup": 64}},
        {"subgroup_size": 8},
        {"fuse_glu": False},
    ],
)
@pytest.mark.parametrize("call", [vklab.measure, vklab.sweep, vklab.profile])
def test_a_choice_of_kernel_is_refused_where_only_a_peer_would_run(call, setting, engine):
    (name,) = setting
    with pytest.raises(ValueError, match=f"{name} .* {engine}"):
        call(SPEC, engine=engine, **setting)


def test_a_spec_that_its_user_calls_small_keeps_that_name(device):
    spec = vklab.MoESpec(4, 2, 64, 64, name="small")
    assert vklab.measure(spec, op="topk_moe", quick=True, device=device).model == "small"


def test_a_shape_of_ones_own_is_not_named_after_the_default_model(device):
    on_cpu = replace(device.capabilities, kind="cpu")
    (narrow,), _ = default_cases(on_cpu, "bench")
    for spec, axes in [(narrow, {"d_model": 64}), (replace(narrow, d_model=64), {})]:
        assert vklab.measure(spec, op="topk_moe", quick=True, device=device, **axes).model == "custom"
    on_gpu = replace(device.capabilities, kind="discrete")
    assert default_cases(on_gpu, "bench", changed=["experts"])[0][0].name == "custom"
    assert default_cases(on_gpu, "bench", changed=["weights"])[0][0].name == "granite-3b"


@pytest.mark.parametrize("shape", [(1 << 26, 2), (1 << 20, 1 << 10)])
@pytest.mark.parametrize("call", [vklab.measure, vklab.sweep, vklab.profile])
def test_oversized_routing_is_refused_before_anything_is_allocated(call, shape):
    routing = np.broadcast_to(np.arange(shape[1]), shape)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="routing"):
            call(SPEC, routing=routing)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1 << 20


def test_a_profile_shows_a_wrong_or_failed_point_flagged_beside_the_right_ones(device):
    variants = [kernel("right"), kernel("off", "sum *= 1.1;"), kernel("broken", "no glsl")]
    with pytest.warns(UserWarning, match="off|broken") as warned:
        table = vklab.profile(SPEC, 2, op="mul_mat_id", variant=variants, device=device)
    assert len(warned) == 2
    assert list(table.status) == ["ok", "wrong", "failed"]
    assert list(table.time_us.notna()) == [True, False, False]
    assert table.pipeline[1] and "tolerance" in table.reason[1]
    assert table.label[1].endswith("(wrong)") and table.label[2].endswith("(failed)")
