"""A query being planned: its SELECTs, how they feed each other, and the edits made so far."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

from sqlglot import exp

from aiquery.planner.blocks import Block, is_star, output_name, subquery
from aiquery.planner.calls import Calls
from aiquery.planner.syntax import Node, Source, Span, Unsure, ancestors, quoted, span_of, text

Describe = Callable[[str], list[str]]
"""The names of a query's columns, from the engine. It raises Unsure if the engine refuses the query."""


class Query:
    def __init__(self, source: Source, calls: Calls, describe: Describe, careful: bool) -> None:
        self.source, self.calls, self._describe = source, calls, describe
        self.careful = careful
        """For a second attempt: the engine binds each new SELECT, and no call is copied into a filter."""
        self.on_duckdb = source.dialect == "duckdb"
        self.tree = source.parse()
        self.edits: dict[Span, str] = {}
        self.rules: list[str] = []
        self.doubts: list[str] = []
        self.answers: set[str] = set()
        """For an estimate: the names of the columns that are made from answers."""
        self.optimistic = False
        """For an estimate: whatever the answers are, every branch that depends on one is taken."""
        self._numbers = itertools.count(1)
        self._columns: dict[tuple[Block, str], list[str]] = {}

        nodes = list(self.tree.dfs())
        self._ctes = {
            id(node): cte for node in nodes if isinstance(node, exp.Table) and (cte := cte_of(node))
        }
        self._readers = [node for node in nodes if id(node) in self._ctes]
        self._unknown_functions = calls.unknown_functions(nodes)
        self.all_calls = [node for node in nodes if calls.is_call(node)]
        above_calls = {id(node) for call in self.all_calls for node in self.downstream(call)}
        self._blocks: dict[int, Block] = {}
        for select in nodes:
            if isinstance(select, exp.Select) and id(select) in above_calls:
                with self.if_sure():
                    self._blocks[id(select)] = self._block(select)

    @property
    def blocks(self) -> list[Block]:
        """The SELECTs that make calls or read their answers. Each comes after those that it reads."""
        return sorted(self._blocks.values(), key=lambda block: block.span.end)

    @functools.cached_property
    def reads_names(self) -> bool:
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
        return Span(self.source, 0, len(self.source.text)).text(self.edits)

    @contextlib.contextmanager
    def if_sure(self, drop: Block | None = None) -> Iterator[None]:
        """A rule changes nothing until it is sure, so a doubt just skips it. No later rule sees `drop`."""
        rules = len(self.rules)
        try:
            yield
        except Unsure as doubt:
            del self.rules[rules:]
            self.doubts.append(str(doubt))
            if drop:
                del self._blocks[id(drop.select)]

    def fresh(self, stem: str) -> str:
        return f"__{stem}_{next(self._numbers)}"

    def quoted(self, name: str) -> str:
        return quoted(name, self.source.dialect)

    def parse(self, sql: str) -> Node:
        return Source(sql, self.source.dialect).parse()

    def parse_block(self, sql: str) -> Block:
        select = self.parse(sql)
        assert isinstance(select, exp.Select)
        return Block.of(select)

    def parse_expression(self, sql: str) -> Node:
        expression: Node = self.parse(f"SELECT {sql}").expressions[0]
        return expression

    def block_of(self, select: Node | None) -> Block | None:
        return self._blocks.get(id(select))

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

    def has_answer(self, root: Node) -> bool:
        """Whether its value may depend on a call. Columns are followed by their names alone."""
        return any(
            self.calls.is_call(node)
            or (isinstance(node, exp.Identifier) and node.name.lower() in self.answers)
            for node in root.dfs()
        )

    def feeding(self, table: Node) -> Block | None:
        """The SELECT that gives this table its rows and column names, and that nothing else reads."""
        cte = self._ctes.get(id(table))
        if cte and (
            len(self.readers(cte)) > 1 or cte.alias_column_names or self._may_be_read_by_a_function(cte)
        ):
            return None
        extras = {name for name, value in table.args.items() if value} - {"this", "alias"}
        return None if extras or table.alias_column_names else self.block_of((cte or table).this)

    def columns(self, block: Block, star: str = "*") -> list[str]:
        """The names that a star stands for in this SELECT."""
        if (block, star) not in self._columns:
            inner = self.feeding(block.tables[0]) if star == "*" and len(block.sources) == 1 else None
            names = [name for item in inner.items if (name := output_name(item))] if inner else []
            if not inner or len({name.lower() for name in names}) < len(inner.items):
                names = self.describe(block.select, f"SELECT {star} {block.rows(self.edits, [])[0]}")
            self._columns[block, star] = names
        return self._columns[block, star]

    def has_column(self, block: Block, name: str) -> bool:
        return name.lower() in map(str.lower, self.columns(block))

    def names(self, block: Block, item: Node) -> list[str]:
        """The columns that an item of the SELECT list gives."""
        if is_star(item):
            if self.calls.anywhere(item):
                raise Unsure("a star holds a call")
            return self.columns(block, text(item))
        return [output_name(item) or text(item)]

    def describe(self, place: Node, sql: str) -> list[str]:
        """The names of the columns of a query that sees the CTEs which `place` sees."""
        return self._describe(self.standalone(place, sql))

    def standalone(self, place: Node, sql: str) -> str:
        """The query, after the CTEs which `place` sees."""
        wrapped = False
        for clause, ctes in _visible_ctes(place):
            start, last = span_of(clause), span_of(ctes[-1])
            body = f"SELECT * FROM {subquery(sql)}" if wrapped else sql
            sql, wrapped = f"{start._replace(end=last.end).text(self.edits)}\n{body}", True
        return sql

    def _may_be_read_by_a_function(self, cte: Node) -> bool:
        """As by `query_table('name')`, or by a DuckDB macro over a table that the CTE hides."""
        unknown = self._unknown_functions
        if any(part.name.lower() == cte.alias.lower() for function in unknown for part in function.dfs()):
            return True
        if unknown and self.on_duckdb:
            with contextlib.suppress(Unsure):
                return bool(self._describe(f"FROM {self.quoted(cte.alias)}"))
        return False

    def _block(self, select: exp.Select) -> Block:
        block = Block.of(select)
        if any(isinstance(above, exp.With) and above.recursive for above in ancestors(select)):
            raise Unsure("a SELECT is part of a recursive CTE")
        if _may_be_correlated(select):
            self.describe(select, block.span.text())
        return block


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
    ctes = (cte for _, ctes in _visible_ctes(table) for cte in ctes)
    return None if table.db else next((cte for cte in ctes if cte.alias.lower() == table.name.lower()), None)


def _may_be_correlated(select: Node) -> bool:
    """DuckDB lets any joined subquery read the tables before it."""
    return any(
        not isinstance(above, exp.Query | exp.From | exp.CTE | exp.With)
        or (isinstance(above, exp.Subquery) and isinstance(above.parent, exp.Select))
        for above in ancestors(select)
    )
