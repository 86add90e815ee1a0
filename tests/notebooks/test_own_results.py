"""Notebook 09's charts of a user's files."""

import pandas as pd
import pytest
from lessons import own_results

import vklab


def test_a_users_results_are_charted_beside_the_h100s_on_vulkan(tmp_path, recorded):
    vklab.save_results(recorded("caches").query("cache == 'cold'").assign(device="my card"), tmp_path / "mine.csv")
    chart = own_results.beside_h100(tmp_path / "mine.csv")
    assert chart.to_dict()["title"]["subtitle"] == ["my card", "NVIDIA H100 80GB HBM3, recorded"]
    assert "ggml" in chart.to_json() and "cuda" not in chart.to_json()


def curves_of(tmp_path, recorded, rows):
    """Save rows of (tokens, variant, tokens_per_s), chart the file, and return each curve's points."""
    usual = recorded("caches").iloc[0].drop(["cache", "slowest_pass_us"]).to_dict()
    table = pd.DataFrame(
        usual | {"tokens": tokens, "variant": variant, "tokens_per_s": speed, "point_id": f"hash{number}"}
        for number, (tokens, variant, speed) in enumerate(rows)
    )
    vklab.save_results(table, tmp_path / "results.csv")
    chart = own_results.by_device(vklab.load_results(tmp_path / "results.csv"))
    (points,) = chart.to_dict()["datasets"].values()
    return {name: sorted(curve["y"]) for name, curve in pd.DataFrame(points).groupby("curve")}


@pytest.mark.parametrize(
    ("again", "later"),
    [
        ([(1, "matvec", 11.0), (4, "matvec", 21.0)], [11, 21]),
        ([(4, "matvec", 21.0)], [10, 21]),
        ([(4, "tiled_sorted", 21.0)], [10, 21]),
        ([(4, "matvec", 21.0), (4, "matvec", 22.0)], [10, 22]),
    ],
)
def test_points_that_were_measured_again_make_an_earlier_and_a_later_curve(tmp_path, recorded, again, later):
    rows = [(1, "matvec", 10.0), (4, "matvec", 20.0), *again]
    assert curves_of(tmp_path, recorded, rows) == {"earlier": [10, 20], "later": later}


def test_rival_variants_are_not_taken_for_two_runs(tmp_path, recorded):
    rows = [(1, "naive", 5.0), (1, "matvec", 10.0), (4, "naive", 6.0), (4, "matvec", 20.0)]
    assert curves_of(tmp_path, recorded, rows) == {"naive": [5, 6], "matvec": [10, 20]}
