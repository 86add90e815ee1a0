"""A sweep that writes to a file as it goes, and resumes from it."""

import functools
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.bench import Bench, run_groups
from vklab.bench.points import Point
from vklab.bench.results import to_table
from vklab.bench.results_file import CutShort, format_header, format_rows, format_table, parse_table
from vklab.errors import Unsupported
from vklab.files import check_writable, replace_file
from vklab.gpu.compiler import shader_hash
from vklab.kernels.tuned import stored_winners
from vklab.peers.ggml.library import find_libraries


class Journal:
    """A file of results that grows by a line for each row. The rows that it already has are kept, whoever made them."""

    def __init__(self, path: Path) -> None:
        self.path = check_writable(path)
        self.held = self._mend(["point_id"])

    def append(self, row: Mapping[str, Any]) -> None:
        if not (self.path.exists() and self.path.stat().st_size == self._size and set(row) <= set(self._columns)):
            self._mend(list(row))
        line = format_rows(to_table([row]), self._columns).encode()
        with self.path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())  # a kernel under test can take the whole machine down
        self._size += len(line)

    def _mend(self, columns: list[str]) -> pd.DataFrame:
        """Make the file one that rows with these columns can be added to. Only half a last row is ever dropped."""
        found = data = self.path.read_bytes() if self.path.exists() else b""
        fresh = format_header([*to_table([]).columns, "point_id"]).encode()
        if fresh.startswith(data.strip()):
            data = fresh
        try:
            table = parse_table(data, self.path)
        except CutShort:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            table = parse_table(data, self.path)
            warnings.warn(f"Dropped the unfinished last line of {self.path}: {found[len(data) :]!r}", stacklevel=4)
        table = table.assign(**{name: None for name in columns if name not in table})
        self._columns = list(table.columns)
        if not data.endswith(b"\n") or format_header(self._columns).encode() not in data:
            titles = itertools.takewhile(lambda line: b"format_version" not in line, data.splitlines(keepends=True))
            data = b"".join(titles) + format_table(table).encode()
        if data != found:
            replace_file(self.path, data.decode())
        self._size = len(data)
        return table


def _engine_build(bench: Bench, engine: str) -> Any:
    """What, beside the shaders, decides the code that an engine runs."""
    if engine == "torch":
        return [package.version for package in metadata.distributions(name="torch")]
    if engine == "ggml":
        files = []
        with suppress(Unsupported):  # its rows say so
            files = find_libraries()
        settings: Any = {name: value for name, value in os.environ.items() if name.startswith("GGML_")}
    else:
        files = list((Path(__file__).parents[1] / "kernels").glob("*.py"))
        settings = stored_winners(bench.device.capabilities)
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(files)], settings


def _digest(*parts: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:20]


def resume_groups(
    bench: Bench, groups: Sequence[Sequence[Point | dict[str, Any]]], journal: Journal
) -> Iterator[dict[str, Any]]:
    """As `run_groups`, but take what the journal has from there, and add the rest to it. A crash is tried again."""
    held: list[Any] = journal.held.to_dict("records")
    done = {row["point_id"]: row for row in held if row["status"] != "failed"}
    capabilities = bench.device.capabilities
    builds = functools.cache(lambda engine: _digest(_engine_build(bench, engine)))
    place = _digest(capabilities.label, capabilities.driver, shader_hash(), asdict(bench.method))
    for group in groups:
        names = [
            "p" + _digest(place, *((asdict(entry), builds(entry.engine)) if isinstance(entry, Point) else [entry]))
            for entry in group
        ]
        wanted = {name: entry for name, entry in zip(names, group, strict=True) if name not in done}
        fresh = run_groups(bench, [list(wanted.values())])
        for name in names:
            if name not in done:
                done[name] = next(fresh) | {"point_id": name}
                journal.append(done[name])
            yield done[name]
