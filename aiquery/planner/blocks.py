"""One SELECT, taken apart into the clauses that rules move."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

from sqlglot import TokenType, exp

from aiquery.planner.calls import BINDS_NAMES, GENERATORS, Calls, is_aggregate
from aiquery.planner.syntax import (
    Edits,
    Node,
    Source,
    Span,
    Unsure,
    in_scope,
    operands,
    place,
    quoted,
    span_of,
    text,
)

_CLAUSES = {
    "with_", "hint", "distinct", "expressions", "from_", "joins", "laterals", "where", "group", "having",
    "windows", "qualify", "order", "limit", "offset",
}  # fmt: skip
_BETWEEN_CLAUSES = {TokenType.COMMA, TokenType.WHERE, TokenType.WINDOW, TokenType.ORDER_BY}


@dataclass(eq=False)
class Block:
    select: exp.Select
    span: Span
    """Without its WITH clause."""
    head: str
    """`SELECT`, with its hints and `DISTINCT`."""
    items: list[Node]
    sources: list[Node]
    """The FROM clause, the joins and the lateral views."""
    where: list[Node]
    """The conditions that AND joins."""
    grouping: list[Node]
    """GROUP BY, HAVING, named windows and QUALIFY."""
    order: list[Node]
    limit: list[Node]
    changed: bool = False

    @classmethod
    def of(cls, select: exp.Select) -> "Block":
        parts = {name: value for name, value in select.args.items() if value}
        if unknown := parts.keys() - _CLAUSES:
            raise Unsure(f"a SELECT has a clause that is not planned ({', '.join(sorted(unknown))})")
        if "from_" not in parts or (select.args.get("distinct") and parts["distinct"].args.get("on")):
            raise Unsure("a SELECT has no FROM, or has DISTINCT ON")

        def nodes(*names: str) -> list[Node]:
            values = [parts[name] for name in names if name in parts]
            found = [node for value in values for node in (value if isinstance(value, list) else [value])]
            return sorted(found, key=lambda node: span_of(node).start)

        sources = nodes("from_", "joins", "laterals")
        if any(
            source.this.args.get("joins") or isinstance(source.this.this, exp.Table) for source in sources
        ):
            raise Unsure("a SELECT has nested joins")
        where = [parts["where"].this] if "where" in parts else []
        grouping, limit = nodes("group", "having", "windows", "qualify"), nodes("limit", "offset")
        order = list(parts["order"].expressions) if "order" in parts else []
        spans = list(map(span_of, [*sources, *where, *grouping, *order, *limit]))
        if select.is_star and not place(select.expressions[0]):  # DuckDB's `FROM t`
            head, items = "SELECT", Source("SELECT *", spans[0].source.dialect).parse().expressions
        else:
            items = nodes("expressions")
            spans += [*map(span_of, items), _head(span_of(items[0]))]
            head = spans[-1].text()
        conditions = operands(where[0], exp.And) if where else []
        return cls(select, _whole(spans), head, items, sources, conditions, grouping, order, limit)

    @property
    def tables(self) -> list[Node]:
        return [source if isinstance(source, exp.Lateral) else source.this for source in self.sources]

    @property
    def joins(self) -> list[exp.Join]:
        return [source for source in self.sources if isinstance(source, exp.Join)]

    @property
    def expressions(self) -> list[Node]:
        return [*self.where, *self.items, *self.grouping, *self.order]

    @property
    def is_distinct(self) -> bool:
        return bool(self.select.args.get("distinct"))

    @property
    def is_aggregated(self) -> bool:
        grouped = any(isinstance(clause, exp.Group | exp.Having) for clause in self.grouping)
        return grouped or any(map(is_aggregate, in_scope([*self.items, *self.grouping, *self.order])))

    def keys(self, calls: Calls, without: str = "") -> dict[int, Hashable]:
        """For the `id` of each call, those in join conditions too, a key that its copies share."""
        conditions = [join.args["on"] for join in self.joins if join.args.get("on")]
        found = calls.within(*conditions, *self.expressions)
        implied = self._implied_tables() if len(found) > 1 else set()
        return {id(call): calls.key(call, implied, without) for call in found}

    def _implied_tables(self) -> set[tuple[str, str]]:
        """Each `table.column` that means what `column` alone does."""
        if any(join.method or join.kind in ("SEMI", "ANTI") for join in self.joins):
            return set()
        tables = {table.alias_or_name.lower() for table in self.tables}
        pairs = {
            (column.parts[0].name.lower(), column.parts[1].name.lower())
            for column in in_scope([*self.sources, *self.expressions])
            if isinstance(column, exp.Column) and column.table and column.parts[0].name.lower() in tables
        }
        if not self.joins:
            return {(table, name) for table, name in pairs if name not in tables}
        # Where a name stands alone, the engine has found it in just one table.
        nodes = (
            n
            for root in [*self.items, *self.where]
            for n in root.dfs(prune=lambda n: isinstance(n, (exp.Query, *BINDS_NAMES)))
        )
        alone = {node.parts[0].name.lower() for node in nodes if isinstance(node, exp.Column)} - tables
        alone -= {(output_name(item) or "").lower() for item in self.items if item.alias}
        alone -= {key.name.lower() for join in self.joins for key in join.args.get("using") or ()}
        return {(table, name) for table, name in pairs if name in alone}

    def has(self, *kinds: type[Node]) -> bool:
        return any(isinstance(node, kinds) for node in in_scope(self.expressions))

    def sql(self, edits: Edits) -> str:
        items = [item_text(item, edits) for item in self.items]
        return "\n".join(
            [f"{self.head} {', '.join(items)}", *self.rows(edits, self.where), *self.tail(edits)]
        )

    def rows(self, edits: Edits, conditions: list[Node]) -> list[str]:
        """The lines of the FROM clause, and of a WHERE clause with these conditions."""
        return [" ".join(text(source, edits) for source in self.sources), *where_clause(conditions, edits)]

    def tail(self, edits: Edits) -> list[str]:
        """The lines after WHERE."""
        windows = [node for node in self.grouping if isinstance(node, exp.Window)]
        lines = []
        for node in self.grouping:
            keyword = "" if not isinstance(node, exp.Window) else "WINDOW " if node is windows[0] else ", "
            lines.append(keyword + text(node, edits))
        if self.order:
            lines.append("ORDER BY " + ", ".join(text(key, edits) for key in self.order))
        return lines + [text(node, edits) for node in self.limit]


def where_clause(conditions: list[Node], edits: Edits) -> list[str]:
    texts = [f"({text(c, edits)})" if len(conditions) > 1 else text(c, edits) for c in conditions]
    return ["WHERE " + " AND ".join(texts)] if texts else []


def subquery(sql: str) -> str:
    # Indenting would change a string that spans lines.
    return f"(\n{sql}\n)"


def with_names(sql: str, names: list[str], dialect: str) -> str:
    """The query, with these names for its columns."""
    names = [quoted(name, dialect) for name in names]
    if dialect == "duckdb":  # whose column list would rename a name that comes twice
        return (
            f"SELECT {', '.join(f'#{n} AS {name}' for n, name in enumerate(names, 1))} FROM {subquery(sql)}"
        )
    return f"SELECT * FROM {subquery(sql)} AS __result({', '.join(names)})"


def is_star(item: Node) -> bool:
    return isinstance(item, exp.Star | exp.Columns) or (
        isinstance(item, exp.Column) and isinstance(item.this, exp.Star)
    )


def output_name(item: Node) -> str | None:
    """None for a star, and where the engine makes up the name."""
    return item.alias_or_name if isinstance(item, exp.Alias | exp.Column) and not is_star(item) else None


def item_text(item: Node, edits: Edits) -> str:
    """A changed item is given a name, or it would be named after our columns."""
    sql = text(item, edits)
    if sql == text(item) or is_star(item) or isinstance(item, (exp.Alias, *GENERATORS)):
        return sql
    return f"{sql} AS {quoted(output_name(item) or text(item), span_of(item).source.dialect)}"


def _head(first_item: Span) -> Span:
    source, last = first_item.source, first_item.source.index(first_item.start) - 1
    first = last
    while first > 0 and source.tokens[first].token_type in (
        TokenType.DISTINCT,
        TokenType.ALL,
        TokenType.HINT,
    ):
        first -= 1
    if source.tokens[first].token_type != TokenType.SELECT:
        raise Unsure("a SELECT starts in an unusual way")
    return Span(source, source.tokens[first].start, source.tokens[last].end + 1)


def _whole(spans: list[Span]) -> Span:
    """Checks that no word of the SELECT lies outside the parts that we know."""
    spans = sorted(spans, key=lambda span: span.start)
    for before, after in itertools.pairwise(spans):
        gap = Span(before.source, before.end, after.start)
        if gap.start > gap.end or any(token.token_type not in _BETWEEN_CLAUSES for token in gap.tokens):
            raise Unsure("a SELECT has words that are not understood")
    return spans[0]._replace(end=spans[-1].end)
