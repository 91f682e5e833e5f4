"""The journal: what has been paid for, in SQLite. docs/guarantees.md describes the format."""

import contextlib
import os
import secrets
import sqlite3
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from filelock import FileLock, Timeout

from aiquery.database import Database, Format
from aiquery.errors import JournalError, SetupError

FILE_NAME = "journal.sqlite"
ANSWER = ""
"""The name of the entry that ends a call for the whole run."""
GENERATED_RUN_SECONDS = 7 * 24 * 3600
APPROVAL_PREFIX = "aiquery:approval:"
"""Starts the name of a run that holds what followed one approval. An empty salt marks one that has expired."""
APPROVAL_DAYS = 30
PAUSES_RUN = "aiquery:pauses"
"""Holds the ids of durable sessions' pauses."""

_DAY = 24 * 3600
_IDS_A_FILE = 2**40
_KEYS_A_QUERY = 2000
_CACHE_KILOBYTES = 16_384
# Keys are hashes, so each answer changes another page of the index. A rare checkpoint writes each page once for many.
_PAGES_A_CHECKPOINT = 32_000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE, generated INTEGER NOT NULL,
    salt BLOB NOT NULL, created REAL NOT NULL, updated REAL NOT NULL, owner TEXT
);
CREATE TABLE IF NOT EXISTS entries (
    run INTEGER NOT NULL, key BLOB NOT NULL, name TEXT NOT NULL, status TEXT NOT NULL,
    statement TEXT NOT NULL, checksum INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (run, key, name)
)
"""
_PRAGMAS = f"PRAGMA wal_autocheckpoint = {_PAGES_A_CHECKPOINT}; PRAGMA cache_size = -{_CACHE_KILOBYTES}"
_FORMAT = Format("journal", 1, _SCHEMA, _PRAGMAS)
_ADD_ENTRY = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)"

Status = Literal["completed", "interrupted", "failed", "unfinished", "step"]


class Entry(NamedTuple):
    """A call's answer, its failure in one statement, or a step on its way.

    An `unfinished` call failed with its outcome unknown, so a resume follows the same run on the server.
    """

    run: int
    key: bytes
    name: str
    status: Status
    statement: str
    value: bytes


@dataclass(frozen=True)
class RunSummary:
    name: str
    generated: bool
    updated: float
    answered: int
    paused: int
    failed: int


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


class Journal:
    """Use it from one thread. Several processes can share its file.

    If the file is deleted, the runs that were used since we opened it are copied to a new one. Their ids hold.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME
        self._owner = secrets.token_hex(8)
        self._taken: dict[int, str] = {}
        self._approvals_expired = self._first_use = time.time()
        # The ids that we give out are those of the file plus this, so no two files have any in common.
        self._id_offset = 0
        self._copied_ids: dict[int, int] = {}
        # Held while this process lives, so that others can tell its runs from a crashed one's.
        self._alive = self._owner_lock(self._owner)
        with contextlib.ExitStack() as undo:
            self._file = self._open_file(undo)
            undo.pop_all()

    def open_run(self, name: str, generated: bool, exclusive: bool = True) -> tuple[int, bytes]:
        """The run's id and salt. An exclusive run is this process's until `release_run`."""
        with self._current_file().transaction() as db:
            self._refuse_if_in_use(db, name)
            now, owner = self._now(), self._owner if exclusive else None
            run, salt = db.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
                "generated = generated AND excluded.generated, updated = excluded.updated, owner = excluded.owner "
                "RETURNING id, salt",
                (name, generated, os.urandom(16), now, now, owner),
            ).fetchone()
        return run + self._id_offset, salt

    def release_run(self, run: int) -> None:
        with self._file.writing() as db:  # not worth making a deleted file again for
            db.execute(
                "UPDATE runs SET owner = nullif(owner, ?), updated = ? WHERE id = ?",
                (self._owner, self._now(), self._id_in_file(run)),
            )

    def take(self, name: str) -> tuple[int, bytes] | None:
        """Open a run for one holder, until `give_back`. None while another has it, here or in any process."""
        if name in self._taken.values():
            return None
        if time.time() > self._approvals_expired + _DAY:  # a server may live for months
            self._expire_approvals()
        try:
            run, salt = self.open_run(name, generated=False)
        except SetupError:
            return None
        self._taken[run] = name
        return run, salt

    def give_back(self, run: int) -> None:
        self._taken.pop(run, None)
        with contextlib.suppress(JournalError):  # then it stays ours until this process ends
            self.release_run(run)

    def read(self, run: int, keys: Sequence[bytes]) -> dict[bytes, dict[str, Entry]]:
        """Each key's entries, by name."""
        found: dict[bytes, dict[str, Entry]] = {}
        with self._current_file().reading() as db:
            for start in range(0, len(keys), _KEYS_A_QUERY):
                chunk = keys[start : start + _KEYS_A_QUERY]
                for checksum, key, name, status, statement, value in db.execute(
                    "SELECT checksum, key, name, status, statement, value FROM entries "
                    f"WHERE run = ? AND key IN ({','.join('?' * len(chunk))})",
                    (self._id_in_file(run), *chunk),
                ):
                    if not isinstance(value, bytes) or _checksum(key, value) != checksum:
                        raise sqlite3.DatabaseError("a stored answer does not match its checksum")
                    found.setdefault(key, {})[name] = Entry(run, key, name, status, statement, value)
        return found

    def write(self, entries: Sequence[Entry]) -> None:
        """All or none. An entry is never replaced."""
        with self._current_file().transaction() as db:
            rows = [(self._id_in_file(e.run), *e[1:5], _checksum(e.key, e.value), e.value) for e in entries]
            db.executemany(_ADD_ENTRY, rows)

    def runs(self) -> list[RunSummary]:
        """The user's runs that hold anything, newest first."""
        with self._current_file().reading() as db:
            rows = db.execute(
                """
                WITH calls AS (
                    SELECT run, max(status = 'completed') AS answered, max(status = 'interrupted') AS paused,
                           max(status IN ('failed', 'unfinished')) AS failed
                    FROM entries GROUP BY run, key
                )
                SELECT name, generated, updated, sum(answered), sum(paused), sum(failed > answered + paused)
                FROM runs JOIN calls ON run = id WHERE name NOT GLOB ? AND name != ?
                GROUP BY id ORDER BY updated DESC
                """,
                (f"{APPROVAL_PREFIX}*", PAUSES_RUN),
            )
            return [RunSummary(name, bool(generated), *rest) for name, generated, *rest in rows]

    def delete_run(self, name: str) -> None:
        with self._current_file().transaction() as db:
            self._refuse_if_in_use(db, name)
            if not self._delete(db, "name = ?", name):
                raise SetupError(f"There is no run named '{name}'. `aiquery runs` lists them.")
        self._shrink()

    def expire(self) -> None:
        """Delete the generated runs that have not been used for a week, and the results of old approvals."""
        with self._current_file().transaction() as db:
            deleted = self._delete(db, "generated AND updated < ?", time.time() - GENERATED_RUN_SECONDS)
        if deleted:
            self._shrink()
        self._expire_approvals()

    def close(self) -> None:
        self._file.close()
        self._alive.release()
        Path(self._alive.lock_file).unlink(missing_ok=True)

    def _open_file(self, undo: contextlib.ExitStack) -> Database:
        file = Database(self._path, _FORMAT)
        undo.callback(file.close)
        if not os.path.exists(self._alive.lock_file):
            with file.writing():  # or another could take the new lock file for a dead owner's
                for left in self._path.parent.glob("owner-*.lock"):
                    self._is_alive(left.stem.removeprefix("owner-"))
                self._alive.release()
                self._alive.acquire()
        return file

    def _current_file(self) -> Database:
        if self._file.is_deleted():
            with self._file.reading() as old, contextlib.ExitStack() as undo:
                file = self._open_file(undo)
                with file.transaction() as new:
                    copied = self._copy_used_runs(old, new)
                undo.pop_all()
            earlier = {given: copied[run] for given, run in self._copied_ids.items() if run in copied}
            self._copied_ids = earlier | {run + self._id_offset: copy for run, copy in copied.items()}
            self._id_offset += _IDS_A_FILE
            deleted, self._file = self._file, file
            deleted.close()
        return self._file

    def _copy_used_runs(self, old: sqlite3.Connection, new: sqlite3.Connection) -> dict[int, int]:
        """From each run's id to its new one. Another process may have written to the new file already."""
        copied = {}
        for run, *columns in old.execute("SELECT * FROM runs WHERE updated >= ?", (self._first_use,)):
            (copied[run],) = new.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT (name) DO UPDATE SET "
                "generated = generated AND excluded.generated, updated = max(updated, excluded.updated), "
                "owner = coalesce(owner, excluded.owner) RETURNING id",
                columns,
            ).fetchone()
            entries = old.execute("SELECT * FROM entries WHERE run = ?", (run,))
            new.executemany(_ADD_ENTRY, ((copied[run], *entry[1:]) for entry in entries))
        return copied

    def _id_in_file(self, run: int) -> int:
        return self._copied_ids.get(run, run - self._id_offset)

    def _now(self) -> float:
        now = time.time()
        self._first_use = min(self._first_use, now)  # the clock may be set back
        return now

    def _expire_approvals(self) -> None:
        """An approval's own row stays, so that it can never be used again."""
        self._approvals_expired = time.time()
        with self._current_file().transaction() as db:
            old = db.execute(
                "UPDATE runs SET salt = x'' WHERE name GLOB ? AND salt != x'' AND updated < ? RETURNING id",
                (f"{APPROVAL_PREFIX}*", time.time() - APPROVAL_DAYS * _DAY),
            ).fetchall()
            db.executemany("DELETE FROM entries WHERE run = ?", old)
        if old:
            self._shrink()

    def _delete(self, db: sqlite3.Connection, condition: str, value: object) -> int:
        db.execute(f"DELETE FROM entries WHERE run IN (SELECT id FROM runs WHERE {condition})", (value,))
        return db.execute(f"DELETE FROM runs WHERE {condition}", (value,)).rowcount

    def _shrink(self) -> None:
        with self._file.writing() as db:
            db.executescript("PRAGMA incremental_vacuum")

    def _refuse_if_in_use(self, db: sqlite3.Connection, name: str) -> None:
        (owner,) = db.execute("SELECT max(owner) FROM runs WHERE name = ?", (name,)).fetchone()
        if owner not in (None, self._owner) and self._is_alive(owner):
            raise SetupError(
                f"The run '{name}' is in use by another process or registration. Wait for it, or use another name."
            )

    def _is_alive(self, owner: str) -> bool:
        """A dead owner's lock file is removed."""
        lock = self._owner_lock(owner)
        try:
            with lock.acquire(timeout=0):
                pass
        except Timeout:
            return True
        Path(lock.lock_file).unlink(missing_ok=True)
        return False

    def _owner_lock(self, owner: str) -> FileLock:
        return FileLock(self._path.with_name(f"owner-{owner}.lock"), thread_local=False)
