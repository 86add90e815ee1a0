"""One colour for each kernel, the same in every chart.

Most are Paul Tol's, chosen for colour-blind readers. None but INK is nearly black, which a dark theme turns white.
"""

import zlib
from collections.abc import Iterable

from vklab.bench.engine import ENGINES
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.results.table import STAGE_COLUMNS

INK = "#222222"
GREY = "#888888"
GRID = "#88888826"
PASS = "#117733"
FAIL = "#CC3311"
STAGES = tuple(column.removesuffix("_us") for column in STAGE_COLUMNS)

_MUTED = ("#999933", "#7744DD", "#88CCEE", "#CC6677", "#DDCC77", "#44AA99", "#117733", "#AA4499", "#BB2266")
_LIGHT = ("#77AADD", "#99DDFF", "#EE8866", "#EEDD88", "#44BB99", "#AAAA00", "#BBCC33", "#FFAABB", "#DDDDDD")
_DARK = ("#774411", "#994455", "#009988", "#5588CC")
_SPARE = ("#EE3377", "#33BBEE", "#997700", "#6699CC", "#663333", "#225555")
SHAPES = {"circle": "●", "square": "■", "triangle-up": "▲", "diamond": "◆", "triangle-down": "▼", "cross": "✚"}
_DASH = "M-1,-.2H1V.2H-1Z"  # a flat bar, as an SVG path
_PEERS = [name for name, engine in ENGINES.items() if engine.is_peer]
# The known names take these colours in the order in which they are listed or registered.
_COLOURS = {
    "vklab": INK,
    **dict(zip(VARIANTS, ("#666633", *_MUTED, *_DARK), strict=False)),
    **dict(zip(ROUTERS, ("#004488", "#DDAA33", "#BB5566"), strict=False)),
    **dict(zip(_PEERS, ("#EE7733", "#0077BB"), strict=False)),
    "floor": GREY,
    **dict(zip(STAGES, _LIGHT, strict=False)),
}
_POSITIONS = {name: position for position, name in enumerate(_COLOURS)}


def _position(name: str) -> int:
    """A known name's place among the colours. Any other name gets a number beyond them, from a hash of it."""
    return _POSITIONS.get(name, len(_POSITIONS) + zlib.crc32(name.encode()))


def colour(name: str) -> str:
    """The colour that a name has in all of the lab's charts, as "#RRGGBB".

    Args:
        name: A variant, router, engine, stage or "floor". Any other has a spare colour, the same in every process.
    """
    return _COLOURS.get(name) or _SPARE[_position(name) % len(_SPARE)]


def _shape(name: str) -> str:
    return list(SHAPES)[_position(name) % len(SHAPES)]


def glyph(name: str) -> str:
    """The shape of this name's points, as a character."""
    return SHAPES[_shape(name)]


def in_order(names: Iterable[str]) -> list[str]:
    """Each name once: the lab's own in their usual order, then the others as they came."""
    return sorted(dict.fromkeys(names), key=lambda name: _POSITIONS.get(name, len(_POSITIONS)))


def colours_of(names: Iterable[str]) -> dict[str, str]:
    """For the names of one chart, in order. Where two would share a spare colour, the later takes a free one."""
    colours: dict[str, str] = {}
    for name in in_order(names):
        free = [each for each in (colour(name), *_SPARE) if each not in colours.values()]
        colours[name] = free[0] if free else colour(name)
    return colours


def colour_scale(names: Iterable[str]) -> dict[str, list[str]]:
    colours = colours_of(names)
    return {"domain": list(colours), "range": list(colours.values())}


def shape_scale(names: Iterable[str]) -> dict[str, list[str]]:
    """A second cue, since no dozen colours are all distinct to every eye."""
    domain = in_order(names)
    return {"domain": domain, "range": [_DASH if name == "floor" else _shape(name) for name in domain]}
