"""Prepares a query for a rehearsal, in which every answer is NULL, and says what its count will mean."""

from collections.abc import Hashable, Iterator
from typing import Literal

from sqlglot import exp

from aiquery.planner.calls import ACROSS_ROWS, GENERATORS
from aiquery.planner.query import Query
from aiquery.planner.rules.branches import exits_before
from aiquery.planner.rules.calls_last import items_used_by
from aiquery.planner.syntax import Node, Span, ancestors, operands, span_of, text

Bound = Literal["exact", "upper", "lower", "unknown"]

# These stand in a call's `_mark`.
EVERY_ROW = "count every row"
LEFT_OUT = "do not count"

_FILTERS = (exp.Where, exp.Having, exp.Qualify)


def rehearsed(query: Query) -> tuple[str, Bound]:
    follow_answers(query)
    several = len({_identity(query, call) for call in query.all_calls}) > 1
    filters = list(_filters_on_answers(query))
    limits = [
        node for node in query.tree.find_all(exp.Limit) if node.parent and not node.parent.args.get("order")
    ]
    on_answers = [call for call in query.all_calls if _depends_on_an_answer(query, call)]

    if reshaped := [
        call for node in _reshaped_by_answers(query, filters) for call in _calls_after(query, node)
    ]:
        for call in reshaped + on_answers + [call for node in filters for call in _calls_after(query, node)]:
            _mark(query, call, LEFT_OUT)
        return query.sql(), "lower"

    orders = [limit.parent.args.get("order") for limit in query.tree.find_all(exp.Limit) if limit.parent]
    sorted_by_answers = any(query.has_answer(order) for order in orders if order)
    if not (on_answers or (filters and (several or limits)) or (several and sorted_by_answers)):
        return query.sql(), "exact"
    # From the inside out, since each edit takes in those within it.
    for node in reversed(list(query.tree.bfs())):
        if any(node is call for call in on_answers):
            _count_whatever_the_answers(query, node)
        if any(node is condition for condition in filters):
            always = f"length(coalesce(CAST(({text(node, query.edits)}) AS STRING), '?')) > 0"
            query.edits[span_of(node)] = always
        if filters and any(node is limit for limit in limits):
            query.edits[span_of(node)] = ""
    return query.sql(), "upper"


def follow_answers(query: Query) -> None:
    """Fill `query.answers`, and let the planner take every branch that depends on one."""
    query.optimistic = True
    known = None
    while known != len(query.answers):
        known = len(query.answers)
        filtered = {id(n) for condition in _filters_on_answers(query) for n in query.downstream(condition)}
        for node in query.tree.dfs():
            query.answers.update(name.lower() for name in _names_of_answers(query, node, filtered))


def _names_of_answers(query: Query, node: Node, filtered: set[int]) -> list[str]:
    if isinstance(node, exp.Alias):
        over_filtered_rows = node.find(*ACROSS_ROWS) and id(node.parent) in filtered
        return [node.alias] if over_filtered_rows or query.has_answer(node.this) else []
    if isinstance(node, exp.TableAlias) and node.columns and node.parent:
        reads_answers = any(
            node.parent is below for call in query.all_calls for below in query.downstream(call)
        )
        return (
            [column.name for column in node.columns] if reads_answers or query.has_answer(node.parent) else []
        )
    if isinstance(node, exp.SetOperation):
        left, right = node.this.selects, node.expression.selects
        if any(item.is_star for item in left + right):
            return node.named_selects if query.calls.anywhere(node.expression) else []
        return [a.alias_or_name for a, b in zip(left, right, strict=False) if query.has_answer(b)]
    return []


def _filters_on_answers(query: Query) -> Iterator[Node]:
    filtered: set[int] = set()
    for clause in sorted(
        query.tree.find_all(*_FILTERS), key=lambda clause: not isinstance(clause, exp.Where)
    ):
        for condition in operands(clause.this, exp.And):
            if query.has_answer(condition) or (
                id(clause.parent) in filtered and condition.find(*ACROSS_ROWS)
            ):
                filtered.update(map(id, query.downstream(condition)))
                yield condition


def _reshaped_by_answers(query: Query, filters: list[Node]) -> Iterator[Node]:
    """Where answers decide how many rows there are, in a way that has no simple worst case."""
    for node in query.tree.dfs():
        if isinstance(node, exp.Join):
            keys = [node.args.get("on"), *(node.args.get("using") or ())]
            deciding = any(query.has_answer(key) for key in keys if key) or bool(
                node.method and query.answers
            )
        elif isinstance(node, exp.Group):
            deciding = any(map(query.has_answer, _with_its_items(query, node)))
        elif isinstance(node, exp.Distinct | exp.SetOperation | exp.Pivot):
            around = node if isinstance(node, exp.SetOperation) else node.parent_select
            keeps_all = isinstance(node, exp.Union) and not node.args.get("distinct")
            deciding = not keeps_all and any(
                around is n for c in query.all_calls for n in query.downstream(c)
            )
        else:
            deciding = isinstance(node, GENERATORS) and query.has_answer(node)
        if deciding:
            yield node
    in_subqueries = (exp.Where, exp.Having, exp.Alias, exp.Join)
    for condition in filters:
        select = condition.parent_select
        if select and any(isinstance(above, in_subqueries) for above in ancestors(select)):
            yield condition


def _calls_after(query: Query, node: Node) -> list[Node]:
    """The calls that see the rows which the node has shaped."""
    selects = set(map(id, query.downstream(node)))
    if isinstance(node, exp.Distinct):
        selects.discard(id(node.parent))
    keys = _with_its_items(query, node)
    own = {_identity(query, call) for key in keys for call in key.dfs() if query.calls.is_call(call)}
    return [c for c in query.all_calls if id(c.parent_select) in selects and _identity(query, c) not in own]


def _identity(query: Query, call: Node) -> Hashable:
    return id(call.parent_select), query.calls.key(call)


def _with_its_items(query: Query, node: Node) -> list[Node]:
    block = query.block_of(node.parent) if isinstance(node, exp.Group) else None
    return [node, *(items_used_by(query, block, [node]) if block else ())]


def _depends_on_an_answer(query: Query, call: Node) -> bool:
    conditions = [node for exit in exits_before(query.calls, call) for node in exit.nodes]
    own = query.calls.key(call)
    others = [c for c in conditions if {query.calls.key(n) for n in query.calls.within(c)} != {own}]
    return any(map(query.has_answer, [*query.calls.arguments(call).values(), *others]))


def _count_whatever_the_answers(query: Query, call: Node) -> None:
    """An argument that is made from an answer may differ in every row, and need not be NULL."""
    for argument in query.calls.arguments(call).values():
        if query.has_answer(argument):
            query.edits[span_of(argument)] = f"coalesce(CAST(({text(argument, query.edits)}) AS STRING), '?')"
    _mark(query, call, EVERY_ROW)


def _mark(query: Query, call: Node, mark: str) -> None:
    source, _, end = span_of(call)
    arguments = query.calls.arguments(call)
    if given := [node for parameter, node in arguments.items() if parameter.name == "_mark"]:
        query.edits[span_of(given[0])] = f"'{mark}'"
    else:
        after_arguments = max(span_of(argument).end for argument in arguments.values())
        query.edits[Span(source, after_arguments, end)] = f", _mark => '{mark}')"
