"""A row is right, or the statement is refused. `ai.sql` is never refused."""

import duckdb
import pytest

from tests.stand_ins.counting import status

CALL = "ai_query('bot', q)"
TRIED = "ai_query('bot', q, failOnError => false)"


@pytest.fixture(autouse=True)
def _own_answers(server):
    server.answer = lambda call: f"{call.text} #{call.number}"


@pytest.fixture(params=["plain", "planned"])
def run(request, engine):
    ai = engine.register()
    return ai.sql if request.param == "planned" else engine.connection.sql


@pytest.fixture(params=["plain", "planned"])
def run_on_duckdb(request, duckdb_engine):
    ai = duckdb_engine.register()
    return ai.sql if request.param == "planned" else duckdb_engine.connection.sql


def rows_or_refusal(engine, run, query):
    """None where plain SQL on DuckDB is refused."""
    try:
        return engine.rows(run(query))
    except Exception as error:
        assert engine.name == "duckdb" and run != engine.ai.sql
        assert "Run the query through ai.sql, or give the call a rowKey" in str(error)
        return None


def test_a_filter_on_the_call_lets_no_failed_row_through(engine, server, run):
    server.answer = lambda call: status(400) if call.number % 10 < 3 else f"#{call.number}"
    engine.questions(200, distinct=5)
    rows = rows_or_refusal(engine, run, f"SELECT {TRIED}.result FROM t WHERE {TRIED}.errorMessage IS NULL")
    assert rows is None or (len(set(rows)), rows.count((None,))) == (140, 0)
    assert server.count == 200


def test_two_branches_do_not_share_a_sample(engine, server, run):
    engine.questions(12, distinct=3)
    rows = rows_or_refusal(engine, run, f"SELECT CASE WHEN id < 6 THEN {CALL} ELSE lower({CALL}) END FROM t")
    assert rows is None or len(set(rows)) == server.count == 12


@pytest.mark.parametrize("distinct", [20, 4])
def test_a_call_written_twice_in_a_view_is_one_call(engine, server, run, distinct):
    engine.questions(20, distinct)
    engine.connection.sql(
        f"CREATE OR REPLACE TEMP VIEW twice AS SELECT {CALL} AS r FROM t WHERE {CALL} > 'a'"
    )
    assert len(set(engine.column(run("SELECT * FROM twice")))) == server.count == 20


def test_a_call_written_twice_in_a_function_is_one_call(engine, server, run):
    engine.questions(20)
    body = "CASE WHEN ai_query('bot', x) NOT LIKE 'q1 %' THEN ai_query('bot', x) END"
    kind = (
        "MACRO twice(x) AS" if engine.name == "duckdb" else "FUNCTION twice(x STRING) RETURNS STRING RETURN"
    )
    engine.connection.sql(f"CREATE OR REPLACE TEMP {kind} {body}")
    assert len(set(engine.column(run("SELECT twice(q) FROM t")))) == server.count == 20


def test_the_sides_of_a_union_in_a_view_are_separate(engine, server, run):
    engine.questions(10)
    side = f"SELECT CASE WHEN id >= 0 THEN {CALL} END AS r FROM t"
    engine.connection.sql(f"CREATE OR REPLACE TEMP VIEW sides AS {side} UNION ALL {side}")
    assert len(set(engine.column(run("SELECT * FROM sides")))) == server.count == 20


def test_a_product_does_not_call_again(spark_engine, spark, server):
    spark_engine.register()
    spark_engine.questions(8, distinct=2)
    query = f"SELECT /*+ SHUFFLE_REPLICATE_NL(a) */ a.id, r FROM (SELECT id, {CALL} r FROM t) a, range(0, 3, 1, 3)"
    assert len(set(spark_engine.rows(query))) == server.count == 8


@pytest.mark.parametrize("around", ["SELECT * FROM ({})", "CREATE TABLE p AS FROM ({})"])
def test_planning_a_pivot_within_a_query_sends_nothing(duckdb_engine, server, around):
    duckdb_engine.questions(6, distinct=2)
    ai, query = (
        duckdb_engine.register(),
        around.format(f"PIVOT (SELECT {CALL} AS r FROM t) ON r USING count(*)"),
    )
    ai.explain(query)
    ai.estimate(query)
    assert server.count == 0
    result = ai.sql(query)
    assert (ai.sql("FROM p") if "TABLE" in around else result).fetchall() == [(1,) * 6]
    assert server.count == 6


