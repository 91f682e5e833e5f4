"""What holds for the replies of every protocol, and takes the request to tell."""

import dataclasses

from aiquery.datatypes.reasoning import may_hold_reasoning, without_reasoning
from aiquery.protocols import cut_prompts
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request


def checked(protocol: Protocol) -> Protocol:
    """The protocol, with no reasoning in its answers, and no answer to a prompt that the server cut."""

    async def attempt(exchange: Exchange, request: Request) -> Reply:
        reply = await protocol.attempt(exchange, request)
        if reply.text and may_hold_reasoning(reply.text):
            _set_reasoning_apart(reply, reply.text, request)
        # An agent's usage is that of its own prompts, which need not hold ours.
        if not (reply.problem or exchange.is_agent):
            reply.problem = cut_prompts.prompt_problem(reply, request)
        return reply

    return dataclasses.replace(protocol, attempt=attempt) if protocol.takes == "messages" else protocol


def _set_reasoning_apart(reply: Reply, text: str, request: Request) -> None:
    reply.text = without_reasoning(text, "\n".join(cut_prompts.prompt_texts(request)), request.original)
    reply.reasoning = text.removesuffix(reply.text) or None
