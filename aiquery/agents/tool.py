"""A tool, and how one is run: at most once, within bounds, and with its failure as its output."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson

from aiquery.agents.approvals import UsedUp
from aiquery.errors import (
    Abandoned,
    BudgetError,
    JournalError,
    RowError,
    SetupError,
    UnavailableError,
    excerpt,
)
from aiquery.jsontext import Json
from aiquery.protocols.messages import ToolCall
from aiquery.runtime.job import Job

T = TypeVar("T")

MAY_HAVE_RUN = "The tool may have taken effect, so do not call it again."


class ToolFailure(Exception):
    """Its message goes back to the model as it stands."""


class SignInNeeded(RowError):
    """A connector wants its user to open a URL. No model can mend that."""


_NOT_FOR_THE_MODEL = (Abandoned, BudgetError, JournalError, SetupError, SignInNeeded, UnavailableError)


@dataclass(frozen=True)
class Tool:
    declaration: Json
    """The function tool that the model is shown."""
    run: Callable[[Job, str, str], Awaitable[str]] | None
    """From a job, a step and JSON arguments to the output. None for a function that the client runs."""
    server_label: str | None = None
    """Set for a tool that needs approval."""
    is_hosted: bool = False
    """If so, an error that is not for the model, such as refused credentials, means that it has not run."""
    can_rejoin: Callable[[Job, str], bool] = lambda job, step: False
    """Whether `run` would follow the call that a crash cut, and not start another."""

    @property
    def name(self) -> str:
        return str(self.declaration["name"])


def declaration(name: str, description: str | None, parameters: Json) -> Json:
    return {"type": "function", "name": name, "description": description or "", "parameters": parameters}


def read_arguments(arguments: str) -> Json:
    try:
        given = orjson.loads(arguments or "{}")
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        raise ToolFailure(f"bad arguments: they must be a JSON object, not {excerpt(arguments)}")
    return given


async def run_once(job: Job, step: str, tool: Tool, call: ToolCall) -> ToolCall:
    """The call with its output, which is the same however often the row is replayed."""

    async def output() -> str:
        with job.span(call.name, "TOOL", call.arguments) as span:
            try:
                text = await _unless_begun(job, step, tool, call.arguments)
            except _NOT_FOR_THE_MODEL:
                raise
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise  # otherwise the tool itself awaited something that was cancelled
                kind = "" if isinstance(error, ToolFailure | RowError) else f"{type(error).__name__}: "
                text = span.error = _bounded(job, f"Error: {kind}{error}")
            else:
                text = _bounded(job, text)
            span.outputs = text
            return text

    return dataclasses.replace(call, output=await job.once(step, output))


def has_begun(job: Job, step: str) -> bool:
    """Then it is too late to decide on the call."""
    return bool(job.steps.recall(f"{step}/begun/{_start(job, step)}"))


def already_ran(what: str) -> UsedUp:
    return UsedUp(
        f"{what} was approved before, and has run, so it cannot be rejected or changed. "
        "Give the same approval again to get its result."
    )


async def side_by_side(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but an error waits for the others, so that what they did is journalled."""
    results: list[Any] = await asyncio.gather(*work, return_exceptions=True)
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, Abandoned))  # a cause before its effect
    return results


@contextlib.asynccontextmanager
async def time_limit(job: Job) -> AsyncIterator[None]:
    seconds = job.settings.tool_timeout
    try:
        async with asyncio.timeout(seconds) as timeout:
            yield
    except TimeoutError:
        if not timeout.expired():
            raise
        raise ToolFailure(f"timed out after tool_timeout={seconds:g} seconds. {MAY_HAVE_RUN}") from None


async def _unless_begun(job: Job, step: str, tool: Tool, arguments: str) -> str:
    """The journal learns of a start first. A start with no end in it was cut by a crash."""
    assert tool.run
    start = _start(job, step)
    if has_begun(job, step) and not tool.can_rejoin(job, step):
        raise ToolFailure(f"the run was interrupted, and the result is lost. {MAY_HAVE_RUN}")
    await job.steps.note(f"{step}/begun/{start}", True)
    try:
        return await tool.run(job, step, arguments)
    except _NOT_FOR_THE_MODEL:
        if tool.is_hosted:
            await job.steps.note(f"{step}/not taken/{start}", True)
        raise


def _start(job: Job, step: str) -> int:
    return next(start for start in itertools.count() if not job.steps.recall(f"{step}/not taken/{start}"))


def _bounded(job: Job, text: str) -> str:
    limit = job.settings.max_tool_output_chars
    if len(text) > limit:
        text = f"{text[:limit]}\n[The output was cut: these are the first {limit} of {len(text)} characters.]"
    return text.encode(errors="replace").decode()  # JSON cannot carry a lone surrogate
