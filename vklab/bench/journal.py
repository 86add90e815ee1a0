"""A sweep that writes to a file as it goes, and resumes from it."""

import functools
import hashlib
import itertools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from vklab.bench.measure import Bench, Entry, find_engine, run_groups
from vklab.bench.point import Point
from vklab.files import check_writable, replace_file
from vklab.moe.weights import LayerWeights
from vklab.results.files import CutShort, format_header, format_rows, format_table, parse_table
from vklab.results.table import to_table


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


def _digest(*parts: Any) -> str:
    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.generic) else str(value)

    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=plain).encode()).hexdigest()[:20]


def _weights_digest(weights: LayerWeights | None) -> list[str]:
    parts = [getattr(part, "raw", part) for part in vars(weights).values()] if weights else []
    return [hashlib.sha256(np.ascontiguousarray(part)).hexdigest() for part in parts if isinstance(part, np.ndarray)]


def resume_groups(bench: Bench, groups: Sequence[Sequence[Entry]], journal: Journal) -> Iterator[dict[str, Any]]:
    """As `run_groups`, but take the verdicts that the journal has from there, and add the rest to it.

    A point that crashed or could not run is tried again, since the cause, such as a lack of memory, may have passed.
    """
    held: dict[str, Any] = {row["point_id"]: row for row in journal.held.to_dict("records")}
    done = {name: row for name, row in held.items() if row["status"] in ("ok", "wrong")}
    identity = functools.cache(lambda engine: _digest(find_engine(engine).identity(bench.device)))
    weights_digest = functools.cache(_weights_digest)

    def point_id(entry: Entry) -> str:
        if not isinstance(entry, Point):
            return "p" + _digest(entry)
        row = bench.blank_row(replace(entry, labels={}))  # it has the device, the shaders and the routing
        method = asdict(bench.method) | {"free_bytes": None}  # that differs from run to run
        settings = asdict(entry.spec), entry.policy.fuse_glu, entry.policy.tunables, method
        return "p" + _digest(row, settings, weights_digest(entry.weights), identity(entry.engine))

    for group in groups:
        entries = {point_id(entry): entry for entry in group}
        fresh = run_groups(bench, [[entry for name, entry in entries.items() if name not in done]])
        for name, entry in entries.items():
            if name not in done:
                done[name] = row = next(fresh) | {"point_id": name}
                if row["status"] != "unsupported" or row["reason"] != held.get(name, {}).get("reason"):
                    journal.append(row)
            yield done[name] | (dict(entry.labels) if isinstance(entry, Point) else {})
