"""A file of results that grows by a line for each row."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from filelock import SoftFileLock

from vklab.files import check_writable, replace_file
from vklab.results.files import (
    VERSION_COLUMN,
    end_of_whole_lines,
    format_header,
    format_rows,
    format_table,
    parse_table,
    parse_whole_rows,
)
from vklab.results.row import Row
from vklab.results.table import COLUMNS, to_table

_LOCK_TIMEOUT_S = 120


class Journal:
    """The rows that the file already has are kept, whoever made them. Several processes may add to it at once.

    Attributes:
        earlier_rows: What the file held when it was opened.
    """

    def __init__(self, path: Path) -> None:
        self.path = check_writable(path)
        # Adding a column replaces the file, so the lock is a file of its own. This kind is gone once it is released.
        self._lock = SoftFileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=_LOCK_TIMEOUT_S)
        self._columns: list[str] = []
        self._head = b""  # the file's first lines, up to and with its header
        with self._lock:
            self.earlier_rows = self._prepare(["point_id"])

    def append(self, row: Row) -> None:
        table = to_table([row])
        with self._lock:
            if not set(table.columns) <= set(self._columns) or not self._is_as_prepared():
                self._prepare(list(table.columns))
            self._write_whole(format_rows(table, self._columns).encode())

    def _is_as_prepared(self) -> bool:
        """Another process may have changed the header since, or died within a row."""
        if not self.path.exists():
            return False
        with self.path.open("rb") as file:
            if file.read(len(self._head)) != self._head:
                return False
            file.seek(-1, os.SEEK_END)
            return file.read() == b"\n"

    def _write_whole(self, line: bytes) -> None:
        """Add all of the line or, as on a full disk, none of it."""
        size_bytes = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())  # a kernel under test can take the whole machine down
        except BaseException:
            os.truncate(self.path, size_bytes)
            raise

    def _prepare(self, columns: Sequence[str]) -> pd.DataFrame:
        """Make the file one that rows with these columns can be added to. Returns its rows."""
        found = self.path.read_bytes() if self.path.exists() else b""
        data, table = self._whole_rows(found)
        table = table.assign(**{name: None for name in columns if name not in table})
        self._columns = list(table.columns)

        titles = _above_the_header(data)
        self._head = titles + format_header(self._columns).encode()
        if not data.startswith(self._head) or not data.endswith(b"\n"):
            data = titles + format_table(table).encode()
        if data != found:
            replace_file(self.path, data.decode())
        return table

    def _whole_rows(self, found: bytes) -> tuple[bytes, pd.DataFrame]:
        """The file's bytes and its table. Only half a last row is ever dropped."""
        new_file = format_header([*COLUMNS, "point_id"]).encode()
        if new_file.startswith(found.strip()):  # it is empty, or has at most the header
            return new_file, parse_table(new_file, self.path)
        table, cut = parse_whole_rows(found, self.path)
        if cut:
            warnings.warn(f"Dropped the unfinished last line of {self.path}: {cut!r}", stacklevel=5)
        return found.removesuffix(cut), table


def _above_the_header(data: bytes) -> bytes:
    """The lines that a user has put there."""
    before_its_last_title = data[: data.index(VERSION_COLUMN.encode())]
    return before_its_last_title[: end_of_whole_lines(before_its_last_title)]
