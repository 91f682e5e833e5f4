"""Makes the calls of a SELECT list after its LIMIT, its grouping and its windows.

The SELECT keeps all of its clauses, and gives the calls' arguments. A new one around it makes the calls.
"""

import dataclasses
from collections.abc import Callable, Container, Hashable, Iterator

from sqlglot import exp

from aiquery.planner.blocks import Block, is_star, subquery
from aiquery.planner.calls import ACROSS_ROWS, BINDS_NAMES, GENERATORS, VOLATILE, enclosing
from aiquery.planner.query import Query
from aiquery.planner.rules.branches import exits_before
from aiquery.planner.syntax import Node, Span, Unsure, in_scope, place, replace, span_of, text

RULE = "limit first"
GROUPS_RULE = "groups and windows first"

_CONDITIONAL = (exp.Case, exp.If, exp.Coalesce, exp.Nvl2, exp.Connector, exp.Try)
_KEPT_WHOLE = (exp.Column, exp.Query, exp.Exists, exp.Struct)
_VARYING = (exp.Column, exp.Anonymous, exp.Query, exp.Dot, exp.Star, *BINDS_NAMES, *ACROSS_ROWS, *VOLATILE)


@dataclasses.dataclass
class Split:
    inner: Block
    outer: Block
    hole: Span
    """Where the outer SELECT reads the inner."""
    wrap: Callable[[str], str]


def split(query: Query, block: Block) -> Split | None:
    wanted = block.limit or block.is_aggregated or block.has(exp.Window, exp.Qualify)
    sorted_by_all = any(key.name.upper() == "ALL" for key in block.order if isinstance(key.this, exp.Var))
    if not wanted or block.is_distinct or block.has(*GENERATORS) or sorted_by_all:
        return None
    if not (late := _late_calls(query, block)):
        return None
    if any(node.find(exp.Columns, exp.PositionalColumn) for node in block.expressions if not is_star(node)):
        raise Unsure("columns are chosen by a pattern or a position")

    groups_by_all = any(isinstance(node, exp.Group) and node.args.get("all") for node in block.grouping)
    firsts: dict[Hashable, Node] = {}
    copies = [
        c
        for c in query.calls.within(*block.items)
        if id(c) in late and firsts.setdefault(late[id(c)], c) is not c
    ]
    copied = set(map(id, copies))
    edits = dict(query.edits)
    inner_items: list[Node] = []
    extra: dict[str, Node] = {}
    columns: list[str] = []
    outputs: list[tuple[Node | str, str]] = []
    for item in block.items:
        names = query.names(block, item)
        if not any(id(call) in late for call in query.calls.within(item)):
            fresh = [query.fresh("column") for _ in names]
            outputs += zip(fresh, names, strict=True)
            inner_items.append(item)
            columns += fresh
            continue
        pieces = {}
        for piece in _pieces(query, item.unalias(), late, copied):
            if groups_by_all and not piece.find(*ACROSS_ROWS):
                raise Unsure("an argument would become a key of GROUP BY ALL")
            name = query.fresh("value")
            pieces[name] = piece
            replace(edits, piece, name)
        outputs.append((item.unalias(), names[0]))
        # The item's place is filled, so that positions in ORDER BY and GROUP BY keep their meaning.
        first = next(iter(pieces), query.fresh("unused"))
        inner_items.append(pieces.pop(first) if pieces else query.parse_expression("NULL"))
        columns.append(first)
        extra |= pieces

    # A copy reads the columns of the first, so that the outer SELECT still has the same call twice.
    for copy in sorted(copies, key=lambda call: len(query.calls.within(call))):
        originals = query.calls.arguments(firsts[late[id(copy)]])
        for parameter, node in query.calls.arguments(copy).items():
            if not parameter.constant:
                edits[span_of(node)] = text(originals[parameter], edits)
    outer_items = [
        f"{value if isinstance(value, str) else text(value, edits)} AS {query.quoted(name)}"
        for value, name in outputs
    ]

    inner = dataclasses.replace(block, items=inner_items + list(extra.values()))
    outer = query.parse_block(f"SELECT {', '.join(outer_items)} FROM __rows")
    alias = f"AS __rows({', '.join([*columns, *extra])})"

    def wrap(sql: str) -> str:
        if query.on_duckdb or not block.limit:
            return f"{subquery(sql)} {alias}"
        # Spark would move a stable call back below the limit, but not past a nondeterministic filter.
        fenced = f"SELECT * FROM {subquery(sql)} {alias}\nWHERE spark_partition_id() >= 0"
        return f"{subquery(fenced)} AS __rows"

    query.rules.append(RULE if block.limit else GROUPS_RULE)
    return Split(inner, outer, span_of(outer.tables[0]), wrap)


