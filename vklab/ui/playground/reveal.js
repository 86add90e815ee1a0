// The playground is as high as the notebook's window, so it is scrolled into view once it is on the page.

function draw(model, el) {
  const appearing = new ResizeObserver(() => {
    const page = el.closest(".vklab-playground");
    if (!page?.clientHeight) return;
    appearing.disconnect();
    page.scrollIntoView({ block: "nearest" });
  });
  el.style.width = "1px"; // an element of no size would never be reported
  appearing.observe(el);
  return () => appearing.disconnect();
}
