"""Two inputs that ipywidgets lacks."""

from collections.abc import Callable

import anywidget
import traitlets


class Slider(anywidget.AnyWidget):
    """Steps through `options`. A number that is typed beside it goes to the nearest of them."""

    _esm = """
    function render({ model, el }) {
      el.innerHTML = '<span></span><input type="range" min="0"><input inputmode="numeric"><small></small>';
      el.classList.add("vklab-slider");
      el.dataset.lmSuppressShortcuts = "true";  // or JupyterLab takes Enter and the arrow keys for itself
      const [label, range, box, note] = el.children, options = () => model.get("options");
      label.textContent = range.ariaLabel = box.ariaLabel = model.get("label");
      el.title = model.get("hint");
      function show(value) {
        range.max = options().length - 1;
        range.value = options().indexOf(value);
        box.value = range.ariaValueText = value;
        note.textContent = model.get("notes")[range.value] ?? "";
      }
      function choose(value) {
        show(value);
        model.set("value", value);
        model.save_changes();
      }
      range.oninput = () => show(options()[range.value]);
      range.onchange = () => choose(options()[range.value]);
      box.onchange = () => {
        const typed = parseFloat(box.value.replaceAll(",", ""));
        const nearer = (one, other) => (Math.abs(other - typed) < Math.abs(one - typed) ? other : one);
        choose(isNaN(typed) ? model.get("value") : options().reduce(nearer));
      };
      box.addEventListener("keydown", (event) => {
        if (event.key === "Enter") box.onchange();
      });
      for (const name of ["value", "options", "notes"]) model.on(`change:${name}`, () => show(model.get("value")));
      show(model.get("value"));
    }
    export default { render };
    """
    label = traitlets.Unicode().tag(sync=True)
    hint = traitlets.Unicode().tag(sync=True)
    value = traitlets.Int().tag(sync=True)
    options = traitlets.List(traitlets.Int()).tag(sync=True)
    notes = traitlets.List(traitlets.Unicode()).tag(sync=True)  # a word beside each option


class Download(anywidget.AnyWidget):
    """A button that has the browser save what `text()` then gives. It works under Voilà too."""

    _esm = """
    function render({ model, el }) {
      el.innerHTML = '<button class="jupyter-button">Download CSV</button>';
      let waiting = false;
      el.onclick = () => { waiting = true; model.send({}); };
      model.on("msg:custom", ({ name, text }) => {
        if (!waiting) return;
        waiting = false;
        const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
        Object.assign(document.createElement("a"), { href, download: name }).click();
      });
    }
    export default { render };
    """

    def __init__(self, name: str, text: Callable[[], str]) -> None:
        super().__init__()
        self.on_msg(lambda *_: self.send({"name": name, "text": text()}))
