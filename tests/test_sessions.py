"""Rows that share a session."""


def test_a_turn_that_timed_out_holds_back_the_rest_of_its_session_for_a_resume(engine, server):
    server.delay = lambda call: 3 if (call.text, call.repeat) == ("q1", 0) else 0
    engine.register(endpoints={"bot": {"timeout": 1}})
    engine.table("t", {"q": ["q0", "q1", "q2", "other"], "s": ["a", "a", "a", "b"]}, partitions=1)
    query = "SELECT ai_query('bot', q, sessionId => s, failOnError => false) FROM t"
    with engine.ai.run("turns"):
        results = engine.column(query)
        assert [r["result"] for r in results] == ["echo: q0", None, None, "echo: other"]
        assert "earlier row of its session timed out" in results[2]["errorMessage"]
        assert "q2" not in server.texts

        assert [r["errorMessage"] for r in engine.column(query)] == [None] * 4
        assert [text for text in server.texts if text != "other"] == ["q0", "q1", "q1", "q2"]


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
