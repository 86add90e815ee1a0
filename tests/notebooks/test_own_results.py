"""Notebook 09's charts of a user's files."""

from lessons import own_results

import vklab


def test_a_users_results_are_charted_beside_the_h100s_on_vulkan(tmp_path, recorded):
    vklab.save_results(recorded("caches").query("cache == 'cold'").assign(device="my card"), tmp_path / "mine.csv")
    chart = own_results.beside_h100(tmp_path / "mine.csv")
    assert chart.to_dict()["title"]["subtitle"] == ["my card", "NVIDIA H100 80GB HBM3, recorded"]
    assert "ggml" in chart.to_json() and "cuda" not in chart.to_json()
