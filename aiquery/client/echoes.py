"""Takes our secrets out of a reply. Gateways and agents may repeat the headers that they were called with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from aiquery.http.redaction import hide_keys
from aiquery.jsontext import decode, json_text, to_json
from aiquery.protocols.messages import Reply


def redact_reports(reply: Reply, redact: Callable[[str], str]) -> None:
    """A failure and an agent's own trace are no answer, so every declared header goes."""
    if reply.agent_trace:
        _redact_within(reply.agent_trace, redact)  # in place, since `raw` holds the same object
    if reply.problem:
        reply.problem = redact(reply.problem)
        reply.raw = redact(json_text(reply.raw))


def without_keys(reply: Reply, *sent: Mapping[str, str]) -> Reply:
    """One search of the whole reply, which also finds a key that came in pieces, in a stream."""
    vectors = reply.predictions if reply.predictions and isinstance(reply.predictions[0], bytes) else None
    text = to_json(dataclasses.replace(reply, predictions=None) if vectors else reply).decode()
    if (hidden := hide_keys(text, *sent)) == text:
        return reply
    reply = Reply.from_json(decode(hidden))
    reply.predictions = vectors or reply.predictions
    return reply


def _redact_within(value: Any, redact: Callable[[str], str]) -> None:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            value[key] = redact(item)
        elif isinstance(item, dict | list):
            _redact_within(item, redact)
