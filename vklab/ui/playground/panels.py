"""What the playground says in words: a survey in, HTML out."""

from html import escape

import pandas as pd

from vklab.kernels.names import named
from vklab.moe.presets import PRESETS
from vklab.ui.palette import colour, glyph
from vklab.ui.playground.settings import PEER
from vklab.ui.playground.survey import Survey

_MODES = {
    "clustered": "Clustered: the device's subgroups are split, and part of their work is masked.",
    "emulated": "Emulated: right answers, but no evidence about such hardware.",
}


def duration(time_us: float) -> str:
    return f"{time_us:.3g} µs" if time_us < 999.5 else f"{time_us / 1000:,.{int(time_us < 1e5)}f} ms"


def notice(text: str, kind: str = "warning") -> str:
    return f'<div class="vklab-{kind}">{escape(text)}</div>'


def _figure(value: str, caption: str, kind: str = "") -> str:
    return f'<div class="vklab-figure {kind}"><b>{escape(value)}</b>{escape(caption)}</div>'


def _times(table: pd.DataFrame, tokens: int) -> dict[str, float]:
    rows = table[(table["status"] == "ok") & (table["tokens"] == tokens)]
    return dict(zip(rows["kernel"], rows["time_us"], strict=True))


def headline(survey: Survey, pinned: Survey | None) -> str:
    """The current point, in a few large figures."""
    if not survey.current:
        return _figure("…", "measuring")
    (kernel, tokens), table = survey.current_job, survey.table
    row = table[(table["kernel"] == kernel) & (table["tokens"] == tokens)].iloc[0]
    if row["status"] != "ok":
        return _figure("FAIL" if row["status"] == "wrong" else row["status"], row["reason"], "vklab-fail")
    figures = [
        _figure(f"{row['tokens_per_s']:,.0f}", "tokens/s"),
        _figure(duration(row["time_us"]), f"at batch {tokens}"),
        _figure("✓ pass", f"error {row['error']:.0e}", "vklab-pass"),
    ]
    if survey.limits:
        figures.append(_figure(f"{row['over_floor']:.1f}×", "the floor's time"))
    if pinned and (pinned_us := _times(pinned.table, tokens).get(kernel)):
        figures.append(_figure(f"{pinned_us / row['time_us']:.2f}×", "pinned speed"))
    return "".join(figures)


def layer_note(survey: Survey) -> str:
    """The layer that really runs, and each way in which that is not the real thing."""
    settings = survey.settings
    spec, full = settings.spec, PRESETS[settings.model]
    caveats = [_MODES.get(settings.plan.lanes.mode, "")]
    if (spec.d_model, spec.d_ff) != (full.d_model, full.d_ff):
        caveats.insert(0, f"Scaled down for this device: {full.name} is really {full.d_model} × {full.d_ff}.")
    shared = "; shared experts are left out" if spec.shared_experts else ""
    return notice(settings.describe() + shared, "layer") + "".join(notice(text) for text in caveats if text)


def _outcome(survey: Survey, kernel: str) -> tuple[str, str]:
    """A kernel's time at the current batch, or a word and the reason why it has none."""
    tokens, last = survey.settings.tokens, survey.last_batch(kernel)
    result = survey.results.get((kernel, tokens))
    if not result and last and last < tokens:
        result = survey.results[kernel, last]
        if result.row["status"] == "ok":
            return "cut off", f"too slow to go on: {duration(result.row['time_us'])} at batch {last}"
    if not result:
        return "…", ""
    if result.row["status"] == "ok":
        return duration(result.row["time_us"]), ""
    reason = result.row["reason"].removeprefix(f"{kernel} cannot run on {survey.settings.device.name}: ")
    return {"wrong": "FAIL", "unsupported": "cannot run"}.get(result.row["status"], "failed"), reason


def kernels(survey: Survey) -> str:
    """Which kernel the plan picks and why, and how each of the others fares."""
    plan = survey.settings.plan
    rows = []
    for name in survey.kernels:
        outcome, reason = _outcome(survey, name)
        technique = named()[name].technique if name in named() else "llama.cpp's own Vulkan backend."
        label, why = name + " (llama.cpp)" * (name == PEER), reason or technique
        hint = why + (f"\nNot the plan's pick: {plan.rejected[name]}." if name in plan.rejected and not reason else "")
        cells = (
            f'<td><i style="color:{colour(name)}">{glyph(name)}</i>{escape(label)}</td><td>{escape(outcome)}</td>'
            f'<td title="{escape(hint)}"><div>{escape(why)}</div></td>'
        )
        rows.append(f'<tr class="{"vklab-picked" * (name == plan.variant)}">{cells}</tr>')
    details = "".join(f"<tr><td>{escape(label)}</td><td>{escape(text)}</td></tr>" for label, text in plan.lines())
    peer = survey.results.get((PEER, 1)) if survey.settings.with_peer else None
    return (
        f"<h4>At batch {plan.tokens} the plan picks {escape(plan.variant)}</h4>"
        f"<p>Why: {escape(plan.reason)}.</p>"
        + (notice(f"No llama.cpp curve. {peer.row['reason']}") if peer and peer.row["status"] != "ok" else "")
        + f'<table class="vklab-kernels">{"".join(rows)}</table>'
        f"<details><summary>The whole plan, and why not the others</summary><table>{details}</table></details>"
    )
