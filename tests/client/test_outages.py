"""The endpoint's trouble is not the row's. With the tests' `retry_delay`, a second stands for 25."""

import asyncio
import collections
import io
import re
import sys
import threading
import time

import pytest
from aiohttp import web
from yarl import URL

import aiquery
from tests.stand_ins.counting import echo, status
from tests.stand_ins.durable import DurableServer

pytestmark = pytest.mark.slow

BAD_KEY = [{"error": {"code": 400, "message": "API key not valid. Please pass a valid API key."}}]
NO_CREDIT = {"error": {"message": "Your credit balance is too low to access the API."}}
TOO_LARGE = {"error": {"code": "rate_limit_exceeded", "message": "Request too large on tokens per min"}}


class Outage:
    """An `answer` that fails every request for some seconds, from the one with the number `start` on."""

    def __init__(self, failure, start, seconds=float("inf")):
        self.failure, self.start, self.seconds = failure, start, seconds
        self.began, self.failed = None, 0

    def __call__(self, call):
        if call.number >= self.start:
            self.began = self.began or time.monotonic()
            if time.monotonic() < self.began + self.seconds:
                self.failed += 1
                return status(self.failure) if isinstance(self.failure, int) else self.failure(call)
        return echo(call)


def poisoned(rows, refusal):
    texts = {f"q{row}" for row in rows}
    return lambda call: refusal() if call.text in texts else echo(call)


def restart(server, seconds):
    """Refuse connections for a while. Requests that have arrived are still answered."""

    async def down_and_up():
        (site,) = server._runner.sites
        await site.stop()
        asyncio.get_running_loop().call_later(seconds, lambda: asyncio.ensure_future(up()))

    async def up():
        await web.TCPSite(server._runner, "127.0.0.1", URL(server.url).port).start()

    return down_and_up()


def closing(call):
    """An answer after which the client has to connect again."""
    response = web.json_response({"output": [{"type": "message", "content": f"echo: {call.text}"}]})
    response.force_close()
    return response


def query(endpoint):
    return f"SELECT id, ai_query('{endpoint}', q, failOnError => false) FROM t"


def errors(engine, endpoint):
    """The rows that failed. All others must have their own answer."""
    rows = engine.rows(query(endpoint))
    assert all(r["errorMessage"] or r["result"] == f"echo: q{row}" for row, r in rows)
    return {row: r["errorMessage"] for row, r in rows if r["errorMessage"]}


@pytest.mark.parametrize(
    ("endpoint", "failure"),
    [
        ("bot", 503),
        ("model", 500),
        ("model", 502),
        ("model", lambda call: {"error": {"code": 502, "message": "upstream"}}),
    ],
    ids=["503", "500", "502", "502 under 200"],
)
def test_an_outage_is_waited_out(engine, server, caplog, endpoint, failure):
    server.answer = outage = Outage(failure, 300, 2)
    engine.register(max_concurrency=16, max_attempts=3)
    engine.questions(600)
    assert errors(engine, endpoint) == {}
    assert server.count - outage.failed == 600
    assert outage.failed < 50
    assert len(re.findall(f"Endpoint '{endpoint}' is down since", caplog.text)) == 1


@pytest.mark.parametrize("failure", [500, 503])
def test_with_one_call_at_a_time(engine, server, failure):
    server.answer = Outage(failure, 10, 1.5)
    engine.register(max_concurrency=1)
    engine.questions(60, partitions=1)
    assert errors(engine, "model") == {}
    assert server.peak == 1


def test_refused_connections_are_waited_out(engine, server):
    async def answer(call):
        if call.number == 100:
            await restart(server, 1.5)
        return closing(call)

    server.answer = answer
    engine.register(max_concurrency=1, max_attempts=2)
    engine.questions(200)
    assert errors(engine, "bot") == {}
    assert server.count == 200


def test_a_single_row_outlasts_a_restart(duckdb_engine, server):
    server.answer = closing
    duckdb_engine.register(max_attempts=1)
    duckdb_engine.value("SELECT ai_query('bot', 'before')")
    server.run(restart(server, 1))
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"
    server.answer = Outage(503, 0, 1)
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"


def test_an_agents_outage_costs_the_rows_in_flight_and_a_few_probes(engine, server):
    server.answer = outage = Outage(502, 300, 3)
    engine.register(max_concurrency=16)
    engine.questions(1000)
    failed = errors(engine, "bot")
    assert all("The agent may have run" in message for message in failed.values())
    assert len(failed) == outage.failed <= 16 + 8 + 10
    assert server.count == len(set(server.texts)) == 1000


