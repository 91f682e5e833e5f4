"""`ai.evaluate`: which calls it makes, and what it keeps."""

import json

import pyarrow as pa
import pytest

import aiquery
from aiquery.evaluation import Exact, Judge, Similarity, Variant
from tests.child import Child
from tests.stand_ins.counting import echo, status

AWKWARD = "it's \"odd\" \\ {x} ${y} `z`\n\U0001f600'; DROP TABLE t; --<script>"


def lines(result):
    return {(line["variant"], line["scorer"]): line for line in result.summary().to_pylist()}


def judging(call):
    if "Judge whether" not in str(call.text):
        return echo(call)
    return json.dumps({"rationale": "because", "verdict": "q1" in call.text})


def test_calls_once_however_the_result_is_used(engine, server, questions):
    ai = engine.register({"model": {"input_price": 2, "output_price": 10}})
    engine.table("t", questions.to_pydict())
    result = ai.evaluate("t", ["bot", "model"], repeats=2, scorers=["exact", "result LIKE '%q1'"])
    result.summary(), result.compare(), result.report(), repr(result), engine.arrow(result.rows)

    assert type(result.rows) is type(engine.connection.sql("SELECT 1"))
    assert (
        engine.arrow(result.rows.filter("exact = 1 AND repeat = 2"))["key"].to_pylist() == [0, 2, 4, 6, 8] * 2
    )
    assert sorted(server.texts) == sorted(questions["question"].to_pylist() * 4)
    line = lines(result)["model", "exact"]
    assert (line["total"], line["mean"], line["input_tokens"], line["output_tokens"]) == (20, 0.5, 200, 100)
    assert line["cost"] == pytest.approx((200 * 2 + 100 * 10) / 1e6)
    assert lines(result)["bot", "sql"]["mean"] == 0.1
    assert lines(result)["bot", "sql"]["cost"] is None


@pytest.mark.slow
def test_variants_take_turns(ai, server):
    ai.evaluate(pa.table({"question": ["q"] * 1000}), ["bot", "model"], scorers="contains:q")
    assert {call.path for call in server.received[:200]} == {"/responses", "/chat/completions"}


def test_data_that_holds_a_call_is_read_once(engine, server):
    ai = engine.register()
    engine.questions(3)
    data = engine.connection.sql("SELECT ai_query('bot', q) AS question FROM t")
    ai.evaluate(data, ["bot", "model"], scorers="length(result) > 0", repeats=2)
    assert server.count == 3 + 12


def test_variants_send_what_they_say_and_text_stays_text(engine, server):
    ai = engine.register(prefix="my_")
    data = pa.table({AWKWARD: [AWKWARD], "the topic": ["tax"], "Status": ["open"]})
    variant = {
        "name": AWKWARD,
        "endpoint": "model",
        "prompt": "{{{the topic}}}?",
        "instructions": AWKWARD,
        "modelParameters": {"stop": [AWKWARD]},
    }
    result = ai.evaluate(
        data,
        ["bot", variant],
        AWKWARD,
        AWKWARD,
        AWKWARD,
        {AWKWARD + "2": "contains", "open": "data_status = 'open' AND status = 'completed' -- ours"},
        run="it's `a` \\ run",
    )
    rows = engine.arrow(result.rows)
    assert rows["variant"].to_pylist() == ["bot", AWKWARD]
    assert (rows[AWKWARD + "2"].to_pylist(), rows["open"].to_pylist()) == ([1, 0], [1, 1])
    assert next(call.body for call in server.received if "chat" in call.path) == {
        "model": "small",
        "messages": [{"role": "system", "content": AWKWARD}, {"role": "user", "content": "{tax}?"}],
        "stop": [AWKWARD],
    }


def test_a_failed_call_is_a_miss_and_a_resume_sends_only_those(engine, server, questions):
    ai = engine.register()
    server.answer = lambda call: status(400, "no") if int(call.text[1]) % 2 else echo(call)
    first = ai.evaluate(questions, ["bot"], run="nightly", repeats=2)
    line = lines(first)["bot", "exact"]
    assert (line["total"], line["scored"], line["failed"], line["mean"]) == (20, 10, 10, 0.5)
    assert "The first failed call: HTTP 400" in repr(first)

    server.answer = echo
    second = ai.evaluate(questions.sort_by([("id", "descending")]), ["bot"], run="nightly", repeats=3)
    assert server.count == 20 + 10 + 10
    assert lines(second)["bot", "exact"]["failed"] == 0


