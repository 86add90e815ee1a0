"""The playground, from a move to the page.

`controls` gives a `View` (in `settings`). The `worker` has a `meter` measure the view's cells into a `Survey`, or the
survey comes from a `recording`. `page` then shows its `figures` and `texts`. `static` does the same without Python.
"""
