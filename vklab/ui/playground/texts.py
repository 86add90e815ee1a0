"""What the playground says in words: a survey in, HTML out."""

import math
from dataclasses import replace
from html import escape

from vklab.bench.engine import ENGINES
from vklab.bench.ops import OPS
from vklab.kernels.variant import BaseVariant
from vklab.moe.presets import PRESETS
from vklab.results.row import Row, Status
from vklab.results.ties import NOISE, NOISY, TIE, tie_or_noise, uncertainty
from vklab.ui.palette import colours_of, glyph
from vklab.ui.playground.settings import PLAN, SLIDERS, Gap, View
from vklab.ui.playground.survey import Survey

_MODES = {
    "clustered": "Clustered: the device's subgroups are split, and part of their work is masked.",
    "emulated": "Emulated: right answers, but no evidence about such hardware.",
}
_STATUS_WORDS = {Status.WRONG: "FAIL", Status.FAILED: "failed", Status.UNSUPPORTED: "cannot run"}
NOTHING_HERE = "There is nothing to show at this setting yet. The table above says how each kernel stands."
_MOST_ROOMY_ROWS = 6  # a longer table of kernels is set tighter


def kernel_name(kernel: str) -> str:
    if kernel == PLAN:
        return "the plan"
    return ENGINES[kernel].title if kernel in ENGINES else kernel


def legend_entry(kernel: str, colour: str) -> str:
    return f'<i aria-hidden="true" style="color:{colour}">{glyph(kernel)}</i>{escape(kernel_name(kernel))}'


def technique(kernel: str, variant: BaseVariant | None) -> str:
    """Empty for a recording's kernel that this installation does not have."""
    if variant:
        return variant.technique
    return ENGINES[kernel].summary if kernel in ENGINES else ""


def duration(time_us: float) -> str:
    """With three digits."""
    if time_us < 999.5:
        return f"{time_us:.3g} µs"
    time_ms = time_us / 1000
    return f"{time_ms:#.3g} ms" if time_ms < 99.95 else f"{time_ms:,.0f} ms"


def rate(row: Row) -> str:
    return f"{row.tokens_per_s:.1f}" if row.tokens_per_s < 100 else f"{row.tokens_per_s:,.0f}"


def status_word(row: Row | None) -> str:
    """For a row that has no time."""
    if not row:
        return "…"
    if isinstance(row, Gap) and row.word:
        return row.word
    return _STATUS_WORDS[row.status]


def notice(text: str, kind: str = "warning") -> str:
    return f'<div class="vklab-{kind}" title="{escape(text)}">{escape(text)}</div>'


def _figure(value: str, caption: str, kind: str) -> str:
    return f'<div class="vklab-figure vklab-{kind}"><b>{escape(value)}</b>{escape(caption)}</div>'


def headline(survey: Survey, pinned: Survey | None) -> str:
    """The plan's pick at the current cell, in a few large figures."""
    view = survey.view
    row = survey.current
    if not row or not row.is_ok:
        return _figure(status_word(row), row.reason if row else "measuring", "fail")
    unit = "tokens/s so far" if survey.round(view.cell).is_quick_look else "tokens/s"
    figures = [_figure(rate(row), unit, "rate")]
    figures += [_against_peer(survey, row, peer) for peer in view.shown_peers]
    figures.append(
        _figure("…" if math.isnan(row.over_floor) else f"{row.over_floor:.1f}×", "the floor's time", "floor")
    )
    figures.append(_figure("✓ pass", f"error {row.error:.0e}", "pass"))
    if pinned:
        figures.append(_against_pin(survey, row, pinned))
    return "".join(figures)


def _against_peer(survey: Survey, row: Row, peer: str) -> str:
    theirs = survey.row(survey.view.cell, peer)
    caption = f"{kernel_name(peer)}'s speed"
    if not theirs:
        return _figure("…", caption, "peer")
    if not theirs.is_ok:
        return _figure("–", f"{kernel_name(peer)}: {status_word(theirs)}", "peer")
    return _ratio_figure(row, theirs, caption, "peer")


