"""The agent loop: ask the model, run the tools that it calls, and ask again until it answers."""

import dataclasses
from collections.abc import Callable, Sequence

from aiquery.agents.dialects import DIALECTS
from aiquery.agents.history import History, approval_id, mark_of, read_history, unmarked
from aiquery.agents.tool import (
    Tool,
    ToolFailure,
    already_ran,
    has_begun,
    rejected,
    run_once,
    side_by_side,
)
from aiquery.datatypes import parse_response_format
from aiquery.datatypes.reasoning import without_reasoning
from aiquery.endpoints.target import Target
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.functions.tools import Toolbox
from aiquery.jsontext import Json, json_text
from aiquery.protocols.base import Reply, Request, ToolCall
from aiquery.runtime import approvals
from aiquery.runtime.job import Job

_ABOUT_TOOLS = ("tool_choice", "parallel_tool_calls")


def out_of_turns(job: Job) -> RowError:
    return RowError(f"No answer after max_turns={job.services.settings.max_turns} turns. Raise that setting.")


def tokens_used(job: Job, replayed: list[Reply]) -> Json:
    return {
        name: sum(getattr(spender, name) or 0 for spender in (job, *replayed))
        for name in ("input_tokens", "output_tokens")
    }


class AgentLoop:
    """One response. Its items go to `emit` as they come, in the Responses API's form.

    Every step is journalled under `step`, so a replay makes the same items without a request or a tool run.
    """

    def __init__(
        self,
        job: Job,
        toolbox: Toolbox,
        model: Target,
        tools: dict[str, Tool],
        step: str,
        emit: Callable[[Json], None],
    ) -> None:
        self.replayed: list[Reply] = []
        """The turns that came from the journal. The job's usage lacks them."""
        self._job = job
        self._toolbox = toolbox
        self._model = model
        self._dialect = DIALECTS[model.protocol_name]
        self._tools = tools
        self._step = step
        self._emit = emit
        self._call_ids: set[str | None] = set()
        self._mark = ""
        self._items: list[Json] = []

    async def run(self, request: Request) -> None:
        """Ends with an answer, or with calls that the client has to run or approve."""
        if "tools" in request.extra_body or "tools" in request.parameters:
            raise SetupError("The agent loop takes its tools from the argument `tools`. Name them there.")
        history = read_history(request.messages)
        self._check_decided([call for call, _ in history.decided], request)
        if history.decided and not self._job.has_steps(self._step):
            async with approvals.journalled_under(
                self._job, history.pause or self._content_of_pause(request)
            ):
                await self._use_decisions(request, history)
        else:
            steps = [f"{self._step}/decided/tool/{number}" for number in range(len(history.decided))]
            await self._turns(request, history, steps)

    def _content_of_pause(self, request: Request) -> list[object]:
        """For approval ids that hold no pause's id: those of 0.2.0, and a client's own."""
        messages = [item for item in request.messages if item.get("type") != "mcp_approval_response"]
        while messages[-1].get("type") != "mcp_approval_request":
            messages.pop()
        return [self._model.identity, messages, request.session_id, self._job.call.row.get("rowKey")]

    async def _use_decisions(self, request: Request, history: History) -> None:
        """An approved call has one result, whatever request brings it. The same request has one response."""
        job = self._job
        asked = [request.messages, request.instructions, request.images, request.response_format]
        options = [self._model.identity, request.parameters, request.extra_body, sorted(self._tools)]
        self._step = approvals.digest([asked, options])
        steps = [await self._step_of_decided(call, approved) for call, approved in history.decided]
        if stored := job.recall(self._step):
            self.replayed.append(Reply.from_json(stored))
            for item in stored["raw"]:
                self._emit(item)
        elif await self._turns(request, history, steps):
            await job.keep(self._step, Reply(self._items, **tokens_used(job, self.replayed)))

    async def _step_of_decided(self, call: ToolCall, approved: bool) -> str:
        job, step = self._job, f"call {call.id}"
        wanted = approvals.digest([call.name, call.arguments])
        if has_begun(job, step):
            if not approved or job.recall(f"{step}/is") != wanted:
                raise already_ran(f"The call to {excerpt(call.name)}")
        elif call.name not in self._tools:
            return f"{self._step}/{step}"  # it cannot run in this request, so its approval is not used up
        elif approved:
            await job.note(f"{step}/is", wanted)
        return step

    async def _turns(self, request: Request, history: History, decided_steps: list[str]) -> bool:
        """Whether the end is final. An answer that misses its type is not: the model may be asked again."""
        job = self._job
        asking = dataclasses.replace(
            request,
            messages=await self._catch_up(history, decided_steps),
            tools=[self._dialect.tool(tool.declaration) for tool in self._tools.values()],
            # Many servers refuse a format beside tools, and others then let the model call none.
            response_format=None if self._tools else request.response_format,
            session_id=None,
            decided=(),
        )
        max_turns = job.services.settings.max_turns
        for turn in range(max_turns):
            step = f"{self._step}/{turn}"
            reply = await self._ask(step, asking)
            calls = [self._with_own_id(step, call) for call in reply.tool_calls if call.output is None]
            if not calls:
                if self._tools and request.response_format and not _fits(reply, request.response_format):
                    await job.keep(step, reply)
                    reply = await self._ask(f"{step}/typed", _for_the_type(asking, request.response_format))
                self._answer(step, reply)
                return not request.response_format or _fits(reply, request.response_format)
            await job.keep(step, reply)
            if remark := without_reasoning(self._dialect.remark(reply)):
                self._say(step, remark)
            if turn + 1 == max_turns and all(self._tool(call).run for call in calls):
                break  # no turn is left to read their outputs
            if not await self._run_turn(step, calls):
                return True
            asking = dataclasses.replace(asking, messages=asking.messages + self._dialect.turn(calls, reply))
        raise out_of_turns(job)

    async def _catch_up(self, history: History, steps: list[str]) -> list[Json]:
        """The input as the model's messages, once the calls that it approves have run."""
        self._call_ids = {unmarked(call).id for call in history.calls}
        if history.decided:
            self._mark = mark_of(history.decided[0][0])
            self._job.begin()
            await self._run_calls(steps, history.decided)
        messages: list[Json] = []
        for entry in history.entries:
            if isinstance(entry, list):
                messages += self._dialect.turn(list(map(unmarked, entry)))
            else:
                messages.append(self._dialect.message(entry))
        return messages

    def _check_decided(self, calls: list[ToolCall], request: Request) -> None:
        """A row's messages are data. Only the caller can decide, and `request.decided` is what it did."""
        by_the_caller = {call.id for call in request.decided}
        for call in calls:
            if call.id not in by_the_caller:
                raise RowError(
                    f"The request's messages decide on a call to {excerpt(call.name)}. Only resume => can do that."
                )
            if not self._tool(call).run:
                raise RowError(
                    f"{excerpt(call.name)} is a function tool, so it needs a function_call_output, not an approval."
                )

    async def _ask(self, step: str, request: Request) -> Reply:
        job = self._job
        if job.recall(step):
            self.replayed.append(await job.ask(step, self._model, request))
            return self.replayed[-1]
        with job.span(self._model.name, "CHAT_MODEL", {"messages": request.messages}) as span:
            job.reply = None
            try:
                reply = await job.ask(step, self._model, request)
            finally:
                span.reply = job.reply  # a cut-off answer has used tokens too
            span.outputs = reply.raw
        if reply.approvals:
            raise RowError(f"'{self._model.name}' asks for an approval itself. Call it without supervisor/.")
        return reply

    async def _run_turn(self, step: str, calls: list[ToolCall]) -> bool:
        """Whether all calls now have their output."""
        job = self._job
        steps = [f"{step}/tool/{number}" for number in range(len(calls))]
        decided: list[tuple[ToolCall, bool | None]] = []
        for number, call in enumerate(calls):
            tool = self._tools.get(call.name)
            if tool and tool.run and not has_begun(job, steps[number]):
                default = None if tool.server_label else True
                decided.append((call, await self._toolbox.decide(job, f"{step}/may/{number}", call, default)))
            else:
                decided.append((call, True))
        await self._run_calls(steps, decided)
        for call, decision in decided:
            if decision is None:
                pause = job.unique_id(f"pause {step}").replace("-", "")
                self._item("mcp_approval_request", approval_id(call, pause, self._mark), name=call.name,
                           arguments=call.arguments, server_label=self._tool(call).server_label)  # fmt: skip
        return all(call.output is not None for call in calls)

    async def _run_calls(self, steps: list[str], decided: Sequence[tuple[ToolCall, bool | None]]) -> None:
        async def finish(number: int, call: ToolCall, approved: bool) -> None:
            ended = (
                await run_once(self._job, steps[number], self._tool(call), call)
                if approved
                else rejected(call)
            )
            call.output = ended.output
            self._item("function_call_output", self._id("fco", call.id), call_id=call.id, output=call.output)

        work = []
        for number, (call, decision) in enumerate(decided):
            if decision is not None:
                is_ours = self._tool(call).run is not None
                self._item("function_call", self._id("fc", call.id), name=call.name, arguments=call.arguments,
                           call_id=call.id if is_ours else f"{call.id}{self._mark}")  # fmt: skip
                if is_ours:
                    work.append(finish(number, call, decision))
        await side_by_side(work)

    def _tool(self, call: ToolCall) -> Tool:
        async def refuse(job: Job, step: str, arguments: str) -> str:
            raise ToolFailure(
                f"there is no tool named {excerpt(call.name)}. The tools are: {', '.join(self._tools) or 'none'}."
            )

        return self._tools.get(call.name) or Tool({}, refuse)

    def _with_own_id(self, step: str, call: ToolCall) -> ToolCall:
        """Some models give no ids, or the same ones in every turn."""
        is_new = call.id and call.id not in self._call_ids
        call_id = call.id if is_new else self._id("call", f"{step} {len(self._call_ids)}")
        self._call_ids.add(call_id)
        return dataclasses.replace(call, id=call_id)

    def _answer(self, step: str, reply: Reply) -> None:
        if reply.reasoning:
            content = [{"type": "reasoning_text", "text": reply.reasoning}]
            self._item("reasoning", self._id("rs", step), summary=[], content=content)
        if not reply.text or reply.text.isspace():
            raise RowError("The model's answer is empty.")
        self._say(step, reply.text)

    def _say(self, step: str, text: str) -> None:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        self._item("message", self._id("msg", step), role="assistant", content=content)

    def _item(self, kind: str, item_id: str | None, **fields: object) -> None:
        self._items.append({"type": kind, "id": item_id, **fields, "status": "completed"})
        self._emit(self._items[-1])

    def _id(self, prefix: str, what: str | None) -> str:
        return f"{prefix}_{self._job.unique_id(f'{prefix} {self._step} {what}').replace('-', '')}"


def _fits(reply: Reply, response_format: Json) -> bool:
    try:
        parse_response_format(json_text(response_format)).read(reply.text or "")
    except (RowError, SetupError):
        return False
    return True


def _for_the_type(request: Request, response_format: Json) -> Request:
    """The same turn again, with the format in place of the tools."""
    parameters, extra_body = (
        {name: value for name, value in fields.items() if name not in _ABOUT_TOOLS}
        for fields in (request.parameters, request.extra_body)
    )
    return dataclasses.replace(
        request, tools=[], response_format=response_format, parameters=parameters, extra_body=extra_body
    )
