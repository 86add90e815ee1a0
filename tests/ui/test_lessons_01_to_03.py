import itertools

import numpy as np
import pandas as pd
import pytest

import vklab
from vklab.bench.child import Child, ChildError
from vklab.errors import Unsupported
from vklab.gpu.shader import shader_hash
from vklab.policies import find_crossover
from vklab.ui.lessons import crossover, first_run, gathering, router
from vklab.ui.lessons.experiments import load_recording
from vklab.ui.lessons.gathering import trace_ballot
from vklab.ui.lessons.source import LIVE, RECORDED, Panel, Source


def text(panel):
    return " ".join(part for part in panel.parts if isinstance(part, str))


def test_the_switch_labels_its_figures_and_measures_once(device):
    runs = []

    def unrecorded(device):
        runs.append(device)
        return pd.DataFrame({"value": [7]})

    source = Source(device=device)
    panel = source.panel(lambda table: [f"value {table['value'][0]}"], unrecorded)
    assert device.capabilities.label in text(panel) and "value 7" in text(panel)
    source.value = RECORDED
    assert "h100-unrecorded.csv is missing" in text(panel) and "value 7" not in text(panel)
    source.value = LIVE
    assert "value 7" in text(panel) and runs == [device]


def test_a_mistake_in_one_panel_does_not_hold_up_the_others(device):
    source, live = Source(device=device), pd.DataFrame({"device": ["here"]})
    with pytest.raises(NameError):
        source.show(lambda table: [typo], live, "ladder")  # noqa: F821
    fragile = source.show(lambda table: [f"{1 / (len(table) == 1)}"], live, "ladder")
    sound = source.show(lambda table: [f"{len(table)} rows"], live, "ladder")
    source.value = RECORDED
    assert text(fragile) == "**This failed:** ZeroDivisionError: division by zero" and "recorded on" in text(sound)
    source.value = LIVE
    assert "1.0" in text(fragile) and "1 rows" in text(sound) and "recorded" not in text(sound)


def test_a_rule_without_a_return_is_refused():
    with pytest.raises(TypeError, match="'mine' returns nothing"):
        crossover.winner_map(Source(RECORDED), {"mine": lambda tokens, experts, top_k: None})


def test_a_recording_from_other_shaders_says_so(tmp_path):
    for shaders, label in {
        shader_hash(): "recorded on a card",
        "abc": "recorded on a card, with earlier shaders",
    }.items():
        (tmp_path / "a.csv").write_text(f"device,shader_hash\na card,{shaders}\n")
        assert load_recording(tmp_path / "a.csv")["device"].tolist() == [label]


def test_a_panel_keeps_what_came_before_an_obstacle_and_shows_text_as_text():
    def draw():
        yield "**a** <b>"
        raise Unsupported("no such thing")

    assert [view.value for view in Panel(draw).children[-1].children] == [
        "<p><b>a</b> &lt;b&gt;</p>",
        "<p>no such thing</p>",
    ]


@pytest.mark.parametrize("size", [4, 8, 32, 128])
def test_the_trace_holds_the_prefix_counts(device, size):
    ids = np.random.default_rng(size).integers(-1, 3, (150, 2))
    trace, matches = trace_ballot(ids, 1, size, device), ids.ravel() == 1
    assert set(trace["status"]) == {"ok"}
    assert trace["vote"].tolist() == matches.tolist()
    assert trace["place"].tolist() == (np.cumsum(matches) - matches).tolist()
    assert trace["lane"].tolist() == [pair % size for pair in range(300)]
    assert trace["listed_at"].tolist() == np.where(matches, trace["place"], -1).tolist()
    first_lanes = trace.groupby(["round", "subgroup"])["place"].transform("first")
    assert (trace["earlier_rounds"] + trace["earlier_subgroups"]).equals(first_lanes)


def test_a_trace_of_no_match_and_of_bad_ids(device):
    assert trace_ballot([[0, 1]], 5, 8, device)["listed_at"].tolist() == [-1, -1]
    for ids in ([[2**32 + 1]], np.zeros((1025, 1), int)):
        with pytest.raises(ValueError, match="ids"):
            trace_ballot(ids, 1, 8, device)


