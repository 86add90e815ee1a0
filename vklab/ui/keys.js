// JupyterLab takes arrows and letters for its own shortcuts, even from a list or a slider that has the focus.

const CONTROLS = ":is(.vklab-lesson, .vklab-playground) :is(select, [role=slider])";

function draw(model, el) {
  function keepInControl(event) {
    const isShortcut = event.ctrlKey || event.metaKey || event.key === "Enter";
    if (event.target.matches(CONTROLS) && !isShortcut) {
      event.target.addEventListener("keydown", () => event.stopPropagation(), { once: true });
    }
  }

  document.addEventListener("keydown", keepInControl, { capture: true });
  return () => document.removeEventListener("keydown", keepInControl, { capture: true });
}
