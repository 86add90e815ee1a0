"""The notebooks, with the figures that are stored in them, and the playground, as pages for any browser."""

import hashlib
import re
from html import escape
from pathlib import Path

import nbformat
from nbconvert import HTMLExporter
from pygments.formatters import HtmlFormatter

from vklab.files import move_aside, replace_file
from vklab.paths import NOTEBOOKS
from vklab.ui.playground import recording, static

PLAYGROUND = "00_playground"
MARK = '<meta name="generator" content="vklab site">'
_STYLE = """
body { font: 16px/1.55 system-ui, sans-serif; color: #222; max-width: 60em; margin: 1em auto 4em; padding: 0 1em }
nav { display: flex; flex-wrap: wrap; gap: 0 1.1em; font-size: 85%; border-bottom: 1px solid #ddd }
pre { font-size: 12.5px; line-height: 1.4; overflow-x: auto; padding: .6em; margin: .4em 0 }
.highlight { background: #f6f6f6 }
.input_area { border-left: 3px solid #77aadd }
.prompt, .anchor-link, .output_widget_view { display: none }
.vklab-still { display: block !important }
img { max-width: 100%; height: auto }
.output_subarea { overflow-x: auto }
.output_stream pre { white-space: pre-wrap }
table { border-collapse: collapse; border: 0; font-size: 90%; margin: .6em 0 }
th, td { border: 0; border-bottom: 1px solid #ddd; padding: .2em .7em; text-align: left !important }
"""


def _page(title: str, body: str, links: str) -> str:
    style = HtmlFormatter().get_style_defs(".highlight") + _STYLE
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{MARK}<title>{escape(title)} · vklab</title>'
        f'<meta name="viewport" content="width=device-width"><style>{style}</style><nav>{links}</nav>{body}</html>'
    )


def pages() -> dict[str, str]:
    """By file name. The playground is also the front page."""
    titles, bodies = {}, {}
    for path in sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb")):
        if path.stem == PLAYGROUND:
            title, body = "Playground", static.page(recording.load(recording.recordings()["Recorded on an H100"]))
        else:
            notebook = nbformat.read(path, 4)
            title = notebook.cells[0].source.partition("\n")[0].lstrip("# ")
            body = HTMLExporter(template_name="basic").from_notebook_node(notebook)[0]
            body = re.sub(r'(href="\d\d_\w+)\.ipynb', r"\1.html", body)
        titles[f"{path.stem}.html"], bodies[f"{path.stem}.html"] = title, body
    links = "".join(f'<a href="{escape(name)}">{escape(title)}</a>' for name, title in titles.items())
    made = {name: _page(titles[name], body, links) for name, body in bodies.items()}
    return made | {"index.html": made[f"{PLAYGROUND}.html"]}


def _signature(page: bytes) -> bytes:
    """The last line of a page, by which a later build tells whether the rest has been edited."""
    return f"<!-- sha256 {hashlib.sha256(page).hexdigest()} -->".encode()


def _is_edited(path: Path) -> bool:
    page, _, last_line = path.read_bytes().rpartition(b"\n")
    return last_line != _signature(page)


def build(folder: Path) -> tuple[list[Path], list[Path]]:
    """Write the pages. Returns them, and the copies that were kept of edited pages of an earlier build.

    If any other file is in the way, nothing is written.
    """
    made = {folder / name: text for name, text in pages().items()}
    for path in made:
        if path.exists() and MARK.encode() not in path.read_bytes():
            raise ValueError(f"{path} is not a page that vklab made, and would be overwritten. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    copies = [move_aside(path) for path in made if path.exists() and _is_edited(path)]
    for path, text in made.items():
        replace_file(path, f"{text}\n{_signature(text.encode()).decode()}")
    return list(made), [copy for copy in copies if copy]