@pytest.mark.parametrize(("experts", "padding"), [(1, 15), (40, 24), (64, 0), (65, 63)])
def test_the_picture_of_the_lanes_counts_its_padding(device, experts, padding):
    panel = router.selection_rounds(Source(device=device))
    panel.children[1].children[0].value = experts
    cells = pd.DataFrame(*panel.parts[0].to_dict()["datasets"].values())
    assert f"**{padding} are padding**" in text(panel)
    assert (cells["state"] == "padding").sum() == padding
    assert cells.loc[cells["state"] == "wins this round", "logit"].tolist() == [max(1, experts - 2)]


def test_the_published_prompt_gains_are_within_noise():
    gains = router.published_gains().set_index("test")
    assert gains.loc["pp512", "t"].round(1).tolist() == [1.9, 1.4]
    assert gains["noise"].groupby("test").agg(set).to_dict() == {"pp512": {True}, "tg128": {False}}


def test_a_saving_a_layer_becomes_a_gain():
    assert router.predicted_gain(305.26, 6.407, 32) == pytest.approx(100 * (325.64 / 305.26 - 1), abs=0.01)
    assert router.predicted_gain(512, 5000, 100, tokens=512) == pytest.approx(100)
    assert np.isnan(router.predicted_gain(1000, 40, 32))


def test_where_vulkan_and_rocm_cross():
    panel = gathering.vulkan_and_rocm()
    assert "cross between 1024 and 2048" in text(panel)
    panel.children[1].children[0].value = 0
    assert "do not cross" in text(panel)


@pytest.mark.parametrize(
    ("matvec_us", "answer"),
    [((50, 80), "**yes"), ((50, 300), "**only in part"), ((100, 300), "**no."), ((99, 101), "**it makes no")],
)
def test_the_verdict_on_the_proposal_follows_the_data(matvec_us, answer):
    rows = {"tokens": [16, 256, 512] * 2, "time_us": [*matvec_us, 1, 100, 100, 100]}
    table = pd.DataFrame(rows).assign(variant=["matvec"] * 3 + ["coopmat"] * 3, model="m", status="ok", top_k=8)
    assert crossover.judge_proposal(find_crossover(table.assign(experts=256))).startswith(answer)
    assert crossover.judge_proposal(find_crossover(table.assign(experts=64))).startswith("no answer")


def test_a_hang_is_reported_with_its_phase_and_never_drawn(device, monkeypatch):
    class Hanging(Child):
        def __init__(self, *arguments, **options):
            pass

        def close(self):
            pass

        def call(self, method, phase, timeout_s):
            if phase == "pipeline creation":
                raise ChildError("stopped")
            return 1.0

    monkeypatch.setattr(first_run, "Child", Hanging)
    panel = crossover.first_run(Source(device=device))
    assert "With 256 experts it went wrong:** in pipeline creation: stopped" in text(panel)
    assert all(isinstance(part, str) for part in panel.parts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        *(router.dispatches, router.saw_tooth, router.against_published, router.your_model),
        *(gathering.ballot_steps, gathering.race),
        *(crossover.winner_map, crossover.proposal, crossover.cliff, crossover.first_run),
    ],
    ids=lambda make: make.__name__,
)
def test_every_setting_draws_from_the_recordings(make):
    source = Source(RECORDED)
    panel = make(source)
    controls = [each for each in panel.children[1].children if hasattr(each, "options") and each is not source]
    for indices in itertools.product(*(range(len(each.options)) for each in controls)):
        for control, index in zip(controls, indices, strict=True):
            control.index = index
        assert "H100" in text(panel) and "is missing" not in text(panel) and "This failed" not in text(panel)
        assert len(panel.parts) > 1 and " nan" not in text(panel)
        for part in panel.parts:
            if not isinstance(part, str | pd.DataFrame):
                assert "recorded on" in str(part.to_dict()["title"])


@pytest.mark.slow
def test_ids_in_eight_rows_get_ggmls_mat_vec_and_in_more_its_mat_mat():
    spec, ids = vklab.MoESpec(64, 2, 128, 64, "q8_0"), np.arange(32)
    for rows, kernel in {8: "mul_mat_vec_id", 16: "matmul_id"}.items():
        shape = {"top_k": 32 // rows, "routing": ids.reshape(rows, -1), "shared_input": False}
        steps = vklab.profile(spec, rows, op="mul_mat_id", engine="ggml", **shape)
        assert steps["pipeline"].iloc[-1].startswith(kernel)


def test_the_gather_race_is_between_kernels_that_differ_in_nothing_else():
    assert gathering.GATHERERS == ["tiled_serial", "tiled_ballot", "tiled_counted", "tiled_sorted"]
