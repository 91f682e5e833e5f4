"""Writes out a SELECT's own aliases where its list or its WHERE uses them, so that each part stands alone."""

from sqlglot import exp

from aiquery.planner.calls import BINDS_NAMES, VOLATILE, is_inside
from aiquery.planner.query import Query
from aiquery.planner.select import Select
from aiquery.planner.syntax import Node, Piece, Unsure, in_scope, replace, text


def write_out_aliases(query: Query, select: Select) -> None:
    """This only changes the SELECT's clauses. It shows in the SQL if a later rule rewrites the SELECT.

    Before, on DuckDB:
        SELECT upper(q) AS loud, ai_query('bot', loud) AS r FROM t
    After:
        SELECT upper(q) AS loud, ai_query('bot', (upper(q))) AS r FROM t
    """
    items: list[Node] = []
    for index, item in enumerate(select.items):
        items.append(_written_out(query, select, item, items, select.items[index + 1 :]))
    where = [_written_out(query, select, condition, items, []) for condition in select.where]
    select.items, select.where = items, where


def _written_out(query: Query, select: Select, root: Node, earlier: list[Node], later: list[Node]) -> Node:
    meanings = _meanings(earlier)
    aliases = meanings.keys() | _meanings(later).keys()
    tables = {table.alias_or_name.lower() for table in select.tables}
    edits: dict[Piece, str] = {}
    for node in in_scope([root]) if aliases else ():
        if not isinstance(node, exp.Column) or (name := node.parts[0].name.lower()) not in aliases:
            continue
        if (node.table and name in tables) or query.has_column(select, name):
            continue
        meaning = meanings.get(name, [])
        if (
            len(meaning) != 1
            or is_inside(node, *BINDS_NAMES)
            or meaning[0].find(*VOLATILE, exp.Query)
            or root.find(exp.Query)
            or not query.calls.is_scalar(n for n in meaning[0].dfs() if not isinstance(n, exp.AggFunc))
        ):
            raise Unsure(f"the alias '{name}' cannot be written out")
        fields = "".join(f".{query.quote(part.name)}" for part in node.parts[1:])
        replace(edits, node, f"({text(meaning[0])}){fields}")
    if not edits:
        return root
    is_a_column_item = isinstance(root, exp.Column) and root.arg_key == "expressions"
    name = f" AS {query.quote(root.name)}" if is_a_column_item else ""
    return query.parse_expression(text(root, edits) + name)


def _meanings(items: list[Node]) -> dict[str, list[Node]]:
    meanings: dict[str, list[Node]] = {}
    for item in items:
        if isinstance(item, exp.Alias):
            meanings.setdefault(item.alias.lower(), []).append(item.this)
    return meanings
