"""The notebooks in a browser. `vklab demo` and `vklab lab` serve them to this machine only, behind a token.

Each command imports its server or exporter as it starts, since those take seconds that other commands need not wait.
"""

import argparse
import os
from typing import Any

from vklab.arguments import check_int
from vklab.cli import working_copy
from vklab.cli.outputs import path
from vklab.paths import NOTEBOOKS

PLAYGROUND = "playground.ipynb"


def add_parser(subparsers: Any) -> None:
    demo = subparsers.add_parser("demo", help="serve the playground with its code hidden, for a projector")
    demo.add_argument("--theme", choices=("light", "dark"), default="light", help="default: %(default)s")
    lab = subparsers.add_parser(
        "lab",
        help="open JupyterLab on a working copy of the notebooks",
        description="Copies the notebooks, their code and data, and the shaders into FOLDER, and opens "
        "JupyterLab there. Files that you have not edited are brought up to date. An edited one stays, and gets the "
        "new version beside it. The shaders are copies to read and to start from: vklab runs its own.",
    )
    lab.add_argument(
        "folder", metavar="FOLDER", nargs="?", type=path, default="vklab-notebooks", help="default: %(default)s"
    )
    site = subparsers.add_parser("site", help="write the lessons and the playground as pages that need no server")
    site.add_argument(
        "folder", metavar="FOLDER", nargs="?", type=path, default="vklab-site", help="default: %(default)s"
    )
    site.set_defaults(run=run_site)
    for parser, run in ((demo, run_demo), (lab, run_lab)):
        parser.add_argument("--port", type=int, help="default: the server's usual one, or the next that is free")
        parser.add_argument("--no-browser", action="store_true", help="only print the address")
        parser.set_defaults(run=run)


def _server_options(arguments: argparse.Namespace) -> list[str]:
    options = []
    if arguments.port is not None:
        options.append(f"--port={check_int('--port', arguments.port, 1, 65535)}")
    if arguments.no_browser:
        options.append("--no-browser")
    return options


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
    options = _server_options(arguments)
    folder = arguments.folder.absolute()
    written = dict(working_copy.update(folder))
    for file, outcome in written.items():
        if outcome not in (working_copy.ADDED, working_copy.UPDATED):
            print(f"{file.name}: {outcome}.")
    print(f"Added or brought up to date: {len(written)} files in {folder}.", flush=True)
    os.chdir(folder)
    from jupyterlab.labapp import LabApp

    start = f"--LabApp.default_url=/lab/tree/{PLAYGROUND}"
    LabApp.launch_instance(["--ip=127.0.0.1", "--allow-root", f"--ServerApp.root_dir={folder}", start, *options])
    return 0


def run_site(arguments: argparse.Namespace) -> int:
    from vklab.ui import site

    folder = arguments.folder.absolute()
    pages, copies = site.build(folder)
    for copy in copies:
        print(f"An edited file is kept as {copy}")
    print(f"Wrote {len(pages)} pages. Open {folder / 'index.html'}")
    return 0
