"""A sweep that adds its rows to a file as it goes, and resumes from it."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from vklab.bench.engine import find_engine
from vklab.bench.measure import Bench, Entry
from vklab.bench.point import Point
from vklab.moe.weights import LayerWeights
from vklab.results.journal import Journal
from vklab.results.row import Row, Status


def resume_groups(bench: Bench, groups: Sequence[Sequence[Entry]], journal: Journal) -> Iterator[Row]:
    """As `bench.run`, but take the verdicts that the journal has from there, and add the rest to it.

    A point that crashed or could not run is tried again, since the cause, such as a lack of memory, may have passed.
    """
    stored = journal.earlier_rows.dropna(subset="point_id").to_dict("records")
    earlier = {columns["point_id"]: Row.from_columns(columns) for columns in stored}
    done = {point_id: row for point_id, row in earlier.items() if row.status in (Status.OK, Status.WRONG)}
    point_ids = _PointIds(bench)
    for group in groups:
        entries = {point_ids.of(entry): entry for entry in group}
        fresh_rows = bench.run([[entry for point_id, entry in entries.items() if point_id not in done]])
        for point_id, entry in entries.items():
            if point_id not in done:
                row = next(fresh_rows).with_columns({"point_id": point_id})
                done[point_id] = row
                if not _is_same_refusal(row, earlier.get(point_id)):
                    journal.append(row)
            labels = entry.labels if isinstance(entry, Point) else {}
            yield done[point_id].with_columns(labels)


def _is_same_refusal(row: Row, earlier: Row | None) -> bool:
    return earlier is not None and row.status is Status.UNSUPPORTED and row.reason == earlier.reason


class _PointIds:
    """Digests of all that decides a point's row. Those of engines and weights are slow, and so are made once."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._engine_digest = cache(lambda engine: _digest(find_engine(engine).identity(bench.device)))
        self._weights_digest = cache(_weights_digest)

    def of(self, entry: Entry) -> str:
        """It starts with a letter, so that no spreadsheet takes it for a number."""
        if isinstance(entry, Row):
            return "p" + _digest(entry.columns())
        row = self._bench.row_for(replace(entry, labels={}))  # it has the device, the shaders and the routing
        method = asdict(self._bench.method) | {"free_bytes": None}  # that differs from run to run
        settings = [asdict(entry.spec), entry.policy.fuse_glu, entry.policy.tunables, method]
        code = self._engine_digest(entry.engine)
        return "p" + _digest(row.columns(), settings, self._weights_digest(entry.weights), code)


def _digest(*parts: Any) -> str:
    text = json.dumps(parts, sort_keys=True, default=_to_json)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _to_json(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.generic) else str(value)


def _weights_digest(weights: LayerWeights | None) -> list[str]:
    if weights is None:
        return []
    parts = [getattr(part, "raw", part) for part in vars(weights).values()]  # a Quantized has its bytes in `raw`
    return [hashlib.sha256(np.ascontiguousarray(part)).hexdigest() for part in parts if isinstance(part, np.ndarray)]
