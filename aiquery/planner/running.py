"""Hands a plan to the engine. On DuckDB, a small limit on the result is planned as if it stood in the SQL."""

import contextlib
import copy
import weakref
from typing import Any

import duckdb

from aiquery.planner.blocks import subquery
from aiquery.planner.planning import plan
from aiquery.planner.rules.window import ROWS_AHEAD
from aiquery.planner.session import Session
from aiquery.planner.statement import Parameters, find_query
from aiquery.planner.syntax import Source

_origins: weakref.WeakKeyDictionary[Any, tuple[Session, str, Parameters]] = weakref.WeakKeyDictionary()


def result(session: Session, sql: str, params: Parameters) -> Any:
    planned = plan(session, sql, params)
    relation = session.execute(planned.sql, planned.params)
    if session.on_duckdb and planned.rules:
        statement = find_query(Source(sql, session.dialect))
        if not statement.before:
            with contextlib.suppress(TypeError):  # should DuckDB compile its class
                relation.__class__ = PlannedRelation
            _origins[relation] = session.kept_for(sql), statement.query.text, copy.copy(params)
    return relation


class PlannedRelation(duckdb.DuckDBPyRelation):
    __slots__ = ()  # or a relation could not be given this class

    def limit(self, n: int, offset: int = 0) -> Any:
        ordinary = super().limit(n, offset)
        # A larger limit, such as the one in `show`, keeps the sliding window.
        if n + offset <= ROWS_AHEAD and self in _origins:
            session, sql, params = _origins[self]
            with contextlib.suppress(duckdb.Error):  # a view may read a variable that is out of reach by now
                limited = result(
                    session, f"SELECT * FROM {subquery(sql)} LIMIT {n:d} OFFSET {offset:d}", params
                )
                return limited.set_alias(self.alias) if limited.columns == ordinary.columns else ordinary
        return ordinary

    def head(self, n: int = 5) -> Any:
        return self.limit(n)
