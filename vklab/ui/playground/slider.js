// Draws a Slider: a label, a range over the options, a box to type in, and the chosen option's note.

function nearest(options, number) {
  return options.reduce((best, option) => (Math.abs(option - number) < Math.abs(best - number) ? option : best));
}

function draw(model, el) {
  el.innerHTML = '<span></span><input type="range" min="0"><input inputmode="numeric"><small></small>';
  el.classList.add("vklab-slider");
  el.dataset.lmSuppressShortcuts = "true"; // or JupyterLab takes Enter and the arrow keys for itself
  el.title = model.get("hint");
  const [label, range, box, note] = el.children;
  label.textContent = model.get("label");
  range.ariaLabel = model.get("label");
  box.ariaLabel = model.get("label");

  function show(value) {
    const index = model.get("options").indexOf(value);
    range.max = model.get("options").length - 1;
    range.value = index;
    range.ariaValueText = value;
    box.value = value;
    note.textContent = model.get("notes")[index] ?? "";
  }

  function choose(value) {
    show(value);
    model.set("value", value);
    model.save_changes();
  }

  function chooseTyped() {
    const typed = parseFloat(box.value.replaceAll(",", ""));
    choose(isNaN(typed) ? model.get("value") : nearest(model.get("options"), typed));
  }

  // A drag only shows its numbers. The value changes when it ends.
  range.addEventListener("input", () => show(model.get("options")[range.value]));
  range.addEventListener("change", () => choose(model.get("options")[range.value]));
  box.addEventListener("change", chooseTyped);
  box.addEventListener("keydown", (event) => {
    if (event.key === "Enter") chooseTyped();
  });
  el.addEventListener("keydown", (event) => event.stopPropagation()); // the notebook would move to another cell
  for (const name of ["value", "options", "notes"]) {
    model.on(`change:${name}`, () => show(model.get("value")));
  }
  show(model.get("value"));
}
