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
NOTEBOOKS = _ROOT / "notebooks"
SHADERS = _ROOT / "shaders"
DATA = NOTEBOOKS / "data"


def find_program(name: str) -> str | None:
    """The one in Python's own environment comes first, even if that is not activated."""
    beside_python = os.path.dirname(sys.executable)
    conda_on_windows = os.path.join(sys.prefix, "Library", "bin")
    return shutil.which(name, path=os.pathsep.join([beside_python, conda_on_windows, *os.get_exec_path()]))


def cache_folder() -> Path:
    return _user_folder(platformdirs.user_cache_path)


def data_folders() -> list[Path]:
    """The folder to write to. On macOS and Windows the XDG folder follows, since it may hold stored tunings too."""
    own = _user_folder(platformdirs.user_data_path)
    xdg = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"), "vklab")
    return [own] if own == xdg else [own, xdg]


def _user_folder(find: Callable[..., Path]) -> Path:
    """A user without a home gets a folder in which nothing can be read or written."""
    with suppress(RuntimeError):
        folder = find("vklab", appauthor=False)
        if folder.is_absolute():
            return folder
    return Path(os.devnull, "vklab")


def short_name(device_name: str) -> str:
    """What the names of a device's recordings in DATA begin with."""
    if "H100" in device_name:
        return "h100"
    name = re.sub(r"\((r|tm|llvm .*)\)", " ", device_name.lower())
    before_brackets = name.partition("(")[0]
    if re.search(r"\d", before_brackets):  # without a model number, only the chip in brackets tells devices apart
        name = before_brackets
    return "-".join(re.findall(r"[a-z0-9]+", name))
