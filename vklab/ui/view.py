"""A chart on the page, without a network.

altair's own JupyterChart sends all of Vega with each chart, and draws every update, however many are waiting.
"""

from functools import cache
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
_SCRIPT = """
const libraries = (globalThis.vklabLibraries ??= {});
async function load(model, id) {
  const source = (await model.widget_manager.get_model(id)).get("value");
  return (await import(URL.createObjectURL(new Blob([source], { type: "text/javascript" })))).default;
}
function render({ model, el }) {
  let drawn, drawing = false, outdated = false;
  async function draw() {
    outdated = true;
    if (drawing) return;
    drawing = true;
    while (outdated) {
      outdated = false;
      const sheet = document.createElement("div"), previous = drawn, fills = model.get("spec").width === "container";
      try {
        const id = model.get("library"), vegaEmbed = await (libraries[id] ??= load(model, id));
        const spec = structuredClone(model.get("spec"));
        if (fills) {
          const zoom = parseFloat(getComputedStyle(el).fontSize) / 12.5;
          [spec.width, spec.height] = [el.clientWidth, el.clientHeight].map((size) => Math.floor(size / zoom));
          spec.autosize = { type: "fit", contains: "padding" };
          spec.title.limit = spec.width - 10;
        }
        if (spec.$schema) drawn = await vegaEmbed(sheet, spec, { renderer: "svg", actions: false });
      } catch (error) {
        sheet.textContent = `This chart cannot be drawn: ${error.message}`;
      }
      sheet.style.maxWidth = "100%";  // in a narrow window, a wide chart shrinks
      Object.assign(sheet.querySelector("svg")?.style ?? {}, { maxWidth: "100%", height: "auto" });
      if (fills) sheet.style.width = (sheet.querySelector("svg") ?? sheet).style.width = "100%";
      el.replaceChildren(sheet);
      previous?.finalize();
    }
    drawing = false;
  }
  el.classList.add("vklab-chart");
  model.on("change:spec", draw);
  const resizing = new ResizeObserver(() => el.clientWidth && model.get("spec").width === "container" && draw());
  resizing.observe(el);
  draw();
  return () => {
    resizing.disconnect();
    drawn?.finalize();
  };
}
export default { render };
"""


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

    _esm = _SCRIPT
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