@pytest.mark.parametrize("on", ["r", "r, s"])
def test_a_pivot_that_finds_its_columns_calls_once(duckdb_engine, server, run_on_duckdb, on):
    duckdb_engine.questions(20, distinct=4)
    query = f"PIVOT (SELECT r, r[1] AS s FROM (SELECT {CALL} AS r FROM t)) ON {on} USING count(*)"
    assert sum(run_on_duckdb(query).fetchall()[0][-20:]) == server.count == 20


@pytest.mark.parametrize("how", ["", "MATERIALIZED", "NOT MATERIALIZED"])
@pytest.mark.parametrize("end", ["", "LIMIT 99"])
def test_a_cte_that_is_read_twice_calls_once(duckdb_engine, server, run_on_duckdb, how, end):
    duckdb_engine.questions(10, distinct=4)
    query = f"WITH s AS {how} (SELECT {CALL} FROM t) FROM s UNION ALL FROM s {end}"
    rows = rows_or_refusal(duckdb_engine, run_on_duckdb, query)
    assert len(set(rows)) == server.count == 10 if rows else how == "NOT MATERIALIZED" and server.count <= 10


def test_a_relation_that_is_used_twice_in_one_query_does_not_call_twice(duckdb_engine, server, con):
    duckdb_engine.register()
    duckdb_engine.questions(10)
    relation = con.sql(f"SELECT {CALL} FROM t")
    assert "Cannot tell which row" in str(duckdb_engine.error(relation.union(relation)))
    assert server.count == 10


def test_unnest_of_a_random_request_is_one_call(duckdb_engine, server, run_on_duckdb):
    duckdb_engine.questions(5)
    query = "SELECT unnest(ai_invoke('bot', q || random())) FROM t"
    rows = rows_or_refusal(duckdb_engine, run_on_duckdb, query)
    assert rows is None or all(row[0] in row[-2] for row in rows)
    assert server.count <= 5


def test_a_relation_and_a_variable_hide_nothing(duckdb_engine, server, con):
    duckdb_engine.register()
    duckdb_engine.questions(10)
    frame = con.table("t").df()
    assert len(con.table("t").filter(f"{CALL} NOT LIKE 'q1 %'").select(CALL).fetchall()) == 9
    assert len(
        con.sql(f"SELECT {CALL} FROM frame f WHERE nullif(ai_query('bot', f.q), '') > 'a'").df()
    ) == len(frame)
    assert server.count == 20


def test_calls_that_cannot_be_seen_are_not_guessed_at(duckdb_engine, server, con):
    ai = duckdb_engine.register()
    duckdb_engine.questions(10)
    con.register("frame", con.table("t").df())
    con.execute(f"CREATE TEMP VIEW hidden AS SELECT {CALL} FROM frame WHERE {CALL} > 'a'")
    assert "Cannot tell which row" in str(duckdb_engine.error("FROM hidden"))
    assert len(ai.sql("FROM hidden").fetchall()) == 10
    assert server.count == 20


@pytest.mark.slow
def test_threads_do_not_mix_up_the_copies_of_a_call(duckdb_engine, server, con, tmp_path):
    duckdb_engine.register(max_concurrency=128)
    con.execute("SET threads = 4")
    con.execute("COPY (SELECT range % 3 AS q FROM range(8192)) TO 'many.parquet' (ROW_GROUP_SIZE 2048)")
    rows = con.sql(f"SELECT {CALL}, lower({CALL}) FROM 'many.parquet'").fetchall()
    assert all(a == b for a, b in rows)
    assert len(set(rows)) == server.count == 8192


@pytest.mark.parametrize(
    "body",
    [
        "(SELECT max(name) FROM people WHERE people.id = c)",
        "list_transform([0], lambda id: 'p' || (c + id))[1]",
    ],
)
@pytest.mark.parametrize("argument", ["id", "t.id"])
def test_a_macro_sends_what_it_does_in_plain_sql(duckdb_engine, server, con, body, argument):
    server.answer, ai = lambda call: call.text, duckdb_engine.register()
    duckdb_engine.questions(4)
    con.execute("CREATE TABLE people AS SELECT id, 'p' || id AS name FROM t")
    con.execute(f"CREATE MACRO greet(c) AS ai_query('bot', {body})")
    query = f"SELECT id, greet({argument}) FROM t ORDER BY id"
    result = ai.sql(query)
    assert result.fetchall() == result.fetchall() == con.sql(query).fetchall()
    assert server.count == 8


