"""A review as a cell's output: plain HTML, which is saved with the notebook."""

from html import escape
from textwrap import shorten
from typing import Any

import numpy as np

from vklab.results.row import Row
from vklab.results.ties import doubt
from vklab.ui.palette import FAIL, GREY, PASS
from vklab.workbench.battery.mismatch import Mismatch
from vklab.workbench.review import Review

_MOST_CELLS = 128  # along each side of the map
# JupyterLab can only colour a cell as Python, which takes #include for a comment. Under this output it uses no colours.
PLAIN_TEXT = """<style class="vklab-glsl">
.jp-Cell:has(.vklab-glsl) .cm-line span { color: inherit !important; font: inherit !important }
</style>"""
_Block = tuple[str, str]  # as text and as HTML


def _text(text: str, style: str = "") -> _Block:
    return text, f'<div style="white-space:pre-wrap;margin:3px 0;{style}">{escape(text)}</div>'


def _headline(text: str, colour: str) -> _Block:
    return _text(text, f"font-weight:bold;border-left:4px solid {colour};padding-left:6px")


def _code(text: str) -> _Block:
    return _text(text, "font-family:var(--jp-code-font-family,monospace);margin-left:10px")


def _map(mismatch: Mismatch) -> _Block:
    """A line for each token. A cell that stands for several values is red if any is wrong."""
    wrong = mismatch.wrong.reshape(len(mismatch.wrong), -1)
    for axis in (0, 1):
        starts = np.linspace(0, wrong.shape[axis], min(wrong.shape[axis], _MOST_CELLS), endpoint=False).astype(int)
        wrong = np.logical_or.reduceat(wrong, starts, axis)
    height, width = wrong.shape
    cells = "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(wrong))
    across = f"{mismatch.axes[1]}s" + ", and each slot's rows" * (len(mismatch.axes) == 3)
    return "", (
        f'<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none" shape-rendering="crispEdges" role="img" '
        f'style="width:{min(24 * width, 512)}px;height:{min(16 * height, 128)}px;margin-left:10px;'
        f'background:{GREY}40"><path d="{cells}" fill="{FAIL}"/></svg>'
    ) + _text(f"Red is wrong. Down: tokens. Across: {across}.", f"color:{GREY};margin-left:10px")[1]


def _check(case: str, row: dict[str, Any]) -> list[_Block]:
    report = row["report"]
    if row.status == "unavailable":
        return [_headline(f"– {case}: did not run", GREY), _code(row["reason"])]
    if not report.fault:
        return [_headline(f"✓ {case}: right {row.reason}".strip(), PASS)]
    first, _, rest = report.fault.partition("\n")
    first = shorten(first, 120, placeholder=" …") if row.mismatch else first
    blocks = [_headline(f"✗ {first}" if report.trace.phase == "compile" else f"✗ {case}: {first}", FAIL)]
    blocks += [_code(rest)] if rest else []
    if mismatch := row.mismatch:
        blocks += [_code(str(mismatch)), _map(mismatch)]
    details = _code("\n".join(f"{label + ':':<14}{text}" for label, text in report.details().items()))
    if mismatch or report.trace.phase == "compile":  # the cause is on show already
        return [*blocks, (details[0], f"<details><summary>Phases and validation</summary>{details[1]}</details>")]
    return [*blocks, details]


def _timings(names: tuple[str, str], rows: list[dict[str, Any]]) -> list[_Block]:
    original, own = rows
    shape = "{experts} experts, top {top_k}" + ", {d_model} × {d_ff} {weights}" * (own["op"] == "layer")
    what = (
        f"{'a whole layer' if own['op'] == 'layer' else 'the top-k'} ({shape.format(**own)}) at batch {own['tokens']}"
    )
    for name, row in zip(names, rows, strict=True):
        if row["status"] != "ok":
            return [_headline(f"✗ {name} in {what}: {row['status']}", FAIL), _code(row["reason"])]
    lines = [
        f"{name:<{max(map(len, names))}}  {row['time_us']:>10,.1f} µs, spread {row['spread']:.0%}"
        for name, row in zip(names, rows, strict=True)
    ]
    for name, row in zip(names, rows, strict=True):
        if Row.from_columns(row).is_below_floor:
            return [_headline(f"⚠ {what}: {name} is below the floor, so no verdict", FAIL), _code("\n".join(lines))]
    ratio = own["time_us"] / original["time_us"]
    noise = f" ({found})" if (found := doubt(original, own)) else ""
    return [_headline(f"✓ {what}: right, in {ratio:.2f}× the time of {names[0]}{noise}", PASS), _code("\n".join(lines))]


def render(review: Review) -> dict[str, str]:
    blocks = [_headline(f"⚠ {review.warning}", FAIL)] if review.warning else []
    blocks += [block for case, row in review.checks.items() for block in _check(case, row)]
    blocks += _timings(review.names, review.timings) if review.timings else []
    validation = "on" if [*review.checks.values()][-1]["report"].validated else "off, as the layer is not installed"
    blocks.append(_text(f"{review.place}; validation {validation}", f"color:{GREY}"))
    page = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(html for _, html in blocks)}</div>'
    return {"text/plain": "\n".join(text for text, _ in blocks if text), "text/html": page}
