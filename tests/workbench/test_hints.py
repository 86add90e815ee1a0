"""Common mistakes in the three exercises, each made in the exercise's solution."""

import pytest

import vklab
from tests.helpers import NOTEBOOKS
from vklab.ui.workbench import add_shader
from vklab.ui.workbench.page import render
from vklab.workbench.battery import ORDINARY, Trial, cases_for, run_case
from vklab.workbench.check import run_alone
from vklab.workbench.review import review


@pytest.fixture(autouse=True)
def private_reports(monkeypatch, tmp_path):
    monkeypatch.setattr("vklab.bench.report.cache_folder", lambda: tmp_path)


def solution_with(name, right, wrong):
    glsl = (NOTEBOOKS / f"solutions/{name}.comp").read_text()
    assert glsl.count(right) == 1
    return glsl.replace(right, wrong)


def reduce_with(right, wrong):
    glsl = solution_with("reduce", right, wrong)
    return vklab.Variant("reduce", glsl, lambda p: (-(-p.rows * p.subgroup_size // 64), p.tokens * p.top_k))


def hint_in_this_process(device, variant, weights):
    """For mistakes that stay inside their buffers."""
    result = run_case(cases_for(variant)[ORDINARY], Trial(device, variant, spec=vklab.MoESpec(4, 2, 96, 96, weights)))
    assert result.status == "fail"
    return result.hint


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("sum = subgroupAdd(sum);", "", "lane 0 alone"),
        ("sum = subgroupAdd(sum);", "if (gl_SubgroupInvocationID == 0) sum = subgroupAdd(sum);", "every lane call"),
        ("col += gl_SubgroupSize", "col += 128", "fixed stride of 128"),
        ("col += gl_SubgroupSize", "col++", "added more than once"),
        ("gl_SubgroupInvocationID; col < cols; col += gl_SubgroupSize", "0; col < cols; col++", "times too large"),
        ("inputs[first_input + col]", "inputs[col]", "Input lacks the offset"),
        ("weights[first_weight + col]", "weights[col]", "Weights lacks the offset"),
    ],
)
def test_a_mistake_in_the_reduction_is_named(device, right, wrong, cause):
    assert cause in hint_in_this_process(device, reduce_with(right, wrong), "f32")


def test_an_unknown_mistake_gets_no_hint(device):
    assert hint_in_this_process(device, reduce_with("] = sum;", "] = sum + 1;"), "f32") == ""


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("half_at(start) * block_sum", "block_sum", "without their scale"),
        ("start + 2 + i", "start + i", "offset of 2"),
        ("34 * (first_block + block)", "32 * (first_block + block)", "32 × its number"),
        ("34 * (first_block + block)", "first_block + block", "1 × its number"),
        ("34 * (first_block + block)", "34 * block", "Weights lacks the offset"),
        ("32 * block + i", "i", "the offset 32 * block"),
    ],
)
def test_a_mistake_in_unpacking_is_named(device, right, wrong, cause):
    glsl = solution_with("unpack", right, wrong)
    variant = vklab.Variant("unpack", glsl, lambda p: (-(-p.rows // 64), p.tokens * p.top_k))
    assert cause in hint_in_this_process(device, variant, "q8_0")


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("found += votes_below(ballot, LANES);", "", "gather probably returns 0"),
        ("found + votes_below(ballot, lane)", "votes_below(ballot, lane)", "matches of earlier rounds"),
        ("found + votes_below(ballot, lane)", "found + lane", "votes below its lane"),
        ("tile_slots[place - skipped]", "tile_slots[place]", "place - skipped"),
        (" && place >= skipped && place < skipped + TILE_TOKENS", "", "place is among them"),
    ],
)
def test_a_mistake_in_the_gather_is_named(lavapipe, right, wrong, cause):
    variant = add_shader("ballot", "tiled_serial:gather/serial.glsl", solution_with("ballot", right, wrong))
    outcome = review(variant, ["tiles one short full and one over"], device=lavapipe)
    assert cause in render(outcome)["text/plain"]


def test_a_stride_that_is_right_only_on_this_device_is_named_at_another_size(lavapipe):
    stride = lavapipe.capabilities.subgroup_size
    variant = reduce_with("col += gl_SubgroupSize", f"col += {stride}")
    result = run_alone("narrow and wide subgroups", variant, lavapipe)
    assert result.status == "fail" and result.reason.startswith("with subgroups of ")
    assert f"fixed stride of {stride}" in result.reason
