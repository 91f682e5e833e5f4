"""A result is paid for once, however it is looked at, and each row keeps its own answer."""

import time

import pytest
from pyspark.sql import functions as F

import aiquery
from aiquery import columns
from tests.stand_ins.counting import echo, status

ASKED = "SELECT id, ai_query('{}', q, failOnError => false) AS r FROM t"
both_flavours = pytest.mark.parametrize("endpoint", ["model", "bot"])


def every_third_fails(call):
    return status(400) if call.number % 3 == 2 else f"{call.text} #{call.number}"


@pytest.fixture(autouse=True)
def _own_answers(server):
    server.answer = every_third_fails


def by_id(engine, result):
    rows = engine.rows(result)
    assert len(dict(rows)) == len(rows)
    return dict(rows)


def joined_to_itself(engine, result):
    if engine.name == "spark":
        return result.alias("a").join(result.alias("b"), "id").select("id", "b.r")
    return result.set_alias("a").join(result.set_alias("b"), "id").select("id, b.r")


@both_flavours
def test_every_look_at_a_result_gives_the_same_rows_for_nothing(engine, server, endpoint):
    ai = engine.register()
    engine.questions(100, distinct=20)
    result = ai.sql(ASKED.format(endpoint))
    some = by_id(engine, result.limit(7)) | by_id(engine, result.filter("id = 42"))
    result.show()
    whole = by_id(engine, result)
    assert some.items() <= whole.items()
    good, failed = result.filter("r.errorMessage IS NULL"), result.filter("r.errorMessage IS NOT NULL")
    ordered = result.orderBy("r") if engine.name == "spark" else result.order("r")
    for look in (good.union(failed), ordered, joined_to_itself(engine, result)):
        assert by_id(engine, look) == whole
    if engine.name == "duckdb":
        assert len(result.df()) == len(result.pl()) == len(engine.connection.sql("FROM result").df()) == 100
    assert server.count == (100 if endpoint == "bot" else 20)
    assert endpoint == "model" or len({r["result"] for r in whole.values()}) == 68

    engine.rows(ai.sql(ASKED.format(endpoint)))
    assert server.count == (200 if endpoint == "bot" else 40)


@pytest.mark.slow
def test_a_result_that_one_query_reads_twice_is_paid_for_once(duckdb_engine, server, con):
    duckdb_engine.questions(3000, distinct=2)
    result = duckdb_engine.register().sql("SELECT ai_query('bot', q, failOnError => false) AS r FROM t")
    parts = (f"SELECT r.result FROM result WHERE r.errorMessage IS {test}" for test in ("NULL", "NOT NULL"))
    answers = [answer for (answer,) in con.sql(" UNION ALL ".join(parts)).fetchall()]
    assert (len(answers), len(set(answers) - {None})) == (3000, 2000)
    assert len(result.union(result).fetchall()) == 6000
    assert server.count == 3000


def test_previews_of_other_rows_get_other_answers(duckdb_engine, server):
    server.answer = lambda call: f"#{call.number}"
    duckdb_engine.questions(20, distinct=1)
    result = duckdb_engine.register().sql("SELECT id, ai_query('bot', q) FROM t ORDER BY id DESC")
    pages = dict(result.limit(5).fetchall() + result.limit(5, 5).fetchall())
    assert len(set(pages.values())) == server.count == 10
    assert pages.items() <= dict(result.fetchall()).items()
    assert server.count == 20


