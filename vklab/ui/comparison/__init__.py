"""The chart of a comparison, and a box for pasted benchmark output."""
