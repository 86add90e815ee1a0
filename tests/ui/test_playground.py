import copy
import gc
import gzip
import json
import queue
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import product, takewhile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import ipywidgets
import psutil
import pytest

import vklab
from tests.helpers import read_shader
from vklab.bench.child import ChildError
from vklab.gpu.binding import live_objects
from vklab.kernels.names import USER_SHADERS
from vklab.moe.presets import PRESETS
from vklab.results.row import Row, Status
from vklab.ui import Playground
from vklab.ui.playground import figures, recording, static, texts, worker
from vklab.ui.playground.controls import Controls
from vklab.ui.playground.meter import Meter, kernels, live_origin
from vklab.ui.playground.settings import PLAN, Budget, Cell, Round, View, formats_for
from vklab.ui.playground.survey import Survey
from vklab.ui.workbench import add_shader

PATIENCE_S = 120
PEER = "ggml"
H100 = recording.recordings()[recording.H100]
GPU = Budget.of("discrete", 24 << 30)


@pytest.fixture
def view(device):
    origin = live_origin(device)
    cell = Cell("granite-3b", "q8_0", "uniform", 8, 2, 2, origin.native_size)
    return View(origin, cell, kernels(origin), (PEER, "matvec", "tiled_sorted"))


def moved(view, **changes):
    return replace(view, cell=view.cell._replace(**changes))


def made_up(cell, kernel, time_us=10.0, **changes):
    row = cell._asdict() | dict(engine=PEER if kernel == PEER else PLAN, variant="matvec" if kernel == PLAN else kernel)
    row |= dict(status="ok", error=1e-7, tolerance=1e-5, over_floor=2.0, spread=0.0)
    row |= dict(time_us=time_us, median_us=time_us, tokens_per_s=1e6 * cell.tokens / time_us)
    return Row.from_columns(row | changes)


def surveyed(view, row_of=made_up, log=None):
    survey = Survey.of(view)
    while survey.jobs:
        cell, names = survey.jobs[0]
        survey = survey.with_round(cell, Round({name: row_of(cell, name) for name in names}))
        if log is not None:
            log.append((cell, names))
    return survey


def records(chart, column):
    return [row for rows in chart.to_dict()["datasets"].values() for row in rows if column in row]


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_models_widths_on_a_cpu_hold_for_every_format():
    budget = Budget.of("cpu", 1 << 30)
    for model in PRESETS:
        small = budget.scaled(model)
        assert small.experts * small.expert_bytes <= budget.layer_bytes or small.d_model == small.d_ff == 256
        specs = [budget.spec(Cell(model, weights, "uniform", 16, 1, 1, 32)) for weights in formats_for(model)]
        assert {(spec.d_model, spec.d_ff) for spec in specs} == {(small.d_model, small.d_ff)}


def test_a_gpu_runs_these_at_full_size_and_refuses_what_is_far_larger():
    assert all(GPU.scaled(model) == PRESETS[model] for model in ("granite-3b", "gpt-oss-20b", "qwen3.6-35b"))
    with pytest.raises(ValueError, match=r"6,144 MiB.* 2,048"):
        GPU.spec(Cell("qwen3.6-35b", "f32", "uniform", 512, 8, 1, 32))


def test_scaling_emulation_and_noise_are_announced(view):
    view = moved(view, model="deepseek-v3", subgroup_size=128)
    notes = texts.notes(surveyed(view), None)
    assert "7168 × 2048" in notes and "shared experts" in notes
    assert "no evidence" in notes and "noisy" not in notes
    noisy = surveyed(view, lambda cell, name: made_up(cell, name, median_us=15.0))
    assert re.search("noisy.*50%", texts.notes(noisy, None))


def test_controls_follow_each_other_and_report_once(device):
    seen = []
    controls = Controls(device, lambda: seen.append(controls.view()))
    controls.cell["model"].value = "gpt-oss-20b"
    controls.cell["experts"].value = 2
    controls.x.value = "experts"
    controls.all.click()
    assert [(each.cell.weights, *each.cell[3:5]) for each in seen[:2]] == [("mxfp4", 32, 4), ("mxfp4", 2, 2)]
    assert "q4_k" not in controls.cell["weights"].options  # 2880 is no multiple of 256
    assert len(seen) == 4 and controls.y.value == "tokens" and seen[-1].ticked == tuple(seen[-1].kernels)


