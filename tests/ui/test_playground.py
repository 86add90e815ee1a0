import gc
import queue
import threading
import time
from contextlib import closing
from dataclasses import replace
from itertools import product

import ipywidgets
import psutil
import pytest

from vklab.bench.limits import Limits
from vklab.bench.measure import Result
from vklab.gpu.binding import live_objects
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.names import VARIANTS
from vklab.moe.presets import PRESETS
from vklab.ui import Playground
from vklab.ui.playground import figures, panels, remote
from vklab.ui.playground.controls import EXPERT_COUNTS, Controls, subgroup_options
from vklab.ui.playground.settings import PEER, Budget, Settings, formats_for, scale_down
from vklab.ui.playground.survey import Survey
from vklab.ui.playground.worker import Worker

PATIENCE_S = 120


@pytest.fixture
def settings(device):
    return Settings(device, "granite-1b", "q8_0", "uniform", 32, 8, 2, device.capabilities.subgroup_size, True)


def made_up(settings, job, time_us, **changes):
    row = settings.point(*job).columns() | dict(variant=job[0], status="ok", reason="", error=1e-7, tolerance=1e-5)
    row |= dict(time_us=time_us, tokens_per_s=1e6 * job[1] / time_us, gb_per_s=1.0, tflop_per_s=0.01, device="made up")
    return Result(row | changes)


def surveyed(settings, result_of):
    survey = Survey(settings, limits=Limits(2.0, {64: 100.0}, 10.0, 0.0))
    while jobs := survey.jobs():
        survey = survey.with_result(jobs[0], result_of(jobs[0]))
    return survey


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("kind", ["cpu", "discrete"])
def test_every_choice_of_model_format_and_experts_is_scaled_into_the_budget(kind):
    budget = Budget.of(Capabilities("any", kind=kind))
    for model, full in PRESETS.items():
        for weights in formats_for(model):
            spec = scale_down(replace(full, weights=weights, experts=EXPERT_COUNTS[-1]), budget)
            assert spec.experts * spec.expert_bytes <= budget.layer_bytes or spec.d_model == spec.d_ff == 256
            assert spec.d_model <= full.d_model and spec.d_ff <= full.d_ff


@pytest.mark.parametrize("model", ["granite-3b", "gpt-oss-20b", "qwen3.6-35b"])
def test_a_gpu_runs_these_at_full_size(model):
    assert scale_down(PRESETS[model], Budget.of(Capabilities("any"))) == PRESETS[model]


def test_scaling_and_emulation_are_announced(settings):
    note = panels.layer_note(Survey(replace(settings, model="deepseek-v3", subgroup_size=128)))
    assert "deepseek-v3 is really 7168 × 2048" in note and "shared experts are left out" in note
    assert "no evidence about such hardware" in note


def test_controls_follow_each_other_and_report_once(device):
    seen = []
    controls = Controls(device, lambda: seen.append(controls.settings()))
    controls.model.value = "gpt-oss-20b"
    controls.experts.value = 2
    assert [(each.weights, each.experts, each.top_k) for each in seen] == [("mxfp4", 32, 4), ("mxfp4", 2, 2)]
    assert "q4_k" not in controls.weights.options  # 2880 is no multiple of 256


def test_subgroup_sizes_are_labelled_and_impossible_ones_left_out():
    assert [label for label, _ in subgroup_options(Capabilities("any"))[2:5]] == [
        "16 clustered",
        "32 native",
        "64 emulated",
    ]
    assert [size for _, size in subgroup_options(Capabilities("any", subgroup_clustered=False))] == [32, 64, 128]


def test_the_current_point_comes_first_and_the_peer_last(settings):
    order, batches = list(surveyed(settings, lambda job: made_up(settings, job, 10)).results), settings.budget.batches
    assert order[0] == (settings.plan.variant, 2)
    assert order[-len(batches) :] == [(PEER, tokens) for tokens in batches]
    assert len(order) == len(VARIANTS) * len(batches)
    assert PEER not in dict(Survey(replace(settings, with_peer=False)).jobs())


def test_a_slow_kernel_is_cut_off_visibly(settings):
    slow_us = settings.budget.run_us / 7
    survey = surveyed(settings, lambda job: made_up(settings, job, slow_us * job[1] if job[0] == "naive" else 10))
    assert sorted(tokens for kernel, tokens in survey.results if kernel == "naive") == [1, 2, 4]
    assert survey.cut_off[["kernel", "tokens"]].values.tolist() == [["naive", 4]]
    assert "✕ cut off" in figures.throughput(survey, None).to_dict()["title"]["subtitle"][1]
    assert "too slow to go on" in panels.kernels(survey.moved_to(replace(settings, tokens=64)))


