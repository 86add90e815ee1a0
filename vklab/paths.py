"""Where things are. The notebooks and shaders are inside an installed package, and beside it in a checkout."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).parent
_ROOT = _PACKAGE if (_PACKAGE / "notebooks").is_dir() else _PACKAGE.parent
NOTEBOOKS, SHADERS = _ROOT / "notebooks", _ROOT / "shaders"
DATA = NOTEBOOKS / "data"


def find_program(name: str) -> str | None:
    """The one in Python's own environment comes first, even if that is not activated."""
    own = Path(sys.executable).parent, Path(sys.prefix, "Library", "bin")  # the second is conda's on Windows
    return shutil.which(name, path=os.pathsep.join([*map(str, own), *os.get_exec_path()]))


def _user_folder(find: Callable[..., Path]) -> Path:
    """A user without a home gets a folder in which nothing can be read or written."""
    with suppress(RuntimeError):
        if (folder := find("vklab", appauthor=False)).is_absolute():
            return folder
    return Path(os.devnull, "vklab")


def cache_folder() -> Path:
    return _user_folder(platformdirs.user_cache_path)


def data_folders() -> list[Path]:
    """The folder to write to, then the XDG folder if that is another: the first release used it on every system."""
    xdg = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "vklab")
    return list(dict.fromkeys([_user_folder(platformdirs.user_data_path), xdg]))


def short_name(device_name: str) -> str:
    """What the names of a device's recordings in DATA begin with."""
    name = re.sub(r"\((r|tm|llvm .*)\)", " ", device_name.lower())
    if re.match(r"[^(]*\d", name):  # without a model number, only the chip in brackets tells devices apart
        name = name.partition("(")[0]
    return "h100" if "H100" in device_name else "-".join(re.findall(r"[a-z0-9]+", name))
