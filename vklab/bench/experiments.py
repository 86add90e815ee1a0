"""Users' copies of the first release's notebooks import their experiments from here. They live with the lessons."""

import importlib
import sys

__path__: list[str] = []
for _lesson in ("formats", "ladder", "real_routing"):
    sys.modules[f"{__name__}.{_lesson}"] = importlib.import_module(f"vklab.ui.lessons.{_lesson}")
