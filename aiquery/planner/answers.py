"""Finds the values and conditions of a query that depend on what a call answers."""

from collections.abc import Iterator

from sqlglot import exp

from aiquery.planner.calls import ACROSS_ROWS
from aiquery.planner.query import Query
from aiquery.planner.syntax import Node, operands


class Answers:
    """Columns are followed by their names alone, so this may find too much, but never too little."""

    def __init__(self, query: Query) -> None:
        self._query = query
        self.names: set[str] = set()
        """Of the columns that are made from answers, in lower case."""
        known = None
        while known != len(self.names):
            known = len(self.names)
            filtered = {id(node) for condition in self.filters() for node in query.downstream(condition)}
            for node in query.tree.dfs():
                self.names.update(name.lower() for name in self._names_given_by(node, filtered))

    def affect(self, root: Node) -> bool:
        """Whether its value may depend on a call."""
        return any(
            self._query.calls.is_call(node)
            or (isinstance(node, exp.Identifier) and node.name.lower() in self.names)
            for node in root.dfs()
        )

    def filters(self) -> Iterator[Node]:
        """The conditions on an answer, and those on an aggregate of the rows that one of these has let through."""
        tree, filtered = self._query.tree, set[int]()
        for clause in [*tree.find_all(exp.Where), *tree.find_all(exp.Having, exp.Qualify)]:
            for condition in operands(clause.this, exp.And):
                if self.affect(condition) or (id(clause.parent) in filtered and condition.find(*ACROSS_ROWS)):
                    filtered.update(map(id, self._query.downstream(condition)))
                    yield condition

    def _names_given_by(self, node: Node, filtered: set[int]) -> list[str]:
        if isinstance(node, exp.Alias):
            over_filtered_rows = node.find(*ACROSS_ROWS) and id(node.parent) in filtered
            return [node.alias] if over_filtered_rows or self.affect(node.this) else []
        if isinstance(node, exp.TableAlias) and node.columns and node.parent:
            reads_answers = self._query.is_above_a_call(node.parent) or self.affect(node.parent)
            return [column.name for column in node.columns] if reads_answers else []
        if isinstance(node, exp.SetOperation):
            left, right = node.this.selects, node.expression.selects
            if any(item.is_star for item in left + right):
                return node.named_selects if self._query.calls.anywhere(node.expression) else []
            return [a.alias_or_name for a, b in zip(left, right, strict=False) if self.affect(b)]
        return []
