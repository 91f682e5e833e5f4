"""Makes a query give its calls the same rows whenever it runs. Otherwise a second look at a result would pay again."""

from sqlglot import exp

from aiquery.planner.calls import enclosing, is_random
from aiquery.planner.query import Query
from aiquery.planner.syntax import Node, Piece, Source, ancestors, piece_of, subquery, within_brackets
from aiquery.planner.tokens import clock_readings
from aiquery.udfs import Engine

STORED_RULE = "random rows stored"
AT_ONCE_RULE = "runs at once"
RULES = frozenset({STORED_RULE, AT_ONCE_RULE})


def with_clock_stopped(engine: Engine, source: Source, readings: dict[str, str]) -> Source:
    """Puts the time in place of `now()` and its like. `readings` holds those read so far, and takes new ones."""
    edits = {}
    for piece in clock_readings(source):
        if (reading := piece.text().lower()) not in readings:
            row = engine.to_arrow(engine.run(f"SELECT CAST({reading} AS STRING), typeof({reading})"))
            value, kind = (column[0].as_py() for column in row.columns)
            readings[reading] = f"CAST('{value}' AS {kind})"
        edits[piece] = readings[reading]
    return source.edited(edits)


def random_inputs(query: Query) -> dict[Piece, Node] | None:
    """The subqueries and CTEs without calls that give random rows to a call, each under the text of its query.

    None if some randomness is in no such subquery.
    """
    found: dict[Piece, Node] = {}
    for node in filter(is_random, query.tree.dfs()):
        if not _reaches_a_call(query, node):
            continue
        holders = (above for above in ancestors(node) if isinstance(above, exp.Subquery | exp.CTE))
        free = [holder for holder in holders if not query.is_above_a_call(holder)]
        outermost = free[-1] if free else None
        if outermost is None or not isinstance(outermost.this, exp.Query) or node.parent is outermost:
            return None
        found[within_brackets(piece_of(outermost), isinstance(outermost, exp.CTE))] = outermost
    return found


def rows_of(query: Query, piece: Piece, node: Node) -> str:
    """A query for the rows of one of `random_inputs`."""
    return query.standalone(node, f"SELECT * FROM {subquery(piece.text())}")


def _reaches_a_call(query: Query, node: Node) -> bool:
    own, around = node.parent_select, enclosing(node)
    clause = around[-1] if around else node
    is_only_shown = clause.arg_key == "expressions" and not (around and query.calls.anywhere(clause))
    only_sorts = isinstance(clause, exp.Order) and own is not None and not own.args.get("limit")
    selects = set(map(id, query.downstream(node))) - ({id(own)} if is_only_shown or only_sorts else set())
    return any(id(call.parent_select) in selects for call in query.all_calls)
