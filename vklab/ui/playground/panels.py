"""What the playground says in words: a survey in, HTML out."""

from html import escape

from vklab.kernels.variant import BaseVariant
from vklab.moe.presets import PRESETS
from vklab.results.ties import NOISY, spread, tied
from vklab.ui.palette import colour_scale, glyph
from vklab.ui.playground.settings import PEER, PLAN, SLIDERS, Row, View
from vklab.ui.playground.survey import Survey

_MODES = {
    "clustered": "Clustered: the device's subgroups are split, and part of their work is masked.",
    "emulated": "Emulated: right answers, but no evidence about such hardware.",
}
_STATUS_WORDS = {"wrong": "FAIL", "unsupported": "cannot run"}


def kernel_name(kernel: str) -> str:
    return {PLAN: "the plan", PEER: "llama.cpp"}.get(kernel, kernel)


def technique(variant: BaseVariant | None) -> str:
    return variant.technique if variant else "llama.cpp's own Vulkan backend, on the same weights."


def duration(time_us: float) -> str:
    return f"{time_us:.3g} µs" if time_us < 999.5 else f"{time_us / 1000:,.{(time_us < 1e4) + (time_us < 1e5)}f} ms"


def rate(row: Row) -> str:
    return f"{row['tokens_per_s']:,.{int(row['tokens_per_s'] < 100)}f}"


def _times(ratio: float) -> str:
    return f"{ratio:.{1 + (ratio < 10)}f}×"


def notice(text: str, kind: str = "warning") -> str:
    return f'<div class="vklab-{kind}" title="{escape(text)}">{escape(text)}</div>'


def _figure(value: str, caption: str, kind: str = "") -> str:
    return f'<div class="vklab-figure {kind}"><b>{escape(value)}</b>{escape(caption)}</div>'


def _word(row: Row | None) -> str:
    """For a row that has no time."""
    return str(_STATUS_WORDS.get(row["status"], row["status"])) if row else "…"


def headline(survey: Survey, pinned: Survey | None) -> str:
    """The plan's pick at the current cell, in a few large figures."""
    view, row = survey.view, survey.current
    if not row or row["status"] != "ok":
        return _figure(_word(row), row["reason"] if row else "measuring", "vklab-fail")
    figures = [_figure(rate(row), "tokens/s so far" if row.get("quick look") else "tokens/s", "vklab-rate")]
    if PEER in view.shown:
        peer = survey.row(view.cell, PEER)
        if peer and peer["status"] == "ok":
            value = "≈ 1×" if tied(row, peer) else _times(peer["time_us"] / row["time_us"])
            figures.append(_figure(value, "llama.cpp's speed", "vklab-peer"))
        else:
            figures.append(_figure("–" if peer else "…", "llama.cpp's speed", "vklab-peer"))
    figures.append(_figure(f"{row['over_floor']:.1f}×" if "over_floor" in row else "…", "the floor's time"))
    figures.append(_figure("✓ pass", f"error {row['error']:.0e}", "vklab-pass"))
    if pinned and (before := pinned.right(pinned.view.cell).get(PLAN)):
        ratio = row["tokens_per_s"] / before["tokens_per_s"]
        value = _times(ratio) if pinned.view.widths == view.widths else "–"
        figures.append(_figure(value, f"pinned: {rate(before)}", "vklab-pinned"))
    return "".join(figures)


def _describe(view: View) -> list[str]:
    cell = view.cell
    return [
        cell.model,
        "{} × {}".format(*view.widths),
        cell.weights,
        f"{cell.experts} experts",
        f"top {cell.top_k}",
        f"batch {cell.tokens}",
        f"subgroup {cell.subgroup_size} {view.source.modes[cell.subgroup_size]}",
        f"{cell.routing} routing",
        view.source.label,
    ]