@pytest.mark.parametrize(
    "statement",
    [
        f"UPDATE w SET a = {CALL} WHERE id = 0 OR {CALL} LIKE 'q%'",
        f"UPDATE w AS x SET a = CASE WHEN id % 2 = ? THEN {CALL} ELSE lower({CALL}) END",
        f"UPDATE w SET a = s.a FROM (SELECT id, {CALL} AS a FROM t WHERE id = 0 OR {CALL} > '') s WHERE s.id = w.id",
        "DELETE FROM w WHERE id < 3; MERGE INTO w USING (SELECT id, q AS r FROM t) s ON w.id = s.id "
        "WHEN MATCHED THEN UPDATE SET a = ai_query('bot', r) "
        "WHEN NOT MATCHED AND ai_query('bot', r) > '' THEN INSERT VALUES (s.id, r, ai_query('bot', r))",
    ],
)
def test_a_statement_that_changes_a_table_calls_once_for_each_row(duckdb_engine, server, con, statement):
    duckdb_engine.questions(6, distinct=3)
    con.execute("CREATE TABLE w AS SELECT id, q, NULL::TEXT AS a FROM t")
    duckdb_engine.register().sql(statement, [0] if "?" in statement else None)
    assert duckdb_engine.value("SELECT count(DISTINCT a) FROM w WHERE starts_with(a, q)") == server.count == 6


def test_planning_leaves_a_transaction_whole(duckdb_engine, server, con):
    duckdb_engine.questions(6, distinct=3)
    con.execute("CREATE TABLE w AS FROM t")
    ai = duckdb_engine.register()
    con.execute("BEGIN")
    assert len(set(ai.sql(f"UPDATE w SET q = 'x' RETURNING {CALL}").fetchall())) == 6
    con.execute("COMMIT")
    assert duckdb_engine.column("SELECT DISTINCT q FROM w") == ["x"]


@pytest.mark.parametrize("write", ["UPDATE w SET id = id + 1", "INSERT INTO w SELECT 6, 'new'"])
@pytest.mark.parametrize("reader", [f"SELECT *, {CALL} FROM x", f"UPDATE other SET q = {CALL}"])
def test_a_cte_that_writes_runs_once(duckdb_engine, con, write, reader):
    duckdb_engine.questions(6)
    con.execute("CREATE TABLE w AS FROM t; CREATE TABLE other AS FROM t")
    duckdb_engine.register().sql(f"WITH x AS ({write} RETURNING *) {reader}").fetchall()
    assert duckdb_engine.value("SELECT sum(id) FROM w") == 21


def test_each_cell_of_a_columns_expression_has_its_own_call(duckdb_engine, server):
    result = duckdb_engine.register().sql(
        "SELECT ai_query('bot', COLUMNS(*)) FROM (VALUES ('x', 'x')) v(a, b)"
    )
    assert len(set(*result.fetchall())) == server.count == 2


def test_where_may_use_a_field_of_a_calls_alias(duckdb_engine, server):
    server.answer = lambda call: status(400) if call.number < 2 else f"#{call.number}"
    duckdb_engine.questions(6, distinct=2)
    result = duckdb_engine.register().sql("SELECT ai_invoke('bot', q) r FROM t WHERE r.status = 'completed'")
    assert len({r["result"] for (r,) in result.fetchall()}) == len(result.fetchall()) == 4
    assert server.count == 6


@pytest.mark.parametrize(
    "statement",
    [
        f"SELECT {CALL} FROM t wher id = 1",
        f"SELECT {CALL}, no FROM t",
        f"SELECT no.no, {CALL} FROM t",
        f"UPDATE t ST q = {CALL}",
        f"SELECT {CALL} FROM t; SELEC 1",
    ],
)
def test_the_engines_error_quotes_what_the_user_wrote(duckdb_engine, server, statement):
    duckdb_engine.questions(2)
    with pytest.raises(duckdb.Error) as caught:
        duckdb_engine.register().sql(statement).fetchall()
    assert "=>" not in str(caught.value)
    assert server.count == 0
