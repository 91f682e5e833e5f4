"""Which of a run's answers does a row get?

Rows that send an agent the same request each have an answer of their own: its *samples* 0, 1, 2 and so on. A sample's
key in the journal has nothing else in it, so a run resumes under any partitioning, and on the other engine.
"""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from aiquery.runtime.numbers import Numbers
from aiquery.runtime.rows import Batch, FoundRow, KnownRows, cannot_tell
from aiquery.runtime.runs import Run

# A loop may run one text thousands of times.
_MOST_REPLAYS_TRIED = 16
_serial_numbers = itertools.count(1)


def sample_key(digest: bytes, sample: object) -> bytes:
    return hashlib.blake2b(digest + str(sample).encode(), digest_size=16).digest()


@dataclass(eq=False)
class Block:
    """One pass through a run, from its start: a `with ai.run(...)`, or else one execution."""

    run: Run
    numbers: Numbers
    """The next sample of each request, and the statement that had the latest turn of each session."""
    is_named: bool = True
    retry_unknown: bool = False
    asked: dict[tuple[str, bytes], list["Samples"]] = field(default_factory=dict)
    """The statements by their text, and by that together with the request of a first row."""
    given_back: list["Samples"] = field(default_factory=list)
    """Those of failed statements."""
    unsettled: dict[bytes, "Unsettled"] = field(default_factory=dict)
    """By session."""

    def rehearsal(self) -> "Block":
        """A copy, in which samples can be taken without taking them here."""
        asked = {name: list(statements) for name, statements in self.asked.items()}
        numbers = self.numbers.store.table(self.numbers)
        return Block(self.run, numbers, self.is_named, asked=asked, given_back=list(self.given_back))

    def take(self, digest: bytes) -> int:
        for failed in self.given_back:
            cursor = b"%b back %d" % (digest, failed.serial)
            while (self.numbers.get(cursor) or 0) < failed.count(digest):
                if (sample := failed.own_sample(digest, self.numbers.next(cursor))) is not None:
                    return sample
        return self.numbers.next(digest)


@dataclass(frozen=True)
class Unsettled:
    """A session's turn that has no answer."""

    key: bytes
    may_have_run: bool
    samples: "Samples"


class Samples:
    """Those that the rows of one statement have in one block."""

    def __init__(self, block: Block, rows: KnownRows, text: str | None) -> None:
        self.block = block
        self.serial = self._first_asker = next(_serial_numbers)
        self.taken = 0
        self._rows = rows
        self._text = text.strip("; \n") if text and block.is_named else None
        self._numbers = block.numbers.store.table()
        self._replayed: Samples | None = None
        self._behind: list[Samples] = []
        """That statement, and those whose samples it replays in turn."""

    @property
    def has_failed(self) -> bool:
        return self in self.block.given_back

    def give_back(self) -> None:
        """The next statements take these samples first, so trying this one again resumes it."""
        if not self.has_failed:
            self.block.given_back.append(self)

    def keep(self) -> None:
        if self.has_failed:
            self.block.given_back.remove(self)

    def of_rows(self, batch: Batch, rows: Sequence[FoundRow]) -> list[int]:
        samples = [self.sample(row.call.digest, row.number) for row in rows]
        new = [row for row, sample in zip(rows, samples, strict=True) if sample is None]
        earlier = self._find_replayed(batch, new) if new and self._text is not None else None
        return [self._assign(row, earlier) if s is None else s for row, s in zip(rows, samples, strict=True)]

    def sample(self, digest: bytes, number: int) -> int | None:
        stored = self._numbers.get(b"%b%d" % (digest, number))
        return None if stored is None else stored // 2

    def own_sample(self, digest: bytes, number: int) -> int | None:
        """Not one that it replays, which is still the earlier statement's."""
        stored = self._numbers.get(b"%b%d" % (digest, number))
        return None if stored is None or stored % 2 else stored // 2

    def count(self, digest: bytes) -> int:
        return self._rows.numbers.get(digest) or 0

    def _assign(self, row: FoundRow, earlier: "Samples | None") -> int:
        digest = row.call.digest
        sample = earlier._sample_for(row) if earlier else None
        is_replayed = sample is not None
        if sample is None:
            sample = self.block.take(digest)
            self.taken += 1
            if session := row.call.session:
                self.block.numbers[session] = self._first_asker
        self._numbers[b"%b%d" % (digest, row.number)] = 2 * sample + is_replayed
        return sample

    def _sample_for(self, row: FoundRow) -> int | None:
        """What this statement has for the row of another. If it was only displayed, what it would have had."""
        found = (statement._own_for(row) for statement in (self, *self._behind))
        return next((sample for sample in found if sample is not None), None)

    def _own_for(self, row: FoundRow) -> int | None:
        number = self._rows.numbers.get(row.label) if row.label and self._rows.is_labelled else row.number
        return None if number is None else self.sample(row.call.digest, number)

    def _find_replayed(self, batch: Batch, rows: list[FoundRow]) -> "Samples | None":
        """The earlier statement of the block that had this text and these rows."""
        assert self._text is not None
        asked = self.block.asked
        names = [(self._text, rows[0].call.digest), (self._text, b"")]
        others = [other for name in names for other in asked.get(name, [])[: -_MOST_REPLAYS_TRIED - 1 : -1]]
        candidates = [other for other in dict.fromkeys(others) if other is not self and not other.has_failed]
        for name in names if not rows[0].position or not self.taken else ():
            if self not in asked.setdefault(name, [])[-_MOST_REPLAYS_TRIED:]:
                asked[name].append(self)

        for earlier in [self._replayed] if self._replayed else candidates:
            known = [earlier._sample_for(row) is not None for row in rows]
            if earlier._had_other_rows(batch, rows, known) and not (self._replayed and all(known)):
                continue
            if any(known) and not self._has_gone_on(earlier, itertools.compress(rows, known)):
                self._replayed, self._first_asker = earlier, earlier._first_asker
                self._behind = [earlier, *(s for s in earlier._behind if s.taken)][:_MOST_REPLAYS_TRIED]
                return earlier
            if not any(known):
                return None
        if self._replayed and not batch.labels:
            raise cannot_tell(
                "the query began as one that this run has had, and then went on with other rows."
            )
        if candidates:
            self._text, self._first_asker = None, self.serial
        return None

    def _had_other_rows(self, batch: Batch, rows: list[FoundRow], known: list[bool]) -> bool:
        """Not if it only stopped sooner, as when it was displayed."""
        task = batch.task
        extents = self._rows.extents.get(task.partition, {}).values()
        if not extents:
            return False
        first_new = next((row for row, is_known in zip(rows, known, strict=True) if not is_known), None)
        if first_new and all(extent.covers(first_new.position) for extent in extents):
            return True
        is_whole = batch.is_last and not task.is_cut and self._rows.has_layout(task)
        return is_whole and all(
            e.is_all and e.rows > rows[-1].position + 1 + _nulls_at_end(batch) for e in extents
        )

    def _has_gone_on(self, earlier: "Samples", rows: "itertools.compress[FoundRow]") -> bool:
        """Whether one of their sessions has had another turn since."""
        turns = self.block.numbers
        return any(row.call.session and turns.get(row.call.session) != earlier._first_asker for row in rows)


def _nulls_at_end(batch: Batch) -> int:
    return sum(1 for _ in itertools.takewhile(lambda call: call is None, reversed(batch.calls)))