@pytest.mark.parametrize(("endpoint", "failure"), [("bot", 503), ("model", 500), ("embed", 502)])
def test_a_long_outage_stops_the_statement_and_fails_no_row(engine, server, endpoint, failure):
    server.answer = outage = Outage(failure, 20)
    ai = engine.register({"embed": {"batch_size": 4}}, max_concurrency=4, outage_timeout=0.5)
    engine.questions(200)
    with ai.run("night"):
        error = engine.error(query(endpoint))
    assert isinstance(error, aiquery.UnavailableError)
    assert re.search(
        rf"'{endpoint}' has been down since \d\d:\d\d.*outage_timeout=0.5.*{failure}", str(error)
    )
    assert "ai.run('night')" in str(error)
    assert [run.failed for run in ai.runtime.loop.call(ai.runtime.services.recorder.journal.runs)] == [0]

    outage.began, outage.seconds = None, 0.2  # the next statement has its own time to wait
    with ai.run("night"):
        assert not any(r["errorMessage"] for _, r in engine.rows(query(endpoint)))
    assert endpoint == "embed" or server.count - outage.failed == 200


def test_429s_for_every_row_are_an_outage_too(duckdb_engine, server):
    server.answer = Outage(429, 5)
    duckdb_engine.register(max_concurrency=2, outage_timeout=0.2)
    duckdb_engine.questions(200)
    assert isinstance(duckdb_engine.error(query("model")), aiquery.UnavailableError)


def test_an_agent_that_stays_down_stops_the_statement(duckdb_engine, server):
    server.answer = outage = Outage(502, 5)
    duckdb_engine.register(max_concurrency=1, outage_timeout=0.5)
    duckdb_engine.questions(200)
    assert isinstance(duckdb_engine.error(query("bot")), aiquery.UnavailableError)
    assert outage.failed < 20


def test_another_endpoint_goes_on_meanwhile(engine, server):
    def answer(call):
        others = sum(earlier.path.endswith("/responses") for earlier in server.received)
        return echo(call) if call.path.endswith("/responses") or others >= 10 else status(503)

    server.answer, server.delay = answer, 0.05
    engine.register(max_concurrency=8, endpoints={"bot": {"max_concurrency": 1}})
    engine.questions(40, partitions=1)
    statuses = engine.column(
        "SELECT ai_invoke(CASE WHEN id % 2 = 0 THEN 'bot' ELSE 'model' END, q).status FROM t"
    )
    assert statuses == ["completed"] * 40


def test_durable_runs_are_followed_through_an_outage(duckdb_engine):
    began = []

    def gateway(request):
        if request.method == "GET":
            began.append(time.monotonic())
        return status(502) if began and time.monotonic() < began[0] + 1.5 else None

    with DurableServer(delay=0.1, check_token=gateway) as durable:
        agent = {"url": durable.url, "protocol": "invocations", "mode": "background"}
        duckdb_engine.register({"agent": agent}, max_concurrency=10, max_attempts=3, background_timeout=1.2)
        duckdb_engine.questions(30)
        assert errors(duckdb_engine, "agent") == {}
    assert len(durable.runs) == 30
    assert durable.peak <= 10


