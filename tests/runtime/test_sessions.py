"""Rows that share a session."""

import pytest

from tests.stand_ins.counting import echo, status

TURNS = "SELECT ai_query('bot', q, sessionId => s, failOnError => false) FROM t"


def turn(text):
    return f"SELECT ai_query('bot', '{text}', sessionId => 'a', failOnError => false)"


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["timeout", 500, 400])
def test_a_session_does_not_go_past_a_turn_without_an_answer(engine, server, failure):
    def fails(call):
        return (call.text, call.repeat) == ("2", 0)

    server.delay = lambda call: 3 if fails(call) and failure == "timeout" else 0
    server.answer = lambda call: status(failure) if fails(call) and failure != "timeout" else echo(call)
    ai = engine.register(endpoints={"bot": {"timeout": 1}})
    engine.table("t", {"q": ["1", "2", "3", "4", "other"], "s": [*"aaaab"]}, partitions=1)
    for _ in range(1 if failure == 400 else 2):
        with ai.run("turns"):
            results = engine.column(TURNS)
        assert [r["result"] for r in results] == ["echo: 1", None, None, None, "echo: other"]
        assert "earlier turn of its session has no answer" in results[3]["errorMessage"]
        assert sorted(server.texts) == ["1", "2", "other"]
    with ai.run("turns", retry_unknown=failure != 400):
        assert [r["errorMessage"] for r in engine.column(TURNS)] == [None] * 5
    assert [text for text in server.texts if text != "other"] == ["1", "2", "2", "3", "4"]


def test_a_later_statement_of_the_run_waits_for_the_turn_too(engine, server):
    server.answer = lambda call: status(500) if (call.text, call.repeat) == ("2", 0) else echo(call)
    ai = engine.register()
    for retry_unknown, answered in [(False, 1), (True, 3)]:
        with ai.run("turns", retry_unknown=retry_unknown):
            assert sum(bool(engine.value(turn(text))["result"]) for text in "123") == answered
    assert server.texts == ["1", "2", "2", "3"]


def test_a_turn_that_was_refused_can_be_put_in_other_words(duckdb_engine, server):
    server.answer = lambda call: status(400) if call.text == "long" else echo(call)
    with duckdb_engine.register().run("turns"):
        duckdb_engine.error("SELECT ai_query('bot', 'long', sessionId => 'a')")
        assert duckdb_engine.value(turn("short"))["result"] == "echo: short"


@pytest.mark.parametrize("planned", [False, True])
def test_a_session_that_has_gone_on_gets_the_same_words_again(engine, server, planned):
    server.answer = lambda call: f"{call.text} #{call.number}"
    ai = engine.register()
    run = ai.sql if planned else engine.connection.sql
    for _ in range(2):
        with ai.run("refunds"):
            replies = [engine.value(run(turn(text)))["result"] for text in ("A", "yes", "B", "yes", "yes")]
        assert replies == ["A #0", "yes #1", "B #2", "yes #3", "yes #3"]
    assert server.count == 4


@pytest.mark.slow
def test_rows_that_are_sorted_by_session_still_fill_the_slots(engine, server):
    server.delay = lambda call: 2 if call.text.endswith(" 0") else 0
    engine.register(max_concurrency=8)
    turns = [(session, turn) for session in "abcdefgh" for turn in range(100)]
    engine.table("t", {"s": [s for s, _ in turns], "q": [f"{s} {n}" for s, n in turns]}, partitions=1)
    assert engine.column("SELECT ai_query('bot', q, sessionId => s) FROM t") == [
        f"echo: {s} {n}" for s, n in turns
    ]
    assert sorted(server.texts[:8]) == [f"{session} 0" for session in "abcdefgh"]
    assert [text for text in server.texts if text[0] == "c"] == [f"c {n}" for n in range(100)]
