"""Hands a plan to the engine, and gives its result. A small limit on that is planned as if it stood in the SQL."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import Any

from aiquery.errors import own_error
from aiquery.planner import repeatable, tokens
from aiquery.planner.lookahead import ROWS_AHEAD
from aiquery.planner.planning import Explanation, Identity, Planner, plan
from aiquery.planner.syntax import Source, subquery
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.samples import Block
from aiquery.runtime.statements import Statement
from aiquery.udfs import LABEL, Engine, Parameters


def result(
    runtime: Runtime, engine: Engine, sql: str, params: Parameters = None, block: Block | None = None
) -> Any:
    """The engine's result for the SQL, whose calls belong to `block`, or else to the run that is open.

    Of a script it is the last statement's result. As in DuckDB's own scripts, that one gets the parameters.
    """
    engine = copy.copy(engine)  # what it stores goes with this result
    block = block or runtime.statements.open_block
    *earlier, last = engine.split_script(sql)
    if earlier:
        engine.check_syntax(sql)  # a syntax error anywhere comes before any call
    for statement in earlier:
        if (rows := _result(runtime, engine, statement, None, block)) is not None:
            engine.store(rows)
    return _result(runtime, engine, last, params, block)


def _result(runtime: Runtime, engine: Engine, sql: str, params: Parameters, block: Block | None) -> Any:
    name = runtime.loop.call(runtime.statements.add_result, tokens.comparable_text(sql, params), block)
    identity, guard = Identity(name), functools.partial(_own_errors, runtime, runtime.statements.result(name))
    with guard():
        planned = plan(runtime, engine, sql, params, identity)
        rows = _execute(runtime, engine, planned, identity)
    if not planned.rules or repeatable.RULES.intersection(planned.rules):
        return engine.guarded(rows, guard)
    limit = functools.partial(
        _limit, runtime, engine.with_variables_in(sql), sql, copy.copy(params), identity
    )
    return engine.guarded(rows, guard, limit)


def _execute(runtime: Runtime, engine: Engine, planned: Explanation, identity: Identity) -> Any:
    sql, params = planned.sql, planned.params
    if repeatable.STORED_RULE in planned.rules:
        sql, params = Planner(runtime, engine).with_random_inputs_stored(sql, params)
    with engine.functions.building(identity.name):
        rows = engine.run(sql, params)
    return engine.store(rows) if repeatable.AT_ONCE_RULE in planned.rules else rows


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
    if statement.rows.looks > looks:
        runtime.sum_up()


def _limit(
    runtime: Runtime, engine: Engine, sql: str, params: Parameters, identity: Identity, n: int, offset: int
) -> tuple[Any, int] | None:
    """Plans the query again with the limit in it. A larger limit, such as that of `show`, keeps the sliding window."""
    found = tokens.find_query(Source(sql, engine.dialect))
    if found.before or n + offset > ROWS_AHEAD:
        return None
    whole, left_to_skip = f"SELECT * FROM {subquery(found.query.text)}", 0
    planned = plan(runtime, engine, f"{whole} LIMIT {n:d} OFFSET {offset:d}", params, identity)
    if (
        offset
        and LABEL in planned.sql
        and not Planner(runtime, engine).has_unique_labels(found.query, params)
    ):
        # Rows that look alike are told apart by counting, so the skipped ones have to be counted too.
        planned = plan(runtime, engine, f"{whole} LIMIT {n + offset:d}", params, identity)
        left_to_skip = offset
    if repeatable.RULES.intersection(planned.rules):
        return None
    return _execute(runtime, engine, planned, identity), left_to_skip
