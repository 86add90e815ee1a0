import ast

import numpy as np
import pandas as pd
import pytest
from lessons import cards, crossover, gathering, router
from lessons.drawing import invocation_grid
from lessons.gathering import trace_ballot

import vklab
from vklab.policies import find_crossover, rule_losses


def rows_drawn(chart):
    return pd.concat(map(pd.DataFrame, chart.to_dict()["datasets"].values()))


@pytest.mark.parametrize(("experts", "padding"), [(1, 15), (40, 24), (64, 0), (65, 63)])
def test_the_picture_of_the_lanes_counts_its_padding(experts, padding):
    chart, text = router.selection_round(experts, lanes=16, turn=3)
    cells = rows_drawn(chart)
    assert f"**{padding} are padding**" in text
    assert (cells["state"] == "padding").sum() == padding
    assert cells.loc[cells["state"] == "wins this round", "logit"].tolist() == [max(1, experts - 2)]


def test_the_published_prompt_gains_are_within_noise():
    gains = router.published_gains().set_index("test")
    assert gains.loc["pp512", "t"].round(1).tolist() == [1.9, 1.4]
    assert gains["is_noise"].groupby("test").agg(set).to_dict() == {"pp512": {True}, "tg128": {False}}


def test_a_saving_a_layer_becomes_a_gain(cell_with):
    cell = cell_with("01_router", "def gain_percent(")
    names = {"np": np}
    exec(cell.partition("\n\n\n")[0], names)
    gain_percent = names["gain_percent"]
    assert gain_percent(305.26, 6.407, 32) == pytest.approx(100 * (325.64 / 305.26 - 1), abs=0.01)
    assert gain_percent(512, 5000, 100, tokens=512) == pytest.approx(100)
    assert np.isnan(gain_percent(1000, 40, 32))


@pytest.mark.parametrize("size", [4, 8, 32, 128])
def test_the_trace_holds_the_prefix_counts(device, size):
    ids = np.random.default_rng(size).integers(-1, 3, (150, 2))
    trace, matches = trace_ballot(ids, 1, size, device), ids.ravel() == 1
    assert set(trace["status"]) == {"ok"}
    assert trace["vote"].tolist() == matches.tolist()
    assert trace["place"].tolist() == (np.cumsum(matches) - matches).tolist()
    assert trace["lane"].tolist() == [slot % size for slot in range(300)]
    assert trace["listed_at"].tolist() == np.where(matches, trace["place"], -1).tolist()
    first_lanes = trace.groupby(["round", "subgroup"])["place"].transform("first")
    assert (trace["earlier_rounds"] + trace["earlier_subgroups"]).equals(first_lanes)


def test_a_trace_of_no_match_and_of_bad_ids(device):
    assert trace_ballot([[0, 1]], 5, 8, device)["listed_at"].tolist() == [-1, -1]
    for ids in ([[2**32 + 1]], np.zeros((1025, 1), int), [[0.5]], [1, 2]):
        with pytest.raises(ValueError, match="ids"):
            trace_ballot(ids, 1, 8, device)


def test_where_vulkan_and_rocm_cross(words):
    assert "cross between 1024 and 2048" in words(gathering.vulkan_and_rocm(flash_attention=True))
    assert "do not cross" in words(gathering.vulkan_and_rocm(flash_attention=False))


def test_the_recording_has_every_target_and_says_that_nothing_ran():
    assert len(cards.targets()) == 8
    for name, target in cards.targets().items():
        note, table = cards.compiled(target, tokens=512, weights="q8_0")
        assert f"{name}: compiled, not run" in note
        chosen = table[table["its own choice"] == "✓"]
        engines = ["vklab", "ggml", "tiled_int8"]
        if target not in ("rx580", "rx6800", "iris-xe"):  # which have no matrix units
            engines.append("coopmat_int8")
        assert list(chosen["engine"]) == engines and chosen["spills"].iloc[0] == 0


def proposal_cells(matvec_us, experts=256, **columns):
    """The proposal departs from upstream's rule at 16 and 256 tokens, where the mat-mat takes 100 µs."""
    rows = {
        "tokens": [16, 256, 512] * 2,
        "time_us": [*matvec_us, 1, 100, 100, 100],
        "variant": ["matvec"] * 3 + ["coopmat"] * 3,
    }
    return find_crossover(pd.DataFrame(rows).assign(model="m", status="ok", top_k=8, experts=experts, **columns))


@pytest.mark.parametrize(
    ("matvec_us", "answer"),
    [((50, 80), "**yes"), ((50, 300), "**only in part"), ((100, 300), "**no."), ((99, 101), "**no verdict")],
)
def test_the_verdict_on_the_proposal_follows_the_data(matvec_us, answer):
    assert crossover.judge_proposal(proposal_cells(matvec_us)).startswith(answer)
    assert crossover.judge_proposal(proposal_cells(matvec_us, experts=64)).startswith("no answer")


