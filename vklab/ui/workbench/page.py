"""A review as a cell's output: plain HTML, which is saved with the notebook, and the same as text."""

from html import escape
from textwrap import shorten
from typing import NamedTuple

import numpy as np

from vklab.bench.ops import OPS
from vklab.bench.report import Report
from vklab.results.row import Row
from vklab.results.ties import tie_or_noise
from vklab.ui.palette import FAIL, GREY, PASS
from vklab.workbench.battery import CaseResult
from vklab.workbench.battery.mismatch import Mismatch
from vklab.workbench.review import Review

_MOST_CELLS = 128  # along each side of the map
# JupyterLab can only colour a cell as Python, which takes #include for a comment. Under this output it uses no colours.
PLAIN_TEXT = """<style class="vklab-glsl">
.jp-Cell:has(.vklab-glsl) .cm-line span { color: inherit !important; font: inherit !important }
</style>"""


class _Paragraph(NamedTuple):
    text: str
    html: str


def render(review: Review) -> dict[str, str]:
    """The output, by MIME type."""
    paragraphs = []
    if review.warning:
        paragraphs.append(_headline(f"⚠ {review.warning}", FAIL))
    for result in review.checks.values():
        paragraphs += _check(result)
    if review.timings:
        paragraphs += _timings(review.names, review.timings)
    validation = "on" if review.validated else "off, as the layer is not installed"
    paragraphs.append(_styled(f"{review.place}; validation {validation}", f"color:{GREY}"))
    text = "\n".join(each.text for each in paragraphs if each.text)
    html = "".join(each.html for each in paragraphs)
    return {"text/plain": text, "text/html": f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'}


def _check(result: CaseResult) -> list[_Paragraph]:
    if result.status == "pass":
        return [_headline(f"✓ {result.case}: right {result.reason}".strip(), PASS)]
    if result.status == "unavailable":
        return [_headline(f"– {result.case}: not tried", GREY), _code(result.reason)]
    assert result.report  # a user's shader ran in a child process
    return _failure(result, result.report)


def _failure(result: CaseResult, report: Report) -> list[_Paragraph]:
    summary, _, rest = report.fault.partition("\n")
    if result.mismatch:
        summary = shorten(summary, 120, placeholder=" …")
    is_compile_error = report.trace.phase == "compile"
    paragraphs = [_headline(f"✗ {summary}" if is_compile_error else f"✗ {result.case}: {summary}", FAIL)]
    if rest:
        paragraphs.append(_code(rest))
    if result.hint:
        paragraphs.append(_styled(f"Hint: {result.hint}", "font-weight:bold;margin-left:10px;max-width:50em"))
    if result.mismatch:
        paragraphs += [_code(str(result.mismatch)), _map(result.mismatch)]
    details = _code("\n".join(f"{label + ':':<14}{text}" for label, text in report.details().items()))
    if result.mismatch or is_compile_error:  # the cause is on show already, so the details are folded
        details = details._replace(html=f"<details><summary>Phases and validation</summary>{details.html}</details>")
    return [*paragraphs, details]


def _map(mismatch: Mismatch) -> _Paragraph:
    """A line for each token. A cell that stands for several values is red if any is wrong."""
    wrong = mismatch.wrong.reshape(len(mismatch.wrong), -1)
    for axis, length in enumerate(wrong.shape):
        starts = np.linspace(0, length, min(length, _MOST_CELLS), endpoint=False).astype(int)
        wrong = np.logical_or.reduceat(wrong, starts, axis)
    height, width = wrong.shape
    squares = "".join(f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(wrong))
    picture = (
        f'<svg viewBox="0 0 {width} {height}" preserveAspectRatio="none" shape-rendering="crispEdges" role="img" '
        f'style="width:{min(24 * width, 512)}px;height:{min(16 * height, 128)}px;margin-left:10px;'
        f'background:{GREY}40"><path d="{squares}" fill="{FAIL}"/></svg>'
    )
    across = f"{mismatch.axes[1]}s"
    if len(mismatch.axes) == 3:
        across += ", and each slot's rows"
    caption = _styled(f"Red is wrong. Down: tokens. Across: {across}.", f"color:{GREY};margin-left:10px")
    return _Paragraph("", picture + caption.html)


def _timings(names: tuple[str, str], rows: list[Row]) -> list[_Paragraph]:
    original, own = rows
    what = _what_was_timed(own)
    named_rows = list(zip(names, rows, strict=True))
    for name, row in named_rows:
        if not row.is_ok:
            return [_headline(f"✗ {name} in {what}: {row.status}", FAIL), _code(row.reason)]
    width = max(len(name) for name in names)
    lines = [f"{name:<{width}}  {row.time_us:>10,.1f} µs, spread {row.spread:.0%}" for name, row in named_rows]
    times = _code("\n".join(lines))
    for name, row in named_rows:
        if row.is_below_floor:
            cause = f"this device needs {row.floor_us:,.1f} µs for the work, so some of it may have been skipped"
            return [_headline(f"⚠ {what}: no verdict. The time of {name} is below the floor: {cause}", FAIL), times]
    verdict = f"✓ {what}: right, in {own.time_us / original.time_us:.2f}× the time of {names[0]}"
    caveat = tie_or_noise(original, own)
    return [_headline(f"{verdict} ({caveat})" if caveat else verdict, PASS), times]


def _what_was_timed(row: Row) -> str:
    routing = f"{row.experts} experts, top {row.top_k}"
    if OPS[row.op].is_layer:
        return f"a whole layer ({routing}, {row.d_model} × {row.d_ff} {row.weights}) at batch {row.tokens}"
    return f"the top-k ({routing}) at batch {row.tokens}"


def _headline(text: str, colour: str) -> _Paragraph:
    return _styled(text, f"font-weight:bold;border-left:4px solid {colour};padding-left:6px")


def _code(text: str) -> _Paragraph:
    return _styled(text, "font-family:var(--jp-code-font-family,monospace);margin-left:10px")


def _styled(text: str, style: str) -> _Paragraph:
    return _Paragraph(text, f'<div style="white-space:pre-wrap;margin:3px 0;{style}">{escape(text)}</div>')
