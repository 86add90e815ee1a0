"""Faults that leave the values right at first sight: a stray index into shared memory, and a fixed subgroup size."""

import re

import pytest

import vklab
from tests.helpers import NOTEBOOKS, read_shader
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.ui.workbench import add_shader
from vklab.workbench.battery import ORDINARY
from vklab.workbench.check import Battery, run_alone

SIZES = "narrow and wide subgroups"
REDUCE = (NOTEBOOKS / "solutions/reduce.comp").read_text()
BALLOT = (NOTEBOOKS / "solutions/ballot.comp").read_text()


@pytest.fixture(autouse=True)
def private_reports(monkeypatch, tmp_path):
    monkeypatch.setattr("vklab.bench.report.cache_folder", lambda: tmp_path)


def reduce(glsl=REDUCE):
    return vklab.Variant("reduce", glsl, lambda p: (-(-p.rows * p.subgroup_size // 64), p.tokens * p.top_k))


def test_a_gather_that_writes_past_its_tile_fails(lavapipe):
    case, start = "tiles one short full and one over", "tiled_serial:gather/serial.glsl"
    careless = BALLOT.replace(" && place >= skipped && place < skipped + TILE_TOKENS", "")
    with Battery(lavapipe) as battery:
        assert battery.run(case, add_shader("right", start, BALLOT)).status == "pass"
        result = battery.run(case, add_shader("careless", start, careless))
    assert result.status == "fail" and re.search("outside.*shared array tile_slots", result.reason)


@pytest.mark.parametrize(
    ("declaration", "statement"),
    [
        ("shared float spare[4];", "if (row == 5) sum += 0 * clamp(spare[int(row) - 6], 0, 1);"),
        ("struct Cell { int a; vec2 b[3]; }; shared Cell spare[2][2];", "spare[1][row % 2].b[row % 4].y = sum;"),
    ],
    ids=["a read before the start", "a write inside a struct"],
)
def test_any_index_outside_a_shared_array_fails(lavapipe, declaration, statement):
    glsl = REDUCE.replace("void main", f"{declaration}\nvoid main").replace("sum = subg", f"{statement}\nsum = subg")
    assert re.search("outside.*shared array spare", run_alone(ORDINARY, reduce(glsl), lavapipe).reason)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ROUTERS, *VARIANTS])
def test_our_own_shaders_stay_inside_their_shared_arrays(device, name):
    original = {**ROUTERS, **VARIANTS}[name]
    if name not in vklab.variants(original.op, device=device, int8=True):
        pytest.skip(f"{device.name} cannot run {name}")
    twin = add_shader("twin", name, read_shader(original.main_file), time_limit_s=120)
    result = run_alone(ORDINARY, twin, device)
    assert result.status == "pass", result.reason


@pytest.mark.slow
def test_a_pass_names_the_other_sizes_that_ran(lavapipe):
    if lavapipe.capabilities.subgroup_size != 8 or not lavapipe.capabilities.subgroup_clustered:
        pytest.skip("this lavapipe has other sizes")
    with Battery(lavapipe) as battery:
        results = [battery.run(SIZES, variant) for variant in (reduce(), VARIANTS["plain"], VARIANTS["matvec"])]
    assert [result.status for result in results] == ["pass"] * 3
    assert [result.reason.removeprefix("with subgroups of ") for result in results] == ["4 and 16"] * 2 + ["4 and 128"]


def test_the_case_does_not_pass_where_no_other_size_can_run(device):
    one_size = device.claiming(name="a card", size_control=False)
    for result in (run_alone(SIZES, VARIANTS["plain"], one_size), run_alone(SIZES, VARIANTS["matvec"], device, 32)):
        assert result.status == "unavailable" and "did not run" in result.reason
