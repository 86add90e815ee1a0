"""The notebooks with their stored figures, the playground, the course and the glossary, as pages for any browser."""

import hashlib
import re
from html import escape
from pathlib import Path
from string import Template

import nbformat
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from vklab.files import move_aside, replace_file
from vklab.paths import NOTEBOOKS
from vklab.ui.playground import recording, static

PLAYGROUND = "playground"
MARK = '<meta name="generator" content="vklab site">'
_SAVED_COPY = (
    '<p class="vklab-saved">This page is a saved run of a notebook. The switches, sliders and cells that its text asks '
    "you to use are only in the notebook itself, which <code>vklab lab</code> opens.</p>"
)
_LEDGER = ".vklab-site"  # the hash of each file of the latest build, by which the next one tells what was edited


def _notebook(path: Path) -> tuple[str, str]:
    """Its title, and its cells as HTML. The playground's notebook gives the static playground."""
    if path.stem == PLAYGROUND:
        return "Playground", static.page(recording.load(recording.recordings()[recording.H100]))
    notebook = nbformat.read(path, 4)
    notebook.metadata["language_info"] = {"name": "python", "pygments_lexer": "ipython3"}  # which heeds magics_language
    title = notebook.cells[0].source.partition("\n")[0].lstrip("# ")
    heading = title
    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            headings = re.findall(r"^#+ (.+)", cell.source, re.MULTILINE)
            if headings:
                heading = headings[-1]
        elif cell.source.startswith("%%shader"):
            cell.metadata["magics_language"] = "glsl"
        for output in cell.get("outputs", []):
            _describe_picture(output, heading)
    body, _ = HTMLExporter(template_name="basic").from_notebook_node(notebook)
    if any(cell.cell_type == "code" for cell in notebook.cells):
        body = _SAVED_COPY + body
    return title, re.sub(r'(href="\w+)\.ipynb', r"\1.html", body)


def _describe_picture(output: nbformat.NotebookNode, heading: str) -> None:
    """Turn a stored picture into HTML with alt text: its stored description, or else the heading that it is under."""
    data = output.get("data", {})
    if "image/png" not in data:
        return
    alt = escape(data.get("text/plain") or f"A chart of the section “{heading}”")
    width = output.metadata.get("image/png", {}).get("width", "")
    output.data = {"text/html": f'<img alt="{alt}" width="{width}" src="data:image/png;base64,{data["image/png"]}">'}


def pages() -> dict[str, str]:
    """By file name. The playground is also the front page."""
    numbered = sorted(path.stem for path in NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
    stems = ["course", PLAYGROUND, *numbered, "glossary"]
    contents = {f"{stem}.html": _notebook(NOTEBOOKS / f"{stem}.ipynb") for stem in stems}
    links = "".join(f'<a href="{escape(name)}">{escape(title)}</a>' for name, (title, _) in contents.items())
    template = Template(Path(__file__).with_name("site.html").read_text(encoding="utf-8"))
    shared = {"mark": MARK, "links": links, "code_style": HtmlFormatter().get_style_defs(".highlight")}
    made = {}
    for name, (title, body) in contents.items():
        made[name] = template.substitute(shared, title=escape(title), body=body)
    return made | {"index.html": made[f"{PLAYGROUND}.html"]}


def _lesson_files() -> dict[str, str]:
    """The code that the notebooks link to, by its place in the site."""
    paths = [*NOTEBOOKS.glob("lessons/*.py"), *NOTEBOOKS.glob("lessons/*.comp")]
    return {f"lessons/{path.name}": path.read_text(encoding="utf-8") for path in sorted(paths)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def build(folder: Path) -> tuple[list[Path], list[Path]]:
    """Write the site. Returns its pages, and the copies that were kept of files which the user had edited.

    If a page that vklab did not make is in the way, nothing is written.
    """
    made = {folder / name: text for name, text in pages().items()}
    for path in made:
        if path.exists() and MARK.encode() not in path.read_bytes():
            raise ValueError(f"{path} is not a page that vklab made, and would be overwritten. Name another folder.")
    files = made | {folder / name: text for name, text in _lesson_files().items()}
    digests = [_digest(text.encode()) for text in files.values()]
    ledger = folder / _LEDGER
    unedited = set(digests)
    if ledger.is_file():
        unedited.update(ledger.read_text(encoding="ascii", errors="replace").split())
    edited = [path for path in files if path.exists() and _digest(path.read_bytes()) not in unedited]
    copies = [move_aside(path) for path in edited]
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text)
    replace_file(ledger, "\n".join(digests))
    return list(made), [copy for copy in copies if copy]
