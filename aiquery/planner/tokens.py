"""Finds the query within a statement, and edits its calls and parameters. Tokens are enough for that."""

import datetime
import decimal
import itertools
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sqlglot import TokenType
from sqlglot.tokenizer_core import Token

from aiquery.planner.syntax import Piece, Source, Unsure
from aiquery.runtime.operation import RESULT
from aiquery.udfs import Parameters

_PLAIN = (str, bytes, int, float, decimal.Decimal, datetime.date, datetime.time, uuid.UUID, type(None))
_CLOCK_WORDS = ("CURRENT_TIMESTAMP", "CURRENT_DATE", "CURRENT_TIME", "LOCALTIMESTAMP")
_CLOCK_FUNCTIONS = re.compile("NOW|TODAY|CURDATE|(GET_CURRENT|TRANSACTION|UNIX)_TIMESTAMP")
_STARTS_A_QUERY = ("SELECT", "WITH", "FROM", "VALUES")
_OTHER_QUERIES = ("PIVOT", "UNPIVOT", "SUMMARIZE")
_RUN_AS_WRITTEN = (*_STARTS_A_QUERY, *_OTHER_QUERIES, "INSERT", "UPDATE", "DELETE", "MERGE", "COPY")
_ENDS_A_QUERY = re.compile(r"(; |RETURNING |ON CONFLICT |WITH (NO )?DATA )")
_WRITES = re.compile(r"\b(INSERT (INTO|OVERWRITE|OR)|MERGE INTO|DELETE FROM)\b|[()] UPDATE ")
_WRITING_CTE = re.compile(r"\b(AS|MATERIALIZED) (\( )+(INSERT|UPDATE|DELETE|COPY) ")
_HOLDS_A_QUERY = re.compile(
    r"(INSERT|COPY|CACHE) |CREATE (OR REPLACE )?((GLOBAL|TEMP|TEMPORARY) )*(?P<kind>TABLE|VIEW) "
)


@dataclass(frozen=True)
class FoundQuery:
    """A statement's query, and the text around it. That is empty if the statement is just the query."""

    before: str
    query: Source
    after: str
    is_view: bool

    def around(self, query: str) -> str:
        return f"{self.before}{query}\n{self.after}" if self.before else query


def find_query(source: Source) -> FoundQuery:
    """The query itself, or the one in an INSERT, a CREATE TABLE, a CREATE VIEW or a COPY."""
    tokens = source.tokens
    words = list(map(_word, tokens))
    while words[-1:] == [";"]:
        words.pop()
    depths = list(_depths(words))
    start = 0 if _starts_a_query(words, 0) else _start_within(words, depths)
    depth = depths[start] - (words[start] == "(")

    def ends_the_query(index: int) -> bool:
        is_a_later_clause = start > 0 and _ENDS_A_QUERY.match(" ".join(words[index : index + 3]) + " ")
        return depths[index] < depth or (depths[index] == depth and bool(is_a_later_clause))

    end = next(filter(ends_the_query, range(start, len(words))), len(words))
    if ";" in words or _WRITES.search(" ".join(words[start:end])) or writes_in_a_cte(source):
        raise Unsure("it is not a single query, INSERT, CREATE TABLE or COPY")
    if not start and end == len(tokens):
        return FoundQuery("", source, "", is_view=False)
    first, last = tokens[start].start, tokens[end - 1].end + 1
    query = Source(source.text[first:last], source.dialect)
    kind = _HOLDS_A_QUERY.match(" ".join(words[:7]) + " ")
    before, after = (source.text[:first], source.text[last:]) if start else ("", "")
    return FoundQuery(before, query, after, is_view=bool(kind and kind["kind"] == "VIEW"))


def call_places(source: Source, names: Collection[str]) -> Iterator[tuple[int, int]]:
    """For each call, the numbers of the token of its name, and of its closing bracket."""
    tokens = source.tokens
    for index, (name, bracket) in enumerate(itertools.pairwise(tokens)):
        if bracket.token_type == TokenType.L_PAREN and name.text.lower() in names:
            depths = _depths(map(_word, tokens[index + 1 :]))
            length = next((n for n, depth in enumerate(depths, 1) if not depth), None)
            if length and name.token_type != TokenType.STRING:
                yield index, index + length


