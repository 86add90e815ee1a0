import json
from types import SimpleNamespace
from xml.etree import ElementTree

import altair as alt
import pandas as pd
import pytest
import vl_convert

import vklab
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.ui import charts, palette, view
from vklab.ui.comparison.paste import by_case, pasted_chart

LIMITS = SimpleNamespace(gb_per_s=671.0, float_tflop_per_s=10.0, matrix_tflop_per_s=0.0)
CHARTS = {
    "curves": lambda table: charts.curves(table, floor=True),
    "bars": charts.bars,
    "stages": charts.stages,
    "roofline": lambda table: charts.roofline(table, LIMITS),
}


def row(variant, **changes):
    shape = dict(experts=8, top_k=2, d_model=64, d_ff=64, tokens=4, op="layer", engine="vklab", device="lavapipe")
    figures = dict(time_us=40.0, down_us=9.0, tokens_per_s=1e5, gb_per_s=2.0, tflop_per_s=0.5, over_floor=4.0)
    return shape | figures | dict(variant=variant, status="ok", error=1e-7, tolerance=1e-5) | changes


def drawn(chart):
    spec = chart.to_dict()
    return [record for records in spec["datasets"].values() for record in records]


@pytest.mark.parametrize("name", CHARTS)
def test_only_right_rows_are_drawn_and_the_subtitle_says_so(name):
    table = pd.DataFrame([row("matvec", subgroup_mode="emulated"), row("naive", status="wrong")])
    chart = CHARTS[name](table)
    assert {record["by"] for record in drawn(chart) if "by" in record} - {"floor"} == {"matvec"}
    assert chart.title["subtitle"][0] == "lavapipe"
    assert chart.title["subtitle"][1].endswith("emulated subgroups; 1 wrong, not drawn")


@pytest.mark.parametrize("name", CHARTS)
def test_a_table_without_results_gives_an_empty_chart(name):
    assert not [
        record for record in drawn(CHARTS[name](pd.DataFrame([row("naive", status="failed")]))) if "by" in record
    ]


@pytest.mark.parametrize(("y", "expected"), [("time_us", 10), ("tokens_per_s", 4e5)])
def test_the_floor_is_on_the_better_side(y, expected):
    records = drawn(charts.curves(pd.DataFrame([row("naive")]), y=y, floor=True))
    assert [record["y"] for record in records if record["by"] == "floor"] == [expected]


def test_a_kernel_is_a_variant_a_router_or_a_peer():
    rows = [row("naive"), row("", op="topk_moe", router="chain"), row("mul_mat_vec_id", engine="ggml")]
    assert list(charts.results(pd.DataFrame(rows))["kernel"]) == ["naive", "chain", "ggml"]


def test_rows_of_other_settings_are_neither_joined_nor_stacked():
    table = pd.DataFrame([row("naive"), row("naive", top_k=4)])
    assert len({record["curve"] for record in drawn(charts.curves(table))}) == 2
    with pytest.raises(ValueError, match="by='kernel'"):
        charts.bars(table)
    with pytest.raises(ValueError, match=r"^y .*'speed'"):
        charts.curves(table, y="speed")


def curves_of(rows, **options):
    """Each curve's x values, under its colour's and its dash's label."""
    curves = {}
    for record in drawn(charts.curves(pd.DataFrame(rows), **options)):
        curves.setdefault((record["by"], record["curve"]), []).append(record["x"])
    return curves


@pytest.mark.parametrize(
    ("column", "values", "labels"),
    [
        ("model", ["a", "b"], ["a", "b"]),
        ("d_ff", [64, 128], ["d_ff=64", "d_ff=128"]),
        ("scale", [1.0, 2.5], ["scale=1", "scale=2.5"]),
        ("build", ["b1", "b2"], ["b1", "b2"]),
        ("router", ["fused", "chain"], ["fused", "chain"]),
        ("my column", ["cool", "hot"], ["cool", "hot"]),
    ],
)
def test_curves_of_different_settings_are_apart_and_labelled(column, values, labels):
    rows = [row("naive", tokens=tokens) | {column: value} for value in values for tokens in (1, 2)]
    assert curves_of(rows) == {("naive", label): [1, 2] for label in labels}


def test_engines_are_never_joined_but_the_plans_changing_pick_is_one_curve():
    rows = [row("matvec", tokens=1), row("coopmat", tokens=64), row("", tokens=8, engine="ggml")]
    assert curves_of(rows, by="device") == {("lavapipe", "vklab"): [1, 64], ("lavapipe", "ggml"): [8]}


def speeds_in_a_file(points, by):
    """Each curve's speeds, for a sweep's file of (tokens, variant, tunables, tokens_per_s)."""
    rows = [
        row(variant, tokens=tokens, tunables=tunables, tokens_per_s=speed, point_id=f"p{number}")
        for number, (tokens, variant, tunables, speed) in enumerate(points)
    ]
    curves = {}
    for record in drawn(charts.curves(pd.DataFrame(rows), by=by)):
        curves.setdefault(record["curve"], []).append(record["y"])
    return {name: sorted(speeds) for name, speeds in curves.items()}


