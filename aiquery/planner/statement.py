"""Finds the query within a statement, and edits its calls and parameters. Tokens are enough for that."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlglot import TokenType
from sqlglot.tokenizer_core import Token

from aiquery.planner.syntax import Source, Span, Unsure

Parameters = Sequence[Any] | Mapping[str, Any] | None

_STARTS_A_QUERY = ("SELECT", "WITH", "FROM", "VALUES")
_ENDS_A_QUERY = re.compile(r"(; |RETURNING |ON CONFLICT |WITH (NO )?DATA )")
_WRITES = re.compile(r"\b(INSERT (INTO|OVERWRITE|OR)|MERGE INTO|DELETE FROM)\b|[()] UPDATE ")
_HOLDS_A_QUERY = re.compile(
    r"(INSERT|COPY|CACHE) |CREATE (OR REPLACE )?((GLOBAL|TEMP|TEMPORARY) )*(?P<kind>TABLE|VIEW) "
)


@dataclass(frozen=True)
class Statement:
    before: str
    query: Source
    after: str
    is_view: bool

    def around(self, query: str) -> str:
        return f"{self.before}{query}\n{self.after}" if self.before else query


def find_query(source: Source) -> Statement:
    """The query itself, or the one in an INSERT, a CREATE TABLE, a CREATE VIEW or a COPY."""
    tokens = source.tokens
    words = list(map(_word, tokens))
    while words[-1:] == [";"]:
        words.pop()
    depths = list(_depths(words))
    start = 0 if _starts_a_query(words, 0) else _start_within(words, depths)
    depth = depths[start] - (words[start] == "(")
    end = next(
        (
            index
            for index in range(start, len(words))
            if depths[index] < depth
            or (
                start
                and depths[index] == depth
                and _ENDS_A_QUERY.match(" ".join(words[index : index + 3]) + " ")
            )
        ),
        len(words),
    )
    if ";" in words or _WRITES.search(" ".join(words[start:end])):
        raise Unsure("it is not a single query, INSERT, CREATE TABLE or COPY")
    if not start and end == len(tokens):
        return Statement("", source, "", is_view=False)
    first, last = tokens[start].start, tokens[end - 1].end + 1
    query = Source(source.text[first:last], source.dialect)
    kind = _HOLDS_A_QUERY.match(" ".join(words[:7]) + " ")
    before, after = (source.text[:first], source.text[last:]) if start else ("", "")
    return Statement(before, query, after, is_view=bool(kind and kind["kind"] == "VIEW"))


def call_places(source: Source, names: Collection[str]) -> Iterator[tuple[int, int]]:
    """For each call, the numbers of the token of its name, and of its closing bracket."""
    tokens = source.tokens
    for index, (name, bracket) in enumerate(itertools.pairwise(tokens)):
        if bracket.token_type == TokenType.L_PAREN and name.text.lower() in names:
            depths = _depths(map(_word, tokens[index + 1 :]))
            length = next((n for n, depth in enumerate(depths, 1) if not depth), None)
            if length and name.token_type != TokenType.STRING:
                yield index, index + length


def in_run(source: Source, names: Collection[str], run: str) -> Source:
    """Every call is given the run's name, so that it stays in the run whenever it executes."""
    if source.dialect == "duckdb":
        literal = run.replace("'", "''")
    else:  # Spark would replace ${...}, even in a string
        literal = run.replace("\\", "\\\\").replace("'", "\\'").replace("$", "\\u0024")
    edits = {}
    halves = [f"__{name}_{half}" for name in names for half in ("submit", "collect")]
    for first, last in call_places(source, {*names, *halves}):
        tokens = source.tokens[first : last + 1]
        own = [token for token, depth in zip(tokens, _depths(map(_word, tokens)), strict=True) if depth == 1]
        if not any(a.text.lower() == "_run" and _word(b) in ("=>", ":=") for a, b in itertools.pairwise(own)):
            comma = "" if tokens[-2].token_type in (TokenType.COMMA, TokenType.L_PAREN) else ", "
            edits[_span(source, last, last)] = f"{comma}_run => '{literal}')"
    return _edited(source, edits)


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    places = call_places(source, names)
    return _edited(source, {_span(source, i, i): names[source.tokens[i].text.lower()] for i, _ in places})


def with_named_parameters(source: Source, given: Parameters) -> tuple[Source, dict[str, Any]]:
    """A rewrite repeats and reorders text, which `?` would not survive. Equal values get one name."""
    mark = "$" if source.dialect == "duckdb" else ":"
    fold = str.lower if source.dialect == "duckdb" else str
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
        edits[_span(source, index, last)] = mark + name
    return _edited(source, edits), named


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


def _span(source: Source, first: int, last: int) -> Span:
    return Span(source, source.tokens[first].start, source.tokens[last].end + 1)


def _edited(source: Source, edits: dict[Span, str]) -> Source:
    return Source(Span(source, 0, len(source.text)).text(edits), source.dialect) if edits else source
