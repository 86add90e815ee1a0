// The controls and the charts of static.html. `data` comes from static.py.

function byId(id) {
  return document.getElementById(id);
}

function addElement(parent, tag, properties) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addControls() {
  for (const { name, label, values, start } of data.sliders) {
    const slider = addElement(byId("sliders"), "label");
    addElement(slider, "span", { id: `${name}-caption` });
    addElement(slider, "input", { id: name, type: "range", max: values.length - 1, value: values.indexOf(start) });
    addElement(byId("axis"), "option", { text: label, value: name, selected: name === "tokens" });
  }
  for (const { name, label, colour, ticked } of data.kernels) {
    const tick = addElement(byId("kernels"), "label", { style: `border-bottom: 3px solid ${colour}` });
    addElement(tick, "input", { id: name, type: "checkbox", checked: ticked });
    tick.append(label);
  }
}

// The sliders' values, by name.
function readCell() {
  return Object.fromEntries(data.sliders.map(({ name, values }) => [name, values[byId(name).value]]));
}

function showWords(cell) {
  for (const { name, label } of data.sliders) {
    const mode = name === "subgroup_size" ? data.modes[cell[name]] : "";
    byId(`${name}-caption`).textContent = `${label} ${cell[name]} ${mode}`;
  }
  const key = Object.values(cell).join(",");
  byId("words").innerHTML = data.words[key];
  for (const [kernel, textContent] of Object.entries(data.remarks[key])) {
    const isOnShow = byId(kernel).checked || data.peers.includes(kernel); // a peer is always in the headline
    if (isOnShow) addElement(byId("words"), "div", { textContent });
  }
}

// The ticked kernels' curves through the cell.
function rowsAlong(axis, cell) {
  const fixed = Object.keys(cell).filter((name) => name !== axis);
  return data.rows
    .filter((row) => byId(row.kernel).checked && fixed.every((name) => row[name] === cell[name]))
    .map((row) => ({ ...row, x: row[axis], here: row[axis] === cell[axis] }));
}

let shownChart;

async function draw() {
  const cell = readCell();
  const axis = byId("axis").value;
  showWords(cell);
  const spec = { ...data.charts[axis], datasets: { rows: rowsAlong(axis, cell) } };
  const sheet = document.createElement("div");
  const chart = await vegaEmbed(sheet, spec, { renderer: "svg", actions: false });
  byId("chart").replaceChildren(sheet);
  shownChart?.finalize();
  shownChart = chart;
}

// Each drawing waits for the one before, so that the last move is the one that stays.
let drawing = Promise.resolve();

function redraw() {
  drawing = drawing.finally(draw);
}

addControls();
document.addEventListener("input", redraw);
// After Back, the browser restores the controls as the page is shown, and sends no input event.
window.addEventListener("pageshow", () => setTimeout(redraw));
redraw();
