"""Dictionaries from bytes to numbers that grow with the rows, and so move to disk."""

import itertools
import sqlite3
import weakref

from aiquery.errors import JournalError

_ROWS_IN_MEMORY = 16_384
_CACHE_KILOBYTES = 8192
_FILTER_BITS = 22


class NumberStore:
    """Use it from one thread."""

    def __init__(self) -> None:
        # An empty name gives a temporary file, which SQLite removes even after a crash.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KILOBYTES}; CREATE TABLE numbers "
            "(owner INTEGER, item BLOB, n INTEGER, PRIMARY KEY (owner, item)) WITHOUT ROWID"
        )
        self._owners = itertools.count()
        self._tables: weakref.WeakSet[Numbers] = weakref.WeakSet()
        self._dropped: list[tuple[int]] = []
        self._rows = 0
        # Most look-ups are for a request that has never been seen. This spares them the disk.
        self._may_be_stored = bytearray()

    def table(self, below: "Numbers | None" = None) -> "Numbers":
        """An empty one, or one that starts as `below` is and leaves that unchanged."""
        numbers = Numbers(self, next(self._owners), below)
        self._tables.add(numbers)
        return numbers

    def count_rows(self, count: int) -> None:
        """Called for each batch. Now and then it moves all that is in memory to disk."""
        self._rows += count
        if self._rows < _ROWS_IN_MEMORY:
            return
        self._may_be_stored = self._may_be_stored or bytearray(2**_FILTER_BITS)
        try:
            with self._db:
                while self._dropped:
                    self._db.execute("DELETE FROM numbers WHERE owner = ?", self._dropped.pop())
                for numbers in [numbers for numbers in self._tables if numbers.recent]:
                    self._write(numbers)
        except sqlite3.OperationalError as error:
            raise JournalError(f"Cannot write a temporary file: {error}. Free space in TMPDIR.") from None
        self._rows = 0

    def read(self, owner: int, item: bytes) -> int | None:
        if not self._may_be_stored[_bucket(item)]:
            return None
        row = self._db.execute("SELECT n FROM numbers WHERE owner = ? AND item = ?", (owner, item)).fetchone()
        return int(row[0]) if row else None

    def close(self) -> None:
        self._db.close()

    def _write(self, numbers: "Numbers") -> None:
        self._db.executemany(
            f"REPLACE INTO numbers VALUES ({numbers.owner}, ?, ?)", sorted(numbers.recent.items())
        )
        for start in {item[:3] for item in numbers.recent}:
            self._may_be_stored[_bucket(start)] = 1
        if not numbers.is_on_disk:
            weakref.finalize(numbers, self._dropped.append, (numbers.owner,))
        numbers.recent, numbers.is_on_disk = {}, True


class Numbers:
    """Each item starts with a hash, so that all that is known of a request lies on one page."""

    def __init__(self, store: NumberStore, owner: int, below: "Numbers | None") -> None:
        self.store = store
        self.owner = owner
        self.recent: dict[bytes, int] = {}
        self.is_on_disk = False
        self._below = below

    def get(self, item: bytes) -> int | None:
        number = self.recent.get(item)
        if number is None and self.is_on_disk:
            number = self.store.read(self.owner, item)
        return self._below.get(item) if number is None and self._below else number

    def __setitem__(self, item: bytes, number: int) -> None:
        self.recent[item] = number

    def next(self, item: bytes) -> int:
        """Counts the item: 0 the first time, then 1."""
        number = self.get(item) or 0
        self.recent[item] = number + 1
        return number


def _bucket(item: bytes) -> int:
    return int.from_bytes(item[:3]) >> (24 - _FILTER_BITS)
