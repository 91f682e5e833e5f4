"""A SQLite file with a format version, which is safe beside other processes, forked ones included."""

import contextlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import lock_descriptor, unlock_descriptor

from aiquery import forks
from aiquery.errors import JournalError
from aiquery.folders import make_private

_BUSY_SECONDS = 60
_POLL_SECONDS = 0.001

_no_fork = threading.RLock()
_connected: set["Database"] = set()
_closed_for_fork: list["Database"] = []


class Format(NamedTuple):
    name: str
    """What messages call the file."""
    version: int
    schema: str
    """Creates the tables of a new file."""
    pragmas: str
    """For each connection."""


class Database:
    """Use it from one thread. Each of its errors is a JournalError.

    Before 3.51.3, SQLite can lose commits if one connection checkpoints while another writes (the WAL-reset bug).
    A checkpoint is part of a commit or of closing, so each of those holds a lock that all processes share.
    """

    def __init__(self, path: Path, form: Format) -> None:
        self._path = path
        self._format = form
        self._is_closed = False
        with _no_fork, self._errors():
            self._connect()

    def is_deleted(self) -> bool:
        """Or moved, or replaced. SQLite would go on writing to it without a word."""
        with self._errors(), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return not os.path.samestat(os.stat(self._path), self._identity)
        return True

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with _no_fork, self._errors():
            if self not in _connected:
                self._reconnect()
            yield self._db

    @contextlib.contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self.reading() as db:
            self._lock()
            try:
                yield db
            finally:
                unlock_descriptor(self._lock_file)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.writing() as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def close(self) -> None:
        with _no_fork:
            self._is_closed = True
            if self in _connected:
                self._disconnect()

    def _disconnect(self) -> None:
        _connected.remove(self)
        with contextlib.suppress(TimeoutError):  # whoever has the lock is stuck, and does not write
            self._lock()
        self._db.close()
        os.close(self._lock_file)

    def _reconnect(self) -> None:
        """Never to another file, where the ids of runs mean other runs."""
        if self._is_closed or self.is_deleted():
            raise JournalError(f"The {self._format.name} {self._path} was closed or deleted. Register again.")
        self._connect()

    def _connect(self) -> None:
        make_private(self._path.parent)
        with contextlib.ExitStack() as undo:
            self._lock_file = os.open(self._path.with_name("setup.lock"), os.O_RDWR | os.O_CREAT, 0o600)
            undo.callback(os.close, self._lock_file)
            self._lock()
            if not self._path.exists():
                # What a deleted file left may still be in use, and does not describe the new one.
                for suffix in ("-wal", "-shm"):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._path.touch(mode=0o600)
            self._identity = self._path.stat()
            self._db = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            undo.callback(self._db.close)
            self._prepare()
            unlock_descriptor(self._lock_file)
            undo.pop_all()
        _connected.add(self)

    def _prepare(self) -> None:
        name, version, schema, pragmas = self._format
        (stored,) = self._db.execute("PRAGMA user_version").fetchone()
        if stored > version:
            raise JournalError(
                f"The {name} {self._path} has format {stored}, and this release reads up to {version}. "
                "Upgrade aiquery, or set another state_dir."
            )
        if stored == 0:
            self._db.executescript(
                "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; "
                f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT"
            )
        # A commit survives the process at once, and a power cut from the next checkpoint on.
        self._db.executescript(f"PRAGMA synchronous = NORMAL; {pragmas}")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise JournalError(
                f"Cannot use the {self._format.name} {self._path}: {error}. Its stored answers are safe. "
                "Free space on its disk, or set state_dir to a local folder that you can write."
            ) from None
        except (sqlite3.DatabaseError, json.JSONDecodeError) as error:
            raise JournalError(
                f"The {self._format.name} {self._path} is damaged: {error}. It is left as it is. "
                "Salvage it with `sqlite3 FILE .recover`, or set another state_dir."
            ) from None

    def _lock(self) -> None:
        deadline = time.monotonic() + _BUSY_SECONDS
        while not lock_descriptor(self._lock_file, blocking=False):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has been writing to it for {_BUSY_SECONDS} s")
            time.sleep(_POLL_SECONDS)


def _close_before_fork() -> None:
    """SQLite in the child would believe that it has the parent's locks, and take none, even for a new connection.

    The parent, closing, would then see no other user, and delete the log that the child writes to.
    """
    _no_fork.acquire()
    _closed_for_fork[:] = [file for file in _connected if not file.is_deleted()]
    for file in _closed_for_fork:
        file._disconnect()


def _connect_after_fork() -> None:
    try:
        while _closed_for_fork:
            with contextlib.suppress(Exception):  # its next use tries again, and reports the error
                _closed_for_fork.pop()._reconnect()
    finally:
        _no_fork.release()


def _forget_the_parents() -> None:
    global _no_fork
    _no_fork = threading.RLock()
    forks.never_free(list(_connected))
    _connected.clear()
    _closed_for_fork.clear()


forks.around(_close_before_fork, _connect_after_fork)
forks.in_child(_forget_the_parents)
