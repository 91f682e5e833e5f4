"""Plans a statement, and has the engine check the plan against the plain query."""

import contextlib
import dataclasses
import functools
import os
from dataclasses import dataclass, field
from typing import Any

from aiquery.errors import excerpt
from aiquery.planner import labels, repeatable, rewrite, tokens, views
from aiquery.planner.calls import Calls
from aiquery.planner.query import Query
from aiquery.planner.syntax import BindError, Source, Unsure, with_names
from aiquery.runtime.operation import RESULT
from aiquery.runtime.runtime import Runtime
from aiquery.udfs import Engine, Parameters, Schema, WouldRun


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


@dataclass(frozen=True)
class Identity:
    """What all plans for one result have in common: the result's name, and the time that they read."""

    name: str
    clock: dict[str, str] = field(default_factory=dict)


def plan(
    runtime: Runtime, engine: Engine, sql: str, params: Parameters, identity: Identity | None = None
) -> Explanation:
    """Without an `identity`, the plan is only to be shown."""
    # Where calls need no tag, they learn their result while the engine binds them.
    planner = Planner(runtime, engine, tag=identity.name if identity and engine.dialect.tags_calls else None)
    source, writes_calls = None, True
    try:
        source = Source(sql, engine.dialect)
        writes_calls = any(tokens.call_places(source, planner.calls.signatures))
        if writes_calls or engine.dialect.tags_calls:  # those in views need their tags too
            return _planned(runtime, planner, source, params, identity.clock if identity else None)
    except Unsure as doubt:
        if writes_calls:
            if source and planner.tag and tokens.is_run_as_written(source):
                sql, params = _only_tagged(planner, source, params)
            return Explanation(sql, params, (), (str(doubt),))
    return Explanation(sql, params, (), ())


def _only_tagged(planner: "Planner", source: Source, params: Parameters) -> tuple[str, Parameters]:
    """A statement such as UPDATE stays as it is, but its calls are told their result and their rows."""
    planner.engine.check_syntax(source.text)
    with contextlib.suppress(Unsure):
        try:
            if not tokens.find_query(source).before:
                planner.schema(source.text, params)
        except BindError:  # the engine's error should quote the user's own text
            return source.text, params
    with contextlib.suppress(Unsure):
        if not tokens.writes_in_a_cte(source):
            source = labels.labelled_statement(planner.query(planner.name_parameters(source, params)))
            params = planner.parameters_of(source.text)
    return planner.tagged(source).text, params


def _planned(
    runtime: Runtime, planner: "Planner", source: Source, params: Parameters, clock: dict[str, str] | None
) -> Explanation:
    engine = planner.engine
    found = tokens.find_query(planner.name_parameters(source, params))
    plain = found.query.text
    with runtime.bound_operations() as bound:
        # The user's own parameters, where possible, since a column may be named after them.
        planner.expect(*((plain, planner.parameters_of(plain)) if found.before else (source.text, params)))
    # A view's readers bring their own filters and limits, which a plan made now could hold back.
    if found.is_view or (engine.dialect.tags_calls and not bound and planner.expected):
        return Explanation(source.text, params, (), ())

    keeps_answers = runtime.settings.placement == "driver"
    is_read_later = keeps_answers and not found.before
    if is_read_later and clock is not None:
        engine.store_unsteady_variables(source.text)
    query = planner.with_views_written_out(found.query, is_read_later)
    if is_read_later:
        query = repeatable.with_clock_stopped(engine, query, {} if clock is None else clock)
    may_be_per_row = any(operation.per_row for operation in bound) or not (bound or planner.expected)
    sql = planner.best_labelled(query) if keeps_answers and may_be_per_row else planner.best(query)
    if sql is None:
        sql = plain if query.text == plain and not planner.tag else planner.checked(query.text)
    rules = planner.rules + (planner.ways_to_keep(sql) if is_read_later else ())
    if sql == plain:
        return Explanation(source.text, params, rules, planner.notes)
    return Explanation(whole := found.around(sql), planner.parameters_of(whole), rules, planner.notes)


