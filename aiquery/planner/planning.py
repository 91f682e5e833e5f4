"""Plans a statement, and has the engine check the plan against the plain query."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiquery.errors import excerpt
from aiquery.planner import purity, rewrite
from aiquery.planner.blocks import with_names
from aiquery.planner.calls import Calls
from aiquery.planner.query import Query
from aiquery.planner.session import Refused, Schema, Session, used
from aiquery.planner.statement import Parameters, call_places, find_query, in_run, with_named_parameters
from aiquery.planner.syntax import Source, Unsure

# How each engine refuses a per-row call for its place alone.
_MISPLACED = re.compile(r"NON_?DETERMINISTIC|side effects|volatile")


@dataclass(frozen=True)
class Explanation:
    """What `ai.sql` would run. Print it to read it.

    >>> print(Explanation("SELECT 1", None, (), ()))
    -- Rules applied: none
    SELECT 1
    """

    sql: str
    params: Parameters
    """The parameters of `sql`."""
    rules: tuple[str, ...]
    notes: tuple[str, ...]
    """Why some part was left as it is."""

    def __str__(self) -> str:
        notes = [f"-- Left as it is: {' '.join(note.split())}" for note in self.notes]
        return "\n".join([f"-- Rules applied: {', '.join(self.rules) or 'none'}", *notes, self.sql])

    __repr__ = __str__


def calls_with(session: Session, prefix: str) -> Calls:
    signatures = {
        (prefix + name).lower(): signature for name, signature in session.ai.runtime.signatures.items()
    }
    on_spark = functools.partial(purity.is_pure_on_spark, session.ai.connection)
    return Calls(signatures, purity.is_pure_on_duckdb if session.on_duckdb else functools.cache(on_spark))


def plan(session: Session, sql: str, params: Parameters) -> Explanation:
    calls = calls_with(session, session.ai.settings.prefix)
    run = session.run_name
    source = None
    try:
        source = Source(sql, session.dialect)
        if not any(call_places(source, calls.signatures)):
            return Explanation(sql, params, (), ())
        numbered, named = with_named_parameters(source, params)
        statement = find_query(numbered)
        query = statement.query
        planner = Planner(session, calls, named, run=run)
        # The user's own parameters, where possible, since a column may be named after them.
        planner.expect(*((query.text, used(named, query.text)) if statement.before else (sql, params)))
        # A view's readers bring their own filters and limits, which a plan made now could hold back.
        planned = None if statement.is_view else planner.best(query)
        if planned is None and not run:
            return Explanation(sql, params, (), planner.notes)
        whole = statement.around(planned or planner.checked(query.text))
        return Explanation(whole, used(named, whole), planner.rules, planner.notes)
    except Unsure as doubt:
        if run and source and source.tokens[0].text.upper() not in ("INSERT", "UPDATE", "DELETE", "MERGE"):
            sql = in_run(source, calls.signatures, run).text
        return Explanation(sql, params, (), (str(doubt),))


class Planner:
    def __init__(
        self,
        session: Session,
        calls: Calls,
        named: dict[str, Any],
        prepare: Callable[[Query], None] | None = None,
        run: str | None = None,
    ) -> None:
        self._session, self._calls, self._named, self._prepare = session, calls, named, prepare
        self._run = run
        self._expected: Schema | None = None
        self.rules: tuple[str, ...] = ()
        self.notes: tuple[str, ...] = ()

    def expect(self, plain: str, params: Parameters) -> None:
        """Learn the names and types to keep. There are none if the engine refuses a call's place."""
        try:
            self._expected = self._session.schema(plain, params)
        except Refused as refusal:
            if not _MISPLACED.search(str(refusal)):
                raise
            self._expected = None

    def best(self, source: Source) -> str | None:
        """The rewritten query, or None if it stays as it is."""
        for careful in (False, True):
            try:
                query, sql = self._rewritten(source, careful)
                self.notes = tuple(dict.fromkeys(query.doubts))
                if sql == source.text or (self._expected and not query.rules):
                    return None
                sql = self.checked(sql)
                self.rules = tuple(dict.fromkeys(query.rules))
                return sql
            except Unsure as doubt:
                self.notes = (str(doubt),)
            except Exception as error:  # a shape that no rule foresaw must not stop a valid query
                self.notes = (f"planning failed with {type(error).__name__}: {excerpt(error)}",)
        return None

    def _rewritten(self, source: Source, careful: bool) -> tuple[Query, str]:
        query = self.query(source, careful)
        if not self._expected and not query.on_duckdb:
            moved = Source(rewrite.without_calls_in_joins(query), source.dialect)
            earlier, query = query, self.query(moved, careful)
            query.rules, query.doubts = earlier.rules, earlier.doubts
        return query, rewrite.rewritten(query)

    def query(self, source: Source, careful: bool = False) -> Query:
        query = Query(source, self._calls, lambda sql: self._schema(sql).names, careful)
        if self._prepare:
            self._prepare(query)
        return query

    def checked(self, sql: str) -> str:
        """The query in its run, with the plain query's column names. Its types have to be the same already."""
        if self._run:
            sql = in_run(Source(sql, self._session.dialect), self._calls.signatures, self._run).text
        schema, expected = self._schema(sql), self._expected
        if expected is None or schema == expected:
            return sql
        if schema.types != expected.types:
            raise Unsure("the rewritten query would have other types")
        return with_names(sql, expected.names, self._session.dialect)

    def _schema(self, sql: str) -> Schema:
        return self._session.schema(sql, used(self._named, sql))
