"""The verdicts follow the data, and a wrong row is never ranked."""

import re

import nbformat
import numpy as np
import pandas as pd
import pytest

import vklab
from vklab.paths import NOTEBOOKS
from vklab.ui.lessons import formats, ladder, real_routing
from vklab.ui.lessons import formats as lesson_05
from vklab.ui.lessons import ladder as lesson_04
from vklab.ui.lessons import real_routing as lesson_06
from vklab.ui.lessons.experiments import load_recording, recording_path


def recorded(experiment):
    return load_recording(recording_path(experiment))


def words(parts):
    """The text and tables. Each chart must be valid Vega-Lite."""
    parts = list(parts)
    for part in parts:
        if not isinstance(part, str | pd.DataFrame):
            part.to_dict()
    return "\n".join(
        part if isinstance(part, str) else part.to_csv() for part in parts if isinstance(part, str | pd.DataFrame)
    )


def test_an_excerpt_is_whole_functions():
    code = lesson_04.excerpt("tiled_sorted", "multiply").data
    assert re.findall(r"^\w+ (\w+)\(", code, re.MULTILINE) == ["multiply"] and code.count("{") == code.count("}")
    with pytest.raises(ValueError, match=r"a function of matvec/naive\.comp must be one of main; not 'mian'"):
        lesson_04.excerpt("naive", "mian")


def test_predictions_against_a_count_by_hand():
    layer = {"weights": "f16", "d_model": 1000, "d_ff": 1000, "experts": 9, "tokens": 8, "top_k": 2, "dispatches": 5}
    limits = {"dispatch_us": 2, "peak_gb_per_s": 1000, "float_tflop_per_s": 1, "matrix_tflop_per_s": 100}
    kernels = {"variant": ["naive", "matvec", "tiled_sorted", "coopmat"], "tiles": [16, 16, 4, 4]}
    table = pd.DataFrame(layer | limits | kernels | {"tile_tokens": [1, 1, 8, 8], "status": "ok"})
    rows = ladder.predict(pd.concat(ladder.rows_of(name, table) for name in kernels["variant"]))
    # An expert is 6 MB, or 6 µs. The router and the tokens add 0.1 MB, and 0.144 MFLOP.
    assert list(rows["memory_us"]) == pytest.approx([192.1, 96.1, 24.1, 24.1])
    assert list(rows["arithmetic_us"]) == pytest.approx([192.144, 96.144, 192.144, 1.92144])
    assert list(rows["dispatches_us"]) == [10] * 4


def test_no_prediction_of_the_notebook_is_below_the_floor():
    cells = nbformat.read(NOTEBOOKS / "04_naive_to_fast.ipynb", 4).cells
    exec(next(cell.source for cell in cells if cell.source.startswith("def predict(")), names := {})
    table = recorded(ladder.ladder)
    for variant in ("matvec", "matvec_fused", "tiled_sorted", "coopmat"):
        rows = ladder.rows_of(variant, table)
        rows = names["predict"](rows, rows["tiles"], rows["tiles"] * rows["tile_tokens"], variant == "coopmat")
        pd.testing.assert_frame_equal(rows, ladder.predict(rows), check_dtype=False)
        assert (
            rows[["memory_us", "arithmetic_us"]].max(axis=1) + rows["dispatches_us"] >= rows["floor_us"] - 1e-9
        ).all()


def test_the_roofline_has_the_roof_that_limits_an_f32_kernel():
    table = recorded(ladder.ladder)
    *_, both = ladder.rung_figures(ladder.predict(ladder.rows_of("tiled_sorted", table)), table)
    points = [point for data in both.to_dict()["datasets"].values() for point in data if "roof" in point]
    roofs = pd.DataFrame(points).groupby("roof")["y"].max().to_dict()
    first = table.iloc[0]
    assert roofs == pytest.approx({"f32": first["float_tflop_per_s"], "matrix units": first["matrix_tflop_per_s"]})


