"""The playground's widgets, laid out and kept up to date."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import ipywidgets as widgets
import pandas as pd

from vklab.gpu.device import DeviceChoice, open_device
from vklab.ui.playground import figures, panels
from vklab.ui.playground.controls import Controls
from vklab.ui.playground.survey import Survey
from vklab.ui.playground.worker import Progress, Worker
from vklab.ui.view import ChartView

_CHARTS = ("throughput", "load", "stages", "errors", "roofline")
_DETAILS_EVERY_S = 2.0  # on lavapipe, the browser draws with the very cores that are being measured


def _grid(children: list[Any], columns: str, *classes: str, **layout: str) -> Any:
    layout |= {"grid_template_columns": columns, "grid_gap": "0 8px", "overflow": "hidden"}
    return widgets.GridBox(children, layout=layout, _dom_classes=classes)


def _parts(widget: Any) -> Iterator[Any]:
    """A widget and all that it holds. ipywidgets keeps each alive until it is closed."""
    yield widget
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            yield from _parts(part)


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
        self._shown = Survey(self._controls.settings())
        self._pinned: Survey | None = None
        self._details_due = 0.0
        self._views = {
            name: ChartView(_dom_classes=[f"vklab-{name}"], layout={"overflow": "hidden"}) for name in _CHARTS
        }
        self._root = self._lay_out()
        self._worker = Worker(self._shown.settings, self._draw)
        Playground._open = self

    @property
    def results(self) -> pd.DataFrame:
        """The points on show, as rows of `vklab.sweep`'s table."""
        return self._shown.table.drop(columns="kernel")

    def close(self) -> None:
        """Stop measuring, give back the device's memory, and leave the page."""
        self._worker.close()
        for part in list(_parts(self._root)):
            part.close()
        self._root.children, self._results.children, self._views = (), (), {}  # a notebook keeps its old outputs
        if Playground._open is self:
            Playground._open = None

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        bundle = self._root._repr_mimebundle_(**options) if self._root.comm else {}
        return bundle | {"text/plain": "<the playground: run this cell in JupyterLab or Voilà to see it>"}

    def _lay_out(self) -> Any:
        controls = self._controls
        self._headline, self._note, self._why, self._status, self._problem = (
            widgets.HTML(_dom_classes=[f"vklab-{name}"]) for name in ("headline", "note", "why", "status", "report")
        )
        self._pin = widgets.Button(description="Pin curves", icon="thumb-tack", layout={"width": "auto"})
        self._pin.tooltip = "Keep these curves as dotted lines, then move a slider to compare"
        self._pin.on_click(self._toggle_pin)
        main, *small = self._views.values()
        halves = "minmax(0, 6fr) minmax(0, 5fr)"
        self._results = widgets.VBox(
            [
                _grid([self._headline, self._note], halves, min_height="52px", align_items="center"),
                _grid([main, self._why], halves, grid_template_rows=f"{figures.MAIN_HEIGHT + 6}px"),
                _grid(
                    small,
                    " ".join(f"minmax(0, {share}fr)" for share in (4, 6, 5, 5)),
                    grid_template_rows=f"{figures.SMALL_HEIGHT + 6}px",
                ),
            ]
        )
        style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
        upper = [controls.experts, controls.tokens, controls.model, controls.weights, controls.with_peer]
        lower = [controls.top_k, controls.subgroup_size, controls.routing, controls.device, self._pin]
        rows = [
            widgets.HTML(f"<style>{style}</style>", layout={"display": "none"}),
            _grid(upper + lower, "repeat(2, minmax(0, 3fr)) repeat(2, minmax(0, 2fr)) 112px", "vklab-controls"),
            self._problem,
            self._status,
            self._results,
        ]
        return widgets.VBox(rows, _dom_classes=["vklab-playground", "tex2jax_ignore"])

    def _moved(self) -> None:
        self._worker.request(self._controls.settings())

    def _toggle_pin(self, _: object) -> None:
        self._pinned = self._shown if self._shown.results and not self._pinned else None
        self._pin.description = "Unpin" if self._pinned else "Pin curves"
        self._moved()

    def _draw(self, progress: Progress) -> None:
        """Runs on the worker's thread. Until a move has its first point, the old charts stay, greyed out."""
        survey, pinned = progress.survey, self._pinned
        problem = f"{survey.settings.model} cannot run with these settings: {progress.problem}"
        self._problem.value = panels.notice(problem, "problem") if progress.problem else ""
        if progress.problem or not survey.current:
            self._results.add_class("vklab-outdated")
        else:
            self._views["throughput"].draw(figures.throughput(survey, pinned))
            self._headline.value, self._note.value = panels.headline(survey, pinned), panels.layer_note(survey)
            self._results.remove_class("vklab-outdated")
            self._why.value = panels.kernels(survey)
            if survey.settings != self._shown.settings or not progress.activity or time.monotonic() > self._details_due:
                for name, chart in figures.details(survey).items():
                    self._views[name].draw(chart)
                self._details_due = time.monotonic() + _DETAILS_EVERY_S
            self._shown = survey
        done = "" if progress.problem else f"Done: {len(survey.table)} points. Move a slider."
        self._status.value = f"{progress.activity} …" if progress.activity else done
