"""The playground's widgets, laid out and kept up to date."""

from html import escape
from pathlib import Path
from typing import Any, ClassVar

import ipywidgets as widgets
import pandas as pd

from vklab.gpu.device import DeviceChoice, open_device
from vklab.results.files import format_table
from vklab.ui.playground import figures, panels
from vklab.ui.playground.controls import WINNER, Controls, parts
from vklab.ui.playground.inputs import Download
from vklab.ui.playground.survey import Survey
from vklab.ui.playground.worker import Worker
from vklab.ui.stills import display_with_still
from vklab.ui.view import ChartView

# Each tab gives a chart or HTML. Only the open one is drawn.
_TABS: dict[str, Any] = {
    "Stages": figures.stages,
    "Timeline": figures.dispatches,
    "Expert load": figures.loads,
    "Roofline": figures.roofline,
    "Plan": panels.plan,
    "Python": lambda survey: f"<pre>{escape(panels.sweep_call(survey.view))}</pre>",
}


def _box(name: str, *children: Any) -> Any:
    return widgets.Box(children, _dom_classes=[f"vklab-{name}"])


class Playground:
    """Sliders over a real MoE layer, with live charts. Make it the last line of a notebook's cell.

    `device` is where it starts, as for `open_device`. A new playground closes the one before it, since two would
    disturb each other's timings.
    """

    _open: ClassVar["Playground | None"] = None

    def __init__(self, device: DeviceChoice = None) -> None:
        device = open_device(device)
        if Playground._open:
            Playground._open.close()
        self._controls = Controls(device, self._moved)
        self._shown = Survey.of(self._controls.view())
        self._pinned: Survey | None = None
        self._charts = {name: ChartView(_dom_classes=[f"vklab-{name}"]) for name in ("main", "errors", "detail")}
        texts = ("headline", "notes", "kernels", "text", "status")
        self._texts = {name: widgets.HTML(_dom_classes=[f"vklab-{name}"]) for name in texts}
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
        for part in list(parts(self._root)):
            part.close()
        self._root.children, self._charts = (), {}  # a notebook keeps its old outputs
        if Playground._open is self:
            Playground._open = None

    def _ipython_display_(self) -> None:
        if self._root.comm:
            display_with_still(self._root)
        else:
            print("This playground is closed. Its points are still in `results`.")

    def _lay_out(self) -> Any:
        controls, charts, texts = self._controls, self._charts, self._texts
        self._pin = widgets.Button(description="Pin", tooltip="Keep these figures, then move a slider to compare")
        self._pin.on_click(self._toggle_pin)
        self._tabs = widgets.ToggleButtons(options=[*_TABS])
        self._tabs.observe(lambda change: self._moved(), "value")
        order = ("experts", "tokens", "model", "weights", "top_k", "subgroup_size", "routing")
        buttons = _box("buttons", controls.again, Download("playground.csv", lambda: format_table(self.results)))
        style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
        left = _box(
            "left", _box("bar", controls.chart, controls.x, controls.y, self._pin), charts["main"], charts["errors"]
        )
        right = _box("right", texts["kernels"], controls.tick_box, self._tabs, charts["detail"], texts["text"])
        page = _box(
            "page",
            _box("controls", *(controls.cell[name] for name in order), controls.device),
            _box("top", texts["headline"], texts["notes"]),
            _box("body", left, right),
            _box("foot", texts["status"], buttons),
        )
        sheet = widgets.HTML(f"<style>{style}</style>", layout={"display": "none"})
        return _box("playground", sheet, page).add_class("tex2jax_ignore")

    def _moved(self) -> None:
        self._worker.request(self._controls.view())

    def _toggle_pin(self, _: object) -> None:
        self._pinned = self._shown if self._shown.current and not self._pinned else None
        self._pin.description = "Unpin" if self._pinned else "Pin"
        self._moved()

    def _draw(self, survey: Survey, problem: str) -> None:
        """Runs on the worker's thread. Until a move has its first point, the old figures stay, greyed out."""
        pinned, texts, charts = self._pinned, self._texts, self._charts
        if problem or not survey.current:
            self._root.add_class("vklab-outdated")
        else:
            self._shown = survey
            texts["headline"].value, texts["notes"].value = (
                panels.headline(survey, pinned),
                panels.notes(survey, pinned),
            )
            texts["kernels"].value = panels.kernels(survey)
            if survey.view.y:
                charts["main"].draw(figures.cell_map(survey, winner=self._controls.chart.value == WINNER))
            else:
                charts["main"].draw(figures.throughput(survey, pinned))
            self._root.remove_class("vklab-outdated")
            charts["errors"].draw(figures.errors(survey))
            detail = _TABS[self._tabs.value](survey)
            is_text = isinstance(detail, str)
            texts["text"].value = detail if is_text else ""
            texts["text"].layout.display, charts["detail"].layout.display = (
                (None, "none") if is_text else ("none", None)
            )
            bars = len(survey.view.ticked) + 1  # each needs a line for its label, so the table above gives way
            charts["detail"].layout.min_height = f"{min(9 + 1.1 * bars, 24):.1f}em"
            charts["detail"].draw(None if is_text else detail)
        texts["status"].value = panels.notice(problem, "problem") if problem else panels.status(survey)