def test_the_judge_and_embeddings_score_and_their_failures_are_null(engine, server, questions):
    ai = engine.register(default_embedding_endpoint="embed")
    server.answer = lambda call: "hmm" if "Judge" in str(call.text) and "q2" in call.text else judging(call)
    scorers = [Judge(endpoint="bot", criteria=AWKWARD), Similarity(threshold=0.9999999)]
    result = ai.evaluate(questions[:3], ["model"], scorers=scorers, repeats=2)

    rows = result.to_arrow()[:3]
    assert rows["judge"].to_pylist() == [0, 1, None]
    assert rows["judge_note"][0].as_py() == "because" and "hmm" in rows["judge_note"][2].as_py()
    assert rows["similarity"].to_pylist() == [1, 0, 1]
    line = lines(result)["model", "judge"]
    assert (line["scored"], line["failed"], line["unscored"], line["mean"]) == (4, 0, 2, 0.5)
    asked = [text for text in server.texts if "Judge" in str(text)]
    assert len(asked) == 3 and all(AWKWARD in text and '"expected"' in text for text in asked)


def test_ai_judge_in_sql(engine, server):
    engine.register()
    server.answer = judging
    assert engine.value("SELECT ai_judge('model', 'q1', 'a', 'Is right.')") == {
        "rationale": "because",
        "verdict": True,
    }
    assert engine.value("SELECT ai_judge('model', 'q1', CAST(NULL AS STRING), 'Is right.')") is None
    server.answer = lambda call: '{"rationale": "unsure", "verdict": null}'
    outcome = engine.value("SELECT ai_judge('model', 'q', 'a', 'Is right.', failOnError => false)")
    assert outcome["result"] is None and "verdict" in outcome["errorMessage"]
    assert server.count == 3  # the last is asked for twice


def test_ai_judge_as_a_column(spark_engine, server):
    from aiquery import columns

    spark_engine.register()
    spark_engine.questions(2)
    server.answer = judging
    judged = spark_engine.connection.table("t").select(
        columns.ai_judge("model", "q", "q", "Is right.")["verdict"]
    )
    assert sorted(spark_engine.column(judged)) == [False, True]


def test_a_scorer_that_crashes_loses_no_answer(engine, server, questions):
    ai = engine.register()
    result = ai.evaluate(questions, ["bot"], scorers=["CAST(result AS INT) > 0", "exact"])
    assert lines(result)["bot", "sql"]["unscored"] == 10 and lines(result)["bot", "sql"]["mean"] is None
    assert "The first call that sql left unscored" in repr(result)
    assert "echo: q" in result.to_arrow()["sql_note"][0].as_py()
    result.score({"mended": "TRY_CAST(result AS INT) IS NULL AND exact = 1"})
    assert lines(result)["bot", "mended"]["mean"] == 0.5
    assert server.count == 10


@pytest.mark.parametrize(
    "sql", ["nope > 1", "result", "avg(latency_ms)", "1 +", "ai_query('nope', result) = ''"]
)
def test_bad_scorer_sql_shows_before_any_call(engine, server, questions, sql):
    with pytest.raises(aiquery.SetupError, match="SQL of the scorer 'mine'"):
        engine.register().evaluate(questions, ["bot"], scorers={"mine": f"sql:{sql}"})
    assert server.count == 0


def test_a_spent_budget_names_one_run_that_resumes_answers_and_verdicts(engine, server, questions):
    server.answer = judging
    with pytest.raises(aiquery.BudgetError, match="auto-") as caught:
        engine.register(max_calls=14).evaluate(questions, ["bot"], scorers="judge@model")
    run = str(caught.value).split("ai.run('")[1].split("'")[0]
    result = engine.register().evaluate(questions, ["bot"], scorers="judge@model", run=run)
    assert (server.count, lines(result)["bot", "judge"]["mean"]) == (20, 0.1)


def test_a_generated_run_resumes_the_calls_of_a_sql_scorer(engine, server, questions):
    ai, scorer = engine.register(), "sql:ai_query('model', result) <> ''"
    first = ai.evaluate(questions, ["bot"], scorers=scorer)
    again = ai.evaluate(questions, ["bot"], scorers=scorer, run=first.run)
    assert (server.count, lines(again)["bot", "sql"]["mean"]) == (20, 1)