def test_a_rule_without_a_return_is_refused():
    with pytest.raises(TypeError, match="'mine' returns nothing"):
        rule_losses(proposal_cells((50, 80)), {"mine": lambda tokens, experts, top_k: None})


def test_a_hang_is_reported_with_its_phase_and_never_drawn(recorded):
    table = recorded("first_run_costs").query("experts == 256")
    (text,) = crossover.startup_figures(table.assign(status="failed", reason="in pipeline creation: stopped"))
    assert "256 experts" in text and "in pipeline creation: stopped" in text


@pytest.mark.slow
def test_ids_in_eight_rows_get_ggmls_mat_vec_and_in_more_its_mat_mat():
    spec, ids = vklab.MoESpec(64, 2, 128, 64, "q8_0"), np.arange(32)
    for rows, kernel in {8: "mul_mat_vec_id", 16: "matmul_id"}.items():
        shape = {"top_k": 32 // rows, "routing": ids.reshape(rows, -1), "shared_input": False}
        steps = vklab.profile(spec, rows, op="mul_mat_id", engine="ggml", **shape)
        assert steps["pipeline"].iloc[-1].startswith(kernel)


def test_noisy_cells_give_no_ratio_and_no_score(words):
    cells = proposal_cells((59, 178), spread=0.8)
    assert "no verdict" in crossover.judge_proposal(cells)
    assert "×" not in crossover.judge_proposal(cells) + words(crossover.scores(rule_losses(cells)))


def test_a_noisy_cell_is_left_out_of_the_range_of_the_clear_ones():
    verdict = crossover.judge_proposal(proposal_cells((50, 178), spread=[0, 0.8, 0, 0, 0, 0]))
    assert "from 0.50× to **0.50×**" in verdict


def test_one_timing_of_each_dispatch_is_not_shown_as_the_worth_of_fusing(monkeypatch, defined_in, cell_with, words):
    steps = {"label": ["fused", "apart", "apart"], "pipeline": ["topk_moe", "soft_max", "argsort"]}
    busy = pd.DataFrame(steps).assign(status="ok", time_us=[2500.0, 50.0, 50.0])
    monkeypatch.setattr(vklab, "profile", lambda *arguments, **options: busy)
    monkeypatch.setattr(vklab, "Ggml", lambda **options: None)
    names = defined_in("01_router")
    exec(cell_with("01_router", "GGML_VK_DISABLE_FUSION"), names)
    parts = list(names["draw"](names["lesson"].device))
    assert all(isinstance(part, str) for part in parts) and "500" not in words(parts)
    assert "2 × dispatch" in words(parts)


def shown_by(cell, names):
    """The value of a cell's last expression."""
    *statements, last = ast.parse(cell).body
    exec(ast.unparse(statements), names)
    return eval(ast.unparse(last), names)


def test_the_recorded_ballots_have_every_size_of_the_slider(defined_in):
    traces = defined_in("02_subgroups_and_gathering")["ballot_traces"].recorded()
    assert set(traces["subgroup_size"]) == {4, 8, 16, 32, 64, 128} and set(traces["status"]) == {"ok"}


def test_the_ballot_can_be_seen_on_64_lanes(defined_in, cell_with):
    notebook = "02_subgroups_and_gathering"
    panel = shown_by(cell_with(notebook, "gathering.ballot_picture"), defined_in(notebook))
    panel.controls["size"].value = 64
    assert rows_drawn(panel.parts[1])["lane"].max() == 63


def test_the_old_rule_is_not_applied_to_the_readers_device(defined_in, cell_with):
    notebook = "02_subgroups_and_gathering"
    table = shown_by(cell_with(notebook, "TESTS = {"), defined_in(notebook))
    assert list(table.index) == ["NVIDIA", "RDNA", "GCN", "Intel"]
    assert list(table.loc["RDNA", ["first test", "the fix"]]) == ["✗ serial", "✓ ballot"]


def test_the_question_about_spills_stands_beside_a_table_that_has_them(defined_in, cell_with):
    notebook = "02_subgroups_and_gathering"
    _, table = shown_by(cell_with(notebook, "cards.compiled"), defined_in(notebook)).parts
    spills = table[table["engine"] == "vklab"].sort_values("subgroup")["spills"]
    assert spills.iloc[0] == 0 < spills.iloc[-1]
    assert not table.duplicated().any() and table.notna().all(axis=None)


def test_places_that_no_invocation_wrote_are_counted_and_not_drawn(device):
    places = np.array(device.empty((3, 4), np.uint32))
    with pytest.raises(ValueError, match="no invocation has written"):
        invocation_grid(places, "a device")
    places[0] = 0
    chart = invocation_grid(places, "a device").to_json()
    assert "4294967295" not in chart and "2 of 3 places were never written" in chart
