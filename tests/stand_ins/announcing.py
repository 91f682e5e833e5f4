"""Rate limits that a server announces in its headers."""

import asyncio
import datetime
import math
import time

from aiohttp import web

from tests.stand_ins.counting import chat_reply


class Announced:
    """An `answer` with a bucket of `limit` a minute, of which `burst` are left at first.

    If it is not `honest`, it never lets more than `burst` gather, and announces a minute's worth all the same.
    """

    def __init__(self, limit, burst, honest=True, header="x-ratelimit-{}-requests", cost=lambda call: 1):
        self.limit, self.header, self.cost = limit, header, cost
        self.level, self.capacity = burst, limit if honest else burst
        self.refilled = None
        self.refused = 0

    async def after(self, seconds, call):
        """The request counts when it comes, and its answer takes this long."""
        reply = self(call)
        await asyncio.sleep(seconds * (reply.status == 200))
        return reply

    def __call__(self, call):
        now, rate = time.monotonic(), self.limit / 60
        self.level = min(self.capacity, self.level + (now - (self.refilled or now)) * rate)
        self.refilled = now
        is_taken = self.level >= self.cost(call)
        self.level -= self.cost(call) * is_taken
        self.refused += not is_taken
        used = self.capacity - self.level
        reset = f"{used / rate // 60:.0f}m{used / rate % 60:.3f}s"
        if self.header.startswith("anthropic"):
            full = datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=math.ceil(used / rate))
            reset = full.strftime("%Y-%m-%dT%H:%M:%SZ")
        told = {"limit": self.limit, "remaining": int(self.limit - used), "reset": reset}
        headers = {self.header.format(name): str(value) for name, value in told.items()}
        body = chat_reply("Yes") if is_taken else {"error": {"message": "Rate limit reached."}}
        return web.json_response(body, status=200 if is_taken else 429, headers=headers)
