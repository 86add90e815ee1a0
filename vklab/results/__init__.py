"""Rows of results: their files, and how two of them compare. Nothing here needs a device."""
