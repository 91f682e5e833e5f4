"""Python functions as tools. The schema comes from their annotations."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import pydantic
import pydantic_core

from aiquery.agents.tool import Tool, ToolFailure, declaration, time_limit
from aiquery.errors import SetupError, excerpt
from aiquery.protocols.supervisor import FUNCTION_NAME
from aiquery.runtime.job import Job
from aiquery.settings import describe


def python_tools(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(_python_tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise SetupError(f"Two tools are named {tool.name}. Rename one.")
    return tools


def _python_tool(function: Callable[..., Any]) -> Tool:
    name = getattr(function, "__name__", "")
    if not callable(function) or not FUNCTION_NAME.fullmatch(name):
        raise SetupError(
            f"A tool must be a function named with up to 64 ASCII letters, digits and _, not {excerpt(function)}."
        )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise SetupError(f"The tool {name} yields, so a call would not run it. Make it return its result.")
    try:
        signature = inspect.signature(function, eval_str=True)
        model = _arguments_model(name, signature)
        schema = model.model_json_schema()
    except (NameError, ValueError, pydantic.PydanticUserError) as error:
        raise SetupError(f"The tool {name} needs parameters that JSON can carry: {excerpt(error)}") from None

    async def run(job: Job, step: str, arguments: str) -> str:
        try:
            given = model.model_validate_json(arguments or "{}")
        except pydantic.ValidationError as error:
            raise ToolFailure(f"bad arguments: {describe(error).removeprefix('settings: ')}") from None
        bound = signature.bind_partial()
        bound.arguments.update((field.removeprefix("p_"), value) for field, value in given)
        async with time_limit(job):
            if inspect.iscoroutinefunction(function):
                result = await function(*bound.args, **bound.kwargs)
            else:
                result = await in_a_thread(lambda: function(*bound.args, **bound.kwargs))
        return result if isinstance(result, str) else _json(result)

    return Tool(declaration(name, inspect.getdoc(function), schema), run)


async def in_a_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Each call has a thread of its own, so none waits behind a stuck one, and nor does the process's exit."""
    ended: concurrent.futures.Future[tuple[Any, BaseException | None]] = concurrent.futures.Future()
    ended.set_running_or_notify_cancel()

    def work() -> None:
        try:
            ended.set_result((function(*arguments), None))
        except BaseException as error:  # as a value, since a future refuses StopIteration
            ended.set_result((None, error))

    threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    result, error = await asyncio.wrap_future(ended)
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result  # a plain decorator around async code


def _arguments_model(name: str, signature: inspect.Signature) -> type[pydantic.BaseModel]:
    """The fields have a prefix, since pydantic reserves names such as `schema` and `_id`."""
    fields: dict[str, Any] = {
        f"p_{p.name}": (
            Annotated[Any if p.annotation is p.empty else p.annotation, pydantic.Field(alias=p.name)],
            ... if p.default is p.empty else p.default,
        )
        for p in signature.parameters.values()
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }
    return pydantic.create_model(name, __config__={"extra": "forbid"}, **fields)


def _json(result: Any) -> str:
    return pydantic_core.to_json(result, fallback=str, bytes_mode="base64", inf_nan_mode="strings").decode()
