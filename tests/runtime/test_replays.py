"""A named run replays statements, and not rows that only look alike."""

import re
import subprocess
import sys

import pyarrow as pa
import pytest

import aiquery
from tests.stand_ins.counting import echo, status

QUERY = "SELECT ai_query('bot', q) FROM t"
SAMPLED = """ai_query('model', q, modelParameters => '{"temperature": 1}')"""


@pytest.fixture(autouse=True)
def _own_answers(server):
    server.answer = lambda call: f"{call.text} #{call.number}"


@pytest.fixture(params=["plain", "planned"])
def run(request, engine):
    ai = engine.register()
    if request.param == "planned":
        return ai.sql
    keyword = "params" if engine.name == "duckdb" else "args"
    return lambda sql, params=None: engine.connection.sql(sql, **{keyword: params})


@pytest.mark.parametrize("chosen_by", ["text", "parameters"])
def test_chunks_of_equal_requests_take_the_next_samples(engine, server, run, chosen_by):
    engine.questions(40, distinct=1)
    query = f"SELECT {SAMPLED} FROM t WHERE id % 4 = ?"
    passes = []
    for _ in range(2):
        with engine.ai.run("chunks"):
            chunks = (
                run(query.replace("?", str(n))) if chosen_by == "text" else run(query, [n]) for n in range(4)
            )
            passes.append([sorted(engine.column(chunk)) for chunk in chunks])
    assert passes[0] == passes[1]
    assert len({answer for chunk in passes[0] for answer in chunk}) == server.count == 40


def test_executemany_sends_each_row(duckdb_engine, server, con):
    ai = duckdb_engine.register()
    con.execute("CREATE TABLE answers (r TEXT)")
    for _ in range(2):
        with ai.run("many"):
            con.executemany("INSERT INTO answers SELECT ai_query('bot', ?)", [["same"]] * 5)
    assert duckdb_engine.value("SELECT count(DISTINCT r) FROM answers") == server.count == 5


def test_the_same_text_is_a_replay_only_over_the_same_rows(engine, server, run):
    tables = [["a", "yes"], ["yes", "b"], ["yes"], ["a", "yes", "c"]]
    with engine.ai.run("loop"):
        answers = []
        for requests in [*tables, tables[0], tables[1]]:
            engine.table("t", {"q": requests}, partitions=1)
            answers.append(engine.column(run(QUERY)))
    assert answers[4:] == answers[:2]
    assert len({answer for table in answers[:4] for answer in table}) == server.count == 8


def test_a_loop_of_updates_gives_each_row_its_own_answer(duckdb_engine, server, con):
    duckdb_engine.questions(6, distinct=2)
    con.execute("CREATE TABLE w AS SELECT id, q, NULL::TEXT AS a FROM t")
    with (ai := duckdb_engine.register()).run("queue"):
        for _ in range(6):
            ai.sql("UPDATE w SET a = ai_query('bot', q) WHERE id = (SELECT min(id) FROM w WHERE a IS NULL)")
        assert duckdb_engine.value("SELECT count(DISTINCT a) FROM w") == server.count == 6
        for _ in range(2):
            ai.sql("UPDATE w SET a = ai_query('bot', q)")
    assert server.count == 12


@pytest.mark.slow
def test_a_query_that_was_only_displayed_goes_on(engine, server, run):
    engine.questions(16_000 if engine.name == "duckdb" else 400)
    with engine.ai.run("looked"):
        run(QUERY).show()
        assert len(engine.rows(run(QUERY))) == server.count


def test_a_query_over_a_variable_is_replayed(duckdb_engine, server, con):
    frame = pa.table({"q": ["a", "a"]})
    with duckdb_engine.register().run("variable"):
        con.sql("SELECT ai_query('bot', q) FROM frame").show()
        assert len(con.sql("SELECT ai_query('bot', q) FROM frame").df()) == len(frame)
    assert server.count == 2


