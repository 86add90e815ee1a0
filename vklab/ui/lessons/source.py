"""The switch between this device and the recordings, and panels that follow it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import ipywidgets
import pandas as pd

from vklab.arguments import check_choice
from vklab.errors import Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.results.ties import NOISY, spread
from vklab.ui import charts
from vklab.ui.lessons.experiments import Experiment, experiments, load_recording, recording_path, run_experiment
from vklab.ui.stills import Part, as_html, display_with_still, publishing
from vklab.ui.view import ChartView

LIVE, RECORDED = "this device", "recorded on an H100"
Draw = Callable[..., Iterable[Part]]
_STYLE = """<style>
.vklab-lesson p { max-width: 52em; margin: .3em 0; line-height: 1.5 }
.vklab-lesson table { border-collapse: collapse; margin: .3em 0; line-height: 1.4 }
.vklab-lesson :is(th, td) { text-align: left !important; padding: .2em .8em; border-bottom: 1px solid #8884 }
.vklab-lesson > *, .vklab-lesson > * > * { flex-shrink: 0 }
</style>"""


class Panel(ipywidgets.VBox):
    """Shows the charts, tables and text that `draw(**values)` yields, anew when a control changes.

    `Unsupported` ends it with its message. Any other error is raised by the first drawing, and shown by later ones:
    a control may serve several panels, and an error in one must not keep the others from following it.
    """

    def __init__(self, draw: Draw, **controls: ipywidgets.Widget) -> None:
        self._draw, self._controls = draw, controls
        self._status, self._body = ipywidgets.HTML(), ipywidgets.VBox()
        self._views: dict[tuple[int, bool], ipywidgets.Widget] = {}  # reused, so that the page does not jump
        row = ipywidgets.HBox([*controls.values(), self._status], layout={"flex_flow": "row wrap", "grid_gap": "0 1em"})
        super().__init__([ipywidgets.HTML(_STYLE, layout={"display": "none"}), row, self._body])
        self.add_class("vklab-lesson").add_class("tex2jax_ignore")
        self._show(self._parts())
        for control in controls.values():
            if hasattr(control.style, "description_width"):
                control.style.description_width = "initial"
            control.observe(lambda change: self.refresh(), "value")

    def refresh(self) -> None:
        self._status.value = "<i>working…</i>"
        try:
            self._show(self._parts())
        except (Exception, KeyboardInterrupt) as error:  # the figures of the old settings must go
            self._show([f"**This failed:** {type(error).__name__}: {error}"])
        self._status.value = ""

    def _parts(self) -> Iterator[Part]:
        try:
            yield from self._draw(**{name: control.value for name, control in self._controls.items()})
        except Unsupported as error:
            yield str(error)

    def _show(self, parts: Iterable[Part]) -> None:
        self.parts = list(parts)
        self._body.children = [self._view(index, part) for index, part in enumerate(self.parts)]

    def _view(self, index: int, part: Part) -> ipywidgets.Widget:
        is_text = isinstance(part, pd.DataFrame | str)
        if (index, is_text) not in self._views:
            self._views[index, is_text] = ipywidgets.HTML() if is_text else ChartView()
        view = self._views[index, is_text]
        if isinstance(part, pd.DataFrame | str):
            view.value = as_html(part)
        else:
            view.draw(part)
        return view

    def _ipython_display_(self) -> None:
        display_with_still(self, self.parts)


class Source(ipywidgets.ToggleButtons):
    """Where a lesson's figures come from: this device, or the recordings of an H100."""

    def __init__(self, value: str | None = None, device: DeviceChoice = None) -> None:
        value = value or (RECORDED if publishing() else LIVE)
        super().__init__(options=[LIVE, RECORDED], value=value, style={"button_width": "13.5em"})
        self._choice = device
        self._tables: dict[Experiment, pd.DataFrame] = {}

    @property
    def device(self) -> Device:
        return open_device(self._choice)

    @property
    def on_cpu(self) -> bool:
        return self.device.capabilities.on_cpu

    def show(self, draw: Draw, table: pd.DataFrame, recording: str, **controls: Any) -> Panel:
        """Shows `draw(table, **values)` under the controls. The switch puts the named recording in place of `table`."""
        check_choice("recording", recording, known := experiments())

        def chosen() -> pd.DataFrame:
            return table.copy() if self.value == LIVE else self.table(known[recording])

        return self._labelled(draw, chosen, controls)

    def panel(self, draw: Draw, experiment: Experiment, **controls: Any) -> Panel:
        """Like `show`, for one of the package's experiments. It runs on this device once, when it is first wanted."""
        return self._labelled(draw, lambda: self.table(experiment), controls)

    def table(self, experiment: Experiment, origin: str | None = None) -> pd.DataFrame:
        """The experiment's rows, from where the switch points unless `origin` says otherwise."""
        if (origin or self.value) == LIVE:
            if experiment not in self._tables:
                self._tables[experiment] = run_experiment(experiment, self.device)
            return self._tables[experiment].copy()
        if not (path := recording_path(experiment)).is_file():
            raise Unsupported(
                f"**There is no recording of this experiment:** {path.name} is missing from the notebooks' data. "
                f"Choose “{LIVE}”, or run `vklab record {experiment.__name__}` on an H100."
            )
        return load_recording(path)

    def _labelled(self, draw: Draw, chosen: Callable[[], pd.DataFrame], controls: dict[str, Any]) -> Panel:
        def labelled(source: str, **values: Any) -> Iterator[Part]:
            table = chosen()
            caveat = ". A CPU runs small shapes, and its times say nothing about a GPU" * (
                source == LIVE and self.on_cpu
            )
            for label in table["device"].unique():
                yield f"Figures: **{label}**{caveat}."
            if "spread" in table and len(rows := charts.results(table)):
                noisy = sum(spread(row) > NOISY for row in rows.to_dict("records"))
                if 4 * noisy >= len(rows):
                    yield f"**These timings are noisy:** {noisy} of {len(rows)} points spread by over {NOISY:.0%}."
            yield from draw(table, **values)

        return Panel(labelled, source=self, **controls)

    def _ipython_display_(self) -> None:
        display_with_still(self)
