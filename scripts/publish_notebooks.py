"""Run the notebooks, and store their figures in them for GitHub and for `vklab site`. Name some, or none for all.

A figure with a switch shows the H100's recording. Any other shows this device, and says so.
"""

import base64
import io
import os
import re
import sys
from pathlib import Path

import nbclient
import nbformat
import vl_convert
from nbformat import NotebookNode
from nbformat.v4 import new_output
from PIL import Image

from vklab.paths import NOTEBOOKS

PLAYGROUND_PICTURE = NOTEBOOKS.parent / "docs/images/playground.png"
PIXEL_RATIO = 1.5  # a picture has this many pixels for each that it takes on the page


def picture(png: bytes, description: str) -> NotebookNode:
    """An output that shows a PNG. The site takes `description` for its alt text.

    JupyterLab shows no SVG in a notebook that it does not trust yet. 64 colours make a PNG four times smaller.
    """
    image = Image.open(io.BytesIO(png)).convert("RGB")
    small = io.BytesIO()
    image.quantize(64, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
    data = {"image/png": base64.b64encode(small.getvalue()).decode(), "text/plain": description}
    return new_output("display_data", data, metadata={"image/png": {"width": round(image.width / PIXEL_RATIO)}})


def stored(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """What to keep of a cell's outputs: its figures and what it printed, without progress bars and logs."""
    kept: list[NotebookNode] = []
    for output in outputs:
        data = output.get("data", {})
        if "image/svg+xml" in data:
            png = vl_convert.svg_to_png(data["image/svg+xml"], PIXEL_RATIO)
            kept.append(picture(png, data.get("text/plain", "A chart")))
        elif data:
            kept.append(new_output("display_data", data))
        elif output.get("name") == "stdout":
            if kept and kept[-1].output_type == "stream":
                kept[-1].text += output.text
            else:
                kept.append(new_output("stream", text=output.text))
    for output in kept:
        if output.output_type == "stream":
            output.text = re.sub(r"\r.*\r", "", output.text)  # a progress bar, which has erased itself
    return [output for output in kept if output.get("text") != ""]


def publish(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    metadata = notebook.metadata.copy()  # running the notebook adds this machine's versions and the widgets' state
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if not cells:  # the course and the glossary are only text
        return
    if path.stem == "playground":
        cells[0].outputs = [picture(PLAYGROUND_PICTURE.read_bytes(), "The playground, with its sliders and charts")]
    else:
        client = nbclient.NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": path.parent}})
        client.execute(env=os.environ | {"VKLAB_PUBLISH": "1"})
        for cell in cells:
            cell.outputs = stored(cell.outputs)
            cell.execution_count = None  # `vklab lab` takes a notebook with a count for one that its user has run
    notebook.metadata = metadata
    text = nbformat.writes(notebook).replace(f"{Path.home()}/", "~/")
    path.write_text(text + "\n", encoding="utf-8")


def main() -> None:
    paths = [Path(name) for name in sys.argv[1:]] or sorted(NOTEBOOKS.glob("*.ipynb"))
    for path in paths:
        publish(path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)


if __name__ == "__main__":
    main()
