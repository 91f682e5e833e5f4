"""`app` and `knowledge_assistant`: other agents as tools, called under their own endpoint's limits."""

from urllib.parse import quote

from aiquery.agents.tool import Tool, ToolFailure, declaration, read_arguments
from aiquery.agents.toolbox import Toolbox
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.protocols.messages import Request
from aiquery.protocols.reading import answer_text
from aiquery.protocols.supervisor import Hosted
from aiquery.protocols.writing import user_message
from aiquery.runtime.job import Job
from aiquery.runtime.outcome import Paused

_PARAMETERS = {
    "type": "object",
    "properties": {"request": {"type": "string", "description": "The whole question or task."}},
    "required": ["request"],
    "additionalProperties": False,
}


async def sub_agent(toolbox: Toolbox, source: Hosted) -> Tool:
    target = await toolbox.services.client.catalog.resolve(await _endpoint_name(toolbox, source))
    target.require_messages(f"The tool {source}")

    async def run(job: Job, step: str, arguments: str) -> str:
        text = read_arguments(arguments).get("request")
        if not isinstance(text, str) or not text:
            raise ToolFailure("bad arguments: `request` must be a string.")
        with job.span(target.name, "AGENT", text) as span:
            try:
                reply = await toolbox.converse(job, target, Request([user_message(text)]), step)
            except Paused:
                raise ToolFailure("the agent stopped to wait for an approval, which nobody gave.") from None
            span.reply = None if reply.agent_trace else reply  # its own spans have the tokens
            span.outputs = answer = answer_text(reply)
        return answer

    def can_rejoin(job: Job, step: str) -> bool:
        """The id of a durable or background run is in the journal, and no later turn was sent."""
        return job.steps.server_id(f"{step}/0") is not None and job.steps.recall(f"{step}/0") is None

    return Tool(declaration(source.key, None, _PARAMETERS), run, can_rejoin=can_rejoin)


async def _endpoint_name(toolbox: Toolbox, source: Hosted) -> str:
    if source.key in toolbox.settings.endpoints:
        return source.key
    if source.type == "app":
        return f"apps/{source.key}"
    try:
        found = await toolbox.services.client.catalog.describe(
            "/api/2.1/knowledge-assistants/" + quote(source.key, safe="")
        )
    except RowError as error:
        raise SetupError(f"Cannot look up the knowledge assistant '{excerpt(source.key)}'. {error}") from None
    if not found.get("endpoint_name"):
        raise SetupError(f"The knowledge assistant '{excerpt(source.key)}' has no serving endpoint yet.")
    return str(found["endpoint_name"])