def test_map_replays_the_same_data_only(duckdb_engine, server):
    ai, table = duckdb_engine.register(), pa.table({"id": range(20), "q": ["same"] * 20})
    with ai.run("mapped"):
        answers = [ai.map(table[n : n + 10], "bot", request="q").read_all()["result"] for n in (0, 10, 0)]
    assert answers[0] == answers[2] != answers[1]
    assert server.count == 20


def test_shared_and_keyed_calls_are_reused_across_statements(engine, server, run):
    engine.questions(10)
    with engine.ai.run("shared"):
        for limit in (5, 10):
            engine.rows(
                run(
                    f"SELECT ai_query('model', q), ai_query('bot', q, rowKey => id) FROM t WHERE id < {limit}"
                )
            )
    assert server.count == 20


def test_a_failed_statement_gives_its_samples_back(engine, server, run):
    server.answer = lambda call: status(400) if call.number == 30 else f"{call.text} #{call.number}"
    engine.questions(40, distinct=4)
    with engine.ai.run("mended"):
        engine.error(run(QUERY))
        mended = engine.column(run("SELECT ai_query('bot', q, failOnError => false).result FROM t"))
        assert len(set(mended)) == 40
        assert server.count == 41
        assert not set(mended) & set(engine.column(run(f"{QUERY} WHERE id >= 0")))


@pytest.mark.slow
def test_an_error_of_the_engines_own_gives_the_samples_back_too(engine, server):
    ai = engine.register()
    engine.questions(10, partitions=1)
    with ai.run("cast"):
        with pytest.raises(Exception, match=r"(?i)cast|convert"):
            engine.rows(ai.sql("SELECT CAST(ai_query('bot', q) AS INT) FROM t"))
        engine.rows(ai.sql("SELECT TRY_CAST(ai_query('bot', q) AS INT) FROM t"))
    assert server.count == 10


@pytest.mark.slow
@pytest.mark.parametrize("options", ["", """, modelParameters => '{"temperature": 1}'"""])
def test_outside_a_run_the_next_statement_gets_a_models_undelivered_answers(engine, server, run, options):
    server.delay = lambda call: 1.5 if call.text == "q890" else 0
    server.answer = lambda call: status(400) if (call.text, call.repeat) == ("q900", 0) else echo(call)
    engine.questions(1000)
    engine.error(run(f"SELECT ai_query('model', q{options}) FROM t"))
    server.delay, again = 0, f"SELECT ai_query('model', q, failOnError => false{options}).result FROM t"
    assert None not in engine.column(run(again))
    assert server.count == 1001
    engine.column(run(again))
    assert server.count == 2001


def test_an_agents_error_first_advises_the_run(engine, server, run):
    server.answer = lambda call: status(504) if call.text == "q3" else echo(call)
    engine.questions(5)
    message = str(engine.error(run(QUERY)))
    assert message.index("ai.run(") < message.index("idempotent") < message.index("failOnError")


def test_a_spent_budget_first_advises_the_run(duckdb_engine):
    duckdb_engine.register(max_calls=2)
    duckdb_engine.questions(5)
    message = str(duckdb_engine.error(QUERY))
    assert message.index("ai.run(") < message.index("Register again")


def test_an_unknown_outcome_is_sent_again_only_when_that_is_asked_for(engine, server, run):
    server.answer = lambda call: status(504) if not call.repeat else echo(call)
    query = "SELECT ai_query('bot', 'refund', failOnError => false)"
    for _ in range(3):
        with engine.ai.run("refunds"):
            assert "The agent may have run" in engine.value(run(query))["errorMessage"]
    assert server.count == 1
    with engine.ai.run("refunds", retry_unknown=True):
        assert engine.value(run(query))["result"] == "echo: refund"
    assert server.count == 2


