"""The verdicts follow the data, and a wrong row is never ranked."""

import re

import numpy as np
import pandas as pd
import pytest
from lessons import quantization, routing, rungs

import vklab


@pytest.fixture
def predict(cell_with):
    names = {}
    exec(cell_with("04_naive_to_fast", "def predict("), names)
    return names["predict"]


@pytest.mark.parametrize(
    ("loads", "products", "matrix_units", "memory_us", "arithmetic_us"),
    [(16, 16, False, 96.1, 96.144), (4, 32, False, 24.1, 192.144), (4, 32, True, 24.1, 1.92144)],
)
def test_predictions_against_a_count_by_hand(predict, loads, products, matrix_units, memory_us, arithmetic_us):
    """An expert is 6 MB, or 6 µs. The router and the tokens add 0.1 MB, and 0.144 MFLOP."""
    layer = {"weights": "f16", "d_model": 1000, "d_ff": 1000, "experts": 9, "tokens": 8, "top_k": 2, "dispatches": 5}
    limits = {"dispatch_us": 2, "peak_gb_per_s": 1000, "float_tflop_per_s": 1, "matrix_tflop_per_s": 100}
    table = pd.DataFrame([layer | limits | {"variant": "matvec", "status": "ok"}])
    row = predict(rungs.rows_of("matvec", table), loads, products, matrix_units).iloc[0]
    assert list(row[["memory_us", "arithmetic_us", "dispatches_us"]]) == pytest.approx([memory_us, arithmetic_us, 10])


@pytest.mark.parametrize("variant", ["matvec", "matvec_fused", "tiled_sorted", "coopmat"])
def test_no_prediction_of_the_notebook_is_below_the_floor(predict, recorded, variant):
    rows = rungs.rows_of(variant, recorded("ladder"))
    rows = predict(rows, rows["tiles"], rows["tiles"] * rows["tile_tokens"], variant == "coopmat")
    predicted_us = rows[["memory_us", "arithmetic_us"]].max(axis=1) + rows["dispatches_us"]
    assert (predicted_us >= rows["floor_us"] - 1e-9).all()


def test_the_tiles_of_a_sweep_are_counted_as_in_the_recording(device, recorded):
    table = recorded("ladder")
    counted = rungs.with_counts(table, device)
    assert list(counted["tile_tokens"]) == list(table["tile_tokens"])
    assert list(counted["tiles"]) == pytest.approx(list(table["tiles"]), rel=0.1)


def test_the_roofline_has_the_roof_that_limits_an_f32_kernel(predict, recorded):
    table = recorded("ladder")
    rows = rungs.rows_of("tiled_sorted", table)
    *_, both = rungs.rung_figures(predict(rows, rows["tiles"], rows["slots"]), table)
    points = [point for data in both.to_dict()["datasets"].values() for point in data if "roof" in point]
    roofs = pd.DataFrame(points).groupby("roof")["y"].max().to_dict()
    first = table.iloc[0]
    assert roofs == pytest.approx({"f32": first["float_tflop_per_s"], "matrix units": first["matrix_tflop_per_s"]})


def test_tile_fill(words):
    ids = np.array([[0, 1]] * 4 + [[0, 3]])  # loads of 5, 4, 0 and 1
    assert "3 of 4 experts and take 4 tiles, which are **62% full**" in words(rungs.tile_picture(ids, 4, 4, ""))


@pytest.mark.parametrize(
    ("experiment", "draw", "column", "value", "named"),
    [
        ("ladder", lambda table: rungs.all_rungs(table, 2), "variant", "naive", "**`naive`** is the fastest"),
        ("tile_grid", rungs.tuning, "default", True, "slices=4 row_split=4`** is the fastest"),
        ("formats", lambda table: quantization.trade_off(table, 0), "weights", "bf16", "**`bf16`** is the fastest"),
    ],
)
def test_the_winner_comes_from_the_right_rows(recorded, words, experiment, draw, column, value, named):
    table = recorded(experiment)
    table.loc[table[column] == value, ["time_us", "median_us"]] = 0.001
    assert named in words(draw(table))
    table.loc[table[column] == value, "status"] = "wrong"
    assert named not in words(draw(table))
    with pytest.raises(vklab.Unsupported, match=r"wrong.*too far off"):
        words(draw(table.assign(status="wrong", reason="too far off")))


