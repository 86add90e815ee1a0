"""A chart on the page, without a network.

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


def _bundle() -> str:
    """Vega as one script. Bundling takes seconds."""
    key = f"{vl_convert.__version__}{_VEGA}"
    return cached(cache_folder() / "charts", key, lambda: vl_convert.javascript_bundle(_VEGA).encode()).decode()


@cache
def _library() -> ipywidgets.Label:
    """A widget that is never shown carries Vega's 0.9 MB to the page, once for all views."""
    return ipywidgets.Label(_bundle())


class ChartView(anywidget.AnyWidget):
    """A chart whose width is "container" fills the view, and its text grows with the page's font."""

    _esm = Path(__file__).with_name("view.js").read_text(encoding="utf-8")
    library = traitlets.Unicode().tag(sync=True)
    spec = traitlets.Dict().tag(sync=True)

    def __init__(self, **options: Any) -> None:
        super().__init__(library=_library().model_id, **options)

    def draw(self, chart: alt.TopLevelMixin | None) -> None:
        """Replace the chart, from any thread. None leaves the view empty."""
        self.spec = {} if chart is None else chart.to_dict(validate=False)

    def _ipython_display_(self) -> None:
        display_with_still(self, [self.spec] if self.spec else [])

    def __repr__(self) -> str:
        return "<a chart: run this notebook in JupyterLab or Voilà to see it>"
