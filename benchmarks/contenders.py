"""Each way to call a model for the rows of a table. `benchmarks.peers` runs them, each in its own environment.

A contender sets itself up, and returns a function from a table's name to its answers. Starting an
engine, loading the tables and a first query on 200 rows are not timed.
"""

import asyncio
import dataclasses
import functools
import os
import sys
import threading
import urllib.request
from collections.abc import Awaitable, Callable
from typing import Any

import pyarrow as pa

from benchmarks.measuring import duckdb_connection, measure, report, spark_session
from benchmarks.workloads import WORKLOADS, Workload

Run = Callable[[str], Any]


def tables(workload: Workload) -> dict[str, pa.Table]:
    counts = {"first": 200, "timed": workload.rows * workload.keep_one_in}
    return {
        name: pa.table({"id": range(n), "q": [f"row {i}" for i in range(n)]}) for name, n in counts.items()
    }


def query(call: str, workload: Workload, table: str) -> str:
    condition = f" WHERE id % {workload.keep_one_in} = 0" if workload.keep_one_in > 1 else ""
    return f"SELECT {call} AS r FROM {table}{condition}"


def loaded_duckdb(workload: Workload) -> Any:
    con = duckdb_connection()
    for name, table in tables(workload).items():
        con.from_arrow(table).create(name)
    return con


def registered(connection: Any, url: str, workload: Workload, **settings: Any) -> Any:
    import aiquery

    endpoints = {"model": {"url": url, "protocol": "chat", "model": "small"}}
    return aiquery.register(connection, endpoints=endpoints, max_concurrency=workload.limit, **settings)


def ours_on_duckdb(url: str, workload: Workload, planned: bool = False, **settings: Any) -> Run:
    ai = registered(loaded_duckdb(workload), url, workload, **settings)
    run = ai.sql if planned else ai.connection.sql
    return lambda table: run(query("ai_query('model', q)", workload, table)).to_arrow_table()["r"]


def ours_on_spark(url: str, workload: Workload) -> Run:
    import pyarrow.parquet as pq

    spark = spark_session()
    for name, table in tables(workload).items():
        pq.write_table(table, f"{name}.parquet")
        spark.read.parquet(f"{name}.parquet").createOrReplaceTempView(name)
    registered(spark, url, workload)
    return lambda table: spark.sql(query("ai_query('model', q)", workload, table)).toArrow()["r"]


def ours_by_map(url: str, workload: Workload) -> Run:
    ai = registered(duckdb_connection(), url, workload)
    con = loaded_duckdb(workload)
    return lambda table: ai.map(con.sql(query("q", workload, table)), "model", request="r").read_all()[
        "result"
    ]


