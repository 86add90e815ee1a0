"""The playground in JupyterLab. The tests share one page, and each first sets the controls that it depends on."""

import json
import math
import os
import re
import shutil
import sys
import time
from itertools import pairwise
from pathlib import Path

import pytest
from playwright.sync_api import expect

import vklab
from vklab.kernels.names import VARIANTS
from vklab.ui import charts

pytestmark = pytest.mark.slow
expect.set_options(timeout=120_000)
RECORDED = "Recorded on an H100"
SETTLED = """
from vklab.ui.playground.settings import SLIDERS

_view = (_survey := playground._shown).view
_numbers = _view.cell.experts, _view.cell.tokens, _view.cell.top_k, _view.cell.subgroup_size
if _view == playground._controls.view() and not _survey.jobs:
    print((_numbers, len(_view.ticked), SLIDERS[_view.x]))
"""


class Page:
    def __init__(self, lab, notebook="playground.ipynb", width=1280, height=720, first_script=""):
        self.lab, self.page = lab, lab.run(notebook, width, height, first_script)

    def __getitem__(self, name):
        return self.page.locator(f".vklab-{name}")

    def type(self, **numbers):
        for label, number in numbers.items():
            box = self.page.get_by_role("textbox", name=label.replace("_", " "), exact=True)
            box.click()
            self.page.keyboard.press("ControlOrMeta+a")
            self.page.keyboard.type(f"{number}\n")

    def choose(self, **labels):
        for name, label in labels.items():
            self.page.get_by_label(name.rstrip("_"), exact=True).select_option(label=label)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def tick(self, on, *names):
        for name in names:
            self.page.get_by_role("checkbox", name=name, exact=True).set_checked(on)

    def start(self, device, **numbers):
        """Curves over the batch, with nothing pinned. On the recording, the first three kernels are ticked."""
        self.page.get_by_label("device", exact=True).select_option(index=device)
        expect(self["notes"]).to_contain_text("Nothing runs here" if device == 2 else "A CPU")
        if self.page.get_by_role("button", name="Unpin").count():
            self.press("Unpin")
        self.choose(show="curves", over="batch", weights="q8_0")
        self.tick(device == 2, "llama.cpp", "matvec", "tiled_sorted")
        self.type(**{"experts": 40, "top_k": 8, "batch": 8, "subgroup": 32 if device == 2 else 8} | numbers)
        self.settle()

    def settle(self):
        """Until the kernel has drawn the view that the page's controls show, and the browser has its words."""
        numbers = tuple(int(box.input_value()) for box in self["slider"].get_by_role("textbox").all())
        shown = (
            numbers,
            self["ticks"].locator("input:checked").count(),
            self["bar"].locator("select").nth(1).input_value(),
        )
        deadline = time.monotonic() + 240
        while (drawn := self.lab.execute(self.page, SETTLED)) != str(shown):
            assert time.monotonic() < deadline, drawn
            time.sleep(0.2)
        points = self.lab.execute(self.page, "print(len(playground.results))")
        expect(self["status"]).to_contain_text(f"Done: {points} points")

    def rate(self):
        """The headline's tokens/s, once the page shows the kernel's latest figure."""
        text = self.lab.execute(
            self.page, "from vklab.ui.playground import texts; print(texts.rate(playground._shown.current))"
        )
        expect(self["rate"].locator("b")).to_have_text(text)
        return float(text.replace(",", ""))


@pytest.fixture(scope="module", autouse=True)
def two_devices(tmp_path_factory):
    """Lavapipe and a copy of its library, which is a second device to Vulkan. The server's kernels inherit both."""
    folders, second = [Path(sys.prefix, "share"), Path("/usr/share")], tmp_path_factory.mktemp("driver") / "lvp.json"
    first = next(path for folder in folders for path in folder.glob("vulkan/icd.d/lvp_icd*.json"))
    manifest = json.loads(first.read_text())
    manifest["ICD"]["library_path"] = shutil.copy(manifest["ICD"]["library_path"], second.parent)
    second.write_text(json.dumps(manifest))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_DRIVER_FILES", f"{first}{os.pathsep}{second}")
        yield


@pytest.fixture(scope="module")
def ui(two_devices, lab):
    ui = Page(lab)
    expect(ui["headline"]).to_contain_text("pass")
    yield ui
    assert lab.problems == [] and ui["problem"].count() == 0
    lab.leave(ui.page)


