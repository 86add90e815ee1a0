// Draws a ChartView. Its `library` is the id of the widget that carries Vega.

const BASE_FONT_PX = 12.5; // at this font size, a chart that fills its view is not scaled
const libraries = (globalThis.vklabLibraries ??= {});

async function importVega(model, id) {
  const carrier = await model.widget_manager.get_model(id);
  const script = new Blob([carrier.get("value")], { type: "text/javascript" });
  const module = await import(URL.createObjectURL(script));
  return module.default;
}

// All views share one copy of Vega.
function loadVega(model) {
  const id = model.get("library");
  libraries[id] ??= importVega(model, id);
  return libraries[id];
}

function fillsView(spec) {
  return spec.width === "container";
}

// The chart is laid out at the base font size. Its SVG is then stretched, so its text follows the page's font.
function fitToView(spec, el) {
  const zoom = parseFloat(getComputedStyle(el).fontSize) / BASE_FONT_PX;
  spec.width = Math.floor(el.clientWidth / zoom);
  spec.height = Math.floor(el.clientHeight / zoom);
  spec.autosize = { type: "fit", contains: "padding" };
  spec.title.limit = spec.width - 10;
}

// In a narrow window, a wide chart shrinks.
function setWidth(sheet, fills) {
  for (const element of [sheet, ...sheet.querySelectorAll(":scope > svg")]) {
    element.style.maxWidth = "100%";
    element.style.height = "auto";
    if (fills) element.style.width = "100%";
  }
}

// Draws off the page and then swaps, so that nothing flickers. Returns Vega's result, if there is a chart.
async function drawChart(model, el) {
  const sheet = document.createElement("div");
  let result;
  try {
    const vegaEmbed = await loadVega(model);
    const spec = structuredClone(model.get("spec"));
    const fills = fillsView(spec);
    if (fills) fitToView(spec, el);
    if (spec.$schema) result = await vegaEmbed(sheet, spec, { renderer: "svg", actions: false });
    setWidth(sheet, fills);
  } catch (error) {
    sheet.textContent = `This chart cannot be drawn: ${error.message}`;
  }
  el.replaceChildren(sheet);
  return result;
}

function draw(model, el) {
  let shown;
  let isDrawing = false;
  let isOutdated = false;

  // Of the changes that come during a drawing, only the last is drawn.
  async function redraw() {
    isOutdated = true;
    if (isDrawing) return;
    isDrawing = true;
    while (isOutdated) {
      isOutdated = false;
      const previous = shown;
      shown = await drawChart(model, el);
      previous?.finalize();
    }
    isDrawing = false;
  }

  const resizing = new ResizeObserver(() => {
    if (el.clientWidth && fillsView(model.get("spec"))) redraw();
  });
  el.classList.add("vklab-chart", "vklab-live"); // stills.py adds the second too, but that message may be dropped
  model.on("change:spec", redraw);
  resizing.observe(el);
  redraw();
  return () => {
    model.off("change:spec", redraw);
    resizing.disconnect();
    shown?.finalize();
  };
}