@pytest.mark.parametrize(("x", "y"), [("tokens", None), ("experts", None), ("top_k", "subgroup_size")])
def test_the_current_point_comes_first_and_every_cell_ends_with_all_kernels_in_turns(view, x, y):
    view, log = replace(view, x=x, y=y), []
    survey = surveyed(view, log=log)
    assert log[0] == (view.cell, (PLAN,))
    assert next(cell for cell, names in log if PEER in names) == view.cell
    ours = (PLAN, "matvec", "tiled_sorted")
    expected = {cell: view.shown if cell.subgroup_size == view.cell.subgroup_size else ours for cell in view.cells}
    assert dict(log) == expected
    assert len(survey.table) == sum(len(names) - 1 for names in expected.values())  # the plan's pick counts once
    assert list(survey.table["variant"][survey.table["plans_pick"]]) == ["matvec"] * len(view.cells)


def test_a_gpu_measures_the_next_moves_before_it_starts_llama_cpp(view):
    gpu = SimpleNamespace(capabilities=SimpleNamespace(on_cpu=False))
    view, log = replace(view, origin=replace(view.origin, device=gpu)), []
    surveyed(view, log=log)
    early = {cell for cell, _ in takewhile(lambda job: PEER not in job[1], log)}
    assert early == {*view.over("tokens"), *view.over("top_k")} and len(view.over("top_k")) > 1


def test_a_quick_look_is_measured_again_even_with_nothing_ticked(view):
    survey = surveyed(replace(view, ticked=()))
    survey = survey.with_round(view.cell, Round({PLAN: made_up(view.cell, PLAN)}, is_quick_look=True))
    assert survey.jobs == [(view.cell, (PLAN,))] and "so far" in texts.headline(survey, None)


def test_points_are_kept_until_the_device_or_a_shader_changes(view):
    survey = surveyed(view)
    assert survey.moved_to(moved(view, experts=16)).moved_to(moved(view, tokens=16)).jobs == []
    edited = view.kernels | {"matvec": copy.copy(view.kernels["matvec"])}
    for change in ({"attempt": 1}, {"origin": replace(view.origin)}, {"kernels": edited}):
        assert survey.moved_to(replace(view, **change)).rounds == {}


@pytest.mark.parametrize(
    ("ending", "reason"), [({"time_us": 2e5}, "too slow"), ({"status": "failed", "reason": "died"}, "died")]
)
def test_a_slow_or_crashed_kernel_is_cut_off_visibly(view, ending, reason):
    def row_of(cell, name):
        row = made_up(cell, name, **(ending if (name, cell.tokens) == ("tiled_sorted", 4) else {}))
        return row if row.is_ok else Row.from_columns(ending)

    survey = surveyed(view, row_of)
    assert sorted(cell.tokens for cell, each in survey.rounds.items() if "tiled_sorted" in each.rows) == [1, 2, 4]
    (mark,) = figures.throughput(survey, None).layer[-1].data["values"]
    assert mark["kernel"] == "tiled_sorted" and reason in mark["reason"]
    assert reason in texts.kernels(survey.moved_to(moved(view, tokens=64)))


def test_a_wrong_point_fails_and_has_no_speed(view):
    wrong = dict(status="wrong", reason="<far> off", error=0.5, tolerance=1e-5, variant="matvec")
    survey = surveyed(replace(view, y="top_k"), lambda cell, name: Row.from_columns(wrong))
    headline = texts.headline(survey, survey)
    assert "FAIL" in headline and "&lt;far&gt; off" in headline and "tokens/s" not in headline
    assert {row["tokens_per_s"] for row in records(figures.throughput(survey, survey), "tokens_per_s")} == {None}
    assert {row["text"] for row in records(figures.winner_map(survey), "text")} == {"✕ FAIL"}
    assert len(figures.errors(survey).layer[-1].data["values"]) == 4 * len(view.values("tokens"))


