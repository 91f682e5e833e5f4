"""Connections are used again, since each new one costs a handshake."""

import asyncio
import json

from aiohttp import web


def streaming(ends_after):
    async def answer(call):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(call.request)
        frame = json.dumps({"choices": [{"delta": {"content": call.text}}]})
        await response.write(f"data: {frame}\n\ndata: [DONE]\n\n".encode())
        await asyncio.sleep(ends_after)
        return response

    return answer


def test_streamed_calls_share_connections(duckdb_engine, server):
    ports = set()

    def answer(call):
        ports.add(call.request.transport.get_extra_info("peername"))
        return streaming(ends_after=0.002)(call)

    server.answer = answer
    duckdb_engine.register(endpoints={"model": {"mode": "stream"}}, max_concurrency=2)
    duckdb_engine.questions(40)
    assert duckdb_engine.column("SELECT ai_query('model', q) FROM t") == [f"q{i}" for i in range(40)]
    assert len(ports) < 20


def test_a_stream_that_stays_open_after_its_last_event_still_answers(duckdb_engine, server):
    server.answer = streaming(ends_after=3600)
    duckdb_engine.register(endpoints={"model": {"mode": "stream"}})
    assert duckdb_engine.value("SELECT ai_query('model', 'q')") == "q"
    assert server.count == 1