def _against_pin(survey: Survey, row: Row, pinned: Survey) -> str:
    """The two were not timed in turns, so noise in either survey leaves the ratio open."""
    view = survey.view
    before = pinned.current
    if not before or not before.is_ok:
        return ""
    caption = f"pinned: {rate(before)}"
    if pinned.view.widths != view.widths:
        return _figure("–", caption, "pinned")
    if _settings(pinned.view) == _settings(view):
        return _figure("same", caption, "pinned")
    if any(each.round(each.view.cell).is_quick_look for each in (survey, pinned)):
        return _figure("?", f"{caption}, against a rough time", "pinned")
    if max(survey.noise, pinned.noise) > NOISY:
        return _figure("?", f"{caption}, {NOISE}", "pinned")
    return _ratio_figure(_for_one_token(row), _for_one_token(before), caption, "pinned")


def _for_one_token(row: Row) -> Row:
    tokens = row.tokens or 1
    return replace(row, time_us=row.time_us / tokens, median_us=row.median_us / tokens)


def _ratio_figure(row: Row, other: Row, caption: str, kind: str) -> str:
    """How many times as fast as `other` the row is, if that can be told."""
    doubt = tie_or_noise(row, other)
    if doubt == TIE:
        return _figure(TIE, caption, kind)
    if doubt:
        return _figure("?", f"{caption}, {doubt}", kind)
    ratio = other.time_us / row.time_us
    return _figure(f"{ratio:.2f}×" if ratio < 10 else f"{ratio:.1f}×", caption, kind)


def notes(survey: Survey, pinned: Survey | None, why_no_device: str = "") -> str:
    """Caveats shown with the charts, such as a scaled-down layer or recorded data."""
    view = survey.view
    lines = [notice(_layer(view), "layer")]
    if not view.origin.device:
        text = f"Nothing runs here: these figures were {view.origin.label}. {why_no_device}"
        lines.append(notice(text.strip(), "recorded"))
    elif view.origin.device.capabilities.on_cpu:
        lines.append(notice("A CPU says nothing about a GPU. Try the recorded device."))
    mode = view.origin.modes[view.cell.subgroup_size]
    if mode in _MODES:
        lines.append(notice(_MODES[mode]))
    if survey.noise > NOISY:
        lines.append(notice(f"This machine is too noisy to rank kernels: samples spread by {survey.noise:.0%}."))
    if pinned:
        lines.append(notice(_pin_note(view, pinned), "pin"))
    return "".join(lines)


def _layer(view: View) -> str:
    full = PRESETS[view.cell.model]
    d_model, d_ff = view.widths
    text = f"{full.name}, {d_model} × {d_ff}"
    if view.widths != (full.d_model, full.d_ff):
        text += f", scaled down from {full.d_model} × {full.d_ff}"
    if full.shared_experts:
        text += ", without its shared experts"
    return text


def _settings(view: View) -> list[str]:
    cell = view.cell
    d_model, d_ff = view.widths
    return [
        cell.model,
        f"{d_model} × {d_ff}",
        cell.weights,
        f"{cell.experts} experts",
        f"top {cell.top_k}",
        f"batch {cell.tokens}",
        f"subgroup {cell.subgroup_size} {view.origin.modes[cell.subgroup_size]}",
        f"{cell.routing} routing",
        view.origin.label,
    ]


def _pin_note(view: View, pinned: Survey) -> str:
    changed = [old for old, new in zip(_settings(pinned.view), _settings(view), strict=True) if old != new]
    text = f"Pinned: {', '.join(changed) or 'these settings'}."
    if view.y:
        text += " A map does not show it; the curves do."
    elif pinned.view.x != view.x:
        text += f" Its curves were over {SLIDERS[pinned.view.x]}, so points may be missing here."
    elif pinned.jobs:
        text += " It was pinned while measuring, so points are missing."
    if pinned.view.widths != view.widths:
        text += " That layer has another size, so the two cannot be compared."
    return text


