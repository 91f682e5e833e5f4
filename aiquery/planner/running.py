"""Hands a plan to the engine. On DuckDB, a small limit on the result is planned as if it stood in the SQL."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from aiquery.errors import own_error
from aiquery.planner import steady
from aiquery.planner.blocks import subquery
from aiquery.planner.planning import Explanation, Identity, Planner, calls_with, plan
from aiquery.planner.rules.window import ROWS_AHEAD
from aiquery.planner.session import Session
from aiquery.planner.statement import (
    Parameters,
    comparable_text,
    find_query,
    statements_of,
    with_named_parameters,
)
from aiquery.planner.syntax import Source, Unsure
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.statements import Statement
from aiquery.udfs import LABEL


def result(session: Session, sql: str, params: Parameters) -> Any:
    """Of the last statement. As in DuckDB's own scripts, that one gets the parameters."""
    statements = []
    with contextlib.suppress(Unsure):
        statements = statements_of(Source(sql, session.dialect)) if session.on_duckdb and ";" in sql else []
    if len(statements) < 2:
        return _result(session, sql, params)
    session.ai.connection.extract_statements(sql)  # a syntax error anywhere comes before any call
    for statement in statements[:-1]:
        if (relation := _result(session, statement, None)) is not None:
            relation.materialize()
    return _result(session, statements[-1], params)


def _result(session: Session, sql: str, params: Parameters) -> Any:
    runtime = session.ai.runtime
    name = runtime.loop.call(runtime.statements.add_result, comparable_text(sql, params), session.block)
    identity, guard = Identity(name), functools.partial(_own_errors, runtime, runtime.statements.result(name))
    with guard():
        planned = plan(session, sql, params, identity)
        relation = _execute(session, planned, identity)
    may_limit = (
        session.on_duckdb
        and planned.rules
        and not {*planned.rules} & {steady.STORED_RULE, steady.AT_ONCE_RULE}
    )
    if may_limit and not (statement := find_query(Source(sql, session.dialect))).before:
        limit = functools.partial(
            _limit, session.kept_for(sql), statement.query.text, copy.copy(params), identity
        )
        return session.ai.engine.guarded(relation, guard, limit)
    return session.ai.engine.guarded(relation, guard)


def _execute(session: Session, planned: Explanation, identity: Identity) -> Any:
    sql = planned.sql
    if steady.STORED_RULE in planned.rules:
        named = dict(planned.params or {})
        planner = Planner(session, calls_with(session, session.ai.settings.prefix), named)
        sql = steady.with_inputs_stored(session, planner.planned_query(Source(sql, session.dialect)), named)
        planned = Explanation(
            sql, {name: value for name, value in named.items() if name in sql} or None, (), ()
        )
    with session.building(identity.name):
        relation = session.execute(sql, planned.params)
    return relation.materialize() if steady.AT_ONCE_RULE in planned.rules else relation


@contextlib.contextmanager
def _own_errors(runtime: Runtime, statement: Statement) -> Iterator[None]:
    """Raises our errors unwrapped. An execution that the engine gives up sends nothing more, and frees its samples."""
    looks = statement.rows.looks
    try:
        yield
    except BaseException as error:
        if statement.rows.looks > looks:
            runtime.loop.post(lambda: runtime.give_up(statement))
        if (ours := own_error(error)) and ours is not error:
            raise ours from None
        raise


def _limit(
    session: Session, sql: str, params: Parameters, identity: Identity, n: int, offset: int
) -> tuple[Any, int] | None:
    """A larger limit, such as the one in `show`, keeps the sliding window."""
    if n + offset > ROWS_AHEAD:
        return None
    whole, left_to_skip = f"SELECT * FROM {subquery(sql)}", 0
    planned = plan(session, f"{whole} LIMIT {n:d} OFFSET {offset:d}", params, identity)
    if offset and LABEL in planned.sql and not _has_unique_labels(session, sql, params):
        # Rows that look alike are told apart by counting, so the skipped ones have to be counted too.
        planned, left_to_skip = plan(session, f"{whole} LIMIT {n + offset:d}", params, identity), offset
    if {*planned.rules} & {steady.STORED_RULE, steady.AT_ONCE_RULE}:
        return None
    return _execute(session, planned, identity), left_to_skip


def _has_unique_labels(session: Session, sql: str, params: Parameters) -> bool:
    source, named = with_named_parameters(Source(sql, session.dialect), params)
    return Planner(session, calls_with(session, session.ai.settings.prefix), named).has_unique_labels(source)