def arrow_udf(workload: Workload, make_ask: Callable[[], Callable[[str], Awaitable[str]]]) -> Run:
    """What people write by hand: one event loop and one client for the whole query, under a semaphore."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    slots, client = asyncio.Semaphore(workload.limit), functools.cache(make_ask)

    async def one(text: str) -> str:
        async with slots:
            return await client()(text)

    async def many(texts: list[str]) -> list[str]:
        return await asyncio.gather(*map(one, texts))

    def ask(texts: Any) -> Any:
        return pa.array(asyncio.run_coroutine_threadsafe(many(texts.to_pylist()), loop).result())

    con = loaded_duckdb(workload)
    con.create_function("ask", ask, ["VARCHAR"], "VARCHAR", type="arrow")
    return lambda table: con.sql(query("ask(q)", workload, table)).to_arrow_table()["r"]


def sdk_udf(url: str, workload: Workload, tuned: bool = True) -> Run:
    import openai

    def make_ask() -> Any:
        # The SDK's aiohttp transport is its fastest under many connections.
        transport = openai.DefaultAioHttpClient() if tuned else None
        client = openai.AsyncOpenAI(base_url=url, max_retries=100, http_client=transport)

        async def ask(text: str) -> Any:
            reply = await client.chat.completions.create(
                model="small", messages=[{"role": "user", "content": text}]
            )
            return reply.choices[0].message.content

        return ask

    return arrow_udf(workload, make_ask)


def bare_aiohttp(url: str, workload: Workload) -> Run:
    import aiohttp

    def make_ask() -> Any:
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

        async def ask(text: str) -> Any:
            body = {"model": "small", "messages": [{"role": "user", "content": text}]}
            while True:
                async with session.post(f"{url}/chat/completions", json=body) as response:
                    reply = await response.json()
                if response.status != 429:
                    return reply["choices"][0]["message"]["content"]
                await asyncio.sleep(float(response.headers["Retry-After"]))

        return ask

    return arrow_udf(workload, make_ask)


def daft_prompt(url: str, workload: Workload) -> Run:
    import daft
    import openai
    from daft.ai.openai.protocols import prompter
    from daft.ai.openai.provider import OpenAIProvider
    from daft.functions import prompt

    frames = {name: daft.from_arrow(table) for name, table in tables(workload).items()}
    # The provider is pickled, so it cannot be handed the SDK's faster transport.
    prompter.AsyncOpenAI = lambda **options: openai.AsyncOpenAI(
        http_client=openai.DefaultAioHttpClient(), **options
    )
    provider = OpenAIProvider(base_url=url, api_key="unused", max_retries=100)

    def run(table: str) -> Any:
        # `concurrency` counts batches, and Daft runs one more. Larger batches were slower.
        options = {"use_chat_completions": True, "concurrency": workload.limit - 1}
        frame = frames[table].where(daft.col("id") % workload.keep_one_in == 0).into_batches(1)
        return frame.select(
            prompt(daft.col("q"), provider=provider, model="small", **options).alias("r")
        ).to_arrow()["r"]

    return run


def openaivec_udf(url: str, workload: Workload) -> Run:
    import tiktoken

    class Words:
        """Stands in for the tokenizer, which would be downloaded."""

        def encode(self, text: str, **options: Any) -> list[str]:
            return text.split()

        encode_ordinary = encode

    tiktoken.get_encoding = tiktoken.encoding_for_model = lambda name: Words()
    os.environ["OPENAI_BASE_URL"] = url
    import openai
    import openaivec
    from openaivec import duckdb_ext

    openaivec.set_async_client(openai.AsyncOpenAI(max_retries=100, http_client=openai.DefaultAioHttpClient()))
    con = loaded_duckdb(workload)
    for name in ("first", "timed"):  # a function remembers its answers
        options = {"model_name": "small", "batch_size": 1, "max_concurrency": workload.limit}
        duckdb_ext.responses_udf(con, f"ask_{name}", instructions="Answer.", **options)
    return lambda table: con.sql(query(f"ask_{table}(q)", workload, table)).to_arrow_table()["r"]


TRACED = {"trace_destination": "main.agents.bench"}
OURS: dict[str, Callable[[str, Workload], Run]] = {
    "aiquery, DuckDB": ours_on_duckdb,
    "aiquery, DuckDB, traced": functools.partial(ours_on_duckdb, **TRACED),
    "aiquery, ai.sql": functools.partial(ours_on_duckdb, planned=True),
    "aiquery, ai.sql, traced": functools.partial(ours_on_duckdb, planned=True, **TRACED),
    "aiquery, ai.map": ours_by_map,
    "aiquery, Spark": ours_on_spark,
}
PEERS: dict[str, Callable[[str, Workload], Run]] = {
    "OpenAI SDK UDF": sdk_udf,
    "OpenAI SDK UDF, as it comes": functools.partial(sdk_udf, tuned=False),
    "openaivec": openaivec_udf,
    "Daft": daft_prompt,
}
CONTENDERS = OURS | PEERS | {"bare aiohttp UDF": bare_aiohttp}


def main(name: str, workload_name: str, server: str) -> None:
    workload = WORKLOADS[workload_name]
    # The first query is not throttled, or it would show a contender the rate beforehand.
    run = CONTENDERS[name](server + dataclasses.replace(workload, rate=0).path, workload)
    run("first")
    if workload.rate:
        run = CONTENDERS[name](server + workload.path, workload)
    urllib.request.urlopen(f"{server}/counts").close()
    answers, measured = measure(lambda: run("timed"))
    expected = [f"answer {row * workload.keep_one_in}" for row in range(workload.rows)]
    if sorted(answers.to_pylist()) != sorted(expected):
        raise SystemExit("wrong answers")
    report(**measured)


if __name__ == "__main__":
    main(*sys.argv[1:])
