"""One limit for the whole job, as the server counts it."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import aiquery
from tests.stand_ins.counting import RateLimit, echo, status


@pytest.mark.slow
def test_a_small_table_fills_the_limit(engine, server):
    server.delay = 0.4
    engine.register(max_concurrency=50)
    engine.questions(200, partitions=1)
    engine.rows("SELECT ai_query('bot', q) FROM t")
    assert server.peak == 50


@pytest.mark.slow
def test_partitions_and_calls_share_the_limit(engine, server):
    server.delay = 0.01
    engine.register(endpoints={"bot": {"max_concurrency": 4}})
    engine.questions(160, partitions=8)
    engine.rows("SELECT ai_query('bot', q), ai_query('bot', q || '!') FROM t")
    assert (server.count, server.peak) == (320, 4)


@pytest.mark.slow
def test_threads_share_the_limit(engine, server):
    def query(number):
        sql = f"SELECT ai_query('bot', '{number} ' || id) FROM range(40) t(id)"
        if engine.name == "spark":
            return engine.column(sql)
        with aiquery.register(cursor := engine.connection.cursor()):
            return engine.column(cursor.sql(sql))

    server.delay = 0.03
    engine.register(max_concurrency=5)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(query, range(3))) == [[f"echo: {n} {i}" for i in range(40)] for n in range(3)]
    assert server.peak == 5
    assert engine.value("SELECT ai_query('bot', 'still here')") == "echo: still here"


def test_one_slow_row_does_not_hold_up_the_window(engine, server):
    async def first_waits_for_the_others(call):
        while call.text == "q50" and server.count < 400:
            await asyncio.sleep(0.01)
        return echo(call)

    server.answer = first_waits_for_the_others
    engine.register(max_concurrency=4, timeout=60)
    engine.questions(400, partitions=1)
    assert len(engine.rows("SELECT ai_query('bot', q) FROM t")) == 400


@pytest.mark.slow
def test_the_rate_that_a_server_allows_is_found(engine, server):
    server.answer = limit = RateLimit(40, 4, Retry_After=1)
    engine.register()
    engine.questions(240)
    assert None not in engine.column("SELECT ai_query('bot', q) FROM t")
    early, late = (
        sum((number < server.count / 2) == half for number in limit.refused) for half in (True, False)
    )
    assert late < early
    assert late < 0.15 * server.count / 2


@pytest.mark.slow
def test_the_rate_recovers_when_the_throttle_lifts(duckdb_engine, server):
    limit = RateLimit(20, 2)
    server.answer = lambda call: limit(call) if call.number < 90 else echo(call)
    server.delay = lambda call: 0 if call.number < 90 else 0.1
    duckdb_engine.register(max_concurrency=50)
    duckdb_engine.questions(1200)
    duckdb_engine.rows("SELECT ai_query('bot', q) FROM t LIMIT 60")
    server.peak = 0
    duckdb_engine.rows("SELECT ai_query('bot', q) FROM t")
    assert server.peak == 50


@pytest.mark.slow
def test_refusals_that_are_not_about_the_rate_do_not_stall_the_job(duckdb_engine, server):
    chance = random.Random(3)
    server.answer = lambda call: status(429) if chance.random() < 0.1 else echo(call)
    duckdb_engine.register(background_timeout=60)
    duckdb_engine.questions(3000)
    assert None not in duckdb_engine.column("SELECT ai_query('bot', q) FROM t")


@pytest.mark.slow
@pytest.mark.parametrize("declared", [{"requests_per_minute": 1800}, {"tokens_per_minute": 1800 * 15}])
def test_a_declared_rate_is_kept(engine, server, declared):
    server.answer = RateLimit(33, 20)
    engine.register(endpoints={"model": declared})
    engine.questions(70)
    engine.rows("SELECT ai_query('model', q) FROM t")
    assert server.count == 70


@pytest.mark.slow
def test_an_agent_that_timed_out_keeps_its_slot(duckdb_engine, server):
    server.delay = lambda call: 0.5 if call.text == "q0" else 0
    duckdb_engine.register(max_concurrency=1, timeout=0.3)
    duckdb_engine.questions(2)
    first, second = duckdb_engine.column("SELECT ai_query('bot', q, failOnError => false) FROM t")
    assert "timed out" in first["errorMessage"]
    assert (second["result"], server.peak) == ("echo: q1", 1)


@pytest.mark.slow
def test_a_budget_of_calls_is_exact_and_keeps_the_answers(engine, server):
    engine.questions(10_000)
    query = "SELECT ai_query('bot', q, failOnError => false) FROM t"
    with engine.register(max_calls=100).run("costly"):
        error = engine.error(query)
    assert isinstance(error, aiquery.BudgetError)
    assert "max_calls=100" in str(error)
    assert "ai.run('costly')" in str(error)
    engine.ai.close()
    assert server.count == 100

    with engine.register(max_calls=50).run("costly"):
        engine.error(query)
    engine.ai.close()
    assert server.count == len(set(server.texts)) == 150


def test_a_budget_that_just_suffices_is_no_error(engine, server):
    server.answer = lambda call: status(429) if call.number == 3 else echo(call)
    engine.register(max_calls=10)
    engine.questions(10)
    assert len(engine.rows("SELECT ai_query('bot', q) FROM t")) == 10


def test_a_request_that_was_never_taken_costs_no_budget(duckdb_engine, server):
    server.answer = lambda call: status(int(call.text)) if call.text.isdecimal() else echo(call)
    duckdb_engine.register(max_calls=1, outage_timeout=0)
    for code in (401, 503):
        assert f"HTTP {code}" in str(duckdb_engine.error(f"SELECT ai_query('bot', '{code}')"))
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"


@pytest.mark.slow
def test_a_new_cursor_joins_the_newest_registration(duckdb_engine, con):
    duckdb_engine.register()
    with aiquery.register(con.cursor()):
        duckdb_engine.register(max_calls=0)
        with aiquery.register(cursor := con.cursor()):
            assert isinstance(
                duckdb_engine.error(cursor.sql("SELECT ai_invoke('bot', 'hi')")), aiquery.BudgetError
            )


def test_a_budget_of_tokens_overshoots_by_the_calls_in_flight_at_most(engine, server):
    engine.register(max_tokens=15 * 40, max_concurrency=4)
    engine.questions(1000)
    assert "max_tokens=600" in str(engine.error("SELECT ai_query('bot', q) FROM t"))
    assert 40 <= server.count <= 40 + 4


def test_a_budget_of_tokens_holds_without_reported_usage(duckdb_engine, server):
    server.answer = lambda call: {"output": [{"type": "message", "content": "x" * 400}]}
    duckdb_engine.register(max_tokens=1000, max_concurrency=1)
    duckdb_engine.questions(100)
    assert "max_tokens=1000" in str(duckdb_engine.error("SELECT ai_query('bot', q) FROM t"))
    assert server.count <= 10


@pytest.mark.slow
def test_rows_that_name_their_endpoints_fill_the_slots_of_each(engine, server):
    server.delay = 0.5
    engine.register(endpoints={f"e{i}": server.endpoints["bot"] for i in range(6)}, max_concurrency=4)
    engine.questions(72, partitions=1)
    assert set(engine.column("SELECT ai_invoke('e' || (id % 6), q).status FROM t")) == {"completed"}
    assert server.peak == 24