def test_rows_that_come_in_another_order_keep_their_answers(duckdb_engine, server, con):
    duckdb_engine.questions(60, distinct=3)
    result = duckdb_engine.register().sql(ASKED.format("bot"))
    first = dict(result.fetchall())
    con.execute("CREATE OR REPLACE TABLE t AS SELECT *, 'done' AS state FROM t ORDER BY id DESC")
    assert dict(result.fetchall()) == first
    assert server.count == 60


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, ai_query('{}', q) FROM t ORDER BY rand() LIMIT 10",
        "SELECT id, ai_query('{}', q) FROM (SELECT * FROM t WHERE rand() < 0.5) s",
        "WITH s AS (SELECT id, q || rand() AS q FROM t) SELECT id, ai_query('{}', q) FROM s",
        "SELECT id, ai_query('{}', q) FROM t TABLESAMPLE (10 ROWS)",
        "SELECT id, ai_query('{}', q, sessionId => uuid()) FROM t",
        "SELECT id, ai_query('{}', q || now()) FROM t",
        "SELECT id, ai_query('{}', q) FROM stamped WHERE seen IS NOT NULL",
    ],
)
def test_randomness_and_the_clock_do_not_make_a_result_pay_again(engine, server, query):
    server.answer = lambda call: f"{call.text} #{call.number}"
    ai = engine.register()
    engine.questions(40)
    engine.connection.sql("CREATE OR REPLACE TEMP VIEW stamped AS SELECT *, now() AS seen FROM t")
    result = ai.sql(query.replace("rand()", "random()").format("bot"))
    first = by_id(engine, result)
    time.sleep(0.002)
    assert by_id(engine, result) == first
    assert by_id(engine, result.limit(3)).items() <= first.items()
    assert server.count == len(first)


@pytest.mark.slow
def test_a_random_view_or_relation_gives_a_result_the_same_rows(duckdb_engine, server, con):
    ai = duckdb_engine.register()
    duckdb_engine.questions(1000)
    con.execute("CREATE VIEW drawn AS SELECT id, q || now() AS q FROM t USING SAMPLE 10")
    some = con.sql("FROM t ORDER BY random() LIMIT 10")
    for table in ("drawn", "some"):
        result = ai.sql(ASKED.format("bot").replace("FROM t", f'FROM "{table}"'))
        assert result.fetchall() == result.fetchall()
    assert server.count == 2 * len(some)


def test_a_dataframe_whose_requests_read_the_clock_is_not_sent_twice(spark_engine, spark, server):
    spark_engine.register()
    spark_engine.questions(4)
    frame = spark.sql(ASKED.format("bot").replace(", q,", ", q || now(),"))
    frame.collect()
    assert "This DataFrame reads the clock" in str(spark_engine.error(frame.select("r")))
    assert server.count == 4


@pytest.mark.parametrize(
    "definition, query",
    [
        ("CREATE VIEW v(id, r) AS SELECT id, ai_query('{}', q) FROM t", "SELECT id, r FROM main.v AS w"),
        ("CREATE MACRO m(x TEXT) AS ai_query('{}', x)", "SELECT id, m(x := q) FROM t"),
        ("CREATE MACRO m(n) AS TABLE SELECT id, ai_query('{}', q) FROM t WHERE id < n", "FROM m(99)"),
        ("CREATE MACRO m(x, y := '!') AS ai_query('{}', x || y)", "SELECT id, m(q) FROM t"),
        ("CREATE SCHEMA s; CREATE VIEW s.v AS SELECT id, ai_query('{}', q) FROM main.t", "FROM s.v"),
        ("CREATE VIEW v AS SELECT id, ai_query('{}', q) FROM t", "WITH t AS (SELECT 1) FROM v"),
    ],
)
@both_flavours
def test_the_calls_in_a_view_or_a_macro_are_kept_too(duckdb_engine, server, con, definition, query, endpoint):
    server.answer = lambda call: f"{call.text} #{call.number}"
    ai = duckdb_engine.register()
    duckdb_engine.questions(20)
    con.execute(definition.format(endpoint))
    result = ai.sql(query)
    assert result.columns == con.sql(query).columns
    assert result.fetchall() == result.fetchall()
    assert server.count == 20


def test_a_result_keeps_the_failure_that_stopped_it(engine, server):
    server.answer = lambda call: " "
    result = engine.register().sql("SELECT ai_query('bot', 'hi')")
    for _ in range(2):
        with pytest.raises(aiquery.RowError, match=r"^Endpoint 'bot' failed on the request 'hi'"):
            engine.arrow(result)
    assert server.count == 1


