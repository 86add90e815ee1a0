"""A user's copy of the notebooks, their data and the shaders, kept up to date without losing any of their work."""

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

LEDGER = ".vklab-delivered"  # the fingerprint of every file that vklab has put into this folder
FIRST_RELEASE = Path(__file__).with_name("first_release.txt")  # the same for a release that kept no ledger
ADDED, UPDATED = "added", "brought up to date"


def originals() -> dict[Path, Path]:
    """By their places in a working copy."""
    lessons = [*NOTEBOOKS.glob("*.ipynb"), *NOTEBOOKS.glob("[!.]*/[!.]*.*")]
    found = {path.relative_to(NOTEBOOKS): path for path in lessons}
    return found | {"shaders" / path.relative_to(SHADERS): path for path in SHADERS.glob("[!.]*/[!.]*.*")}


def _cells(path: Path) -> list[dict]:
    return json.loads(path.read_bytes())["cells"]


def fingerprint(path: Path) -> str:
    """A hash of the file or, for a notebook, of the text in its cells. Empty for a link or an unreadable file."""
    if path.is_symlink():
        return ""
    try:
        texts = ["".join(cell["source"]) for cell in _cells(path)] if path.suffix == ".ipynb" else None
        content = path.read_bytes() if texts is None else json.dumps([text for text in texts if text]).encode()
    except (OSError, ValueError, LookupError, TypeError):
        return ""
    return hashlib.sha256(content).hexdigest()[:16]


def _copy(original: Path, copy: Path) -> str:
    """Copy atomically. A notebook that has been run holds the user's results, so it is first moved aside."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    draft, outcome = copy.with_name(f".vklab-{secrets.token_hex()}.tmp"), UPDATED if copy.exists() else ADDED
    try:
        shutil.copyfile(original, draft)  # without the mode: an installed original may be read-only
        if copy.suffix == ".ipynb" and copy.exists() and any(cell.get("execution_count") for cell in _cells(copy)):
            outcome += f"; your run of the old one is in {Path(move_aside(copy) or '').name}"
        draft.replace(copy)
    finally:
        draft.unlink(missing_ok=True)
    return outcome


def update(folder: Path) -> Iterator[tuple[Path, str]]:
    """Yields each file that it writes, with what happened. A new version of an edited file is delivered once."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise ValueError(f"FOLDER must be a folder, and {folder} is not")
    ledgers = [path for path in (FIRST_RELEASE, folder / LEDGER) if path.is_file()]
    delivered = {word for path in ledgers for word in path.read_text("ascii", "replace").split()}
    current = {folder / place: (path, fingerprint(path.resolve())) for place, path in sorted(originals().items())}
    for copy, (original, wanted) in current.items():
        beside = (copy.with_stem(f"{copy.stem}.new{count if count > 1 else ''}") for count in itertools.count(1))
        free = next(
            path
            for path in itertools.chain([copy], beside)
            if not os.path.lexists(path) or fingerprint(path) in {*delivered, wanted}
        )
        if fingerprint(free) != wanted and (free == copy or wanted not in delivered):
            outcome = _copy(original, free)
            yield free, outcome if free == copy else f"the new version of {copy.name}, which you have edited"
    replace_file(folder / LEDGER, "\n".join(sorted({*delivered, *(each for _, each in current.values())})))
