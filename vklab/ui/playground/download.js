// The download button: a click asks Python for the file, and the answer is saved by the browser.

function save(name, text) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  link.download = name;
  link.click();
}

function draw(model, el) {
  let isWaiting = false; // every view of the button gets the answer, but only the clicked one saves it
  el.innerHTML = '<button class="jupyter-button">Download CSV</button>';
  el.addEventListener("click", () => {
    isWaiting = true;
    model.send({});
  });
  model.on("msg:custom", ({ name, text }) => {
    if (isWaiting) save(name, text);
    isWaiting = false;
  });
}