def test_the_first_view_is_calm_and_fits_a_small_window(ui):
    expect(ui["kernels"].locator("td:first-child")).to_contain_text(["the plan", "llama.cpp", "matvec", "tiled_sorted"])
    assert ui["kernels"].locator("tr").count() == 5
    notebook, page = ui.page.locator(".jp-WindowedPanel-outer").bounding_box(), ui["page"].bounding_box()
    assert page["height"] <= notebook["height"] and page["width"] <= notebook["width"]
    assert ui["page"].evaluate("page => page.scrollHeight <= page.clientHeight && page.scrollWidth <= page.clientWidth")


def test_the_recording_is_labelled_and_every_slider_can_be_the_axis(ui):
    ui.start(2)
    expect(ui["peer"]).to_contain_text(re.compile(r"\d×llama.cpp's speed"))
    for label, title in (("experts", "experts"), ("top k", "(top_k)"), ("subgroup", "64 emulated"), ("batch", "512")):
        ui.choose(over=label)
        expect(ui["main"]).to_contain_text(title)
        expect(ui["main"]).to_contain_text("recorded on NVIDIA H100")
        expect(ui["errors"]).to_contain_text(f" at {label} ")
    ui.choose(show="map of the winner")
    expect(ui["main"]).to_contain_text(re.compile(r"(?=.*The fastest kernelrecorded)(?=.*tiled_sorted|.*coopmat)"))
    ui.choose(show="map of the speed-up", over="experts")  # the other axis was experts, so the two swap
    expect(ui["main"]).to_contain_text(re.compile(r"(?=.*Speed-up over llama.cpp)(?=.*batch \(tokens\))(?=.*\d×)"))


def test_the_labels_of_many_stage_bars_stay_apart(ui):
    ui.start(2)
    ui.press("Stages")
    ui.tick(True, *(more := ("naive", "tiled_ballot", "coopmat", "coopmat_direct")))
    ui.settle()
    expect(ui["detail"]).to_contain_text("coopmat_direct")
    labels = ui["detail"].locator("text").filter(has_text=re.compile("plan|llama|matvec|naive|tiled|coopmat"))
    boxes = sorted((box["y"], box["height"]) for box in (label.bounding_box() for label in labels.all()))
    ui.tick(False, *more)
    assert len(boxes) >= 7 and min(below[0] - above[0] for above, below in pairwise(boxes)) > 0.8 * boxes[0][1]


def test_a_dragged_or_typed_number_moves_the_point_and_the_error_chart(ui):
    ui.start(2)
    ui.page.get_by_role("slider", name="batch").click(position={"x": 2, "y": 8})
    expect(ui["errors"]).to_contain_text(re.compile(r"e-\d\d at batch 1(?!\d)"))
    ui.press("Expert load")
    for typed, taken in (("130", 128), ("many", 128), ("9", 8)):
        ui.type(experts=typed)
        expect(ui.page.get_by_role("textbox", name="experts")).to_have_value(str(taken))
        expect(ui["detail"]).to_contain_text(f"8 of {taken} experts are read")


def test_a_number_box_takes_editing_keys_and_tab_leaves_it(ui):
    ui.start(2)
    box = ui.page.get_by_role("textbox", name="batch")
    box.click()
    for key in ("End", "Backspace", "2", "ArrowLeft", "3", "Tab"):
        ui.page.keyboard.press(key)
    expect(box).to_have_value("32")
    expect(ui.page.get_by_label("model", exact=True)).to_be_focused()
    expect(ui["kernels"]).to_contain_text("At batch 32")


def test_arrow_keys_move_a_slider(ui):
    ui.start(2)
    ui.page.get_by_role("textbox", name="batch").click()
    ui.page.keyboard.press("Shift+Tab")
    for key, batch in (("ArrowRight", 16), ("ArrowUp", 32), ("ArrowLeft", 16), ("ArrowDown", 8)):
        ui.page.keyboard.press(key)
        expect(ui["kernels"]).to_contain_text(f"At batch {batch}", timeout=20_000)
    ui.page.get_by_role("slider", name="batch").click(position={"x": 2, "y": 8})
    ui.page.keyboard.press("ArrowRight")
    expect(ui["kernels"]).to_contain_text("At batch 4", timeout=20_000)


