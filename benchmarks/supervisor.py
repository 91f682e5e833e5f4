"""What the agent loop adds to a turn, and how many runs the server holds at once.

Run `python -m benchmarks.supervisor`. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import aiohttp
import duckdb
import numpy as np
import psutil

import aiquery
from tests.server.program import ServeProgram
from tests.stand_ins.counting import CountingServer
from tests.stand_ins.scripted import hosted, script, scripted
from tests.stand_ins.shop import Shop

TARGET_MILLISECONDS_A_TURN = 5
TARGET_RUNS_AT_ONCE = 200
TURNS = 5
SLOW_TURN_SECONDS = 2


def add(a: int, b: int) -> int:
    return a + b


def peers(pipe: Connection) -> None:
    """The model and the MCP server have a process of their own, so that their work is not counted as ours."""
    with CountingServer() as model, Shop().over_http() as shop:
        model.answer = scripted
        model.delay = lambda call: SLOW_TURN_SECONDS if call.body["model"] == "slow" else 0
        pipe.send((model.url, shop.url))
        while pipe.recv():
            pipe.send(model.peak)
            model.peak = 0


async def bare_loop(url: str, question: str, rows: int) -> None:
    """The least that any loop does: no limits, journal, checks or spans."""
    async with aiohttp.ClientSession() as session:
        for _ in range(rows):
            messages: list[Any] = [{"role": "user", "content": question}]
            while messages[-1]["role"] != "assistant":
                async with session.post(url, json={"model": "fast", "messages": messages}) as reply:
                    messages.append((await reply.json())["choices"][0]["message"])
                for call in messages[-1].get("tool_calls", ()):
                    call["id"] += str(len(messages))  # the scripted model repeats its ids
                    output = add(**json.loads(call["function"]["arguments"]))
                    messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(output)})


def seconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and of this process's CPU. Only the second holds on a busy machine."""
    clock, processor = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - clock, time.process_time() - processor


def added_to_a_turn(model_url: str, folder: Path, rows: int, rounds: int) -> float:
    """Rows go one at a time, so that no row's wait hides another's work."""
    question = script(*[[("add", {"a": turn, "b": 1})] for turn in range(TURNS - 1)])
    endpoints = {"model": {"url": model_url, "protocol": "chat", "model": "fast"}}
    query = f"""SELECT ai_query('supervisor/model', '{question}', tools => '["add"]', sessionId => 'one')
        FROM range({rows})"""

    def ours(connection: duckdb.DuckDBPyConnection) -> None:
        assert connection.sql(query).fetchall() == [("1|2|3|4",)] * rows

    loops = {
        "a bare aiohttp loop": lambda: asyncio.run(bare_loop(f"{model_url}/chat/completions", question, rows))
    }
    registrations = []
    for name, destination in (("ai_query", None), ("ai_query, traced", "main.agents.benchmark")):
        connection = duckdb.connect(config={"autoinstall_known_extensions": False})
        places = {"state_dir": folder / "state", "warehouse": folder / "warehouse"}
        registrations.append(
            aiquery.register(
                connection,
                endpoints=endpoints,
                tools=[add],
                trace_destination=destination,
                progress=False,
                **places,
            )
        )
        loops[name] = functools.partial(ours, connection)
    timings = [[seconds(loop) for loop in loops.values()] for _ in range(rounds)]
    for registration in registrations:
        registration.close()

    each = np.median(timings, axis=0) * 1000 / (rows * TURNS)
    print(f"{rows} rows of {TURNS} turns with a Python tool, one at a time; the median of {rounds} rounds")
    for name, (clock, processor), (added, _) in zip(loops, each, each - each[0], strict=True):
        ratio = clock / each[0, 0]
        print(f"  {name:<20}{clock:6.2f} ms a turn ({added:+.2f}, {ratio:.1f}x), {processor:.2f} ms of CPU")
    return float(each[:, 0].max() - each[0, 0])


async def post_runs(url: str, count: int) -> None:
    async def run(session: aiohttp.ClientSession, order: int) -> None:
        tools = [hosted("uc_connection", "shop")]
        body = {"model": "model", "input": script([("refund", {"order": order})]), "tools": tools}
        async with session.post(f"{url}/responses", json=body) as reply:
            assert (await reply.json())["output"][-1]["content"][0]["text"] == f"refunded {order}"

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(run(session, order) for order in range(count)))


def runs_at_once(model_url: str, shop_url: str, pipe: Connection, folder: Path, count: int) -> int:
    config = f"""
        max_concurrency = {count}
        approve = ["refund"]
        endpoints.model = {{ url = "{model_url}", protocol = "chat", model = "slow" }}
        mcp_servers.shop.url = "{shop_url}"
        server.max_runs = {count}
    """
    with ServeProgram(folder, config) as program:
        asyncio.run(post_runs(program.url, 1))  # opens the MCP session
        alone, _ = seconds(lambda: asyncio.run(post_runs(program.url, 1)))
        process = psutil.Process(program.process.pid)
        memory, processor = process.memory_info().rss, sum(process.cpu_times()[:2])
        together, _ = seconds(lambda: asyncio.run(post_runs(program.url, count)))
        memory, processor = process.memory_info().rss - memory, sum(process.cpu_times()[:2]) - processor
    pipe.send(True)
    peak: int = pipe.recv()
    print(f"aiquery serve: runs of two {SLOW_TURN_SECONDS} s turns and an MCP call")
    print(f"  1 run     {alone:6.2f} s")
    print(f"  {count} runs  {together:6.2f} s  ({together / alone:.2f}x), {peak} at the model at once")
    print(
        f"  each took {1000 * processor / count:.1f} ms of the server's CPU and {memory / count / 1024:.0f} KB"
    )
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--runs", type=int, default=TARGET_RUNS_AT_ONCE)
    options = parser.parse_args()
    os.environ.update(DATABRICKS_HOST="http://127.0.0.1:9", DATABRICKS_AUTH_TYPE="pat", AIQUERY_API_KEY="")
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=peers, args=(theirs,), daemon=True)
    process.start()
    model_url, shop_url = pipe.recv()
    with tempfile.TemporaryDirectory() as folder:
        added = added_to_a_turn(model_url, Path(folder), options.rows, options.rounds)
        held = runs_at_once(model_url, shop_url, pipe, Path(folder), options.runs)
    pipe.send(False)
    process.join()
    return int(added >= TARGET_MILLISECONDS_A_TURN or held < TARGET_RUNS_AT_ONCE)


if __name__ == "__main__":
    sys.exit(main())
