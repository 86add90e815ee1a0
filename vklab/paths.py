"""Where things are. The notebooks and shaders are inside an installed package, and beside it in a checkout."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent
NOTEBOOKS, SHADERS = _ROOT / "notebooks", _ROOT / "shaders"
DATA = NOTEBOOKS / "data"


def user_folder(variable: str, in_home: str) -> Path:
    """vklab's part of an XDG folder. For a user without a home, it is one where nothing can be read or written."""
    base = os.environ.get(variable) or os.path.expanduser(f"~/{in_home}")
    return Path(os.devnull if base.startswith("~") else base, "vklab")
