"""The switch between this device and the recordings, and the lessons on a machine without Vulkan."""

import itertools
import json

import nbformat
import pandas as pd
import pytest
from lessons import Lesson
from lessons.switch import LIVE, RECORDED

import vklab
import vklab.ui
from vklab.paths import NOTEBOOKS

LESSONS = sorted(NOTEBOOKS.glob("0[1-6]_*.ipynb"))


def test_the_switch_labels_its_figures_and_measures_once(device, words):
    lesson, runs = Lesson(device), []

    @lesson.experiment
    def unrecorded(device):
        runs.append(device)
        return pd.DataFrame({"value": [7]})

    assert runs == []
    panel = lesson.show(lambda table: [f"value {table['value'][0]}"], unrecorded)
    assert device.capabilities.label in words(panel.parts) and "value 7" in words(panel.parts)
    lesson.switch.value = RECORDED
    assert "h100-unrecorded.csv" in words(panel.parts) and "value 7" not in words(panel.parts)
    lesson.switch.value = LIVE
    assert "value 7" in words(panel.parts) and runs == [device]


def test_a_mistake_in_one_panel_does_not_hold_up_the_others(device, words):
    lesson = Lesson(device)

    @lesson.experiment
    def ladder(device):
        return pd.DataFrame({"value": [7]})

    with pytest.raises(NameError):
        lesson.show(lambda table: [typo], ladder)  # noqa: F821
    fragile = lesson.show(lambda table: [f"{1 / (len(table) == 1)}"], ladder)
    sound = lesson.show(lambda table: [f"{len(table)} rows"], ladder)
    lesson.switch.value = RECORDED
    assert "ZeroDivisionError" in words(fragile.parts) and "recorded on" in words(sound.parts)
    lesson.switch.value = LIVE
    assert "1.0" in words(fragile.parts) and "1 rows" in words(sound.parts) and "recorded" not in words(sound.parts)


def test_a_panel_keeps_what_came_before_an_obstacle_and_shows_text_as_text():
    def draw():
        yield "**a** <b>"
        raise vklab.Unsupported("no such thing")

    shown = [view.value for view in vklab.ui.Panel(draw).children[-1].children]
    assert shown == ["<p><b>a</b> &lt;b&gt;</p>", "<p>no such thing</p>"]


def panels_without_a_device(path, monkeypatch):
    """Run a notebook's cells in this process, and return the panels that they make."""

    def no_device(*arguments, **options):
        raise vklab.Unsupported("Install a driver.")

    def keep_panel(panel, draw, **controls):
        make_panel(panel, draw, **controls)
        panels.append(panel)

    panels, make_panel = [], vklab.ui.Panel.__init__
    monkeypatch.setattr(vklab, "open_device", no_device)
    monkeypatch.setattr(vklab.ui.Panel, "__init__", keep_panel)
    names = {"display": print}
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
            yield from panels  # at once, while the cell's names still mean what its author saw
            panels.clear()


def choices(control):
    """Every value of a list of options, and both ends of a range."""
    if not hasattr(control, "options"):
        return [control.min, control.max]
    return list(control.options.values() if isinstance(control.options, dict) else control.options)


@pytest.mark.slow
@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_every_setting_of_the_notebooks_own_controls_draws_from_the_recordings(path, monkeypatch, capsys):
    recorded_panels = 0
    for panel in panels_without_a_device(path, monkeypatch):
        controls = list(panel.controls.values())
        follows_the_switch = "origin" in panel.controls
        recorded_panels += follows_the_switch
        is_ballot_trace = path.stem.startswith("02") and recorded_panels <= 2  # it has no times
        device = "lavapipe" if is_ballot_trace else "NVIDIA H100"
        for values in itertools.product(*map(choices, controls)):
            for control, value in zip(controls, values, strict=True):
                control.value = value
            text = " ".join(part for part in panel.parts if isinstance(part, str))
            assert [sign for sign in ("failed", "missing", "no such", "No time", " nan") if sign in text] == [], text
            figures = [part.to_dict() for part in panel.parts if not isinstance(part, str | pd.DataFrame)]
            if follows_the_switch:
                assert f"recorded on {device}" in text and len(panel.parts) > 1
                assert all("recorded on" in json.dumps(figure) for figure in figures)
    assert recorded_panels
    assert capsys.readouterr().out.count("Install a driver.") == 1


def test_without_a_device_a_live_cell_says_so_in_one_line():
    lesson = Lesson()
    lesson.device = None
    (line,) = lesson.live(lambda device: [1 / 0]).parts
    assert "needs a Vulkan device" in line


def test_a_point_that_could_not_run_adds_no_empty_label(device, words):
    lesson = Lesson(device)

    @lesson.experiment
    def with_a_gap(device):
        return pd.DataFrame({"status": ["unsupported", "ok"], "device": ["", device.capabilities.label]})

    text = words(lesson.show(lambda table: [], with_a_gap).parts)
    assert text.count("Figures:") == 1 and device.capabilities.label in text
