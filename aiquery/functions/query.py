"""`ai_query`, `ai_invoke` and `ai_conversation`."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from aiquery.agents.resume import Resume
from aiquery.datatypes import STRING, array_of
from aiquery.endpoints.target import Target
from aiquery.errors import RowError, SetupError
from aiquery.functions.answers import Answer
from aiquery.functions.declaration import Arguments, column, constant, function
from aiquery.functions.requests import as_text, build_request, check_options
from aiquery.functions.results import Invocation, codec_of
from aiquery.jsontext import json_text
from aiquery.protocols.embeddings import floats_of
from aiquery.protocols.reading import answer_text
from aiquery.protocols.writing import user_message
from aiquery.runtime.job import Job
from aiquery.runtime.operation import Operation
from aiquery.runtime.outcome import Row

_AGENT_OPTIONS = tuple(
    map(column, ("instructions", "tools", "customInputs", "sessionId", "actor", "rowKey", "extraBody"))
)
_QUERY_PARAMETERS = (
    column("request", required=True),
    *map(constant, ("returnType", "failOnError", "modelParameters", "responseFormat")),
    column("files"),
    *_AGENT_OPTIONS,
    column("resume"),
)
_REPLIES = array_of(STRING)


def _asking(arguments: Arguments, answer: Answer) -> Callable[[Job, Target, Row], Awaitable[Any]]:
    async def ask(job: Job, target: Target, row: Row) -> Any:
        request = build_request(arguments, target, row, row["request"])
        resume = Resume(row["resume"]) if "resume" in row else None
        async with job.session(request.session_id):
            return await answer.ask(job, arguments.agents, target, request, resume)

    return ask


@function(constant("endpoint", required=True), *_QUERY_PARAMETERS)
def ai_query(arguments: Arguments) -> Operation:
    answer, target = Answer.asked_by(arguments), arguments.target()
    check_options(arguments, target)
    values = arguments.values(answer.codec(target))
    operation = arguments.operation(target, _asking(arguments, answer), values, ("request",))
    operation.check = lambda row: build_request(arguments, target, row, row["request"])
    return operation


@function(column("endpoint", required=True), *_QUERY_PARAMETERS, plain_type=Invocation.type)
def ai_invoke(arguments: Arguments) -> Operation:
    if "failOnError" in arguments.constants and arguments.fail_on_error:
        raise SetupError("ai_invoke never fails on a row. Leave out failOnError, or use ai_query.")
    ask = _asking(arguments, Answer.asked_by(arguments))
    checked: set[Target] = set()

    async def invoke(job: Job, target: Target, row: Row) -> str:
        if target not in checked:
            check_options(arguments, target)
            checked.add(target)
        value = await ask(job, target, row)
        return json_text(floats_of(value) if isinstance(value, bytes) else value)

    return arguments.operation(None, invoke, Invocation(), ("endpoint", "request"), always_per_row=True)


@function(
    constant("endpoint", required=True),
    column("turns", required=True),
    constant("failOnError"),
    constant("modelParameters"),
    *_AGENT_OPTIONS,
    plain_type=_REPLIES.arrow,
)
def ai_conversation(arguments: Arguments) -> Operation:
    target = arguments.target()
    target.require_messages("ai_conversation")
    check_options(arguments, target)

    async def play(job: Job, target: Target, row: Row) -> list[str]:
        if not isinstance(row["turns"], list):
            raise SetupError("The turns of ai_conversation must be an array of strings.")
        if None in row["turns"]:
            raise RowError("One of the turns is NULL.")
        request = dataclasses.replace(build_request(arguments, target, row, ""), messages=[])
        replies: list[str] = []
        async with job.session(request.session_id):
            # A conversation that failed half way goes on in its session, and no turn is played twice.
            request.session_id = (
                request.session_id or job.steps.recall("session") or job.steps.unique_id("session")
            )
            for index, turn in enumerate(row["turns"]):
                request.messages = [*request.messages, user_message(as_text(turn))]

                async def reply(step: str = f"turn {index}") -> str:
                    text = answer_text(await arguments.agents.converse(job, target, request, step))
                    await job.steps.note("session", request.session_id)
                    return text

                replies.append(await job.once(f"reply {index}", reply))
                if target.protocol.keeps_history:
                    request.messages, request.instructions = [], None
                else:
                    request.messages = [*request.messages, {"role": "assistant", "content": replies[-1]}]
        return replies

    return arguments.operation(
        target, play, arguments.values(codec_of(_REPLIES)), ("turns",), always_per_row=True
    )
