"""Moves a condition into the subquery or CTE that makes the calls."""

from sqlglot import exp

from aiquery.planner.calls import GENERATORS
from aiquery.planner.query import Query
from aiquery.planner.select import Select, is_star, output_name
from aiquery.planner.syntax import Node, Piece, names_a_field, piece_of, text

RULE = "outer filter first"


def outer_filter_first(query: Query, select: Select) -> None:
    """Only a pure condition without calls moves, and only into a subquery that nothing else reads.

    Before, on DuckDB:
        SELECT r FROM (SELECT id + 1 AS n, ai_query('bot', q) AS r FROM t) WHERE n < 5
    After:
        SELECT r FROM (SELECT id + 1 AS n, ai_query('bot', q) AS r FROM t WHERE (id + 1) < 5)
    """
    for table in _tables_whose_rows_stay(select):
        inner = query.feeding(table)
        if inner is None or not _may_filter_first(inner):
            continue
        for condition in list(select.where):
            if not query.calls.is_pure(condition) or query.calls.anywhere(condition):
                continue
            if (edits := _in_terms_of(query, select, table, inner, condition)) is not None:
                inner.where.append(query.parse_expression(text(condition, edits)))
                select.where = [other for other in select.where if other is not condition]
                select.changed = inner.changed = True
                query.rules.append(RULE)


def column_path(select: Select, table: Node, column: exp.Column) -> list[str] | None:
    """The column's name and its struct fields. None if it belongs to another table, or is a whole row."""
    parts, own = [part.name for part in column.parts], table.alias_or_name.lower()
    if parts[0].lower() == own:
        return parts[1:] or None
    return None if parts[0].lower() in (other.alias_or_name.lower() for other in select.tables) else parts


def giving(query: Query, inner: Select, name: str) -> Node | None:
    """The one item of the SELECT list that gives this column: a named item, or a plain star."""
    named = [item for item in inner.items if (output_name(item) or "").lower() == name.lower()]
    stars = [item for item in inner.items if is_star(item)]
    if any(len(piece_of(star).tokens) > (3 if isinstance(star, exp.Column) else 1) for star in stars):
        return None
    stars = [star for star in stars if name.lower() in map(str.lower, query.names(inner, star))]
    return (named + stars)[0] if len(named + stars) == 1 else None


def _tables_whose_rows_stay(select: Select) -> list[Node]:
    """Not those that a join may pad with NULLs, or match by position or nearness."""
    joins = select.joins
    if any(join.side in ("RIGHT", "FULL") or join.method in ("POSITIONAL", "ASOF") for join in joins):
        return []
    return [
        select.tables[0],
        *(join.this for join in joins if not join.side and join.kind in ("", "INNER", "CROSS")),
    ]


def _may_filter_first(inner: Select) -> bool:
    return not (
        inner.limit or inner.has(exp.Window, exp.Qualify, exp.Rollup, exp.Cube, exp.GroupingSets, *GENERATORS)
    )


def _in_terms_of(
    query: Query, select: Select, table: Node, inner: Select, condition: Node
) -> dict[Piece, str] | None:
    """The edits with which the condition can stand in the inner SELECT. None if it cannot."""
    edits, has_costly = {}, any(map(query.calls.anywhere, inner.where))
    for column in condition.find_all(exp.Column):
        path = column_path(select, table, column)
        item = path and giving(query, inner, path[0])
        if not path or not item or names_a_field(column):
            return None
        if is_star(item):
            meaning = text(item).removesuffix("*") + query.quote(path[0])
        else:
            value = item.unalias()
            # A call on a group is not a call on its rows. And only the engine knows whether it may put one
            # call's condition ahead of another's.
            if query.calls.anywhere(value) and (inner.is_aggregated or has_costly or query.careful):
                return None
            if not query.calls.is_pure(value) or not value.find(exp.Column):
                return None
            meaning = text(value) if isinstance(value, exp.Column) else f"({text(value)})"
        edits[piece_of(column)] = ".".join([meaning, *map(query.quote, path[1:])])
    return edits if edits and not condition.find(exp.Dot) else None
