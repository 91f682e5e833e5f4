"""The loop that we run over a model, as the Supervisor API does."""

import dataclasses
from collections.abc import Callable, Sequence

from aiquery.agents import approvals
from aiquery.agents.history import History, approval_id, mark_of, read_history, unmarked
from aiquery.agents.loop import AgentLoop, tool_step
from aiquery.agents.tool import Tool, ToolFailure, already_ran, has_begun, side_by_side
from aiquery.agents.toolbox import Toolbox
from aiquery.datatypes import parse_response_format
from aiquery.datatypes.reasoning import without_reasoning
from aiquery.endpoints.target import Target
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.jsontext import Json, json_text
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.runtime.job import Job

_ABOUT_TOOLS = ("tool_choice", "parallel_tool_calls")


class OwnLoop(AgentLoop):
    """One response. Its items go to `emit` as they come, in the Responses API's form."""

    _DECISION_STEP = "may"

    def __init__(
        self,
        job: Job,
        toolbox: Toolbox,
        tools: dict[str, Tool],
        model: Target,
        step: str,
        emit: Callable[[Json], None],
    ) -> None:
        super().__init__(job, toolbox, model)
        assert model.protocol.dialect, "the catalog has checked that"
        self._dialect = model.protocol.dialect
        self._tools, self._step, self._emit = tools, step, emit
        self._replayed: list[Reply] = []
        self._call_ids: set[str | None] = set()
        self._mark = ""
        self._items: list[Json] = []
        self._format: Json | None = None
        self._misses_its_type = False

    def tokens_used(self) -> Json:
        """The job's, and those of the turns that came from the journal."""
        return {
            name: sum(getattr(spender, name) or 0 for spender in (self._job, *self._replayed))
            for name in ("input_tokens", "output_tokens")
        }

    async def run(self, request: Request) -> None:
        """Ends with an answer, or with calls that the client has to run or approve."""
        if "tools" in request.extra_body or "tools" in request.parameters:
            raise SetupError("The agent loop takes its tools from the argument `tools`. Name them there.")
        history = read_history(request.messages)
        self._check_decided([call for call, _ in history.decided], request)
        if history.decided and not self._job.steps.has_any_below(self._step):
            async with approvals.journalled_under(
                self._job, history.pause or self._content_of_pause(request)
            ):
                await self._use_decisions(request, history)
        else:
            steps = [tool_step(f"{self._step}/decided", number) for number in range(len(history.decided))]
            await self._go_on(request, history, steps)

    def _content_of_pause(self, request: Request) -> list[object]:
        """For approval ids that hold no pause's id: those of 0.2.0, and a client's own."""
        messages = [item for item in request.messages if item.get("type") != "mcp_approval_response"]
        while messages[-1].get("type") != "mcp_approval_request":
            messages.pop()
        return [self._target.identity, messages, request.session_id, self._job.row.get("rowKey")]

    async def _use_decisions(self, request: Request, history: History) -> None:
        """An approved call has one result, whatever request brings it. The same request has one response."""
        job = self._job
        asked = [request.messages, request.instructions, request.files, request.response_format]
        options = [self._target.identity, request.parameters, request.extra_body, sorted(self._tools)]
        self._step = approvals.digest([asked, options])
        steps = [await self._step_of_decided(call, approved) for call, approved in history.decided]
        if stored := job.steps.recall(self._step):
            self._replayed.append(Reply.from_json(stored))
            for item in stored["raw"]:
                self._emit(item)
            return
        await self._go_on(request, history, steps)
        if not self._misses_its_type:  # then the model may be asked again
            await job.keep(self._step, Reply(self._items, **self.tokens_used()))

    async def _step_of_decided(self, call: ToolCall, approved: bool) -> str:
        job, step = self._job, f"call {call.id}"
        wanted = approvals.digest([call.name, call.arguments])
        if has_begun(job, step):
            if not approved or job.steps.recall(f"{step}/is") != wanted:
                raise already_ran(f"The call to {excerpt(call.name)}")
        elif call.name not in self._tools:
            return f"{self._step}/{step}"  # it cannot run in this request, so its approval is not used up
        elif approved:
            await job.steps.note(f"{step}/is", wanted)
        return step

    async def _go_on(self, request: Request, history: History, decided_steps: list[str]) -> None:
        self._format = request.response_format
        first = dataclasses.replace(
            request,
            messages=await self._catch_up(history, decided_steps),
            tools=[self._dialect.tool(tool.declaration) for tool in self._tools.values()],
            # Many servers refuse a format beside tools, and others then let the model call none.
            response_format=None if self._tools else self._format,
            session_id=None,
            decided=(),
        )
        await self._turns(self._step, first)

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

    async def _ask(self, step: str, request: Request) -> Reply | None:
        reply = await self._ask_model(step, request)
        if any(call.output is None for call in reply.tool_calls):
            return reply
        if self._tools and self._format and not _fits(reply, self._format):
            await self._job.keep(step, reply)
            reply = await self._ask_model(f"{step}/typed", _for_the_type(request, self._format))
        self._answer(step, reply)
        self._misses_its_type = self._format is not None and not _fits(reply, self._format)
        return None

    async def _ask_model(self, step: str, request: Request) -> Reply:
        job = self._job
        if job.steps.recall(step):
            self._replayed.append(await job.ask(step, self._target, request))
            return self._replayed[-1]
        with job.span(self._target.name, "CHAT_MODEL", {"messages": request.messages}) as span:
            job.reply = None
            try:
                reply = await job.ask(step, self._target, request)
            finally:
                span.reply = job.reply  # a cut-off answer has used tokens too
            span.outputs = reply.raw
        if reply.approvals:
            raise RowError(f"'{self._target.name}' asks for an approval itself. Call it without supervisor/.")
        return reply

    async def _act(self, step: str, request: Request, reply: Reply, is_last: bool) -> Request | None:
        calls = [self._with_own_id(step, call) for call in reply.tool_calls if call.output is None]
        if remark := without_reasoning(self._dialect.remark(reply)):
            self._say(step, remark)
        if is_last and all(self._tool(call).run for call in calls):
            return request
        decided = [(call, await self._decide(step, number, call)) for number, call in enumerate(calls)]
        await self._run_calls([tool_step(step, number) for number in range(len(calls))], decided)
        for call, decision in decided:
            if decision is None:
                pause = self._job.steps.unique_id(f"pause {step}").replace("-", "")
                self._item("mcp_approval_request", approval_id(call, pause, self._mark), name=call.name,
                           arguments=call.arguments, server_label=self._tool(call).server_label)  # fmt: skip
        if any(call.output is None for call in calls):
            return None
        return dataclasses.replace(request, messages=request.messages + self._dialect.turn(calls, reply))

    async def _decide(self, step: str, number: int, call: ToolCall) -> bool | None:
        """Nobody is asked about a function that the client runs, or a tool that does not exist."""
        tool = self._tools.get(call.name)
        return not (tool and tool.run) or await self._may_run(step, number, call, bool(tool.server_label))

    async def _run_calls(self, steps: list[str], decided: Sequence[tuple[ToolCall, bool | None]]) -> None:
        async def finish(number: int, call: ToolCall, approved: bool) -> None:
            ended = await self._finish(steps[number], call, approved)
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
        return f"{prefix}_{self._job.steps.unique_id(f'{prefix} {self._step} {what}').replace('-', '')}"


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