def test_a_wrong_point_fails_and_has_no_speed(settings):
    survey = surveyed(settings, lambda job: made_up(settings, job, 10, status="wrong", reason="<far> off"))
    headline = panels.headline(survey, None)
    assert "FAIL" in headline and "&lt;far&gt; off" in headline and "tokens/s" not in headline
    assert not any(figures.throughput(survey, survey).to_dict()["datasets"].values())
    assert "FAIL" in figures.details(survey)["errors"].to_json()


def test_only_a_move_of_the_batch_keeps_the_curves(settings):
    survey = surveyed(settings, lambda job: made_up(settings, job, 10))
    assert survey.moved_to(replace(settings, tokens=16, with_peer=False)).jobs() == []
    for change in ({"experts": 16}, {"top_k": 2}, {"subgroup_size": 128}, {"routing": "hot"}, {"weights": "f16"}):
        assert survey.moved_to(replace(settings, **change)).results == {}


def test_the_headline_compares_with_the_floor_and_the_pin(settings):
    survey = surveyed(settings, lambda job: made_up(settings, job, 10))
    headline = panels.headline(survey, surveyed(settings, lambda job: made_up(settings, job, 5)))
    assert "0.50×</b>pinned" in headline
    floor_us = survey.limits.floor_us("layer", 10_000, 100_000)
    assert f"{10 / floor_us:.1f}×</b>the floor" in headline


def test_a_missing_peer_says_how_to_get_it(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("VKLAB_GGML_DIR", str(tmp_path))
    with closing(remote.Remote(settings.device, lambda: False)) as child:
        result = child.call("measure", settings.point(PEER, 1))
    assert "conda-forge" in panels.kernels(Survey(settings).with_result((PEER, 1), result))


def test_a_call_that_is_superseded_ends_its_process(settings):
    superseded = threading.Event()
    with closing(remote.Remote(settings.device, superseded.is_set)) as child:
        assert child.call("measure", settings.point("matvec", 1)).row["status"] == "ok"
        process = child._child
        superseded.set()
        with pytest.raises(remote.Superseded):
            child.call("measure", settings.point("naive", 16_384))
        assert not process.alive and not child.ready


def test_the_newest_settings_win_and_an_impossible_one_is_explained(settings):
    reports, held = queue.Queue(), threading.Event()

    def report(progress):
        reports.put(progress)
        held.wait(PATIENCE_S)

    with closing(Worker(replace(settings, model="deepseek-v3", experts=4, top_k=2), report)) as worker:
        assert "experts must divide into 8 groups" in reports.get(timeout=PATIENCE_S).problem
        for top_k in range(1, 6):
            worker.request(replace(settings, top_k=top_k))
        held.set()
        first, second = (reports.get(timeout=PATIENCE_S).survey for _ in range(2))
    assert first.settings.top_k == 5
    assert (second.current.row["status"], second.current.ids.shape) == ("ok", (2, 5))


def census():
    gc.collect()
    return (
        +live_objects,
        threading.active_count(),
        len(ipywidgets.widgets.widget._instances),
        len(psutil.Process().children()),
    )


def resident_mib():
    return psutil.Process().memory_info().rss / 2**20


def run_cell(device):
    playground = Playground(device)
    until(lambda: len(playground.results))
    assert playground.results["status"][0] == "ok"
    return playground


@pytest.mark.parametrize("runs", [2, pytest.param(100, marks=pytest.mark.slow)])
def test_running_the_cell_again_leaks_nothing(device, runs):
    run_cell(device).close()
    before, memory = census(), resident_mib()
    outputs = [run_cell(device) for _ in range(runs)]  # as IPython's Out keeps them
    outputs[-1].close()
    assert census() == before
    print(f"grew by {resident_mib() - memory:.0f} MiB")
    assert resident_mib() < memory + 100


@pytest.mark.slow
def test_a_thousand_moves_leak_nothing(device):
    def play(rounds):
        playground = run_cell(device)
        controls = playground._controls
        for _ in range(rounds):
            for experts, top_k, tokens in product((16, 32), (2, 3, 4, 6, 8), (1, 2, 4, 8, 16)):
                controls.experts.value, controls.top_k.value, controls.tokens.value = experts, top_k, tokens
                time.sleep(0.04)
            until(lambda: (playground.results[["experts", "top_k", "tokens"]] == (32, 8, 16)).all(axis=1).any())
        playground.close()
        device.pipeline.cache_clear()  # it keeps up to 256, and which depends on where the moves fell
        return census(), resident_mib()

    before, memory = play(2)
    after, memory_after = play(20)
    print(f"grew by {memory_after - memory:.0f} MiB")
    assert after == before and memory_after < memory + 100
