"""Each rule, by the calls that the server counts."""

import pyarrow as pa
import pytest

both_flavours = pytest.mark.parametrize("endpoint", ["model", "bot"])


def numbered(call):
    return f"{call.text} #{call.repeat}"


@pytest.mark.slow
@both_flavours
def test_only_the_needed_rows_are_sent(engine, calls_of, endpoint):
    ai = engine.register()
    engine.questions(100_000)
    call = f"ai_query('{endpoint}', q)"
    last = [(id, f"echo: q{id}") for id in range(99_999, 99_994, -1)]
    assert calls_of(engine, ai.sql(f"SELECT id, {call} FROM t ORDER BY id DESC LIMIT 5")) == (last, 5)
    assert calls_of(engine, ai.sql(f"SELECT id FROM t WHERE {call} = 'x' AND id % 1000 = 0")) == ([], 100)
    rows, calls = calls_of(engine, ai.sql(f"SELECT CASE WHEN id < 3 THEN {call} END FROM t"))
    assert (len(rows), calls) == (100_000, 3)


@both_flavours
def test_outer_filters_limits_and_branches(engine, calls_of, endpoint):
    ai = engine.register()
    engine.questions(200)
    call = f"ai_query('{endpoint}', q)"
    asked = f"WITH a AS (SELECT *, {call} AS r FROM t), b AS (SELECT id + 1 AS n, r FROM a)"
    for query, expected in {
        f"{asked} SELECT * FROM b WHERE r <> 'x' AND n <= 4": 4,
        f"{asked} SELECT r FROM b ORDER BY n LIMIT 2": 2,
        f"SELECT coalesce(CASE WHEN id > 2 THEN 'known' END, {call}) FROM t": 3,
        f"SELECT id % 50 AS k, ai_query('{endpoint}', max(q)) FROM t GROUP BY k ORDER BY 1 LIMIT 2": 2,
        f"SELECT ai_query('{endpoint}', q || '?') FROM t WHERE {call} = 'echo: q7' AND id < 10": 11,
        f"SELECT if(id < 5, {call}, ai_query('{endpoint}', id)) FROM t WHERE {call} > 'a' AND id < 10 LIMIT 20": 15,
    }.items():
        assert calls_of(engine, ai.sql(query))[1] == expected, query


def test_functions_that_only_the_engine_knows(engine, calls_of):
    ai = engine.register()
    engine.questions(50)
    function = {"duckdb": "url_encode({})", "spark": "from_csv({}, 'a STRING')"}[engine.name]
    inner = f"""SELECT id, q, {function.format("ai_query('bot', q)")} AS r FROM t"""
    assert (
        calls_of(engine, ai.sql(f"SELECT * FROM ({inner}) WHERE hash(id) IS NOT NULL ORDER BY id LIMIT 2"))[1]
        == 2
    )


def test_from_first(duckdb_engine, calls_of):
    ai = duckdb_engine.register()
    duckdb_engine.questions(50)
    query = "WITH a AS (FROM t SELECT id, ai_query('bot', q) AS r), b AS (FROM a) FROM b WHERE id = 1"
    assert calls_of(duckdb_engine, ai.sql(query)) == ([(1, "echo: q1")], 1)


def test_a_random_branch_is_drawn_once(engine, calls_of):
    ai = engine.register()
    engine.questions(100)
    query = "SELECT CASE WHEN random() < 0.5 THEN ai_query('bot', q) ELSE 'skipped' END FROM t"
    rows, calls = calls_of(engine, ai.sql(query))
    assert (None,) not in rows
    assert calls == 100 - rows.count(("skipped",))


def test_a_branch_still_protects_its_arguments(engine):
    ai = engine.register()
    engine.table("t", {"s": ["1", "x"]}, partitions=1)
    query = "SELECT CASE WHEN s <> 'x' THEN ai_query('bot', CAST(s AS INT) + 1) END FROM t ORDER BY s LIMIT 2"
    assert engine.column(ai.sql(query)) == ["echo: 2", None]


def test_agents_in_aggregates_and_joins(engine, calls_of):
    ai = engine.register()
    engine.questions(6)
    engine.table("u", {"said": ["echo: q1", "echo: q4", "other"]}, partitions=1)
    assert calls_of(engine, ai.sql("SELECT max(ai_query('bot', q)) FROM t")) == ([("echo: q5",)], 6)
    joined = ai.sql("SELECT * FROM t JOIN u ON ai_query('bot', q) = u.said ORDER BY id")
    assert calls_of(engine, joined) == ([(1, "q1", "echo: q1"), (4, "q4", "echo: q4")], 6)
    pairs = ai.sql("SELECT id FROM t JOIN u ON ai_query('bot', t.q || u.said) = 'echo: q2other'")
    assert calls_of(engine, pairs) == ([(2,)], 18)


def test_a_call_written_twice_is_one_answer(engine, server, calls_of):
    server.answer = numbered
    ai = engine.register()
    engine.questions(20, distinct=1)
    query = "SELECT ai_query('bot', t.q) FROM t WHERE AI_QUERY('bot', request => q) LIKE '%7'"
    rows, calls = calls_of(engine, ai.sql(query))
    assert (sorted(rows), calls) == ([("q0 #17",), ("q0 #7",)], 20)


