"""Moves `ORDER BY ... LIMIT` into the subquery or CTE that makes the calls."""

from sqlglot import exp

from aiquery.planner.query import Query
from aiquery.planner.rules.outer_filters import column_path, giving
from aiquery.planner.select import Select, is_star, output_name
from aiquery.planner.syntax import Node, in_scope, piece_of, text

RULE = "outer limit first"


def outer_limit_first(query: Query, select: Select) -> None:
    """Only from a SELECT that keeps each of the subquery's rows, and only if its order needs no call.

    Before, on DuckDB:
        SELECT r FROM (SELECT id, ai_query('bot', q) AS r FROM t) ORDER BY id LIMIT 5
    After:
        SELECT r FROM (SELECT id, ai_query('bot', q) AS r FROM t ORDER BY "id" LIMIT 5) ORDER BY id
    """
    inner = query.feeding(select.tables[0])
    keeps_rows = len(select.sources) == 1 and not (select.where or select.grouping or select.is_distinct)
    if not select.limit or not keeps_rows or not query.calls.is_scalar(in_scope(select.items)):
        return
    if inner is None or inner.limit or (inner.order and select.order) or select.limit[0].find(exp.Query):
        return
    keys = [_in_terms_of(query, select, inner, key) for key in select.order]
    if None in keys:
        return
    if keys:
        inner.order = query.parse_select(f"SELECT 1 FROM t ORDER BY {', '.join(filter(None, keys))}").order
    inner.limit, select.limit = select.limit, []
    select.changed = inner.changed = True
    query.rules.append(RULE)


def _in_terms_of(query: Query, select: Select, inner: Select, key: Node) -> str | None:
    """The sort key as the inner SELECT would write it. None if it cannot."""
    value = _meaning(select, key.this)
    if not value or not query.calls.is_pure(value) or query.calls.anywhere(value) or value.find(exp.Dot):
        return None
    aliases = {item.alias.lower() for item in select.items} if value is key.this else set()
    edits = {}
    for column in value.find_all(exp.Column):
        path = column_path(select, select.tables[0], column)
        item = giving(query, inner, path[0]) if path and len(path) == 1 else None
        if not path or not item:
            return None
        # Within an expression, the engines disagree on whether a name is the alias or the column.
        if column is not value and (isinstance(item, exp.Alias) or column.name.lower() in aliases):
            return None
        edits[piece_of(column)] = query.quote(path[0])
    if not edits or (inner.is_distinct and not isinstance(value, exp.Column)):
        return None
    return text(key, {piece_of(key.this): text(value, edits)})


def _meaning(select: Select, key: Node) -> Node | None:
    """What a sort key stands for, through its position or its alias."""
    if any(is_star(item) and not text(item).endswith("*") for item in select.items):
        return None
    if isinstance(key, exp.Literal) and key.is_int:
        items = select.items[: int(key.name)]
        return key if any(map(is_star, items)) else items[-1].unalias()
    named = [item for item in select.items if (output_name(item) or "").lower() == key.name.lower()]
    if not isinstance(key, exp.Column) or key.table or not named:
        return key
    if len(named) > 1:
        return None
    return named[0].unalias()