def test_tile_fill():
    ids = np.array([[0, 1]] * 4 + [[0, 3]])  # loads of 5, 4, 0 and 1
    assert "3 of 4 experts and take 4 tiles, which are **62% full**" in words(lesson_04.tile_picture(ids, 4, 4, ""))


@pytest.mark.parametrize(
    ("experiment", "draw", "column", "value", "named"),
    [
        (ladder.ladder, lambda table: lesson_04.all_rungs(table, 2), "variant", "naive", "**`naive`** is the fastest"),
        (ladder.tile_grid, lesson_04.tuning, "default", True, "** is the fastest. The least"),
        (
            formats.formats,
            lambda table: lesson_05.trade_off(table, 0, "normal"),
            "weights",
            "bf16",
            "**`bf16`** is the fastest",
        ),
    ],
)
def test_the_winner_comes_from_the_right_rows(experiment, draw, column, value, named):
    table = recorded(experiment)
    table.loc[table[column] == value, ["time_us", "median_us"]] = 0.001
    assert named in words(draw(table))
    table.loc[table[column] == value, "status"] = "wrong"
    assert named not in words(draw(table))
    with pytest.raises(vklab.Unsupported, match=r"No time to show: wrong.*too far off"):
        words(draw(table.assign(status="wrong", reason="too far off")))


def test_the_formats_recording_is_complete():
    table = recorded(formats.formats)
    wanted = {("vklab", name) for name in formats.LESSON_FORMATS} | {("ggml", name) for name in formats.BESIDE_GGML}
    for tokens in (1, 32, 512):
        rows = table[(table["tokens"] == tokens) & (table["status"] == "ok")]
        assert set(zip(rows["engine"], rows["weights"], strict=True)) == wanted


def test_quantization_error_follows_the_bits_and_only_blocks_mind_outliers():
    normal, outliers = (
        formats.quantization_errors(name).set_index("weights")["quantization_error"] for name in ("normal", "outliers")
    )
    assert normal["f32"] == 0
    assert normal["bf16"] / normal["f16"] == pytest.approx(2**3, rel=0.1)
    assert normal["q4_0"] / normal["q5_0"] == pytest.approx(2, rel=0.1)
    assert outliers["q8_0"] > 1.5 * normal["q8_0"]
    assert outliers["f16"] == pytest.approx(normal["f16"], rel=0.2)


def test_unbeaten_formats():
    rows = pd.DataFrame({"weights": [*"abcd"], "quantization_error": [0.3, 0, 0.1, 0.2], "time_us": [1, 9, 5, 6]})
    assert list(lesson_05.unbeaten(rows)["weights"]) == ["b", "c", "a"]
    assert list(lesson_05.unbeaten(rows.assign(time_us=[48.12, 90, 48.13, 60]))["weights"]) == ["b", "c"]


def test_experts_read_by_consecutive_tokens():
    trace = np.array([[[0, 1], [1, 0], [2, 3], [0, 2], [4, 5]]])
    assert [lesson_06.mean_experts_read(trace, tokens) for tokens in (1, 2, 4)] == [2, 2.5, 4]


def test_routings_that_differ_at_one_token_set_the_noise():
    table = recorded(real_routing.real_routing).assign(time_us=100.0, spread=np.nan)
    table.loc[(table["routing"] == "zipf") & (table["tokens"] == 32), "time_us"] = 125
    assert "1.25× slower" in words(lesson_06.replayed(table))
    table.loc[(table["routing"] == "zipf") & (table["tokens"] == 1), "time_us"] = 150
    assert "slower" not in words(lesson_06.replayed(table))


def test_a_short_file_of_ids_is_not_repeated(device):
    table = real_routing.replay(device, real_routing.load_routing()[:2, :3])
    assert set(table["tokens"]) == {1, 3} and "up to 3 tokens" in words(real_routing.replayed(table))
