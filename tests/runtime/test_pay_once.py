"""Engines evaluate an expression again when it suits them. The server must never notice."""

import pytest

from tests.stand_ins.counting import echo, status

both_flavours = pytest.mark.parametrize("endpoint", ["model", "bot"])


def numbered(call):
    return f"{call.text} #{call.repeat}"


@pytest.mark.slow
@both_flavours
def test_using_a_result_again_costs_nothing(engine, server, endpoint):
    engine.register()
    engine.questions(100)
    call = f"ai_query('{endpoint}', q, failOnError => false)"
    inner = f"SELECT id, {call} AS r FROM t"
    unnested = f"unnest({call})" if engine.name == "duckdb" else f"inline(array({call}))"
    for query in [
        f"SELECT r.result FROM ({inner}) WHERE r.errorMessage IS NULL",
        f"WITH asked AS ({inner}) SELECT r.result FROM asked WHERE r.errorMessage IS NULL",
        f"SELECT r.* FROM ({inner})",
        f"{inner} ORDER BY r",
        f"SELECT {unnested} FROM t",
        f"SELECT r.result, count(*) FROM ({inner}) GROUP BY 1 ORDER BY 1",
        f"SELECT {call}.result, {call}.errorMessage FROM t",
        f"SELECT CASE ai_query('{endpoint}', q) WHEN 'a' THEN 1 WHEN 'b' THEN 2 ELSE 3 END FROM t",
        f"SELECT nullif(ai_query('{endpoint}', q), 'a') FROM t",
        f"SELECT id FROM t WHERE ai_query('{endpoint}', q) BETWEEN 'a' AND 'z'",
        f"SELECT id FROM t WHERE ai_query('{endpoint}', q) = 'a' OR ai_query('{endpoint}', q) > 'b'",
        f"SELECT ai_query('{endpoint}', q) FROM t WHERE ai_query('{endpoint}', t.q) > 'a'",
        f"SELECT CASE WHEN id >= 0 THEN nullif(ai_query('{endpoint}', q), 'a') END FROM t",
    ]:
        before = server.count
        assert len(engine.rows(query)) == 100
        assert server.count - before == 100, query


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["q", "'constant'", "ai_query('bot', q)"])
def test_unnest_does_not_mix_agent_runs(duckdb_engine, server, request_):
    server.answer = numbered
    duckdb_engine.register()
    duckdb_engine.questions(3000, distinct=10)
    rows = duckdb_engine.arrow(f"SELECT unnest(ai_invoke('bot', {request_})) FROM t").to_pylist()
    assert server.count == (6000 if "ai_query" in request_ else 3000)
    assert len({row["result"] for row in rows}) == 3000
    assert all(row["result"] in row["raw"] for row in rows)


def test_unnest_of_a_call_with_a_random_option_is_one_call(duckdb_engine, server):
    duckdb_engine.register()
    duckdb_engine.questions(4)
    duckdb_engine.rows("SELECT unnest(ai_invoke('bot', q, sessionId => uuid())) FROM t")
    assert server.count == 4


def test_each_row_of_values_is_a_row(duckdb_engine, server):
    duckdb_engine.register()
    duckdb_engine.rows("FROM (VALUES (1, ai_query('bot', 'same')), (2, ai_query('bot', 'same')))")
    assert server.count == 2


def test_a_stable_call_may_stand_wherever_a_function_may(duckdb_engine, server):
    duckdb_engine.register()
    duckdb_engine.questions(5)
    query = (
        "SELECT ai_query('model', q) AS r, rank() OVER (ORDER BY ai_query('model', q)) FROM t WHERE r > 'a'"
    )
    assert sorted(duckdb_engine.rows(query)) == [(f"echo: q{i}", i + 1) for i in range(5)]
    assert server.count == 5


@pytest.mark.parametrize("use", ["{}", "upper({})", "{} || '!'", "[{}][1]", "length({}) + 1"])
def test_a_call_on_constants_is_made_once_and_only_when_the_query_runs(duckdb_engine, server, con, use):
    duckdb_engine.register()
    relation = con.sql("SELECT " + use.format("ai_query('model', 'hi')"))
    relation.explain()
    assert server.count == 0
    relation.fetchall()
    assert server.count == 1


@pytest.mark.parametrize("endpoint", ["model", "bot"])
def test_a_call_in_a_table_functions_argument_is_made_once(duckdb_engine, server, endpoint):
    duckdb_engine.register()
    assert duckdb_engine.column(f"FROM unnest(string_split(ai_query('{endpoint}', 'a'), ' '))") == [
        "echo:",
        "a",
    ]
    assert server.count == 1


@pytest.mark.slow
def test_endpoints_at_one_address_keep_their_own_answers(engine, server):
    server.answer = lambda call: call.headers["X-Variant"]
    for name, variant, key in [
        ("a", "1", "old"),
        ("b", "2", "old"),
        ("a", "3", "old"),
        ("a", "3", "rotated"),
    ]:
        endpoint = server.endpoints["model"] | {"headers": {"X-Variant": variant, "X-Api-Key": key}}
        with engine.register(endpoints={name: endpoint}).run("variants"):
            assert engine.value(f"SELECT ai_query('{name}', 'hi')") == variant
    assert server.count == 3


