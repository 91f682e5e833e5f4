"""One SELECT, taken apart into the clauses that rules move."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from sqlglot import TokenType, exp

from aiquery.planner.calls import BINDS_NAMES, GENERATORS, Calls, is_aggregate
from aiquery.planner.syntax import (
    Edits,
    Node,
    Piece,
    Source,
    Unsure,
    find_piece,
    in_scope,
    operands,
    piece_of,
    text,
)

_CLAUSES = {
    "with_", "hint", "distinct", "expressions", "from_", "joins", "laterals", "where", "group", "having",
    "windows", "qualify", "order", "limit", "offset",
}  # fmt: skip
_AFTER_SELECT = {TokenType.DISTINCT, TokenType.ALL, TokenType.HINT}
_BETWEEN_CLAUSES = {TokenType.COMMA, TokenType.WHERE, TokenType.WINDOW, TokenType.ORDER_BY}


@dataclass(eq=False)
class Select:
    node: exp.Select
    piece: Piece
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
    """Whether a rule has given it a clause, or taken one away."""
    split: "Split | None" = None
    rewritten: str | None = None
    """Its new text, where that is more than its clauses in their order."""

    @classmethod
    def of(cls, node: exp.Select) -> "Select":
        parts = {name: value for name, value in node.args.items() if value}
        if unknown := parts.keys() - _CLAUSES:
            raise Unsure(f"a SELECT has a clause that is not planned ({', '.join(sorted(unknown))})")
        if "from_" not in parts or (node.args.get("distinct") and parts["distinct"].args.get("on")):
            raise Unsure("a SELECT has no FROM, or has DISTINCT ON")

        def nodes(*names: str) -> list[Node]:
            values = [parts[name] for name in names if name in parts]
            found = [node for value in values for node in (value if isinstance(value, list) else [value])]
            return sorted(found, key=lambda node: piece_of(node).start)

        sources = nodes("from_", "joins", "laterals")
        if any(
            source.this.args.get("joins") or isinstance(source.this.this, exp.Table) for source in sources
        ):
            raise Unsure("a SELECT has nested joins")
        where = [parts["where"].this] if "where" in parts else []
        grouping, limit = nodes("group", "having", "windows", "qualify"), nodes("limit", "offset")
        order = list(parts["order"].expressions) if "order" in parts else []
        pieces = list(map(piece_of, [*sources, *where, *grouping, *order, *limit]))
        if node.is_star and not find_piece(node.expressions[0]):  # DuckDB's `FROM t`
            head, items = "SELECT", Source("SELECT *", pieces[0].source.dialect).parse().expressions
        else:
            items = nodes("expressions")
            pieces += [*map(piece_of, items), _head(piece_of(items[0]))]
            head = pieces[-1].text()
        conditions = operands(where[0], exp.And) if where else []
        return cls(node, _whole(pieces), head, items, sources, conditions, grouping, order, limit)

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
        return bool(self.node.args.get("distinct"))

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

    def copies(self, calls: Calls) -> list[Node]:
        """The calls that are written more than once."""
        found = calls.within(*self.expressions)
        keys = self.keys(calls) if found else {}
        counts = Counter(keys.values())
        return [call for call in found if counts[keys[id(call)]] > 1]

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
        nodes = in_scope([*self.items, *self.where], *BINDS_NAMES)
        alone = {node.parts[0].name.lower() for node in nodes if isinstance(node, exp.Column)} - tables
        alone -= {(output_name(item) or "").lower() for item in self.items if item.alias}
        alone -= {key.name.lower() for join in self.joins for key in join.args.get("using") or ()}
        return {(table, name) for table, name in pairs if name in alone}

    def has(self, *kinds: type[Node]) -> bool:
        return any(isinstance(node, kinds) for node in in_scope(self.expressions))

    def sql(self, edits: Edits) -> str:
        rows = [self.from_clause(edits), *where_clause(self.where, edits)]
        return "\n".join([self.select_list(edits), *rows, *self.tail(edits)])

    def select_list(self, edits: Edits) -> str:
        return f"{self.head} {', '.join(_item_text(item, edits) for item in self.items)}"

    def from_clause(self, edits: Edits) -> str:
        return " ".join(text(source, edits) for source in self.sources)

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


@dataclass
class Split:
    """A SELECT as two, of which the outer reads the inner."""

    inner: Select
    outer: Select
    wrap: Callable[[str], str]
    """From the inner SELECT's text, to the table that the outer one reads."""

    def sql(self, edits: Edits, write: Callable[[Select, Edits], str] = Select.sql) -> str:
        return write(self.outer, {piece_of(self.outer.tables[0]): self.wrap(write(self.inner, edits))})


def where_clause(conditions: list[Node], edits: Edits) -> list[str]:
    texts = [f"({text(c, edits)})" if len(conditions) > 1 else text(c, edits) for c in conditions]
    return ["WHERE " + " AND ".join(texts)] if texts else []


def is_star(item: Node) -> bool:
    return isinstance(item, exp.Star | exp.Columns) or (
        isinstance(item, exp.Column) and isinstance(item.this, exp.Star)
    )


def output_name(item: Node) -> str | None:
    """None for a star, and where the engine makes up the name."""
    return item.alias_or_name if isinstance(item, exp.Alias | exp.Column) and not is_star(item) else None


def _item_text(item: Node, edits: Edits) -> str:
    """A changed item is given a name, or it would be named after our columns."""
    sql = text(item, edits)
    if sql == text(item) or is_star(item) or isinstance(item, (exp.Alias, *GENERATORS)):
        return sql
    return f"{sql} AS {piece_of(item).source.dialect.quote(output_name(item) or text(item))}"


def _head(first_item: Piece) -> Piece:
    source, last = first_item.source, first_item.source.index(first_item.start) - 1
    first = last
    while first > 0 and source.tokens[first].token_type in _AFTER_SELECT:
        first -= 1
    if source.tokens[first].token_type != TokenType.SELECT:
        raise Unsure("a SELECT starts in an unusual way")
    return Piece(source, source.tokens[first].start, source.tokens[last].end + 1)


def _whole(pieces: list[Piece]) -> Piece:
    """Checks that no word of the SELECT lies outside the parts that we know."""
    pieces = sorted(pieces, key=lambda piece: piece.start)
    for before, after in itertools.pairwise(pieces):
        gap = Piece(before.source, before.end, after.start)
        if gap.start > gap.end or any(token.token_type not in _BETWEEN_CLAUSES for token in gap.tokens):
            raise Unsure("a SELECT has words that are not understood")
    return pieces[0]._replace(end=pieces[-1].end)
