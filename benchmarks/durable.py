"""1,000 rows of a durable agent that takes 100 ms, 100 at a time, against the stand-in server.

Run `python -m benchmarks.durable`. It exits with 1 if the default mode misses its target.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import aiohttp
import duckdb

import aiquery
from tests.stand_ins.durable import DurableServer

ROWS, LIMIT, AGENT_SECONDS = 1000, 100, 0.1
TARGET_SECONDS = 2.5
BARE, DEFAULT = "a bare aiohttp loop", "stream (the default)"


def serve(pipe: Connection, cut_share: float) -> None:
    with DurableServer(delay=AGENT_SECONDS, cut_share=cut_share) as server:
        pipe.send(server.url)
        pipe.recv()
        pipe.send((len(server.runs), server.peak))


@contextlib.contextmanager
def fresh_server(cut_share: float) -> Iterator[str]:
    """In its own process, so that its work is not counted as ours. It has to see one run a row."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, cut_share), daemon=True)
    process.start()
    yield pipe.recv()
    pipe.send("stop")
    runs, peak = pipe.recv()
    process.join()
    assert runs == ROWS and peak <= LIMIT, f"{runs} runs, {peak} at once"


async def bare_loop(url: str) -> list[str]:
    """The least that any client does: no journal, retries or checks."""
    slots = asyncio.Semaphore(LIMIT)

    async def invoke(session: aiohttp.ClientSession, row: int) -> str:
        id_ = str(uuid.uuid4())
        body = {
            "id": id_,
            "session_id": id_,
            "input": [{"role": "user", "content": str(row)}],
            "stream": True,
        }
        async with slots:
            async with session.post(
                f"{url}/api/invocations", json=body, headers={"X-Routing-Key": id_}
            ) as events:
                await events.read()
            async with session.get(f"{url}/api/invocations/{id_}", headers={"X-Routing-Key": id_}) as reply:
                return str((await reply.json())["output"]["output"][-1]["content"])

    async with aiohttp.ClientSession() as session:
        return await asyncio.gather(*(invoke(session, row) for row in range(ROWS)))


def timed(answer: Callable[[], list[str]]) -> tuple[float, float]:
    """Seconds on the clock, and of this process's CPU."""
    clock, processor = time.perf_counter(), time.process_time()
    answers = answer()
    seconds = time.perf_counter() - clock, time.process_time() - processor
    assert answers == [f"echo: {row}" for row in range(ROWS)]
    return seconds


def measure(mode: str | None, cut_share: float) -> tuple[float, float]:
    with fresh_server(cut_share) as url, tempfile.TemporaryDirectory() as folder:
        if mode is None:
            return timed(lambda: asyncio.run(bare_loop(url)))
        con = duckdb.connect(config={"autoinstall_known_extensions": False})
        endpoints = {"agent": {"url": url, "protocol": "invocations", "mode": mode}}
        query = f"SELECT ai_query('agent', i) FROM range({ROWS}) t(i)"
        with aiquery.register(
            con, endpoints=endpoints, max_concurrency=LIMIT, state_dir=folder, progress=False
        ):
            return timed(lambda: [answer for (answer,) in con.sql(query).fetchall()])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    os.environ.update(DATABRICKS_HOST="http://127.0.0.1:9", DATABRICKS_AUTH_TYPE="pat")
    cases: dict[str, Any] = {
        BARE: (None, 0),
        DEFAULT: ("stream", 0),
        "background": ("background", 0),
        "sync": ("sync", 0),
        "stream, 20% cut": ("stream", 0.2),
    }
    first, _ = measure(*cases[DEFAULT])
    print(f"The process's first query, which also loads libraries, took {first:.2f} s")
    timings = [{name: measure(*case) for name, case in cases.items()} for _ in range(rounds)]
    clock, processor = (
        {name: statistics.median(t[name][i] for t in timings) for name in cases} for i in (0, 1)
    )
    print(f"{ROWS} rows of {AGENT_SECONDS} s, {LIMIT} at a time; the median of {rounds} rounds")
    for name in cases:
        ratio = clock[name] / clock[BARE]
        print(f"  {name:<22}{clock[name]:6.2f} s ({ratio:.2f}x), {processor[name]:.2f} s of CPU")
    return int(clock[DEFAULT] >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
