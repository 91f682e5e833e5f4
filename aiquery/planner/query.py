"""A query being planned: its SELECTs, how they feed each other, and the edits made so far."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Self

from sqlglot import exp

from aiquery.planner.calls import Calls
from aiquery.planner.select import Select, is_star, output_name
from aiquery.planner.syntax import (
    Node,
    Piece,
    Source,
    Unsure,
    ancestors,
    piece_of,
    subquery,
    text,
    with_names,
)

Describe = Callable[[str], list[str]]
"""The names of a query's columns, from the engine. It raises Unsure if the engine refuses the query."""


class Query:
    def __init__(
        self,
        source: Source,
        calls: Calls,
        describe: Describe,
        careful: bool = False,
        is_refused: bool = False,
    ) -> None:
        self.source, self.calls, self._describe = source, calls, describe
        self.dialect, self.quote = source.dialect, source.dialect.quote
        self.careful = careful
        """For a second attempt: the engine binds each new SELECT, and no call is copied into a filter."""
        self.is_refused = is_refused
        """Whether the engine refuses it as it is, for where a call stands."""
        self.tree = source.parse()
        self.edits: dict[Piece, str] = {}
        self.rules: list[str] = []
        """The names of those applied."""
        self.doubts: list[str] = []
        """Why others were not."""
        self._numbers = itertools.count(1)
        self._columns: dict[tuple[Select, str], list[str]] = {}

        nodes = list(self.tree.dfs())
        self._ctes = {
            id(node): cte for node in nodes if isinstance(node, exp.Table) and (cte := cte_of(node))
        }
        self._readers = [node for node in nodes if id(node) in self._ctes]
        self._unknown_functions = calls.unknown_functions(nodes)
        self.all_calls = [node for node in nodes if calls.is_call(node)]
        self._above_calls = {id(node) for call in self.all_calls for node in self.downstream(call)}
        self._selects: dict[int, Select] = {}
        for node in nodes:
            if isinstance(node, exp.Select) and self.is_above_a_call(node):
                with self.if_sure():
                    self._selects[id(node)] = self._select(node)

    @property
    def selects(self) -> list[Select]:
        """The SELECTs that make calls or read their answers. Each comes after those that it reads."""
        return sorted(self._selects.values(), key=lambda select: select.piece.end)

    @functools.cached_property
    def _reads_names(self) -> bool:
        """Whether the names of a subquery's columns may become values, or choose columns."""
        tables = {node.alias_or_name.lower() for node in self.tree.find_all(exp.Table, exp.Subquery)}
        return any(
            isinstance(node, exp.Pivot | exp.Columns)
            or node.args.get("by_name")
            or (is_star(node) and not isinstance(node.parent, exp.Select | exp.Column | exp.Count))
            or (isinstance(node, exp.Column) and not node.table and node.name.lower() in tables)
            for node in self.tree.dfs()
        )

    def sql(self) -> str:
        return Piece(self.source, 0, len(self.source.text)).text(self.edits)

    def parsed_again(self) -> Self:
        """With the edits as a part of its text."""
        query = type(self)(self.source.edited(self.edits), self.calls, self._describe, self.careful)
        query.rules, query.doubts = self.rules, self.doubts
        return query

    def replace_select(self, select: Select, sql: str) -> None:
        """Where names matter, it keeps those that the engine made up for its columns without an alias."""
        if select.node is not self.tree and self._reads_names:
            with contextlib.suppress(Unsure):  # the engine may refuse a call's place
                sql = with_names(sql, self.describe(select.node, select.piece.text()), self.dialect)
        self.edits[select.piece] = sql

    def add_argument(self, call: Node, argument: str) -> None:
        after_arguments = max(piece_of(node).end for node in self.calls.arguments(call).values())
        self.edits[piece_of(call)._replace(start=after_arguments)] = f", {argument})"

    @contextlib.contextmanager
    def if_sure(self, drop: Select | None = None) -> Iterator[None]:
        """A rule changes nothing until it is sure, so a doubt just skips it. No later rule sees `drop`."""
        rules = len(self.rules)
        try:
            yield
        except Unsure as doubt:
            del self.rules[rules:]
            self.doubts.append(str(doubt))
            if drop:
                del self._selects[id(drop.node)]

    def fresh(self, stem: str) -> str:
        """A new name for a column or a table."""
        return f"__{stem}_{next(self._numbers)}"

    def parse_select(self, sql: str) -> Select:
        node = Source(sql, self.dialect).parse()
        assert isinstance(node, exp.Select)
        return Select.of(node)

    def parse_expression(self, sql: str) -> Node:
        expression: Node = Source(f"SELECT {sql}", self.dialect).parse().expressions[0]
        return expression

    def select_of(self, node: Node | None) -> Select | None:
        return self._selects.get(id(node))

    def readers(self, cte: Node) -> list[Node]:
        return [table for table in self._readers if self._ctes[id(table)] is cte]

    def downstream(self, node: Node) -> list[Node]:
        """Every node that the node's value may reach: those around it, and around the readers of its CTEs."""
        found: dict[int, Node] = {}
        left = [node]
        while left:
            for above in ancestors(left.pop()):
                if id(above) in found:
                    break
                found[id(above)] = above
                if isinstance(above, exp.CTE):
                    left += self.readers(above)
                    break
        return list(found.values())

    def is_above_a_call(self, node: Node | None) -> bool:
        """Whether it is downstream of one."""
        return id(node) in self._above_calls

    def may_decide_a_branch(self, condition: Node) -> bool:
        """Whether a call may be skipped for the rows that this condition turns away. Only an estimate says no."""
        return True

    def feeding(self, table: Node) -> Select | None:
        """The SELECT that gives this table its rows and column names, and that nothing else reads."""
        cte = self._ctes.get(id(table))
        if cte and (
            len(self.readers(cte)) > 1 or cte.alias_column_names or self._may_be_read_by_a_function(cte)
        ):
            return None
        extras = {name for name, value in table.args.items() if value} - {"this", "alias"}
        return None if extras or table.alias_column_names else self.select_of((cte or table).this)

    def columns(self, select: Select, star: str = "*") -> list[str]:
        """The names that a star stands for in this SELECT."""
        if (select, star) not in self._columns:
            inner = self.feeding(select.tables[0]) if star == "*" and len(select.sources) == 1 else None
            names = [name for item in inner.items if (name := output_name(item))] if inner else []
            if not inner or len({name.lower() for name in names}) < len(inner.items):
                names = self.describe(select.node, f"SELECT {star} {select.from_clause(self.edits)}")
            self._columns[select, star] = names
        return self._columns[select, star]

    def has_column(self, select: Select, name: str) -> bool:
        return name.lower() in map(str.lower, self.columns(select))

    def names(self, select: Select, item: Node) -> list[str]:
        """The columns that an item of the SELECT list gives."""
        if is_star(item):
            if self.calls.anywhere(item):
                raise Unsure("a star holds a call")
            return self.columns(select, text(item))
        return [output_name(item) or text(item)]

    def describe(self, place: Node, sql: str) -> list[str]:
        """The names of the columns of a query that sees the CTEs which `place` sees."""
        return self._describe(self.standalone(place, sql))

    def standalone(self, place: Node, sql: str) -> str:
        """The query, after the CTEs which `place` sees."""
        wrapped = False
        for clause, ctes in _visible_ctes(place):
            start, last = piece_of(clause), piece_of(ctes[-1])
            body = f"SELECT * FROM {subquery(sql)}" if wrapped else sql
            sql, wrapped = f"{start._replace(end=last.end).text(self.edits)}\n{body}", True
        return sql

    def _may_be_read_by_a_function(self, cte: Node) -> bool:
        """As by `query_table('name')`, or by a DuckDB macro over a table that the CTE hides."""
        unknown = self._unknown_functions
        if any(part.name.lower() == cte.alias.lower() for function in unknown for part in function.dfs()):
            return True
        if unknown and self.dialect.functions_read_ctes:
            with contextlib.suppress(Unsure):
                return bool(self._describe(f"FROM {self.quote(cte.alias)}"))
        return False

    def _select(self, node: exp.Select) -> Select:
        select = Select.of(node)
        if any(isinstance(above, exp.With) and above.recursive for above in ancestors(node)):
            raise Unsure("a SELECT is part of a recursive CTE")
        if _may_be_correlated(node):
            self.describe(node, select.piece.text())
        return select


def _visible_ctes(node: Node) -> Iterator[tuple[exp.With, list[Node]]]:
    """Each WITH clause around the node, from the nearest, with those of its CTEs that the node can read."""
    below = None
    for above in (node, *ancestors(node)):
        if isinstance(above, exp.With) and below is not None:
            if ctes := above.expressions if above.recursive else above.expressions[: below.index]:
                yield above, ctes
        elif (clause := above.args.get("with_")) and clause is not below:
            yield clause, clause.expressions
        below = above


def cte_of(table: exp.Table) -> Node | None:
    """Not from sqlglot's scopes, which miss the readers in a PIVOT, an UPDATE's SET or a UNION's LIMIT."""
    ctes = (cte for _, ctes in _visible_ctes(table) for cte in ctes)
    return None if table.db else next((cte for cte in ctes if cte.alias.lower() == table.name.lower()), None)


def _may_be_correlated(node: Node) -> bool:
    """DuckDB lets any joined subquery read the tables before it."""
    return any(
        not isinstance(above, exp.Query | exp.From | exp.CTE | exp.With)
        or (isinstance(above, exp.Subquery) and isinstance(above.parent, exp.Select))
        for above in ancestors(node)
    )
