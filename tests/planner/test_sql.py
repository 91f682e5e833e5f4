"""What `ai.sql` keeps as it is."""

import pandas as pd
import pytest

CALL = "ai_query('bot', q)"


@pytest.mark.parametrize(
    "query",
    [
        f"FROM t SELECT id, {CALL} WHERE id < 3 -- a comment",
        f"SELECT DISTINCT /* why */ {CALL}, id // 2, FROM t WHERE id::TEXT SIMILAR TO '[1-3]' ORDER BY ALL;",
        f"SELECT * EXCLUDE (id), upper(q) AS q, r: {CALL} FROM t ORDER BY id DESC LIMIT 2",
        f"SELECT * REPLACE (-id AS id), {CALL} FROM t ORDER BY id LIMIT 2",
        f"SELECT * FROM (SELECT * REPLACE (-id AS id), {CALL} AS r FROM t) WHERE id < -3",
        f"SELECT -id AS id, {CALL} FROM t WHERE id > 1 ORDER BY id LIMIT 2",
        f"SELECT COLUMNS('i.*'), {CALL} FROM t ORDER BY #1 DESC LIMIT 2",
        "SELECT upper(q) AS q, ai_query('bot', q.concat('x')) FROM t ORDER BY id LIMIT 2",
        "SELECT q.ai_gen(endpoint => 'model') FROM t ORDER BY id LIMIT 2",
        "SELECT ai_query('bot', to_json(t)::TEXT), rowid FROM t WHERE id < 2",
        "SELECT ai_query('bot', to_json(struct_pack(a.id, b.q))::TEXT), b.id FROM t a JOIN t b ON a.id = b.id + 1",
        "SELECT ai_query('bot', 'two\n  lines ''' || E'\\n' || $$?$$ || q) FROM t LIMIT 2",
        "SELECT ai_query('bot', list_transform([q], lambda id: id || q)[1]) FROM t WHERE id = 2",
        f"SELECT unnest([1, 2]), {CALL} FROM t ORDER BY id, 1 LIMIT 3",
        "SELECT unnest(ai_query('bot', q, failOnError := false)) FROM t WHERE id < 2",
        f"SELECT histogram({CALL}) FROM t LIMIT 1",
        f"SELECT {CALL}, sum(id) OVER w FROM t WINDOW w AS (ORDER BY id) QUALIFY sum(id) OVER w > 3 ORDER BY id",
        f"SELECT DISTINCT ON (id % 2) id, {CALL} FROM t ORDER BY id % 2, id DESC",
        f"SELECT id, (SELECT {CALL} FROM t i WHERE i.id = o.id + 1 LIMIT 1) FROM t o ORDER BY id",
        f"SELECT {CALL}, (SELECT max(q) FROM t i WHERE i.id < t.id) FROM t ORDER BY id",
        f"SELECT * FROM (SELECT id, {CALL} FROM t) s(q, id) WHERE q < 2",
        f"SELECT * FROM (SELECT id, {CALL} AS r FROM t) a POSITIONAL JOIN t b WHERE a.id > 2",
        f"SELECT * FROM (SELECT id, max({CALL}) FROM t GROUP BY ROLLUP (id)) WHERE id IS NULL",
        f"WITH t AS (SELECT id * 2 AS id, {CALL} AS q FROM t) SELECT *, {CALL} FROM t WHERE id = 4",
        f"WITH RECURSIVE c AS (SELECT 'a' AS q UNION ALL SELECT {CALL} FROM c WHERE len(q) < 9) FROM c",
        "SELECT ai_query('bot', 'c'), count(*) FROM t WHERE id < 0 GROUP BY ALL",
        "SELECT id % 2 AS k, ai_query('bot', max(q), rowKey => uuid()) FROM t GROUP BY ALL ORDER BY k LIMIT 3",
        f"WITH a AS (SELECT id, {CALL} FROM t) SELECT (SELECT count(*) FROM query_table('a')) FROM a WHERE id < 2",
        "FROM t FULL JOIN (SELECT 9 AS id) u USING (id) SELECT id, t.id, ai_query('bot', q) ORDER BY 1",
        f"(SELECT {CALL} FROM t ORDER BY id LIMIT 1) UNION ALL SELECT q FROM t ORDER BY 1 LIMIT 3",
        "SELECT ai_query('bot', to_json(struct_pack(ID, t.Q))::TEXT) FROM t",
        f"SELECT to_json(s) FROM (SELECT ID, id+1, {CALL} AS r FROM t) s",
        f"UNPIVOT (SELECT Q, {CALL} AS r FROM t) ON q, r",
        """SELECT ai_query('bot', q || "1"), ai_query('bot', q || 1) FROM t AS t("1")""",
        """SELECT ai_query('bot', "É"), ai_query('bot', "é") FROM t AS t("É", "é")""",
    ],
)
def test_unusual_syntax_gives_the_plain_result(duckdb_engine, query):
    ai = duckdb_engine.register(default_endpoint="model")
    duckdb_engine.questions(6)
    assert duckdb_engine.arrow(ai.sql(query)).equals(duckdb_engine.arrow(query))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT ai_query('bot', to_json(struct(a.id, b.id))), a.q FROM t a JOIN t b ON a.id = b.id + 1 ORDER BY a.q",
        "SELECT ai_query('bot', to_json(struct(*))) FROM t ORDER BY id LIMIT 2",
        f"SELECT to_json(struct({CALL}, id)) FROM t ORDER BY id LIMIT 2",
        f"SELECT {CALL}, x, 'a\\'b' \"c\" FROM t LATERAL VIEW explode(array(1, 2)) e AS x WHERE id < 2 ORDER BY 1, 2",
    ],
)
def test_sparks_syntax_gives_the_plain_result(spark_engine, query):
    ai = spark_engine.register()
    spark_engine.questions(4)
    assert spark_engine.arrow(ai.sql(query)).to_pylist() == spark_engine.arrow(query).to_pylist()


