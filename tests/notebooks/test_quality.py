"""Lesson 07's figures and verdicts. tests/pytorch/test_lesson.py has the cells that need transformers."""

import pandas as pd
import pytest
from lessons import quality

import vklab


def windows(weights, top_k, kls):
    setting = {"model": "m", "weights": weights, "top_k": top_k, "computed_by": "hand", "same_top": 1}
    return pd.DataFrame(setting | {"window": [0, 1], "tokens": [30, 10], "loss": [1, 3], "kl": kls})


def test_windows_count_by_their_tokens():
    row = quality.summary(windows("q4_0", 8, [0.1, 0.5])).iloc[0]
    assert (row["perplexity"], row["kl"]) == pytest.approx((4.48169, 0.2))


@pytest.mark.parametrize(
    ("changes", "kls", "verdict"),
    [
        ({}, [0.1, 0.1], "q4_0, k = 8"),
        ({}, [0.01, 0.3], ""),  # less on the whole, but not in every window
        ({"time_us": 97}, [0.1, 0.1], ""),  # a tie
        ({"spread": 0.9}, [0.1, 0.1], ""),
        ({"status": "wrong"}, [0.1, 0.1], ""),
    ],
)
def test_a_setting_is_beaten_only_by_one_that_is_clearly_better_in_both(changes, kls, verdict):
    usual = dict(model="m", experts=32, d_model=64, d_ff=64, tokens=1, status="ok", spread=0.01)
    slow = usual | {"weights": "bf16", "top_k": 4, "time_us": 100}
    fast = usual | {"weights": "q4_0", "top_k": 8, "time_us": 50} | changes
    table = pd.concat([windows("bf16", 4, [0.2, 0.2]), windows("q4_0", 8, kls)])
    *_, verdicts = quality.trade(pd.DataFrame([slow, fast]), table, batch=0)
    assert verdicts["beaten by"].tolist()[0] == verdict


def test_the_recordings_cover_the_lessons_grid(defined_in, recorded, words):
    names = defined_in("07_quality")
    grid = [(weights, top_k) for weights in names["FORMATS"] for top_k in names["TOP_KS"]]
    table = quality.recorded()
    assert quality.summary(table).set_index(["weights", "top_k"]).index.tolist() == grid
    assert "2,044 predicted tokens, computed by **torch" in words(quality.losses(table))
    words(quality.per_byte(table, vklab.preset("granite-1b")))
    for batch in (0, 1):
        parts = list(quality.trade(recorded("k_and_format"), table, batch))
        assert len(parts[-1]) == len(grid) and "random weights" in words(parts)


def test_the_answers_quote_the_recording(cell_with):
    kl = quality.summary(quality.recorded()).set_index(["weights", "top_k"])["kl"]
    quoted = {
        "both about halve": [("q8_0", 8), ("bf16", 4), ("q3_k", 8)],
        "## Loss against bytes": [("q4_k", 6), ("q3_k", 8), ("q4_k", 8)],
    }
    for question, settings in quoted.items():
        assert all(f"{kl[setting]:#.2g}" in cell_with("07_quality", question) for setting in settings)
