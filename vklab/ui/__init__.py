"""Charts (DataFrame in, altair out) and the widgets of the notebooks. `Playground` is the public name."""

from typing import Any

__all__ = ["Playground"]


def __getattr__(name: str) -> Any:
    """The playground's child processes import this package too, and start a second sooner without the widgets."""
    if name != "Playground":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vklab.ui.playground.page import Playground

    return Playground