@pytest.mark.slow
def test_copies_are_one_call_wherever_they_stand(engine, calls_of):
    ai = engine.register()
    engine.questions(6)
    engine.table("u", {"n": [1, 4], "said": ["echo: q1", "echo: q4"]}, partitions=1)
    call, lenient = "ai_query('bot', q)", "ai_query('bot', q, failOnError => false)"
    for query, expected in {
        f"SELECT {lenient}.result, {lenient}.errorMessage FROM t ORDER BY id LIMIT 2": 2,
        f"SELECT {call} AS a, ai_query('bot', a) FROM t ORDER BY id LIMIT 2": 4,
        "SELECT ai_query('bot', max(q)), upper(ai_query('bot', max(q))) FROM t GROUP BY id % 2": 2,
        f"SELECT if(row_number() OVER (ORDER BY id) = 1, {call}, ''), {call} FROM t": 6,
        f"SELECT {call} FROM t JOIN u ON {call} = said": 6,
        f"SELECT {call} FROM t JOIN u ON id = n WHERE ai_query('bot', t.q) > 'a'": 2,
        f"SELECT if(ai_query('bot', id) > 'a', {call}, '') FROM t WHERE {call} > 'a' ORDER BY id LIMIT 2": 12,
    }.items():
        assert calls_of(engine, ai.sql(query))[1] == expected, query


@pytest.mark.parametrize(
    "query",
    [
        "SELECT {0} AS q FROM t ORDER BY {0} LIMIT 2",
        "SELECT {0}, list_transform([1], lambda n: {0}) FROM t",
        "SELECT {0} FROM t WHERE {0} > 'a' GROUP BY q",
        "SELECT {0}, if(id < 3, ai_query('bot', q, failOnError => false).result, '') FROM t",
        "FROM (SELECT #1, {0} AS r FROM t) WHERE r > 'a' UNION ALL SELECT 0, ai_query('bot', NULL)",
    ],
)
def test_copies_that_cannot_be_moved_are_left_to_duckdb(duckdb_engine, calls_of, query):
    ai = duckdb_engine.register()
    duckdb_engine.questions(6)
    assert calls_of(duckdb_engine, ai.sql(query.format("ai_query('bot', q)")))[1] == 6


def test_copies_with_a_users_function_are_one_call_unless_it_is_random(duckdb_engine, con, calls_of):
    ai = duckdb_engine.register()
    duckdb_engine.questions(6)
    con.execute("CREATE MACRO fixed(q) AS q || '?'; CREATE MACRO varied(q) AS q || uuid()")
    query = "SELECT ai_query('bot', {0}(q)) = ai_query('bot', {0}(q)) FROM t ORDER BY id LIMIT 2"
    assert calls_of(duckdb_engine, ai.sql(query.format("fixed"))) == ([(True,)] * 2, 2)
    assert duckdb_engine.column(ai.sql(query.format("varied"))) == [False] * 2


def test_sparks_product_does_not_call_again(spark_engine, calls_of):
    ai = spark_engine.register()
    spark_engine.questions(6)
    query = (
        "SELECT /*+ SHUFFLE_REPLICATE_NL(a) */ * FROM (SELECT ai_query('bot', q) AS r FROM t) a CROSS JOIN t"
    )
    rows, calls = calls_of(spark_engine, ai.sql(query))
    assert (len(rows), calls) == (36, 6)


def test_an_alias_of_a_call_in_where(duckdb_engine, calls_of):
    ai = duckdb_engine.register()
    duckdb_engine.questions(5)
    query = "SELECT ai_query('bot', q) AS r, upper(r) FROM t WHERE r = 'echo: q1'"
    assert calls_of(duckdb_engine, ai.sql(query)) == ([("echo: q1", "ECHO: Q1")], 5)


@pytest.mark.slow
@both_flavours
def test_sparse_rows_and_independent_calls_fill_the_slots(duckdb_engine, server, endpoint):
    server.delay = lambda call: 0 if server.peak >= 200 else 2
    ai = duckdb_engine.register(max_concurrency=256)
    duckdb_engine.questions(10_000)
    calls = f"ai_query('{endpoint}', q), ai_query('{endpoint}', q || '?')"
    rows = duckdb_engine.rows(ai.sql(f"SELECT {calls} FROM t WHERE id % 100 = 0"))
    assert rows == [(f"echo: q{id}", f"echo: q{id}?") for id in range(0, 10_000, 100)]
    assert server.peak == 200


def test_a_small_limit_on_the_relation_is_planned(duckdb_engine, server, calls_of):
    ai = duckdb_engine.register()
    frame = pa.table({"id": range(100_000)})
    with ai.run("first"):
        relation = ai.sql("SELECT ai_query('bot', id) FROM frame WHERE id < ? ORDER BY id DESC;", [9000])
    del frame
    assert calls_of(duckdb_engine, relation.limit(2, offset=1)) == ([("echo: 8998",), ("echo: 8997",)], 2)
    assert calls_of(duckdb_engine, relation.head(2)) == ([("echo: 8999",), ("echo: 8998",)], 1)


@pytest.mark.slow
def test_any_other_limit_does_not_pay_for_the_table(duckdb_engine, server):
    ai = duckdb_engine.register()
    duckdb_engine.questions(100_000)
    assert len(ai.sql("SELECT ai_query('bot', q) AS r FROM t").select("r").limit(5).fetchall()) == 5
    ai.close()
    assert server.count <= 3 * 2048