def remarks(survey: Survey) -> dict[str, str]:
    """By kernel: why it has no time at the current cell, or a caveat on its time."""
    rows = {name: survey.row(survey.view.cell, name) for name in survey.view.shown}
    return {name: f"{kernel_name(name)}: {row.reason}." for name, row in rows.items() if row and row.reason}


def kernels(survey: Survey) -> str:
    """Which kernel the plan picks and why, and how those on show fare. It is the charts' legend too."""
    view = survey.view
    colours = colours_of(view.shown)
    heading = f"<tr><th>At batch {view.cell.tokens}</th><th>time</th><th>noise</th><th></th></tr>"
    lines = "".join(_kernel_line(survey, name, colours[name]) for name in view.shown)
    kind = "vklab-long" if len(view.shown) > _MOST_ROOMY_ROWS else ""
    return f'<table class="{kind}">{heading}{lines}</table>'


def _kernel_line(survey: Survey, kernel: str, colour: str) -> str:
    view = survey.view
    row = survey.row(view.cell, kernel)
    why = survey.round(view.cell).why
    if row and row.reason:
        about = row.reason
    elif kernel != PLAN:
        about = technique(kernel, view.kernels[kernel])
    elif row and why:
        about = f"It picks {row.variant}: {why}."
    else:
        about = ""
    if row and row.is_ok:
        outcome = f"<td>{duration(row.time_us)}</td><td>+{uncertainty(row):.0%}</td>"
    else:
        outcome = f"<td>{status_word(row)}</td><td></td>"
    return (
        f"<tr><td>{legend_entry(kernel, colour)}</td>{outcome}"
        f'<td title="{escape(about)}"><div>{escape(about)}</div></td></tr>'
    )


def plan(survey: Survey) -> str:
    lines = survey.round(survey.view.cell).plan
    if not lines:
        return NOTHING_HERE
    rows = "".join(f"<tr><th>{escape(key)}</th><td>{escape(text)}</td></tr>" for key, text in lines)
    return f"<table>{rows}</table>"


def sweep_call(view: View) -> str:
    """Python that measures the view again, with more samples."""
    cell = view.cell
    axes: dict[str, object] = {}
    for name in SLIDERS:
        axes[name] = view.values(name) if name in (view.x, view.y) else getattr(cell, name)
    axes["routing"] = cell.routing
    axes["engine"] = [PLAN, *view.shown_peers]
    kernel_axes: dict[str, list[str | None]] = {}
    for name in view.ticked:
        variant = view.kernels[name]
        if variant:
            kernel_axes.setdefault(OPS[variant.op].kernel_column, [None]).append(name)  # None is the plan's pick
    axes |= kernel_axes
    axes["clock"] = "wall"
    if view.origin.device:
        axes["device"] = view.origin.device.index
    settings = "".join(f"    {name}={value!r},\n" for name, value in axes.items())
    d_model, d_ff = view.widths
    spec = f"vklab.preset({cell.model!r}, d_model={d_model}, d_ff={d_ff}, weights={cell.weights!r})"
    return f"import vklab\n\nspec = {spec}\ntable = vklab.sweep(\n    spec,\n{settings})"


def status(survey: Survey) -> str:
    view = survey.view
    if not survey.jobs:
        text = f"Done: {len(survey.table)} points"
        if survey.current and survey.current.method:
            text += f", timed in turns; {survey.current.method}."
        return escape(text)
    job = survey.jobs[0]
    where = ", ".join(f"{SLIDERS[axis]} {getattr(job.cell, axis)}" for axis in (view.x, view.y) if axis)
    text = f"Measuring at {where}; {len(survey.jobs)} rounds to go …"
    for peer in view.shown_peers:
        if peer in job.kernels and not any(peer in each.rows for each in survey.rounds.values()):
            text += f" {kernel_name(peer)} first compiles its shaders, which can take a minute."
    return escape(text)
