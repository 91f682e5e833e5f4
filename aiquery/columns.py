"""The SQL functions as typed Column functions, for PySpark's DataFrame API, classic or Connect.

They take the arguments of their SQL namesakes, in the same order and under the same names. As in
`pyspark.sql.functions`, a string for the request, the text, `rowKey` or `sessionId` names a column.
For any other option, a plain Python value is a literal, and a pydantic model can stand for `returnType`.

>>> from aiquery import columns
>>> reviews.select(columns.ai_query("bot", "question", returnType=Ticket))  # doctest: +SKIP
"""

import json
from typing import Any

from pydantic import BaseModel
from pyspark.sql import Column, SparkSession, functions

from aiquery import udfs
from aiquery.datatypes import ddl_of_model
from aiquery.errors import SetupError
from aiquery.functions import SIGNATURES
from aiquery.installation import installed_on

ColumnOrName = Column | str

_COLUMN_NAMES = frozenset(
    {"rowKey", "sessionId", "request", "turns", "content", "prompt", "expr1", "expr2", "response", "expected"}
)


def ai_query(
    endpoint: str,
    request: ColumnOrName,
    returnType: str | type[BaseModel] | None = None,
    failOnError: bool | None = None,
    **options: Any,
) -> Column:
    """The endpoint's answer to each row."""
    return _call("ai_query", options, endpoint, request, returnType, failOnError)


def ai_invoke(
    endpoint: Column | str,
    request: ColumnOrName,
    returnType: str | type[BaseModel] | None = None,
    **options: Any,
) -> Column:
    """The answer with its status, trace id, tool calls, tokens and latency."""
    return _call("ai_invoke", options, endpoint, request, returnType)


def ai_conversation(endpoint: str, turns: ColumnOrName, **options: Any) -> Column:
    """The replies to an array of turns, played in one session."""
    return _call("ai_conversation", options, endpoint, turns)


def ai_gen(prompt: ColumnOrName, **options: Any) -> Column:
    """The default endpoint's answer."""
    return _call("ai_gen", options, prompt)


def ai_summarize(content: ColumnOrName, max_words: Column | int | None = None, **options: Any) -> Column:
    """A summary: of 50 words at most by default, and of any length for 0."""
    return _call("ai_summarize", options, content, max_words)


def ai_translate(content: ColumnOrName, to_lang: Column | str, **options: Any) -> Column:
    """The text in another language."""
    return _call("ai_translate", options, content, to_lang)


def ai_fix_grammar(content: ColumnOrName, **options: Any) -> Column:
    """The text, corrected."""
    return _call("ai_fix_grammar", options, content)


def ai_analyze_sentiment(content: ColumnOrName, **options: Any) -> Column:
    """`positive`, `negative`, `neutral` or `mixed`."""
    return _call("ai_analyze_sentiment", options, content)


def ai_classify(content: ColumnOrName, labels: Column | list[str], **options: Any) -> Column:
    """One of the labels."""
    return _call("ai_classify", options, content, labels)


def ai_extract(content: ColumnOrName, labels: list[str], **options: Any) -> Column:
    """A struct with a string field for each label."""
    return _call("ai_extract", options, content, labels)


def ai_mask(content: ColumnOrName, labels: Column | list[str], **options: Any) -> Column:
    """The text with each match replaced by `[MASKED]`."""
    return _call("ai_mask", options, content, labels)


def ai_similarity(expr1: ColumnOrName, expr2: ColumnOrName, **options: Any) -> Column:
    """The cosine of two texts' embeddings."""
    return _call("ai_similarity", options, expr1, expr2)


def ai_judge(
    endpoint: str, request: ColumnOrName, response: ColumnOrName, criteria: Column | str, **options: Any
) -> Column:
    """A struct of a `rationale` and a boolean `verdict`: whether the response meets the criteria."""
    return _call("ai_judge", options, endpoint, request, response, criteria)


def _call(function: str, options: dict[str, Any], *positional: Any) -> Column:
    installation = installed_on(SparkSession.active())
    if installation is None:
        raise SetupError("aiquery is not registered in this session. Call aiquery.register(spark) first.")
    try:
        matched = SIGNATURES[function].match(positional, options.items())
        arguments = {p.name: _argument(p, value) for p, value in matched.items() if value is not None}
        column: Column = installation.engine.column(function, arguments)
    except udfs.UsageError as error:
        raise SetupError(str(error)) from None
    return column


def _argument(parameter: udfs.Parameter, value: Any) -> Any:
    value = list(value) if isinstance(value, tuple) else value
    if parameter.constant:
        return ddl_of_model(value) if isinstance(value, type) and issubclass(value, BaseModel) else value
    if isinstance(value, str) and parameter.name in _COLUMN_NAMES:
        return functions.col(value)
    is_json = isinstance(value, dict) or (parameter.name == "tools" and isinstance(value, list))
    return functions.lit(json.dumps(value) if is_json else value)