def test_a_budget_that_a_python_scorer_spends_stops_the_evaluation(duckdb_engine, questions):
    def asking(result):
        return bool(duckdb_engine.value("SELECT ai_query('model', 'q')"))

    with pytest.raises(aiquery.BudgetError):
        duckdb_engine.register(max_calls=12).evaluate(questions, ["bot"], scorers=asking)


def test_rows_without_a_key_keep_their_own_scores_in_a_callers_trace(duckdb_engine, questions, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-01")
    ai = duckdb_engine.register(trace_destination="main.a.b")
    for _ in range(2):
        result = ai.evaluate(questions.drop_columns("id"), ["bot"], run="r")
    assert duckdb_engine.value("SELECT len(assessments) FROM main.a.b_trace_unified") == 2 * 10
    assert '"depth"' not in result.report().read_text()


def test_scores_and_expected_answers_show_in_the_trace_tables(engine, server, questions):
    ai = engine.register(trace_destination="evals.a.b")
    for _ in range(2):  # the second supersedes the first
        result = ai.evaluate(
            questions[:2], ["bot"], scorers={"exact": "exact", "bad": lambda result: 1 / 0}, run="r"
        )
    stored = dict(engine.rows("SELECT trace_id, assessments FROM evals.a.b_trace_unified"))
    for row in result.to_arrow().to_pylist():
        found = {assessment["assessment_name"]: assessment for assessment in stored[row["trace_id"]]}
        assert len(stored[row["trace_id"]]) == 3
        assert float(found["exact"]["feedback"]["value"]) == row["exact"]
        assert row["answer"] in found["expected_response"]["expectation"]["value"]
        assert "ZeroDivisionError" in found["bad"]["feedback"]["error"]["error_message"]


@pytest.mark.slow
def test_on_spark_connect(server, tmp_path):
    server.answer = judging
    code = """
        spark = start_spark(remote="local[1]")
        spark.sql("SELECT id, concat('q', id) AS question, 'echo: q0' AS answer FROM range(2)").createTempView("t")
        ai = aiquery.register(spark, endpoints=endpoints, placement="executors", task_slots=1)
        evaluation = ai.evaluate("t", ["bot"], scorers=["exact", "judge@model", "length(result) = 8"])
        result = fetch(evaluation.rows.select("key", "exact", "judge", "sql"))
    """
    with Child(tmp_path) as child:
        assert child.run(code, endpoints=server.endpoints) == [[0, 1, 0, 1], [1, 0, 1, 1]]
    assert server.count == 4


def test_without_content_no_annotation_quotes_an_answer(duckdb_engine, questions):
    ai = duckdb_engine.register(trace_destination="main.a.b", trace_content=False)
    ai.evaluate(
        questions, ["bot"], scorers={"a": lambda result: (1, result), "b": lambda result: int(result)}
    )
    stored = duckdb_engine.column("SELECT a::VARCHAR FROM main.a.b_otel_annotations AS a")
    assert sum("FEEDBACK" in text for text in stored) == 20 and not any("echo" in text for text in stored)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"request": "nope"}, "no column 'nope' for request. The columns are: id, question, answer"),
        ({"expected": "nope"}, "no column 'nope' for expected"),
        ({"key": "answer"}, 'is "other" in several rows'),
        ({"data": pa.table({"id": [1, None], "question": ["a", "b"]})}, "NULL in 1 of the rows"),
        ({"data": pa.table({"question": ["a"]})}, "needs expected answers"),
        ({"data": pa.table({"question": pa.array([], pa.string())})}, "no rows"),
        ({"data": 5}, "must be a table's name"),
        ({"repeats": 0}, "at least 1"),
        ({"run": ""}, "run's name"),
        ({"endpoints": []}, "nothing to evaluate"),
        ({"endpoints": ["bot", "nope"]}, "Unknown endpoint 'nope'"),
        ({"endpoints": ["bot", {"endpoint": "bot", "promt": "x"}]}, "promt: unknown key"),
        ({"endpoints": ["bot", {"endpoint": "bot", "prompt": "{nope}"}]}, "no column 'nope' for the prompt"),
        ({"endpoints": ["bot", {"endpoint": "bot", "prompt": '{question} {"a": 1}'}]}, "a brace as"),
        ({"endpoints": ["bot", {"endpoint": "bot", "prompt": "Classify."}]}, "same for every row"),
        ({"endpoints": ["bot", {"endpoint": "bot", "returnType": "NOPE"}]}, "NOPE"),
        ({"endpoints": ["bot", {"endpoint": "bot", "tools": ["nope"]}]}, "nope"),
        ({"endpoints": ["bot", {"endpoint": "embed", "instructions": "x"}]}, "no place for instructions"),
        ({"endpoints": ["bot", {"endpoint": "model", "name": "bot"}]}, "Two variants are named 'bot'"),
        ({"endpoints": ["bot", {"response": "nope"}]}, "no column 'nope' for response"),
        (
            {"data": pa.table({"question": ["a"], "result": ["b"]}), "scorers": Exact(expected="result")},
            "expected='data_result'",
        ),
        ({"scorers": []}, "no scorer"),
        ({"scorers": ["exakt"]}, "Unknown scorer 'exakt'. The scorers are: exact"),
        ({"scorers": ["exact", "exact"]}, "needs the name 'exact'"),
        ({"scorers": ["answer=exact"]}, "needs the name 'answer'"),
        ({"scorers": ["regex:("]}, "is not valid"),
        ({"scorers": ["numeric:much"]}, "tolerance"),
        ({"scorers": ["judge"]}, "has no endpoint"),
        ({"scorers": ["judge@nope"]}, "Unknown endpoint 'nope'"),
        ({"scorers": ["similarity@model"]}, "needs an embedding endpoint"),
        ({"scorers": [lambda output: 1]}, "no column 'output' for a parameter"),
    ],
)
def test_a_mistake_shows_before_any_call(ai, server, questions, arguments, message):
    with pytest.raises(aiquery.SetupError, match=message):
        ai.evaluate(**{"data": questions, "endpoints": ["bot"]} | arguments)
    assert server.count == 0


