"""Charts (DataFrame in, altair out) and the widgets of the notebooks."""

from typing import Any

__all__ = ["Panel", "PasteBox", "Playground"]


def __getattr__(name: str) -> Any:
    """The widgets load on first use. The playground's child process imports this package, and would wait a second."""
    if name == "Panel":
        from vklab.ui.panel import Panel

        return Panel
    if name == "PasteBox":
        from vklab.ui.comparison.paste import PasteBox

        return PasteBox
    if name == "Playground":
        from vklab.ui.playground.page import Playground

        return Playground
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
