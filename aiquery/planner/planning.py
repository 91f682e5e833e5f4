"""Plans a statement, and has the engine check the plan against the plain query."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiquery.errors import excerpt
from aiquery.planner import labels, rewrite, steady, views
from aiquery.planner.blocks import subquery, with_names
from aiquery.planner.calls import Calls
from aiquery.planner.query import Query
from aiquery.planner.session import Refused, Schema, Session, used
from aiquery.planner.statement import (
    Parameters,
    call_places,
    find_query,
    in_result,
    is_run_as_written,
    with_named_parameters,
    writes_in_a_cte,
)
from aiquery.planner.syntax import Source, Unsure
from aiquery.runtime.operation import RESULT

# How each engine refuses a per-row call for its place alone, and how DuckDB refuses a field of an alias.
_MISPLACED = re.compile(r"NON_?DETERMINISTIC|side effects|volatile|Referenced table")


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
    return Calls(signatures, functools.cache(session.ai.engine.is_pure))


@dataclass(frozen=True)
class Identity:
    """What all plans for one result have in common."""

    name: str
    clock: dict[str, str] = field(default_factory=dict)


def plan(session: Session, sql: str, params: Parameters, identity: Identity | None = None) -> Explanation:
    calls = calls_with(session, session.ai.settings.prefix)
    source = None
    try:
        source = Source(sql, session.dialect)
        # On DuckDB the calls may all be in views.
        if session.on_duckdb or any(call_places(source, calls.signatures)):
            return _plan(session, calls, source, params, identity)
        return Explanation(sql, params, (), ())
    except Unsure as doubt:
        if source and not any(call_places(source, calls.signatures)):
            return Explanation(sql, params, (), ())
        if source and identity and session.on_duckdb and is_run_as_written(source):
            sql, params = _unplanned(session, calls, source, params, identity)
        return Explanation(sql, params, (), (str(doubt),))


def _unplanned(
    session: Session, calls: Calls, source: Source, params: Parameters, identity: Identity
) -> tuple[str, Parameters]:
    """A statement such as UPDATE stays as it is, but its calls are told their result and their rows."""
    session.ai.connection.extract_statements(source.text)
    try:
        if not find_query(source).before:
            session.schema(source.text, params)
    except Unsure as doubt:
        if isinstance(doubt, Refused):  # the engine's error should quote the user's own text
            return source.text, params
    with contextlib.suppress(Unsure):
        if not writes_in_a_cte(source):
            numbered, named = with_named_parameters(source, params)
            labelled = labels.labelled_statement(Planner(session, calls, named).query(numbered))
            source, params = Source(labelled, source.dialect), used(named, labelled)
    return in_result(source, calls.signatures, identity.name).text, params


def _plan(
    session: Session, calls: Calls, source: Source, params: Parameters, identity: Identity | None
) -> Explanation:
    numbered, named = with_named_parameters(source, params)
    statement = find_query(numbered)
    query = statement.query
    # On Spark, a call learns its result while it is analysed.
    planner = Planner(session, calls, named, result=identity.name if identity and session.on_duckdb else None)
    with session.ai.runtime.bound_operations() as bound:
        # The user's own parameters, where possible, since a column may be named after them.
        planner.expect(
            *((query.text, used(named, query.text)) if statement.before else (source.text, params))
        )
    # A view's readers bring their own filters and limits, which a plan made now could hold back.
    if statement.is_view or (session.on_duckdb and not bound and planner.is_bound):
        return Explanation(source.text, params, (), ())

    keeps_answers = session.ai.settings.placement == "driver"
    is_read_later = keeps_answers and not statement.before
    if is_read_later and identity and session.on_duckdb:
        steady.store_random_variables(session, source.text)
    query = planner.opened(query, is_read_later)
    if is_read_later:
        query = steady.with_clock_stopped(session, query, identity.clock if identity else {})
    is_labelled = keeps_answers and (
        any(operation.per_row for operation in bound) or not (bound or planner.is_bound)
    )
    sql = planner.best_labelled(query) if is_labelled else planner.best(query)
    if sql is None:
        is_untouched = query.text == statement.query.text and not (identity and session.on_duckdb)
        sql = query.text if is_untouched else planner.checked(query.text)
    rules = planner.rules + (planner.ways_to_keep(sql) if is_read_later and session.on_duckdb else ())
    if sql == statement.query.text:
        return Explanation(source.text, params, rules, planner.notes)
    return Explanation(whole := statement.around(sql), used(named, whole), rules, planner.notes)


class Planner:
    def __init__(
        self,
        session: Session,
        calls: Calls,
        named: dict[str, Any],
        prepare: Callable[[Query], None] | None = None,
        result: str | None = None,
    ) -> None:
        self._session, self._calls, self._named, self._prepare = session, calls, named, prepare
        self._result = result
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

    @property
    def is_bound(self) -> bool:
        return self._expected is not None

    def opened(self, source: Source, is_read_later: bool) -> Source:
        """With the views and macros that hold calls written out."""
        session = self._session
        if self._hides_calls(source) or (
            is_read_later and session.on_duckdb and views.has_unsteady_views(session)
        ):
            with contextlib.suppress(Unsure):
                opened = views.opened(self._session, source, self._calls)
                self.checked(opened.text)
                return opened
        return source

    def best_labelled(self, source: Source) -> str | None:
        """As `best`, with each call told which row it has."""
        for with_outer_rows in (True, False) if self._session.on_duckdb else (False,):
            with contextlib.suppress(Unsure):
                labelled = Source(labels.labelled(self.query(source), with_outer_rows), source.dialect)
                return self.best(labelled) or self.checked(labelled.text)
        return self.best(source)

    def has_unique_labels(self, source: Source) -> bool:
        """It reads the tables, but makes no call."""
        with contextlib.suppress(Unsure):
            counts = labels.counts_of_repeats(self.query(self.opened(source, False)))
            with self._session.only_binding() as calls:
                for sql in counts:
                    self._schema(sql)
            repeats = (self._session.run(sql, used(self._named, sql)).fetchall()[0][0] for sql in counts)
            return not calls and not any(repeats)
        return False

    def ways_to_keep(self, sql: str) -> tuple[str, ...]:
        """What has to be stored, so that a second look at the result makes no call."""
        source = Source(sql, self._session.dialect)
        if self._hides_calls(source):
            return (steady.AT_ONCE_RULE,)
        if not steady.UNSTEADY.search(sql):
            return ()
        try:
            inputs = steady.random_inputs(query := self.planned_query(source))
            for inner in inputs or ():
                query.describe(inner.node, f"SELECT * FROM {subquery(inner.span.text())}")
        except Unsure:
            inputs = None
        return (steady.AT_ONCE_RULE,) if inputs is None else (steady.STORED_RULE,) * bool(inputs)

    def _hides_calls(self, source: Source) -> bool:
        """Whether the query reads calls that it does not write, and that are not another result's."""
        if not self._session.on_duckdb:
            return False
        marked = in_result(source, self._calls.signatures, "").text
        with self._session.only_binding() as usages, contextlib.suppress(Unsure):
            self._schema(marked)
            return any(RESULT not in usage.columns for usage in usages)
        return False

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

    def planned_query(self, source: Source) -> Query:
        """One in which a call may have become its two halves."""
        halves = {f"__{name}_submit": signature for name, signature in self._calls.signatures.items()}
        calls = dataclasses.replace(self._calls, signatures={**self._calls.signatures, **halves})
        return Query(source, calls, lambda sql: self._schema(sql).names, careful=False)

    def checked(self, sql: str) -> str:
        """The query in its result, with the plain query's column names. Its types have to be the same already."""
        if self._result:
            sql = in_result(Source(sql, self._session.dialect), self._calls.signatures, self._result).text
        schema, expected = self._schema(sql), self._expected
        if expected is None or schema == expected:
            return sql
        if schema.types != expected.types:
            raise Unsure("the rewritten query would have other types")
        return with_names(sql, expected.names, self._session.dialect)

    def _schema(self, sql: str) -> Schema:
        return self._session.schema(sql, used(self._named, sql))
