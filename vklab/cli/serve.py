"""`vklab demo` and `vklab lab`: the notebooks in a browser, served to this machine only and behind a token."""

import argparse
import os
import secrets
import shutil
from pathlib import Path
from typing import Any

from vklab.arguments import check_int
from vklab.paths import NOTEBOOKS

PLAYGROUND = "00_playground.ipynb"


def add_parser(subparsers: Any) -> None:
    demo = subparsers.add_parser("demo", help="serve the playground with its code hidden, for a projector")
    demo.add_argument("--theme", choices=("light", "dark"), default="light", help="default: %(default)s")
    lab = subparsers.add_parser(
        "lab",
        help="open JupyterLab on a working copy of the notebooks",
        description="Copies the notebooks and their data into FOLDER, and opens JupyterLab there. A file that is "
        "already there is never replaced: to get a fresh copy of one, delete or rename it.",
    )
    lab.add_argument(
        "folder", metavar="FOLDER", nargs="?", type=Path, default="vklab-notebooks", help="default: %(default)s"
    )
    for parser, run in ((demo, run_demo), (lab, run_lab)):
        parser.add_argument("--port", type=int, help="default: the server's usual one, or the next that is free")
        parser.add_argument("--no-browser", action="store_true", help="only print the address")
        parser.set_defaults(run=run)


def add_missing(folder: Path) -> list[Path]:
    """Copy the notebooks and data that `folder` lacks, and return them. Each arrives whole or not at all."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(f"FOLDER must be a folder, and {folder} is not")
    added = []
    for original in sorted([*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("data/*.*")]):
        if not os.path.lexists(copy := folder / original.relative_to(NOTEBOOKS)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft = copy.with_name(f".vklab-{secrets.token_hex()}.tmp")
            try:
                shutil.copyfile(original, draft)  # without the mode: an installed original may be read-only
                added.append(draft.rename(copy))
            finally:
                draft.unlink(missing_ok=True)
    return added


def _server_options(arguments: argparse.Namespace) -> list[str]:
    port = [] if arguments.port is None else [f"--port={check_int('--port', arguments.port, 1, 65535)}"]
    return [*port, *["--no-browser"] * arguments.no_browser]


def _set_xsrf_cookie(request: Any, **_: Any) -> None:
    """A closing page asks Voilà to end its kernel, which is refused without this cookie. Reading the token sets it."""
    _ = request.xsrf_token


def run_demo(arguments: argparse.Namespace) -> int:
    from traitlets.config import Config
    from voila.app import Voila

    options = ["--Voila.ip=127.0.0.1", "--token", f"--theme={arguments.theme}", *_server_options(arguments)]
    settings = {
        "VoilaConfiguration": {"strip_sources": True, "prelaunch_hook": _set_xsrf_cookie},
        "VoilaExporter": {"exclude_markdown": True},
        "MappingKernelManager": {"cull_idle_timeout": 60, "cull_interval": 10},  # for a page that could not ask
    }
    Voila.launch_instance([str(NOTEBOOKS / PLAYGROUND), *options], config=Config(settings))
    return 0


def run_lab(arguments: argparse.Namespace) -> int:
    options, folder = _server_options(arguments), arguments.folder.expanduser().absolute()
    print(f"Added {len(add_missing(folder))} files to {folder}; those already there are untouched.", flush=True)
    os.chdir(folder)
    from jupyterlab.labapp import LabApp

    start = f"--LabApp.default_url=/lab/tree/{PLAYGROUND}"
    LabApp.launch_instance(["--ip=127.0.0.1", "--allow-root", f"--ServerApp.root_dir={folder}", start, *options])
    return 0
