"""Makes the calls of a SELECT list after its LIMIT, its grouping and its windows."""

import dataclasses
from collections.abc import Container, Hashable, Iterator

from sqlglot import exp

from aiquery.planner.branches import exits_before
from aiquery.planner.calls import ACROSS_ROWS, BINDS_NAMES, GENERATORS, VOLATILE, enclosing, is_inside
from aiquery.planner.grouping import items_used_by
from aiquery.planner.query import Query
from aiquery.planner.select import Select, Split, is_star
from aiquery.planner.syntax import Node, Unsure, find_piece, piece_of, replace, subquery, text

RULE = "limit first"
GROUPS_RULE = "groups and windows first"

_CONDITIONAL = (exp.Case, exp.If, exp.Coalesce, exp.Nvl2, exp.Connector, exp.Try)
_KEPT_WHOLE = (exp.Column, exp.Query, exp.Exists, exp.Struct)
_VARYING = (exp.Column, exp.Anonymous, exp.Query, exp.Dot, exp.Star, *BINDS_NAMES, *ACROSS_ROWS, *VOLATILE)


def calls_last(query: Query, select: Select) -> None:
    """The SELECT keeps all of its clauses, and gives the calls' arguments. A new one around it makes the calls.

    Before, on DuckDB:
        SELECT ai_query('bot', q) AS r FROM t ORDER BY id LIMIT 5
    After:
        SELECT ai_query('bot', __value_1) AS "r"
        FROM (SELECT q FROM t ORDER BY id LIMIT 5) AS __rows(__value_1)
    """
    with query.if_sure():  # the next rules can do without this one
        select.split = _split(query, select)
    if select.split:
        select.rewritten = select.split.sql(query.edits)


def _split(query: Query, select: Select) -> Split | None:
    wanted = select.limit or select.is_aggregated or select.has(exp.Window, exp.Qualify)
    sorted_by_all = any(key.name.upper() == "ALL" for key in select.order if isinstance(key.this, exp.Var))
    if not wanted or select.is_distinct or select.has(*GENERATORS) or sorted_by_all:
        return None
    if not (late := _late_calls(query, select)):
        return None
    if any(node.find(exp.Columns, exp.PositionalColumn) for node in select.expressions if not is_star(node)):
        raise Unsure("columns are chosen by a pattern or a position")

    groups_by_all = any(isinstance(node, exp.Group) and node.args.get("all") for node in select.grouping)
    firsts: dict[Hashable, Node] = {}
    late_calls = [call for call in query.calls.within(*select.items) if id(call) in late]
    copies = [call for call in late_calls if firsts.setdefault(late[id(call)], call) is not call]
    copied = set(map(id, copies))
    edits = dict(query.edits)
    inner_items: list[Node] = []
    extra: dict[str, Node] = {}
    columns: list[str] = []
    outputs: list[tuple[Node | str, str]] = []
    for item in select.items:
        names = query.names(select, item)
        if not any(id(call) in late for call in query.calls.within(item)):
            fresh = [query.fresh("column") for _ in names]
            outputs += zip(fresh, names, strict=True)
            inner_items.append(item)
            columns += fresh
            continue
        inputs = {}
        for part in _inputs(query, item.unalias(), late, copied):
            if groups_by_all and not part.find(*ACROSS_ROWS):
                raise Unsure("an argument would become a key of GROUP BY ALL")
            name = query.fresh("value")
            inputs[name] = part
            replace(edits, part, name)
        outputs.append((item.unalias(), names[0]))
        # The item's place is filled, so that positions in ORDER BY and GROUP BY keep their meaning.
        first = next(iter(inputs), query.fresh("unused"))
        inner_items.append(inputs.pop(first) if inputs else query.parse_expression("NULL"))
        columns.append(first)
        extra |= inputs

    # A copy reads the columns of the first, so that the outer SELECT still has the same call twice.
    for copy in sorted(copies, key=lambda call: len(query.calls.within(call))):
        originals = query.calls.arguments(firsts[late[id(copy)]])
        for parameter, node in query.calls.arguments(copy).items():
            if not parameter.constant:
                edits[piece_of(node)] = text(originals[parameter], edits)
    outer_items = [
        f"{value if isinstance(value, str) else text(value, edits)} AS {query.quote(name)}"
        for value, name in outputs
    ]

    inner = dataclasses.replace(select, items=inner_items + list(extra.values()))
    outer = query.parse_select(f"SELECT {', '.join(outer_items)} FROM __rows")
    alias = f"AS __rows({', '.join([*columns, *extra])})"

    def wrap(sql: str) -> str:
        if not (select.limit and query.dialect.limit_fence):
            return f"{subquery(sql)} {alias}"
        fenced = f"SELECT * FROM {subquery(sql)} {alias}\nWHERE {query.dialect.limit_fence}"
        return f"{subquery(fenced)} AS __rows"

    query.rules.append(RULE if select.limit else GROUPS_RULE)
    return Split(inner, outer, wrap)


def _late_calls(query: Query, select: Select) -> dict[int, Hashable]:
    """The keys of the calls on which nothing but the SELECT list depends."""
    calls = query.calls
    keys = select.keys(calls, without="failOnError")  # which changes no request
    listed = calls.within(*select.items)
    early = calls.within(*items_used_by(query, select, [*select.grouping, *select.order]))
    for call in listed:
        if not calls.is_scalar(enclosing(call)) or is_inside(call, *BINDS_NAMES):
            early.append(call)
            if select.limit and not is_inside(call, *ACROSS_ROWS):
                query.doubts.append("a call is inside a function that might not give one value for each row")
    movable = set(map(id, listed)) - set(map(id, early))
    held_back = {key for call, key in keys.items() if call not in movable}
    # An early call in a branch needs that branch's conditions early too, so its item stays in one part.
    known = 0
    while known < len(held_back):
        known = len(held_back)
        for item in select.items:
            own = calls.within(item)
            if any(keys[id(call)] in held_back and exits_before(calls, call) for call in own):
                held_back.update(keys[id(call)] for call in own)
    return {call: key for call, key in keys.items() if key not in held_back}


def _is_kept_whole(query: Query, node: Node) -> bool:
    return isinstance(node, _KEPT_WHOLE) or query.calls.is_call(node) or not query.calls.is_scalar([node])


def _inputs(
    query: Query, node: Node, late: Container[int], copied: set[int], conditional: bool = False
) -> Iterator[Node]:
    """The largest parts that the inner SELECT can compute. A branch stays outside, since it may raise an error."""
    if id(node) in copied:
        return
    if id(node) in late:
        children = [value for p, value in query.calls.arguments(node).items() if not p.constant]
    elif any(id(call) in late for call in query.calls.within(node)):
        children = list(node.iter_expressions())
    elif isinstance(node, exp.Identifier) and isinstance(node.parent, exp.Dot) and node.arg_key == "this":
        raise Unsure("a function is written after a column's name and a dot")
    elif not node.find(*_VARYING):
        return
    elif find_piece(node) and (not conditional or _is_kept_whole(query, node)):
        yield node
        return
    elif _is_kept_whole(query, node) or isinstance(node, (*BINDS_NAMES, exp.Star)):
        raise Unsure("an argument cannot be computed apart from its call")
    else:
        children = list(node.iter_expressions())
    for child in children:
        yield from _inputs(query, child, late, copied, conditional or isinstance(node, _CONDITIONAL))
