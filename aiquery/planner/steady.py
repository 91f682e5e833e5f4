"""Makes a query give its calls the same rows whenever it runs. Otherwise a second look at a result would pay again."""

import re
from typing import NamedTuple

import duckdb
from sqlglot import exp

from aiquery.planner.blocks import subquery
from aiquery.planner.calls import enclosing, is_random
from aiquery.planner.query import Query
from aiquery.planner.session import Session, used
from aiquery.planner.statement import clock_readings
from aiquery.planner.syntax import Node, Source, Span, ancestors, quoted, span_of, within_brackets

STORED_RULE = "random rows stored"
AT_ONCE_RULE = "runs at once"

UNSTEADY = re.compile(
    r"\b(random|\w*uuid\w*|nextval|now|today|get_current_\w+)\s*\(|\b(USING\s+SAMPLE|TABLESAMPLE|current_(date|time\w*))\b",
    re.IGNORECASE,
)


def with_clock_stopped(session: Session, source: Source, readings: dict[str, str]) -> Source:
    """`readings` holds the values that this result has got already, and takes the new ones."""
    edits = {}
    for span in clock_readings(source):
        if (reading := span.text().lower()) not in readings:
            value, kind = session.first_row(f"SELECT CAST({reading} AS STRING), typeof({reading})")
            readings[reading] = f"CAST('{value}' AS {kind})"
        edits[span] = readings[reading]
    return Source(Span(source, 0, len(source.text)).text(edits), source.dialect)


def store_random_variables(session: Session, sql: str) -> None:
    """A relation that the query reads by its name would run anew for each look at the result."""
    for name, value in session.kept_for(sql).variables.items():
        if type(value) is duckdb.DuckDBPyRelation and UNSTEADY.search(value.sql_query()):
            with session.only_binding() as calls:
                session.schema(f"FROM {quoted(name, 'duckdb')}", None)
            session.variables[name] = value if calls else value.materialize()


class Input(NamedTuple):
    node: Node
    """A subquery or a CTE."""
    span: Span
    """Its query."""


def random_inputs(query: Query) -> list[Input] | None:
    """The subqueries without calls that give random rows to a call. None if some randomness is in no such subquery.

    Spark needs none of this, since it fixes each seed when it builds a DataFrame.
    """
    with_answers = {id(node) for call in query.all_calls for node in query.downstream(call)}
    found: dict[int, Node] = {}
    for node in filter(is_random, query.tree.dfs()):
        if not _reaches_a_call(query, node):
            continue
        around = [
            a for a in ancestors(node) if isinstance(a, exp.Subquery | exp.CTE) and id(a) not in with_answers
        ]
        if not around or not isinstance(around[-1].this, exp.Query) or node.parent is around[-1]:
            return None
        found[id(around[-1])] = around[-1]
    return [Input(node, within_brackets(span_of(node), isinstance(node, exp.CTE))) for node in found.values()]


def with_inputs_stored(session: Session, query: Query, named: dict[str, object]) -> str:
    """Runs those subqueries, and has the query read their rows."""
    for inner in random_inputs(query) or ():
        sql, name = (
            query.standalone(inner.node, f"SELECT * FROM {subquery(inner.span.text())}"),
            query.fresh("stored"),
        )
        session.variables[name] = session.run(sql, used(named, sql)).materialize()
        query.edits[inner.span] = f"SELECT * FROM {name}"
    return query.sql()


def _reaches_a_call(query: Query, node: Node) -> bool:
    own, around = node.parent_select, enclosing(node)
    is_only_shown = (
        bool(around) and around[-1].arg_key == "expressions" and not query.calls.anywhere(around[-1])
    )
    is_only_shown |= node.parent is own and node.arg_key == "expressions"
    only_sorts = (
        bool(around) and isinstance(around[-1], exp.Order) and own is not None and not own.args.get("limit")
    )
    selects = set(map(id, query.downstream(node))) - ({id(own)} if is_only_shown or only_sorts else set())
    return any(id(call.parent_select) in selects for call in query.all_calls)
