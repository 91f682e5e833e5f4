"""Recognises our calls in an expression, and what may be done with the expressions around them."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from sqlglot import TokenType, exp

from aiquery.planner.syntax import Node, Unsure, ancestors, find_piece, in_scope, piece_of
from aiquery.udfs import Parameter, Signature, UsageError

VOLATILE = (
    exp.Rand,
    exp.Randn,
    exp.Randstr,
    exp.Uniform,
    exp.Uuid,
    exp.Shuffle,
    exp.PartitionId,
    exp.NextValueFor,
)
_RANDOM_FUNCTIONS = ("gen_random_uuid", "uuidv4", "uuidv7", "nextval")
GENERATORS = (exp.Explode, exp.Stack, exp.Inline, exp.Unnest, exp.Aliases)
_AGGREGATES = (exp.AggFunc, exp.Filter, exp.WithinGroup)
AFTER_THE_LIST = (exp.Group, exp.Having, exp.Qualify, exp.Order)
"""The clauses in which a name may be an alias from the SELECT list."""
ACROSS_ROWS = (*_AGGREGATES, exp.Window)
BINDS_NAMES = (exp.Lambda, exp.Comprehension)
_LITERAL_WORDS = (TokenType.NUMBER, TokenType.TRUE, TokenType.FALSE, TokenType.NULL)
_NOT_SCALAR = (*ACROSS_ROWS, *GENERATORS, exp.Anonymous, exp.Any)  # `any` is an aggregate on Spark
_NOT_PURE = (*_NOT_SCALAR, *VOLATILE, *BINDS_NAMES, exp.Query, exp.Star, exp.Columns, exp.PositionalColumn)


@dataclass(frozen=True)
class Calls:
    """Knows our functions and the engine's own."""

    signatures: Mapping[str, Signature]
    """By the function's name in SQL, in lower case."""
    is_pure_builtin: Callable[[str], bool]
    """Whether a name is one of the engine's own deterministic scalar functions."""

    def is_call(self, node: Node) -> bool:
        return isinstance(node, exp.Anonymous) and node.name.lower() in self.signatures

    def within(self, *roots: Node) -> list[Node]:
        """The calls of these expressions, without those of their subqueries."""
        return [node for node in in_scope(roots) if self.is_call(node)]

    def anywhere(self, root: Node) -> bool:
        return any(map(self.is_call, root.find_all(exp.Anonymous)))

    def arguments(self, call: Node) -> dict[Parameter, Node]:
        if _follows_a_dot(call):
            raise Unsure("a call is written after a dot")
        try:
            return self.signatures[call.name.lower()].match(*split_arguments(call))
        except UsageError as error:
            raise Unsure(str(error)) from None

    def key(self, call: Node, implied: Collection[tuple[str, str]] = (), without: str = "") -> Hashable:
        """Equal for the same call, however it is spelt, and apart from the argument named in `without`.

        A (table, column) in `implied` counts as the column alone.
        """
        if call.find(*VOLATILE):
            return piece_of(call)
        implied = () if call.find(exp.Query, *BINDS_NAMES) else implied
        arguments = self.arguments(call).items()
        return call.name.lower(), *(
            (p.name, _words(node, implied)) for p, node in arguments if p.name != without
        )

    def unknown_functions(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if isinstance(node, exp.Anonymous) and not self._is_known(node)]

    def is_scalar(self, nodes: Iterable[Node]) -> bool:
        """Whether each gives one value for one row. A user's own function might not."""
        return all(not isinstance(node, _NOT_SCALAR) or self._is_known(node) for node in nodes)

    def is_pure(self, root: Node) -> bool:
        """Whether, apart from its calls, it can be evaluated twice or elsewhere to the same effect."""
        return all(not isinstance(node, _NOT_PURE) or self._is_known(node) for node in root.dfs())

    def _is_known(self, node: Node) -> bool:
        is_unqualified = isinstance(node, exp.Anonymous) and not _follows_a_dot(node)
        return self.is_call(node) or (is_unqualified and self.is_pure_builtin(node.name.lower()))


def enclosing(node: Node) -> list[Node]:
    """The expressions around a node, from the nearest to the last one below its SELECT."""
    return list(itertools.takewhile(lambda above: not isinstance(above, exp.Select), ancestors(node)))


def is_inside(node: Node, *kinds: type[Node]) -> bool:
    """Whether one of the expressions around it, within its own SELECT, is of such a kind."""
    return any(isinstance(above, kinds) for above in enclosing(node))


def is_named(argument: Node | None) -> bool:
    return isinstance(argument, exp.Kwarg | exp.PropertyEQ)


def split_arguments(call: Node) -> tuple[list[Node], list[tuple[str, Node]]]:
    """The positional arguments, and the named ones."""
    named = [(argument.name, argument.expression) for argument in call.expressions if is_named(argument)]
    return call.expressions[: len(call.expressions) - len(named)], named


def is_random(node: Node) -> bool:
    is_function = isinstance(node, exp.Anonymous) and node.name.lower() in _RANDOM_FUNCTIONS
    return is_function or isinstance(node, (*VOLATILE, exp.TableSample))


def is_aggregate(node: Node) -> bool:
    """An aggregate that is not a window function."""
    if not isinstance(node, _AGGREGATES):
        return False
    while isinstance(node.parent, exp.Filter | exp.IgnoreNulls | exp.RespectNulls | exp.WithinGroup):
        node = node.parent
    return not (isinstance(node.parent, exp.Window) and node.arg_key == "this")


def _follows_a_dot(node: Node) -> bool:
    return isinstance(node.parent, exp.Dot) and node.arg_key == "expression"


def _words(node: Node, implied: Collection[tuple[str, str]]) -> tuple[Hashable, ...]:
    words: list[Hashable] = []
    while isinstance(node, exp.Paren) and find_piece(node.this):
        node = node.this
    for token in piece_of(node).tokens:
        word = token.text.lower() if token.text.isascii() else token.text  # to DuckDB, "É" is not "é"
        if token.token_type.name.endswith("STRING"):
            words.append((token.token_type, token.text))
        elif token.token_type in _LITERAL_WORDS:  # which a quoted name may look like
            words.append((token.token_type, word))
        elif len(words) > 1 and words[-1] == "." and (words[-2], word) in implied and words[-3:-2] != ["."]:
            words[-2:] = [word]
        else:
            words.append(word)
    return tuple(words)