def test_the_keyboard_works_a_list(ui):
    ui.start(2)
    axis = ui.page.get_by_label("over", exact=True)
    axis.focus()
    ui.page.keyboard.press("ArrowUp")
    expect(axis).to_have_value("top k", timeout=20_000)
    ui.page.keyboard.press("b")  # JupyterLab's key for a new cell
    expect(axis).to_have_value("batch", timeout=20_000)


def test_with_every_kernel_ticked_the_legend_and_the_table_stay_readable(ui):
    ui.start(2)
    ui.press("Stages")
    ui.press("all")
    expect(ui["detail"]).to_contain_text("coopmat_direct")
    marks = ui["ticks"].locator("i:visible")
    for mark in marks.all():
        expect(mark).to_be_in_viewport()
    colours = marks.evaluate_all("all => all.map(each => getComputedStyle(each).color)")
    table, row = ui["kernels"].bounding_box(), ui["kernels"].locator("tr").last.bounding_box()
    ui.press("all")
    assert len(set(colours)) == len(colours) >= 10 and table["height"] > 5 * row["height"]


def test_in_the_dark_theme_no_kernel_looks_like_the_plan(ui):
    ui.start(2)
    ui.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'})")
    mark = ui["kernels"].locator("i").first
    expect(mark).to_have_css("filter", re.compile("invert"))
    expect(ui.page.locator("#jupyterlab-splash")).to_have_count(0)
    as_filtered = """(mark, colours) => colours.map((colour) => {
        const canvas = new OffscreenCanvas(1, 1).getContext("2d");
        Object.assign(canvas, { filter: getComputedStyle(mark).filter, fillStyle: colour }).fillRect(0, 0, 1, 1);
        return [...canvas.getImageData(0, 0, 1, 1).data];
    })"""
    names = ["ggml", *VARIANTS]
    plan, *others = mark.evaluate(as_filtered, [charts.colour(name) for name in ("vklab", *names)])
    ui.page.evaluate("jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Light'})")
    assert [name for name, colour in zip(names, others, strict=True) if math.dist(plan, colour) < 60] == []


def test_a_pin_compares_headline_with_headline_and_follows_the_ticks(ui):
    ui.start(2, batch=16)
    pinned = ui.rate()
    ui.press("Pin")
    ui.type(experts=128, batch=1)
    ui.settle()
    expect(ui["pinned"]).to_have_text(f"{ui.rate() / pinned:.2f}×pinned: {pinned:,.0f}")
    expect(ui["pin"]).to_have_text("Pinned: 40 experts, batch 16.")
    dotted = ui["main"].locator('.mark-line [stroke-dasharray="1,4"]')
    expect(dotted).to_have_count(4)
    ui.tick(False, "llama.cpp")
    expect(dotted).to_have_count(3)


def test_the_stage_bars_add_up_to_the_tables_time(ui):
    ui.start(2)
    ui.press("Stages")
    expect(ui["detail"]).to_contain_text("separate run")
    bars = ui["detail"].locator('[aria-roledescription="bar"][aria-label*="the plan"]')
    total = sum(float(re.search(r"µs\): ([\d.]+)", bar.get_attribute("aria-label"))[1]) for bar in bars.all())
    assert total == pytest.approx(1e6 * 8 / ui.rate(), rel=0.002)


def test_the_current_point_has_a_tooltip_and_no_bar_hides_behind_the_axis(ui):
    ui.start(2, experts=128, top_k=4, batch=512)
    ui.press("Expert load")
    expect(ui["detail"]).to_contain_text("128 of 128")
    first = ui["detail"].locator('[aria-roledescription="bar"]').first.bounding_box()
    axis = ui["detail"].locator('[aria-label^="Y-axis"] .role-axis-domain line').bounding_box()
    assert first["x"] > axis["x"] + axis["width"] + 1
    point = ui["main"].locator('[aria-roledescription="point"][aria-label*="kernel: ggml"]').last
    point.hover(force=True)
    expect(ui.page.locator("#vg-tooltip-element")).to_contain_text(re.compile(r"llama.cpp\s*batch\s*512"))