def test_our_error_comes_first_wherever_a_result_runs(engine, server, tmp_path):
    server.answer = lambda call: status(401)
    ai, query, file = engine.register(), "SELECT ai_query('bot', 'hi') AS r", str(tmp_path / "out")
    for use in [
        lambda: ai.sql(query).filter("r > ''").show(),
        lambda: (
            ai.sql(query).write.parquet(file) if engine.name == "spark" else ai.sql(query).write_parquet(file)
        ),
        lambda: ai.sql(f"CREATE TABLE refused AS {query}"),
        lambda: ai.sql("SELECT ai_query('http://nobody', 'hi')"),
    ]:
        with pytest.raises(aiquery.SetupError, match=r"^(Endpoint 'bot'|SQL takes)") as caught:
            use()
        assert "resume" not in str(caught.value)


@both_flavours
def test_a_result_that_was_tried_outside_a_run_takes_its_answers_into_it(engine, server, endpoint):
    server.answer = lambda call: f"{call.text} #{call.number}"
    ai = engine.register()
    engine.questions(30)
    result = ai.sql(ASKED.format(endpoint))
    tried = by_id(engine, result.limit(5))
    with ai.run("nightly"):
        whole = by_id(engine, result)
    assert tried.items() <= whole.items()
    assert by_id(engine, engine.register().sql(ASKED.format(endpoint), run="nightly")) == whole
    assert server.count == 30


@both_flavours
def test_any_dataframe_keeps_its_answers(spark_engine, spark, server, tmp_path, endpoint):
    spark_engine.register()
    spark_engine.questions(60, distinct=12, partitions=3)
    call = F.when(F.col("id") >= 0, columns.ai_query(endpoint, "q", failOnError=False))
    frame = spark.table("t").select("id", call.alias("r"))
    frame.show(3)
    whole = by_id(spark_engine, frame)
    good, failed = frame.where("r.errorMessage IS NULL"), frame.where("r.errorMessage IS NOT NULL")
    good.write.parquet(f"{tmp_path}/good")
    failed.coalesce(1).write.parquet(f"{tmp_path}/failed")
    for look in [
        spark.read.parquet(f"{tmp_path}/good", f"{tmp_path}/failed"),
        good.union(failed),
        frame.rdd.sortBy(lambda row: -row.id).toDF(frame.schema),
        frame.hint("shuffle_replicate_nl").crossJoin(spark.range(0, 3, 1, 3).toDF("n")).drop("n").distinct(),
        frame.groupBy("id").pivot("id").agg(F.first("r")).selectExpr("id").join(frame, "id"),
    ]:
        assert by_id(spark_engine, look) == whole
    assert server.count == (60 if endpoint == "bot" else 12)


@both_flavours
def test_a_cached_table_is_cached(spark_engine, spark, server, endpoint):
    spark_engine.register()
    spark_engine.questions(10)
    spark.sql(f"CACHE TABLE kept_{endpoint} AS {ASKED.format(endpoint)}")
    try:
        assert spark.catalog.isCached(f"kept_{endpoint}")
        assert spark_engine.rows(f"SELECT * FROM kept_{endpoint}") == spark_engine.rows(
            f"TABLE kept_{endpoint}"
        )
        assert server.count == 10
    finally:
        spark.sql(f"DROP VIEW kept_{endpoint}")


def test_each_query_of_a_view_is_a_result_of_its_own(spark_engine, spark, server):
    spark_engine.register()
    spark_engine.questions(10)
    spark.sql(f"CREATE OR REPLACE TEMP VIEW asked AS {ASKED.format('bot')}")
    for count in (10, 20):
        frame = spark.table("asked")
        assert frame.collect() == frame.select("id", "r").collect()
        assert server.count == count


