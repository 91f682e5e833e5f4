"""A server's error on a batch may be one row's fault, or nobody's."""

import pytest

from tests.stand_ins.counting import echo, status, vector_of

QUERY = "SELECT ai_query('embed', q, failOnError => false).result FROM t"


@pytest.mark.parametrize("bad", [0, 11, 21, 31])
def test_a_row_that_breaks_the_server_fails_alone(engine, server, bad):
    server.answer = lambda call: status(500, "too long") if f"q{bad}" in call.body["input"] else echo(call)
    engine.register(max_attempts=1)
    engine.questions(32, partitions=1)
    assert engine.column(QUERY) == [None if i == bad else vector_of(f"q{i}") for i in range(32)]


@pytest.mark.parametrize("bad", [[0], [31], range(0, 32, 3)], ids=str)
@pytest.mark.parametrize("code", [400, 403])
def test_rows_that_are_refused_fail_alone(duckdb_engine, server, code, bad):
    texts = {f"q{i}" for i in bad}
    server.answer = lambda call: status(code) if texts.intersection(call.body["input"]) else echo(call)
    duckdb_engine.register()
    duckdb_engine.questions(32)
    assert duckdb_engine.column(QUERY) == [None if i in bad else vector_of(f"q{i}") for i in range(32)]


@pytest.mark.parametrize(("code", "requests"), [(500, 5), (504, 1)])
def test_a_broken_server_is_not_asked_row_by_row(duckdb_engine, server, code, requests):
    server.answer = lambda call: status(code)
    duckdb_engine.register(max_attempts=1)
    duckdb_engine.questions(100)
    assert duckdb_engine.column(QUERY) == [None] * 100
    assert server.count == requests


@pytest.mark.slow
def test_a_batch_waits_out_an_outage_whole(engine, server):
    server.answer = lambda call: status(503) if call.number < 5 else echo(call)
    engine.register(max_attempts=1)
    engine.questions(100, partitions=1)
    assert engine.column(QUERY) == [vector_of(f"q{i}") for i in range(100)]
    assert sum(len(call.body["input"]) for call in server.received[5:]) == 100
