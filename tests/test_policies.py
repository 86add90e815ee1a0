from dataclasses import replace

import pandas as pd
import pytest

from vklab.policies import BALLOT_RULES, MATVEC_RULES, PROFILES, ROUTER_RULES, find_crossover, rule_losses


def test_the_old_router_rule_fuses_only_powers_of_two():
    fused = [experts for experts in range(1, 1025) if ROUTER_RULES["power of two"](experts) == "fused"]
    assert fused == [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
    assert [rule(40) for rule in ROUTER_RULES.values()] == ["chain", "fused"]


@pytest.mark.parametrize(
    ("device", "faulty", "fixed"),
    [
        (PROFILES["NVIDIA"], "min ≤ 16 (min is 32)", ""),
        (PROFILES["RDNA"], "min ≤ 16 (min is 32)", ""),
        (PROFILES["GCN"], "min ≤ 16 (min is 64)", ""),
        (PROFILES["Intel"], "", ""),
        (PROFILES["lavapipe"], "max ≥ 16 (max is 8)", "max ≥ 16 (max is 8)"),
        (PROFILES["no size control"], "", ""),
        (replace(PROFILES["Intel"], min_subgroup_size=16, max_subgroup_size=16), "", ""),
        (replace(PROFILES["no size control"], subgroup_size=8), "size ≥ 16 (size is 8)", "size ≥ 16 (size is 8)"),
        (replace(PROFILES["RDNA"], subgroup_ballot=False), "ballot support", "ballot support"),
    ],
)
def test_the_ballot_rules_name_the_condition_that_fails(device, faulty, fixed):
    assert (BALLOT_RULES["faulty"](device), BALLOT_RULES["fixed"](device)) == (faulty, fixed)


@pytest.mark.parametrize(
    ("rule", "experts", "most_tokens"),
    [
        ("upstream", 256, 8),
        ("many experts", 64, 8),
        ("many experts", 65, 256),
        ("few pairs", 40, 10),
        ("few pairs", 256, 64),
        ("few pairs", 512, 64),
    ],
)
def test_where_each_rule_leaves_the_matvec(rule, experts, most_tokens):
    assert [tokens for tokens in range(1, 600) if MATVEC_RULES[rule](tokens, experts, 8)] == [
        *range(1, most_tokens + 1)
    ]


def sweep(times, **columns):
    rows = [
        {"tokens": tokens, "variant": variant, "time_us": time_us}
        for tokens, pair in times.items()
        for variant, time_us in zip(("matvec", "tiled_sorted"), pair, strict=True)
    ]
    return pd.DataFrame(rows).assign(**{"model": "m", "experts": 256, "top_k": 8, "status": "ok"} | columns)


TIMES = {1: (10, 50), 8: (60, 40), 16: (50, 100), 64: (300, 100), 256: (1200, 200)}


def test_the_crossover_is_where_matmat_wins_for_good():
    cells = find_crossover(pd.concat([sweep(TIMES), sweep({1: (1, 2)}, device="other")]))
    assert cells["winner"].tolist() == ["mat-vec", "mat-mat", "mat-vec", "mat-mat", "mat-mat", "mat-vec"]
    assert cells["speedup"].tolist() == pytest.approx([5, 1.5, 2, 3, 6, 2])
    assert cells["crossover_tokens"].fillna(-1).tolist() == [64] * 5 + [-1]


def test_a_wrong_result_never_wins():
    table = sweep(TIMES)
    table.loc[0, "status"] = "wrong"
    assert find_crossover(table)["tokens"].tolist() == [8, 16, 64, 256]
    with pytest.raises(ValueError, match="no batch with both"):
        find_crossover(table[:2])


def test_what_each_rule_loses():
    losses = rule_losses(find_crossover(sweep(TIMES))).groupby("rule")["loss"].agg(list)
    assert losses["upstream"] == pytest.approx([1, 1.5, 2, 1, 1])
    assert losses["many experts"] == pytest.approx([1, 1.5, 1, 3, 6])
    assert losses["few pairs"] == pytest.approx([1, 1.5, 1, 3, 1])


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="results must be a DataFrame"):
        find_crossover("results.csv")
    with pytest.raises(TypeError, match="cells must be"):
        rule_losses(sweep(TIMES))
    with pytest.raises(TypeError, match="rules must"):
        rule_losses(find_crossover(sweep(TIMES)), {"mine": 8})
