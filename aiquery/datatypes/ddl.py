"""Reads a type from DDL, in Spark's spelling, DuckDB's, or a mix of the two.

sqlglot splits the text into tokens. Its grammars are not used: each takes only one spelling, refuses
field names such as `select`, and loses the position that an error should point at.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NoReturn, TypeVar

import pyarrow as pa
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import Token, TokenType
from sqlglot.tokens import Tokenizer

from aiquery.datatypes import scalars
from aiquery.datatypes.answer_text import preview
from aiquery.datatypes.nested import ArrayType, Field, MapType, StructType
from aiquery.datatypes.result_type import ResultType
from aiquery.errors import SetupError

T = TypeVar("T")

_SPELLINGS: dict[str, ResultType] = {
    "STRING, TEXT, VARCHAR, CHAR, CHARACTER, CHARACTER VARYING": scalars.STRING,
    "BOOLEAN, BOOL": scalars.BooleanType(),
    "TINYINT, BYTE, INT1": scalars.IntegerType("TINYINT", pa.int8()),
    "SMALLINT, SHORT, INT2, INT16": scalars.IntegerType("SMALLINT", pa.int16()),
    "INT, INTEGER, INT4, INT32": scalars.IntegerType("INT", pa.int32()),
    "BIGINT, LONG, INT8, INT64": scalars.IntegerType("BIGINT", pa.int64()),
    "FLOAT, REAL, FLOAT4": scalars.FloatType("FLOAT", pa.float32()),
    "DOUBLE, DOUBLE PRECISION, FLOAT8": scalars.FloatType("DOUBLE", pa.float64()),
    "DATE": scalars.DateType(),
    "TIMESTAMP, TIMESTAMP_LTZ, TIMESTAMPTZ, TIMESTAMP WITH TIME ZONE, TIMESTAMP WITH LOCAL TIME ZONE": (
        scalars.TimestampType(zoned=True)
    ),
    "TIMESTAMP_NTZ, DATETIME, TIMESTAMP WITHOUT TIME ZONE": scalars.TimestampType(zoned=False),
    "BINARY, BLOB, BYTEA, VARBINARY": scalars.BinaryType(),
}
_SCALARS = {name: type_ for names, type_ in _SPELLINGS.items() for name in names.split(", ")}
_LONGEST_FIRST = sorted((name.split() for name in _SCALARS), key=len, reverse=True)
_TYPE_NAMES = ", ".join(type_.ddl for type_ in _SPELLINGS.values()) + ", DECIMAL, ENUM, ARRAY, MAP or STRUCT"
_MAP_KEYS = (
    scalars.TextType,
    scalars.EnumType,
    scalars.IntegerType,
    scalars.BooleanType,
    scalars.DateType,
    scalars.TimestampType,
)
_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER)


class _DdlTokenizer(Tokenizer):
    KEYWORDS = {}  # noqa: RUF012
    IDENTIFIERS = ["`", '"']  # noqa: RUF012
    STRING_ESCAPES = ["'", "\\"]  # noqa: RUF012


class _Parser:
    def __init__(self, ddl: str, max_nesting: int) -> None:
        self._ddl, self._max_nesting = ddl, max_nesting
        try:
            ddl.encode()
            self._tokens = _DdlTokenizer(dialect="spark").tokenize(ddl)
        except (TokenError, UnicodeError):
            raise SetupError(f"Bad type {preview(ddl)}: check its quotes and characters.") from None
        self._tokens.append(Token(TokenType.SEMICOLON, "", start=len(ddl)))
        self._words = [None if token.token_type in _QUOTED else token.text.upper() for token in self._tokens]
        self._at = 0

    def parse(self) -> ResultType:
        type_ = self._struct(1) if self._is_field_list() else self._type(0)
        if self._at != len(self._tokens) - 1:
            self._fail("expected the end of the type")
        return type_

    def _is_field_list(self) -> bool:
        """`date DATE` names a field, where `DOUBLE PRECISION` and `DATE[]` do not."""
        if len(self._words) < 3 or self._words[1] in ("<", "(", "[", "NOT"):
            return False
        return not any(len(name) > 1 and self._words[: len(name)] == name for name in _LONGEST_FIRST)

    def _fail(self, problem: str, at: int | None = None) -> NoReturn:
        start = self._tokens[self._at if at is None else at].start
        place = f"{self._ddl[max(0, start - 40) : start]}>>>{self._ddl[start : start + 30]}"
        raise SetupError(f"Bad type at character {start + 1} of {place!r}: {problem}.")

    def _take(self, *words: str) -> bool:
        found = self._words[self._at : self._at + len(words)] == list(words)
        self._at += len(words) if found else 0
        return found

    def _expect(self, word: str) -> None:
        if not self._take(word):
            self._fail(f"expected '{word}'")

    def _text(self, what: str, *kinds: TokenType) -> str:
        token = self._tokens[self._at]
        if token.token_type not in kinds:
            self._fail(f"expected {what}")
        self._at += 1
        return token.text

    def _number(self, what: str, least: int, most: int) -> int:
        word = self._words[self._at] or ""
        if not (word.isdecimal() and len(word) <= 10 and least <= int(word) <= most):
            self._fail(f"expected {what} from {least} to {most}")
        self._at += 1
        return int(word)

    def _list(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self._take(","):
            items.append(item())
        return items

    def _bracketed(self, inside: Callable[[], T]) -> T:
        closing = ")" if self._take("(") else ">"
        if closing == ">":
            self._expect("<")
        result = inside()
        self._expect(closing)
        return result

    def _check_depth(self, depth: int) -> None:
        if depth > self._max_nesting:
            self._fail(
                f"it is nested more than {self._max_nesting} deep; flatten it or raise max_type_nesting"
            )

    def _type(self, depth: int) -> ResultType:
        self._check_depth(depth)
        type_ = self._base_type(depth)
        while self._take("["):
            length = None if self._words[self._at] == "]" else self._number("a length", 1, 100_000)
            type_ = ArrayType(type_, length)
            self._check_depth(depth + type_.nesting)  # `[]` pushes all that the type holds one level down
            self._expect("]")
        return type_

    def _base_type(self, depth: int) -> ResultType:
        if self._take("STRUCT"):
            return self._bracketed(lambda: self._struct(depth + 1))
        if self._take("ARRAY") or self._take("LIST"):
            return ArrayType(self._bracketed(lambda: self._type(depth + 1)))
        if self._take("MAP"):
            return self._bracketed(lambda: self._map(depth + 1))
        if self._take("ENUM"):
            labels = self._bracketed(lambda: self._list(lambda: self._text("a quoted label", *_QUOTED)))
            return scalars.EnumType(labels)
        if self._take("DECIMAL") or self._take("NUMERIC") or self._take("DEC"):
            sized = self._words[self._at] == "("
            return self._bracketed(self._decimal) if sized else scalars.DecimalType(10, 0)
        for name in _LONGEST_FIRST:
            if self._take(*name):
                type_ = _SCALARS[" ".join(name)]
                if type_.is_text and self._words[self._at] == "(":  # neither engine's JSON reader applies it
                    self._bracketed(lambda: self._number("a length", 1, 2**31 - 1))
                return type_
        self._fail(f"expected {_TYPE_NAMES} (STRING keeps any other value as its text)")

    def _decimal(self) -> ResultType:
        precision = self._number("a precision", 1, 38)
        return scalars.DecimalType(precision, self._number("a scale", 0, precision) if self._take(",") else 0)

    def _map(self, depth: int) -> ResultType:
        start = self._at
        key = self._type(depth)
        if not isinstance(key, _MAP_KEYS):
            self._fail("a map's key must be a string, ENUM, integer, boolean, date or timestamp", start)
        self._expect(",")
        return MapType(key, self._type(depth))

    def _struct(self, depth: int) -> ResultType:
        seen: set[str] = set()
        return StructType(self._list(lambda: self._field(depth, seen)))

    def _field(self, depth: int, seen: set[str]) -> Field:
        name = self._text(
            "a field name (put an unusual one in backticks)", TokenType.VAR, TokenType.IDENTIFIER
        )
        if name.lower() in seen:
            self._fail(
                f"there is already a field called {name!r}, and letter case does not count", self._at - 1
            )
        seen.add(name.lower())
        self._take(":")
        type_ = self._type(depth)
        nullable = not self._take("NOT", "NULL")
        comment = self._text("a quoted comment", *_QUOTED) if self._take("COMMENT") else None
        return Field(name, type_, nullable, comment)


@lru_cache(maxsize=256)
def parse_type(ddl: str, max_nesting: int = 32) -> ResultType:
    """The type that `ddl` spells, or a SetupError that points at the mistake.

    >>> parse_type("name VARCHAR, scores INT[]")
    ResultType('STRUCT<`name`: STRING, `scores`: ARRAY<INT>>')
    """
    try:
        return _Parser(ddl, max_nesting).parse()
    except RecursionError:
        raise SetupError(f"Bad type {preview(ddl)}: it is nested too deep to read; flatten it.") from None