def notes(survey: Survey, pinned: Survey | None) -> str:
    """Each way in which the figures are not what they might be taken for."""
    view, full = survey.view, PRESETS[survey.view.cell.model]
    layer = "{}, {} × {}".format(full.name, *view.widths)
    if view.widths != (full.d_model, full.d_ff):
        layer += f", scaled down from {full.d_model} × {full.d_ff}"
    lines = [notice(layer + ", without its shared experts" * bool(full.shared_experts), "layer")]
    if not view.source.device:
        lines.append(notice(f"Nothing runs here: these figures were {view.source.label}.", "recorded"))
    elif view.source.device.capabilities.kind == "cpu":
        lines.append(notice("A CPU says nothing about a GPU. Try the recorded device."))
    if mode := _MODES.get(view.source.modes[view.cell.subgroup_size]):
        lines.append(notice(mode))
    if survey.noise > NOISY:
        lines.append(notice(f"This machine is too noisy to rank kernels: samples spread by {survey.noise:.0%}."))
    if pinned:
        changed = [old for old, new in zip(_describe(pinned.view), _describe(view), strict=True) if old != new]
        text = f"Pinned: {', '.join(changed) or 'these settings'}."
        if pinned.jobs:
            text += " It was pinned while measuring, so points are missing."
        if pinned.view.widths != view.widths:
            text += " That layer has another size, so the two cannot be compared."
        lines.append(notice(text, "pin"))
    return "".join(lines)


def kernels(survey: Survey) -> str:
    """Which kernel the plan picks and why, and how those on show fare. It is the charts' legend too."""
    view, current = survey.view, survey.current or {}
    scale = colour_scale(view.shown)
    colours, lines = dict(zip(scale["domain"], scale["range"], strict=True)), []
    for name in view.shown:
        row = survey.row(view.cell, name)
        if name != PLAN:
            about = technique(view.kernels[name])
        else:
            about = f"It picks {current['variant']}: {current['why']}." if "why" in current else ""
        outcome, width = _word(row), ""
        if row and row["status"] == "ok":
            outcome, width = duration(row["time_us"]), f"+{spread(row):.0%}"
        about = (row and row["reason"]) or about
        lines.append(
            f'<tr><td><i style="color:{colours[name]}">{glyph(name)}</i>{escape(kernel_name(name))}</td>'
            f'<td>{outcome}</td><td>{width}</td><td title="{escape(about)}"><div>{escape(about)}</div></td></tr>'
        )
    heading = f"<tr><th>At batch {view.cell.tokens}</th><th>time</th><th>spread</th><th></th></tr>"
    return f'<table class="{"vklab-long" * (len(lines) > 6)}">{heading}{"".join(lines)}</table>'


def plan(survey: Survey) -> str:
    lines = (survey.current or {}).get("plan", [])
    return f"<table>{''.join(f'<tr><th>{escape(key)}</th><td>{escape(text)}</td></tr>' for key, text in lines)}</table>"


def sweep_call(view: View) -> str:
    """Python that measures the view again, with more samples."""
    cell, (d_model, d_ff) = view.cell, view.widths
    axes: dict[str, object] = {
        name: view.values(name) if name in (view.x, view.y) else getattr(cell, name) for name in SLIDERS
    }
    axes |= {"routing": cell.routing, "engine": [PLAN, *[PEER] * (PEER in view.ticked)]}
    for axis, op in (("variant", "mul_mat_id"), ("router", "topk_moe")):  # None is the plan's pick
        if names := [name for name in view.ticked if (variant := view.kernels[name]) and variant.op == op]:
            axes[axis] = [None, *names]
    axes |= {"clock": "wall"} | ({"device": view.source.device.index} if view.source.device else {})
    settings = "".join(f"    {name}={value!r},\n" for name, value in axes.items())
    spec = f"vklab.preset({cell.model!r}, d_model={d_model}, d_ff={d_ff}, weights={cell.weights!r})"
    return f"import vklab\n\nspec = {spec}\ntable = vklab.sweep(\n    spec,\n{settings})"


def status(survey: Survey) -> str:
    if not survey.jobs:
        method = (survey.current or {}).get("method")
        return escape(f"Done: {len(survey.table)} points" + f", timed in turns; {method}." * bool(method))
    cell, names = survey.jobs[0]
    where = ", ".join(f"{SLIDERS[axis]} {getattr(cell, axis)}" for axis in (survey.view.x, survey.view.y) if axis)
    starting = PEER in names and not any(PEER in rows for rows in survey.rounds.values())
    wait = " llama.cpp first compiles its shaders, which can take a minute." * starting
    return f"Measuring at {where}; {len(survey.jobs)} rounds to go …{wait}"
