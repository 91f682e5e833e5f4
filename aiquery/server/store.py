"""Background responses, in SQLite. docs/supervisor.md describes the format."""

import contextlib
import time
from pathlib import Path

import orjson
from filelock import FileLock, Timeout

from aiquery.database import Database, Format
from aiquery.errors import SetupError, disk_errors
from aiquery.folders import make_private
from aiquery.jsontext import Json, json_text

FILE_NAME = "responses.sqlite"
KEPT_SECONDS = 30 * 24 * 3600

_SCHEMA = """
CREATE TABLE responses (id TEXT PRIMARY KEY, expires REAL NOT NULL, response TEXT NOT NULL, request TEXT);
CREATE INDEX by_expiry ON responses (expires)
"""
_FORMAT = Format("store", 1, _SCHEMA, "PRAGMA secure_delete = ON")


class ResponseStore:
    """Use it from one thread. One server has it at a time, or two would resume the same run."""

    def __init__(self, folder: Path) -> None:
        with (
            disk_errors(f"use the folder {folder}", "Set another state_dir."),
            contextlib.ExitStack() as stack,
        ):
            make_private(folder.parent)
            make_private(folder)
            try:
                stack.enter_context(FileLock(folder / "server.lock", timeout=0, thread_local=False))
            except Timeout:
                raise SetupError(
                    f"Another server uses {folder}. Stop it, or set another state_dir."
                ) from None
            self._file = stack.enter_context(contextlib.closing(Database(folder / FILE_NAME, _FORMAT)))
            self._expire()
            self.close = stack.pop_all().close

    def add(self, response: Json, request: Json) -> None:
        """The request is kept until the response has ended, so that a restart can go on with it."""
        self._expire()
        with self._file.writing() as db:
            row = (response["id"], time.time() + KEPT_SECONDS, json_text(response), json_text(request))
            db.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)

    def save(self, response: Json) -> None:
        with self._file.writing() as db:
            db.execute(
                "UPDATE responses SET response = ?, request = CASE WHEN ? THEN request END WHERE id = ?",
                (json_text(response), response["status"] == "in_progress", response["id"]),
            )

    def get(self, response_id: str) -> Json | None:
        with self._file.reading() as db:
            query = "SELECT response FROM responses WHERE id = ? AND expires > ?"
            row = db.execute(query, (response_id, time.time())).fetchone()
            return None if row is None else dict(orjson.loads(row[0]))

    def unfinished(self) -> list[tuple[Json, Json]]:
        """Each response that has not ended, and its request, oldest first."""
        with self._file.reading() as db:
            rows = db.execute(
                "SELECT response, request FROM responses WHERE request IS NOT NULL ORDER BY expires"
            )
            return [(orjson.loads(response), orjson.loads(request)) for response, request in rows]

    def _expire(self) -> None:
        with self._file.writing() as db:
            db.execute("DELETE FROM responses WHERE expires <= ?", (time.time(),))