def _late_calls(query: Query, block: Block) -> dict[int, Hashable]:
    """The keys of the calls on which nothing but the SELECT list depends."""
    calls = query.calls
    keys = block.keys(calls, without="failOnError")  # which changes no request
    listed = calls.within(*block.items)
    early = calls.within(*items_used_by(query, block, [*block.grouping, *block.order]))
    for call in listed:
        around = enclosing(call)
        if not calls.is_scalar(around) or any(isinstance(node, BINDS_NAMES) for node in around):
            early.append(call)
            if block.limit and not any(isinstance(node, ACROSS_ROWS) for node in around):
                query.doubts.append("a call is inside a function that might not give one value for each row")
    movable = set(map(id, listed)) - set(map(id, early))
    held_back = {key for call, key in keys.items() if call not in movable}
    # An early call in a branch needs that branch's conditions early too, so its item stays in one piece.
    known = 0
    while known < len(held_back):
        known = len(held_back)
        for item in block.items:
            own = calls.within(item)
            if any(keys[id(call)] in held_back and exits_before(calls, call) for call in own):
                held_back.update(keys[id(call)] for call in own)
    return {call: key for call, key in keys.items() if key not in held_back}


def items_used_by(query: Query, block: Block, clauses: list[Node]) -> list[Node]:
    """The items that these clauses may refer to: by alias, by position, or as `GROUP BY ALL` does."""
    names = {c.parts[0].name.lower() for clause in clauses for c in clause.find_all(exp.Column)}
    names |= {dot.this.name.lower() for clause in clauses for dot in clause.find_all(exp.Dot)}
    used = [item for item in block.items if item.alias.lower() in names]
    for clause in clauses:
        if isinstance(clause, exp.Group) and clause.args.get("all"):
            used += [item for item in block.items if not _is_about_groups(item)]
        elif isinstance(clause, exp.Group | exp.Ordered):
            for node in in_scope([clause]):
                if isinstance(node, exp.Placeholder | exp.Literal) and _may_be_a_position(node):
                    by_position = [item for item in block.items for _ in query.names(block, item)]
                    used += by_position[int(node.name) - 1 :][:1] if node.is_int else block.items
    return used


def _may_be_a_position(node: Node) -> bool:
    keys = (
        exp.Group,
        exp.Ordered,
        exp.Order,
        exp.Paren,
        exp.Collate,
        exp.Tuple,
        exp.Rollup,
        exp.Cube,
        exp.GroupingSets,
    )
    return all(isinstance(above, keys) for above in enclosing(node))


def _is_about_groups(item: Node) -> bool:
    """Whether it has an aggregate, and no column outside one."""
    nodes = list(item.dfs(prune=lambda node: isinstance(node, ACROSS_ROWS)))
    kinds = (exp.Column, exp.Window)
    return any(isinstance(node, ACROSS_ROWS) for node in nodes) and not any(
        isinstance(n, kinds) for n in nodes
    )


def _is_kept_whole(query: Query, node: Node) -> bool:
    return isinstance(node, _KEPT_WHOLE) or query.calls.is_call(node) or not query.calls.is_scalar([node])


def _pieces(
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
    elif place(node) and (not conditional or _is_kept_whole(query, node)):
        yield node
        return
    elif _is_kept_whole(query, node) or isinstance(node, (*BINDS_NAMES, exp.Star)):
        raise Unsure("an argument cannot be computed apart from its call")
    else:
        children = list(node.iter_expressions())
    for child in children:
        yield from _pieces(query, child, late, copied, conditional or isinstance(node, _CONDITIONAL))