def test_a_map_has_the_winners_lead_or_the_speed_up_and_a_tie_is_neither(view):
    def row_of(cell, name):
        time_us = {PEER: 40, "tiled_sorted": 20 / cell.tokens}.get(name, 10)
        return made_up(cell, name, time_us, median_us=time_us * (1.6 if cell.tokens == 4 else 1))

    survey = surveyed(replace(view, y="top_k"), row_of)
    winners = {row["x"]: (row["fill"], row["text"]) for row in records(figures.winner_map(survey), "text")}
    assert [winners[n] for n in (1, 2, 4, 8)] == [
        ("matvec", "2.0×"),
        ("tie", "≈"),
        (None, "?"),
        ("tiled_sorted", "4.0×"),
    ]
    assert {row["text"] for row in records(figures.speed_up_map(survey), "text")} == {"4.0×", "?"}
    assert "4.00×</b>llama.cpp" in texts.headline(survey, None)


def test_a_kernel_whose_rivals_were_cut_off_or_are_unticked_wins_the_map(view):
    def row_of(cell, name):
        return made_up(cell, name, 200_000 if name == "tiled_sorted" else 1000 * cell.tokens)

    def squares(ticked):
        survey = surveyed(replace(view, y="experts", ticked=ticked), row_of)
        return {row["x"]: (row["fill"], row["text"]) for row in records(figures.winner_map(survey), "text")}

    cut_off = squares(("tiled_sorted",))
    assert [cut_off[tokens] for tokens in (1, 8, 64)] == [
        ("matvec", "200.0×"),
        ("matvec", ">25.0×"),
        ("matvec", ">3.1×"),
    ]
    assert squares(())[8] == ("matvec", "alone")


def recorded(ticked=(PEER,), **changes):
    origin = recording.load(H100)
    cell = Cell("granite-3b", "q8_0", "uniform", 40, 8, 8, 32)._replace(**changes)
    return Survey.of(View(origin, cell, kernels(origin), ticked))


def test_a_peer_is_shown_only_at_a_native_subgroup_size():
    survey = recorded(subgroup_size=64)
    assert "llama.cpp: not run" in texts.headline(survey, None) and "no emulated subgroups" in texts.kernels(survey)
    assert set(survey.table["engine"]) == {PLAN} and set(survey.timed(survey.view.cell)) == {PLAN}
    assert [point.x for point in survey.along("subgroup_size", (PEER,)) if point.row.is_ok] == [32]


@pytest.mark.parametrize(("time_us", "median_us", "says"), [(11, 11, "a tie</b>"), (23.1, 50, "too noisy to tell")])
def test_the_headline_gives_no_ratio_for_a_tie_or_for_noise(view, time_us, median_us, says):
    def row_of(cell, name):
        return made_up(cell, name, time_us, median_us=median_us) if name == PEER else made_up(cell, name, 10.5)

    headline = texts.headline(surveyed(view, row_of), None)
    assert says in headline and "×</b>llama.cpp" not in headline


def test_a_pin_gives_a_ratio_only_between_two_settings_with_steady_times(view):
    def pinned_figure(now, pinned):
        return re.search(r'vklab-pinned"><b>(.*?)</b>', texts.headline(now, pinned))[1]

    pinned = surveyed(view)
    assert pinned_figure(surveyed(view, lambda cell, name: made_up(cell, name, 17.7)), pinned) == "same"
    assert pinned_figure(surveyed(moved(view, tokens=8)), pinned) == "4.00×"
    assert pinned_figure(surveyed(moved(view, top_k=4)), pinned) == "a tie"
    noisy = surveyed(moved(view, tokens=8), lambda cell, name: made_up(cell, name, median_us=15.0))
    rough = noisy.with_round(noisy.view.cell, Round({PLAN: made_up(noisy.view.cell, PLAN)}, is_quick_look=True))
    assert pinned_figure(noisy, pinned) == pinned_figure(rough, pinned) == "?"


def test_a_view_with_something_missing_says_why(view):
    unticked = figures.speed_up_map(surveyed(replace(view, y="top_k", ticked=())))
    assert "Tick llama.cpp" in unticked.title["subtitle"][0]
    assert "over batch" in texts.notes(surveyed(replace(view, x="experts")), surveyed(view))
    lacking = figures.throughput(recorded(("naive",), subgroup_size=16), None)
    assert "naive (not recorded)" in lacking.title["subtitle"][-1]


def test_every_chart_of_a_recording_says_so():
    survey = recorded()
    as_map = survey.moved_to(replace(survey.view, y="experts"))
    charts = [figures.throughput(survey, None), figures.winner_map(as_map), figures.speed_up_map(as_map)]
    charts += [draw(survey) for draw in (figures.errors, figures.stages, figures.loads, figures.roofline)]
    assert all(chart.title["subtitle"][0].startswith("recorded on NVIDIA H100") for chart in charts)


