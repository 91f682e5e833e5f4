"""Carries the columns that a SELECT uses through the layers put between it and its tables."""

from sqlglot import exp

from aiquery.planner.calls import AFTER_THE_LIST, BINDS_NAMES, is_inside
from aiquery.planner.query import Query
from aiquery.planner.select import Select, is_star, output_name
from aiquery.planner.syntax import Node, Piece, Unsure, in_scope, names_a_field, piece_of, replace, text

ROWS = "__rows"


class Projection:
    """The innermost SELECT list, which reads what `roots` need from the tables.

    A column keeps its name where it can, since `struct(a, b)` names its fields after them.
    """

    def __init__(self, query: Query, select: Select, roots: list[Node]) -> None:
        self._query, self._select = query, select
        self._tables = {table.alias_or_name.lower() for table in select.tables}
        self.edits: dict[Piece, str] = {}
        """What the SELECT writes in place of its stars and qualified columns."""
        self.items: list[str] = []
        """The SELECT list that reads the tables."""
        self.names: list[str] = []
        self._name_of: dict[tuple[str, str], str] = {}
        self._spellings: dict[str, str] = {}
        """By a column's name in lower case, how its table spells it."""
        self._aliases = {item.alias.lower() for item in select.items if item.alias}
        self._outputs = {(output_name(item) or "").lower() for item in select.items}

        for star in filter(is_star, select.items):
            self._carry_star(star)
        roots = [root for root in roots if not is_star(root) and not self._is_sorted_by_output(root)]
        self._in_scope = set(map(id, in_scope(roots)))
        columns = [column for root in roots for column in self._columns(root)]
        if query.dialect.fields_keep_case and any(map(names_a_field, columns)):
            self._spellings = {name.lower(): name for name in query.columns(select)}
        for column in columns:
            if not self._is_qualified(column):
                self._carry_name(column.parts[0].name, certain=self._is_certainly_a_column(column))
        for name in self._hidden_names(roots):
            self._carry_name(name, certain=False)
        for column in filter(self._is_qualified, columns):
            self._carry_qualified(column)
        if not self.items:
            self._add("true", query.fresh("row"))

    def compute(self, node: Node) -> None:
        """Has the tables' SELECT compute an expression without columns."""
        self.edits[piece_of(node)] = name = self._query.fresh("value")
        self._add(text(node), name)

    def _add(self, item: str, name: str) -> None:
        self.items.append(item)
        self.names.append(self._query.quote(self._spellings.get(name.lower(), name)))

    def _carry_star(self, star: Node) -> None:
        query = self._query
        names = query.names(self._select, star)
        fresh = [query.fresh("column") for _ in names]
        self.items.append(text(star, query.edits))
        self.names += fresh
        self._outputs |= set(map(str.lower, names))
        self.edits[piece_of(star)] = ", ".join(
            f"{new} AS {query.quote(n)}" for new, n in zip(fresh, names, strict=True)
        )

    def _carry_name(self, name: str, certain: bool) -> None:
        if ("", name.lower()) not in self._name_of and (
            certain or self._query.has_column(self._select, name)
        ):
            self._name_of["", name.lower()] = name
            self._add(self._query.quote(name), name)

    def _carry_qualified(self, column: exp.Column) -> None:
        quote = self._query.quote
        table, name, *fields = (part.name for part in column.parts)
        key = ("" if self._has_one_meaning(name) else table.lower(), name.lower())
        if key not in self._name_of:
            taken = key[0] and name.lower() in {*self._aliases, *(other for _, other in self._name_of)}
            self._name_of[key] = self._query.fresh("column") if taken else name
            self._add(f"{quote(table)}.{quote(name)}", self._name_of[key])
        new = ".".join([ROWS, *map(quote, [self._name_of[key], *fields])])
        if fields or self._name_of[key].lower() == name.lower():
            self.edits[piece_of(column)] = new
        else:
            replace(self.edits, column, new)

    def _is_qualified(self, column: exp.Column) -> bool:
        return bool(column.table) and column.parts[0].name.lower() in self._tables

    def _has_one_meaning(self, name: str) -> bool:
        """Whether `t.name` is what `name` alone would be."""
        merged = any(join.args.get("using") or join.args.get("method") for join in self._select.sources)
        return len(self._select.sources) == 1 or (not merged and ("", name.lower()) in self._name_of)

    def _is_sorted_by_output(self, root: Node) -> bool:
        key = root.this if isinstance(root, exp.Ordered) else None
        return isinstance(key, exp.Column) and not key.table and key.name.lower() in self._outputs

    def _is_certainly_a_column(self, column: exp.Column) -> bool:
        """And not an alias, a lambda's parameter or a subquery's own column."""
        if id(column) not in self._in_scope or is_inside(column, *BINDS_NAMES):
            return False
        return not (is_inside(column, *AFTER_THE_LIST) and column.parts[0].name.lower() in self._aliases)

    def _columns(self, root: Node) -> list[exp.Column]:
        for node in in_scope([root]):
            counted = isinstance(node.parent, exp.Count)
            if isinstance(node, exp.Columns | exp.PositionalColumn) or (
                isinstance(node, exp.Star) and not counted
            ):
                raise Unsure("an expression has a star, or chooses columns by a pattern or a position")
        inner_tables = {node.alias_or_name.lower() for node in root.find_all(exp.Table, exp.Subquery)} - {""}
        columns = [column for column in root.find_all(exp.Column) if not is_star(column)]
        if any(c.table and c.parts[0].name.lower() in inner_tables & self._tables for c in columns):
            raise Unsure("a subquery uses the name of an outer table for its own")
        return columns

    def _hidden_names(self, roots: list[Node]) -> list[str]:
        """sqlglot sees no column in `name.lower()`, or in `json -> 'key'` as an argument."""
        holders = [holder for root in roots for holder in root.find_all(exp.Dot, exp.Lambda)]
        heads = [n for holder in holders for n in (holder.expressions or [holder.this])]
        return [head.name for head in heads if isinstance(head, exp.Identifier)]