def in_result(source: Source, names: Collection[str], result: str) -> Source:
    """Adds `_result => 'name'` to each call that has none, by which it finds its answers whenever it executes."""
    edits = {}
    halves = [f"__{name}_{half}" for name in names for half in ("submit", "collect")]
    for first, last in call_places(source, {*names, *halves}):
        tokens = source.tokens[first : last + 1]
        depths = _depths(map(_word, tokens))
        if not any(token.text == RESULT and depth == 1 for token, depth in zip(tokens, depths, strict=True)):
            comma = "" if tokens[-2].token_type in (TokenType.COMMA, TokenType.L_PAREN) else ", "
            edits[_piece(source, last, last)] = f"{comma}{RESULT} => '{result}')"
    return source.edited(edits)


def writes_in_a_cte(source: Source) -> bool:
    """DuckDB runs such a query as soon as it is asked for its columns."""
    return bool(_WRITING_CTE.search(" ".join(map(_word, source.tokens))))


def is_run_as_written(source: Source) -> bool:
    """Not a script, and not a definition, whose calls are made by later statements."""
    words = [word for word in map(_word, source.tokens) if word != "("]
    return bool(words) and words[0] in _RUN_AS_WRITTEN and ";" not in "".join(words).rstrip(";")


def comparable_text(sql: str, params: Parameters) -> str | None:
    """Equal for the same statement with the same parameters. None if these do not show their values."""
    if not params:
        return sql
    return f"{sql} {params!r}" if _is_plain(params) else None


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)


def clock_readings(source: Source) -> list[Piece]:
    """Where the query reads the time, which differs whenever it runs."""
    words, found = ["", *map(_word, source.tokens), "", ""], []
    for index, word in enumerate(words[1:-2]):
        is_called = words[index + 2 : index + 4] == ["(", ")"]
        is_clock = word in _CLOCK_WORDS or (is_called and _CLOCK_FUNCTIONS.fullmatch(word))
        if is_clock and words[index] not in (".", "AS"):
            found.append(_piece(source, index, index + 2 * is_called))
    return found


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    places = call_places(source, names)
    return source.edited({_piece(source, i, i): names[source.tokens[i].text.lower()] for i, _ in places})


def with_named_parameters(source: Source, given: Parameters) -> tuple[Source, dict[str, Any]]:
    """A rewrite repeats and reorders text, which `?` would not survive. Equal values get one name."""
    mark, fold = source.dialect.parameter_mark, source.dialect.parameter_key
    if isinstance(given, Mapping):
        values = {fold(str(key)): value for key, value in given.items()}
    else:
        values = {str(number): value for number, value in enumerate(given or (), 1)}
    named: dict[str, Any] = {}
    edits, count = {}, 0
    for index, token in enumerate(source.tokens if values else ()):
        following = source.tokens[index + 1 : index + 2]
        suffix = fold(following[0].text) if following and following[0].start == token.end + 1 else None
        if _word(token) == "?" and not (suffix or "").isdigit():
            key, last = str(count := count + 1), index
        elif _word(token) in (mark, "?") and suffix in values:
            key, last = suffix or "", index + 1
        else:
            continue
        if key not in values:
            raise Unsure("a parameter has no value")
        value = values[key]
        same = (name for name, other in named.items() if _is_same(other, value))
        named[name := next(same, f"__parameter_{len(named)}_")] = value
        edits[_piece(source, index, last)] = mark + name
    return source.edited(edits), named


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in (str, int) and one == other)


def _word(token: Token) -> str:
    is_quoted = token.token_type == TokenType.IDENTIFIER or token.token_type.name.endswith("STRING")
    return "'" if is_quoted else token.text.upper()


def _depths(words: Iterable[str]) -> Iterator[int]:
    return itertools.accumulate((word == "(") - (word == ")") for word in words)


def _starts_a_query(words: list[str], index: int) -> bool:
    return next((word for word in words[index:] if word != "("), "") in _STARTS_A_QUERY


def _start_within(words: list[str], depths: list[int]) -> int:
    if _HOLDS_A_QUERY.match(" ".join(words[:7]) + " "):
        for index in range(1, len(words)):
            before = words[index - 1]
            in_place = {"COPY": index == 2 and before == "(", "INSERT": not depths[index - 1]}.get(
                words[0], before == "AS" and not depths[index - 1]
            )
            if in_place and words[index] != "VALUES" and _starts_a_query(words, index):
                return index
    raise Unsure("it is not a single query, INSERT, CREATE TABLE or COPY")


def _piece(source: Source, first: int, last: int) -> Piece:
    return Piece(source, source.tokens[first].start, source.tokens[last].end + 1)
