"""Finds the items of a SELECT list that its GROUP BY and ORDER BY refer to."""

from sqlglot import exp

from aiquery.planner.calls import ACROSS_ROWS, enclosing
from aiquery.planner.query import Query
from aiquery.planner.select import Select
from aiquery.planner.syntax import Node, in_scope

_GROUPINGS = (exp.Group, exp.Rollup, exp.Cube, exp.GroupingSets, exp.Tuple)
_AROUND_A_POSITION = (*_GROUPINGS, exp.Order, exp.Ordered, exp.Paren, exp.Collate)


def calls_in_group_keys(query: Query, select: Select) -> set[int]:
    """The `id` of each call whose answer the rows are grouped by."""
    groups: list[Node] = [clause for clause in select.grouping if isinstance(clause, exp.Group)]
    # GROUP BY ALL leaves out an item without columns.
    items = [item for item in items_used_by(query, select, groups) if item.find(exp.Column)]
    return set(map(id, query.calls.within(*groups, *items)))


def items_used_by(query: Query, select: Select, clauses: list[Node]) -> list[Node]:
    """The items that these clauses may refer to: by alias, by position, or as `GROUP BY ALL` does."""
    names = {c.parts[0].name.lower() for clause in clauses for c in clause.find_all(exp.Column)}
    names |= {dot.this.name.lower() for clause in clauses for dot in clause.find_all(exp.Dot)}
    used = [item for item in select.items if item.alias.lower() in names]
    for clause in clauses:
        if isinstance(clause, exp.Group) and clause.args.get("all"):
            used += [item for item in select.items if not _is_about_groups(item)]
        elif isinstance(clause, exp.Group | exp.Ordered):
            for node in in_scope([clause]):
                if isinstance(node, exp.Placeholder | exp.Literal) and _may_be_a_position(node):
                    by_position = [item for item in select.items for _ in query.names(select, item)]
                    used += by_position[int(node.name) - 1 :][:1] if node.is_int else select.items
    return used


def _may_be_a_position(node: Node) -> bool:
    return all(isinstance(above, _AROUND_A_POSITION) for above in enclosing(node))


def _is_about_groups(item: Node) -> bool:
    """Whether it has an aggregate, and no column outside one."""
    nodes = list(item.dfs(prune=lambda node: isinstance(node, ACROSS_ROWS)))
    has_aggregate = any(isinstance(node, ACROSS_ROWS) for node in nodes)
    return has_aggregate and not any(isinstance(node, exp.Column | exp.Window) for node in nodes)