def test_a_new_evaluation_calls_again_unless_it_is_inside_a_run(ai, server, questions):
    ai.evaluate(questions, "model"), ai.evaluate(questions, "model")
    assert server.count == 20
    with ai.run("around"):
        ai.evaluate(questions, "model")
        assert ai.evaluate(questions, "model").run == "around"
    assert server.count == 30


def test_equal_variants_and_equal_requests_get_their_own_calls(ai, server):
    data = pa.table({"question": ["a", "b", "a"]})
    result = ai.evaluate(data, ["model", Variant(endpoint="model")], scorers="contains:a", run="r")
    assert (result.variants, server.count) == (["model", "model 2"], 6)
    ai.evaluate(data.take([1, 0, 2]), ["model", "model"], scorers="contains:a", run="r")
    assert server.count == 6


def test_an_interrupt_in_a_scorer_names_the_run_to_resume(ai, server, questions):
    def interrupted(result):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        ai.evaluate(questions, ["bot"], scorers=interrupted)
    ai.evaluate(questions, ["bot"], run=caught.value.__notes__[0].split("'")[1])
    assert server.count == 10


def test_a_null_request_or_stored_answer_is_a_failed_row(ai, server):
    data = pa.table({"question": ["a", None], "answer": ["echo: a", "b"], "old": [None, "b"]})
    result = ai.evaluate(data, ["bot", {"endpoint": "bot", "prompt": "{question}"}, {"response": "old"}])
    assert result.to_arrow()["exact"].to_pylist() == [1, 0, 1, 0, 0, 1]
    assert (result.summary()["failed"].to_pylist(), server.count) == ([1, 1, 1], 2)


def test_a_failure_never_beats_an_answer(ai, server, questions):
    server.answer = lambda call: status(400) if call.text == "q0" else echo(call)
    result = ai.evaluate(questions[:3], ["bot"], scorers="-id")
    assert result.to_arrow()["sql"].to_pylist() == [-2, -1, -2]


def test_messages_can_be_the_request(engine, server):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
    result = engine.register().evaluate(pa.table({"question": [messages], "answer": ["echo: hi"]}), ["model"])
    assert server.received[0].body["messages"] == messages
    assert result.summary()["mean"].to_pylist() == [1]
