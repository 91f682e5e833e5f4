"""A server's error on a batch may be one row's fault, or nobody's."""

import pytest

from tests.servers.counting import echo, status, vector_of

QUERY = "SELECT ai_query('embed', q, failOnError => false).result FROM t"


@pytest.mark.parametrize("bad", [0, 11, 21, 31])
def test_a_row_that_breaks_the_server_fails_alone(engine, server, bad):
    server.answer = lambda call: status(500, "too long") if f"q{bad}" in call.body["input"] else echo(call)
    engine.register(max_attempts=1)
    engine.questions(32, partitions=1)
    assert engine.column(QUERY) == [None if i == bad else vector_of(f"q{i}") for i in range(32)]


@pytest.mark.parametrize(("code", "requests"), [(500, 5), (502, 1), (503, 1)])
def test_a_broken_server_is_not_asked_row_by_row(duckdb_engine, server, code, requests):
    server.answer = lambda call: status(code)
    duckdb_engine.register(max_attempts=1)
    duckdb_engine.questions(100)
    assert duckdb_engine.column(QUERY) == [None] * 100
    assert server.count == requests
