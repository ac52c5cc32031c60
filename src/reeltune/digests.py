"""Content hashes, seeds derived from them, and a memory of answers that were slow to find."""

import hashlib
import json
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self


def digest(*values: object) -> str:
    """128 bits of the SHA-256 of JSON-like values, as hex. Dictionary order does not count."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def derive_seed(*values: object) -> int:
    return int(digest(*values)[:15], 16)


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Memo:
    """JSON values by key, in SQLite. Losing the file costs time only; without one, nothing is kept."""

    def __init__(self, path: Path | None = None) -> None:
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self._database = self._open(path)
        except sqlite3.DatabaseError as error:
            if path is None or isinstance(error, sqlite3.OperationalError):
                raise
            path.unlink()  # damaged
            self._database = self._open(path)

    @staticmethod
    def _open(path: Path | None) -> sqlite3.Connection:
        database = sqlite3.connect(path or "", timeout=60, isolation_level=None)
        database.execute("PRAGMA synchronous = OFF")
        database.execute("PRAGMA journal_mode = TRUNCATE")
        database.execute("CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value TEXT)")
        return database

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    def get(self, key: str) -> Any:
        row = self._database.execute("SELECT value FROM memo WHERE key = ?", (key,)).fetchone()
        return row and json.loads(row[0])

    def put(self, key: str, value: object) -> None:
        self._database.execute("REPLACE INTO memo VALUES (?, ?)", (key, json.dumps(value)))

    def recall(self, key: str, compute: Callable[[], object]) -> Any:
        if (value := self.get(key)) is None:
            self.put(key, value := compute())
        return value

    def sha256(self, path: Path) -> str:
        """A file's hash. The change time is part of the key because copying tools preserve the other."""
        stat = path.stat()
        key = digest(str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return str(self.recall(key, lambda: file_sha256(path)))
