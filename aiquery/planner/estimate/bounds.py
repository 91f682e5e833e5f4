"""Prepares a query for a rehearsal, in which every answer is NULL, and says what its count will mean."""

from collections.abc import Hashable, Iterator
from typing import Literal

from sqlglot import exp

from aiquery.planner.answers import Answers
from aiquery.planner.branches import exits_before
from aiquery.planner.calls import GENERATORS
from aiquery.planner.grouping import items_used_by
from aiquery.planner.query import Query
from aiquery.planner.syntax import Node, ancestors, piece_of, text

Bound = Literal["exact", "upper", "lower", "unknown"]

# These stand in a call's `_mark`.
EVERY_ROW = "count every row"
LEFT_OUT = "do not count"


def rehearsed(query: Query) -> tuple[str, Bound]:
    """The SQL to run, in which no answer keeps a row from a call, and what its count of calls will mean."""
    answers = Answers(query)
    several = len({_identity(query, call) for call in query.all_calls}) > 1
    filters = list(answers.filters())
    orders = [
        (limit, limit.parent.args.get("order")) for limit in query.tree.find_all(exp.Limit) if limit.parent
    ]
    limits = [limit for limit, order in orders if not order]
    on_answers = [call for call in query.all_calls if _depends_on_an_answer(query, answers, call)]

    reshaping = _reshaped_by_answers(query, answers, filters)
    if reshaped := [call for node in reshaping for call in _calls_after(query, node)]:
        for call in reshaped + on_answers + [call for node in filters for call in _calls_after(query, node)]:
            _mark(query, call, LEFT_OUT)
        return query.sql(), "lower"

    sorted_by_answers = any(answers.affect(order) for _, order in orders if order)
    if not (on_answers or (filters and (several or limits)) or (several and sorted_by_answers)):
        return query.sql(), "exact"
    # From the inside out, since each edit takes in those within it.
    for node in reversed(list(query.tree.bfs())):
        if any(node is call for call in on_answers):
            _count_whatever_the_answers(query, answers, node)
        if any(node is condition for condition in filters):
            always = f"length(coalesce(CAST(({text(node, query.edits)}) AS STRING), '?')) > 0"
            query.edits[piece_of(node)] = always
        if filters and any(node is limit for limit in limits):
            query.edits[piece_of(node)] = ""
    return query.sql(), "upper"


def _reshaped_by_answers(query: Query, answers: Answers, filters: list[Node]) -> Iterator[Node]:
    """Where answers decide how many rows there are, in a way that has no simple worst case."""
    for node in query.tree.dfs():
        if isinstance(node, exp.Join):
            keys = [node.args.get("on"), *(node.args.get("using") or ())]
            is_natural = bool(node.method and answers.names)
            deciding = is_natural or any(answers.affect(key) for key in keys if key)
        elif isinstance(node, exp.Group):
            deciding = any(map(answers.affect, _with_its_items(query, node)))
        elif isinstance(node, exp.Distinct | exp.SetOperation | exp.Pivot):
            around = node if isinstance(node, exp.SetOperation) else node.parent_select
            keeps_all = isinstance(node, exp.Union) and not node.args.get("distinct")
            deciding = not keeps_all and query.is_above_a_call(around)
        else:
            deciding = isinstance(node, GENERATORS) and answers.affect(node)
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
    select = query.select_of(node.parent) if isinstance(node, exp.Group) else None
    return [node, *(items_used_by(query, select, [node]) if select else ())]


def _depends_on_an_answer(query: Query, answers: Answers, call: Node) -> bool:
    conditions = [node for exit in exits_before(query.calls, call) for node in exit.nodes]
    own = query.calls.key(call)
    others = [c for c in conditions if {query.calls.key(n) for n in query.calls.within(c)} != {own}]
    return any(map(answers.affect, [*query.calls.arguments(call).values(), *others]))


def _count_whatever_the_answers(query: Query, answers: Answers, call: Node) -> None:
    """An argument that is made from an answer may differ in every row, and need not be NULL."""
    for argument in query.calls.arguments(call).values():
        if answers.affect(argument):
            query.edits[piece_of(argument)] = (
                f"coalesce(CAST(({text(argument, query.edits)}) AS STRING), '?')"
            )
    _mark(query, call, EVERY_ROW)


def _mark(query: Query, call: Node, mark: str) -> None:
    if given := [
        node for parameter, node in query.calls.arguments(call).items() if parameter.name == "_mark"
    ]:
        query.edits[piece_of(given[0])] = f"'{mark}'"
    else:
        query.add_argument(call, f"_mark => '{mark}'")
