"""Small builders that the protocols share."""

from typing import Any

import orjson

from aiquery.jsontext import Json
from aiquery.protocols.messages import Request, ToolCall

SHORTEST_CACHED_PROMPT = 2000
"""In characters. No server caches fewer than 512 tokens."""


def merged(base: Json, extra: Json) -> Json:
    """`extra` over `base`, merging objects that both have."""
    both = {
        key: merged(base[key], value)
        for key, value in extra.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | extra | both


def body(request: Request, model: str | None, **fields: object) -> Json:
    """The fields that have a value, with the user's parameters and extra body over them."""
    present: Json = {"model": model} if model else {}
    present |= {name: value for name, value in fields.items() if value is not None}
    for own in (request.parameters, request.extra_body):
        present = merged(present, own) if own else present
    return present


def prompt(request: Request, mark: Json | None = None) -> list[Json]:
    """The instructions and the messages. With a `mark`, the part that rows share ends in a text part that has it."""
    system = [] if request.instructions is None else [{"role": "system", "content": request.instructions}]
    messages: list[Json] = system + request.messages
    if mark and request.shared:
        index, length = request.shared
        text = messages[index + len(system)]["content"]
        is_whole = not text[length:].strip() or not text[:length].strip()  # a blank part is refused
        texts = [text] if is_whole else [text[:length], text[length:]]
        split = [
            {"type": "text", "text": texts[0], **mark},
            *({"type": "text", "text": t} for t in texts[1:]),
        ]
        messages[index + len(system)] = messages[index + len(system)] | {"content": split}
    return messages


def parts(content: Any, text_type: str = "text") -> list[Any]:
    if isinstance(content, str) and content:
        return [{"type": text_type, "text": content}]
    return list(content or ())


def chat_part(part: Json | str) -> Json:
    """A part of a message in the chat protocol's form, if it is in that of the Responses API."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return part


def with_files(
    messages: list[Json], files: list[Json], text_type: str = "text", before_the_question: bool = False
) -> list[Json]:
    """The messages, with these parts added to the last one from the user."""
    if not files:
        return messages
    messages = list(messages)
    last = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    content = parts(messages[last].get("content"), text_type)
    place = max(0, len(content) - before_the_question)
    messages[last] = messages[last] | {"content": [*content[:place], *files, *content[place:]]}
    return messages


def is_pdf(data_url: str) -> bool:
    return data_url.startswith("data:application/pdf")


def agent_context(request: Request) -> Json | None:
    context = {"conversation_id": request.session_id, "user_id": request.actor}
    return {name: value for name, value in context.items() if value is not None} or None


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def function_call(call: ToolCall) -> Json:
    """Servers refuse a history whose arguments are no JSON object, even though their model wrote them."""
    try:
        is_object = isinstance(orjson.loads(call.arguments), dict)
    except orjson.JSONDecodeError:
        is_object = False
    return {"name": call.name, "arguments": call.arguments if is_object else "{}"}