def test_the_mark_of_the_plans_pick_does_not_hinder_a_comparison():
    table = recorded(("matvec", "tiled_sorted")).table
    outcome = vklab.compare(table, table.drop(columns="plans_pick"))
    assert outcome.table["speedup"].notna().sum() == len(table)


def test_a_time_below_the_floor_wins_nothing(view):
    def row_of(cell, name):
        return made_up(cell, name, 1.0, over_floor=0.2) if name in (PLAN, "matvec") else made_up(cell, name)

    survey = surveyed(replace(view, y="top_k"), row_of)
    for chart in (figures.winner_map(survey), figures.speed_up_map(survey)):
        assert {(row["fill"], row["text"]) for row in records(chart, "text")} == {(None, "?")}
    assert "?</b>llama.cpp" in texts.headline(survey, None)


def test_the_python_call_repeats_the_view(view):
    origin = replace(view.origin, grid=view.origin.grid | {"tokens": [1, 2]})
    names = {}
    exec(texts.sweep_call(replace(view, origin=origin, ticked=("naive",))), names)
    rows = names["table"][["experts", "top_k", "d_model", "d_ff", "tokens", "status"]].values.tolist()
    assert rows == [[8, 2, 256, 256, tokens, "ok"] for tokens in (1, 1, 2, 2)]
    assert list(names["table"]["variant"][1::2]) == ["naive"] * 2


def test_the_recording_is_right_and_labelled():
    origin = recording.load(H100)
    cells = View(origin, next(iter(origin.rounds)), {}).over(*recording.GRID)
    assert origin.grid == recording.GRID and set(origin.rounds) <= set(cells)
    assert all(cell in origin.rounds for cell in cells if cell.experts == 40)  # the first view and its neighbours
    for cell in set(cells) - set(origin.rounds):
        survey = Survey.of(View(origin, cell, kernels(origin), (PEER,)))
        assert "not recorded" in texts.headline(survey, None) and survey.jobs == []
    assert all(each.rows[PLAN].is_ok for each in origin.rounds.values())
    assert all(each.rows[PEER].is_ok for cell, each in origin.rounds.items() if cell.subgroup_size == 32)
    rows = [row for each in origin.rounds.values() for row in each.rows.values()]
    assert not any(row.is_faulty for row in rows)
    assert {row.device for row in rows} == {origin.label} and origin.label.startswith("recorded on NVIDIA H100")


@pytest.mark.parametrize(
    "lack",
    [
        "import os; os.environ['VK_DRIVER_FILES'] = os.environ['VK_ICD_FILENAMES'] = 'none.json'",
        pytest.param("import sys; sys.path.insert(0, 'no_loader')", marks=pytest.mark.slow),
        pytest.param("import shutil; shutil.which = lambda *_, **__: None", marks=pytest.mark.slow),
    ],
    ids=["driver", "loader", "glslc"],
)
def test_without_vulkan_it_opens_on_the_recording_and_says_how_to_get_a_device(lack, tmp_path):
    (tmp_path / "no_loader").mkdir()
    (tmp_path / "no_loader" / "vulkan.py").write_text("raise OSError")  # as the binding does without a loader
    program = f"""{lack}
from vklab.ui import Playground
playground = Playground()
playground.close()
print(playground.results["device"].iloc[0])
print(playground._why_no_device)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=PATIENCE_S, cwd=tmp_path)
    device, why = printed.splitlines()
    assert device.startswith("recorded on NVIDIA H100") and "apt-get install" in why


def test_a_recording_of_release_5204f78_opens_whole():
    path = Path(__file__).with_name("data") / "5204f78-playground.jsonl.gz"
    origin = recording.load(path)
    _, *cells = map(json.loads, gzip.decompress(path.read_bytes()).splitlines())
    assert len(origin.rounds) == len(cells) == 4 and origin.peers == (PEER,)
    for cell, stored in cells:
        loaded = origin.rounds[Cell(*cell)]
        plan = stored[PLAN]
        assert (loaded.why, list(loaded.rows[PLAN].loads)) == (plan.pop("why"), plan.pop("loads"))
        assert [list(line) for line in loaded.plan] == plan.pop("plan")
        for kernel, columns in stored.items():
            expected = {name: value for name, value in columns.items() if value not in (None, "")}
            assert loaded.rows[kernel].columns() == {"reason": ""} | expected | {"device": origin.label}
    assert "recorded on lavapipe" in static.page(origin)


@pytest.mark.slow
def test_the_playground_runs_without_any_peer():
    program = """
