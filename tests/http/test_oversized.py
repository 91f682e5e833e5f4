"""Input past a limit is refused by the limit's name, before the rest of it is read or held."""

import asyncio
import contextlib
import re
import tracemalloc
import zlib
from pathlib import Path

import pytest
from aiohttp import web

import aiquery
from tests.child import CONNECT, Child
from tests.stand_ins.counting import status

pytestmark = pytest.mark.slow

LIMIT = 100_000
ENDLESS_BYTES = 2**30
SSE = "text/event-stream"


class Endless:
    """An `answer` that repeats some bytes until the client hangs up."""

    def __init__(self, piece, content_type="application/json", code=200):
        self.piece, self.content_type, self.code = piece * (2**16 // len(piece)), content_type, code
        self.sent = 0

    async def __call__(self, call):
        response = web.StreamResponse(status=self.code, headers={"Content-Type": self.content_type})
        await response.prepare(call.request)
        with contextlib.suppress(ConnectionError):
            while self.sent < ENDLESS_BYTES:
                await response.write(self.piece)
                self.sent += len(self.piece)
        return response


@pytest.fixture(scope="module")
def bomb():
    """256 MiB of spaces, as gzip."""
    packer = zlib.compressobj(wbits=31, strategy=zlib.Z_RLE)
    return b"".join(packer.compress(b" " * 2**20) for _ in range(256)) + packer.flush()


def error_of(engine, server, protocol, mode="sync"):
    engine.register({"big": {"url": server.url, "protocol": protocol, "mode": mode}}, max_reply_bytes=LIMIT)
    return engine.value("SELECT ai_invoke('big', 'hi').errorMessage")


def test_a_request_over_the_limit_is_not_sent(engine, server):
    engine.register()
    for endpoint in ("bot", "embed"):
        result = engine.value(f"SELECT ai_query('{endpoint}', repeat('x', 17000000), failOnError => false)")
        assert "max_request_bytes=16777216" in result["errorMessage"]
    assert server.count == 0


def test_a_reply_over_the_limit_is_a_row_error(engine, server):
    server.answer = lambda call: "x" * 2 * LIMIT
    assert f"max_reply_bytes={LIMIT}" in error_of(engine, server, "chat")
    assert server.count == 1


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize(
    ("piece", "content_type"),
    [
        (b" ", "application/json"),
        *((piece, SSE) for piece in (b"x", b"data: x\n", b": alive\n\n", b"data: {}\n\n")),
    ],
    ids=["body", "line", "event", "comments", "frames"],
)
def test_an_endless_reply_is_cut_off(duckdb_engine, server, protocol, piece, content_type):
    server.answer = endless = Endless(piece, content_type)
    mode = "stream" if content_type == SSE else "sync"
    assert f"max_reply_bytes={LIMIT}" in error_of(duckdb_engine, server, protocol, mode)
    assert server.count == 1
    assert endless.sent < ENDLESS_BYTES / 10


def test_an_endless_refusal_is_cut_off(duckdb_engine, server):
    server.answer = endless = Endless(b"no ", code=400)
    assert error_of(duckdb_engine, server, "chat").startswith("HTTP 400: no no")
    assert endless.sent < ENDLESS_BYTES / 10


@pytest.mark.parametrize(
    ("code", "content_type", "cause"),
    [
        (200, "application/json", "max_reply_bytes"),
        (200, SSE, "max_reply_bytes"),
        (400, "text/plain", "HTTP 400"),
    ],
)
def test_a_gzip_bomb_is_not_unpacked(duckdb_engine, server, bomb, code, content_type, cause):
    headers = {"Content-Encoding": "gzip", "Content-Type": content_type}
    server.answer = lambda call: web.Response(status=code, body=bomb, headers=headers)
    error_of(duckdb_engine, server, "chat", "stream")  # what is imported on first use does not count
    tracemalloc.start()
    try:
        assert cause in duckdb_engine.value("SELECT ai_invoke('big', 'hi').errorMessage")
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("content_type", ["application/json", SSE])
def test_many_bombs_at_once_share_one_bound(duckdb_engine, server, bomb, content_type):
    limit, headers = 2**23, {"Content-Encoding": "gzip", "Content-Type": content_type}

    async def slowly(call):
        """In step with the others, so that all replies grow together."""
        response = web.StreamResponse(headers=headers)
        await response.prepare(call.request)
        with contextlib.suppress(ConnectionError):
            for start in range(0, len(bomb) // 16, 512):
                await response.write(bomb[start : start + 512])
                await asyncio.sleep(0.02)
        return response

    server.answer = slowly
    duckdb_engine.register({"bot": {"mode": "stream"}}, max_reply_bytes=limit)
    duckdb_engine.questions(64)
    tracemalloc.start()
    try:
        messages = duckdb_engine.column("SELECT ai_invoke('bot', q).errorMessage FROM t")
        assert tracemalloc.get_traced_memory()[1] < 24 * limit
    finally:
        tracemalloc.stop()
    assert len(messages) == server.count == 64
    assert all("max_reply_bytes" in message for message in messages)


def test_large_replies_that_wait_for_memory_all_arrive(engine, server):
    server.answer = lambda call: call.text.ljust(900_000)
    engine.register(max_reply_bytes=10**6)
    engine.questions(64)
    assert engine.column("SELECT length(ai_query('bot', q)) FROM t") == [900_000] * 64


@pytest.mark.parametrize("engine_name", ["duckdb", "spark"])
def test_long_answers_are_held_once(server, tmp_path, engine_name):
    """One is slow, so the later ones wait behind it."""
    server.answer, server.delay = (
        lambda call: call.text.ljust(300_000),
        lambda call: 3 * (call.text == "q300"),
    )
    rows = "range(2100) t(i)" if engine_name == "duckdb" else "range(0, 2100, 1, 1) t(i)"
    query = f"SELECT sum(length(ai_query('model', 'q' || i, failOnError => false).result)) FROM {rows}"
    with Child(tmp_path) as child:
        child.run(CONNECT[engine_name])
        child.run("ai = aiquery.register(con, endpoints=endpoints)", endpoints=server.endpoints)
        assert child.run("result = fetch(con.sql(query))", query=query) == [[2100 * 300_000]]
        kilobytes = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.process.pid}/status").read_text())[1]
    assert int(kilobytes) < 1_500_000


def test_results_that_are_read_in_pieces_keep_their_rows(duckdb_engine, server):
    server.answer = lambda call: status(400, "too long") if int(call.text) % 5 == 0 else f"é{call.text}"
    duckdb_engine.register()
    request = "CASE WHEN i % 3 > 0 AND i NOT BETWEEN 250 AND 520 THEN i::VARCHAR END"
    query = f"SELECT ai_query('model', {request}, failOnError => false), ai_invoke('model', {request})"
    for i, results in enumerate(duckdb_engine.rows(f"{query} FROM range(800) t(i)")):
        expected = (f"é{i}", None) if i % 5 else (None, "HTTP 400: too long")
        expected = expected if i % 3 and not 250 <= i <= 520 else None
        assert [r and (r["result"], r["errorMessage"]) for r in results] == [expected] * 2


@pytest.mark.parametrize(
    "body",
    ["[" * LIMIT, '{"a":' * (LIMIT // 5), "9" * LIMIT, "1e" + "9" * 1000],
    ids=["arrays", "objects", "digits", "exponent"],
)
@pytest.mark.parametrize("code", [200, 400])
def test_endless_nesting_and_huge_numbers_are_short_row_errors(duckdb_engine, server, body, code):
    server.answer = lambda call: status(code, body)
    assert 0 < len(error_of(duckdb_engine, server, "chat")) < 400


def test_a_number_that_lost_digits_is_no_exact_value(engine, server):
    number = 12345678901234567890123
    server.answer = lambda call: {"predictions": [number if call.body["inputs"] == ["bare"] else str(number)]}
    engine.register({"custom": {"url": server.url, "protocol": "dataframe"}})
    bare, quoted = (
        engine.value(f"SELECT ai_query('custom', '{form}', 'DECIMAL(38,0)', false)")
        for form in ("bare", "quoted")
    )
    assert (bare["result"], quoted["result"]) == (None, number)
    assert "all its digits" in bare["errorMessage"]


@pytest.mark.parametrize("argument", ["returnType", "responseFormat"])
def test_a_type_nested_past_the_limit_stops_the_statement(engine, server, argument):
    engine.register()
    deep = "ARRAY<" * 33 + "INT" + ">" * 33
    error = engine.error(f"SELECT ai_query('model', 'hi', {argument} => '{deep}', failOnError => false)")
    assert isinstance(error, aiquery.SetupError)
    assert "max_type_nesting" in str(error)
    assert server.count == 0


@pytest.mark.parametrize(
    "wait", ["1e9", "1e999", "-1", "soon", *(f"Mon, 01 Jan {year} 00:00:00 GMT" for year in (9999, 99999))]
)
def test_no_retry_after_holds_a_row_past_its_limits(duckdb_engine, server, wait):
    server.answer = lambda call: status(503, Retry_After=wait)
    duckdb_engine.register(outage_timeout=0.1)
    assert isinstance(duckdb_engine.error("SELECT ai_invoke('bot', 'hi')"), aiquery.UnavailableError)


def test_a_429_with_an_endless_wait_does_not_hold_the_next_statement(duckdb_engine, server):
    server.answer = lambda call: "served" if call.number else status(429, Retry_After="1e9")
    duckdb_engine.register()
    assert "Resume after" in str(duckdb_engine.error("SELECT ai_invoke('bot', 'hi')"))
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "served"
