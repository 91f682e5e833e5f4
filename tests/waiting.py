"""Waits for what another thread or process does."""

import asyncio
import threading
import time

from tests.stand_ins.scripted import scripted


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def finished(client, response):
    until(lambda: client.responses.retrieve(response.id).status not in {"queued", "in_progress"})
    return client.responses.retrieve(response.id)


def hold(server, when=lambda call: True):
    """The server keeps these answers back until the event is set."""
    released = threading.Event()

    async def answer(call):
        while when(call) and not released.is_set():
            await asyncio.sleep(0.01)
        return scripted(call)

    server.answer = answer
    return released