def test_a_macro_sees_the_whole_cte(duckdb_engine, con):
    ai = duckdb_engine.register()
    duckdb_engine.questions(6)
    con.execute("CREATE MACRO total() AS (SELECT count(*) FROM t)")
    query = f"WITH t AS (SELECT id, {CALL} FROM t WHERE id < 4) SELECT total() FROM t WHERE id = 0"
    assert ai.sql(query).fetchall() == con.sql(query).fetchall() == [(4,)]


def test_named_parameters_and_a_prefix(engine, calls_of):
    ai = engine.register(prefix="my_")
    engine.questions(50)
    query = "SELECT my_ai_query($who, q || $end) FROM t ORDER BY id LIMIT $n"
    result = ai.sql(
        query.replace("$", "$" if engine.name == "duckdb" else ":"), {"who": "bot", "end": "'?", "n": 1}
    )
    assert calls_of(engine, result) == ([("echo: q0'?",)], 1)


def test_statements_that_write_are_planned(engine, server):
    ai = engine.register()
    engine.questions(50)
    query = f"SELECT id, {CALL} AS r FROM t ORDER BY id LIMIT 2"
    ai.sql(f"CREATE TABLE answers AS {query}")
    ai.sql(f"INSERT INTO answers (id, r) {query};")
    assert engine.column("SELECT r FROM answers ORDER BY r") == ["echo: q0"] * 2 + ["echo: q1"] * 2
    assert server.count == 4
    ai.sql("DROP TABLE answers")


def test_a_mistake_gets_the_engines_own_error(engine):
    ai = engine.register()
    engine.questions(1)
    with pytest.raises(Exception, match="missing") as caught:
        ai.sql("SELECT ai_query('bot', missing) FROM t LIMIT 1")
    assert "__rows" not in str(caught.value)


@pytest.mark.parametrize(
    "query", [f"SELECT {CALL} FROM t ORDER BY id LIMIT 2", "SELECT ai_query('bot', 'hi')"]
)
def test_a_result_stays_in_its_run(engine, server, query):
    ai = engine.register()
    engine.questions(5)
    name = "it's \\ ${a}"
    with ai.run(name):
        result = ai.sql(query)
    first, calls = engine.arrow(result), server.count
    with ai.run(name) as run:
        assert engine.arrow(ai.sql(query)).equals(first)
    assert server.count == calls == run.reused
    assert first.column_names == engine.connection.sql(query).columns


def test_the_callers_variables_are_tables(duckdb_engine, calls_of):
    ai = duckdb_engine.register()
    query = pd.DataFrame({"q": ["b", "a"]})
    result = ai.sql(f"SELECT {CALL} FROM query ORDER BY q LIMIT 1")
    assert calls_of(duckdb_engine, result) == ([(f"echo: {query.q[1]}",)], 1)


def test_planning_and_estimating_leave_a_transaction_open(duckdb_engine, con):
    ai = duckdb_engine.register()
    con.execute("BEGIN; CREATE TABLE t AS SELECT 'a' AS q")
    query = f"SELECT {CALL} AS r FROM t WHERE r <> 'x'"
    assert ai.estimate(query).calls == 1
    assert ai.sql(query).fetchall() == [("echo: a",)]
    con.execute("ROLLBACK")
    assert con.sql("SHOW TABLES").fetchall() == []


def test_the_engines_explain_sends_nothing(duckdb_engine, server):
    ai = duckdb_engine.register()
    assert ai.sql("EXPLAIN SELECT ai_query('model', 'hi')").fetchall()
    assert server.count == 0