def test_an_endpoint_that_is_then_declared_idempotent_gets_the_row_again(duckdb_engine, server):
    server.answer = lambda call: status(504) if not call.repeat else echo(call)
    with duckdb_engine.register().run("refunds"):
        duckdb_engine.error("SELECT ai_query('bot', 'refund')")
    with duckdb_engine.register({"bot": {"idempotent": True}}).run("refunds"):
        assert duckdb_engine.value("SELECT ai_query('bot', 'refund')") == "echo: refund"


def test_an_evaluation_sends_an_unknown_outcome_again(duckdb_engine, server):
    server.answer = lambda call: status(504) if not call.repeat else echo(call)
    ai, data = duckdb_engine.register(), pa.table({"question": ["a"], "answer": ["echo: a"]})
    for _ in range(3):
        ai.evaluate(data, "bot", run="scores")
    assert server.count == 2


@pytest.mark.slow
def test_the_command_line_retries_unknown_outcomes_when_told_to(server, tmp_path):
    server.answer = lambda call: status(504) if not call.repeat else echo(call)
    (tmp_path / "aiquery.toml").write_text(f'[endpoints.bot]\nurl = "{server.url}"\nprotocol = "responses"\n')
    command = [sys.executable, "-m", "aiquery", "sql", "SELECT ai_query('bot', 'refund')"]
    closing_line, first = subprocess.run(command, capture_output=True, text=True).stderr.split("\n", 1)
    assert closing_line == "1 row: 1 call, 0 shared, 0 reused, 1 failed, 0 tokens, cost unknown."
    assert first.startswith("aiquery: Endpoint 'bot' failed")
    command += ["--run", re.search(r"ai\.run\('(.+?)'\)", first)[1]]
    assert "--retry-unknown" in subprocess.run(command, capture_output=True, text=True).stderr
    assert (
        "echo: refund" in subprocess.run([*command, "--retry-unknown"], capture_output=True, text=True).stdout
    )
    assert server.count == 2


def test_a_run_without_with_stops_the_next_statement(engine, server, run):
    engine.questions(2)
    engine.ai.run("forgotten")
    with pytest.raises(Exception, match=r"Write `with ai\.run\('forgotten'\):`") as caught:
        engine.rows(run(QUERY))
    assert isinstance(aiquery.own_error(caught.value), aiquery.SetupError)
    assert server.count == 0
    assert len(engine.rows(run(QUERY))) == 2


def test_the_short_form_of_a_run(engine, server):
    engine.questions(5)
    first = engine.rows(engine.register().sql(QUERY, run="short"))
    with engine.register().run("short"):
        assert engine.rows(QUERY) == first
    assert server.count == 5


def test_a_stream_replays_a_micro_batch_and_no_other(spark_engine, spark, server, tmp_path):
    def stream():
        with spark_engine.register().run("stream"):
            rows = spark.readStream.schema("q STRING").parquet(f"{tmp_path}/in")
            writer = (
                rows.selectExpr("ai_query('bot', q)").writeStream.trigger(availableNow=True).format("noop")
            )
            writer.start(checkpointLocation=f"{tmp_path}/checkpoint").awaitTermination()

    for count in (2, 4):
        spark.createDataFrame([("a",), ("a",)], "q STRING").write.mode("append").parquet(f"{tmp_path}/in")
        stream()
        assert server.count == count
    for file in (tmp_path / "checkpoint" / "commits").glob("*1*"):  # as if it had crashed before its commit
        file.unlink()
    stream()
    assert server.count == 4


def test_a_replay_finds_the_rows_that_a_display_in_between_did_not_read(spark_engine, server):
    ai = spark_engine.register()
    spark_engine.questions(240, partitions=8)
    query = "SELECT ai_query('bot', q) FROM t"
    with ai.run("r"):
        whole = spark_engine.column(query)
        for run in (spark_engine.connection.sql, ai.sql):
            run(query).show()
            assert spark_engine.column(run(query)) == whole
    assert server.count == 240