def test_the_progress_line_says_since_when(duckdb_engine, server, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    server.answer = lambda call: echo(call) if "down" in terminal.getvalue() else status(503)
    duckdb_engine.register(outage_timeout=20)
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"
    assert re.search(r"\r'bot' is down since \d\d:\d\d:\d\d, waiting. 0 done", terminal.getvalue())


def test_the_wait_can_be_cancelled_and_leaves_nothing_behind(engine, server):
    server.answer = Outage(503, 0)
    ai = engine.register(max_concurrency=4, retry_delay=1000)
    engine.questions(100)
    threading.Thread(target=lambda: (server.wait_for(8), time.sleep(0.2), ai.cancel())).start()
    assert isinstance(engine.error(query("bot")), aiquery.CancelledError)
    server.answer, server.delay, server.peak = echo, 0.02, 0
    assert errors(engine, "bot") == {}
    assert server.peak == 4


@pytest.mark.parametrize("code", [403, 429, 500])
@pytest.mark.parametrize(
    ("bad", "limit"),
    [([70], 16), (range(95, 100), 16), (range(40, 52), 1), (range(40, 52), 4), (range(3), 1)],
    ids=["one", "the last", "a block, one at a time", "a block", "the first"],
)
def test_rows_that_fail_where_others_do_not_fail_alone(engine, server, code, bad, limit):
    server.answer = poisoned(bad, lambda: status(code))
    settings = {"max_concurrency": limit, "max_attempts": 3, "retry_delay": 0.005, "outage_timeout": 20}
    engine.questions(100, partitions=1)
    for _ in ("first", "resumed by a new registration, with only those rows left"):
        with engine.register(**settings) as ai, ai.run("job"):
            failed = errors(engine, "model")
        assert sorted(failed) == list(bad)
        assert all(message.startswith(f"HTTP {code}") for message in failed.values())
    times = collections.Counter(server.texts)
    assert {times[f"q{row}"] for row in range(100) if row not in bad} == {1}
    assert code != 403 or server.count == 100 + len(bad)


@pytest.mark.parametrize("code", [403, 429, 500])
def test_a_single_row_is_not_an_outage(duckdb_engine, server, code):
    server.answer = poisoned([0], lambda: status(code))
    duckdb_engine.register(max_attempts=2)
    duckdb_engine.value("SELECT ai_query('model', 'fine')")
    duckdb_engine.questions(1)
    for _ in range(10):
        assert errors(duckdb_engine, "model")[0].startswith(f"HTTP {code}")


def test_a_row_that_alone_gets_502_is_not_an_outage(duckdb_engine, server):
    server.answer = poisoned([3], lambda: status(502))
    duckdb_engine.register(max_concurrency=2)
    duckdb_engine.questions(50)
    for _ in range(2):
        with duckdb_engine.ai.run("job"):
            assert errors(duckdb_engine, "model") == {3: "HTTP 502: refused. Gave up after 6 attempts."}


def test_a_flagged_prompt_is_a_row_error_even_as_the_first(duckdb_engine, server):
    server.answer = lambda call: status(403, {"error": {"message": "Your input was flagged by moderation"}})
    duckdb_engine.register()
    duckdb_engine.questions(100)
    assert len(errors(duckdb_engine, "model")) == server.count == 100


@pytest.mark.parametrize("body", [TOO_LARGE, "slow down"], ids=["says so", "does not"])
def test_a_429_that_can_never_pass_holds_up_no_other_row(engine, server, body):
    bad = range(7, 400, 20)
    server.answer = poisoned(bad, lambda: status(429, body, Retry_After=2))
    engine.register(max_concurrency=4, max_attempts=1 if body is TOO_LARGE else 2)
    engine.questions(400, partitions=1)
    assert sorted(errors(engine, "model")) == list(bad)
    assert len(set(server.texts[:100])) == 100  # with 4 slots, of which 4 such rows would have held all
    assert body is not TOO_LARGE or server.count == 400


@pytest.mark.parametrize(("code", "body"), [(401, "no"), (403, "no"), (400, NO_CREDIT)])
def test_a_key_that_is_revoked_in_mid_job_stops_it_and_fails_no_row(engine, server, code, body):
    server.answer = outage = Outage(lambda call: status(code, body), 100)
    server.delay = lambda call: 0.02 * (call.number % 8) if 90 < call.number < 100 else 0
    engine.questions(1000)
    for _ in range(2):
        outage.failed = 0
        with engine.register(max_concurrency=16) as ai, ai.run("job"):
            assert isinstance(engine.error(query("bot")), aiquery.SetupError)
            runs = ai.runtime.loop.call(ai.runtime.services.recorder.journal.runs)
        assert [(run.answered, run.failed) for run in runs] == [(100, 0)]
        assert outage.failed < 150


@pytest.mark.parametrize(
    ("body", "cause", "most"),
    [(BAD_KEY, "key or the account", 20), (NO_CREDIT, "key or the account", 20), ("no way", "alike", 200)],
    ids=["key", "credit", "other words"],
)
@pytest.mark.parametrize("endpoint", ["model", "embed"])
def test_a_400_for_every_row_stops_the_statement(engine, server, endpoint, body, cause, most):
    server.answer = lambda call: status(400, body)
    engine.register(max_concurrency=16)
    engine.questions(1280)
    error = engine.error(query(endpoint))
    assert isinstance(error, aiquery.SetupError)
    assert cause in str(error)
    assert server.count <= most


def test_first_rows_that_are_all_too_long_are_row_errors(duckdb_engine, server):
    server.answer = poisoned(range(100), lambda: status(400, "over the maximum context length"))
    duckdb_engine.register(max_concurrency=4)
    duckdb_engine.questions(120)
    assert sorted(errors(duckdb_engine, "model")) == list(range(100))


def test_a_daily_quota_stops_the_statement_and_says_when_to_resume(engine, server):
    server.answer = outage = Outage(lambda call: status(429, Retry_After=7200), 100)
    ai = engine.register(max_concurrency=8)
    engine.questions(500)
    with ai.run("job"):
        error = engine.error(query("model"))
    assert isinstance(error, aiquery.UnavailableError)
    when = re.search(r"Resume after (\S+ \S+) .*ai.run\('job'\)", str(error))[1]
    assert abs(time.mktime(time.strptime(when, "%Y-%m-%d %H:%M")) - time.time() - 7200) < 300
    assert outage.failed <= 16

    server.answer = echo
    with ai.run("job"):
        assert errors(engine, "model") == {}
    assert server.count - outage.failed == 500
