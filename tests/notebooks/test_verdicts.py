"""One rule for ties and noise stands behind every verdict."""

import pandas as pd
import pytest
from lessons import crossover, gathering, quantization, router
from lessons.verdicts import against, fastest, twice

from vklab.paths import DATA
from vklab.policies import find_crossover, rule_losses


@pytest.mark.parametrize(
    ("time_us", "spread", "verdict"),
    [
        (50, 0, "2.00× faster"),
        (150, 0, "1.50× slower"),
        (109, 0, "a tie"),
        (111, 0, "1.11× slower"),
        (120, 0.46, "a tie"),
        (1200, 0.6, "too noisy to tell"),
    ],
)
def test_a_tie_or_noise_is_no_verdict(time_us, spread, verdict):
    assert against(pd.Series({"time_us": time_us, "spread": spread}), pd.Series({"time_us": 100})) == verdict


@pytest.mark.parametrize(
    ("times", "spread", "verdict"),
    [
        ([48.12, 48.13, 90], 0, "`a` and `b` tie for the fastest"),
        ([100, 102, 115], 0.46, "`a`, `b` and `c` tie for the fastest"),
        ([90, 48, 60], 0, "**`b`** is the fastest"),
        ([90, 48, 60], 0.7, "the fastest is too noisy to tell"),
    ],
)
def test_the_fastest_is_named_only_if_it_beats_all_others(times, spread, verdict):
    assert fastest(pd.DataFrame({"variant": [*"abc"], "time_us": times, "spread": spread, "status": "ok"})) == verdict


def test_a_busy_spell_in_one_pass_is_no_verdict():
    def run(*times, **columns):
        return pd.DataFrame({"weights": ["f16", "q4_0"], "time_us": times, "spread": 0.01, "status": "ok"} | columns)

    def best_of(passes):
        return twice(iter(passes).__next__)

    assert fastest(best_of([run(1200, 100), run(700, 101)]), "weights") == "the fastest is too noisy to tell"
    assert fastest(best_of([run(200, 100), run(205, 101)]), "weights") == "**`q4_0`** is the fastest"
    both = best_of([run(205, 100, status="ok"), run(200, None, status=["ok", "wrong"])])
    assert both["status"].tolist() == ["ok", "wrong"] and both["time_us"][0] == 200


def test_the_recorded_crossover_moves_with_the_expert_count(recorded):
    cells = find_crossover(recorded("crossover_map").query("family == 'tuned'"))
    assert cells.groupby("experts")["crossover_tokens"].first().tolist() == [8, 8, 16, 16, 16]
    assert not cells.query("speedup < 1.1")["clear"].any()


def test_no_lesson_names_a_winner_among_equal_times(recorded):
    def level(experiment):
        table = recorded(experiment)
        times = 100 + table.index / len(table)
        return table.assign(time_us=times, median_us=times)

    race, _ = gathering.along_one_axis(level("gather_race"), "tokens", "max")
    assert all("tie for the fastest" in line for line in gathering.winners(race, "tokens"))
    assert "tie for the fastest" in next(quantization.trade_off(level("formats"), 1))
    assert router.saving_us(level("router_times")) == 0
    cells = find_crossover(level("crossover_map"))
    (sentence,) = crossover.scores(rule_losses(cells))
    assert "No rule can be scored" in sentence
    assert crossover.judge_proposal(cells).startswith("**no verdict")


def test_published_figures_tell_the_lessons_story():
    router = pd.read_csv(DATA / "published-router.csv")
    speeds = router.query("test == 'tg128'").pivot(index="device", columns="side", values="tokens_per_s")
    saved_us_per_layer = (1e6 / speeds["before"] - 1e6 / speeds["after"]) / 32
    assert list(saved_us_per_layer.round()) == [6, 9]
    backends = pd.read_csv(DATA / "published-vulkan-rocm.csv")
    speeds = backends.pivot(index=["flash_attn", "test"], columns="backend", values="tokens_per_s")
    assert list(speeds.query("Vulkan > ROCm").index) == [(0, "tg128"), (1, "pp2048"), (1, "pp4096"), (1, "tg128")]
