"""Evaluations that are too large for memory, and so are kept on disk."""

import gc
import json
import resource
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import aiquery
from aiquery.evaluation import spill
from tests.stand_ins.counting import echo, status


@pytest.fixture
def small_batches(monkeypatch):
    """So that a few rows make many batches, and files."""
    monkeypatch.setattr(spill, "_BYTES_A_BATCH", 100)


@pytest.mark.slow
def test_rows_stay_with_their_answers_and_scores(engine, server, small_batches):
    def answer(call):
        if "Judge" in call.text:
            return json.dumps({"rationale": "because", "verdict": "7" in call.text})
        return status(400, "no") if call.text == "q3" else echo(call)

    server.answer = answer
    ai = engine.register()
    engine.table("t", {"question": [f"q{i}" for i in range(30)], "a.b": [f"echo: q{i}" for i in range(30)]})
    scorers = {
        "exact": "exact",
        "judge": "judge@model",
        "rank": "sql:-dense_rank() OVER (ORDER BY length(result), result)",
    }
    variants = ["bot", "model", {"response": "question"}]
    result = ai.evaluate("t", variants, expected="a.b", scorers=scorers, repeats=2)
    ai.close()

    rows = result.to_arrow().to_pylist()
    assert [(row["variant"], row["repeat"], row["key"]) for row in rows] == [
        (variant, repeat, key) for variant in result.variants for repeat in (1, 2) for key in range(1, 31)
    ]
    for row in rows:
        number, called = int(row["request"][1:]), row["variant"] != "question"
        if called and number == 3:
            assert (row["status"], row["exact"], row["judge"], row["rank"]) == ("failed", 0, 0, -59)
        else:
            assert row["result"] == row["expected" if called else "request"]
            assert (row["exact"], row["judge"]) == (called, "7" in row["request"])
            assert -row["rank"] == (31 + number - (number > 3) if called else number + 1)
    assert server.count == 4 * 30 + 29 + 30

    improved = result.compare("bot", "question", "rank").improved.to_pylist()
    assert [row["request"] for row in improved[:2]] == ["q3", "q0"] and len(improved) == 30
    assert all(row["result_b"] == row["request"] for row in improved)


def test_a_run_holds_the_same_calls_as_sql_makes(engine, server):
    """Stored runs were made by these statements."""
    ai = engine.register()
    server.answer = lambda call: '{"rationale": "r", "verdict": true}' if "Judge" in call.text else echo(call)
    queries = [
        """ai_invoke('bot', 'q', instructions => 'i', modelParameters => '{"max_tokens":5}',
            rowKey => '{"key":1,"variant":"bot","repeat":1}')""",
        "ai_judge('model', 'q', 'echo: q', 'c', expected => 'a', rowKey => 'judge', failOnError => false)",
        "ai_similarity('echo: q', 'a', endpoint => 'embed', failOnError => false)",
    ]
    variant = {"endpoint": "bot", "instructions": "i", "modelParameters": {"max_tokens": 5}}
    with ai.run("r"):
        engine.rows(f"SELECT {', '.join(queries)}")
        data = pa.table({"question": ["q"], "answer": ["a"]})
        result = ai.evaluate(data, [variant], scorers=["judge@model:c", "similarity@embed"])
    assert (result.summary()["scored"].to_pylist(), server.count) == ([1, 1], 3)


def test_data_that_holds_calls_is_one_statement(engine, server):
    ai = engine.register()
    engine.questions(6, distinct=1, partitions=3)
    query = "SELECT ai_query('bot', q) AS question, ai_query('model', q) AS answer FROM t"
    ai.evaluate(engine.connection.sql(query), [{"response": "question"}], run="r")
    assert server.count == 6 + 1


@pytest.mark.slow
def test_long_rows_do_not_stay_in_memory(ai):
    data = ai.connection.sql("SELECT repeat('x', 50000) || range AS question FROM range(1000)")
    gc.collect()
    before = pa.total_allocated_bytes()
    result = ai.evaluate(data, [{"response": "question"}], expected="question")
    assert result.to_arrow().nbytes > 150e6 and pa.total_allocated_bytes() - before < 1e6
    assert result.rows.aggregate("sum(exact), max(length(result))").fetchall() == [(1000, 50003)]
    assert not [path for path in Path(ai.settings.state_dir).iterdir() if path.stat().st_size > 1e6]


def test_a_full_disk_is_named(ai):
    data = ai.connection.sql("SELECT repeat('x', 50000) AS question FROM range(1000)")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000_000, limits[1]))
    try:
        with pytest.raises(aiquery.JournalError, match="Cannot keep the evaluation's rows in"):
            ai.evaluate(data, ["bot"], scorers="contains:x")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_arrow,
        lambda table: pl.from_arrow(table).cast({"answer": pl.Categorical}),
        lambda table: pd.DataFrame(table.to_pydict()).astype({"question": "category"}),
        lambda table: table.to_reader(3),
    ],
)
def test_other_kinds_of_data(ai, server, questions, small_batches, convert):
    server.answer = lambda call: status(400) if call.text == "q0" and "chat" in call.path else echo(call)
    result = ai.evaluate(convert(questions), ["bot", "model"], scorers=["exact", "result = expected"])
    assert result.summary()["mean"].to_pylist() == [0.5, 0.5, 0.4, 0.4]
    assert result.compare().regressed["request"].to_pylist() == ["q0"]


def test_polars_columns_of_bytes_and_arrays_are_carried_along(duckdb_engine, server, questions):
    server.answer = lambda call: status(400) if call.text == "q0" else echo(call)
    ai = duckdb_engine.register(trace_destination="main.agents.support")
    data = pl.from_arrow(questions).with_columns(image=b"x", pair=pl.concat_arr("question", "answer"))
    result = ai.evaluate(data, ["bot"])
    assert result.summary()["mean"].to_pylist() == [0.4]
    assert result.rows.select("image, pair[1]").fetchall() == [(b"x", f"q{i}") for i in range(10)]


def test_a_column_whose_rows_cannot_be_picked_is_refused_before_any_call(ai, server, questions):
    data = questions.append_column("packed", pc.run_end_encode(questions["answer"]))
    with pytest.raises(aiquery.SetupError, match="cannot pick rows of 'packed'"):
        ai.evaluate(data, ["bot"])
    assert server.count == 0
