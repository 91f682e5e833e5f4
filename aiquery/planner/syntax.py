"""Parses SQL so that each node knows its place in the text.

sqlglot tells us the structure, but never writes the user's SQL back: its round trip renames functions and
changes operators. A rewrite only moves pieces of the original text.
"""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sqlglot
from sqlglot import TokenType, exp
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token

from aiquery.udfs import Dialect

Node = exp.Expr

_PLACED = (
    "expression", "disjunction", "conjunction", "equality", "unary", "atom", "function", "cte", "with", "from", "join",
    "lateral", "table", "group", "having", "qualify", "named_window", "ordered", "limit", "offset",
)  # fmt: skip
_OPENS = (TokenType.L_PAREN, TokenType.COMMA)
_CLOSES = (TokenType.R_PAREN, TokenType.COMMA)
_NAME_THEIR_FIELDS = ("struct_pack", "struct_insert", "struct_update", "arrays_zip")


class Unsure(Exception):
    """A rewrite might change the result, so it is not made. The message says why."""


class BindError(Unsure):
    """The engine cannot bind a query. Its own error is the cause."""


class Source:
    """Some SQL and its tokens."""

    def __init__(self, text: str, dialect: Dialect) -> None:
        self.text, self.dialect = text, dialect
        try:
            self.tokens = sqlglot.tokenize(text, dialect.sqlglot)
        except SqlglotError:
            raise Unsure("sqlglot cannot read it") from None
        self._starts = [token.start for token in self.tokens]

    def __deepcopy__(self, memo: object) -> "Source":
        """sqlglot copies some nodes as it parses. Their places are still in this text."""
        return self

    def index(self, offset: int) -> int:
        """The number of the first token that starts at or after the offset."""
        return bisect.bisect_left(self._starts, offset)

    def edited(self, edits: "Edits") -> "Source":
        return Source(Piece(self, 0, len(self.text)).text(edits), self.dialect) if edits else self

    def parse(self) -> Node:
        dialect = sqlglot.Dialect.get_or_raise(self.dialect.sqlglot)
        try:
            parser = _placing_parser(dialect.parser_class)(dialect=dialect)
        except TypeError:
            raise Unsure("the compiled sqlglot cannot be extended: uninstall sqlglotc") from None
        parser.source = self
        try:
            tree: Node = parser.parse(self.tokens, self.text)[0]
        except (SqlglotError, RecursionError):
            raise Unsure("sqlglot cannot parse it") from None
        return tree


class Piece(NamedTuple):
    """A stretch of some SQL, by the offsets of its characters."""

    source: Source
    start: int
    end: int

    @property
    def tokens(self) -> list[Token]:
        return self.source.tokens[self.source.index(self.start) : self.source.index(self.end)]

    def text(self, edits: "Edits | None" = None) -> str:
        """The text, with the outermost edits that lie within it."""
        inside = [
            piece
            for piece in edits or ()
            if piece.source is self.source and self.start <= piece.start and piece.end <= self.end
        ]
        parts, done = [], self.start
        for piece in sorted(inside, key=lambda piece: (piece.start, -piece.end)):
            if edits and piece.start >= done:
                parts += [self.source.text[done : piece.start], edits[piece]]
                done = piece.end
        return _joined([*parts, self.source.text[done : self.end]])


Edits = Mapping[Piece, str]
"""The text that is to stand in place of each piece."""


def find_piece(node: Node) -> Piece | None:
    """The text from which the node was parsed. None for a kind of node whose place is not recorded."""
    piece: Piece | None = node.meta.get("piece")
    if piece is None and isinstance(node, exp.Column):
        first, last = node.parts[0].meta, node.parts[-1].meta
        around = next((above.meta["piece"] for above in ancestors(node) if "piece" in above.meta), None)
        if around and "start" in first and "end" in last:
            return Piece(around.source, first["start"], last["end"] + 1)
    if piece is None and isinstance(node, exp.From) and (table := find_piece(node.this)):  # as in `(FROM t)`
        keyword = table.source.tokens[table.source.index(table.start) - 1]
        return table._replace(start=keyword.start) if keyword.token_type == TokenType.FROM else None
    return piece


