"""Counts a query's calls by rehearsing it: the engine runs the plan, with functions that send nothing."""

import contextlib
import math
import re
from dataclasses import dataclass
from typing import Any

from aiquery import udfs
from aiquery.errors import SetupError, excerpt, own_error
from aiquery.planner import bounds
from aiquery.planner.bounds import Bound
from aiquery.planner.planning import Planner, calls_with
from aiquery.planner.session import Refused, Session, used
from aiquery.planner.statement import (
    Parameters,
    call_places,
    comparable_text,
    find_query,
    renamed,
    with_named_parameters,
)
from aiquery.planner.syntax import Source, Unsure
from aiquery.planner.tally import PREFIX, Tally

_WORDS = {"exact": "", "upper": "At most ", "lower": "At least "}
_REASONS = {
    "upper": "Some calls depend on other calls' answers. They are counted as if every row reached them.",
    "lower": "Answers decide how many rows some later calls get. Those calls are not counted.",
}


@dataclass(frozen=True)
class Estimate:
    """What a statement would send. The figures are None where `bound` is "unknown".

    >>> print(Estimate("exact", calls=1200, input_tokens=30_000, cost=0.06))
    1,200 calls, about 30,000 input tokens, about 0.06 for the input.
    """

    bound: Bound
    """Whether `calls` is "exact", an "upper" or a "lower" bound, or "unknown"."""
    calls: int | None = None
    """One for each row that is sent, however many requests it takes or shares."""
    input_tokens: int | None = None
    """Of the calls' own arguments, at four bytes a token."""
    cost: float | None = None
    """Of the input tokens. None unless every endpoint that is called has an `input_price`."""
    reused: int = 0
    """Answers that the open run holds already. They are not in `calls`."""
    note: str = ""
    """Why the figure is a bound, or unknown."""

    def __str__(self) -> str:
        if self.bound == "unknown":
            return f"The number of calls is unknown: {self.note}."
        figures = f"{_WORDS[self.bound]}{self.calls:,} calls, about {self.input_tokens:,} input tokens"
        cost = (
            ""
            if self.cost is None
            else f", about {self.cost:,.{2 if self.cost >= 0.01 else 6}f} for the input"
        )
        reused = f" The run holds {self.reused:,} more answers already." if self.reused else ""
        return f"{figures}{cost}.{reused} {self.note}".rstrip()


def estimated(session: Session, sql: str, params: Parameters) -> Estimate:
    if session.ai.engine_kind == "connect":
        raise SetupError(
            "ai.estimate counts in this process, which Spark Connect's workers cannot reach. "
            "Count the rows with count(*), or use ai.explain."
        )
    try:
        return _rehearse(session, sql, params)
    except Refused as refusal:
        raise refusal.__cause__ or refusal from None
    except Unsure as doubt:
        return Estimate("unknown", note=str(doubt))


def _rehearse(session: Session, sql: str, params: Parameters) -> Estimate:
    ai = session.ai
    real = calls_with(session, ai.settings.prefix).signatures
    numbered, named = with_named_parameters(Source(sql, session.dialect), params)
    statement = find_query(numbered)
    if statement.is_view:
        return Estimate("exact", 0, 0, note="A view makes its calls when it is read.")
    outside = Source(f"{statement.before} {statement.after}", session.dialect)
    if any(call_places(outside, real)):
        raise Unsure("the statement has a call outside its query")
    source = statement.query
    functions = {real[source.tokens[index].text.lower()].name for index, _ in call_places(source, real)}
    source = renamed(source, {name: PREFIX + signature.name for name, signature in real.items()})

    with contextlib.ExitStack() as stack:
        tally = Tally(ai.runtime, functions, comparable_text(sql, params))
        stack.enter_context(contextlib.closing(_install(session, tally)))
        planner = Planner(session, calls_with(session, PREFIX), named, bounds.follow_answers)
        with session.only_binding() as hidden:
            planner.expect(source.text, used(named, source.text))
        bound: Bound = "exact"
        if functions and not hidden:
            text, bound = bounds.rehearsed(planner.query(source))
            source = Source(text, session.dialect)
            planner.expect(text, used(named, text))
            source = Source(planner.best(source) or text, session.dialect)
        if hidden or _spark_plan_calls(session, source.text, used(named, source.text)):
            raise Unsure(
                "it reads a view, a macro or a function that makes calls. Write that out in the query"
            )
        if functions:
            _exhaust(session, source.text, used(named, source.text))
    cost = tally.cost if tally.calls and not tally.unpriced else None
    return Estimate(
        bound, tally.calls, math.ceil(tally.input_tokens), cost, tally.reused, _REASONS.get(bound, "")
    )


def _install(session: Session, tally: Tally) -> Any:
    engine = udfs.engine_for(session.ai.connection)
    assert engine
    engine.install(tally, udfs.Options())
    return engine.functions


def _spark_plan_calls(session: Session, sql: str, params: Parameters) -> bool:
    """Whether a real function is still in the plan. A call's one argument there is a struct."""
    if session.on_duckdb:
        return False
    session.schema(sql, params)  # EXPLAIN would give an error as its text
    (plan,) = session.run(f"EXPLAIN FORMATTED {sql}", params).first()
    return bool(re.search(rf"\b({'|'.join(session.ai.runtime.signatures)})\(", plan))


def _exhaust(session: Session, sql: str, params: Parameters) -> None:
    try:
        result = session.run(sql, params)
        if session.on_duckdb:
            for _ in result.to_arrow_reader(2048):
                pass
        else:
            result.toDF(*(f"c{n}" for n in range(len(result.columns)))).write.format("noop").mode(
                "append"
            ).save()
    except Exception as error:
        if ours := own_error(error):
            raise ours from None
        raise Unsure(f"the query fails when every answer is NULL ({excerpt(error)})") from None