@pytest.mark.parametrize("by", ["kernel", "device"])
@pytest.mark.parametrize(
    ("again", "later"),
    [
        ([(1, "matvec", "a=1", 11), (4, "matvec", "a=2", 21)], [11, 21]),
        ([(1, "matvec", "a=3", 11), (4, "matvec", "a=4", 21)], [11, 21]),
        ([(4, "matvec", "a=4", 21)], [10, 21]),
        ([(1, "matvec", "a=1", 11)], [11, 20]),
    ],
)
def test_points_that_were_measured_again_make_an_earlier_and_a_later_curve(by, again, later):
    points = [(1, "matvec", "a=1", 10), (4, "matvec", "a=2", 20), *again]
    assert speeds_in_a_file(points, by) == {"earlier": [10, 20], "later": later}


@pytest.mark.parametrize("by", ["kernel", "device"])
def test_a_third_run_gets_a_third_curve_whichever_kernel_the_plan_took(by):
    points = [(1, "matvec", "", 10), (4, "matvec", "", 20), (4, "tiled_sorted", "", 21), (4, "matvec", "", 22)]
    assert speeds_in_a_file(points, by) == {"no. 1": [10, 20], "no. 2": [10, 21], "no. 3": [10, 22]}


@pytest.mark.parametrize(
    "order",
    [
        [(1, "naive"), (1, "matvec"), (4, "naive"), (4, "matvec")],
        [(1, "naive"), (4, "naive"), (1, "matvec"), (4, "matvec")],
        [(1, "naive"), (1, "matvec"), (4, "naive"), (4, "matvec"), (16, "matvec")],
    ],
)
def test_rivals_are_not_taken_for_two_runs(order):
    points = [(tokens, variant, "", 10 * tokens) for tokens, variant in order]
    assert set(speeds_in_a_file(points, "device")) == {"naive", "matvec"}


def test_no_curve_is_named_by_a_hash():
    hashes = [("matvec", "22ed"), ("matvec", "07fa"), ("mine", "07fa+9c1b")]
    rows = [row(variant, tokens=tokens, shader_hash=each) for variant, each in hashes for tokens in (1, 2)]
    names = [("matvec", "earlier shaders"), ("matvec", "later shaders"), ("mine", "")]
    assert curves_of(rows) == {name: [1, 2] for name in names}


def test_a_curve_over_experts_goes_through_the_presets_own_count():
    rows = [row("naive", model="m (modified)", experts=4), row("naive", model="m")]
    assert curves_of(rows, x="experts") == {("naive", ""): [4, 8]}


def test_a_long_sweep_is_drawn_whole():
    assert len(drawn(charts.curves(pd.DataFrame([row("naive", tokens=1 + n) for n in range(6000)])))) == 6000


def test_every_kernel_has_a_colour_of_its_own():
    names = [*VARIANTS, *ROUTERS, "vklab", "ggml", "torch", "floor", "mine"]
    assert len({charts.colour(name) for name in names}) == len(names)
    alone, together = palette.colour_scale(["mine"]), palette.colour_scale(names)
    assert alone["range"] == together["range"][-1:]
    assert len(set(palette.colour_scale([f"mine {index}" for index in range(6)])["range"])) == 6


def test_a_users_names_stay_text():
    name = "<b>'mine'.v2[0]"
    table = pd.DataFrame([row(name)]).assign(**{"a.b[0]": 7.5})
    picture = vl_convert.vegalite_to_svg(json.dumps(charts.bars(table, y="a.b[0]").to_dict()))
    assert "&lt;b&gt;'mine'.v2[0]" in picture and ">7.5<" in picture


def test_no_name_becomes_markup_or_stops_the_renderer(tmp_path):
    name = '</script><b><!--<script>\x07\x00\ufffe\u2028"\\x07\\'
    table = pd.DataFrame([row(name, model=name, device=name), row("naive", model="other")]).assign(**{name: 2.0})
    pasted = vklab.read_bench("| model | test | t/s |\n|-|-|-|\n| m | tg128 | 10 ± 1 |").assign(model=name, device=name)
    chart = alt.vconcat(
        *(draw(table) for draw in CHARTS.values()),
        charts.curves(table, y=name, by="model", dash="device", title=name),
        vklab.compare(table, table).chart(),
        pasted_chart(by_case(pasted)),
    )
    chart.save(tmp_path / "chart.html")
    harmless = alt.Chart().mark_point().to_html()
    for page in (chart.to_html(), (tmp_path / "chart.html").read_text("utf-8")):
        assert page.count("</") == harmless.count("</") and page.count("<!") == harmless.count("<!")
    chart.save(tmp_path / "chart.svg")
    assert charts.printable(name) in [text.text for text in ElementTree.parse(tmp_path / "chart.svg").iter()]
    assert vl_convert.svg_to_png((tmp_path / "chart.svg").read_text("utf-8"), scale=0.1).startswith(b"\x89PNG")


@pytest.mark.parametrize("damage", [lambda stored: stored[:-9], lambda stored: b"", lambda stored: stored[::-1]])
def test_a_damaged_copy_of_vega_is_made_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bundles = iter(["first", "second"])
    monkeypatch.setattr(vl_convert, "javascript_bundle", lambda snippet: next(bundles))
    assert view._bundle() == view._bundle() == "first"
    (entry,) = tmp_path.glob("vklab/charts/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert view._bundle() == "second"