def piece_of(node: Node) -> Piece:
    piece = find_piece(node)
    if piece is None:
        raise Unsure(f"the place of a {node.key} is not known")
    return piece


def text(node: Node, edits: Edits | None = None) -> str:
    return piece_of(node).text(edits)


def within_brackets(whole: Piece, is_cte: bool = False) -> Piece:
    """The query of `name AS (query)`, or of `(query) AS name`."""
    tokens = whole.tokens[::-1] if is_cte else whole.tokens
    depth = 0
    for token in tokens:
        depth += (token.text == "(") - (token.text == ")") if token.token_type.name.endswith("PAREN") else 0
        if not depth:
            first, last = sorted([tokens[0].start, token.start])
            return Piece(whole.source, first + 1, last)
    raise Unsure("a subquery has no end")


def ancestors(node: Node) -> Iterator[Node]:
    while node.parent is not None:
        node = node.parent
        yield node


def in_scope(roots: Iterable[Node], *closed: type[Node]) -> Iterator[Node]:
    """The nodes of expressions. A subquery, or a node of a `closed` kind, is given but not entered."""
    for root in roots:
        yield from root.dfs(prune=lambda node: isinstance(node, (exp.Query, *closed)))


def operands(node: Node, kind: type[Node]) -> list[Node]:
    """`a AND (b AND c)` as a, b and c."""
    found, left = [], [node]
    while left:
        node = left.pop()
        inner = node.unnest() if isinstance(node, exp.Paren) else node
        if isinstance(inner, kind):
            left += [inner.expression, inner.this]
        else:
            found.append(node)
    return found


def names_a_field(node: Node) -> bool:
    """As `a` does in `struct(a, b)`, where another column in its place would rename the field."""
    parent = node.parent.parent if isinstance(node.parent, exp.PropertyEQ) else node.parent
    whole = parent and find_piece(parent)
    function = whole.tokens[0].text.lower() if whole else ""
    if function == "named_struct" or not (
        isinstance(parent, exp.Struct | exp.Tuple) or function in _NAME_THEIR_FIELDS
    ):
        return False
    source, start, end = piece_of(node)
    before, after = source.tokens[source.index(start) - 1], source.tokens[source.index(end)]
    return before.token_type in _OPENS and after.token_type in _CLOSES


def replace(edits: dict[Piece, str], node: Node, replacement: str) -> None:
    if names_a_field(node):
        raise Unsure("a struct's field would get another name")
    edits[piece_of(node)] = replacement


def subquery(sql: str) -> str:
    # Indenting would change a string that spans lines.
    return f"(\n{sql}\n)"


def with_names(sql: str, names: list[str], dialect: Dialect) -> str:
    """The query, with these names for its columns."""
    return dialect.rename_columns(subquery(sql), list(map(dialect.quote, names)))


def _joined(parts: list[str]) -> str:
    """Keeps apart what would run into one word, as after the bracket in `f(x)AS y`."""
    result = ""
    for part in parts:
        touching = result[-1:] + part[:1]
        apart = len(touching) == 2 and all(c.isalnum() or c in "_\"'`" for c in touching)
        result += " " * apart + part
    return result


@functools.cache
def _placing_parser(parser: type) -> Any:
    """A subclass that records each node's piece. It wraps private methods, so pyproject.toml bounds sqlglot."""
    methods = {f"_parse_{name}": _placing(getattr(parser, f"_parse_{name}")) for name in _PLACED}
    return type("PlacingParser", (parser,), methods)


def _placing(method: Callable[..., Any]) -> Callable[..., Any]:
    def parse(parser: Any, *arguments: Any, **options: Any) -> Any:
        first = parser._curr
        node = method(parser, *arguments, **options)
        if node is not None and first and parser._curr is not first:
            node.meta["piece"] = Piece(parser.source, first.start, parser._prev.end + 1)
        return node

    return parse
