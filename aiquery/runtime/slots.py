"""Gives each evaluation of a row its key. The tables grow with the rows, so they are on disk."""

import hashlib
import sqlite3
from collections.abc import Sequence

from aiquery.errors import JournalError
from aiquery.runtime.plan import Call
from aiquery.udfs import Rows, Task

_ITEMS_A_QUERY = 2000
_CACHE_KILOBYTES = 8192


def derived_key(digest: bytes, suffix: object) -> bytes:
    return hashlib.blake2b(digest + str(suffix).encode(), digest_size=16).digest()


def _scoped(digests: Sequence[bytes], scope: str) -> list[bytes]:
    """The digest comes first, so that all that is known of a request lies on one page."""
    suffix = scope.encode()
    return [digest + suffix for digest in digests]


class Slots:
    """Equal per-row requests fill slots 0, 1, 2... of their digest, in the order in which they appear.

    A key depends on the slot alone, so a run can resume under any partitioning.
    """

    def __init__(self) -> None:
        # An empty name gives a temporary file, which SQLite removes even after a crash.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KILOBYTES}; CREATE TABLE numbers "
            "(statement TEXT, item BLOB, n INTEGER, PRIMARY KEY (statement, item)) WITHOUT ROWID"
        )

    def count(self, statement: str, scope: str, items: Sequence[bytes]) -> list[int]:
        """For each item, how many equal ones this scope has seen before it."""
        counters = _scoped(items, f"count {scope}")
        seen = self._get(statement, counters)
        numbers = []
        for counter in counters:
            numbers.append(seen.get(counter, 0))
            seen[counter] = numbers[-1] + 1
        self._put(statement, seen)
        return numbers

    def keys_of(
        self, statement: str, calls: Sequence[Call | None], origin: Task | Rows | None, resumable: bool = True
    ) -> list[bytes]:
        """The keys of the rows that have a call. `origin` tells apart equal rows of a per-row call."""
        digests = [call.digest for call in calls if call]
        if origin is None:
            return digests
        series = ""
        occurrences: list[object]
        if isinstance(origin, Task):
            occurrences = [f"{origin.partition}:{n}" for n in self.count(statement, origin.attempt, digests)]
        else:
            series = origin.series
            occurrences = [number for number, call in zip(origin.numbers, calls, strict=True) if call]
        suffixes = self._slot_numbers(statement, series, digests, occurrences) if resumable else occurrences
        return list(map(derived_key, digests, suffixes))

    def forget(self, statement: str) -> None:
        with self._db:
            self._db.execute("DELETE FROM numbers WHERE statement = ?", (statement,))

    def close(self) -> None:
        self._db.close()

    def _slot_numbers(
        self, statement: str, series: str, digests: Sequence[bytes], occurrences: Sequence[object]
    ) -> list[int]:
        """An occurrence that comes again gets the slot that it had. Each series fills the same slots."""
        rows = [digest + f"row {n}".encode() for digest, n in zip(digests, occurrences, strict=True)]
        counters = _scoped(digests, f"slots {series}")
        numbers, changed = self._get(statement, rows + counters), {}
        for row, counter in zip(rows, counters, strict=True):
            if row not in numbers:
                changed[row] = numbers[row] = numbers.get(counter, 0)
                changed[counter] = numbers[counter] = numbers[row] + 1
        self._put(statement, changed)
        return [numbers[row] for row in rows]

    def _get(self, statement: str, items: Sequence[bytes]) -> dict[bytes, int]:
        found: dict[bytes, int] = {}
        ordered = sorted(items)
        for start in range(0, len(ordered), _ITEMS_A_QUERY):
            chunk = ordered[start : start + _ITEMS_A_QUERY]
            query = (
                f"SELECT item, n FROM numbers WHERE statement = ? AND item IN ({','.join('?' * len(chunk))})"
            )
            found.update(self._db.execute(query, (statement, *chunk)))
        return found

    def _put(self, statement: str, numbers: dict[bytes, int]) -> None:
        rows = [(statement, item, numbers[item]) for item in sorted(numbers)]
        try:
            with self._db:
                self._db.executemany("REPLACE INTO numbers VALUES (?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise JournalError(f"Cannot write a temporary file: {error}. Free space in TMPDIR.") from None
