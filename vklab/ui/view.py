"""Widgets that a script draws, and the chief of them: a chart on the page, without a network.

altair's own JupyterChart sends all of Vega with each chart, and draws every update, however many are waiting.
"""

from functools import cache
from pathlib import Path
from typing import Any

import altair as alt
import anywidget
import ipywidgets
import traitlets
import vl_convert

from vklab.cache import cached
from vklab.paths import cache_folder
from vklab.ui.stills import display_with_still

_VEGA = "export default vegaEmbed;"  # vl_convert puts the libraries in front of this
_RENDER = """
export default {
  async render({ model, el }) {
    return draw(await model.widget_manager.get_model(model.get("shared_id")), el);
  },
};
"""


def _bundle() -> str:
    """Vega as one script. Bundling takes seconds."""
    key = f"{vl_convert.__version__}{_VEGA}"
    return cached(cache_folder() / "charts", key, lambda: vl_convert.javascript_bundle(_VEGA).encode()).decode()


@cache
def _library() -> ipywidgets.Label:
    """A widget that is never shown carries Vega's 0.9 MB to the page, once for all views."""
    return ipywidgets.Label(_bundle())


class Shared(ipywidgets.Widget):
    """Values that Python and a script both see: each of a subclass's traits that is tagged `sync`."""


class Scripted(anywidget.AnyWidget):
    """Draws `shared` with the function `draw(shared, el)` of a file of JavaScript.

    anywidget allows its model two seconds to start, and in a browser that was too busy drops every later message for
    it. So this widget never changes, and all that does is in `shared`, which has no such limit.
    """

    shared_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, script: Path, shared: Shared, **options: Any) -> None:
        self.shared = shared
        self._esm = script.read_text(encoding="utf-8") + _RENDER
        super().__init__(shared_id=shared.model_id, **options)

    def close(self) -> None:
        self.shared.close()
        super().close()


def key_keeper() -> Scripted:
    """An invisible widget that lets the keyboard work the lists and sliders around it."""
    return Scripted(Path(__file__).with_name("keys.js"), Shared(), layout={"display": "none"})


class _SharedChart(Shared):
    library = traitlets.Unicode().tag(sync=True)
    spec = traitlets.Dict().tag(sync=True)


class ChartView(Scripted):
    """A chart whose width is "container" fills the view, and its text grows with the page's font."""

    def __init__(self, spec: dict[str, Any] | None = None, **options: Any) -> None:
        shared = _SharedChart(library=_library().model_id, spec=spec or {})
        super().__init__(Path(__file__).with_suffix(".js"), shared, **options)

    @property
    def spec(self) -> dict[str, Any]:
        return self.shared.spec

    def draw(self, chart: alt.TopLevelMixin | None) -> None:
        """Replace the chart, from any thread.

        Args:
            chart: Any altair chart. None leaves the view empty.
        """
        self.shared.spec = {} if chart is None else chart.to_dict(validate=False)

    def _ipython_display_(self) -> None:
        display_with_still(self, [self.spec] if self.spec else [])

    def __repr__(self) -> str:
        return "<a chart: run this notebook in JupyterLab or Voilà to see it>"
