"""Counts a query's calls by rehearsing it: the engine runs the plan, with functions that send nothing."""

import contextlib
import copy
import functools
import math
from dataclasses import dataclass

from aiquery.endpoints.prices import dollars
from aiquery.errors import SetupError, excerpt, own_error
from aiquery.planner import tokens
from aiquery.planner.answers import Answers
from aiquery.planner.estimate.bounds import Bound, rehearsed
from aiquery.planner.estimate.counter import PREFIX, CallCounter
from aiquery.planner.planning import Planner
from aiquery.planner.query import Query
from aiquery.planner.syntax import BindError, Node, Source, Unsure
from aiquery.runtime.runtime import Runtime
from aiquery.udfs import Engine, Options, Parameters

_WORDS = {"exact": "", "upper": "At most ", "lower": "At least "}
_REASONS = {
    "upper": "Some calls depend on other calls' answers. They are counted as if every row reached them.",
    "lower": "Answers decide how many rows some later calls get. Those calls are not counted.",
}


@dataclass(frozen=True)
class Estimate:
    """What a statement would send. The figures are None where `bound` is "unknown".

    >>> print(Estimate("exact", calls=1200, input_tokens=30_000, cost=1.5))
    1,200 calls, about 30,000 input tokens, about $1.50 for the input.
    """

    bound: Bound
    """Whether `calls` is "exact", an "upper" or a "lower" bound, or "unknown"."""
    calls: int | None = None
    """One for each row that is sent, however many requests it takes or shares."""
    input_tokens: int | None = None
    """Of the calls' own arguments, at four bytes a token."""
    cost: float | None = None
    """Of the input tokens, in US dollars. None unless every endpoint that is called has a price."""
    reused: int = 0
    """Answers that the open run holds already. They are not in `calls`."""
    note: str = ""
    """Why the figure is a bound, or unknown."""

    def __str__(self) -> str:
        if self.bound == "unknown":
            return f"The number of calls is unknown: {self.note}."
        figures = f"{_WORDS[self.bound]}{self.calls:,} calls, about {self.input_tokens:,} input tokens"
        cost = "" if self.cost is None else f", about {dollars(self.cost)} for the input"
        reused = f" The run holds {self.reused:,} more answers already." if self.reused else ""
        return f"{figures}{cost}.{reused} {self.note}".rstrip()


class _RehearsedQuery(Query):
    """Every answer is NULL, so each branch that depends on one is taken."""

    @functools.cached_property
    def _answers(self) -> Answers:
        return Answers(self)

    def may_decide_a_branch(self, condition: Node) -> bool:
        return not self._answers.affect(condition)


def estimated(runtime: Runtime, engine: Engine, sql: str, params: Parameters) -> Estimate:
    if "driver" not in engine.placements:
        raise SetupError(
            "ai.estimate counts in this process, which Spark Connect's workers cannot reach. "
            "Count the rows with count(*), or use ai.explain."
        )
    try:
        return _rehearse(runtime, engine, sql, params)
    except BindError as refusal:
        raise refusal.__cause__ or refusal from None
    except Unsure as doubt:
        return Estimate("unknown", note=str(doubt))


def _rehearse(runtime: Runtime, engine: Engine, sql: str, params: Parameters) -> Estimate:
    real, planner = Planner(runtime, engine).calls.signatures, Planner(runtime, engine, prefix=PREFIX)
    planner.query_class = _RehearsedQuery
    found = tokens.find_query(planner.name_parameters(Source(sql, engine.dialect), params))
    if found.is_view:
        return Estimate("exact", 0, 0, note="A view makes its calls when it is read.")
    if any(tokens.call_places(Source(f"{found.before} {found.after}", engine.dialect), real)):
        raise Unsure("the statement has a call outside its query")
    source = found.query
    functions = {
        real[source.tokens[index].text.lower()].name for index, _ in tokens.call_places(source, real)
    }
    source = tokens.renamed(source, {name: PREFIX + signature.name for name, signature in real.items()})

    counter = CallCounter(runtime, functions, tokens.comparable_text(sql, params))
    counting = copy.copy(engine)
    counting.install(counter, Options())
    with contextlib.closing(counting.functions):
        text = source.text
        with engine.functions.only_binding() as hidden:
            planner.expect(text)
        bound: Bound = "exact"
        if functions and not hidden:
            text, bound = rehearsed(planner.query(source))
            planner.expect(text)
            text = planner.best(Source(text, engine.dialect)) or text
        if hidden or engine.plan_calls(text, planner.parameters_of(text), runtime.signatures):
            raise Unsure(
                "it reads a view, a macro or a function that makes calls. Write that out in the query"
            )
        if functions:
            _drain(engine, text, planner.parameters_of(text))
    cost = counter.cost if counter.calls and not counter.unpriced else None
    tokens_in = math.ceil(counter.input_tokens)
    return Estimate(bound, counter.calls, tokens_in, cost, counter.reused, _REASONS.get(bound, ""))


def _drain(engine: Engine, sql: str, params: Parameters) -> None:
    try:
        engine.drain(engine.run(sql, params))
    except Exception as error:
        if ours := own_error(error):
            raise ours from None
        raise Unsure(f"the query fails when every answer is NULL ({excerpt(error)})") from None
