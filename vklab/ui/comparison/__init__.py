"""The chart of a comparison, and a box for pasted benchmark output."""

from vklab.ui.comparison.paste import PasteBox

__all__ = ["PasteBox"]
