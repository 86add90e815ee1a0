"""The switch between this device and the recordings, and panels that follow it."""

import html
import re
from collections.abc import Callable, Iterable
from typing import Any

import altair as alt
import ipywidgets
import pandas as pd

from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.ui.lessons.experiments import Experiment, load_recording, recording_path, run_experiment
from vklab.ui.view import ChartView

LIVE, RECORDED = "this device", "recorded on an H100"
Part = alt.TopLevelMixin | pd.DataFrame | str  # text may have **bold** and `code`
_STYLE = """<style>
.vklab-lesson p { max-width: 52em; margin: .3em 0; line-height: 1.5 }
.vklab-lesson table { border-collapse: collapse; margin: .3em 0; line-height: 1.4 }
.vklab-lesson :is(th, td) { text-align: left !important; padding: .2em .8em; border-bottom: 1px solid #8884 }
.vklab-lesson > *, .vklab-lesson > * > * { flex-shrink: 0 }
</style>"""


def _html(part: pd.DataFrame | str) -> str:
    if isinstance(part, pd.DataFrame):
        return part.to_html(index=False, border=0, na_rep="", float_format="{:,.4g}".format)
    text = re.sub(r"\*\*(.+?)\*\*", r"<b>\1</b>", html.escape(part))
    return "<p>" + re.sub(r"`(.+?)`", r"<code>\1</code>", text) + "</p>"


class Panel(ipywidgets.VBox):
    """Shows what `draw(**values)` gives, anew when a control changes. `Unsupported` ends it with its message."""

    def __init__(self, draw: Callable[..., Iterable[Part]], **controls: ipywidgets.Widget) -> None:
        self._draw, self._controls = draw, controls
        self._status, self._body = ipywidgets.HTML(), ipywidgets.VBox()
        self._views: dict[tuple[int, bool], ipywidgets.Widget] = {}  # reused, so that the page does not jump
        for control in controls.values():
            if hasattr(control.style, "description_width"):
                control.style.description_width = "initial"
            control.observe(lambda change: self.refresh(), "value")
        row = ipywidgets.HBox([*controls.values(), self._status], layout={"flex_flow": "row wrap", "grid_gap": "0 1em"})
        super().__init__([ipywidgets.HTML(_STYLE, layout={"display": "none"}), row, self._body])
        self.add_class("vklab-lesson").add_class("tex2jax_ignore")
        self.refresh()

    def refresh(self) -> None:
        self._status.value = "<i>working…</i>"
        self.parts: list[Part] = []
        try:
            self.parts.extend(self._draw(**{name: control.value for name, control in self._controls.items()}))
        except Unsupported as error:
            self.parts.append(str(error))
        except (DeviceError, ValueError, TypeError, OSError) as error:
            self.parts = [f"**This failed:** {error}"]
            raise
        finally:  # whatever happened, the figures of the old settings must go
            self._body.children = [self._view(index, part) for index, part in enumerate(self.parts)]
            self._status.value = ""

    def _view(self, index: int, part: Part) -> ipywidgets.Widget:
        is_text = isinstance(part, pd.DataFrame | str)
        if (index, is_text) not in self._views:
            self._views[index, is_text] = ipywidgets.HTML() if is_text else ChartView()
        view = self._views[index, is_text]
        if isinstance(part, pd.DataFrame | str):
            view.value = _html(part)
        else:
            view.draw(part)
        return view


class Source(ipywidgets.ToggleButtons):
    """Where a lesson's figures come from. An experiment runs on this device once, when it is first wanted."""

    def __init__(self, value: str = LIVE, device: DeviceChoice = None) -> None:
        super().__init__(options=[LIVE, RECORDED], value=value, style={"button_width": "13.5em"})
        self._choice = device
        self._tables: dict[Experiment, pd.DataFrame] = {}

    @property
    def device(self) -> Device:
        return open_device(self._choice)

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

    def panel(self, draw: Callable[..., Iterable[Part]], *experiments: Experiment, **controls: Any) -> Panel:
        """Shows `draw(*tables, **values)` under this switch and the controls, with a line on where it was measured."""

        def labelled(source: str, **values: Any) -> Iterable[Part]:
            tables = [self.table(experiment) for experiment in experiments]
            on_cpu = source == LIVE and self.device.capabilities.on_cpu
            for label in dict.fromkeys(label for table in tables for label in table["device"]):
                caveat = ". A CPU runs small shapes, and its times say nothing about a GPU" * on_cpu
                yield f"Figures: **{label}**{caveat}."
            if (
                spread := max((table["spread"].quantile(0.75) for table in tables if "spread" in table), default=0)
            ) > 0.2:
                yield f"**These timings are noisy:** at one point in four, the samples spread by {spread:.0%} or more."
            yield from draw(*tables, **values)

        return Panel(labelled, source=self, **controls)