import time
from vklab.bench.engine import ENGINES
for name in [name for name, engine in ENGINES.items() if engine.is_peer]:
    del ENGINES[name]
from vklab.ui import Playground
from vklab.ui.playground import recording, static
playground = Playground()
while playground.results.empty:
    time.sleep(0.05)
playground.close()
assert "ggml" in static.page(recording.load(recording.recordings()[recording.H100]))
print(*playground._controls.view().ticked, *set(playground.results["status"]))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=PATIENCE_S)
    assert printed.split() == ["matvec", "tiled_sorted", "ok"]


@pytest.mark.slow
def test_a_recording_that_was_cut_short_loads_and_says_what_it_lacks(view, tmp_path):
    grid = {name: [value] for name, value in view.cell._asdict().items()} | {"experts": [40], "top_k": [8]}
    recording.record(view.origin.device, path := tmp_path / "grid.gz", grid | {"tokens": [1, 2]}, ("naive",))
    path.write_bytes(path.read_bytes()[:-40])
    origin = recording.load(path)
    survey = Survey.of(View(origin, view.cell._replace(experts=40, top_k=8, tokens=1), kernels(origin), ("naive",)))
    kept, lost = (point.row for point in survey.along("tokens", ("naive",)))
    assert kept.is_ok and texts.status_word(lost) == "not recorded"
    assert sum(survey.current.loads) == 8 and survey.round(survey.view.cell).why
    assert survey.jobs == [] and "recorded on lavapipe" in texts.notes(survey, None)


@pytest.mark.slow
def test_a_gpu_sized_layer_keeps_its_weights_when_k_or_routing_changes(view, monkeypatch):
    from vklab.moe import weights

    made, make = [], weights.random_pooled
    monkeypatch.setattr(weights, "random_pooled", lambda *given: made.append(given[1]) or make(*given))
    cell = view.cell._replace(experts=40, tokens=1)
    with closing(Meter(view.origin.device.index, True, GPU)) as meter:
        for each in (cell, cell._replace(top_k=4), cell._replace(routing="zipf")):
            row = meter.measure(each, {PLAN: None}, None).rows[PLAN]
            assert (row.status, row.d_model, row.d_ff, sum(row.loads)) == ("ok", 1536, 512, each.top_k)
    assert len(made) == 3  # gate, up and down


@pytest.mark.slow
def test_a_users_shader_or_router_is_ticked_measured_and_dropped_after_an_edit(view):
    controls, naive = Controls(view.origin.device, lambda: None), read_shader("matvec/naive.comp")
    with patch.dict(USER_SHADERS), closing(Meter(view.origin.device.index, True, view.origin.budget)) as meter:
        add_shader("mine", "naive", naive)
        add_shader("router", "fused", read_shader("router/fused.comp"))
        controls.again.click()
        before = controls.view()
        assert before.ticked[-2:] == ("mine", "router") and "router=[None, 'router']" in texts.sweep_call(before)
        measured = meter.measure(view.cell, {name: before.kernels[name] for name in ("mine", "router")}, None)
        assert (measured.rows["mine"].status, measured.rows["router"].router) == ("ok", "router")
        add_shader("mine", "naive", naive.replace("    store_output(", "sums *= 2; store_output("))
        after = replace(before, kernels=kernels(view.origin))
        assert Survey(before, {view.cell: measured}).moved_to(after).rounds == {}
        assert meter.measure(view.cell, {"mine": after.kernels["mine"]}, None).rows["mine"].status == "wrong"


class StandInChild:
    """Answers with made-up rows. It crashes with "naive", and never finishes at a batch of 256."""

    def __init__(self, *_, **__):
        pass

    def call(self, method, cell=None, shown=(), limits=None, watch=None):
        while cell and cell.tokens == 256:
            self.busy.set()
            watch()
        if "naive" in shown:
            raise ChildError("The child process died.")
        if method == "limits":
            return self.limits
        return Round({name: made_up(cell, name, turn=tuple(shown)) for name in shown})

    def paused(self, _):
        self.pauses.append(self.busy.is_set())
        return nullcontext()

    def close(self):
        pass