def test_numbers_that_json_cannot_tell_apart_are_different_requests(engine):
    engine.register()
    engine.table("t", {"x": [float("nan"), float("inf"), -float("inf")]}, partitions=1)
    assert engine.column("SELECT ai_query('model', x) FROM t") == ["echo: nan", "echo: inf", "echo: -inf"]


def test_equal_prompts_to_a_model_share_a_call(engine, server):
    engine.register()
    engine.questions(10_000, distinct=10)
    assert engine.value("SELECT count(DISTINCT r) FROM (SELECT ai_query('model', q) AS r FROM t)") == 10
    assert server.count == 10


@pytest.mark.parametrize("request_", ["q", "'constant'"])
@pytest.mark.parametrize(
    "call", ["ai_query('bot', {})", """ai_query('model', {}, modelParameters => '{{"temperature": 1}}')"""]
)
def test_equal_rows_get_their_own_samples(engine, server, call, request_):
    server.answer = numbered
    engine.register()
    engine.questions(10, distinct=1)
    assert len(set(engine.column(f"SELECT {call.format(request_)} FROM t"))) == 10
    assert server.count == 10


def test_a_temperature_inside_a_row_is_refused(engine, server):
    engine.register()
    error = engine.error("""SELECT ai_query('model', 'hi', extraBody => '{"temperature": 1}')""")
    assert "Put temperature in modelParameters" in str(error)
    assert server.count == 0


@pytest.mark.parametrize("request_", ["q", "'constant'"])
def test_both_sides_of_a_union_are_called(engine, server, request_):
    server.answer = numbered
    engine.register()
    engine.questions(20, distinct=2)
    side = f"SELECT ai_query('bot', {request_}) FROM t"
    assert len(set(engine.column(f"{side} UNION ALL {side}"))) == 40


def test_both_sides_of_a_join_are_called(engine, server):
    server.answer = numbered
    engine.register()
    engine.questions(20)
    side = "(SELECT id, ai_query('bot', q) AS r FROM t)"
    assert engine.value(f"SELECT count(*) FROM {side} a JOIN {side} b USING (id) WHERE a.r <> b.r") == 20
    assert server.count == 40


def test_two_columns_with_equal_text_are_two_calls(engine, server):
    server.answer = numbered
    engine.register()
    engine.table("t", {"a": ["x", "y"], "b": ["y", "x"]}, partitions=1)
    rows = engine.rows("SELECT ai_query('bot', a), ai_query('bot', b) FROM t")
    assert len({answer for row in rows for answer in row}) == 4


def test_a_constant_call_written_twice_is_one_call(engine, server):
    engine.register()
    assert engine.rows("SELECT ai_invoke('bot', 'hi').result, ai_invoke('bot', 'hi').status") == [
        ("echo: hi", "completed")
    ]
    assert server.count == 1


def test_a_row_key_makes_one_call_for_each_key(engine, server):
    server.answer = numbered
    engine.register()
    engine.questions(30, distinct=1)
    assert engine.value("SELECT count(DISTINCT ai_query('bot', q, rowKey => id % 5)) FROM t") == 5
    assert server.count == 5
    assert "rowKey" not in str(server.received[0].body)


@both_flavours
def test_a_failure_is_as_stable_as_an_answer(engine, server, endpoint):
    server.answer = lambda call: status(400) if call.text.endswith("7") and not call.repeat else echo(call)
    engine.register()
    engine.questions(100)
    inner = f"SELECT ai_query('{endpoint}', q, failOnError => false) AS r FROM t"
    results = engine.column(f"SELECT r.result FROM ({inner}) WHERE r.errorMessage IS NULL ORDER BY 1")
    assert len(results) == 90
    assert None not in results
    assert server.count == 100


@both_flavours
def test_a_new_statement_calls_again(engine, server, endpoint):
    server.answer = numbered
    engine.register()
    query = f"SELECT ai_query('{endpoint}', 'hi')"
    answers = [engine.value(run(query)) for run in (engine.connection.sql, engine.ai.sql) for _ in range(2)]
    assert answers == [f"hi #{n}" for n in range(4)]


def test_a_limit_bounds_the_calls(engine, server):
    server.delay = 0.05
    engine.register(max_concurrency=8)
    engine.questions(100_000)
    assert len(engine.fetch("SELECT ai_query('model', q) FROM t LIMIT 5")) == 5
    assert server.count <= 6
    assert len(engine.fetch("SELECT ai_query('bot', q) FROM t LIMIT 5")) == 5
    engine.ai.close()
    assert server.count <= 6 + 20 * 8


@pytest.mark.parametrize(("endpoint", "most"), [("model", 6), ("bot", 20 * 8)])
def test_showing_five_rows_bounds_the_calls(engine, server, capsys, endpoint, most):
    server.delay = 0.05
    ai = engine.register(max_concurrency=8)
    engine.questions(100_000)
    frame = engine.connection.sql(f"SELECT ai_query('{endpoint}', q) FROM t")
    frame.show(5) if engine.name == "spark" else frame.limit(5).show()
    ai.close()
    assert capsys.readouterr().out.count("echo: ") == 5
    assert server.count <= most
