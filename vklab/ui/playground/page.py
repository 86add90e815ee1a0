"""The playground's widgets, laid out and kept up to date."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any, ClassVar

import altair as alt
import ipywidgets as widgets
import pandas as pd

from vklab.errors import Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.shader import glslc
from vklab.results.files import format_table
from vklab.ui.playground import figures, texts
from vklab.ui.playground.controls import SPEED_UP, Controls
from vklab.ui.playground.settings import SLIDERS
from vklab.ui.playground.survey import Survey
from vklab.ui.playground.worker import Worker
from vklab.ui.stills import display_with_still
from vklab.ui.view import ChartView, Scripted, Shared, key_keeper

_FOLDER = Path(__file__).parent
# Each tab makes a chart, HTML or nothing of a survey. Only the open one is drawn.
_TABS: dict[str, Any] = {
    "Stages": figures.stages,
    "Timeline": figures.dispatches,
    "Expert load": figures.loads,
    "Roofline": figures.roofline,
    "Plan": texts.plan,
    "Python": lambda survey: f"<pre>{escape(texts.sweep_call(survey.view))}</pre>",
}
_CONTROL_ORDER = ("experts", "tokens", "model", "weights", "top_k", "subgroup_size", "routing")  # four to a row


def _box(name: str, *children: Any) -> Any:
    return widgets.Box(children, _dom_classes=[f"vklab-{name}"])


def _all_widgets(widget: Any) -> Iterator[Any]:
    """A widget and all that it holds. ipywidgets keeps each alive until it is closed."""
    yield widget
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            yield from _all_widgets(part)


def _open_if_possible(choice: DeviceChoice) -> tuple[Device | None, str]:
    """The device, or None and the reason. A device that the user has named must open."""
    if choice is not None:
        return open_device(choice), ""
    try:
        device = open_device()
        glslc()
    except Unsupported as error:
        return None, str(error)
    return device, ""


class Playground:
    """Sliders over a real MoE layer, with live charts. Make it the last line of a notebook's cell.

    A new playground closes the one before it, since two would disturb each other's timings.

    Args:
        device: Where it starts: a `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
            On a machine without Vulkan, the default is the recording of an H100.
    """

    _open: ClassVar["Playground | None"] = None

    def __init__(self, device: DeviceChoice = None) -> None:
        opened, self._why_no_device = _open_if_possible(device)
        if Playground._open:
            Playground._open.close()
        self._controls = Controls(opened, self._moved)
        self._shown = Survey.of(self._controls.view())
        self._pinned: Survey | None = None
        self._charts = {name: ChartView(_dom_classes=[f"vklab-{name}"]) for name in ("main", "errors", "detail")}
        self._texts = {
            name: widgets.HTML(_dom_classes=[f"vklab-{name}"])
            for name in ("headline", "notes", "kernels", "text", "status")
        }
        self._pin = widgets.Button(description="Pin", tooltip="Keep these figures, then move a slider to compare")
        self._pin.on_click(self._toggle_pin)
        self._tabs = widgets.ToggleButtons(options=list(_TABS))
        self._tabs.observe(lambda change: self._moved(), "value")
        self._root = self._lay_out()
        self._worker = Worker(self._shown.view, self._draw)
        Playground._open = self

    @property
    def results(self) -> pd.DataFrame:
        """The points on show, as rows of `vklab.sweep`'s table."""
        return self._shown.table.copy()

    def close(self) -> None:
        """Stop measuring, give back the device's memory, and leave the page. `results` stays."""
        self._worker.close()
        for widget in list(_all_widgets(self._root)):
            widget.close()
        # IPython keeps a cell's result, and with it whatever that still holds.
        self._root.children = ()
        self._charts = {}
        if Playground._open is self:
            Playground._open = None

    def _ipython_display_(self) -> None:
        if self._root.comm:
            display_with_still(self._root)
        else:
            print("This playground is closed. Its points are still in `results`.")

    def _lay_out(self) -> Any:
        """page.css knows each box, chart and text by its name."""
        controls = self._controls
        bar = _box("bar", controls.chart, controls.x, controls.y, self._pin)
        left = _box("left", bar, self._charts["main"], self._charts["errors"])
        details = _box("details", self._charts["detail"], self._texts["text"])
        right = _box("right", self._texts["kernels"], controls.tick_box, self._tabs, details)
        cell = controls.cell | {name: Scripted(_FOLDER / "slider.js", controls.cell[name]) for name in SLIDERS}
        page = _box(
            "page",
            _box("controls", *(cell[name] for name in _CONTROL_ORDER), controls.device),
            _box("top", self._texts["headline"], self._texts["notes"]),
            _box("body", left, right),
            _box("foot", self._texts["status"], _box("buttons", controls.again, self._download_button())),
        )
        style = (_FOLDER / "page.css").read_text(encoding="utf-8")
        sheet = widgets.HTML(f"<style>{style}</style>", layout={"display": "none"})
        revealer = Scripted(_FOLDER / "reveal.js", Shared())
        return _box("playground", sheet, page, revealer, key_keeper()).add_class("tex2jax_ignore")

    def _download_button(self) -> Scripted:
        """A click sends a message, and the browser saves the answer. That works under Voilà too."""
        channel = Shared()
        channel.on_msg(lambda *_: channel.send({"name": "playground.csv", "text": format_table(self.results)}))
        return Scripted(_FOLDER / "download.js", channel)

    def _moved(self) -> None:
        self._worker.request(self._controls.view())

    def _toggle_pin(self, _button: object) -> None:
        if self._pinned or not self._shown.current:
            self._pinned = None
            self._pin.description = "Pin"
        else:
            self._pinned = self._shown
            self._pin.description = "Unpin"
        self._moved()

    def _draw(self, survey: Survey, problem: str) -> None:
        """Runs on the worker's thread. Until a move has its first point, the old figures stay, greyed out."""
        if problem or not survey.current:
            self._root.add_class("vklab-outdated")
        else:
            self._draw_survey(survey, self._pinned)
        self._texts["status"].value = texts.notice(problem, "problem") if problem else texts.status(survey)

    def _draw_survey(self, survey: Survey, pinned: Survey | None) -> None:
        self._shown = survey
        self._texts["headline"].value = texts.headline(survey, pinned)
        self._texts["notes"].value = texts.notes(survey, pinned, self._why_no_device)
        self._texts["kernels"].value = texts.kernels(survey)
        self._charts["main"].draw(self._main_chart(survey, pinned))
        self._root.remove_class("vklab-outdated")
        self._charts["errors"].draw(figures.errors(survey))
        self._draw_detail(survey)

    def _main_chart(self, survey: Survey, pinned: Survey | None) -> alt.LayerChart:
        if not survey.view.y:
            return figures.throughput(survey, pinned)
        if self._controls.chart.value == SPEED_UP and survey.view.origin.peers:
            return figures.speed_up_map(survey)
        return figures.winner_map(survey)

    def _draw_detail(self, survey: Survey) -> None:
        detail = _TABS[self._tabs.value](survey)
        if detail is None:
            detail = texts.NOTHING_HERE
        is_text = isinstance(detail, str)
        text = self._texts["text"]
        text.value = detail if is_text else ""
        text.layout.display = None if is_text else "none"
        chart = self._charts["detail"]
        chart.layout.display = "none" if is_text else None
        bars = len(survey.view.shown)  # each needs a line for its label, so with many the chart scrolls
        chart.layout.min_height = f"{9 + 1.1 * bars:.1f}em"
        chart.draw(None if is_text else detail)
