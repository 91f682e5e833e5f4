"""Small builders that the protocols share."""

from collections.abc import Callable

import orjson

from aiquery.jsontext import Json
from aiquery.protocols.messages import Request, ToolCall


def merged(base: Json, extra: Json) -> Json:
    """`extra` over `base`, merging objects that both have."""
    if not extra:
        return base
    both = {
        key: merged(base[key], value)
        for key, value in extra.items()
        if isinstance(value, dict) and isinstance(base.get(key), dict)
    }
    return base | extra | both


def body(request: Request, model: str | None, **fields: object) -> Json:
    """The fields that have a value, with the user's parameters and extra body over them."""
    present: Json = {"model": model} if model else {}
    present.update((name, value) for name, value in fields.items() if value is not None)
    present.update(request.parameters)
    return merged(present, request.extra_body)


def with_system_message(request: Request, messages: list[Json]) -> list[Json]:
    if request.instructions is None:
        return messages
    return [{"role": "system", "content": request.instructions}, *messages]


def with_images(request: Request, text_type: str, image_part: Callable[[str], Json]) -> list[Json]:
    """The messages, with the images added to the last one from the user."""
    if not request.images:
        return request.messages
    messages = list(request.messages)
    last = max((i for i, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    content = messages[last].get("content") or []
    parts = [{"type": text_type, "text": content}] if isinstance(content, str) else content
    messages[last] = messages[last] | {"content": [*parts, *map(image_part, request.images)]}
    return messages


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
