"""A run as the Responses API's stream of events."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Iterator

import orjson

from aiquery.jsontext import Json
from aiquery.server.run import ServedRun

# Proxies cut a stream that stays silent for long.
_PING_SECONDS = 15
_PING = b": ping\n\n"


async def events(run: ServedRun) -> AsyncIterator[bytes]:
    """Server-sent events. All that are ready come as one piece, since each piece costs a system call."""
    numbers = itertools.count()

    def event(kind: str, fields: Json) -> bytes:
        frame = {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}
        return b"event: response.%b\ndata: %b\n\n" % (kind.encode(), orjson.dumps(frame))

    unstarted: Json = run.response | {"status": "in_progress", "output": [], "error": None, "usage": None}
    ready = [event(kind, {"response": unstarted}) for kind in ("created", "in_progress")]
    sent = 0
    while True:
        run.changed.clear()
        for item in run.response["output"][sent:]:
            ready += (event(kind, {"output_index": sent, **fields}) for kind, fields in _item_events(item))
            sent += 1
        if run.task.done():
            break
        yield b"".join(ready) or _PING
        ready.clear()
        ping = asyncio.get_running_loop().call_later(_PING_SECONDS, run.changed.set)
        await run.changed.wait()
        ping.cancel()
    ending = "completed" if run.response["status"] == "completed" else "failed"
    yield b"".join([*ready, event(ending, {"response": run.response})])


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    """A turn reaches us whole, so its text is one delta."""
    place = {"item_id": item["id"]}
    if item["type"] == "message":
        [part] = item["content"]
        place |= {"content_index": 0}
        yield "output_item.added", {"item": item | {"content": [], "status": "in_progress"}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield "output_text.delta", place | {"delta": part["text"], "logprobs": []}
        yield "output_text.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    elif item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        yield "output_item.added", {"item": item}
    yield "output_item.done", {"item": item}