class Planner:
    """Rewrites one statement's query, and has the engine bind each step."""

    query_class = Query

    def __init__(
        self, runtime: Runtime, engine: Engine, tag: str | None = None, prefix: str | None = None
    ) -> None:
        """`tag` is the result's name to add to each call. `prefix` starts the calls' names, if not the settings'."""
        prefix = runtime.settings.prefix if prefix is None else prefix
        signatures = {(prefix + name).lower(): signature for name, signature in runtime.signatures.items()}
        self.calls = Calls(signatures, functools.cache(engine.is_pure))
        self.engine, self.tag = engine, tag
        self._named: dict[str, Any] = {}
        self.expected: Schema | None = None
        """The plain query's columns. None if the engine refuses it for where a call stands."""
        self.rules: tuple[str, ...] = ()
        self.notes: tuple[str, ...] = ()

    def name_parameters(self, source: Source, params: Parameters) -> Source:
        """The SQL with names of ours for its parameters, which `parameters_of` then knows."""
        source, self._named = tokens.with_named_parameters(source, params)
        return source

    def parameters_of(self, sql: str) -> Parameters:
        """DuckDB refuses a parameter that the text does not use."""
        return {name: value for name, value in self._named.items() if name in sql} or None

    def schema(self, sql: str, params: Parameters = None) -> Schema:
        """Binds a query. Nothing is executed, and no call is sent."""
        try:
            return self.engine.schema(sql, self.parameters_of(sql) if params is None else params)
        except WouldRun as error:
            raise Unsure(str(error)) from None
        except Exception as error:
            raise BindError(excerpt(error, 400)) from error

    def expect(self, plain: str, params: Parameters = None) -> None:
        """Learn the names and types that a rewrite has to keep."""
        try:
            self.expected = self.schema(plain, params)
        except BindError as refusal:
            if not self.engine.dialect.misplaced.search(str(refusal)):
                raise
            self.expected = None

    def query(self, source: Source, careful: bool = False, calls: Calls | None = None) -> Query:
        is_refused = self.expected is None
        return self.query_class(
            source, calls or self.calls, lambda sql: self.schema(sql).names, careful, is_refused
        )

    def best(self, source: Source) -> str | None:
        """The rewritten query, or None if it stays as it is."""
        for careful in (False, True):
            try:
                query = rewrite.rewritten(self.query(source, careful))
                sql, self.notes = query.sql(), tuple(dict.fromkeys(query.doubts))
                if sql == source.text or (self.expected and not query.rules):
                    return None
                sql = self.checked(sql)
                self.rules = tuple(dict.fromkeys(query.rules))
                return sql
            except Unsure as doubt:
                self.notes = (str(doubt),)
            except Exception as error:  # a shape that no rule foresaw must not stop a user's valid query
                if os.environ.get("AIQUERY_RAISE_PLANNER_BUGS"):
                    raise
                self.notes = (f"planning failed with {type(error).__name__}: {excerpt(error)}",)
        return None

    def best_labelled(self, source: Source) -> str | None:
        """As `best`, with each call told which row it has."""
        for with_outer_rows in (True, False) if source.dialect.outer_columns_anywhere else (False,):
            with contextlib.suppress(Unsure):
                labelled = labels.labelled(self.query(source), with_outer_rows)
                return self.best(labelled) or self.checked(labelled.text)
        return self.best(source)

    def tagged(self, source: Source) -> Source:
        return tokens.in_result(source, self.calls.signatures, self.tag) if self.tag else source

    def checked(self, sql: str) -> str:
        """The query with its tags, and the plain query's column names. Its types have to be the same already."""
        sql = self.tagged(Source(sql, self.engine.dialect)).text
        schema, expected = self.schema(sql), self.expected
        if expected is None or schema == expected:
            return sql
        if schema.types != expected.types:
            raise Unsure("the rewritten query would have other types")
        return with_names(sql, expected.names, self.engine.dialect)

    def with_views_written_out(self, source: Source, is_read_later: bool) -> Source:
        """As it is if there is no need, or if the engine does not find the same columns that way."""
        if self._hides_calls(source) or (is_read_later and self.engine.has_unsteady_views()):
            with contextlib.suppress(Unsure):
                opened = views.written_out(self.engine, source, self.calls)
                self.checked(opened.text)
                return opened
        return source

    def has_unique_labels(self, source: Source, params: Parameters) -> bool:
        """It reads the tables, but makes no call."""
        source = self.name_parameters(source, params)
        with contextlib.suppress(Unsure):
            counts = labels.counts_of_repeats(self.query(self.with_views_written_out(source, False)))
            with self.engine.functions.only_binding() as calls:
                for sql in counts:
                    self.schema(sql)
            repeats = (self.engine.to_arrow(self.engine.run(sql, self.parameters_of(sql))) for sql in counts)
            return not calls and not any(table[0][0].as_py() for table in repeats)
        return False

    def ways_to_keep(self, sql: str) -> tuple[str, ...]:
        """The rules that say what has to be stored, so that a second look at the result makes no call."""
        source = Source(sql, self.engine.dialect)
        if self._hides_calls(source):
            return (repeatable.AT_ONCE_RULE,)
        if not (source.dialect.unsteady and source.dialect.unsteady.search(sql)):
            return ()
        try:
            inputs = repeatable.random_inputs(query := self._planned_query(source))
            for piece, node in (inputs or {}).items():
                self.schema(repeatable.rows_of(query, piece, node))
        except Unsure:
            inputs = None
        return (repeatable.AT_ONCE_RULE,) if inputs is None else (repeatable.STORED_RULE,) * bool(inputs)

    def with_random_inputs_stored(self, planned: str, params: Parameters) -> tuple[str, Parameters]:
        """Runs a plan's random subqueries now, and has it read their rows."""
        self._named = dict(params or {})
        query = self._planned_query(Source(planned, self.engine.dialect))
        for piece, node in (repeatable.random_inputs(query) or {}).items():
            sql, name = repeatable.rows_of(query, piece, node), query.fresh("stored")
            self.engine.store(self.engine.run(sql, self.parameters_of(sql)), name)
            query.edits[piece] = f"SELECT * FROM {name}"
        return query.sql(), self.parameters_of(query.sql())

    def _planned_query(self, source: Source) -> Query:
        """One in which a call may have become its two halves."""
        halves = {f"__{name}_submit": signature for name, signature in self.calls.signatures.items()}
        return self.query(
            source, calls=dataclasses.replace(self.calls, signatures={**self.calls.signatures, **halves})
        )

    def _hides_calls(self, source: Source) -> bool:
        """Whether the query reads calls that cannot be tagged where they are, and that are not another result's."""
        if not source.dialect.tags_calls:
            return False
        marked = tokens.in_result(source, self.calls.signatures, "").text
        with self.engine.functions.only_binding() as usages, contextlib.suppress(Unsure):
            self.schema(marked)
            return any(RESULT not in usage.columns for usage in usages)
        return False
