"""A user's copy of the notebooks, their helpers, data and shaders, kept up to date without losing any of their work.

A ledger in the folder lists the fingerprint of every file that vklab has delivered. Any other file is the user's.
"""

import hashlib
import itertools
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from vklab.files import move_aside, replace_file
from vklab.paths import NOTEBOOKS, SHADERS

LEDGER = ".vklab-delivered"
ADDED = "added"
UPDATED = "brought up to date"

_HELPERS = Path("lessons")  # what the notebooks import
_SOLUTIONS = Path("solutions")  # never added, so that the exercises can be set as work; kept up to date if there
_NEW_VERSION = "new"  # the folder for a version whose helpers might not suit the user's own notebooks
_RENAMED = {  # notebooks that earlier releases delivered under another name
    "00_playground": "playground",
    "07_bring_your_own": "09_bring_your_own",
    "08_workbench": "10_workbench",
    "09_inside_llama_cpp": "11_inside_llama_cpp",
    "10_exercises": "08_exercises",
}


def originals() -> dict[Path, Path]:
    """The installed files, by their places in a working copy."""
    in_subfolders = "[!.]*/[!.]*.*"
    files = {}
    for path in (*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob(in_subfolders)):
        files[path.relative_to(NOTEBOOKS)] = path
    for path in SHADERS.glob(in_subfolders):
        files["shaders" / path.relative_to(SHADERS)] = path
    return files


def update(folder: Path) -> Iterator[tuple[Path, str]]:
    """Bring a working copy up to date. Yields each path that it writes, with what happened."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(f"FOLDER must be a folder, and {folder} is not")
    ledger = folder / LEDGER
    delivered = set(ledger.read_text("ascii", "replace").split()) if ledger.is_file() else set()
    installed = dict(sorted(originals().items()))
    fingerprints = {place: _fingerprint(original.resolve()) for place, original in installed.items()}

    changes_helpers = any(
        place.parent == _HELPERS and fingerprint not in delivered and (folder / place).exists()
        for place, fingerprint in fingerprints.items()
    )
    if changes_helpers and _has_own_code(folder, delivered | set(fingerprints.values())):
        yield from update(folder / _NEW_VERSION)
        yield folder / _NEW_VERSION, "this folder has the new version; your notebooks keep the helpers that they had"
        return

    yield from _follow_renames(folder)
    for place, original in installed.items():
        copy = folder / place
        if place.parent == _SOLUTIONS and not copy.exists():
            continue
        wanted = fingerprints[place]
        target = _first_replaceable(copy, delivered | {wanted})
        if _fingerprint(target) == wanted:
            continue
        if target == copy:
            yield copy, _copy(original, copy)
        elif wanted not in delivered:  # only once, so that the user can delete it
            _copy(original, target)
            yield target, f"the new version of {copy.name}, which you have edited"
    replace_file(ledger, "\n".join(sorted(delivered | set(fingerprints.values()))))


def _follow_renames(folder: Path) -> Iterator[tuple[Path, str]]:
    """Give each renamed notebook its new name, along with its .new and .old copies. Nothing is overwritten."""
    for old_stem, new_stem in _RENAMED.items():
        for old in sorted(folder.glob(f"{old_stem}.*ipynb")):
            new = old.with_name(new_stem + old.name.removeprefix(old_stem))
            if not os.path.lexists(new):
                old.rename(new)
                yield old, f"renamed to {new.name}"


def _has_own_code(folder: Path, known: set[str]) -> bool:
    """Whether the user has written or edited a notebook or a helper."""
    code = [*folder.glob("*.ipynb"), *(folder / _HELPERS).glob("[!.]*.*")]
    return any(_fingerprint(path) not in known for path in code)


def _first_replaceable(copy: Path, known: set[str]) -> Path:
    """The first of a.ipynb, a.new.ipynb, a.new2.ipynb and so on that holds nothing of the user's."""
    suffixes = itertools.chain(["", ".new"], (f".new{number}" for number in itertools.count(2)))
    paths = (copy.with_stem(copy.stem + suffix) for suffix in suffixes)
    return next(path for path in paths if not os.path.lexists(path) or _fingerprint(path) in known)


def _cells(notebook: Path) -> list[dict]:
    return json.loads(notebook.read_bytes())["cells"]


def _fingerprint(path: Path) -> str:
    """A hash of the file or, for a notebook, of the text in its cells. Empty for a link or an unreadable file."""
    if path.is_symlink():
        return ""
    try:
        if path.suffix == ".ipynb":
            texts = ["".join(cell["source"]) for cell in _cells(path)]
            content = json.dumps([text for text in texts if text]).encode()  # running the last cell adds an empty one
        else:
            content = path.read_bytes()
    except (OSError, ValueError, LookupError, TypeError):
        return ""
    return hashlib.sha256(content).hexdigest()[:16]


def _has_been_run(path: Path) -> bool:
    return path.suffix == ".ipynb" and path.exists() and any(cell.get("execution_count") for cell in _cells(path))


def _copy(original: Path, copy: Path) -> str:
    """Copy atomically, and say what happened. A notebook that has been run holds results, so it is moved aside."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    outcome = UPDATED if copy.exists() else ADDED
    draft = copy.with_name(f".vklab-{secrets.token_hex()}.tmp")
    try:
        shutil.copyfile(original, draft)  # without the mode: an installed original may be read-only
        kept = move_aside(copy) if _has_been_run(copy) else None
        draft.replace(copy)
    finally:
        draft.unlink(missing_ok=True)
    if kept:
        return f"{outcome}; your run of the old one is in {kept.name}"
    return outcome
