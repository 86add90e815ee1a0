"""Figures under a row of controls, drawn again whenever a control changes."""

from collections.abc import Callable, Iterable, Iterator

import ipywidgets
import pandas as pd

from vklab.errors import Unsupported
from vklab.ui.stills import Part, as_html, display_with_still
from vklab.ui.view import ChartView, key_keeper

_STYLE = """<style>
.vklab-lesson p { max-width: 52em; margin: .3em 0; line-height: 1.5 }
.vklab-lesson table { border-collapse: collapse; margin: .3em 0; line-height: 1.4 }
.vklab-lesson :is(th, td) { text-align: left !important; padding: .2em .8em; border-bottom: 1px solid #8884 }
.vklab-lesson > *, .vklab-lesson > * > * { flex-shrink: 0 }
</style>"""


class Panel(ipywidgets.VBox):
    """Shows what `draw` yields, and draws it again when a control changes.

    If `draw` raises `Unsupported`, its message ends the panel. Any other error is raised by the first drawing, and
    shown by later ones: a control may serve several panels, and an error in one must not hold up the others.

    Args:
        draw: Takes each control's value under the control's name. It yields altair charts, DataFrames, and text that
            may have **bold** and `code`.
        controls: Widgets that have a `value`.

    Attributes:
        controls: The same widgets, by name.
        parts: What is on show.
    """

    def __init__(self, draw: Callable[..., Iterable[Part]], **controls: ipywidgets.Widget) -> None:
        self.controls = controls
        self.parts: list[Part] = []
        self._draw = draw
        self._status = ipywidgets.HTML()
        self._body = ipywidgets.VBox()
        self._text_views: dict[int, ipywidgets.HTML] = {}
        self._chart_views: dict[int, ChartView] = {}

        style = ipywidgets.HTML(_STYLE, layout={"display": "none"})
        row = ipywidgets.HBox([*controls.values(), self._status], layout={"flex_flow": "row wrap", "grid_gap": "0 1em"})
        super().__init__([style, key_keeper(), row, self._body])
        self.add_class("vklab-lesson").add_class("tex2jax_ignore")

        self._show(self._drawn_parts())
        for control in controls.values():
            if hasattr(control.style, "description_width"):
                control.style.description_width = "initial"
            control.observe(lambda change: self._redraw(), "value")

    def _redraw(self) -> None:
        self._status.value = "<i>working…</i>"
        try:
            self._show(self._drawn_parts())
        except (Exception, KeyboardInterrupt) as error:  # the figures of the earlier settings must not stay
            self._show([f"**This failed:** {type(error).__name__}: {error}"])
        self._status.value = ""

    def _drawn_parts(self) -> Iterator[Part]:
        values = {name: control.value for name, control in self.controls.items()}
        try:
            yield from self._draw(**values)
        except Unsupported as error:
            yield str(error)

    def _show(self, parts: Iterable[Part]) -> None:
        self.parts = list(parts)
        self._body.children = [self._view(position, part) for position, part in enumerate(self.parts)]

    def _view(self, position: int, part: Part) -> ipywidgets.Widget:
        """Each position keeps its widget from one drawing to the next, so that the page does not jump."""
        if isinstance(part, pd.DataFrame | str):
            if position not in self._text_views:
                self._text_views[position] = ipywidgets.HTML()
            self._text_views[position].value = as_html(part)
            return self._text_views[position]
        if position not in self._chart_views:
            self._chart_views[position] = ChartView()
        self._chart_views[position].draw(part)
        return self._chart_views[position]

    def _ipython_display_(self) -> None:
        """A still has no controls, so it says where they stood."""
        settings = []
        for name, control in self.controls.items():
            shown_value = getattr(control, "label", None) or control.value
            settings.append(f"{getattr(control, 'description', '') or name}: **{shown_value}**")
        caption = [f"In the notebook, controls change what follows. Here, {'; '.join(settings)}."] if settings else []
        display_with_still(self, [*caption, *self.parts])