@pytest.mark.parametrize("distinct", [40, 4])
def test_a_dataframe_whose_rows_change_places_is_right_or_refused(spark_engine, spark, server, distinct):
    server.answer = lambda call: f"{call.text} #{call.number}"
    ai = spark_engine.register()
    spark_engine.questions(40, distinct)
    query = "SELECT id, ai_query('bot', q) AS r FROM (SELECT /*+ REPARTITION(id) */ * FROM t)"
    plain, planned = spark.sql(query), ai.sql(query)
    first = by_id(spark_engine, plain), by_id(spark_engine, planned)
    spark.conf.set("spark.sql.adaptive.coalescePartitions.enabled", "false")
    try:
        assert by_id(spark_engine, planned.select("id", "r")) == first[1]
        if distinct == 40:
            assert by_id(spark_engine, plain.select("id", "r")) == first[0]
        else:
            assert "ai.sql, or give the call a rowKey" in str(spark_engine.error(plain.select("id", "r")))
    finally:
        spark.conf.unset("spark.sql.adaptive.coalescePartitions.enabled")
    assert server.count == 80


@pytest.mark.slow
def test_a_large_result_is_kept_as_well(duckdb_engine, server):
    server.answer = lambda call: echo(call) + f" #{call.number}"
    duckdb_engine.questions(20_000, distinct=15_000)
    result = duckdb_engine.register(max_concurrency=128).sql("SELECT id, ai_query('bot', q) FROM t")
    result.show()
    assert result.fetchall() == result.order("id").fetchall()
    assert server.count == 20_000


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, (SELECT ai_query('bot', q)) FROM t ORDER BY id",
        "SELECT id, a FROM t, LATERAL (SELECT ai_query('bot', q) AS a) ORDER BY id",
        "SELECT * FROM t JOIN LATERAL (SELECT ai_query('bot', t.q) AS a) l ON true ORDER BY id",
        "SELECT id, a FROM t, (SELECT ai_query('bot', q) AS a) ORDER BY id",
        "SELECT ai_query('bot', q) FROM t ORDER BY id DESC",
        "SET threads = 2; SELECT id, ai_query('bot', q) FROM t ORDER BY id;",
        "SUMMARIZE SELECT ai_query('bot', q) FROM t",
    ],
)
def test_a_result_of_any_shape_stays_the_same(duckdb_engine, server, query):
    server.answer = lambda call: f"#{call.number}"
    duckdb_engine.questions(60, distinct=3)
    result = duckdb_engine.register().sql(query)
    assert len({tuple(result.fetchall()) for _ in range(8)}) == 1
    assert server.count == 60


def test_a_subquery_that_stands_alone_is_called_once(duckdb_engine, server):
    duckdb_engine.questions(6)
    duckdb_engine.register().sql("SELECT id, (SELECT ai_query('bot', 'Hello')) FROM t").fetchall()
    assert server.count == 1


@pytest.mark.parametrize(("columns", "calls_for_the_last_page"), [("", 6), ("id, ", 2)])
def test_the_pages_of_a_result_make_up_the_whole(duckdb_engine, server, columns, calls_for_the_last_page):
    server.answer = lambda call: f"#{call.number}"
    duckdb_engine.questions(6, distinct=1)
    result = duckdb_engine.register().sql(f"SELECT {columns}ai_query('bot', q) FROM t")
    last = result.limit(2, 4).fetchall()
    assert server.count == calls_for_the_last_page
    assert [*result.limit(2).fetchall(), *result.limit(2, 2).fetchall(), *last] == result.fetchall()
    assert server.count == 6


@pytest.mark.slow
def test_a_page_does_not_pay_for_all_of_the_result_that_it_reads(duckdb_engine, server, con):
    duckdb_engine.questions(50)
    ai = duckdb_engine.register()
    con.execute("CREATE VIEW v AS SELECT id, ai_query('bot', q) AS a FROM t")
    assert (
        len(ai.sql("SELECT id, ai_query('bot', a, failOnError => false) FROM v").limit(1, 1).fetchall()) == 1
    )
    assert server.count <= 4
