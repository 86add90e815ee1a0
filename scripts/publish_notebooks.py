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
from PIL import Image

from vklab.paths import NOTEBOOKS

PLAYGROUND_PICTURE = NOTEBOOKS.parent / "docs/images/playground.png"
SCALE = 1.5


def picture(png: bytes, scale: float) -> nbformat.NotebookNode:
    """JupyterLab shows no SVG in a notebook that it does not trust yet. 64 colours make a PNG four times smaller."""
    image, small = Image.open(io.BytesIO(png)).convert("RGB"), io.BytesIO()
    image.quantize(64, Image.Quantize.FASTOCTREE).save(small, "png", optimize=True)
    size = {"image/png": {"width": round(image.width / scale)}}
    return nbformat.v4.new_output(
        "display_data", {"image/png": base64.b64encode(small.getvalue()).decode()}, metadata=size
    )


def stored(outputs: list[nbformat.NotebookNode]) -> list[nbformat.NotebookNode]:
    """Without progress bars and logs."""
    kept = []
    for output in outputs:
        data = output.get("data", {})
        if "image/svg+xml" in data:
            kept.append(picture(vl_convert.svg_to_png(data["image/svg+xml"], SCALE), SCALE))
        elif data:
            kept.append(nbformat.v4.new_output("display_data", data))
        elif output.get("name") == "stdout":
            before = kept.pop().text if kept and kept[-1].output_type == "stream" else ""
            kept.append(nbformat.v4.new_output("stream", text=before + output.text))
    for output in kept:
        if output.output_type == "stream":
            output.text = re.sub(r"\r.*\r", "", output.text)
    return [output for output in kept if output.get("text") != ""]


def publish(path: Path) -> None:
    """No cell keeps a count of its runs: by those, `vklab lab` knows a copy that a user has run."""
    notebook = nbformat.read(path, 4)
    metadata = notebook.metadata.copy()
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    if path.stem == "00_playground":
        cells[0].outputs = [picture(PLAYGROUND_PICTURE.read_bytes(), SCALE)]
    else:
        options = {"record_timing": False, "resources": {"metadata": {"path": path.parent}}}
        nbclient.NotebookClient(notebook, **options).execute(env=os.environ | {"VKLAB_PUBLISH": "1"})
        for cell in cells:
            cell.update(outputs=stored(cell.outputs), execution_count=None)
    notebook.metadata = metadata
    path.write_text(nbformat.writes(notebook).replace(f"{Path.home()}/", "~/") + "\n", encoding="utf-8")


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sorted(NOTEBOOKS.glob("*.ipynb"))):
        publish(path)
        print(f"{path.name}: {path.stat().st_size // 1000} kB", flush=True)
