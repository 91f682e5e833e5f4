"""From a batch of rows to their keys in the journal, and to the places where their answers may be already."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from aiquery.runtime.operation import Call
from aiquery.runtime.rows import Batch, FoundRow
from aiquery.runtime.runs import Run
from aiquery.runtime.samples import Samples, sample_key
from aiquery.runtime.statements import Claim, Statement


class Elsewhere(NamedTuple):
    """Another run, from which rows take over what it has stored."""

    run: Run
    keys: dict[bytes, bytes]
    """From a row's key to its key there."""
    may_take: Callable[[bytes], bool] | None = None
    """Set where only an answer is taken over, and only once."""


class Keyed(NamedTuple):
    keys: list[bytes]
    calls: list[Call]
    elsewhere: list[Elsewhere]


def keyed(claim: Claim, batch: Batch, failed: Iterable[Statement] = (), is_shared: bool = False) -> Keyed:
    """The rows that have a call. `is_shared` says that other processes have other rows of the same execution."""
    calls, rows = [call for call in batch.calls if call], None
    look = claim.execution.looks[claim.statement]
    if not claim.operation.per_row:
        keys = [call.digest for call in calls]
    elif is_shared:
        keys = list(map(sample_key, (call.digest for call in calls), look.occurrences(batch)))
    else:
        rows = look.find(batch)
        series = batch.task.series
        samples = [f"{series}:{row.number}" for row in rows] if series else claim.samples.of_rows(batch, rows)
        keys = list(map(sample_key, (call.digest for call in calls), samples))

    elsewhere = [_moved_from(earlier, keys, rows) for earlier in claim.statement.earlier_samples]
    if not claim.samples.block.is_named:
        others = (
            other
            for other in failed
            if claim.operation.call in other.calls and other.block.run is not claim.run
        )
        elsewhere += [_left_by(other, keys, calls) for other in others]
    return Keyed(keys, calls, elsewhere)


def _moved_from(samples: Samples, keys: list[bytes], rows: list[FoundRow] | None) -> Elsewhere:
    if rows is None:
        return Elsewhere(samples.block.run, {key: key for key in keys})
    there = ((row.call.digest, samples.sample(row.call.digest, row.number)) for row in rows)
    pairs = zip(keys, there, strict=True)
    return Elsewhere(samples.block.run, {key: sample_key(*old) for key, old in pairs if old[1] is not None})


def _left_by(failed: Statement, keys: list[bytes], calls: list[Call]) -> Elsewhere:
    """Not an agent's answers, since its code may have been mended meanwhile."""
    of_models = {key: key for key, call in zip(keys, calls, strict=True) if call.target.kind == "model"}
    return Elsewhere(failed.block.run, of_models, lambda key: not failed.block.numbers.next(key + b" left"))
