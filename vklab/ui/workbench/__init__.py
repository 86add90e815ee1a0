"""Write your own kernel. `%load_ext vklab.ui.workbench` adds `%shader`, `%%shader` and `%exercise` to a notebook."""

from typing import Any

from vklab.workbench.check import check
from vklab.workbench.edits import add_shader

__all__ = ["add_shader", "check"]


def load_ipython_extension(shell: Any) -> None:
    """IPython calls this for `%load_ext`, with itself as `shell`."""
    from vklab.ui.workbench.magics import Workbench  # a script needs no IPython

    shell.register_magics(Workbench)
