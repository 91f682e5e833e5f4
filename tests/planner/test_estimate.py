import pytest

CALL = "ai_query('bot', q)"


@pytest.mark.slow
def test_nothing_is_sent_or_written(engine, server, tmp_path):
    ai = engine.register({"bot": {"input_price": 2.0}})
    engine.table("t", {"id": range(30), "q": ["x" * 400] * 30})
    query = f"SELECT {CALL} AS r FROM t ORDER BY id LIMIT 10"
    statements = [query, f"CREATE TABLE made AS {query}"]
    statements += [f"COPY ({query}) TO 'made.csv'", f"INSERT INTO t (q) {query}"] * (engine.name == "duckdb")
    for statement in statements:
        estimate = ai.estimate(statement)
        assert (estimate.bound, estimate.calls, estimate.input_tokens) == ("exact", 10, 1000)
        assert estimate.cost == pytest.approx(0.002)
        assert "limit first" in ai.explain(statement).rules
    assert ai.estimate("SELECT ai_query('model', q), ai_query('local', 'hi') FROM t").calls == 2
    assert server.count == 0
    assert engine.value("SELECT count(*) FROM t") == 30
    assert "made" not in str(engine.rows("SHOW TABLES"))
    assert not {"state", "made.csv"} & {path.name for path in tmp_path.iterdir()}


@pytest.mark.slow
def test_calls_that_depend_on_answers_give_a_bound(engine):
    ai = engine.register()
    engine.questions(10)
    for query, expected in {
        f"SELECT id FROM t WHERE {CALL} = 'x'": ("exact", 10),
        f"SELECT {CALL} AS r, count(*) FROM t GROUP BY 1": ("exact", 10),
        f"SELECT ai_query('model', upper({CALL})) FROM t": ("upper", 20),
        f"SELECT ai_query('model', q) FROM (SELECT q, {CALL} AS r FROM t) WHERE r = 'x'": ("upper", 20),
        f"SELECT CASE WHEN {CALL} = 'x' THEN ai_query('model', q) ELSE ai_query('bot', id) END FROM t": (
            "upper",
            30,
        ),
        f"SELECT ai_query('model', max(q)) FROM (SELECT q, {CALL} AS r FROM t) GROUP BY r": ("lower", 10),
    }.items():
        estimate = ai.estimate(query)
        assert (estimate.bound, estimate.calls) == expected, query
    assert str(estimate).startswith("At least 10 calls")


def test_calls_in_a_view_are_unknown(engine, server):
    ai = engine.register()
    engine.questions(3)
    ai.sql("CREATE OR REPLACE TEMP VIEW hidden AS SELECT q, ai_query('model', 'hi') AS r FROM t")
    for query in ["SELECT * FROM hidden", "SELECT ai_query('bot', r) FROM hidden"]:
        estimate = ai.estimate(query)
        assert (estimate.bound, estimate.calls) == ("unknown", None)
    assert server.count == 0


@pytest.mark.parametrize(
    "statement",
    [
        f"UPDATE t SET q = {CALL}",
        f"PIVOT t ON {CALL} USING count(*)",
        "FROM unnest(string_split(ai_query('model', 'a b'), ' '))",
        "FROM t LIMIT len(ai_query('model', 'hi'))",
        f"DELETE FROM t; SELECT {CALL} FROM t",
    ],
)
def test_what_duckdb_runs_while_binding_is_not_sent(duckdb_engine, server, statement):
    ai = duckdb_engine.register()
    duckdb_engine.questions(3)
    ai.explain(statement)
    assert ai.estimate(statement).calls in (None, 1)
    assert server.count == 0
    assert duckdb_engine.column("SELECT q FROM t") == ["q0", "q1", "q2"]


def test_stored_answers_are_subtracted(engine):
    ai = engine.register()
    engine.questions(10, distinct=2)
    with ai.run("half"):
        engine.rows(ai.sql(f"SELECT {CALL} FROM t WHERE id < 4"))
        assert ai.estimate(f"SELECT {CALL} FROM t WHERE id < 4").calls == 0
        assert ai.estimate(f"SELECT {CALL} FROM t").calls == 10
    with ai.run("half"):
        estimate = ai.estimate(f"SELECT {CALL} FROM t")
    assert (estimate.calls, estimate.reused) == (6, 4)