def test_the_formats_recording_is_complete(recorded):
    wanted = {("vklab", name) for name in quantization.FORMATS}
    wanted |= {("ggml", name) for name in ("bf16", "q6_k", "q5_k", "q5_0", "q4_0")}
    for tokens in (1, 32, 512):
        rows = recorded("formats").query(f"tokens == {tokens} and status == 'ok'")
        assert set(zip(rows["engine"], rows["weights"], strict=True)) == wanted


def test_quantization_error_follows_the_bits_and_only_blocks_mind_outliers():
    normal, outliers = (
        quantization.quantization_errors(name).set_index("weights")["quantization_error"]
        for name in ("normal", "outliers")
    )
    assert normal["f32"] == 0
    assert normal["bf16"] / normal["f16"] == pytest.approx(2**3, rel=0.1)
    assert normal["q4_0"] / normal["q5_0"] == pytest.approx(2, rel=0.1)
    assert outliers["q8_0"] > 1.5 * normal["q8_0"]
    assert outliers["f16"] == pytest.approx(normal["f16"], rel=0.2)


def test_unbeaten_formats():
    rows = pd.DataFrame({"weights": [*"abcd"], "quantization_error": [0.3, 0, 0.1, 0.2], "time_us": [1, 9, 5, 6]})
    assert list(quantization.unbeaten(rows)["weights"]) == ["b", "c", "a"]
    assert list(quantization.unbeaten(rows.assign(time_us=[48.12, 90, 48.13, 60]))["weights"]) == ["b", "c"]


def test_experts_read_by_consecutive_tokens():
    trace = np.array([[[0, 1], [1, 0], [2, 3], [0, 2], [4, 5]]])
    assert [routing.mean_experts_read(trace, tokens) for tokens in (1, 2, 4)] == [2, 2.5, 4]


def test_the_lessons_zipf_pattern_reads_as_many_experts_as_that_of_a_sweep(recorded):
    swept = recorded("real_routing").query("routing == 'zipf' and tokens in (4, 8, 32)")
    ids = routing.zipf_ids(4096, experts=32, top_k=8)
    read = [routing.mean_experts_read(ids[None], tokens) for tokens in swept["tokens"]]
    assert read == pytest.approx(list(swept["active_experts"]), rel=0.1)


def test_routings_that_differ_at_one_token_set_the_noise(recorded, words):
    table = recorded("real_routing").assign(time_us=100.0, spread=np.nan)
    table.loc[(table["routing"] == "zipf") & (table["tokens"] == 32), "time_us"] = 125
    assert "1.25× slower" in words(routing.replayed(table))
    table.loc[(table["routing"] == "zipf") & (table["tokens"] == 1), "time_us"] = 150
    assert "slower" not in words(routing.replayed(table))


@pytest.mark.parametrize("batch", [0, 1, 2])
def test_the_formats_that_tie_are_named_and_the_table_agrees(recorded, batch):
    sentence, *_, table = quantization.trade_off(recorded("formats"), batch)
    named = re.findall(r"`(\w+)`", sentence.partition("for the fastest")[0])
    verdicts = table.set_index("format")[f"against {named[0]}"]
    assert len(named) > 1 and set(verdicts.index[verdicts == "a tie"]) == set(named[1:])


def test_an_outlier_is_given_in_words_and_does_not_flatten_the_chart(recorded):
    table = recorded("formats")
    _, chart, outlier, _ = quantization.trade_off(table, 0)
    times_us = [point["time_us"] for data in chart.to_dict()["datasets"].values() for point in data]
    second_slowest_us = table.query("tokens == 1")["time_us"].nlargest(2).iloc[1]
    assert max(times_us) == second_slowest_us
    assert "ggml" in outlier and "554 µs" in outlier and "bf16" in outlier


def test_a_busy_replay_gives_one_sentence_in_place_of_a_table(recorded):
    table = recorded("real_routing")
    table.loc[table["routing"] == "zipf", "time_us"] *= 2
    parts = list(routing.replayed(table))
    assert all(isinstance(part, str) for part in parts) and "No verdict" in parts[-1]
