"""`aiquery serve` in each mode, on small and large inputs, over a model that answers at once.

Run `python -m benchmarks.serving`. Each line is also given as a ratio to the same client calling the model itself.
"""

import argparse
import asyncio
import random
import resource
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
import orjson
import psutil
import uvloop

from benchmarks import server
from benchmarks.measuring import in_child, measure, report
from tests.server.program import ServeProgram

LIMIT = 256
POLL_SECONDS = 0.05

Ask = Callable[[aiohttp.ClientSession, str, dict[str, Any]], Awaitable[Any]]


async def plain(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    async with session.post(url, data=orjson.dumps(body)) as reply:
        return orjson.loads(await reply.read())


async def streamed(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    async with session.post(url, data=orjson.dumps(body | {"stream": True})) as reply:
        return orjson.loads((await reply.read()).rpartition(b"\ndata: ")[2])["response"]


async def background(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Any:
    response = await plain(session, url, body | {"background": True})
    while response["status"] == "in_progress":
        await asyncio.sleep(POLL_SECONDS)
        async with session.get(f"{url}/{response['id']}") as reply:
            response = orjson.loads(await reply.read())
    return response


MODES: dict[str, Ask] = {"plain": plain, "streamed": streamed, "background": background}


def send(ask: Ask, url: str, count: int, text: str) -> None:
    """Keeps LIMIT requests under way. Prompts are made as they are sent."""
    rows, size = iter(range(count)), len(text) // 2

    async def one_by_one(session: aiohttp.ClientSession) -> None:
        for row in rows:
            prompt = f"row {row} {text[row % size :][:size]}"
            response = await ask(session, f"{url}/responses", {"model": "chat", "input": prompt})
            answers = [item["content"][0]["text"] for item in response["output"]]
            if (response["status"], answers) != ("completed", [f"answer {row}"]):
                raise ValueError(f"Request {row} got {response}")

    async def side_by_side() -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Content-Type": "application/json"},
            raise_for_status=True,
        ) as session:
            await asyncio.gather(*(one_by_one(session) for _ in range(LIMIT)))

    uvloop.run(side_by_side())


def child(url: str, mode: str, count: int, size: int) -> None:
    text = "".join(random.Random(count + size).choices("etaoinshrdlué  ", k=size)) * 2
    model = f"{url}/0/0/0"
    config = f"""
        max_concurrency = {LIMIT}
        endpoints.chat = {{ url = "{model}", protocol = "chat", model = "small" }}
        server.max_runs = {LIMIT}
    """
    send(plain, model, 8, text)
    _, direct = measure(lambda: send(plain, model, count, text))
    with ServeProgram(Path.cwd(), config) as program:
        send(MODES[mode], program.url, 8, text)
        server.counts(url)
        process = psutil.Process(program.process.pid)
        cpu = sum(process.cpu_times()[:2])
        _, served = measure(lambda: send(MODES[mode], program.url, count, text))
        cpu = sum(process.cpu_times()[:2]) - cpu
    # The server is our only child, and has ended.
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    report(
        seconds=served["seconds"],
        direct=direct["seconds"],
        cpu=cpu,
        megabytes=peak / (2**20 if sys.platform == "darwin" else 2**10),
        requests=server.counts(url)["requests"],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--inputs",
        nargs="+",
        default=["100x40", "100000x40", "100x50000", "100000x50000"],
        help="REQUESTSxBYTES",
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    options = parser.parse_args()
    print(
        "| input | mode | s | direct s | ratio | requests/s | model calls | its CPU ms each | its peak MB |\n"
        + "|---" * 9
        + "|"
    )
    with server.running() as url:
        for given in options.inputs:
            for mode in options.modes:
                for result in in_child("benchmarks.serving", "--child", url, mode, given):
                    print(f"| {given} | {mode} | {figures(result, given)} |", flush=True)


def figures(r: dict[str, Any], given: str) -> str:
    if "error" in r:
        return f"failed: {r['error']}"
    count, seconds = int(given.partition("x")[0]), r["seconds"]
    return (
        f"{seconds:.2f} | {r['direct']:.2f} | {seconds / r['direct']:.1f} | {count / seconds:,.0f} | "
        f"{r['requests']:,} | {1000 * r['cpu'] / count:.2f} | {r['megabytes']:.0f}"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(*sys.argv[2:4], *map(int, sys.argv[4].split("x")))
    else:
        main()