def test_a_curve_that_a_crash_cuts_is_marked(ui):
    ui.start(2, experts=8, top_k=1, batch=32)
    crash = (
        "from vklab.results.row import Row; "
        "playground._shown.rounds[playground._shown.view.cell].rows['matvec'] = Row(reason='<it> died')"
    )
    ui.lab.execute(ui.page, f"{crash}; playground._moved()")
    expect(ui["kernels"]).to_contain_text("failed<it> died")
    expect(ui["main"].locator('.mark-text [aria-label*="failed: <it> died"]')).to_have_text("✕")


def test_the_points_download_and_the_notebooks_advice_keeps_them(ui):
    ui.start(2)
    with ui.page.expect_download() as download:
        ui.press("Download CSV")
    table = vklab.load_results(download.value.path())
    assert set(table["device"].str[:11]) == {"recorded on"} and set(table["engine"]) == {"vklab", "ggml"}
    assert "read `playground.results` in a new cell" in (ui.lab.folder / "playground.ipynb").read_text("utf-8")
    assert ui.lab.execute(ui.page, "print(len(playground.results))") == str(len(table))
    expect(ui["status"]).to_contain_text(f"Done: {len(table)} points")


def test_the_second_device_measures_and_the_plan_stays_open_meanwhile(ui):
    ui.start(2)
    ui.press("Plan")
    ui.choose(over="experts")
    ui.type(batch=1, top_k=1)
    ui.tick(False, "matvec", "tiled_sorted")
    ui.page.get_by_label("device", exact=True).select_option(index=1)
    expect(ui["notes"]).to_contain_text("A CPU")
    ui.press("Pin")  # llama.cpp has yet to start, and then to run at ten expert counts
    expect(ui["pin"]).to_contain_text("pinned while measuring")
    ui.settle()
    expect(ui["peer"]).to_contain_text("llama.cpp's speed")
    expect(ui["kernels"].locator("tr", has_text="llama.cpp")).to_contain_text(re.compile(r"\d [µm]s"))
    expect(ui["text"]).to_contain_text("lavapipe")
    text, side = ui["text"].bounding_box(), ui["right"].bounding_box()
    assert text["y"] + text["height"] <= side["y"] + side["height"] + 1
    assert ui.lab.execute(ui.page, "print(playground._worker._quick_meter._bench.device.index)") == "1"


def test_another_format_keeps_the_layer_and_another_size_is_not_compared(ui):
    ui.start(0, batch=1, top_k=1)
    ui.press("Pin")
    ui.choose(weights="q4_k")
    expect(ui["pin"]).to_have_text("Pinned: q8_0.")
    expect(ui["pinned"].locator("b")).to_have_text(re.compile(r"×|a tie|\?"))  # whichever this machine allows
    ui.choose(device=RECORDED)
    expect(ui["pin"]).to_contain_text("cannot be compared")
    expect(ui["pinned"].locator("b")).to_have_text("–")


def test_it_works_in_a_browser_that_was_too_busy_for_anywidget_and_with_no_vulkan(lab):
    time_is_up = "AbortSignal.timeout = ((timeout) => (ms) => timeout(ms === 2000 ? 0 : ms))(AbortSignal.timeout)"
    no_driver = "import os; os.environ['VK_DRIVER_FILES'] = 'none.json'; "
    text = (lab.folder / "playground.ipynb").read_text("utf-8")
    (lab.folder / "busy.ipynb").write_text(text.replace('"from vklab.ui', f'"{no_driver}from vklab.ui'), "utf-8")
    earlier_problems = lab.problems.copy()
    ui = Page(lab, "busy.ipynb", 1440, 900, time_is_up)
    expect(ui["recorded"]).to_contain_text(re.compile("recorded on NVIDIA H100.*No Vulkan driver.*apt-get"))
    expect(ui["errors"]).to_be_in_viewport(ratio=0.99, timeout=20_000)
    expect(ui["controls"]).to_be_in_viewport(ratio=0.99)
    ui.type(batch=32)
    ui.choose(over="experts")
    expect(ui["main"]).to_contain_text("experts")
    expect(ui["errors"]).to_contain_text("at experts 40")
    expect(ui["kernels"]).to_contain_text("At batch 32")
    expect(ui["detail"]).to_contain_text("Time per stage")
    with ui.page.expect_download():
        ui.press("Download CSV")
    lab.leave(ui.page)
    assert all("anywidget" in problem for problem in lab.problems[len(earlier_problems) :])
    lab.problems[:] = earlier_problems
