"""Background responses, in SQLite. docs/supervisor.md describes the format."""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path

import orjson
from filelock import FileLock, Timeout

from aiquery.errors import JournalError, SetupError
from aiquery.folders import make_private
from aiquery.jsontext import Json

FORMAT_VERSION = 1
FILE_NAME = "responses.sqlite"
KEPT_SECONDS = 30 * 24 * 3600

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE responses (id TEXT PRIMARY KEY, expires REAL NOT NULL, response TEXT NOT NULL, request TEXT);
CREATE INDEX by_expiry ON responses (expires);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Store:
    """Use it from one thread. One server has it at a time, or two would resume the same run."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._lock = FileLock(folder / "server.lock", thread_local=False)
        with self._errors(), contextlib.ExitStack() as undo:
            make_private(folder.parent)
            make_private(folder)
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise SetupError(
                    f"Another server uses {folder}. Stop it, or set another state_dir."
                ) from None
            undo.callback(self._lock.release)
            self._path.touch(mode=0o600)
            self._db = sqlite3.connect(self._path, isolation_level=None)
            undo.callback(self._db.close)
            self._prepare()
            undo.pop_all()

    def add(self, response: Json, request: Json) -> None:
        """The request is kept until the response has ended, so that a restart can go on with it."""
        row = (response["id"], time.time() + KEPT_SECONDS, _text(response), _text(request))
        with self._errors():
            self._expire()
            self._db.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)

    def save(self, response: Json) -> None:
        with self._errors():
            self._db.execute(
                "UPDATE responses SET response = ?, request = CASE WHEN ? THEN request END WHERE id = ?",
                (_text(response), response["status"] == "in_progress", response["id"]),
            )

    def get(self, response_id: str) -> Json | None:
        with self._errors():
            query = "SELECT response FROM responses WHERE id = ? AND expires > ?"
            row = self._db.execute(query, (response_id, time.time())).fetchone()
            return None if row is None else dict(orjson.loads(row[0]))

    def unfinished(self) -> list[tuple[Json, Json]]:
        """Each response that has not ended, and its request, oldest first."""
        with self._errors():
            query = "SELECT response, request FROM responses WHERE request IS NOT NULL ORDER BY expires"
            return [
                (orjson.loads(response), orjson.loads(request))
                for response, request in self._db.execute(query)
            ]

    def close(self) -> None:
        self._db.close()
        self._lock.release()

    def _prepare(self) -> None:
        version = self._db.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise JournalError(
                f"The store {self._path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade aiquery, or set another state_dir."
            )
        if version == 0:
            self._db.executescript(_SCHEMA)
        self._db.executescript("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")
        self._expire()

    def _expire(self) -> None:
        self._db.execute("DELETE FROM responses WHERE expires <= ?", (time.time(),))

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, orjson.JSONDecodeError) as error:
            raise JournalError(
                f"Cannot use the store {self._path}: {error}. It is left as it is. "
                "Free space on its disk, or set another state_dir."
            ) from None


def _text(value: Json) -> str:
    return orjson.dumps(value).decode()
