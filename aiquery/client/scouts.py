"""One request goes ahead of the others like it: to fill the server's prompt cache, or to find out what it takes."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Hashable

from aiquery.jsontext import json_text
from aiquery.protocols.messages import Request
from aiquery.protocols.writing import SHORTEST_CACHED_PROMPT

SECONDS_FOR_A_REFUSAL = 0.25
SECONDS_FOR_A_SHORT_ANSWER = 2.0
SECONDS_FOR_AN_ANSWER = 30.0

_PROMPTS_KEPT = 64
_LONGEST_SHARED_PART = 2**20
# Caches keep an entry for five minutes at least.
_CACHE_SECONDS = 240
# Rows often start alike by chance, so the shared part ends with a line if that loses no more than this.
_MOST_CHARACTERS_LOST = 200


class Scout:
    def __init__(self) -> None:
        self._back: asyncio.Future[None] | None = None
        self._deadline = 0.0

    @contextlib.asynccontextmanager
    async def ahead(self, seconds: float) -> AsyncIterator[None]:
        """The first to enter goes at once. The others wait until it has left, or for this long since it entered."""
        if self._back is None:
            self._back, self._deadline = (
                asyncio.get_running_loop().create_future(),
                time.monotonic() + seconds,
            )
            try:
                yield
            finally:
                self._back.set_result(None)
            return
        if not self._back.done():
            await asyncio.wait([self._back], timeout=max(0, self._deadline - time.monotonic()))
        yield

    @property
    def is_back(self) -> bool:
        return self._back is not None and self._back.done()


@dataclasses.dataclass
class _Start:
    text: str
    """What all prompts that start this way have had in common."""
    used: float
    is_shared: bool = False
    scout: Scout = dataclasses.field(default_factory=Scout)


class SharedParts:
    """Finds the start that a long prompt shares with others, whether it is `instructions` or was pasted in front."""

    def __init__(self) -> None:
        self._starts: OrderedDict[Hashable, _Start] = OrderedDict()

    async def marked(self, request: Request) -> tuple[Request, Scout | None]:
        """The request with its `shared` part, and the scout for the prompts that have this part."""
        texts = [json_text(request.tools) if request.tools else "", request.instructions or ""]
        for message in request.messages:
            if not isinstance(message.get("content"), str):
                break
            texts.append(message["content"])
        if sum(map(len, texts)) < SHORTEST_CACHED_PROMPT:
            return request, None
        start = self._note("".join(text.replace("\0", " ") + "\0" for text in texts)[:_LONGEST_SHARED_PART])
        await asyncio.sleep(0)  # the rows that started with this one show their prompts
        if not start.is_shared:
            return request, None
        *whole, rest = start.text[: _end_of_a_line(start.text)].split("\0")
        last = len(whole) - (not rest)
        shared = (last - 2, len(rest) or len(texts[last])) if last and texts[last] else None
        return dataclasses.replace(request, shared=shared), start.scout

    def _note(self, prompt: str) -> _Start:
        key, now = prompt[:SHORTEST_CACHED_PROMPT], time.monotonic()
        if start := self._starts.pop(key, None):
            start.is_shared = True
            if not prompt.startswith(start.text):
                start.text = os.path.commonprefix([start.text, prompt])  # noqa: RUF071
            if now - start.used > _CACHE_SECONDS:
                start.scout = Scout()
        start = self._starts[key] = start or _Start(prompt, now)
        start.used = now
        if len(self._starts) > _PROMPTS_KEPT:
            self._starts.popitem(last=False)
        return start


def _end_of_a_line(text: str) -> int:
    """Or else of a word."""
    earliest = len(text) - _MOST_CHARACTERS_LOST
    line = max(text.rfind("\0", earliest), text.rfind("\n", earliest))
    return (line + 1) or (text.rfind(" ", earliest) + 1) or earliest
