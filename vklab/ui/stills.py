"""What a saved notebook keeps of a widget: its figures, as plain output.

A widget lives only as long as its kernel. So each is followed by a still copy, whose style sheet shows whichever of the
two works. With $VKLAB_PUBLISH set there is no widget, and each part is an output of its own, as GitHub needs.
"""

import base64
import html
import json
import os
import re
from collections.abc import Iterable
from typing import Any
from xml.etree import ElementTree

import altair as alt
import pandas as pd
import vl_convert
from IPython.display import DisplayHandle, display

Part = alt.TopLevelMixin | pd.DataFrame | str  # text may have **bold** and `code`
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_STYLE = """<style>
/* The still shows, and the output before it is hidden, unless that output holds a live widget. */
.vklab-still { display: none }
.jp-OutputArea-child:not(:has(.vklab-live)) + .jp-OutputArea-child .vklab-still { display: block }
.jp-OutputArea-child:not(:has(.vklab-live)):has(+ .jp-OutputArea-child .vklab-still) { display: none }
.jp-OutputArea-child:has(.vklab-live) + .jp-OutputArea-child:has(.vklab-still) { display: none }
</style>"""


def publishing() -> bool:
    return bool(os.environ.get("VKLAB_PUBLISH"))


def printable(value: Any) -> Any:
    """Text that is safe in a chart. Other values pass unchanged.

    A control character would abort the SVG renderer, so it is written as its escape. altair puts a chart into HTML as
    a script, which "</" or "<!" could end, so an invisible word joiner goes between the two characters.
    """
    if not isinstance(value, str):
        return value
    escaped = _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), value)
    return re.sub("<(?=[/!])", "<\u2060", escaped)


def as_html(part: pd.DataFrame | str) -> str:
    if isinstance(part, pd.DataFrame):
        return part.to_html(index=False, border=0, na_rep="", float_format="{:,.4g}".format)
    text = re.sub(r"\*\*(.+?)\*\*", r"<b>\1</b>", html.escape(part))
    return "<p>" + re.sub(r"`(.+?)`", r"<code>\1</code>", text) + "</p>"


def _all_printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {printable(key): _all_printable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_all_printable(each) for each in value]
    return printable(value)


def _output(part: Part | dict[str, Any]) -> dict[str, str]:
    """The part as a notebook's output, by MIME type. A chart may be given as its specification."""
    if isinstance(part, pd.DataFrame | str):
        return {"text/html": as_html(part)}
    spec = _all_printable(part if isinstance(part, dict) else part.to_dict(validate=False))
    try:
        svg = vl_convert.vegalite_to_svg(json.dumps(spec), allowed_base_urls=[])
    except ValueError as error:
        return {"text/html": as_html(f"This chart could not be kept: {error}")}
    return {"image/svg+xml": svg, "text/plain": _description(svg)}


def _description(svg: str) -> str:
    """For those who cannot see a chart: Vega's own descriptions of its titles, axes and legends."""
    labels = []
    for element in ElementTree.fromstring(svg).iter():
        if element.get("aria-roledescription") in ("title", "subtitle", "axis", "legend"):
            labels.append(element.get("aria-label", ""))
    return ". ".join(["A chart", *dict.fromkeys(labels)])


def _inline(output: dict[str, str]) -> str:
    if "text/html" in output:
        return output["text/html"]
    encoded = base64.b64encode(output["image/svg+xml"].encode()).decode()
    return f'<p><img alt="{html.escape(output["text/plain"])}" src="data:image/svg+xml;base64,{encoded}"></p>'


def _still(parts: Iterable[Part | dict[str, Any]]) -> dict[str, str]:
    kept = "<p><i>This is a saved copy. Run the notebook to use the controls.</i></p>"
    kept += "".join(_inline(_output(part)) for part in parts)
    return {"text/html": f'{_STYLE}<div class="vklab-still tex2jax_ignore">{kept}</div>'}


def display_with_still(widget: Any, parts: Iterable[Part | dict[str, Any]] = ()) -> DisplayHandle | None:
    """For a widget's `_ipython_display_`. Returns the still, for `renew_still`, if there is one."""
    if publishing():
        display(*map(_output, parts), raw=True)
        return None
    still = _still(parts)
    widget.add_class("vklab-live")
    view = {"model_id": widget.model_id, "version_major": 2, "version_minor": 0}
    display({"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True)
    return display(still, raw=True, display_id=True)


def renew_still(still: DisplayHandle, parts: Iterable[Part | dict[str, Any]]) -> None:
    still.update(_still(parts), raw=True)
