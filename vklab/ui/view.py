"""A chart on the page, without a network.

altair's own JupyterChart keeps every earlier drawing alive in the browser and draws every update, however many wait.
"""

from functools import cache
from typing import Any

import altair as alt
import anywidget
import traitlets
import vl_convert  # type: ignore[import-untyped]

_SCRIPT = """
function render({ model, el }) {
  let drawn, drawing = false, outdated = false;
  async function draw() {
    outdated = true;
    if (drawing) return;
    drawing = true;
    while (outdated) {
      outdated = false;
      const sheet = document.createElement("div"), previous = drawn;
      try {
        const spec = structuredClone(model.get("spec"));
        if (spec.$schema) drawn = await vegaEmbed(sheet, spec, { renderer: "svg", actions: false });
      } catch (error) {
        sheet.textContent = `This chart cannot be drawn: ${error.message}`;
      }
      el.replaceChildren(sheet);
      previous?.finalize();
    }
    drawing = false;
  }
  el.classList.add("vklab-chart");
  model.on("change:spec", draw);
  draw();
  return () => drawn?.finalize();
}
export default { render };
"""


@cache
def _bundle() -> str:
    return vl_convert.javascript_bundle(_SCRIPT)


class ChartView(anywidget.AnyWidget):
    """Each view sends 0.9 MB of JavaScript to the page, so make it once and `draw` in it again."""

    spec = traitlets.Dict().tag(sync=True)

    def __init__(self, **options: Any) -> None:
        self._esm = _bundle()
        super().__init__(**options)

    def draw(self, chart: alt.TopLevelMixin | None) -> None:
        """Replace the chart, from any thread. None leaves the view empty."""
        self.spec = {} if chart is None else chart.to_dict(validate=False)

    def __repr__(self) -> str:
        return "<a chart: run this notebook in JupyterLab or Voilà to see it>"
