"""A resumed run follows what the server is still doing, and sends again only what has failed for certain."""

import concurrent.futures
import subprocess
import sys
import time

import pytest

import aiquery
from tests.stand_ins.durable import cautious, echo

QUERY = "SELECT ai_invoke('agent', 'q' || id) FROM range(6) t(id)"
ANSWERS = [f"echo: q{i}" for i in range(6)]
FOLLOWED = [
    ("durable", "stream"),
    ("durable", "background"),
    ("long_running", "stream"),
    ("long_running", "background"),
]


@pytest.fixture(params=FOLLOWED, ids="-".join)
def held(request):
    """A server whose runs do not end, and its endpoints."""
    server = request.getfixturevalue(request.param[0])
    server.held = True
    return server, {"agent": server.endpoint | {"mode": request.param[1]}}


def wait_until_followed(server):
    """A row asks again only once it has stored its run's id."""
    deadline = time.monotonic() + 120
    while (
        len({path.partition("?")[0].removesuffix("/events") for m, path in server.requests if m == "GET"}) < 6
    ):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def resume(engine, server):
    server.held = False
    with engine.ai.run("nightly"):
        calls = engine.column(QUERY)
    assert sorted(call["result"] for call in calls) == ANSWERS
    assert len(server.runs) == 6
    return calls


def cancel_and_resume(engine, server, endpoints):
    server.time_limit = 0.1
    ai = engine.register(endpoints)
    with concurrent.futures.ThreadPoolExecutor() as pool, ai.run("nightly"):
        stopped = pool.submit(engine.error, QUERY)
        wait_until_followed(server)
        ai.cancel()
        assert isinstance(stopped.result(), aiquery.CancelledError)
    engine.register(endpoints)
    resume(engine, server)


@pytest.mark.slow
def test_after_a_cancel(duck, held):
    cancel_and_resume(duck, *held)


def test_after_a_cancel_on_spark(spark_engine, durable):
    durable.held = True
    cancel_and_resume(spark_engine, durable, {"agent": durable.endpoint})


@pytest.mark.slow
def test_closing_does_not_wait_for_runs_that_a_resume_can_follow(duck, durable):
    """With so many, one is always connected."""
    durable.held, durable.time_limit = True, 0.3
    ai = duck.register({"agent": durable.endpoint | {"requests_per_minute": 12_000}})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(duck.error, "SELECT ai_invoke('agent', 'q' || id) FROM range(50) t(id)")
        durable.wait_for(50)
        ai.cancel()
    ai.close()
    assert durable.in_flight == 50


@pytest.mark.slow
def test_after_a_timeout(duck, held):
    server, endpoints = held
    server.time_limit = 0.1
    with duck.register(endpoints, background_timeout=0.3).run("nightly"):
        assert all("background_timeout=0.3" in call["errorMessage"] for call in duck.column(QUERY))
    calls = resume(duck, server)
    if "/responses" in server.requests[0][1] and endpoints["agent"]["mode"] == "stream":
        assert {call["custom_outputs"] for call in calls} == {'{"length":2}'}


def test_a_row_that_timed_out_does_not_wait_for_its_own_slot(duck, durable):
    durable.held = True
    endpoints = {"agent": durable.endpoint | {"mode": "background"}}
    with duck.register(endpoints, max_concurrency=6, timeout=3600, background_timeout=0.1).run("nightly"):
        assert {call["status"] for call in duck.column(QUERY)} == {"failed"}
    resume(duck, durable)


@pytest.mark.slow
@pytest.mark.parametrize("held", [FOLLOWED[0], FOLLOWED[3]], indirect=True, ids="-".join)
def test_after_kill_9(duck, held, tmp_path):
    server, endpoints = held
    server.time_limit = 0.1
    script = f"""
import aiquery, duckdb
con = duckdb.connect(config={{"autoinstall_known_extensions": False}})
with aiquery.register(con, endpoints={endpoints!r}, state_dir="state", retry_delay=0.02).run("nightly"):
    con.sql({QUERY!r}).fetchall()
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as process:
        try:
            wait_until_followed(server)
        finally:
            process.kill()
    duck.register(endpoints)
    resume(duck, server)


def test_a_failed_row_gets_a_new_id_and_a_new_session(engine, durable):
    durable.agent = lambda run: 1 / 0 if run.text == "q3" else echo(run)
    ai = engine.register({"agent": durable.endpoint})
    for _ in range(2):
        with ai.run("nightly"):
            assert [call["status"] for call in engine.column(QUERY)].count("failed") == 1
    durable.agent = echo
    with ai.run("nightly"):
        assert sorted(call["result"] for call in engine.column(QUERY)) == ANSWERS
    assert [run.text for run in durable.runs[6:]] == ["q3", "q3"]
    assert len({run.id for run in durable.runs}) == len({run.session_id for run in durable.runs}) == 8


def test_a_paused_row_stays_paused(engine, durable):
    durable.agent = cautious
    results = []
    for approve in ([], ["q0"]):
        with engine.register({"agent": durable.endpoint}, approve=approve).run("nightly"):
            results.append({(call["status"], call["session_id"]) for call in engine.column(QUERY)})
    assert results[0] == results[1] == {("interrupted", run.session_id) for run in durable.runs}
    assert len(durable.runs) == 6


def test_a_conversation_goes_on_at_the_turn_that_failed(duck, durable):
    durable.agent = lambda run: 1 / 0 if len(durable.runs) == 2 else echo(run)
    ai, query = duck.register({"agent": durable.endpoint}), "SELECT ai_conversation('agent', ['a', 'b', 'c'])"
    with ai.run("nightly"):
        assert "division by zero" in str(duck.error(query))
        assert duck.value(query) == ["echo: a", "echo: b", "echo: c"]
    assert [run.text for run in durable.runs] == ["a", "b", "b", "c"]
    assert len({run.session_id for run in durable.runs}) == 1


def test_two_runs_never_share_an_invocation(duck, durable):
    ai = duck.register({"agent": durable.endpoint})
    for name in ("monday", "tuesday"):
        with ai.run(name):
            duck.rows(QUERY)
    assert len(durable.runs) == 12