def test_the_newest_view_wins_and_a_crash_costs_only_its_kernel(view, monkeypatch):
    StandInChild.busy, StandInChild.limits = threading.Event(), recording.load(H100).limits
    StandInChild.pauses = []
    monkeypatch.setattr(worker, "Child", StandInChild)
    reports, view = queue.Queue(), replace(view, ticked=("naive", "matvec"))

    def next_where(condition):
        while not condition(survey := reports.get(timeout=PATIENCE_S)):
            pass
        return survey

    impossible = moved(view, model="deepseek-v3", experts=4)
    with closing(worker.Worker(impossible, lambda survey, problem: reports.put(problem or survey))) as working:
        assert re.search("experts.* 8 groups", next_where(lambda survey: survey.current).current.reason)
        assert StandInChild.busy.wait(PATIENCE_S)
        working.request(newest := replace(moved(view, top_k=3), x="top_k"))
        first = next_where(lambda survey: survey.view == newest and survey.current)
        assert (first.current.status, sum(first.current.loads)) == ("ok", 6)
        assert StandInChild.pauses == [True]  # or the two would time each other
        rows = next_where(lambda survey: not survey.jobs).rounds[newest.cell].rows
    assert rows["naive"].status is Status.FAILED and rows["matvec"].extra["turn"] == (PLAN, "matvec")


def test_a_floor_that_was_measured_on_a_busy_device_is_measured_again(view, monkeypatch):
    idle = recording.load(H100).limits
    busy = replace(idle, dispatch_us=1e9)

    def call(child, method, *arguments, watch):
        if method == "limits":
            return idle if arguments else busy
        cell, shown, limits = arguments
        return Round({name: made_up(cell, name, over_floor=0.1 if limits is busy else 2.0) for name in shown})

    monkeypatch.setattr(StandInChild, "call", call)
    monkeypatch.setattr(worker, "Child", StandInChild)
    reports = []
    with closing(worker.Worker(view, lambda survey, problem: reports.append(survey))):
        until(lambda: reports and not reports[-1].jobs)
    assert reports[-1].limits is idle and set(reports[-1].table["over_floor"]) == {2.0}


@pytest.mark.slow
def test_the_timeline_has_a_lane_for_each_kernel_on_show_and_stays_out_of_the_table(view):
    view = replace(view, ticked=(PEER,))
    with closing(Meter(view.origin.device.index, True, view.origin.budget, profile=True)) as meter:
        measured = meter.measure(view.cell, {PLAN: None, PEER: None}, None)
    survey = Survey.of(view).with_round(view.cell, measured)
    (boxes,) = figures.dispatches(survey).to_dict()["datasets"].values()
    lanes = [box["label"] for box in boxes]
    assert [lanes.count(lane) for lane in dict.fromkeys(lanes)] == [
        measured.rows[name].dispatches for name in view.shown
    ]
    assert not {"profile", "loads"} & set(survey.table)


def test_a_missing_peer_says_how_to_get_it(view, tmp_path, monkeypatch):
    monkeypatch.setenv("VKLAB_GGML_DIR", str(tmp_path))
    with closing(Meter(view.origin.device.index, True, view.origin.budget)) as meter:
        measured = meter.measure(view.cell, {PLAN: None, PEER: None}, None)
    assert "conda-forge" in texts.kernels(Survey.of(view).with_round(view.cell, measured))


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
    assert playground.results["status"].iloc[0] == "ok"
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
        cell = playground._controls.cell
        for _ in range(rounds):
            for experts, top_k, tokens in product((16, 32), (2, 3, 4, 6, 8), (1, 2, 4, 8, 16)):
                cell["experts"].value, cell["top_k"].value, cell["tokens"].value = experts, top_k, tokens
                time.sleep(0.04)
            until(lambda: (playground.results[["experts", "top_k", "tokens"]] == (32, 8, 16)).all(axis=1).any())
        playground.close()
        device.cache.pop("pipelines", None)  # it keeps up to 256, and which depends on where the moves fell
        return census(), resident_mib()

    before, memory = play(2)
    after, memory_after = play(20)
    print(f"grew by {memory_after - memory:.0f} MiB")
    assert after == before and memory_after < memory + 100
